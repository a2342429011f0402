//! Strings.

use rutile_data::{Entry, RedisEncoding, Str};
use rutile_resp::int_bytes;

use super::comparison::{Comparison, delex, delex_usage, delifeq, digest};
use super::increx::increx;
use super::lcs::lcs;
use super::prelude::*;
use super::timing::{MILLISECONDS, SECONDS, Timing};
use crate::args::int;
use crate::command::KeyUse;
use crate::long_double::{LongDouble, MAX_TEXT_BYTES};

pub const FAMILY: Family =
    Family { group: "string", categories: Categories::STRING, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::write("append", 3, append).keys(&[Keys::At(1, INSERT)]).flags(GROWS_FAST)
        .about("key value", "Adds bytes to the end of a string, creating it if need be."),
    Command::write("decr", 2, |call, args| add(call, args.bytes()?, -1)).keys(&[Keys::At(1, READ_UPDATE)]).flags(GROWS_FAST)
        .about("key", "Subtracts one from an integer, counting a missing key as zero."),
    Command::write("decrby", 3, decrby).keys(&[Keys::At(1, READ_UPDATE)]).flags(GROWS_FAST)
        .about("key decrement", "Subtracts from an integer, counting a missing key as zero."),
    Command::write("delex", -2, delex).keys(&[Keys::Varying(1, DELETE, delex_usage)]).flags(FAST)
        .about("key [IFEQ ifeq-value | IFNE ifne-value | IFDEQ ifdeq-digest | IFDNE ifdne-digest]", "Deletes a key, or a string whose value or digest meets a condition."),
    Command::write("delifeq", 3, delifeq).keys(&[Keys::At(1, REMOVE)]).flags(FAST)
        .about("key value", "Deletes a string if it has this value.")
        .differs("It is Valkey's. Redis has DELEX with IFEQ."),
    Command::read("digest", 2, digest).keys(&[Keys::At(1, READ)]).flags(FAST)
        .about("key", "Gives a string's 64-bit XXH3 hash, for the conditions of SET and DELEX."),
    Command::read("get", 2, get).keys(&[Keys::At(1, READ)]).flags(FAST)
        .about("key", "Reads a string."),
    Command::write("getdel", 2, getdel).keys(&[Keys::At(1, READ_DELETE)]).flags(FAST)
        .about("key", "Reads a string and deletes it."),
    Command::write("getex", -2, getex).keys(&[Keys::At(1, READ_UPDATE)]).flags(FAST)
        .about("key [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | PERSIST]", "Reads a string and changes its expiry."),
    Command::read("getrange", 4, getrange).keys(&[Keys::At(1, READ)])
        .about("key start end", "Reads part of a string, both ends included."),
    Command::write("getset", 3, getset).keys(&[Keys::At(1, READ_UPDATE)]).flags(GROWS_FAST)
        .about("key value", "Stores a string and gives back the one it replaces."),
    Command::write("incr", 2, |call, args| add(call, args.bytes()?, 1)).keys(&[Keys::At(1, READ_UPDATE)]).flags(GROWS_FAST)
        .about("key", "Adds one to an integer, counting a missing key as zero."),
    Command::write("incrby", 3, |call, args| add(call, args.bytes()?, args.int()?)).keys(&[Keys::At(1, READ_UPDATE)]).flags(GROWS_FAST)
        .about("key increment", "Adds to an integer, counting a missing key as zero."),
    Command::write("incrbyfloat", 3, incrbyfloat).keys(&[Keys::At(1, READ_UPDATE)]).flags(GROWS_FAST)
        .about("key increment", "Adds to a decimal number, counting a missing key as zero."),
    Command::write("increx", -2, increx).keys(&[Keys::At(1, READ_UPDATE)]).flags(GROWS_FAST)
        .about("key [BYFLOAT float | BYINT integer] [SATURATE] [LBOUND lowerbound] [UBOUND upperbound] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | PERSIST] [ENX]", "Adds to a number within bounds and changes its expiry, and gives the result and what was added."),
    Command::read("lcs", -3, lcs).keys(&[Keys::Pair(1, READ)])
        .about("key1 key2 [LEN] [IDX] [MINMATCHLEN min-match-len] [WITHMATCHLEN]", "Finds the longest subsequence that two strings share."),
    Command::read("mget", -2, mget).keys(&[Keys::all_from(1, READ)]).flags(FAST).tips(&[tip::MULTI_SHARD])
        .about("key [key ...]", "Reads several strings at one instant."),
    Command::write("mset", -3, mset).keys(&[Keys::Every { first: 1, step: 2, usage: OVERWRITE }]).flags(GROWS).tips(&[tip::MULTI_SHARD, tip::ALL_SUCCEEDED])
        .about("key value [key value ...]", "Stores several strings in one step."),
    Command::write("msetex", -4, msetex).keys(&[Keys::CountedPairs(1, OVERWRITE)]).flags(GROWS).tips(&[tip::MULTI_SHARD, tip::ALL_SUCCEEDED])
        .about("numkeys key value [key value ...] [NX | XX] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL]", "Stores several strings with one expiry, or none if a key fails the condition."),
    Command::write("msetnx", -3, msetnx).keys(&[Keys::Every { first: 1, step: 2, usage: CREATE }]).flags(GROWS)
        .about("key value [key value ...]", "Stores several strings, or none if any of the keys exists."),
    Command::write("psetex", 4, |call, args| setex(call, args, MILLISECONDS)).keys(&[Keys::At(1, OVERWRITE)]).flags(GROWS)
        .about("key milliseconds value", "Stores a string that expires after some milliseconds."),
    Command::write("set", -3, set).keys(&[Keys::Varying(1, READ_UPDATE, set_usage)]).flags(GROWS)
        .about("key value [NX | XX | IFEQ ifeq-value | IFNE ifne-value | IFDEQ ifdeq-digest | IFDNE ifdne-digest] [GET] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL]", "Stores a string in place of whatever the key holds."),
    Command::write("setex", 4, |call, args| setex(call, args, SECONDS)).keys(&[Keys::At(1, OVERWRITE)]).flags(GROWS)
        .about("key seconds value", "Stores a string that expires after some seconds."),
    Command::write("setnx", 3, msetnx).keys(&[Keys::At(1, CREATE)]).flags(GROWS_FAST)
        .about("key value", "Stores a string unless the key exists."),
    Command::write("setrange", 4, setrange).keys(&[Keys::At(1, UPDATE)]).flags(GROWS)
        .about("key offset value", "Overwrites part of a string, padding it with zero bytes if need be."),
    Command::read("strlen", 2, |call, args| Ok(call.string(args.bytes()?)?.len().into())).keys(&[Keys::At(1, INSPECT)]).flags(FAST)
        .about("key", "Counts the bytes of a string."),
    Command::read("substr", 4, getrange).keys(&[Keys::At(1, READ)])
        .about("key start end", "An old name for GETRANGE."),
];

