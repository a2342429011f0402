//! Listing, acknowledging and releasing pending entries.

use rutile_data::Direction::{Backward, Forward};
use rutile_data::stream::{Group, Pending, Stream, StreamId};

use super::{MAX_DELIVERIES, error_of, find_group, id, id_reply, open_group};
use crate::families::prelude::*;

pub const FAMILY: Family = super::family(COMMANDS);

const COMMANDS: &[Command] = &[
    Command::write("xack", -4, xack).keys(&[Keys::At(1, UPDATE)]).flags(FAST).about(
        "key group id [id ...]",
        "Acknowledges entries, and counts those that were pending.",
    ),
    Command::write("xnack", -7, xnack).keys(&[Keys::At(1, UPDATE)]).flags(FAST).about(
        "key group <SILENT | FAIL | FATAL> IDS numids id [id ...] [RETRYCOUNT count] [FORCE]",
        "Takes pending entries from their consumers, so that any other can claim them at once.",
    ),
    Command::read("xpending", -3, xpending).keys(&[Keys::At(1, READ)]).tips(&[tip::VARIES]).about(
        "key group [[IDLE min-idle-time] start end count [consumer]]",
        "Sums up or lists a group's pending entries.",
    ),
];

/// A search for idle entries reads at least the first and at most the second number at a time.
const MIN_PAGE_LEN: u64 = 16;
const MAX_PAGE_LEN: u64 = 1024;

/// Whether an entry has been released, or was last delivered at least `least_ms` ago.
pub(super) fn is_idle(pending: &Pending, least_ms: i64, now_ms: u64) -> bool {
    pending.is_idle(least_ms.max(0) as u64, now_ms)
}

/// How many pending entries to read next, in a search that still wants `wanted` of them.
pub(super) fn page_len(wanted: u64) -> u64 {
    wanted.clamp(MIN_PAGE_LEN, MAX_PAGE_LEN)
}

fn xack(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let Some((mut stream, group)) =
        call.reading(true, |call| find_group(call, args.bytes()?, args.bytes()?))?
    else {
        return Ok(Reply::Integer(0));
    };
    let (ids, mut acknowledged) = (id::all_exact(args.rest())?, 0u64);
    stream.prefetch_pending(call.txn, &group, ids.iter().copied())?;
    for id in ids {
        call.txn.charge(1)?;
        acknowledged += u64::from(stream.remove_pending(call.txn, &group, id)?);
    }
    stream.save(call.txn)?;
    Ok(acknowledged.into())
}

fn xnack(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (mut stream, group) = open_group(call, args.bytes()?, args.bytes()?, "")?;
    let recount: fn(u64) -> u64 = match args.word().as_deref() {
        Some(b"silent") => |deliveries| deliveries.saturating_sub(1),
        Some(b"fail") => |deliveries| deliveries,
        Some(b"fatal") => |_| MAX_DELIVERIES,
        _ => return Err(Error::other("mode must be SILENT, FAIL, or FATAL")),
    };
    let (mut ids, mut fixed_count, mut forces) = (None, None, false);
    while let Some(option) = args.optional() {
        match (&*Word::new(option), args.len()) {
            (b"force", _) => forces = true,
            (b"ids", 1..) => {
                let count = args.int_in(1..=i32::MAX.into());
                let count = count.map_err(|_| Error::other("numids must be a positive integer"))?;
                let listed = args.several(count as u64);
                ids = Some(listed.ok_or(Error::fixed("ERR number of IDs doesn't match numids"))?);
            }
            (b"retrycount", 1..) => match args.int()? {
                ..0 => return Err(Error::other("Invalid RETRYCOUNT value, must be >= 0")),
                count => fixed_count = Some(count as u64),
            },
            _ => return Err(error_of("ERR ", &[b"Unrecognized XNACK option '", option, b"'"])),
        }
    }
    let ids = id::all_exact(ids.ok_or(Error::fixed("ERR syntax error, expected IDS keyword"))?)?;
    stream.prefetch_pending(call.txn, &group, ids.iter().copied())?;
    let mut released = 0u64;
    for id in ids {
        call.txn.charge(1)?;
        let deliveries = match stream.find_pending(call.txn, &group, id)? {
            Some(pending) => pending.deliveries,
            None if forces && stream.contains(call.txn, id)? => 0,
            None => continue,
        };
        let deliveries = fixed_count.unwrap_or_else(|| recount(deliveries));
        stream.put_pending(call.txn, &group, Pending::released(id, deliveries))?;
        stream.wake_readers();
        released += 1;
    }
    stream.save(call.txn)?;
    Ok(released.into())
}

fn xpending(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, name) = (args.bytes()?, args.bytes()?);
    if args.is_empty() {
        let (mut stream, group) = open_group(call, key, name, "")?;
        return summary(call, &mut stream, &group);
    }
    // Redis ignores words after the consumer, up to this many in all.
    if !(3..=6).contains(&args.len()) {
        return Err(Error::SYNTAX);
    }
    let least_idle_ms = if args.accept("idle") { args.int()? } else { 0 };
    let (first, last, count) = (args.bytes()?, args.bytes()?, args.int()?.max(0) as usize);
    let (mut start, end) = id::interval(first, last)?.into_inner();
    let (mut stream, group) = open_group(call, key, name, "")?;
    let owner = match args.optional().map(|name| stream.consumer(call.txn, &group, name)) {
        None => None,
        Some(consumer) => match consumer? {
            None => return Ok(Reply::Array(Vec::new())),
            Some(consumer) => Some(consumer.id()),
        },
    };
    let (now, mut found) = (call.txn.now_ms(), Vec::new());
    while found.len() < count {
        let wanted = count - found.len();
        let walk = (Forward, page_len(wanted as u64));
        let page = stream.pending(call.txn, &group, owner, start..=end, walk)?;
        for one in page.iter().filter(|one| is_idle(one, least_idle_ms, now)).take(wanted) {
            found.push(Reply::Array(vec![
                id_reply(one.id),
                stream.consumer_name(call.txn, &group, one.owner)?.into(),
                if one.is_released() {
                    Reply::Integer(-1)
                } else {
                    now.saturating_sub(one.delivered_at).into()
                },
                one.deliveries.into(),
            ]));
        }
        let Some(next) = page.last().and_then(|last| last.id.next()) else { break };
        start = next;
    }
    Ok(Reply::Array(found))
}

fn summary(call: &mut Call, stream: &mut Stream, group: &Group) -> Result<Reply> {
    let count = stream.pending_count(call.txn, group, None)?;
    if count == 0 {
        return Ok(Reply::Array(vec![count.into(), Reply::Null, Reply::Null, Reply::NullArray]));
    }
    let mut reply = vec![count.into()];
    for direction in [Forward, Backward] {
        let outermost = stream.pending(call.txn, group, None, StreamId::ALL, (direction, 1))?;
        reply.extend(outermost.iter().map(|pending| id_reply(pending.id)));
    }
    let consumers = stream.consumers(call.txn, group, 0..u64::MAX)?;
    let counts = stream.pending_counts(call.txn, group, &consumers)?;
    let busy = consumers.iter().zip(counts).filter(|(_, count)| *count > 0);
    reply.push(Reply::array(busy.map(|(consumer, count)| {
        Reply::array([consumer.name().clone(), count.to_string().into()])
    })));
    Ok(Reply::Array(reply))
}
