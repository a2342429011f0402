//! Reading what is new in several streams, alone or in a group, and waiting for it.

use std::time::Duration;

use foldhash::HashMap;
use rutile_data::Direction::Forward;
use rutile_data::stream::{Consumer, Group, Pending, Stream, StreamEntry, StreamId};
use rutile_resp::{Protocol, parse_int};

use super::{attend, entries_reply, entry_reply, id, id_reply, one_more, open, open_group, or_all};
use crate::families::prelude::*;
use crate::{Awaited, Wait};

pub const FAMILY: Family = super::family(COMMANDS);

const COMMANDS: &[Command] = &[
    Command::read("xread", -4, xread).keys(&[Keys::Streams { from: 1, usage: READ }]).flags(Flags::BLOCKING)
        .about("[COUNT count] [BLOCK milliseconds] STREAMS key [key ...] id [id ...]", "Gives the entries after an id in each stream, and can wait for some.")
        .differs("A client that waits with `+` gets all the entries that end its wait, not only the last."),
    Command::write("xreadgroup", -7, xreadgroup).keys(&[Keys::Streams { from: 4, usage: READ }]).flags(Flags::BLOCKING)
        .about("GROUP group consumer [COUNT count] [BLOCK milliseconds] [CLAIM min-idle-time] [NOACK] STREAMS key [key ...] id [id ...]", "Gives a consumer entries that are new to its group, with CLAIM after those that lie idle, or else its own pending ones.")
        .differs("An entry that goes to another consumer does not renew the `seen-time` of one that waits. One that waits with CLAIM gets an entry up to 400 ms after it has become idle. A group's first CLAIM considers its lowest 20,000 pending ids, and each further one 20,000 more."),
];

const IN_XREADGROUP: &str = " in XREADGROUP with GROUP option";
/// What `>` stands for. As in Redis, the highest id spelled out means the same.
const UNDELIVERED: StreamId = StreamId::MAX;

struct Request<'a> {
    count: u64,
    /// `Some(None)` is for ever.
    block: Option<Option<Duration>>,
    /// The names of a group and a consumer.
    reader: Option<(&'a Bytes, &'a Bytes)>,
    acknowledges: bool,
    /// Pending entries that have been idle for this many milliseconds are claimed.
    claims_after: Option<u64>,
    keys: &'a [Bytes],
    ids: &'a [Bytes],
}

impl<'a> Request<'a> {
    fn parse(call: &Call, args: &mut Args<'a>, in_group: bool) -> Result<Self> {
        let (mut count, mut block, mut reader, mut acknowledges) = (u64::MAX, None, None, true);
        let mut claims_after = None;
        let needs_group = |option| {
            in_group.then_some(()).ok_or_else(|| {
                Error::other(format_args!(
                    "The {option} option is only supported by XREADGROUP. You called XREAD instead."
                ))
            })
        };
        loop {
            match &*Word::new(args.bytes()?) {
                b"block" => block = Some(timeout(call, args.bytes()?)?),
                b"claim" if !args.is_empty() => {
                    needs_group("CLAIM")?;
                    claims_after = Some(least_idle(args.bytes()?)?);
                }
                b"count" => count = or_all(args.int()?.max(0) as u64),
                b"group" => {
                    reader = Some((args.bytes()?, args.bytes()?));
                    needs_group("GROUP")?;
                }
                b"noack" => acknowledges = needs_group("NOACK").map(|()| false)?,
                b"streams" if !args.is_empty() => break,
                _ => return Err(Error::SYNTAX),
            }
        }
        let (keys, ids) = args.clone().rest().split_at(args.len() / 2);
        if keys.len() != ids.len() {
            return Err(Error::other(format_args!(
                "Unbalanced '{}' list of streams: for each stream key an {} must be specified.",
                args.command,
                if in_group { "ID or '>'" } else { "ID, '+', or '$'" },
            )));
        }
        Ok(Self { count, block, reader, acknowledges, claims_after, keys, ids })
    }

