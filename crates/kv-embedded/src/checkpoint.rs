//! Checkpoints. One freezes the active memtable, writes the latest version of each of its records as
//! one table, and frees the log up to there. Writers go on in a new memtable meanwhile.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use rutile_kv::Error;

use crate::commit_state::CommitState;
use crate::compaction::MIN_FREED_BYTES;
use crate::layers::Layers;
use crate::log::changes::Body;
use crate::log::{Frame, Log};
use crate::memtable::Memtable;
use crate::tables::{Part, Run, TableWriter};
use crate::{Shared, committer};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// While readers still have retired layers, which may be a whole memtable.
const SHORT_POLL_INTERVAL: Duration = Duration::from_millis(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The log may grow to this many times `memtable-size`. That bounds the time of a replay.
const MAX_LOG_MEMTABLES: u64 = 4;
/// A log this many times its memtable's size is mostly overwritten data, and cheap to be rid of.
const STALE_LOG_FACTOR: u64 = 8;
/// Writing a record down costs about as much as stepping over this many deletions.
const SKIPS_PER_RECORD: u64 = 8;
const MIN_SKIPPED: u64 = 16 << 10;
/// Deletions are written down once they free this fraction of the tables.
const FREED_FRACTION: u64 = 16;
/// A quiet store keeps its spare segment, for the next burst, if that is within this fraction of the tables.
const SPARE_FRACTION: u64 = 4;
/// Each start that writes leaves a segment.
pub const MAX_SEGMENTS: usize = 16;

impl Memtable {
    fn is_over_limit(&self, limit_bytes: u64) -> bool {
        self.totals.memory_bytes.load(Relaxed) >= limit_bytes
            || self.totals.log_bytes.load(Relaxed) >= MAX_LOG_MEMTABLES * limit_bytes
    }
}

/// Returns once the active memtable has room. Fails if it will have none for now.
pub fn wait_for_room(shared: &Shared, state: &mut MutexGuard<CommitState>) -> Result<(), Error> {
    while state.layers.active.is_over_limit(shared.memtable_bytes.load(Relaxed))
        && !state.has_failed
    {
        if let Some(cause) = &state.checkpoint_error {
            return Err(Error::Failed(format!("the store cannot write a table: {cause}")));
        }
        shared.checkpoint_wanted.notify_one();
        shared.memtable_changed.wait(state);
    }
    Ok(())
}

pub fn run(shared: &Shared, log: &Log, min_free_bytes: u64) {
    let mut retry_at = Instant::now();
    loop {
        let interval =
            if shared.free_retired_layers() { SHORT_POLL_INTERVAL } else { POLL_INTERVAL };
        let mut state = shared.state.lock();
        let may_start = |state: &CommitState| Instant::now() >= retry_at && is_due(shared, state);
        if !state.closed && !may_start(&state) {
            shared.checkpoint_wanted.wait_for(&mut state, interval);
        }
        if state.closed || state.has_failed {
            return;
        }
        let (starts, is_quiet) = (may_start(&state), state.is_quiet);
        let reclaims = starts && std::mem::take(&mut state.reclaim_wanted);
        drop(state);
        if starts {
            // Writers wait for this thread, so they cannot fill the disk between two looks at it.
            crate::maintenance::note_room(shared, min_free_bytes);
            let error = checkpoint(shared, log).err().map(|error| error.to_string());
            let mut state = shared.state.lock();
            if let Some(error) = &error {
                retry_at = Instant::now() + RETRY_INTERVAL;
                if state.checkpoint_error.is_none() {
                    tracing::error!("a checkpoint failed, and will be tried again: {error}");
                }
            }
            state.checkpoint_error = error;
            state.full_merge_wanted |= reclaims;
            shared.memtable_changed.notify_all();
            shared.compaction_wanted.notify_one();
        } else if shared.full.load(Relaxed)
            || is_quiet && log.spare_bytes() > shared.table_bytes.load(Relaxed) / SPARE_FRACTION
        {
            // One that stays is removed by the next start.
            let _ = log.remove_spare();
        }
    }
}

fn is_due(shared: &Shared, state: &CommitState) -> bool {
    let Layers { active, frozen, .. } = &*state.layers;
    let totals = &active.totals;
    let [records, memory, log, freed, skipped] = [
        &totals.records,
        &totals.memory_bytes,
        &totals.log_bytes,
        &totals.freed_bytes,
        &totals.skipped,
    ]
    .map(|total| total.load(Relaxed));
    let is_roomless = shared.full.load(Relaxed);
    frozen.is_some()
        || state.checkpoint_is_wanted
        || state.reclaim_wanted
        || active.is_over_limit(shared.memtable_bytes.load(Relaxed))
        || log >= shared.memtable_bytes.load(Relaxed).max(STALE_LOG_FACTOR * memory)
        || skipped >= MIN_SKIPPED + SKIPS_PER_RECORD * records
        || freed >= MIN_FREED_BYTES.max(shared.data_bytes.load(Relaxed) / FREED_FRACTION)
        || ((state.is_quiet || is_roomless) && log + freed >= MIN_FREED_BYTES)
}

/// Finishes the checkpoint that has failed before, or else makes a new one.
pub fn checkpoint(shared: &Shared, log: &Log) -> io::Result<()> {
    let mut state = shared.state.lock();
    let frozen = state.layers.frozen.clone().unwrap_or_else(|| freeze(shared, &mut state));
    let (sequence, is_first) = (state.layers.active.start, state.layers.runs.is_empty());
    shared.progress.wait_while(&mut state, |s| s.last_published < sequence && !s.has_failed);
    drop(state);
    // So that no segment is reused while a sync of it is still owed.
    shared.sync_log(log)?;

    let mut writer = TableWriter::new(&shared.folder, true);
    frozen.for_each_change(|key, value| {
        shared.cache.write(key, value, sequence);
        match value {
            None if is_first => Ok(()),
            value => writer.write((key.into(), value.map(Into::into))),
        }
    })?;
    let run = writer
        .finish()?
        .map(Part::whole)
        .map(|part| Run { id: part.table.info.id, parts: vec![part] });
    shared.change_manifest(|manifest| {
        manifest.sequence = sequence;
        manifest.freed_bytes += frozen.totals.freed_bytes.load(Relaxed);
        manifest.runs.splice(..0, run.map(Arc::new));
    })?;
    log.release(sequence)
}

/// Ends the active memtable with an empty commit, which also ends the log's segment.
fn freeze(shared: &Shared, state: &mut MutexGuard<CommitState>) -> Arc<Memtable> {
    state.checkpoint_is_wanted = false;
    let sequence = state.assign_number(Vec::new());
    let (frozen, runs) = (Arc::clone(&state.layers.active), state.layers.runs.clone());
    let active = Arc::new(Memtable::new(sequence));
    shared.replace_layers(state, Layers { active, frozen: Some(Arc::clone(&frozen)), runs });
    let mut frame = Frame::new(sequence, Body::with_capacity(0).finish(0));
    frame.ends_segment = true;
    committer::submit(shared, state, frame, None, false);
    frozen
}
