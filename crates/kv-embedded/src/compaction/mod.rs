//! Compaction: merging runs, so that lookups ask few of them and dead records give their space back.
//!
//! A merge goes through the keys in [steps](step), and the merges under way take turns, so a long one
//! holds up no other. None ever holds up a checkpoint. A merge goes round a damaged range, and leaves
//! the damaged table and what is older as they are there.

mod dead_ranges;
mod policy;
mod step;

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rutile_kv::Key;

pub use self::dead_ranges::DeadRanges;
use self::policy::RunSize;
use self::step::{Step, StepError};
use crate::tables::{Damage, Manifest, Part, Run};
use crate::{LAST_KEY, Shared};

/// Less dead data than this is not worth a checkpoint or a merge.
pub const MIN_FREED_BYTES: u64 = 4 << 20;
/// With more runs than this, compaction has fallen behind, and commits are slowed down.
const SLOWING_RUNS: usize = 32;
/// For each byte of a commit and each run too many. With one, writes still reach 100 MB a second.
const DELAY_NANOS: u64 = 10;
const MAX_DELAY: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A step leaves this much room on the disk, beyond its table, for the log.
const SPARED_BYTES: u64 = 8 << 20;

/// How long a commit of `bytes` waits, so that compaction can catch up.
pub fn delay(runs: usize, bytes: usize) -> Duration {
    let excess = runs.saturating_sub(SLOWING_RUNS) as u64;
    Duration::from_nanos(excess * bytes as u64 * DELAY_NANOS).min(MAX_DELAY)
}

#[derive(PartialEq, Eq)]
enum Reason {
    SimilarRuns,
    /// With the freed bytes that it accounts for.
    Full(u64),
    /// With its first key.
    DeadRange(Key),
}

struct Merge {
    reason: Reason,
    run_ids: RangeInclusive<u64>,
    next: Key,
    end: Key,
}

#[derive(Default)]
pub struct Compactor {
    merges: VecDeque<Merge>,
    damaged: Vec<Damage>,
}

pub fn run(shared: &Shared) {
    let (mut compactor, mut is_failing) = (Compactor::default(), false);
    loop {
        let outcome = compactor.advance(shared);
        if let (Err(error), false) = (&outcome, is_failing) {
            tracing::error!("a compaction failed, and will be tried again: {error}");
        }
        is_failing = outcome.is_err();
        shared.free_retired_layers();
        let mut state = shared.state.lock();
        state.is_compacting = !compactor.merges.is_empty();
        match outcome {
            _ if state.closed || state.has_failed => return,
            Ok(true) => {}
            Ok(false) => _ = shared.compaction_wanted.wait_for(&mut state, POLL_INTERVAL),
            Err(_) => _ = shared.closing.wait_for(&mut state, RETRY_INTERVAL),
        }
    }
}

impl Compactor {
    /// Takes a step, if any is due, and returns whether it was.
    pub fn advance(&mut self, shared: &Shared) -> Result<bool, StepError> {
        let manifest = shared.manifest.lock().clone();
        self.plan(shared, &manifest);
        let Some(mut merge) = self.merges.pop_front() else { return Ok(false) };
        let outcome = self.step(shared, &manifest, &mut merge);
        if merge.next < merge.end {
            self.merges.push_back(merge);
        }
        match outcome {
            Err(StepError::Read(damage)) if damage.is_lasting => {
                shared.report_damage(&damage);
                self.damaged.push(*damage);
                Ok(true)
            }
            outcome => outcome.map(|()| true),
        }
    }

