//! The slow part of keeping a backup: pruning it, looking it over, and taking snapshots.

use std::io;

use anyhow::Result;

use super::layout::{ChainId, Head, SnapshotId};
use super::survey::Chain;
use super::target::Target;
use super::{retention, shown, snapshot};
use crate::state::Services;

/// Prunes, and takes a snapshot if one is due or the chain has lost a piece that its end needs.
/// Returns the new snapshot and its size.
pub fn run(
    services: &Services,
    target: &dyn Target,
    (chain, head): (ChainId, Head),
    is_due: bool,
    horizon_ms: u64,
    permit: &dyn Fn() -> io::Result<()>,
) -> Result<Option<(SnapshotId, u64)>> {
    // A target that allows no deletions still gets its backups.
    let prune = || match retention::prune(target, chain, horizon_ms) {
        Err(error) if permit().is_ok() => tracing::warn!("cannot delete old backups: {error:#}"),
        _ => {}
    };
    prune();
    if !is_due {
        if Chain::survey(target, chain)?.is_some_and(|it| it.plan_to_end().is_some()) {
            return Ok(None);
        }
        tracing::warn!("a piece of the backup has gone, so it gets a new snapshot");
    }
    services.state.backups.0.lock().is_taking_snapshot = true;
    let (id, manifest) = snapshot::write(services, target, (chain, head.position.history), permit)?;
    tracing::info!(
        "the backup has a new snapshot, of {} keys at {}",
        manifest.keys,
        shown(id.time_ms)
    );
    prune();
    Ok(Some((id, manifest.bytes)))
}
