//! Arrays: strings at any index from 0 to 2⁶⁴ − 2, with gaps between them.

mod aggregate;
mod grep;
mod info;
mod regex;

use std::ops::RangeInclusive;

use rutile_data::Direction;
use rutile_data::array::{Array, MAX_INDEX};
use rutile_resp::parse_int;

use super::prelude::*;

pub const FAMILY: Family =
    Family { group: "array", categories: Categories::ARRAY, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::read("arcount", 2, |call, args| Ok(call.array(args.bytes()?)?.count().into()))
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key", "Counts the elements."),
    Command::write("ardel", -3, ardel)
        .keys(&[Keys::At(1, DELETE)])
        .flags(FAST)
        .about("key index [index ...]", "Removes elements, and the array with its last one."),
    Command::write("ardelrange", -4, ardelrange)
        .keys(&[Keys::At(1, DELETE)])
        .about("key start end [start end ...]", "Removes the elements in ranges of indexes."),
    Command::read("arget", 3, arget)
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key index", "Reads the element at an index."),
    Command::read("argetrange", 4, argetrange)
        .keys(&[Keys::At(1, READ)])
        .about("key start end", "Reads up to 1,000,000 indexes in a row, with nil for each gap."),
    Command::read("argrep", -6, grep::argrep)
        .keys(&[Keys::At(1, READ)])
        .about(
            "key start end <EXACT string | MATCH string | GLOB pattern | RE pattern> \
             [<EXACT string | MATCH string | GLOB pattern | RE pattern> ...] \
             [AND | OR] [LIMIT limit] [WITHVALUES] [NOCASE]",
            "Finds the indexes whose elements match strings or patterns.",
        )
        .differs("[Regular expressions](arrays.md#regular-expressions) have limits, and no approximate matching."),
    Command::read("arinfo", -2, info::arinfo)
        .keys(&[Keys::At(1, READ)])
        .about("key [FULL]", "Describes an array.")
        .differs("The directory and the slices are those that Redis would allocate on loading the array."),
    Command::write("arinsert", -3, arinsert)
        .keys(&[Keys::At(1, UPDATE)])
        .flags(GROWS_FAST)
        .about("key value [value ...]", "Stores values from the next index on, and gives the last index used."),
    Command::read("arlastitems", -3, arlastitems)
        .keys(&[Keys::At(1, READ)])
        .about("key count [REV]", "Reads the indexes that ARINSERT or ARRING has used last."),
    Command::read("arlen", 2, |call, args| Ok(unsigned(call.array(args.bytes()?)?.len())))
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key", "Gives the highest index in use, plus one."),
    Command::read("armget", -3, armget)
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key index [index ...]", "Reads the elements at several indexes."),
    Command::write("armset", -4, armset)
        .keys(&[Keys::At(1, UPDATE)])
        .flags(GROWS_FAST)
        .about("key index value [index value ...]", "Stores values at any indexes, and counts those that were free."),
    Command::read("arnext", 2, arnext)
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key", "Gives the index that ARINSERT will use next."),
    Command::read("arop", -5, aggregate::arop).keys(&[Keys::At(1, READ)]).about(
        "key start end <SUM | MIN | MAX | AND | OR | XOR | MATCH value | USED>",
        "Combines or counts the elements in a range of indexes.",
    ),
    Command::write("arring", -4, arring).keys(&[Keys::At(1, UPDATE)]).flags(GROWS).about(
        "key size value [value ...]",
        "Inserts values into a ring buffer, where they replace the oldest.",
    ),
    Command::read("arscan", -4, arscan).keys(&[Keys::At(1, READ)]).about(
        "key start end [LIMIT limit]",
        "Lists the elements in a range with their indexes, passing over gaps.",
    ),
    Command::write("arseek", 3, arseek)
        .keys(&[Keys::At(1, UPDATE)])
        .flags(FAST)
        .about("key index", "Sets the index that ARINSERT and ARRING will use next."),
    Command::write("arset", -4, arset).keys(&[Keys::At(1, UPDATE)]).flags(GROWS_FAST).about(
        "key index value [value ...]",
        "Stores values from an index on, and counts the indexes that were free.",
    ),
];