/// The length of the longest integer, `i64::MIN`.
pub(super) const MAX_INTEGER_BYTES: usize = 20;

fn store(call: &mut Call, entry: &mut Entry, value: &Bytes, expires_at: Option<u64>) -> Result<()> {
    Ok(Str::replace(call.txn, entry, value.clone(), RedisEncoding::of_string(value), expires_at)?)
}

/// Stores a whole new value, as SET does.
fn assign(
    call: &mut Call,
    key: &Bytes,
    entry: &mut Entry,
    value: &Bytes,
    expires_at: Option<u64>,
) -> Result<()> {
    let old = entry.kind();
    store(call, entry, value, expires_at)?;
    call.notify_overwritten(key, old, Some(Kind::STRING));
    call.notify(EventClass::STRING, "set", key);
    Ok(())
}

/// Looks up a string that a command both answers with and changes.
fn string_to_read(call: &mut Call, key: &Bytes) -> Result<Str> {
    call.reading(true, |call| call.string(key))
}

fn get(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(call.string(args.bytes()?)?.get(call.txn)?.into())
}

fn mget(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let values = args.rest().iter().map(|key| match Str::of(call.entry(key)?) {
        Ok(string) => Ok(string.get(call.txn)?.into()),
        Err(_wrong_type) => Ok(Reply::Null),
    });
    values.collect::<Result<_>>().map(Reply::Array)
}

/// The expiry option of SET and its kin. It may be repeated, but not mixed with another.
#[derive(Clone, Copy, Default)]
pub(super) enum Expiry<'a> {
    #[default]
    Absent,
    /// KEEPTTL or PERSIST.
    Keyword,
    Time(Timing, &'a Bytes),
}

impl<'a> Expiry<'a> {
    fn parse(&mut self, word: &[u8], keyword: &[u8], args: &mut Args<'a>) -> Result<()> {
        *self = match (*self, Timing::of_option(word)) {
            (Self::Absent | Self::Keyword, None) if word == keyword => Self::Keyword,
            (Self::Absent, Some(timing)) => Self::Time(timing, args.bytes()?),
            (Self::Time(first, _), Some(timing)) if first == timing => {
                Self::Time(timing, args.bytes()?)
            }
            _ => return Err(Error::SYNTAX),
        };
        Ok(())
    }

    pub(super) fn deadline(self, call: &Call, command: &str) -> Result<Option<u64>> {
        let Self::Time(timing, amount) = self else { return Ok(None) };
        let deadline =
            Some(int(amount)?).filter(|amount| *amount > 0).and_then(|n| timing.deadline(n, call));
        deadline.map(|at| Some(at as u64)).ok_or_else(|| Error::expire_time(command))
    }
}

