//! Deleting what no client will ask for again: expired keys, and garbage.
//!
//! Both are listed in queues ordered by time. A [`Sweeper`] finds work in a read-only transaction,
//! and the [`Chores`] that it returns are done in a writing one, which checks each of them again.
//! All progress is stored, so a sweep resumes after a restart and two sweepers do no harm.

use foldhash::HashMap;
use rutile_store::Key;

use crate::blob::Blob;
use crate::layout::{self, KeyId, Layout};
use crate::meta::Meta;
use crate::{Entry, Result, Txn, entry};

/// Hints taken from each queue in one step.
const HINTS_PER_QUEUE: usize = 256;
/// Garbage entries taken in one step, and the records deleted for all of them.
const GARBAGE_PER_STEP: usize = 64;
const RECORDS_PER_STEP: usize = 2048;
/// Garbage is read in pages of this many records, so that a step can stop at a size as well.
const RECORDS_PER_PAGE: usize = 256;
const WORK_PER_STEP: u64 = 20_000;

/// A queue is read from where the last look ended, since a scan pays for every deleted entry. But
/// an entry can be committed with a time that is already behind that point, so now and then the
/// look starts earlier. Each pair is how often, and how far back, in milliseconds.
const REWINDS: [(u64, u64); 3] = [(0, 1_000), (10_000, 20_000), (600_000, u64::MAX)];

#[derive(Default)]
pub struct Sweeper {
    /// Where to look next in each queue that is in use, by its prefix.
    cursors: HashMap<Key, Key>,
    rewound_at: [u64; REWINDS.len()],
}

/// One bounded step of sweeping.
#[derive(Default)]
pub struct Chores {
    /// Each hint's record, and the meta record that it is for.
    hints: Vec<(Key, Key)>,
    garbage: Vec<Key>,
}

impl Sweeper {
    /// Returns the next step's chores, and the sweeper to ask after they are done.
    pub fn look(&self, txn: &mut Txn) -> Result<(Chores, Self)> {
        let census = txn.census()?;
        let hinted =
            census.iter().filter(|(_, counts)| counts.hinted > 0).map(|(keyspace, _)| keyspace);
        let mut next = Self { cursors: HashMap::default(), rewound_at: self.rewound_at };
        let (now, mut rewind_ms) = (txn.now_ms(), 0);
        for ((every_ms, back_ms), last) in REWINDS.into_iter().zip(&mut next.rewound_at) {
            if now.abs_diff(*last) >= every_ms {
                (*last, rewind_ms) = (now, back_ms);
            }
        }
        let mut due = |txn: &mut Txn, queue: &[u8], until: u64, limit| {
            let start = self.cursors.get(queue).map_or(queue, |cursor| cursor);
            let entries = txn.records.scan(start, &layout::timed(queue, until, b""), limit)?;
            let keys: Vec<Key> = entries.into_iter().map(|(key, _)| key).collect();
            // While there is work the cursor stays on it, as some may be left unfinished.
            let rewound = layout::timed(queue, now.saturating_sub(rewind_ms), b"");
            let cursor = match keys.first() {
                Some(first) if rewind_ms <= REWINDS[0].1 || *first < rewound => first.clone(),
                _ => rewound,
            };
            next.cursors.insert(queue.into(), cursor);
            Result::Ok(keys)
        };

        let mut chores = Chores {
            garbage: due(txn, layout::GARBAGE, now + 1, GARBAGE_PER_STEP)?,
            hints: vec![],
        };
        for keyspace in hinted.chain([layout::PLACEHOLDER_HINTS]) {
            for queue in (0..layout::EXPIRY_SHARDS).map(|shard| layout::hint_shard(keyspace, shard))
            {
                for hint in due(txn, &queue, now, HINTS_PER_QUEUE)? {
                    let meta = layout::split_timed(&queue, &hint)?.1.into();
                    chores.hints.push((hint, meta));
                }
            }
        }
        Ok((chores, next))
    }
}

impl Chores {
    pub fn is_empty(&self) -> bool {
        self.hints.is_empty() && self.garbage.is_empty()
    }

    /// The keys that the chores may change.
    pub fn key_ids(&self) -> Vec<KeyId> {
        self.hints.iter().filter_map(|(_, meta)| Layout::key_id_of_record(meta)).collect()
    }

    /// Does as much as fits in a step. The next look finds the rest again.
    pub fn run(&self, txn: &mut Txn) -> Result<()> {
        let metas = self.hints.iter().map(|(_, meta)| meta);
        txn.records.prefetch(metas.chain(&self.garbage).cloned())?;
        let limit = txn.work() + WORK_PER_STEP;
        for (hint, meta) in &self.hints {
            if txn.work() > limit {
                break;
            }
            follow_hint(txn, hint, meta)?;
        }
        let (limit, mut records) = (txn.work() + WORK_PER_STEP, 0);
        for garbage in &self.garbage {
            while records < RECORDS_PER_STEP && txn.work() <= limit {
                let Some(deleted) = collect_page(txn, garbage)? else { break };
                records += deleted;
            }
        }
        Ok(())
    }
}

fn follow_hint(txn: &mut Txn, hint: &Key, meta: &Key) -> Result<()> {
    let stored = txn.records.get(meta)?.as_ref().map(Meta::decode).transpose()?;
    let is_flushed = txn.catalog().db_of(layout::split_meta(meta)?.0).is_none();
    // A flushed key is garbage, and counts no more.
    let Some(stored) = stored.filter(|stored| !is_flushed || stored.value.is_none()) else {
        txn.records.guard(meta);
        return txn.records.delete(hint.clone(), 0);
    };
    if stored.hint_at.is_some_and(|at| at < txn.now_ms()) {
        Entry::at(txn, meta.clone())?.renew_hint(txn)?;
    }
    Ok(())
}

/// Deletes a page of the records that a garbage entry stands for, and returns how many, or `None`
/// if the entry is gone. Its value is the key to go on from.
fn collect_page(txn: &mut Txn, garbage: &Key) -> Result<Option<usize>> {
    let Some(start) = txn.records.get(garbage)? else { return Ok(None) };
    let prefix = layout::split_timed(layout::GARBAGE, garbage)?.1;
    let records = txn.records.scan(&start, &layout::end_of(prefix), RECORDS_PER_PAGE)?;
    match records.get(RECORDS_PER_PAGE - 1) {
        Some((last, _)) => txn.records.put(garbage.clone(), layout::after(last).to_vec())?,
        None => txn.records.delete(garbage.clone(), start.len())?,
    }
    let count = records.len();
    for (key, record) in records {
        if key.first() == Some(&layout::META_TAG) {
            let meta = Meta::decode(&record)?;
            // A placeholder may still serve a watcher, and has a hint that outlives its keyspace.
            let Some(value) = &meta.value else { continue };
            entry::discard_object(txn, value)?;
            meta.long_name.map(|name| Blob::of_object(name).free(txn)).transpose()?;
        }
        txn.records.delete(key, record.len())?;
    }
    Ok(Some(count))
}