/// ARGETRANGE makes a reply of any length from a few bytes of input, so it has a limit.
const MAX_RANGE_LEN: u64 = 1_000_000;

const BAD_INDEX: Error = Error::fixed("ERR invalid array index");

/// Reads a number as Redis does: like C's `strtoull`, except that a plain negative one is refused.
/// A master passes indexes on as its clients spelled them.
fn parse_unsigned(text: &[u8]) -> Option<u64> {
    let text = text.split(|byte| *byte == 0).next()?;
    if let Some(number) = parse_int(text) {
        return number.try_into().ok();
    }
    let text =
        str::from_utf8(text).ok()?.trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
    match text.strip_prefix('-') {
        Some(digits) if !digits.starts_with('+') => digits.parse().ok().map(u64::wrapping_neg),
        _ => text.parse().ok(),
    }
}

fn index(text: &[u8]) -> Result<u64> {
    parse_unsigned(text).filter(|index| *index <= MAX_INDEX).ok_or(BAD_INDEX)
}

fn indexes(texts: &[Bytes]) -> Result<Vec<u64>> {
    texts.iter().map(|text| index(text)).collect()
}

/// The indexes from `start` to `end`, either of which may be the higher, and the way between them.
fn span(start: u64, end: u64) -> (RangeInclusive<u64>, Direction) {
    if start <= end {
        (start..=end, Direction::Forward)
    } else {
        (end..=start, Direction::Backward)
    }
}

/// Parses `start end`.
fn range(args: &mut Args) -> Result<(RangeInclusive<u64>, Direction)> {
    Ok(span(index(args.bytes()?)?, index(args.bytes()?)?))
}

/// Parses the count after LIMIT.
fn limit(args: &mut Args) -> Result<u64> {
    match args.int()? {
        limit @ 1.. => Ok(limit as u64),
        _ => Err(Error::other("LIMIT must be positive")),
    }
}

/// An index or a length. The protocol's integers end at 2⁶³ − 1, so a greater one is a big number.
fn unsigned(number: u64) -> Reply {
    i64::try_from(number)
        .map_or_else(|_| Reply::BigNumber(number.to_string().into()), Reply::Integer)
}

fn index_and_value(index: u64, value: Bytes) -> Reply {
    Reply::Array(vec![unsigned(index), value.into()])
}

/// Gives values the indexes from `first` on, unless those would run out.
fn numbered(first: u64, values: &[Bytes]) -> Option<Vec<(u64, Bytes)>> {
    let end = first.checked_add(values.len() as u64)?;
    Some((first..end).zip(values.iter().cloned()).collect())
}

/// Saves an array, and raises the event that is named after the command.
fn save(call: &mut Call, args: &Args, key: &Bytes, array: Array) -> Result<()> {
    let is_empty = array.is_empty();
    array.save(call.txn)?;
    call.notify_removal(EventClass::ARRAY, args.command, key, is_empty);
    Ok(())
}

fn arget(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let array = call.array(args.bytes()?)?;
    Ok(array.get(call.txn, index(args.bytes()?)?)?.into())
}

fn armget(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let array = call.array(args.bytes()?)?;
    let indexes = indexes(args.rest())?;
    array.prefetch(call.txn, indexes.iter().copied())?;
    let values = indexes.into_iter().map(|index| Ok(array.get(call.txn, index)?.into()));
    values.collect::<Result<_>>().map(Reply::Array)
}

fn argetrange(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, (indexes, direction)) = (args.bytes()?, range(args)?);
    let array = call.array(key)?;
    if indexes.end() - indexes.start() >= MAX_RANGE_LEN {
        return Err(Error::other(format_args!("range exceeds maximum of {MAX_RANGE_LEN} items")));
    }
    let mut values = array.values(call.txn, indexes)?;
    if direction == Direction::Backward {
        values.reverse();
    }
    Ok(Reply::array(values))
}

