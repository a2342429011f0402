//! Commands on a stream's entries.

use rutile_data::Direction;
use rutile_data::stream::{
    Counters, MAX_ENTRY_BYTES, NodeLimits, References, Stream, StreamId, Threshold, Trim,
};

use super::deletion::references_option;
use super::id::{self, NewId};
use super::idempotence::Origin;
use super::{entries_reply, id_reply, open, open_or_create, or_all, syntax};
use crate::families::prelude::*;

pub const FAMILY: Family = super::family(COMMANDS);

const COMMANDS: &[Command] = &[
    Command::write("xadd", -5, xadd).keys(&[Keys::At(1, UPDATE)]).flags(GROWS_FAST).tips(&[tip::VARIES])
        .about("key [NOMKSTREAM] [KEEPREF | DELREF | ACKED] [IDMPAUTO pid | IDMP pid iid] [<MAXLEN | MINID> [= | ~] threshold [LIMIT count]] <* | id> field value [field value ...]", "Appends an entry to a stream unless its producer has sent it before, and trims the stream if asked to."),
    Command::write("xdel", -3, xdel).keys(&[Keys::At(1, DELETE)]).flags(FAST)
        .about("key id [id ...]", "Deletes entries, and counts those that existed."),
    Command::read("xlen", 2, xlen).keys(&[Keys::At(1, INSPECT)]).flags(FAST)
        .about("key", "Counts a stream's entries."),
    Command::read("xrange", -4, |call, args| range(call, args, Direction::Forward)).keys(&[Keys::At(1, READ)])
        .about("key start end [COUNT count]", "Gives the entries between two ids."),
    Command::read("xrevrange", -4, |call, args| range(call, args, Direction::Backward)).keys(&[Keys::At(1, READ)])
        .about("key end start [COUNT count]", "Gives the entries between two ids, the newest first."),
    Command::write("xsetid", -3, xsetid).keys(&[Keys::At(1, UPDATE)]).flags(GROWS_FAST)
        .about("key last-id [ENTRIESADDED entries-added] [MAXDELETEDID max-deleted-id]", "Sets a stream's last id and its counters."),
    Command::write("xtrim", -4, xtrim).keys(&[Keys::At(1, DELETE)]).tips(&[tip::VARIES])
        .about("key <MAXLEN | MINID> [= | ~] threshold [LIMIT count] [KEEPREF | DELREF | ACKED]", "Removes the oldest entries; with `~`, only whole nodes of them."),
];

/// Without LIMIT, an approximate trim removes at most this many full nodes, and this many entries.
const DEFAULT_LIMIT_NODES: u64 = 100;
const MAX_DEFAULT_LIMIT: u64 = 1_000_000;

/// The options that XADD and XTRIM share.
#[derive(Default)]
struct TrimOptions {
    threshold: Option<Threshold>,
    is_approximate: bool,
    limit: Option<u64>,
    references: Option<References>,
}

