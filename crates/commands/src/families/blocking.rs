//! Pops that wait for data.
//!
//! Each tries its plain form, and if there is nothing to take says what it waits for. The executor
//! keeps the client in a wait queue, and runs the same command again when a key has data.

use std::time::Duration;

use rutile_data::End::{self, Left, Right};
use rutile_data::{Direction, Kind};

use super::list_pop::{self, MultiPop, SOURCE_AND_DESTINATION};
use super::prelude::*;
use super::sorted_set_pop::{Pop, Popped};
use crate::long_double::LongDouble;
use crate::{Awaited, Wait};

pub const LISTS: Family =
    Family { group: "list", categories: Categories::LIST, commands: LIST_COMMANDS };
pub const SORTED_SETS: Family = super::sorted_set::family(SORTED_SET_COMMANDS);

const BLOCKING: Flags = Flags::BLOCKING;
const BEFORE_TIMEOUT: &[Keys] = &[Keys::AllButLast(READ_DELETE)];
const COUNTED: &[Keys] = &[Keys::Counted(2, READ_DELETE)];

const LIST_COMMANDS: &[Command] = &[
    Command::write("blmove", 6, blmove)
        .keys(SOURCE_AND_DESTINATION)
        .flags(BLOCKING.union(GROWS))
        .about(
            "source destination <LEFT | RIGHT> <LEFT | RIGHT> timeout",
            "LMOVE, waiting for the source to have an element.",
        ),
    Command::write("blmpop", -5, blmpop).keys(COUNTED).flags(BLOCKING).about(
        "timeout numkeys key [key ...] <LEFT | RIGHT> [COUNT count]",
        "LMPOP, waiting for one of the lists to have an element.",
    ),
    Command::write("blpop", -3, |call, args| list_pop(call, args, Left))
        .keys(BEFORE_TIMEOUT)
        .flags(BLOCKING)
        .about(
            "key [key ...] timeout",
            "Takes an element from the left of the first list that has one, waiting if none has.",
        ),
    Command::write("brpop", -3, |call, args| list_pop(call, args, Right))
        .keys(BEFORE_TIMEOUT)
        .flags(BLOCKING)
        .about(
            "key [key ...] timeout",
            "Takes an element from the right of the first list that has one, waiting if none has.",
        ),
    Command::write("brpoplpush", 4, brpoplpush)
        .keys(SOURCE_AND_DESTINATION)
        .flags(BLOCKING.union(GROWS))
        .about("source destination timeout", "An old form of BLMOVE from the right to the left."),
];

const SORTED_SET_COMMANDS: &[Command] = &[
    Command::write("bzmpop", -5, bzmpop).keys(COUNTED).flags(BLOCKING).about(
        "timeout numkeys key [key ...] <MIN | MAX> [COUNT count]",
        "ZMPOP, waiting for one of the sorted sets to have a member.",
    ),
    Command::write("bzpopmax", -3, |call, args| sorted_pop(call, args, Direction::Backward))
        .keys(BEFORE_TIMEOUT)
        .flags(BLOCKING.union(FAST))
        .about(
            "key [key ...] timeout",
            "Takes the highest member of the first sorted set that has one, waiting if none has.",
        ),
    Command::write("bzpopmin", -3, |call, args| sorted_pop(call, args, Direction::Forward))
        .keys(BEFORE_TIMEOUT)
        .flags(BLOCKING.union(FAST))
        .about(
            "key [key ...] timeout",
            "Takes the lowest member of the first sorted set that has one, waiting if none has.",
        ),
];

/// Parses seconds, rounded up to a millisecond. Zero is for ever.
fn timeout(call: &Call, text: &[u8]) -> Result<Option<Duration>> {
    let seconds = LongDouble::parse(text)
        .ok_or(Error::fixed("ERR timeout is not a float or out of range"))?;
    let timeout = crate::args::checked_timeout(seconds.thousandths_rounded_up(), call.now_ms())?;
    Ok((!timeout.is_zero()).then_some(timeout))
}

fn keys_and_timeout<'a>(
    call: &Call,
    args: &mut Args<'a>,
) -> Result<(&'a [Bytes], Option<Duration>)> {
    let (last, keys) = args.rest().split_last().ok_or(Error::SYNTAX)?;
    Ok((keys, timeout(call, last)?))
}

fn or_wait(
    reply: Option<Reply>,
    kind: Kind,
    keys: &[Bytes],
    timeout: Option<Duration>,
) -> Result<Reply> {
    reply.ok_or_else(|| {
        Error::Block(Box::new(Wait {
            keys: keys.to_vec(),
            awaited: Awaited::Elements(kind),
            timeout,
            instead: Reply::NullArray,
        }))
    })
}

fn list_pop(call: &mut Call, args: &mut Args, end: End) -> Result<Reply> {
    let (keys, timeout) = keys_and_timeout(call, args)?;
    let popped = list_pop::pop_first(call, keys, end, 1)?;
    let reply =
        popped.map(|(key, elements)| Reply::array([key.clone()].into_iter().chain(elements)));
    or_wait(reply, Kind::LIST, keys, timeout)
}

fn blmpop(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (seconds, pop) = (args.bytes()?, MultiPop::parse(args)?);
    let timeout = timeout(call, seconds)?;
    or_wait(pop.run(call)?, Kind::LIST, pop.keys, timeout)
}

fn list_move(
    call: &mut Call,
    source: (&Bytes, End),
    destination: (&Bytes, End),
    seconds: &[u8],
) -> Result<Reply> {
    let timeout = timeout(call, seconds)?;
    let wait = || Wait {
        keys: vec![source.0.clone()],
        awaited: Awaited::Elements(Kind::LIST),
        timeout,
        instead: Reply::Null,
    };
    let moved = list_pop::move_element(call, source, destination)?;
    moved.map(Reply::from).ok_or_else(|| Error::Block(Box::new(wait())))
}

fn blmove(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (source, destination) = (args.bytes()?, args.bytes()?);
    list_move(
        call,
        (source, list_pop::end(args)?),
        (destination, list_pop::end(args)?),
        args.bytes()?,
    )
}

fn brpoplpush(call: &mut Call, args: &mut Args) -> Result<Reply> {
    list_move(call, (args.bytes()?, Right), (args.bytes()?, Left), args.bytes()?)
}

fn sorted_pop(call: &mut Call, args: &mut Args, direction: Direction) -> Result<Reply> {
    let (keys, timeout) = keys_and_timeout(call, args)?;
    let reply = Pop { keys, direction, count: 1 }.run(call)?.map(|Popped { key, members }| {
        let member = members.into_iter().flat_map(|one| [one.member.into(), one.score.into()]);
        Reply::Array([key.clone().into()].into_iter().chain(member).collect())
    });
    or_wait(reply, Kind::SORTED_SET, keys, timeout)
}

fn bzmpop(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (seconds, pop) = (args.bytes()?, Pop::parse(args)?);
    let timeout = timeout(call, seconds)?;
    or_wait(pop.run(call)?.map(Popped::into_nested_reply), Kind::SORTED_SET, pop.keys, timeout)
}
