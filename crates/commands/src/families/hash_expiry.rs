//! The expiry of a hash's fields. Each command answers with a number for every field named.

use rutile_data::{FieldExpiry, Hash};

use super::prelude::*;
use super::timing::{Condition, MILLISECONDS, SECONDS, Timing, UNIX_MILLISECONDS, UNIX_SECONDS};
use crate::error::excerpt;

pub const FAMILY: Family =
    Family { group: "hash", categories: Categories::HASH, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::write("hexpire", -6, |call, args| hexpire(call, args, SECONDS))
        .keys(&[Keys::At(1, UPDATE)])
        .flags(FAST)
        .about(
            "key seconds [NX | XX | GT | LT] FIELDS numfields field [field ...]",
            "Makes fields expire after some seconds.",
        ),
    Command::write("hexpireat", -6, |call, args| hexpire(call, args, UNIX_SECONDS))
        .keys(&[Keys::At(1, UPDATE)])
        .flags(FAST)
        .about(
            "key unix-time-seconds [NX | XX | GT | LT] FIELDS numfields field [field ...]",
            "Makes fields expire at a Unix time in seconds.",
        ),
    Command::write("hpexpire", -6, |call, args| hexpire(call, args, MILLISECONDS))
        .keys(&[Keys::At(1, UPDATE)])
        .flags(FAST)
        .about(
            "key milliseconds [NX | XX | GT | LT] FIELDS numfields field [field ...]",
            "Makes fields expire after some milliseconds.",
        ),
    Command::write("hpexpireat", -6, |call, args| hexpire(call, args, UNIX_MILLISECONDS))
        .keys(&[Keys::At(1, UPDATE)])
        .flags(FAST)
        .about(
            "key unix-time-milliseconds [NX | XX | GT | LT] FIELDS numfields field [field ...]",
            "Makes fields expire at a Unix time in milliseconds.",
        ),
    Command::read("httl", -5, |call, args| httl(call, args, SECONDS))
        .keys(&[Keys::At(1, READ)])
        .tips(&[tip::VARIES])
        .flags(FAST)
        .about(
            "key FIELDS numfields field [field ...]",
            "Tells how many seconds fields have left.",
        ),
    Command::read("hpttl", -5, |call, args| httl(call, args, MILLISECONDS))
        .keys(&[Keys::At(1, READ)])
        .tips(&[tip::VARIES])
        .flags(FAST)
        .about(
            "key FIELDS numfields field [field ...]",
            "Tells how many milliseconds fields have left.",
        ),
    Command::read("hexpiretime", -5, |call, args| httl(call, args, UNIX_SECONDS))
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about(
            "key FIELDS numfields field [field ...]",
            "Tells when fields expire, in Unix seconds.",
        ),
    Command::read("hpexpiretime", -5, |call, args| httl(call, args, UNIX_MILLISECONDS))
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about(
            "key FIELDS numfields field [field ...]",
            "Tells when fields expire, in Unix milliseconds.",
        ),
    Command::write("hpersist", -5, hpersist)
        .keys(&[Keys::At(1, UPDATE)])
        .flags(FAST)
        .about("key FIELDS numfields field [field ...]", "Stops fields from expiring."),
];

/// The latest time that Redis takes for a field.
const MAX_DEADLINE_MS: i64 = (1 << 46) - 1;

const NO_FIELD: i64 = -2;
const NO_EXPIRY: i64 = -1;
const UNCHANGED: i64 = 0;
const CHANGED: i64 = 1;
const DELETED: i64 = 2;

pub(super) const REPEATED_FIELDS: Error =
    Error::fixed("ERR FIELDS keyword specified multiple times");
pub(super) const MISSING_FIELDS: Error = Error::fixed("ERR missing FIELDS argument");

/// Parses `FIELDS numfields field...`, which ends the command.
pub(super) fn fields<'a>(args: &mut Args<'a>) -> Result<&'a [Bytes]> {
    const BAD_COUNT: Error = Error::fixed("ERR Number of fields must be a positive integer");
    if !args.accept("fields") {
        return Err(Error::other(
            "Mandatory argument FIELDS is missing or not at the right position",
        ));
    }
    if args.at_least(1, BAD_COUNT)? != args.len() as u64 {
        return Err(Error::other("The `numfields` parameter must match the number of arguments"));
    }
    Ok(args.rest())
}

/// Parses what follows FIELDS where options may come after it: a count, and `width` words for each.
pub(super) fn counted<'a>(args: &mut Args<'a>, width: u64, bad_count: &str) -> Result<&'a [Bytes]> {
    let count = args.int_in(1..=i32::MAX.into()).map_err(|_| Error::other(bad_count))?;
    args.several(count as u64 * width).ok_or(Error::fixed("ERR wrong number of arguments"))
}

