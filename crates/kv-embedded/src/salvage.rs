//! Reading what is left of a damaged store.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rutile_kv::Key;

use crate::tables::{self, Caching, Damage, Entries, Entry, Part, Run};

#[derive(Default)]
pub struct Losses {
    /// Of changes whose records are not known.
    notes: Vec<String>,
    /// By table and by the end of the range, which is the same from wherever a scan meets it.
    ranges: BTreeMap<(u64, Key), Damage>,
    /// Records that could not be read from a folder in format 1, and so are missing from its copy.
    gaps: Vec<Range<Key>>,
}

impl Losses {
    /// `what` has gone, and with it the knowledge of which records it changed.
    pub fn note_lost_changes(&mut self, what: &str) {
        self.notes
            .push(format!("{what}: keys that were changed there may be missing or out of date"));
    }

    pub fn note_gap(&mut self, gap: Range<Key>) {
        let [start, end] =
            [&gap.start, &gap.end].map(|key| key[..key.len().min(64)].escape_ascii());
        self.notes
            .push(format!("a table cannot be read from the record \"{start}\" up to \"{end}\""));
        self.gaps.push(gap);
    }

    /// Whether a record that is absent may have existed.
    pub fn is_in_gap(&self, key: &[u8]) -> bool {
        self.gaps.iter().any(|gap| gap.start[..] <= *key && *key < gap.end[..])
    }

    pub fn describe(&self) -> Vec<String> {
        self.notes.iter().cloned().chain(self.ranges.values().map(Damage::to_string)).collect()
    }

    fn note_range(&mut self, damage: &Damage) {
        let known =
            self.ranges.entry((damage.table, damage.end.clone())).or_insert_with(|| damage.clone());
        known.start = known.start.clone().min(damage.start.clone());
    }

    fn covers(&self, key: &[u8]) -> bool {
        self.ranges.values().any(|damage| damage.start[..] <= *key && *key < damage.end[..])
    }
}

/// Like [`tables::range`], but it goes on after damage. In a damaged range, an older run's record may
/// have been replaced by one that is lost. It is given only if a lookup shows that it has not.
pub fn range<'a>(
    runs: &'a [Arc<Run>],
    (start, end): (&'a [u8], &'a [u8]),
    losses: &'a Mutex<Losses>,
) -> impl Iterator<Item = Result<Entry, Box<Damage>>> + 'a {
    let read = move |part: &'a Part| -> Entries<'a> {
        let mut entries = part.range(start, end, Caching::Cached);
        Box::new(std::iter::from_fn(move || {
            loop {
                match entries.next()? {
                    Err(damage) if damage.is_lasting => {
                        losses.lock().note_range(&damage);
                        if damage.end[..] >= *end.min(&part.end) {
                            return None;
                        }
                        entries = part.range(&damage.end, end, Caching::Cached);
                    }
                    entry => return Some(entry),
                }
            }
        }))
    };
    tables::range(runs, (start, end), read).filter(move |entry| match entry {
        Ok((key, _)) => !losses.lock().covers(key) || tables::get(runs, key).is_ok(),
        Err(_) => true,
    })
}