/// Deletes a key whose new value would have expired already, and returns whether that is so.
pub(super) fn expire_at_birth(
    call: &mut Call,
    key: &Bytes,
    entry: &mut Entry,
    deadline: Option<u64>,
) -> Result<bool> {
    let is_past = deadline.is_some_and(|deadline| deadline <= call.txn.expiry_horizon());
    if is_past {
        call.delete(key, entry)?;
        call.txn.events.stats.keys.expired_keys += 1;
    }
    Ok(is_past)
}

/// SET reads its key only to give the old value, or to compare it.
fn set_usage(words: &[Bytes]) -> KeyUse {
    let options = words.get(3..).unwrap_or_default();
    if options.iter().any(|option| option.eq_ignore_ascii_case(b"get")) {
        READ_UPDATE
    } else if Comparison::is_among(options) {
        UPDATE
    } else {
        OVERWRITE
    }
}

fn set(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, value) = (args.bytes()?, args.bytes()?);
    let (mut must_exist, mut get, mut expiry) = (None, false, Expiry::default());
    let mut condition: Option<(Comparison, &Bytes)> = None;
    while let Some(word) = args.word() {
        match (&*word, Comparison::of_option(&word)) {
            (b"nx", _) if must_exist != Some(true) => must_exist = Some(false),
            (b"xx", _) if must_exist != Some(false) => must_exist = Some(true),
            (b"get", _) => get = true,
            (_, Some(new))
                if must_exist.is_none() && condition.is_none_or(|(old, _)| old == new) =>
            {
                condition = Some((new, args.bytes()?));
            }
            (other, _) => expiry.parse(other, b"keepttl", args)?,
        }
    }
    let deadline = expiry.deadline(call, args.command)?;
    let (mut entry, old) = match call.reading(get, |call| call.entry(key))? {
        entry if get => {
            let string = Str::of(entry)?;
            let old = string.get(call.txn)?;
            (string.entry, Some(old.into()))
        }
        entry => (entry, None),
    };
    if must_exist.is_some_and(|must_exist| must_exist != entry.exists()) {
        return Ok(old.unwrap_or(Reply::Null));
    }
    if let Some((comparison, operand)) = condition {
        let string = Str::of(entry)?;
        if !comparison.holds(call, &string, operand)? {
            return Ok(old.unwrap_or(Reply::Null));
        }
        entry = string.entry;
    }
    if expire_at_birth(call, key, &mut entry, deadline)? {
        return Ok(old.unwrap_or(Reply::OK));
    }
    let expires_at = if matches!(expiry, Expiry::Keyword) { entry.expires_at() } else { deadline };
    assign(call, key, &mut entry, value, expires_at)?;
    if deadline.is_some() {
        call.notify(EventClass::GENERIC, "expire", key);
    }
    Ok(old.unwrap_or(Reply::OK))
}

fn setex(call: &mut Call, args: &mut Args, timing: Timing) -> Result<Reply> {
    let (key, amount, value) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let deadline = Expiry::Time(timing, amount).deadline(call, args.command)?;
    let mut entry = call.entry(key)?;
    assign(call, key, &mut entry, value, deadline)?;
    call.notify(EventClass::GENERIC, "expire", key);
    Ok(Reply::OK)
}

fn mset(call: &mut Call, args: &mut Args) -> Result<Reply> {
    for [key, value] in args.pairs()? {
        let mut entry = call.entry(key)?;
        assign(call, key, &mut entry, value, None)?;
    }
    Ok(Reply::OK)
}

fn msetex(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let count = args.int_in(1..=i32::MAX.into());
    let count = count.map_err(|_| Error::other("invalid numkeys value"))? as u64;
    let words =
        args.several(count * 2).ok_or(Error::fixed("ERR wrong number of key-value pairs"))?;
    let (pairs, mut must_exist, mut expiry) = (words.as_chunks().0, None, Expiry::default());
    while let Some(word) = args.word() {
        match &*word {
            b"nx" if must_exist != Some(true) => must_exist = Some(false),
            b"xx" if must_exist != Some(false) => must_exist = Some(true),
            other => expiry.parse(other, b"keepttl", args)?,
        }
    }
    let deadline = expiry.deadline(call, args.command)?;
    if let Some(must_exist) = must_exist {
        for [key, _] in pairs {
            if call.entry(key)?.exists() != must_exist {
                return Ok(false.into());
            }
        }
    }
    for [key, value] in pairs {
        let mut entry = call.entry(key)?;
        let expires_at =
            if matches!(expiry, Expiry::Keyword) { entry.expires_at() } else { deadline };
        let old = entry.kind();
        store(call, &mut entry, value, expires_at)?;
        call.notify_overwritten(key, old, Some(Kind::STRING));
        // Redis raises these in the opposite order to SET's.
        if deadline.is_some() {
            call.notify(EventClass::GENERIC, "expire", key);
        }
        call.notify(EventClass::STRING, "set", key);
    }
    Ok(true.into())
}