    fn plan(&mut self, shared: &Shared, manifest: &Manifest) {
        let newest = manifest.runs.first().map_or(0, |run| run.id);
        let sizes = manifest.runs.iter().map(|run| self.size_of(run));
        let sizes = Vec::from_iter(sizes.filter(|size| size.parts > 0));
        let whole =
            |reason, run_ids| Merge { reason, run_ids, next: Key::new(), end: LAST_KEY[..].into() };
        let is_by_range = |merge: &Merge| matches!(merge.reason, Reason::DeadRange(_));

        if !self.merges.iter().any(|merge| matches!(merge.reason, Reason::Full(_))) {
            let mut state = shared.state.lock();
            let (freed, is_eager) =
                (manifest.freed_bytes, state.is_quiet || shared.full.load(Relaxed));
            if std::mem::take(&mut state.full_merge_wanted)
                || policy::is_full_merge_due(&sizes, freed, shared.merged_table_bytes, is_eager)
            {
                state.is_compacting = true;
                self.merges.retain(is_by_range);
                self.merges.push_back(whole(Reason::Full(freed), 0..=newest));
            }
        }
        let by_runs = self.merges.iter().filter(|merge| !is_by_range(merge));
        let busy = by_runs.map(|merge| *merge.run_ids.end()).max();
        let free = sizes.partition_point(|size| Some(size.id) > busy);
        if let Some(run_ids) = policy::similar_runs(&sizes[..free], shared.merged_table_bytes) {
            self.merges.push_front(whole(Reason::SimilarRuns, run_ids));
        }
        if !self.merges.iter().any(is_by_range)
            && let Some((next, end)) = shared.dead_ranges.lock().take_due()
        {
            let reason = Reason::DeadRange(next.clone());
            self.merges.push_front(Merge { reason, run_ids: 0..=newest, next, end });
        }
    }

    fn step(
        &self,
        shared: &Shared,
        manifest: &Manifest,
        merge: &mut Merge,
    ) -> Result<(), StepError> {
        let first = manifest.runs.partition_point(|run| run.id > *merge.run_ids.end());
        let mut last = manifest.runs.partition_point(|run| run.id >= *merge.run_ids.start());
        let mut end = &merge.end;
        // Up to the next damaged range. Within one, only the runs above the damaged table.
        for damage in self.damaged.iter().filter(|damage| damage.end > merge.next) {
            let is_hit = |run: &Arc<Run>| {
                let parts = run.overlapping(&damage.start, &damage.end);
                parts.iter().any(|part| part.table.info.id == damage.table)
            };
            let Some(index) = manifest.runs[first..last].iter().position(is_hit) else { continue };
            if damage.start > merge.next {
                end = end.min(&damage.start);
            } else {
                (last, end) = (first + index, end.min(&damage.end));
            }
        }
        let (runs, table_bytes) = (&manifest.runs[first..last], shared.merged_table_bytes);
        let has_input = runs.iter().any(|run| !run.overlapping(&merge.next, end).is_empty());
        let mut outcome = None;
        if has_input {
            let output_bytes = table_bytes.min(shared.table_bytes.load(Relaxed));
            if shared.free_disk_bytes()? < output_bytes + SPARED_BYTES {
                return Err(std::io::Error::from(std::io::ErrorKind::StorageFull).into());
            }
            let drops_deletions = last == manifest.runs.len();
            let step = Step { runs, start: &merge.next, end, drops_deletions, table_bytes };
            outcome = Some(step.run(&shared.folder)?);
        }
        let next = outcome.as_ref().map_or(end, |outcome| &outcome.end).clone();
        let freed = match &merge.reason {
            Reason::Full(freed) if next == merge.end => *freed,
            _ => 0,
        };
        if outcome.is_some() || freed > 0 {
            shared.change_manifest(|manifest| {
                manifest.freed_bytes -= freed;
                outcome.into_iter().for_each(|outcome| outcome.apply(manifest));
            })?;
        }
        match &merge.reason {
            Reason::DeadRange(start) => shared.dead_ranges.lock().forget(start, &next),
            Reason::Full(_) if next == merge.end => {
                tracing::info!("compacted the tables to {} bytes", shared.table_bytes.load(Relaxed))
            }
            _ => {}
        }
        merge.next = next;
        Ok(())
    }

    /// Leaves out what is in a damaged range, since no merge would be rid of it.
    fn size_of(&self, run: &Run) -> RunSize {
        let is_stuck = |part: &Part| {
            self.damaged.iter().any(|damage| damage.start <= part.start && part.end <= damage.end)
        };
        let mut size = RunSize { id: run.id, ..RunSize::default() };
        for part in run.parts.iter().filter(|part| !is_stuck(part)) {
            size.data_bytes += part.share_of(part.table.info.data_bytes);
            size.deletions += part.share_of(part.table.info.deletions);
            size.records += part.records;
            size.parts += 1;
        }
        size
    }
}