fn arscan(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, (indexes, direction)) = (args.bytes()?, range(args)?);
    let limit = match args.len() {
        0 => u64::MAX,
        2 if args.accept("limit") => limit(args)?,
        2 => return Err(Error::SYNTAX),
        _ => return Err(Error::arity(args.command)),
    };
    let mut elements = call.array(key)?.elements(call.txn, indexes, direction, limit)?;
    let mut found = Vec::new();
    while let Some((index, value)) = elements.next(call.txn)? {
        found.push(index_and_value(index, value));
    }
    Ok(Reply::Array(found))
}

fn store(call: &mut Call, args: &Args, key: &Bytes, elements: &[(u64, Bytes)]) -> Result<Reply> {
    let mut array = call.array(key)?;
    let added = array.set(call.txn, elements)?;
    save(call, args, key, array)?;
    Ok(added.into())
}

fn arset(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, first) = (args.bytes()?, index(args.bytes()?)?);
    let elements = numbered(first, args.rest()).ok_or(Error::fixed("ERR array index overflow"))?;
    store(call, args, key, &elements)
}

fn armset(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, pairs) = (args.bytes()?, args.pairs()?);
    let elements = pairs.iter().map(|[text, value]| Ok((index(text)?, value.clone())));
    store(call, args, key, &elements.collect::<Result<Vec<_>>>()?)
}

fn remove(
    call: &mut Call,
    args: &Args,
    key: &Bytes,
    ranges: &[RangeInclusive<u64>],
) -> Result<Reply> {
    let mut array = call.array(key)?;
    array.prefetch(call.txn, ranges.iter().flat_map(|range| [*range.start(), range.end() + 1]))?;
    let mut removed = 0;
    for range in ranges {
        removed += array.remove(call.txn, range.clone())?;
    }
    if removed > 0 {
        save(call, args, key, array)?;
    }
    Ok(removed.into())
}

fn ardel(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, indexes) = (args.bytes()?, indexes(args.rest())?);
    remove(call, args, key, &Vec::from_iter(indexes.into_iter().map(|index| index..=index)))
}

fn ardelrange(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, pairs) = (args.bytes()?, args.pairs()?);
    let ranges = pairs.iter().map(|[start, end]| Ok(span(index(start)?, index(end)?).0));
    remove(call, args, key, &ranges.collect::<Result<Vec<_>>>()?)
}

fn arinsert(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let mut array = call.array(key)?;
    let first = array.next_index();
    let elements = numbered(first, args.rest()).ok_or(Error::fixed("ERR insert index overflow"))?;
    array.set(call.txn, &elements)?;
    let next = first + elements.len() as u64;
    array.set_next_index(next);
    save(call, args, key, array)?;
    Ok(unsigned(next - 1))
}

fn arring(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let size = match parse_int(args.bytes()?) {
        Some(size @ 1..) => size as u64,
        Some(_) => return Err(Error::other("size must be positive")),
        None => return Err(Error::other("invalid size")),
    };
    let mut array = call.array(key)?;
    array.insert_in_ring(call.txn, size, args.rest())?;
    let last = array.next_index() - 1;
    save(call, args, key, array)?;
    Ok(last.into())
}

fn arnext(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let next = call.array(args.bytes()?)?.next_index();
    Ok(if next <= MAX_INDEX { unsigned(next) } else { Reply::Null })
}

fn arseek(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, next) = (args.bytes()?, parse_unsigned(args.bytes()?).ok_or(BAD_INDEX)?);
    let mut array = call.array(key)?;
    if array.is_empty() {
        return Ok(false.into());
    }
    array.set_next_index(next);
    save(call, args, key, array)?;
    Ok(true.into())
}

fn arlastitems(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let count @ 1.. = parse_int(args.bytes()?).ok_or(Error::fixed("ERR invalid COUNT"))? else {
        return Ok(Reply::Array(Vec::new()));
    };
    if args.len() > 1 {
        return Err(Error::arity(args.command));
    }
    let is_newest_first = args.accept("rev");
    args.end()?;
    let mut values = call.array(key)?.latest(call.txn, count as u64)?;
    if is_newest_first {
        values.reverse();
    }
    Ok(Reply::array(values))
}
