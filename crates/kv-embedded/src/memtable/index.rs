//! A memtable's keys in order, for scans.
//!
//! Writers only append their new keys to a backlog, which the next scan or a timer sorts.
//! There is one backlog for each first byte of a key, so a scan of one kind of record does not sort
//! the others.

use std::collections::BTreeSet;
use std::ops::Bound;

use parking_lot::{Mutex, RwLock};
use rutile_kv::Key;

const MAX_KEYS_FETCHED: usize = 512;

/// By the first byte of the key.
pub struct Index(Box<[Section]>);

#[derive(Default)]
struct Section {
    backlog: Mutex<Vec<SortKey>>,
    sorted: RwLock<BTreeSet<SortKey>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct SortKey {
    head: [u64; 2],
    key: Key,
}

impl SortKey {
    pub fn new(key: &[u8]) -> Self {
        Self { head: head_of(key), key: Key::from_slice(key) }
    }
}

/// A key's first 16 bytes as numbers, with which most comparisons end.
pub fn head_of(key: &[u8]) -> [u64; 2] {
    let (mut head, len) = ([0; 16], key.len().min(16));
    head[..len].copy_from_slice(&key[..len]);
    let head = u128::from_be_bytes(head);
    [(head >> 64) as u64, head as u64]
}

fn section_of(key: &[u8]) -> usize {
    key.first().map_or(0, |byte| usize::from(*byte))
}

impl Default for Index {
    fn default() -> Self {
        Self((0..=u8::MAX).map(|_| Section::default()).collect())
    }
}

impl Index {
    /// Takes keys that it does not have yet.
    pub fn add(&self, keys: Vec<SortKey>) {
        let mut keys = keys.into_iter().peekable();
        while let Some(section) = keys.peek().map(|first| section_of(&first.key)) {
            let alike = std::iter::from_fn(|| keys.next_if(|it| section_of(&it.key) == section));
            self.0[section].backlog.lock().extend(alike);
        }
    }

    /// Keeps down the number of keys that a scan may have to sort first.
    pub fn sort_backlogs(&self) {
        self.0.iter().for_each(Section::sort);
    }

    pub fn keys<'a>(&'a self, start: &[u8], end: &[u8]) -> impl Iterator<Item = Key> + use<'a> {
        let sections = self.0.get(section_of(start)..=section_of(end)).unwrap_or_default();
        let (start, end) = (Key::from_slice(start), Key::from_slice(end));
        sections.iter().flat_map(move |section| section.keys(&start, &end))
    }
}

impl Section {
    fn sort(&self) {
        if self.backlog.lock().is_empty() {
            return;
        }
        // This is locked first, so that whoever finds no backlog finds all its keys in here.
        let mut sorted = self.sorted.write();
        let mut keys = std::mem::take(&mut *self.backlog.lock());
        keys.sort_unstable();
        match sorted.is_empty() {
            true => *sorted = BTreeSet::from_iter(keys),
            false => sorted.extend(keys),
        }
    }

    /// Fetches keys in ever larger batches, since most scans want only a few.
    fn keys<'a>(&'a self, start: &[u8], end: &[u8]) -> impl Iterator<Item = Key> + use<'a> {
        self.sort();
        let end = SortKey::new(end);
        let mut from = Some(Bound::Included(SortKey::new(start)));
        let mut wanted = 4;
        let fetch = move || {
            let sorted = self.sorted.read();
            let after = sorted.range((from.take()?, Bound::Unbounded));
            let keys = after.take_while(|key| **key < end).take(wanted);
            let keys = Vec::from_iter(keys.map(|key| Key::from_slice(&key.key)));
            from = keys.get(wanted - 1).map(|last| Bound::Excluded(SortKey::new(last)));
            wanted = (wanted * 4).min(MAX_KEYS_FETCHED);
            Some(keys)
        };
        std::iter::from_fn(fetch).flatten()
    }
}