impl TrimOptions {
    /// Reads the arguments of `option`, and returns whether it is one of these.
    fn take(&mut self, option: &[u8], args: &mut Args) -> Result<bool> {
        let count = |args: &mut Args, name| {
            u64::try_from(args.int()?)
                .map_err(|_| Error::other(format_args!("The {name} argument must be >= 0.")))
        };
        match option {
            _ if self.references.is_none() && references_option(option).is_some() => {
                self.references = references_option(option);
            }
            _ if args.is_empty() => return Ok(false),
            b"maxlen" | b"minid" => {
                if self.threshold.is_some() {
                    return Err(syntax(
                        "MAXLEN and MINID options at the same time are not compatible",
                    ));
                }
                self.is_approximate = args.len() > 1 && args.accept("~");
                if args.len() > 1 && !self.is_approximate {
                    args.accept("=");
                }
                self.threshold = Some(match option {
                    b"maxlen" => Threshold::MaxLen(count(args, "MAXLEN")?),
                    _ => Threshold::MinId(id::exact(args.bytes()?)?),
                });
            }
            b"limit" => self.limit = Some(count(args, "LIMIT")?),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn check(&self, call: &Call, needs_threshold: bool) -> Result<()> {
        Err(syntax(match (self.threshold, self.limit) {
            (None, Some(1..)) => "LIMIT cannot be used without specifying a trimming strategy",
            (None, _) if needs_threshold => "XTRIM must be called with a trimming strategy",
            // A master makes an approximate trim exact, and leaves its LIMIT in.
            (_, Some(_)) if !self.is_approximate && !call.txn.is_verbatim() => {
                "LIMIT cannot be used without the special ~ option"
            }
            _ => return Ok(()),
        }))
    }

    /// Returns how many entries it has removed.
    fn apply(&self, call: &mut Call, stream: &mut Stream) -> Result<u64> {
        let Some(threshold) = self.threshold else { return Ok(0) };
        let trim = self.trim(call.context.settings.stream_nodes);
        Ok(stream.trim_for(call.txn, self.references.unwrap_or_default(), threshold, trim)?)
    }

    fn trim(&self, nodes: NodeLimits) -> Trim {
        let per_node =
            if nodes.entries == 0 { NodeLimits::default().entries } else { nodes.entries };
        let default = per_node.saturating_mul(DEFAULT_LIMIT_NODES).min(MAX_DEFAULT_LIMIT);
        match self.is_approximate {
            true => Trim::Approximate { limit: self.limit.map_or(default, or_all) },
            false => Trim::Exact,
        }
    }
}

fn xadd(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, mut options, mut creates) = (args.bytes()?, TrimOptions::default(), true);
    let (mut new_id, mut origin) = (None, None);
    while new_id.is_none()
        && let Some(word) = args.optional()
    {
        match &*Word::new(word) {
            b"nomkstream" => creates = false,
            option if options.take(option, args)? => {}
            option if Origin::take(&mut origin, option, args)? => {}
            _ => new_id = Some(NewId::parse(word)?),
        }
    }
    let has_own_id = new_id.is_some_and(|id| id != NewId::Automatic);
    if origin.is_some() && has_own_id && !call.txn.is_verbatim() {
        return Err(syntax("IDMP/IDMPAUTO can be used only with auto-generated IDs"));
    }
    options.check(call, false)?;
    let (Some(new_id), fields @ [_, ..]) = (new_id, args.pairs()?.as_flattened()) else {
        return Err(Error::arity(args.command));
    };
    if new_id == NewId::Exact(StreamId::ZERO) {
        return Err(Error::other("The ID specified in XADD must be greater than 0-0"));
    }
    let stream = if creates { Some(open_or_create(call, key)?) } else { open(call, key)? };
    let Some(mut stream) = stream else { return Ok(Reply::Null) };
    let mut message = origin.map(|origin| origin.message(call, &mut stream, fields)).transpose()?;
    // A master gives the id of an entry that it has added, and leaves the `*` of a duplicate. That
    // holds whatever has expired by this server's clock.
    if let Some(message) = message.as_mut().filter(|_| !has_own_id) {
        let first = message.find(call, &mut stream)?;
        if first.is_some() || call.txn.is_verbatim() {
            message.count_as_duplicate(call, &mut stream)?;
            stream.save(call.txn)?;
            return Ok(first.map(id_reply).into());
        }
    }
    let (last, nodes) = (stream.counters().last_id, call.context.settings.stream_nodes);
    if last == StreamId::MAX {
        return Err(Error::other(
            "The stream has exhausted the last possible ID, unable to add more items",
        ));
    }
    let id = new_id.after(last, call.txn.now_ms());
    if id > last && fields.iter().map(|field| field.len() as u64).sum::<u64>() > MAX_ENTRY_BYTES {
        return Err(Error::other("Elements are too large to be stored"));
    }
    if !stream.append(call.txn, id, fields, nodes)? {
        return Err(Error::other(
            "The ID specified in XADD is equal or smaller than the target stream top item",
        ));
    }
    message.map(|message| message.remember(call, &mut stream, id)).transpose()?;
    let trimmed = options.apply(call, &mut stream)?;
    stream.save(call.txn)?;
    call.notify(EventClass::STREAM, "xadd", key);
    if trimmed > 0 {
        call.notify(EventClass::STREAM, "xtrim", key);
    }
    Ok(id_reply(id))
}

fn xtrim(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, mut options) = (args.bytes()?, TrimOptions::default());
    while let Some(word) = args.word() {
        options.take(&word, args)?.then_some(()).ok_or(Error::SYNTAX)?;
    }
    options.check(call, true)?;
    let Some(mut stream) = open(call, key)? else { return Ok(Reply::Integer(0)) };
    let trimmed = options.apply(call, &mut stream)?;
    stream.save(call.txn)?;
    if trimmed > 0 {
        call.notify(EventClass::STREAM, "xtrim", key);
    }
    Ok(trimmed.into())
}

