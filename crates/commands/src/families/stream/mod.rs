//! Streams: what their commands share.

pub mod claim;
pub mod deletion;
pub mod entries;
pub mod group;
mod id;
pub mod idempotence;
pub mod info;
pub mod pending;
pub mod read;

use rutile_data::stream::{Consumer, Group, Idempotence, Stream, StreamEntry, StreamId};

use super::prelude::*;
use crate::error::excerpt;

const fn family(commands: &'static [Command]) -> Family {
    Family { group: "stream", categories: Categories::STREAM, commands }
}

fn open(call: &mut Call, key: &Bytes) -> Result<Option<Stream>> {
    Ok(Stream::of(call.entry(key)?)?)
}

fn open_or_create(call: &mut Call, key: &Bytes) -> Result<Stream> {
    let entry = call.entry(key)?;
    if !entry.exists() {
        let mut stream = Stream::create(call.txn, entry)?;
        let limits = call.context.settings.stream_idempotence;
        let idempotence = Idempotence { limits, ..Idempotence::default() };
        if idempotence != Idempotence::default() {
            stream.put_idempotence(call.txn, idempotence)?;
        }
        return Ok(stream);
    }
    Stream::of(entry)?.ok_or(Error::NO_SUCH_KEY)
}

/// A stream and one of its groups, if both exist.
fn find_group(call: &mut Call, key: &Bytes, name: &Bytes) -> Result<Option<(Stream, Group)>> {
    let Some(mut stream) = open(call, key)? else { return Ok(None) };
    Ok(stream.group(call.txn, name)?.map(|group| (stream, group)))
}

/// `context` ends the error for a key or group that is missing.
fn open_group(
    call: &mut Call,
    key: &Bytes,
    name: &Bytes,
    context: &str,
) -> Result<(Stream, Group)> {
    find_group(call, key, name)?.ok_or_else(|| {
        no_group(&[b"No such key '", key, b"' or consumer group '", name, b"'", context.as_bytes()])
    })
}

/// The group that a subcommand names, in a stream that exists.
fn group_of(call: &mut Call, stream: &mut Stream, key: &Bytes, name: &Bytes) -> Result<Group> {
    stream.group(call.txn, name)?.ok_or_else(|| {
        no_group(&[b"No such consumer group '", name, b"' for key name '", key, b"'"])
    })
}

fn no_group(parts: &[&[u8]]) -> Error {
    error_of("NOGROUP ", parts)
}

/// An error that repeats the client's words whole, each up to its first zero byte.
fn error_of(code: &str, parts: &[&[u8]]) -> Error {
    let parts = parts.iter().flat_map(|part| excerpt(part, usize::MAX));
    Error::Reply(code.bytes().chain(parts.copied()).collect())
}

fn syntax(detail: &str) -> Error {
    Error::other(format_args!("syntax error, {detail}"))
}

/// For options that a subcommand does not take.
fn misused(args: &Args) -> Error {
    let container = args.command.split('|').next().unwrap_or_default().to_uppercase();
    Error::subcommand_syntax(&container, args.spelling)
}

/// The consumer that reads or claims, which is made if it is new. The caller stores it.
fn attend(
    call: &mut Call,
    (key, stream): (&Bytes, &mut Stream),
    group: &Group,
    name: &Bytes,
) -> Result<Consumer> {
    let (mut consumer, is_new) = stream.add_consumer(call.txn, group, name)?;
    if is_new {
        call.notify(EventClass::STREAM, "xgroup-createconsumer", key);
    }
    consumer.seen_at = call.txn.now_ms();
    Ok(consumer)
}

/// The most deliveries that are counted. XNACK's FATAL marks an entry with it.
const MAX_DELIVERIES: u64 = i64::MAX as u64;

fn one_more(deliveries: u64) -> u64 {
    deliveries.saturating_add(1).min(MAX_DELIVERIES)
}

fn id_reply(id: StreamId) -> Reply {
    id.to_string().into()
}

fn entry_reply(entry: StreamEntry) -> Reply {
    Reply::Array(vec![id_reply(entry.id), Reply::array(entry.fields)])
}

fn entries_reply(entries: Vec<StreamEntry>) -> Reply {
    Reply::array(entries.into_iter().map(entry_reply))
}

/// Converts a count in which zero stands for no limit.
fn or_all(count: u64) -> u64 {
    if count == 0 { u64::MAX } else { count }
}
