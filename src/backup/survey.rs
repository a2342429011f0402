//! What a target holds, and which moments can be restored from that.
//!
//! A survey reads only listings, heads and manifests. So it finds all that is missing, but takes
//! parts and segments for sound until it is told otherwise.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::layout::{ChainId, Head, Manifest, SegmentId, SnapshotFile, SnapshotId};
use super::piece::{Fault, catch_fault};
use super::target::Target;

pub struct Survey {
    /// Oldest first.
    pub chains: Vec<Chain>,
}

pub struct Chain {
    pub id: ChainId,
    /// `None` if it is missing or damaged.
    pub head: Option<Head>,
    /// Those that can be used, in order. So are the segments, each with its size in the target.
    pub snapshots: Vec<Snapshot>,
    pub segments: Vec<(SegmentId, u64)>,
    pub faults: Vec<Fault>,
}

#[derive(Clone, Copy)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub manifest: Manifest,
    /// The size of its parts in the target.
    pub stored_bytes: u64,
}

/// A snapshot and the log after it, as far as that is unbroken.
pub struct Plan {
    pub chain: ChainId,
    pub snapshot: Snapshot,
    pub segments: Vec<(SegmentId, u64)>,
    /// The latest moment that can be restored from these.
    pub until_ms: u64,
    /// The offset at which they end.
    end: u64,
}

impl Survey {
    pub fn take(target: &dyn Target) -> Result<Self> {
        let ids = ChainId::all(target)?;
        ensure!(
            ids.windows(2).all(|pair| pair[0].database == pair[1].database),
            "it holds backups of several databases. Move each one's folders, which have the same \
             middle in their names, to a place of their own"
        );
        let mut chains = Vec::new();
        for id in ids {
            chains.extend(Chain::survey(target, id)?);
        }
        ensure!(!chains.is_empty(), "there is no backup in it");
        Ok(Self { chains })
    }

    pub fn faults(&self) -> impl Iterator<Item = &Fault> {
        self.chains.iter().flat_map(|chain| &chain.faults)
    }

    /// The shortest way to a moment, or to the end of the backup.
    pub fn plan(&self, moment: Option<u64>) -> Option<Plan> {
        let Some(moment) = moment else {
            return self.chains.iter().rfind(|chain| !chain.awaits_first_snapshot())?.plan_to_end();
        };
        let chains = self.in_their_times().filter(|(_, last_ms)| moment <= *last_ms);
        let mut plans = chains.rev().flat_map(|(chain, _)| chain.plans().rev());
        let mut plan =
            plans.find(|plan| (plan.snapshot.id.time_ms..=plan.until_ms).contains(&moment))?;
        if let Some(last) = plan.segments.iter().position(|(id, _)| id.time_ms >= moment) {
            plan.segments.truncate(last + 1);
        }
        Some(plan)
    }

    /// The first and the last moment of each run of moments that can be restored.
    pub fn spans(&self) -> Vec<(u64, u64)> {
        let spans = self.in_their_times().flat_map(|(chain, last_ms)| {
            chain.spans().into_iter().map(move |(first, last)| (first, last.min(last_ms)))
        });
        spans.filter(|(first, last)| first <= last).collect()
    }

    /// Whether the clock has shown `moment` twice, since it was set back.
    pub fn is_ambiguous(&self, moment: u64) -> bool {
        let has_it =
            |chain: &&Chain| chain.spans().iter().any(|it| (it.0..=it.1).contains(&moment));
        self.chains.iter().filter(has_it).count() > 1
    }

    /// Each chain, with the last moment that it can stand for. A chain that was written under a clock
    /// that was ahead claims moments that belong to later ones.
    fn in_their_times(&self) -> impl DoubleEndedIterator<Item = (&Chain, u64)> {
        self.chains.iter().enumerate().map(|(at, chain)| {
            let later = self.chains[at + 1..].iter().filter(|it| !it.awaits_first_snapshot());
            (chain, later.map(|it| it.id.started_ms).min().unwrap_or(u64::MAX))
        })
    }
}

