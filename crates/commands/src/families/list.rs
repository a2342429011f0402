//! Lists: adding elements, and reaching them by index or by value.

use std::ops::Range;

use rutile_data::End::{self, Left, Right};

use super::list_pop::push_event;
use super::prelude::*;

pub const FAMILY: Family =
    Family { group: "list", categories: Categories::LIST, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::read("lindex", 3, lindex)
        .keys(&[Keys::At(1, READ)])
        .about("key index", "Reads one element. A negative index counts from the right."),
    Command::write("linsert", 5, linsert).keys(&[Keys::At(1, INSERT)]).flags(GROWS).about(
        "key <BEFORE | AFTER> pivot element",
        "Inserts an element next to the leftmost copy of another.",
    ),
    Command::read("llen", 2, |call, args| Ok(call.list(args.bytes()?)?.len().into()))
        .keys(&[Keys::At(1, INSPECT)])
        .flags(FAST)
        .about("key", "Counts the elements."),
    Command::read("lpos", -3, lpos).keys(&[Keys::At(1, READ)]).about(
        "key element [RANK rank] [COUNT num-matches] [MAXLEN len]",
        "Finds the indexes at which an element stands.",
    ),
    Command::write("lpush", -3, |call, args| push(call, args, Left, true))
        .keys(&[Keys::At(1, INSERT)])
        .flags(GROWS_FAST)
        .about("key element [element ...]", "Adds elements on the left, one after another."),
    Command::write("lpushx", -3, |call, args| push(call, args, Left, false))
        .keys(&[Keys::At(1, INSERT)])
        .flags(GROWS_FAST)
        .about("key element [element ...]", "Adds elements on the left, if the list exists."),
    Command::read("lrange", 4, lrange)
        .keys(&[Keys::At(1, READ)])
        .about("key start stop", "Reads the elements from one index to another, both included."),
    Command::write("lrem", 4, lrem).keys(&[Keys::At(1, DELETE)]).about(
        "key count element",
        "Removes copies of an element: from the right if the count is negative, and all if it is 0.",
    ),
    Command::write("lset", 4, lset)
        .keys(&[Keys::At(1, UPDATE)])
        .flags(GROWS)
        .about("key index element", "Replaces one element.")
        .differs("An index beyond 32 bits is out of range, where Redis drops its high bits."),
    Command::write("ltrim", 4, ltrim)
        .keys(&[Keys::At(1, DELETE)])
        .about("key start stop", "Keeps only the elements from one index to another."),
    Command::write("rpush", -3, |call, args| push(call, args, Right, true))
        .keys(&[Keys::At(1, INSERT)])
        .flags(GROWS_FAST)
        .about("key element [element ...]", "Adds elements on the right, one after another."),
    Command::write("rpushx", -3, |call, args| push(call, args, Right, false))
        .keys(&[Keys::At(1, INSERT)])
        .flags(GROWS_FAST)
        .about("key element [element ...]", "Adds elements on the right, if the list exists."),
];

/// An index as counted from the left, unless it lies before the first element.
fn absolute(index: i64, len: u64) -> Option<u64> {
    u64::try_from(index).ok().or_else(|| len.checked_add_signed(index))
}

/// The indexes from `start` to `stop` inclusive that a list of `len` elements has.
fn span(start: i64, stop: i64, len: u64) -> Range<u64> {
    let end = absolute(stop, len).map_or(0, |stop| len.min(stop + 1));
    absolute(start, len).unwrap_or(0).min(end)..end
}

/// The end that a signed count or rank starts from.
fn end_for(count: i64) -> End {
    if count < 0 { Right } else { Left }
}

fn zero_for_all(count: u64) -> u64 {
    if count == 0 { u64::MAX } else { count }
}

fn push(call: &mut Call, args: &mut Args, end: End, may_create: bool) -> Result<Reply> {
    let key = args.bytes()?;
    let mut list = call.list(key)?;
    if !may_create && list.is_empty() {
        return Ok(Reply::Integer(0));
    }
    list.push(call.txn, end, args.rest())?;
    let len = list.len();
    list.save(call.txn)?;
    call.notify(EventClass::LIST, push_event(end), key);
    Ok(len.into())
}