fn xdel(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let Some(mut stream) = open(call, key)? else { return Ok(Reply::Integer(0)) };
    let (ids, mut deleted) = (id::all_exact(args.rest())?, 0u64);
    stream.prefetch(call.txn, ids.iter().copied())?;
    for id in ids {
        deleted += u64::from(stream.delete(call.txn, id)?);
    }
    stream.save(call.txn)?;
    if deleted > 0 {
        call.notify(EventClass::STREAM, "xdel", key);
    }
    Ok(deleted.into())
}

fn xlen(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(open(call, args.bytes()?)?.map_or(0, |stream| stream.len()).into())
}

fn range(call: &mut Call, args: &mut Args, direction: Direction) -> Result<Reply> {
    let (key, from, to, mut count) = (args.bytes()?, args.bytes()?, args.bytes()?, u64::MAX);
    let ids = match direction {
        Direction::Forward => id::interval(from, to)?,
        Direction::Backward => id::interval(to, from)?,
    };
    while args.accept("count") {
        count = args.int()?.max(0) as u64;
    }
    args.end()?;
    Ok(match open(call, key)? {
        None => Reply::Array(Vec::new()),
        Some(_) if count == 0 => Reply::NullArray,
        Some(stream) => entries_reply(stream.range(call.txn, ids, direction, count)?),
    })
}

fn xsetid(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let too_small = |what: &str, than: &str| {
        Error::other(format_args!("The {what} specified in XSETID is smaller than {than}"))
    };
    let (key, last_id) = (args.bytes()?, id::exact(args.bytes()?)?);
    let (mut added, mut deleted) = (None, StreamId::ZERO);
    while let Some(word) = args.word() {
        match &*word {
            b"entriesadded" => {
                let count = u64::try_from(args.int()?);
                added = Some(count.map_err(|_| Error::other("entries_added must be positive"))?);
            }
            b"maxdeletedid" => deleted = id::exact(args.bytes()?)?,
            _ => return Err(Error::SYNTAX),
        }
        if last_id < deleted {
            return Err(too_small("ID", "the provided max_deleted_entry_id"));
        }
    }
    let mut stream = open(call, key)?.ok_or(Error::NO_SUCH_KEY)?;
    let old = stream.counters();
    if last_id < old.max_deleted_id {
        return Err(too_small("ID", "current max_deleted_entry_id"));
    }
    let max_deleted_id = if deleted == StreamId::ZERO { old.max_deleted_id } else { deleted };
    let entries_added = added.unwrap_or(old.entries_added);
    if !stream.set_counters(Counters { last_id, max_deleted_id, entries_added }) {
        return Err(too_small("ID", "the target stream top item"));
    }
    if added.is_some_and(|added| added < stream.len()) {
        return Err(too_small("entries_added", "the target stream length"));
    }
    stream.save(call.txn)?;
    call.notify(EventClass::STREAM, "xsetid", key);
    Ok(Reply::OK)
}
