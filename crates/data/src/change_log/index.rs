//! The index, which puts all writers' entries into one order. It grows at one end and is trimmed at
//! the other.

use std::collections::BTreeMap;

use bytes::Bytes;
use rutile_kv::{Key, Record, Snapshot, WriteBatch};
use rutile_txn::{Error, Result};

use super::LogState;
use crate::encoding::change_log::{self as records, EntryId, LogEntry};
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout;
use crate::keyspace::check::ensure;
use crate::keyspace::effects::PING;
use crate::keyspace::txn::Txn;

const MAX_PAGE_ENTRIES: usize = 1024;
/// A page ends after this many bytes of commands, since the log is trimmed by whole pages.
const MAX_PAGE_COMMAND_BYTES: u64 = 1 << 20;
/// How often one commit fetches and orders a page's worth of entries.
const MAX_ROUNDS: usize = 16;
/// There is a writer for each counters record at the root.
const MAX_WRITERS: usize = 16_384;
/// How many pages are fetched at a time.
pub const PAGES_PER_SCAN: usize = 128;
/// No further page is trimmed in a commit that deletes this many records.
const MAX_DELETIONS: usize = 4096;

/// A command in the replicas' stream that changes no data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Shows that the master is alive.
    Ping = 1,
    /// Asks each replica for its offset.
    GetAck = 2,
}

impl Signal {
    pub(super) fn command(self) -> &'static [u8] {
        match self {
            Self::Ping => PING,
            Self::GetAck => b"*3\r\n$8\r\nREPLCONF\r\n$6\r\nGETACK\r\n$1\r\n*\r\n",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Item {
    Entry(LogEntry),
    Signal(Signal),
}

impl Item {
    /// How far it moves the offset.
    pub fn bytes(&self) -> u64 {
        match self {
            Self::Entry(entry) => entry.command_bytes,
            Self::Signal(signal) => signal.command().len() as u64,
        }
    }
}

pub struct Page {
    /// The offset before its first item.
    pub start: u64,
    pub items: Vec<Item>,
}

impl Page {
    pub fn end(&self) -> u64 {
        self.start + self.items.iter().map(Item::bytes).sum::<u64>()
    }

    fn entries(&self) -> impl Iterator<Item = &LogEntry> {
        self.items
            .iter()
            .filter_map(|item| if let Item::Entry(it) = item { Some(it) } else { None })
    }

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.number(self.start);
        for item in &self.items {
            match item {
                Item::Signal(signal) => out.byte(*signal as u8),
                Item::Entry(entry) => {
                    out.byte(0);
                    out.number(entry.id.writer.into());
                    out.number(entry.id.timestamp);
                    entry.encode(&mut out);
                }
            }
        }
        out
    }

    fn decode((key, value): &Record) -> Result<Self> {
        let input = &mut Reader(value);
        let mut page = Self { start: input.count()?, items: Vec::new() };
        while !input.is_empty() {
            page.items.push(match input.byte()? {
                0 => {
                    let id = EntryId { writer: input.small_number()?, timestamp: input.number()? };
                    Item::Entry(LogEntry::decode(id, input)?)
                }
                1 => Item::Signal(Signal::Ping),
                2 => Item::Signal(Signal::GetAck),
                _ => return Err(Error::Corrupt("the change log has an item of no known kind")),
            });
        }
        let fits = *key == records::page(page.end());
        ensure(fits, "a page of the change log does not end where it should").map(|()| page)
    }
}

/// The first pages that end after the offset `after`, and no later than `until`.
pub fn pages(snapshot: &dyn Snapshot, after: u64, until: u64) -> Result<Vec<Page>> {
    if after >= until {
        return Ok(Vec::new());
    }
    let found =
        snapshot.scan(&records::page(after + 1), &records::page(until + 1), PAGES_PER_SCAN)?;
    found.iter().map(Page::decode).collect()
}

/// The changes of one commit to the log's records.
#[derive(Default)]
pub struct Writes {
    records: BTreeMap<Key, Option<Bytes>>,
    stored_bytes: u64,
    freed_bytes: u64,
}

impl Writes {
    pub fn put(&mut self, key: Key, value: Vec<u8>) {
        self.stored_bytes += (key.len() + value.len()) as u64;
        self.records.insert(key, Some(value.into()));
    }

    fn delete(&mut self, key: Key) {
        self.records.insert(key, None);
    }

    fn add_page(&mut self, page: &Page) {
        self.put(records::page(page.end()), page.encode());
    }