    /// The reply for the streams that had something, or else the wait.
    fn finish(
        &self,
        call: &Call,
        found: Vec<(Reply, Reply)>,
        awaited: impl FnOnce() -> Awaited,
    ) -> Result<Reply> {
        match (found.is_empty(), self.block) {
            (false, _) if call.session.protocol == Protocol::Resp3 => Ok(Reply::Map(found)),
            (false, _) => {
                Ok(Reply::array(found.into_iter().map(|pair| Reply::array(<[_; 2]>::from(pair)))))
            }
            (true, None) => Ok(Reply::NullArray),
            (true, Some(timeout)) => Err(Error::Block(Box::new(Wait {
                keys: self.keys.to_vec(),
                awaited: awaited(),
                timeout,
                instead: Reply::NullArray,
            }))),
        }
    }
}

fn timeout(call: &Call, text: &[u8]) -> Result<Option<Duration>> {
    let timeout = crate::args::timeout(text, call.now_ms())?;
    Ok((!timeout.is_zero()).then_some(timeout))
}

fn least_idle(text: &[u8]) -> Result<u64> {
    let ms = parse_int(text)
        .ok_or(Error::fixed("ERR min-idle-time is not an integer or out of range"))?;
    ms.try_into().map_err(|_| Error::other("min-idle-time must be a positive integer"))
}

fn xread(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (request, mut sources) = (Request::parse(call, args, false)?, Vec::new());
    for (key, text) in request.keys.iter().zip(request.ids) {
        let stream = open(call, key)?;
        let after = match &text[..] {
            b"$" => stream.as_ref().map(|stream| stream.counters().last_id).unwrap_or_default(),
            b"+" => {
                stream.as_ref().and_then(|stream| stream.top_id().previous()).unwrap_or_default()
            }
            b">" => {
                return Err(Error::other(
                    "The > ID can be specified only when calling XREADGROUP using the GROUP <group> <consumer> option.",
                ));
            }
            text => id::exact(text)?,
        };
        sources.push((key, stream, after));
    }
    let mut found = Vec::new();
    for (key, stream, after) in &sources {
        if let (Some(stream), Some(start)) = (stream, after.next())
            && stream.top_id() >= start
        {
            let entries = stream.range(call.txn, start..=StreamId::MAX, Forward, request.count)?;
            found.push((Bytes::clone(key).into(), entries_reply(entries)));
        }
    }
    request.finish(call, found, || {
        let mut lowest = HashMap::<Bytes, StreamId>::default();
        for (key, _, after) in &sources {
            let id = lowest.entry(Bytes::clone(key)).or_insert(*after);
            *id = (*id).min(*after);
        }
        let ids = sources.iter().map(|(.., after)| after.to_string().into()).collect();
        Awaited::Entries { after: lowest, ids }
    })
}

fn xreadgroup(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (mut request, mut starts) = (Request::parse(call, args, true)?, Vec::new());
    let (group_name, consumer_name) =
        request.reader.ok_or(Error::fixed("ERR Missing GROUP option for XREADGROUP"))?;
    for (key, text) in request.keys.iter().zip(request.ids) {
        call.reading(true, |call| open_group(call, key, group_name, IN_XREADGROUP))?;
        starts.push(match &text[..] {
            b">" => UNDELIVERED,
            [sign @ (b'$' | b'+')] => return Err(meaningless(char::from(*sign))),
            text => id::exact(text)?,
        });
    }
    let mut found = Vec::new();
    // Each stream is opened anew, since a key may be named twice.
    for (key, after) in request.keys.iter().zip(starts) {
        let (mut stream, mut group) = open_group(call, key, group_name, IN_XREADGROUP)?;
        let mut consumer = attend(call, (key, &mut stream), &group, consumer_name)?;
        // As in Redis, reading one stream's history ends the claims for the streams after it too.
        request.claims_after = request.claims_after.filter(|_| after == UNDELIVERED);
        let entries = match after.next() {
            Some(start) => Some(redeliver(call, &mut stream, &group, &consumer, start, &request)?),
            None => deliver(call, &mut stream, &mut group, &mut consumer, &request)?,
        };
        stream.put_consumer(call.txn, &group, &consumer)?;
        stream.save(call.txn)?;
        found.extend(entries.map(|entries| (key.clone().into(), entries)));
    }
    request.finish(call, found, || Awaited::Deliveries {
        group: group_name.clone(),
        claims_after: request.claims_after,
    })
}