impl Chain {
    /// `None` for a folder with nothing in it, such as some servers list after a deletion.
    pub fn survey(target: &dyn Target, id: ChainId) -> Result<Option<Self>> {
        // The head is read first, so that a running server cannot make it name what is not listed.
        let head = catch_fault(Head::read(target, id))?;
        let mut chain = Self {
            id,
            head: head.as_ref().ok().copied(),
            snapshots: Vec::new(),
            segments: Vec::new(),
            faults: Vec::from_iter(head.clone().err()),
        };
        let snapshots = snapshot_files(target, id)?;
        chain.segments = segments(target, id)?;
        if snapshots.is_empty()
            && chain.segments.is_empty()
            && head == Err(Fault::missing(id.head()))
        {
            return Ok(None);
        }
        let named = chain.head.and_then(|head| head.snapshot).map(|(snapshot, _)| snapshot);
        if let Some(snapshot) = named.filter(|snapshot| !snapshots.contains_key(snapshot)) {
            chain.faults.push(Fault::missing(id.snapshot_file(snapshot, SnapshotFile::Manifest)));
        }
        for (snapshot, files) in snapshots {
            if files.has_manifest || named == Some(snapshot) {
                match catch_fault(Manifest::read(target, id, snapshot))? {
                    Ok(manifest) => chain.add_snapshot(snapshot, manifest, &files.parts),
                    Err(fault) => chain.faults.push(fault),
                }
            }
        }
        chain.find_gaps();
        Ok(Some(chain))
    }

    fn add_snapshot(&mut self, id: SnapshotId, manifest: Manifest, parts: &BTreeMap<u64, u64>) {
        let missing = Vec::from_iter((0..manifest.parts).filter(|part| !parts.contains_key(part)));
        if missing.is_empty() {
            self.snapshots.push(Snapshot { id, manifest, stored_bytes: parts.values().sum() });
        }
        let name = |part| self.id.snapshot_file(id, SnapshotFile::Part(part));
        self.faults.extend(missing.into_iter().map(name).map(Fault::missing));
    }

    fn find_gaps(&mut self) {
        let Some(mut end) = self.snapshots.first().map(|first| first.id.offset) else { return };
        let ranges = self.segments.iter().map(|(id, _)| (id.from, id.to));
        // Beyond the head a running server is adding segments, which a listing may show in any order.
        let head = self.head.map(|head| head.position.offset);
        let ranges = ranges.filter(|(from, _)| head.is_none_or(|head| *from < head));
        for (from, to) in ranges.chain(head.map(|head| (head, head))) {
            if from > end {
                self.faults.push(Fault::missing(self.id.gap(end, from)));
            }
            end = end.max(to);
        }
    }

    /// Whether its first snapshot is being written, or was never finished. That is no damage.
    pub fn awaits_first_snapshot(&self) -> bool {
        self.snapshots.is_empty() && self.faults.is_empty()
    }

    /// The way from the newest snapshot to all that the head names.
    pub fn plan_to_end(&self) -> Option<Plan> {
        let head = self.head?;
        self.plans().next_back().filter(|plan| plan.end >= head.position.offset)
    }

    /// One for each snapshot, in order.
    fn plans(&self) -> impl DoubleEndedIterator<Item = Plan> {
        self.snapshots.iter().map(|snapshot| {
            let (mut end, mut until_ms) = (snapshot.id.offset, snapshot.id.time_ms);
            let mut segments = Vec::new();
            for &(segment, bytes) in &self.segments {
                if segment.from <= end && end < segment.to {
                    segments.push((segment, bytes));
                    (end, until_ms) = (segment.to, until_ms.max(segment.time_ms));
                }
            }
            if let Some(head) = self.head.filter(|head| head.position.offset <= end) {
                until_ms = until_ms.max(head.time_ms);
            }
            Plan { chain: self.id, snapshot: *snapshot, segments, until_ms, end }
        })
    }

    fn spans(&self) -> Vec<(u64, u64)> {
        let mut spans: Vec<(u64, u64)> = Vec::new();
        for Plan { snapshot, until_ms, .. } in self.plans() {
            match spans.last_mut() {
                Some((_, last)) if snapshot.id.time_ms <= *last => *last = until_ms.max(*last),
                _ => spans.push((snapshot.id.time_ms, until_ms)),
            }
        }
        spans
    }
}

/// The files of a snapshot, which is unfinished if it has no manifest.
#[derive(Default)]
pub struct SnapshotFiles {
    pub has_manifest: bool,
    /// Each part's size, by its number.
    pub parts: BTreeMap<u64, u64>,
}

