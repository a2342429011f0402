//! Taking elements off the ends of lists.
//!
//! The operations give `None` when there is nothing to take, and have then changed nothing, so a
//! caller can wait and try them again.

use rutile_data::End::{self, Left, Right};

use super::prelude::*;

pub const FAMILY: Family =
    Family { group: "list", categories: Categories::LIST, commands: COMMANDS };

pub const SOURCE_AND_DESTINATION: &[Keys] = &[Keys::At(1, READ_DELETE), Keys::At(2, INSERT)];

const COMMANDS: &[Command] = &[
    Command::write("lmove", 5, lmove).keys(SOURCE_AND_DESTINATION).flags(GROWS).about(
        "source destination <LEFT | RIGHT> <LEFT | RIGHT>",
        "Moves an element from an end of one list to an end of another, or of the same.",
    ),
    Command::write("lmpop", -4, lmpop).keys(&[Keys::Counted(1, READ_DELETE)]).about(
        "numkeys key [key ...] <LEFT | RIGHT> [COUNT count]",
        "Takes elements from the first of the lists that exists.",
    ),
    Command::write("lpop", -2, |call, args| pop(call, args, Left))
        .keys(&[Keys::At(1, READ_DELETE)])
        .flags(FAST)
        .about("key [count]", "Takes elements from the left."),
    Command::write("rpop", -2, |call, args| pop(call, args, Right))
        .keys(&[Keys::At(1, READ_DELETE)])
        .flags(FAST)
        .about("key [count]", "Takes elements from the right."),
    Command::write("rpoplpush", 3, rpoplpush)
        .keys(SOURCE_AND_DESTINATION)
        .flags(GROWS)
        .about("source destination", "An old form of LMOVE from the right to the left."),
];

/// Parses `LEFT` or `RIGHT`.
pub fn end(args: &mut Args) -> Result<End> {
    match args.word().as_deref() {
        Some(b"left") => Ok(Left),
        Some(b"right") => Ok(Right),
        _ => Err(Error::SYNTAX),
    }
}

pub fn push_event(end: End) -> &'static str {
    match end {
        Left => "lpush",
        Right => "rpush",
    }
}

fn pop_event(end: End) -> &'static str {
    match end {
        Left => "lpop",
        Right => "rpop",
    }
}

/// Takes up to `count` elements from the first of `keys` that exists, and says which that is.
pub fn pop_first<'k>(
    call: &mut Call,
    keys: &'k [Bytes],
    end: End,
    count: u64,
) -> Result<Option<(&'k Bytes, Vec<Bytes>)>> {
    for key in keys {
        let mut list = call.list(key)?;
        if !list.is_empty() {
            let popped = list.pop(call.txn, end, count)?;
            if !popped.is_empty() {
                call.notify_removal(EventClass::LIST, pop_event(end), key, list.is_empty());
            }
            list.save(call.txn)?;
            call.log_as(|| [pop_event(end).into(), key.clone(), popped.len().to_string().into()]);
            return Ok(Some((key, popped)));
        }
    }
    Ok(None)
}

/// Moves one element and returns it. The destination's type matters only if there is one.
pub fn move_element(
    call: &mut Call,
    (source_key, from): (&Bytes, End),
    (destination_key, to): (&Bytes, End),
) -> Result<Option<Bytes>> {
    let mut source = call.list(source_key)?;
    if source.is_empty() {
        return Ok(None);
    }
    // Two handles on one key would not see each other's changes.
    let is_rotation = source_key == destination_key;
    let mut destination = (!is_rotation).then(|| call.list(destination_key)).transpose()?;
    let mut moved = source.pop(call.txn, from, 1)?;
    destination.as_mut().unwrap_or(&mut source).push(call.txn, to, &moved)?;
    let is_emptied = source.is_empty();
    source.save(call.txn)?;
    destination.map(|list| list.save(call.txn)).transpose()?;
    call.log_as(|| {
        let side = |end| Bytes::from(if matches!(end, Left) { "LEFT" } else { "RIGHT" });
        ["LMOVE".into(), source_key.clone(), destination_key.clone(), side(from), side(to)]
    });
    call.notify(EventClass::LIST, push_event(to), destination_key);
    call.notify_removal(EventClass::LIST, pop_event(from), source_key, is_emptied);
    Ok(moved.pop())
}

/// The arguments of LMPOP.
pub struct MultiPop<'a> {
    pub keys: &'a [Bytes],
    end: End,
    count: u64,
}

impl<'a> MultiPop<'a> {
    /// Parses from `numkeys` to the end.
    pub fn parse(args: &mut Args<'a>) -> Result<Self> {
        let key_count = args.at_least(1, Error::NO_KEYS)?;
        let (keys, end) = (args.several(key_count).ok_or(Error::SYNTAX)?, end(args)?);
        let count = match args.accept("count") {
            true => args.at_least(1, Error::fixed("ERR count should be greater than 0"))?,
            false => 1,
        };
        args.end()?;
        Ok(Self { keys, end, count })
    }

    pub fn run(&self, call: &mut Call) -> Result<Option<Reply>> {
        let popped = pop_first(call, self.keys, self.end, self.count)?;
        Ok(popped.map(|(key, elements)| Reply::array([key.clone().into(), Reply::array(elements)])))
    }
}

fn pop(call: &mut Call, args: &mut Args, end: End) -> Result<Reply> {
    let key = std::slice::from_ref(args.bytes()?);
    match args.len() {
        0 => Ok(pop_first(call, key, end, 1)?.and_then(|(_, mut popped)| popped.pop()).into()),
        1 => {
            let popped = pop_first(call, key, end, args.at_least(0, Error::NOT_POSITIVE)?)?;
            Ok(popped.map_or(Reply::NullArray, |(_, elements)| Reply::array(elements)))
        }
        _ => Err(Error::arity(args.command)),
    }
}

fn lmpop(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(MultiPop::parse(args)?.run(call)?.unwrap_or(Reply::NullArray))
}

fn lmove(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (source, destination, from, to) = (args.bytes()?, args.bytes()?, end(args)?, end(args)?);
    move_element(call, (source, from), (destination, to)).map(Reply::from)
}

fn rpoplpush(call: &mut Call, args: &mut Args) -> Result<Reply> {
    move_element(call, (args.bytes()?, Right), (args.bytes()?, Left)).map(Reply::from)
}