pub(super) fn unknown_argument(word: &[u8]) -> Error {
    Error::Reply([b"ERR unknown argument: ", excerpt(word, usize::MAX)].concat().into())
}

/// Parses the time at which fields are to expire, as Unix milliseconds.
pub(super) fn deadline(call: &Call, args: &mut Args, timing: Timing) -> Result<i64> {
    let amount = args.int()?;
    if amount < 0 {
        return Err(Error::other("invalid expire time, must be >= 0"));
    }
    let deadline = timing.deadline(amount, call).filter(|deadline| *deadline <= MAX_DEADLINE_MS);
    deadline.ok_or_else(|| Error::expire_time(args.command))
}

/// Parses the fields and the condition of HEXPIRE, which may come in either order.
fn fields_and_condition<'a>(args: &mut Args<'a>) -> Result<(&'a [Bytes], Option<Condition>)> {
    let (mut fields, mut condition, mut are_mixed) = (None, None, false);
    while let Some(text) = args.optional() {
        let word = Word::new(text);
        if let Some(new) = Condition::of_option(&word) {
            are_mixed |= condition.replace(new).is_some_and(|old| old != new);
        } else if *word != *b"fields" {
            return Err(unknown_argument(text));
        } else if fields.is_some() {
            return Err(REPEATED_FIELDS);
        } else if args.len() < 2 {
            return Err(Error::other("FIELDS requires at least numfields and one field argument"));
        } else {
            fields = Some(counted(args, 1, "Parameter `numFields` should be greater than 0")?);
        }
    }
    let fields = fields.ok_or(MISSING_FIELDS)?;
    match are_mixed {
        true => Err(Error::other("Multiple condition flags specified")),
        false => Ok((fields, condition)),
    }
}

/// Answers for each field that exists with `visit`.
fn for_fields(
    call: &mut Call,
    hash: &mut Hash,
    fields: &[Bytes],
    mut visit: impl FnMut(&mut Call, &mut Hash, &Bytes, FieldExpiry) -> Result<i64>,
) -> Result<Vec<i64>> {
    hash.prefetch(call.txn, fields)?;
    let mut answers = Vec::with_capacity(fields.len());
    for field in fields {
        answers.push(match hash.field_len_and_expiry(call.txn, field)? {
            Some((_, expiry)) => visit(call, hash, field, expiry)?,
            None => NO_FIELD,
        });
    }
    hash.save(call.txn)?;
    Ok(answers)
}

/// The fields that got `answer`.
fn answered<'a>(
    fields: &'a [Bytes],
    answers: &[i64],
    answer: i64,
) -> impl Iterator<Item = &'a Bytes> {
    fields.iter().zip(answers).filter(move |(_, own)| **own == answer).map(|(field, _)| field)
}

fn hexpire(call: &mut Call, args: &mut Args, timing: Timing) -> Result<Reply> {
    let key = args.bytes()?;
    let (mut hash, deadline) = (call.hash(key)?, deadline(call, args, timing)?);
    let (fields, condition) = fields_and_condition(args)?;
    hash.recode_for_expiries(call.txn)?;
    let answers = for_fields(call, &mut hash, fields, |call, hash, field, expiry| {
        if condition.is_some_and(|condition| !condition.allows(expiry, deadline)) {
            return Ok(UNCHANGED);
        }
        if deadline <= call.txn.expiry_horizon() as i64 {
            hash.remove(call.txn, field)?;
            return Ok(DELETED);
        }
        hash.set_expiry(call.txn, field, Some(deadline as u64))?;
        Ok(CHANGED)
    })?;
    call.notify_fields_removed(key, answered(fields, &answers, DELETED), hash.is_empty());
    call.notify_fields("hexpire", key, answered(fields, &answers, CHANGED));
    Ok(Reply::array(answers))
}

fn httl(call: &mut Call, args: &mut Args, timing: Timing) -> Result<Reply> {
    let mut hash = call.hash(args.bytes()?)?;
    for_fields(call, &mut hash, fields(args)?, |call, _, _, expiry| {
        Ok(expiry.map_or(NO_EXPIRY, |deadline| timing.amount(deadline, 999, call)))
    })
    .map(Reply::array)
}

fn hpersist(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let mut hash = call.hash(key)?;
    let fields = fields(args)?;
    let answers = for_fields(call, &mut hash, fields, |call, hash, field, expiry| {
        if expiry.is_none() {
            return Ok(NO_EXPIRY);
        }
        hash.set_expiry(call.txn, field, None)?;
        Ok(CHANGED)
    })?;
    call.notify_fields("hpersist", key, answered(fields, &answers, CHANGED));
    Ok(Reply::array(answers))
}