fn msetnx(call: &mut Call, args: &mut Args) -> Result<Reply> {
    for [key, _] in args.clone().pairs()? {
        if call.entry(key)?.exists() {
            return Ok(false.into());
        }
    }
    mset(call, args).map(|_| true.into())
}

fn getset(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let mut string = string_to_read(call, key)?;
    let old = string.get(call.txn)?;
    assign(call, key, &mut string.entry, args.bytes()?, None)?;
    Ok(old.into())
}

fn getdel(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let mut string = string_to_read(call, key)?;
    let old = string.get(call.txn)?;
    if string.entry.delete(call.txn)? {
        call.notify(EventClass::GENERIC, "del", key);
    }
    Ok(old.into())
}

fn getex(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, mut expiry) = (args.bytes()?, Expiry::default());
    while let Some(word) = args.word() {
        expiry.parse(&word, b"persist", args)?;
    }
    let mut string = string_to_read(call, key)?;
    let Some(value) = string.get(call.txn)? else { return Ok(Reply::Null) };
    match expiry.deadline(call, args.command)? {
        Some(deadline) if deadline <= call.txn.expiry_horizon() => {
            string.entry.delete(call.txn)?;
            call.notify(EventClass::GENERIC, "del", key);
        }
        None if matches!(expiry, Expiry::Absent) || string.entry.expires_at().is_none() => {}
        deadline => {
            string.entry.set_expiry(call.txn, deadline)?;
            call.notify(
                EventClass::GENERIC,
                if deadline.is_some() { "expire" } else { "persist" },
                key,
            );
        }
    }
    Ok(value.into())
}

fn getrange(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, start, end) = (args.bytes()?, args.int()?, args.int()?);
    let string = call.string(key)?;
    if end < start && start < 0 {
        return Ok(Bytes::new().into());
    }
    // Unlike a list's index, one before the start counts as the first byte.
    let offset =
        |index: i64| if index < 0 { (index + string.len() as i64).max(0) } else { index } as usize;
    Ok(string.read(call.txn, offset(start)..offset(end).saturating_add(1))?.into())
}

fn write(call: &mut Call, string: &mut Str, offset: usize, value: &[u8]) -> Result<Reply> {
    if offset.saturating_add(value.len()) > call.max_bulk_bytes() {
        return Err(Error::STRING_TOO_LONG);
    }
    string.write(call.txn, offset, value)?;
    Ok(string.len().into())
}

fn setrange(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, offset, value) = (args.bytes()?, args.int()?, args.bytes()?);
    let offset = usize::try_from(offset).map_err(|_| Error::other("offset is out of range"))?;
    let mut string = call.string(key)?;
    if value.is_empty() {
        return Ok(string.len().into());
    }
    write(call, &mut string, offset, value)
        .inspect(|_| call.notify(EventClass::STRING, "setrange", key))
}

fn append(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, value) = (args.bytes()?, args.bytes()?);
    let mut string = call.string(key)?;
    if string.entry.exists() {
        let end = string.len();
        write(call, &mut string, end, value)?;
    } else {
        store(call, &mut string.entry, value, None)?;
    }
    call.notify(EventClass::STRING, "append", key);
    Ok(string.len().into())
}

fn add(call: &mut Call, key: &Bytes, increment: i64) -> Result<Reply> {
    let mut string = call.string(key)?;
    let text = string.read(call.txn, 0..MAX_INTEGER_BYTES + 1)?;
    let old = if string.entry.exists() { int(&text)? } else { 0 };
    let new = old.checked_add(increment).ok_or(Error::OVERFLOW)?;
    string.set(call.txn, int_bytes(new), RedisEncoding::Int)?;
    call.notify(EventClass::STRING, "incrby", key);
    Ok(new.into())
}

fn decrby(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, increment) = (args.bytes()?, args.int()?.checked_neg());
    add(call, key, increment.ok_or(Error::fixed("ERR decrement would overflow"))?)
}

fn incrbyfloat(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let mut string = call.string(key)?;
    let text = string.read(call.txn, 0..MAX_TEXT_BYTES + 1)?;
    let old = if string.entry.exists() { LongDouble::parse(&text) } else { Some(LongDouble::ZERO) };
    let (old, increment) = old.zip(LongDouble::parse(args.bytes()?)).ok_or(Error::NOT_FLOAT)?;
    let new = old.sum_text(increment).ok_or(Error::NOT_FINITE)?;
    string.set(call.txn, new.clone(), RedisEncoding::of_text(&new))?;
    call.notify(EventClass::STRING, "incrbyfloat", key);
    Ok(new.into())
}
