//! Deletes what no moment within `backup-retention` needs.
//!
//! Files go in an order that leaves a sound backup wherever it is cut short. Only files with the
//! names of this database's pieces are ever deleted.

use anyhow::Result;

use super::layout::{ChainId, Head, SegmentId, SnapshotFile, SnapshotId};
use super::piece::catch_fault;
use super::survey::{self, Chain, SnapshotFiles};
use super::target::Target;

/// Keeps every moment from `horizon_ms` on, and always the newest snapshot that is whole, with the log
/// after it. No snapshot may be under way, since unfinished ones are deleted.
pub fn prune(target: &dyn Target, current: ChainId, horizon_ms: u64) -> Result<()> {
    target.tidy()?;
    let mut has_newer_snapshot = false;
    for id in ChainId::all(target)?.into_iter().rev() {
        if id.database != current.database || id > current {
            continue;
        }
        let Some(chain) = Chain::survey(target, id)? else { continue };
        let last_segment = chain.segments.iter().map(|(segment, _)| segment.time_ms).max();
        let last_snapshot = chain.snapshots.last().map(|snapshot| snapshot.id.time_ms);
        let end_ms = chain.head.map(|head| head.time_ms).max(last_segment).max(last_snapshot);
        let has_expired = has_newer_snapshot && end_ms < Some(horizon_ms);
        if has_expired || (id != current && chain.awaits_first_snapshot()) {
            delete_chain(target, id)?;
        } else {
            shorten(target, &chain, horizon_ms)?;
        }
        has_newer_snapshot |= !chain.snapshots.is_empty();
    }
    Ok(())
}

fn shorten(target: &dyn Target, chain: &Chain, horizon_ms: u64) -> Result<()> {
    // The newest snapshot before the horizon is the start of the way to it.
    let base = chain.snapshots.iter().map(|it| it.id).rfind(|id| id.time_ms <= horizon_ms);
    let named = chain.head.and_then(|head| head.snapshot).map(|(id, _)| id);
    let mut first_offset = None;
    for (id, files) in survey::snapshot_files(target, chain.id)? {
        if named != Some(id) && (!files.has_manifest || Some(id) < base) {
            delete_snapshot(target, chain.id, id, &files)?;
        } else {
            first_offset.get_or_insert(id.offset);
        }
    }
    let is_needless = |segment: &SegmentId| match first_offset {
        Some(offset) => segment.to <= offset,
        None => segment.time_ms < horizon_ms,
    };
    let needless = chain.segments.iter().map(|(segment, _)| *segment).filter(is_needless);
    target.delete(&Vec::from_iter(needless.map(|segment| chain.id.segment(segment))))
}

fn delete_chain(target: &dyn Target, chain: ChainId) -> Result<()> {
    if let Ok(head @ Head { snapshot: Some(_), .. }) = catch_fault(Head::read(target, chain))? {
        // A target that is full takes nothing, and needs the deletions most.
        let _ = Head { snapshot: None, ..head }.write(target, chain);
    }
    for (id, files) in survey::snapshot_files(target, chain)? {
        delete_snapshot(target, chain, id, &files)?;
    }
    let segments = survey::segments(target, chain)?;
    target.delete(&Vec::from_iter(segments.iter().map(|(segment, _)| chain.segment(*segment))))?;
    target.delete(&[chain.head()])
}

/// Without its manifest, what is left counts as unfinished and not as damaged.
fn delete_snapshot(
    target: &dyn Target,
    chain: ChainId,
    id: SnapshotId,
    files: &SnapshotFiles,
) -> Result<()> {
    target.delete(&[chain.snapshot_file(id, SnapshotFile::Manifest)])?;
    let parts = files.parts.keys().map(|part| chain.snapshot_file(id, SnapshotFile::Part(*part)));
    target.delete(&Vec::from_iter(parts))
}