    pub fn into_batch(self) -> WriteBatch {
        WriteBatch {
            writes: self.records.into_iter().collect(),
            freed_bytes: self.freed_bytes,
            transient_bytes: self.stored_bytes,
            ..WriteBatch::default()
        }
    }
}

/// Orders the snapshot's new entries, and returns whether it got to all of them.
pub fn order(snapshot: &dyn Snapshot, state: &mut LogState, writes: &mut Writes) -> Result<bool> {
    let heads = heads(snapshot)?;
    for _ in 0..MAX_ROUNDS {
        let first_new = |head: &EntryId| state.ordered.get(&head.writer).map_or(0, |last| last + 1);
        let ranges = heads.iter().filter(|head| first_new(head) <= head.timestamp).map(|head| {
            (EntryId { timestamp: first_new(head), ..*head }.key(), layout::after(&head.key()))
        });
        let ranges = Vec::from_iter(ranges);
        if ranges.is_empty() {
            return Ok(true);
        }
        let found = snapshot.scan_many(&ranges, MAX_PAGE_ENTRIES)?;
        ensure(found.iter().all(|it| !it.is_empty()), "an entry of the change log is missing")?;
        let mut entries =
            found.iter().flatten().map(LogEntry::of_record).collect::<Result<Vec<_>>>()?;
        entries.sort_unstable_by_key(|entry| entry.id);
        // Whatever a scan has left out comes after these.
        entries.truncate(MAX_PAGE_ENTRIES);
        append(entries, state, writes);
    }
    Ok(false)
}

fn heads(snapshot: &dyn Snapshot) -> Result<Vec<EntryId>> {
    let (mut heads, end) = (Vec::<EntryId>::new(), layout::end_of(records::HEADS));
    while heads.len() < MAX_WRITERS {
        let start = heads
            .last()
            .map_or(records::HEADS.into(), |last| layout::after(&records::head(last.writer)));
        let found = snapshot.scan(&start, &end, MAX_PAGE_ENTRIES)?;
        for record in &found {
            heads.push(records::decode_head(record)?);
        }
        if found.len() < MAX_PAGE_ENTRIES {
            break;
        }
    }
    Ok(heads)
}

fn append(entries: Vec<LogEntry>, state: &mut LogState, writes: &mut Writes) {
    let mut page = Page { start: state.end, items: Vec::new() };
    for entry in entries {
        if state.end - page.start >= MAX_PAGE_COMMAND_BYTES {
            writes.add_page(&page);
            page = Page { start: state.end, items: Vec::new() };
        }
        state.ordered.insert(entry.id.writer, entry.id.timestamp);
        state.end += entry.command_bytes;
        state.last_commit_end = state.end;
        page.items.push(Item::Entry(entry));
        if entry.is_break {
            state.begin_history();
        }
    }
    writes.add_page(&page);
}

pub fn signal(signal: Signal, state: &mut LogState, writes: &mut Writes) {
    let page = Page { start: state.end, items: vec![Item::Signal(signal)] };
    writes.add_page(&page);
    state.end = page.end();
}

/// Deletes the snapshot's pages that no reader needs, with their entries. Returns whether it got to all.
pub fn trim(snapshot: &dyn Snapshot, state: &mut LogState, writes: &mut Writes) -> Result<bool> {
    let pages = pages(snapshot, state.trimmed, state.needed_from())?;
    for page in &pages {
        if writes.records.len() >= MAX_DELETIONS {
            return Ok(false);
        }
        for entry in page.entries() {
            writes.delete(entry.id.key());
            (0..entry.chunk_count()).for_each(|index| writes.delete(entry.id.chunk(index)));
            writes.freed_bytes += entry.command_bytes + entry.settings_bytes;
        }
        state.trimmed = page.end();
        state.start = state.start.max(state.trimmed);
        writes.delete(records::page(state.trimmed));
    }
    Ok(pages.len() < PAGES_PER_SCAN)
}

/// Checks that what a page or an entry refers to is there.
pub fn check(txn: &mut Txn, record @ (key, _): &Record) -> Result<()> {
    let needed = if key.starts_with(records::PAGES) {
        Page::decode(record)?.entries().map(|entry| entry.id.key()).collect()
    } else if key.starts_with(records::ENTRIES) {
        let entry = LogEntry::of_record(record)?;
        (0..entry.chunk_count()).map(|index| entry.id.chunk(index)).collect()
    } else if key.starts_with(records::HEADS) {
        records::decode_head(record).map(|_| Vec::new())?
    } else {
        return ensure(key.starts_with(records::CHUNKS), "it is of no known kind");
    };
    txn.records.prefetch(needed.iter().cloned())?;
    needed.iter().try_for_each(|key: &Key| {
        ensure(txn.records.get(key)?.is_some(), "a part of the change log is missing")
    })
}
