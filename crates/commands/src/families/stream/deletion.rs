//! Deleting entries with regard to the groups that have them pending.

use rutile_data::stream::{Deletion, Group, References, Stream};

use super::{id, open};
use crate::families::prelude::*;

pub const FAMILY: Family = super::family(COMMANDS);

const COMMANDS: &[Command] = &[
    Command::write("xackdel", -6, xackdel).keys(&[Keys::At(1, UPDATE.union(DELETE))]).flags(FAST)
        .about("key group [KEEPREF | DELREF | ACKED] IDS numids id [id ...]", "Acknowledges entries for a group, and deletes those that were pending as XDELEX does.")
        .differs(LOOKS_AT_EACH_GROUP),
    Command::write("xdelex", -5, xdelex).keys(&[Keys::At(1, DELETE)]).flags(FAST)
        .about("key [KEEPREF | DELREF | ACKED] IDS numids id [id ...]", "Deletes entries: with DELREF from the groups too, and with ACKED only if all groups have acknowledged them.")
        .differs(LOOKS_AT_EACH_GROUP),
];

const LOOKS_AT_EACH_GROUP: &str =
    "DELREF and ACKED take time in proportion to the number of the stream's groups.";

const NOT_FOUND: i64 = -1;
const DELETED: i64 = 1;
const STILL_REFERENCED: i64 = 2;

pub(super) fn references_option(word: &[u8]) -> Option<References> {
    match word {
        b"keepref" => Some(References::Keep),
        b"delref" => Some(References::Delete),
        b"acked" => Some(References::Respect),
        _ => None,
    }
}

/// Parses the options, which may come in any order. The ids are still text.
fn parse<'a>(args: &mut Args<'a>) -> Result<(References, &'a [Bytes])> {
    const BAD_COUNT: Error = Error::fixed("ERR Number of IDs must be a positive integer");
    const TOO_FEW: Error =
        Error::fixed("ERR The `numids` parameter must match the number of arguments");
    let (mut references, mut ids) = (None, None);
    while let Some(word) = args.word() {
        if *word == *b"ids" {
            let count = args.at_least(1, BAD_COUNT)?;
            ids = Some(args.several(count).ok_or(TOO_FEW)?);
        } else if references.replace(references_option(&word).ok_or(Error::SYNTAX)?).is_some() {
            return Err(Error::SYNTAX);
        }
    }
    Ok((references.unwrap_or_default(), ids.ok_or(Error::fixed("ERR IDS option is required"))?))
}

fn none_found(ids: &[Bytes]) -> Reply {
    Reply::array(ids.iter().map(|_| NOT_FOUND))
}

fn xdelex(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let (stream, (references, ids)) = (open(call, key)?, parse(args)?);
    let Some(stream) = stream else { return Ok(none_found(ids)) };
    delete(call, (key, stream), None, references, ids)
}

fn xackdel(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, name) = (args.bytes()?, args.bytes()?);
    let (stream, (references, ids)) = (call.reading(true, |call| open(call, key))?, parse(args)?);
    let Some(mut stream) = stream else { return Ok(none_found(ids)) };
    let Some(group) = stream.group(call.txn, name)? else { return Ok(none_found(ids)) };
    delete(call, (key, stream), Some(&group), references, ids)
}

/// With a group, only the entries that are pending there are acknowledged and deleted.
fn delete(
    call: &mut Call,
    (key, mut stream): (&Bytes, Stream),
    group: Option<&Group>,
    references: References,
    ids: &[Bytes],
) -> Result<Reply> {
    let (ids, old_len) = (id::all_exact(ids)?, stream.len());
    let (readers, mut answers) = (stream.readers(call.txn, references)?, Vec::new());
    stream.prefetch_deletions(call.txn, &readers, &ids)?;
    if let Some(group) = group {
        stream.prefetch_pending(call.txn, group, ids.iter().copied())?;
    }
    for id in ids {
        call.txn.charge(1)?;
        if let Some(group) = group
            && !stream.remove_pending(call.txn, group, id)?
        {
            answers.push(NOT_FOUND);
            continue;
        }
        answers.push(match stream.delete_for(call.txn, &readers, id)? {
            Deletion::StillReferenced => STILL_REFERENCED,
            Deletion::Missing if group.is_none() => NOT_FOUND,
            Deletion::Missing | Deletion::Deleted => DELETED,
        });
    }
    let has_deleted = stream.len() < old_len;
    stream.save(call.txn)?;
    if has_deleted {
        call.notify(EventClass::STREAM, "xdel", key);
    }
    Ok(Reply::array(answers))
}
