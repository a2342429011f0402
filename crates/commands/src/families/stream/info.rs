//! XINFO, which describes a stream, its groups and their consumers.

use rutile_data::Direction::{Backward, Forward};
use rutile_data::stream::{ConsumerId, Group, Stream, StreamId};

use super::{entries_reply, entry_reply, group_of, id_reply, idempotence, misused, open, or_all};
use crate::args::int;
use crate::families::help;
use crate::families::prelude::*;

pub const FAMILY: Family = super::family(COMMANDS);

const KEY: &[Keys] = &[Keys::At(2, READ)];

const COMMANDS: &[Command] = &[
    Command::new("xinfo", -2, Handler::Container).about("", "Describes a stream."),
    Command::read("xinfo|consumers", 4, consumers).keys(KEY).tips(&[tip::VARIES])
        .about("key group", "Lists a group's consumers."),
    Command::read("xinfo|groups", 3, groups).keys(KEY)
        .about("key", "Lists a stream's groups, and how far each has read."),
    Command::local("xinfo|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::read("xinfo|stream", -3, stream).keys(KEY)
        .about("key [FULL [COUNT count]]", "Gives a stream's counters; with FULL, also its entries and groups.")
        .differs("There is no radix tree, and `radix-tree-nodes` is always one more than `radix-tree-keys`."),
];

/// How many entries, and pending entries of each group and consumer, FULL lists by default.
const DEFAULT_COUNT: u64 = 10;
const ALL: std::ops::Range<u64> = 0..u64::MAX;

type Fields = Vec<(&'static str, Reply)>;

fn existing(call: &mut Call, key: &Bytes) -> Result<Stream> {
    open(call, key)?.ok_or(Error::NO_SUCH_KEY)
}

fn or_minus_one(ms: Option<u64>) -> Reply {
    ms.map_or(Reply::Integer(-1), Reply::from)
}

fn progress(stream: &Stream, group: &Group) -> Fields {
    vec![
        ("last-delivered-id", id_reply(group.last_delivered)),
        ("entries-read", group.entries_read.into()),
        ("lag", stream.lag(group).into()),
    ]
}

fn consumers(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, now) = (args.bytes()?, call.txn.now_ms());
    let mut stream = existing(call, key)?;
    let group = group_of(call, &mut stream, key, args.bytes()?)?;
    let consumers = stream.consumers(call.txn, &group, ALL)?;
    let counts = stream.pending_counts(call.txn, &group, &consumers)?;
    Ok(Reply::array(consumers.iter().zip(counts).map(|(consumer, pending)| {
        Reply::map([
            ("name", Reply::from(consumer.name().clone())),
            ("pending", pending.into()),
            ("idle", now.saturating_sub(consumer.seen_at).into()),
            ("inactive", or_minus_one(consumer.active_at.map(|at| now.saturating_sub(at)))),
        ])
    })))
}

fn groups(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (mut stream, mut described) = (existing(call, args.bytes()?)?, Vec::new());
    for group in stream.groups(call.txn, ALL)? {
        let mut fields: Fields = vec![
            ("name", group.name().clone().into()),
            ("consumers", stream.consumer_count(call.txn, &group)?.into()),
            ("pending", stream.pending_count(call.txn, &group, None)?.into()),
        ];
        fields.extend(progress(&stream, &group));
        described.push(Reply::map(fields));
    }
    Ok(Reply::Array(described))
}

fn stream(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let mut stream = existing(call, args.bytes()?)?;
    let is = |word: &Bytes, keyword: &str| word.eq_ignore_ascii_case(keyword.as_bytes());
    let full_count = match args.rest() {
        [] => None,
        [full] if is(full, "full") => Some(DEFAULT_COUNT),
        [full, option, count] if is(full, "full") && is(option, "count") => {
            Some(int(count)?.try_into().map_or(DEFAULT_COUNT, or_all))
        }
        _ => return Err(misused(args)),
    };
    let counters = stream.counters();
    let mut fields: Fields = vec![
        ("length", stream.len().into()),
        ("radix-tree-keys", stream.node_count().into()),
        ("radix-tree-nodes", (stream.node_count() + 1).into()),
        ("last-generated-id", id_reply(counters.last_id)),
        ("max-deleted-entry-id", id_reply(counters.max_deleted_id)),
        ("entries-added", counters.entries_added.into()),
        ("recorded-first-entry-id", id_reply(stream.first_id())),
    ];
    fields.extend(idempotence::describe(call, &mut stream)?);
    let Some(count) = full_count else {
        fields.push(("groups", stream.group_count(call.txn)?.into()));
        for (name, direction) in [("first-entry", Forward), ("last-entry", Backward)] {
            let entry = stream.range(call.txn, StreamId::ALL, direction, 1)?.pop();
            fields.push((name, entry.map(entry_reply).into()));
        }
        return Ok(Reply::map(fields));
    };
    fields.push(("entries", entries_reply(stream.range(call.txn, StreamId::ALL, Forward, count)?)));
    let groups = stream.groups(call.txn, ALL)?;
    let groups = groups.iter().map(|group| full_group(call, &mut stream, group, count));
    fields.push(("groups", Reply::Array(groups.collect::<Result<_>>()?)));
    Ok(Reply::map(fields))
}

fn full_group(call: &mut Call, stream: &mut Stream, group: &Group, count: u64) -> Result<Reply> {
    let mut fields: Fields = vec![("name", group.name().clone().into())];
    fields.extend(progress(stream, group));
    fields.extend(pending(call, stream, group, None, count)?);
    let mut consumers = Vec::new();
    for consumer in stream.consumers(call.txn, group, ALL)? {
        let mut own: Fields = vec![
            ("name", consumer.name().clone().into()),
            ("seen-time", consumer.seen_at.into()),
            ("active-time", or_minus_one(consumer.active_at)),
        ];
        own.extend(pending(call, stream, group, Some(consumer.id()), count)?);
        consumers.push(Reply::map(own));
    }
    fields.push(("consumers", Reply::Array(consumers)));
    Ok(Reply::map(fields))
}

/// The number of a group's or a consumer's pending entries, and the first `count` of them.
fn pending(
    call: &mut Call,
    stream: &mut Stream,
    group: &Group,
    owner: Option<ConsumerId>,
    count: u64,
) -> Result<Fields> {
    let mut listed = Vec::new();
    for one in stream.pending(call.txn, group, owner, StreamId::ALL, (Forward, count))? {
        let mut parts = vec![id_reply(one.id)];
        if owner.is_none() {
            parts.push(stream.consumer_name(call.txn, group, one.owner)?.into());
        }
        parts.extend([one.delivered_at, one.deliveries].map(Reply::from));
        listed.push(Reply::Array(parts));
    }
    let total = stream.pending_count(call.txn, group, owner)?;
    let mut fields: Fields = vec![("pel-count", total.into())];
    if owner.is_none() {
        let released = stream.pending_count(call.txn, group, Some(ConsumerId::NOBODY))?;
        fields.push(("nacked-count", released.into()));
    }
    fields.push(("pending", Reply::Array(listed)));
    Ok(fields)
}