fn lindex(call: &mut Call, args: &mut Args) -> Result<Reply> {
    // Redis looks at the key before it parses the index.
    let list = call.list(args.bytes()?)?;
    if list.is_empty() {
        return Ok(Reply::Null);
    }
    let Some(index) = absolute(args.int()?, list.len()) else { return Ok(Reply::Null) };
    Ok(list.get(call.txn, index)?.into())
}

fn lset(call: &mut Call, args: &mut Args) -> Result<Reply> {
    const NO_SUCH_INDEX: Error = Error::fixed("ERR index out of range");
    let key = args.bytes()?;
    let mut list = call.list(key)?;
    if list.is_empty() {
        return Err(Error::NO_SUCH_KEY);
    }
    let index = absolute(args.int()?, list.len()).ok_or(NO_SUCH_INDEX)?;
    if !list.set(call.txn, index, args.bytes()?)? {
        return Err(NO_SUCH_INDEX);
    }
    list.save(call.txn)?;
    call.notify(EventClass::LIST, "lset", key);
    Ok(Reply::OK)
}

fn lrange(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, start, stop) = (args.bytes()?, args.int()?, args.int()?);
    let list = call.list(key)?;
    Ok(Reply::array(list.range(call.txn, span(start, stop, list.len()), Left)?))
}

fn ltrim(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, start, stop) = (args.bytes()?, args.int()?, args.int()?);
    let mut list = call.list(key)?;
    let (existed, kept) = (!list.is_empty(), span(start, stop, list.len()));
    list.trim(call.txn, kept.clone())?;
    list.save(call.txn)?;
    if existed {
        call.notify_removal(EventClass::LIST, "ltrim", key, kept.is_empty());
    }
    Ok(Reply::OK)
}

fn linsert(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let offset = match args.word().as_deref() {
        Some(b"before") => 0,
        Some(b"after") => 1,
        _ => return Err(Error::SYNTAX),
    };
    let (pivot, element, mut list) = (args.bytes()?, args.bytes()?, call.list(key)?);
    let Some(index) = list.find(call.txn, pivot, 0..list.len(), Left, 0..1)?.pop() else {
        return Ok(Reply::Integer(if list.is_empty() { 0 } else { -1 }));
    };
    list.insert(call.txn, index + offset, element)?;
    let len = list.len();
    list.save(call.txn)?;
    call.notify(EventClass::LIST, "linsert", key);
    Ok(len.into())
}

fn lrem(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, count, element) = (args.bytes()?, args.int_in(-i64::MAX..=i64::MAX)?, args.bytes()?);
    let (mut list, limit) = (call.list(key)?, zero_for_all(count.unsigned_abs()));
    let removed = list.remove(call.txn, element, end_for(count), limit)?;
    if removed > 0 {
        call.notify_removal(EventClass::LIST, "lrem", key, list.is_empty());
    }
    list.save(call.txn)?;
    Ok(removed.into())
}

fn lpos(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, element) = (args.bytes()?, args.bytes()?);
    let (mut rank, mut count, mut max_len) = (1, None, 0);
    while let Some(word) = args.word() {
        match &*word {
            b"rank" => rank = args.int_in(-i64::MAX..=i64::MAX)?,
            b"count" => {
                count = Some(args.at_least(0, Error::fixed("ERR COUNT can't be negative"))?);
            }
            b"maxlen" => {
                max_len = args.at_least(0, Error::fixed("ERR MAXLEN can't be negative"))?
            }
            _ => return Err(Error::SYNTAX),
        }
        if rank == 0 {
            return Err(Error::other(
                "RANK can't be zero: use 1 to start from the first match, 2 from the second ... \
                 or use negative to start from the end of the list",
            ));
        }
    }
    let (list, from, skipped) = (call.list(key)?, end_for(rank), rank.unsigned_abs() - 1);
    let matches = skipped..skipped.saturating_add(count.map_or(1, zero_for_all));
    let within = list.near(from, zero_for_all(max_len));
    let mut found = list.find(call.txn, element, within, from, matches)?;
    Ok(if count.is_some() { Reply::array(found) } else { found.pop().into() })
}