fn meaningless(sign: char) -> Error {
    Error::other(format_args!(
        "The {sign} ID is meaningless in the context of XREADGROUP: you want to read the history of \
         this consumer by specifying a proper ID, or use the > ID to get new messages. The {sign} ID \
         would just return an empty result set."
    ))
}

/// The entries that are claimed, and those that the group has not been given yet, if there are any.
fn deliver(
    call: &mut Call,
    stream: &mut Stream,
    group: &mut Group,
    consumer: &mut Consumer,
    request: &Request,
) -> Result<Option<Reply>> {
    let mut replies = match request.claims_after {
        Some(least_ms) => claim(call, stream, group, consumer, least_ms, request.count)?,
        None => Vec::new(),
    };
    let count = request.count - replies.len() as u64;
    let start = group.last_delivered.next().filter(|start| *start <= stream.top_id());
    if let Some(start) = start.filter(|_| count > 0) {
        let (now, owner) = (call.txn.now_ms(), consumer.id());
        for entry in stream.range(call.txn, start..=StreamId::MAX, Forward, count)? {
            stream.advance(group, entry.id);
            if request.acknowledges {
                let pending = Pending { id: entry.id, owner, delivered_at: now, deliveries: 1 };
                stream.put_pending(call.txn, group, pending)?;
                consumer.active_at = Some(now);
            }
            replies.push(match request.claims_after {
                Some(_) => entry_with_history(entry, 0, 0),
                None => entry_reply(entry),
            });
        }
        stream.put_group(call.txn, group)?;
    }
    Ok((!replies.is_empty()).then_some(Reply::Array(replies)))
}

/// With CLAIM, each entry comes with the time that it has been idle and its earlier deliveries.
fn entry_with_history(entry: StreamEntry, idle_ms: u64, deliveries: u64) -> Reply {
    let (id, fields) = (id_reply(entry.id), Reply::array(entry.fields));
    Reply::Array(vec![id, fields, idle_ms.into(), deliveries.into()])
}

/// Gives the consumer up to `count` pending entries that have been idle for `least_ms`.
fn claim(
    call: &mut Call,
    stream: &mut Stream,
    group: &mut Group,
    consumer: &mut Consumer,
    least_ms: u64,
    count: u64,
) -> Result<Vec<Reply>> {
    stream.extend_queue(call.txn, group)?;
    let (now, owner, mut replies) = (call.txn.now_ms(), consumer.id(), Vec::new());
    for old in stream.claimable(call.txn, group, least_ms, count)? {
        let (idle_ms, deliveries) =
            (now.saturating_sub(old.delivered_at), one_more(old.deliveries));
        stream.put_pending(
            call.txn,
            group,
            Pending { owner, delivered_at: now, deliveries, ..old },
        )?;
        consumer.active_at = Some(now);
        let entry = stream.get(call.txn, old.id)?;
        replies.extend(entry.map(|entry| entry_with_history(entry, idle_ms, old.deliveries)));
    }
    Ok(replies)
}

/// The consumer's pending entries from `start` on. One that has been deleted has no fields.
fn redeliver(
    call: &mut Call,
    stream: &mut Stream,
    group: &Group,
    consumer: &Consumer,
    start: StreamId,
    request: &Request,
) -> Result<Reply> {
    let (owner, walk) = (Some(consumer.id()), (Forward, request.count));
    let own = stream.pending(call.txn, group, owner, start..=StreamId::MAX, walk)?;
    stream.prefetch(call.txn, own.iter().map(|pending| pending.id))?;
    let redelivered = own.into_iter().map(|pending| {
        let Some(entry) = stream.get(call.txn, pending.id)? else {
            return Ok(Reply::Array(vec![id_reply(pending.id), Reply::NullArray]));
        };
        let (delivered_at, deliveries) = (call.txn.now_ms(), one_more(pending.deliveries));
        stream.put_pending(call.txn, group, Pending { delivered_at, deliveries, ..pending })?;
        Ok(entry_reply(entry))
    });
    redelivered.collect::<Result<_>>().map(Reply::Array)
}