pub fn snapshot_files(
    target: &dyn Target,
    chain: ChainId,
) -> Result<BTreeMap<SnapshotId, SnapshotFiles>> {
    let mut snapshots = BTreeMap::<_, SnapshotFiles>::new();
    for file in target.files(&chain.snapshots_folder())? {
        let Some((snapshot, kind)) = chain.parse_snapshot_file(&file.name) else { continue };
        let files = snapshots.entry(snapshot).or_default();
        match kind {
            SnapshotFile::Part(part) => drop(files.parts.insert(part, file.bytes)),
            SnapshotFile::Manifest => files.has_manifest = true,
        }
    }
    Ok(snapshots)
}

/// In order, each with its size.
pub fn segments(target: &dyn Target, chain: ChainId) -> Result<Vec<(SegmentId, u64)>> {
    let files = target.files(&chain.log_folder())?.into_iter();
    let mut segments = Vec::from_iter(
        files.filter_map(|file| Some((chain.parse_segment(&file.name)?, file.bytes))),
    );
    segments.sort();
    Ok(segments)
}

#[cfg(test)]
mod tests {
    use rutile_data::change_log::{HistoryId, Position};

    use super::*;

    /// In these chains a moment is ten times its offset. The head is at offset 40, and has been
    /// rewritten until the moment 450.
    fn survey(snapshots: &[u64], segments: &[(u64, u64)]) -> Survey {
        let snapshot = |&offset: &u64| Snapshot {
            id: SnapshotId { offset, time_ms: offset * 10 },
            manifest: Manifest::default(),
            stored_bytes: 0,
        };
        let segment = |&(from, to): &(u64, u64)| (SegmentId { from, to, time_ms: to * 10 }, 0);
        let position = Position { history: HistoryId([0; 20]), offset: 40 };
        let mut chain = Chain {
            id: ChainId { number: 1, database: 1, started_ms: 0 },
            head: Some(Head { position, time_ms: 450, snapshot: None, mark: 0 }),
            snapshots: snapshots.iter().map(snapshot).collect(),
            segments: segments.iter().map(segment).collect(),
            faults: Vec::new(),
        };
        chain.find_gaps();
        Survey { chains: vec![chain] }
    }

    fn way(survey: &Survey, moment: Option<u64>) -> Option<(u64, Vec<u64>)> {
        let plan = survey.plan(moment)?;
        Some((plan.snapshot.id.offset, plan.segments.iter().map(|(id, _)| id.to).collect()))
    }

    #[test]
    fn segments_may_overlap_each_other_and_snapshots() {
        let survey = survey(&[5, 25], &[(0, 10), (10, 15), (10, 20), (15, 18), (18, 30), (30, 40)]);
        assert_eq!((survey.spans(), survey.faults().count()), (vec![(50, 450)], 0));
        assert_eq!(way(&survey, Some(49)), None);
        assert_eq!(way(&survey, Some(160)), Some((5, vec![10, 15, 20])));
        assert_eq!(way(&survey, Some(450)), Some((25, vec![30, 40])));
        assert_eq!(way(&survey, Some(451)), None);
    }

    #[test]
    fn a_gap_costs_the_moments_up_to_the_next_snapshot() {
        let survey = survey(&[0, 25], &[(0, 10), (20, 30), (30, 40)]);
        assert_eq!(survey.spans(), [(0, 100), (250, 450)]);
        assert_eq!(survey.chains[0].faults, [Fault::missing(survey.chains[0].id.gap(10, 20))]);
        assert_eq!(way(&survey, Some(101)), None);
        assert_eq!(way(&survey, None), Some((25, vec![30, 40])));
    }

    #[test]
    fn a_chain_does_not_stand_for_moments_after_the_start_of_the_next() {
        let (mut both, mut later) = (survey(&[0], &[(0, 40)]), survey(&[20], &[(20, 25)]));
        later.chains[0].id.started_ms = 200;
        both.chains.append(&mut later.chains);
        assert_eq!(both.spans(), [(0, 200), (200, 250)]);
        assert_eq!(way(&both, Some(199)), Some((0, vec![40])));
        assert_eq!(way(&both, Some(251)), None);
        assert!(both.is_ambiguous(220) && !both.is_ambiguous(199));
    }

    #[test]
    fn a_backup_that_has_lost_its_last_segment_has_no_end() {
        let survey = survey(&[0], &[(0, 30)]);
        assert_eq!((survey.spans(), survey.faults().count()), (vec![(0, 300)], 1));
        assert_eq!(way(&survey, None), None);
    }
}
