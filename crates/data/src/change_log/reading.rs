//! Reading the log: as whole commits for a backup, or as a stream of bytes for a replica.

use std::ops::Range;

use bytes::Bytes;
use rutile_kv::Snapshot;
use rutile_txn::{Error, Result};

use super::index::{self, Item};
use super::{FellOff, LogState, Position};
use crate::encoding::change_log::{CHUNK_BYTES, LogEntry};

const MISSING: Error = Error::Corrupt("a part of the change log is missing");
/// The most items that one read takes, however small they are.
const MAX_ITEMS: usize = 8192;

pub struct Commit {
    /// The position just after it.
    pub end: Position,
    /// When it ran, by its own front end's clock. That may be before the time of an earlier commit.
    pub time_ms: u64,
    /// Whole transactions in RESP, which rely on no earlier SELECT.
    pub commands: Bytes,
    /// If it has changed users, caps or options, all of them as it left them.
    pub settings: Option<Bytes>,
}

pub struct Commits {
    pub commits: Vec<Commit>,
    /// Where to read on. Signals may lie between the last commit and this.
    pub end: Position,
}

/// The items that overlap the `max_bytes` after a position, each with the offset at which it starts.
fn items(
    snapshot: &dyn Snapshot,
    after: Position,
    max_bytes: u64,
) -> Result<Option<Vec<(u64, Item)>>> {
    let state = LogState::read(snapshot)?;
    if !state.holds(after) {
        return Ok(None);
    }
    let pages = index::pages(snapshot, after.offset, state.end)?;
    if after.offset < state.end && pages.first().is_none_or(|first| first.start > after.offset) {
        return Err(MISSING);
    }
    let (mut items, mut offset) = (Vec::new(), pages.first().map_or(0, |first| first.start));
    for page in pages {
        if page.start != offset {
            return Err(MISSING);
        }
        for item in page.items {
            if offset >= after.offset.saturating_add(max_bytes.max(1)) || items.len() == MAX_ITEMS {
                return Ok(Some(items));
            }
            if offset + item.bytes() > after.offset {
                items.push((offset, item));
            }
            offset += item.bytes();
        }
    }
    Ok(Some(items))
}

/// Fetches a range of each entry's content, all in one round trip. Each is given in pieces.
fn contents(snapshot: &dyn Snapshot, parts: &[(LogEntry, Range<u64>)]) -> Result<Vec<Vec<Bytes>>> {
    const CHUNK: u64 = CHUNK_BYTES as u64;
    let indexes = |range: &Range<u64>| range.start / CHUNK..range.end.div_ceil(CHUNK);
    let keys = parts.iter().flat_map(|(entry, range)| indexes(range).map(|it| entry.id.chunk(it)));
    let mut chunks = snapshot.get_many(&Vec::from_iter(keys))?.into_iter();
    let mut piece = |range: &Range<u64>, index: u64| {
        let from = range.start.saturating_sub(index * CHUNK) as usize;
        let to = (range.end - index * CHUNK).min(CHUNK) as usize;
        let chunk = chunks.next().flatten().filter(|chunk| chunk.len() >= to);
        chunk.map(|chunk| chunk.slice(from..to)).ok_or(MISSING)
    };
    parts
        .iter()
        .map(|(_, range)| indexes(range).map(|index| piece(range, index)).collect())
        .collect()
}

pub fn commits(
    snapshot: &dyn Snapshot,
    after: Position,
    max_bytes: u64,
) -> Result<std::result::Result<Commits, FellOff>> {
    let Some(items) = items(snapshot, after, max_bytes)? else { return Ok(Err(FellOff)) };
    if items.first().is_some_and(|(start, _)| *start != after.offset) {
        return Ok(Err(FellOff));
    }
    let (mut parts, mut ends, mut end, mut bytes) = (Vec::new(), Vec::new(), after, 0);
    for (start, item) in items {
        end.offset = start + item.bytes();
        if let Item::Entry(entry) = item {
            parts.push((entry, 0..entry.command_bytes + entry.settings_bytes));
            ends.push(end);
            bytes += entry.command_bytes + entry.settings_bytes;
        }
        if bytes >= max_bytes {
            break;
        }
    }
    let commits = contents(snapshot, &parts)?.into_iter().zip(parts).zip(ends);
    let commits = commits.map(|((pieces, (entry, _)), end)| {
        let mut commands = Bytes::from(pieces.concat());
        let settings = commands.split_off(entry.command_bytes as usize);
        let settings = (!settings.is_empty()).then_some(settings);
        Commit { end, time_ms: entry.time_ms, commands, settings }
    });
    Ok(Ok(Commits { commits: commits.collect(), end }))
}

pub fn stream(
    snapshot: &dyn Snapshot,
    after: Position,
    max_bytes: u64,
) -> Result<std::result::Result<Vec<u8>, FellOff>> {
    let Some(items) = items(snapshot, after, max_bytes)? else { return Ok(Err(FellOff)) };
    let wanted = |(start, item): &(u64, Item)| {
        after.offset.saturating_sub(*start)..item.bytes().min(after.offset + max_bytes - start)
    };
    let parts = items.iter().filter_map(|placed| match placed.1 {
        Item::Entry(entry) => Some((entry, wanted(placed))),
        Item::Signal(_) => None,
    });
    let mut contents = contents(snapshot, &Vec::from_iter(parts))?.into_iter();
    let mut stream = Vec::with_capacity(items.iter().map(|it| wanted(it).count()).sum());
    for placed in &items {
        match placed.1 {
            Item::Entry(_) => {
                contents.next().ok_or(MISSING)?.iter().for_each(|it| stream.extend_from_slice(it))
            }
            Item::Signal(signal) => {
                let Range { start, end } = wanted(placed);
                stream.extend_from_slice(&signal.command()[start as usize..end as usize]);
            }
        }
    }
    Ok(Ok(stream))
}
