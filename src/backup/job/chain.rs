//! Finding or starting the chain to add to, and adding the change log to it.

use std::time::Instant;

use anyhow::{Result, ensure};
use rutile_data::backup::{BackupState, Progress};
use rutile_data::change_log::{self, Commits};

use super::{READER, SNAPSHOT_RETRY_PAUSE, Worker};
use crate::backup::layout::{ChainId, Commit, Head, SegmentId, SnapshotId};
use crate::backup::piece::{self, catch_fault};
use crate::backup::{retention, shown};

/// A clock that goes back by more than this has been set, and does not just differ between front ends.
const CLOCK_SLACK_MS: u64 = 30_000;
const SEGMENT_BYTES: usize = 8 << 20;

/// Whether the job can add to a chain.
enum Resumed {
    From(Head),
    /// Another server may still be doing so.
    NotYet,
    /// It needs a new one, for this cause.
    Never(String),
}

impl Worker {
    /// `None` while another server may still be writing the backup.
    pub(super) fn open_chain(&mut self) -> Result<Option<(ChainId, Head)>> {
        if let Some(chain) = self.chain.filter(|_| !self.takeover.may_be_replaced(self.interval()))
            && let Resumed::From(head) = self.resume(chain)?
        {
            return Ok(Some((chain, head)));
        }
        let (chains, database) =
            (ChainId::all(&*self.target)?, self.services.layout.store_identity());
        // A server that starts empty by mistake must not bury, and in time delete, the real backups.
        ensure!(
            chains.iter().all(|chain| chain.database == database),
            "{:?} holds the backups of another database. Give `backup-dir` a new place",
            self.place
        );
        let newest = chains.last().copied();
        match newest.map(|chain| self.resume(chain).map(|it| (chain, it))).transpose()? {
            Some((chain, Resumed::From(head))) => return Ok(Some((chain, head))),
            Some((_, Resumed::NotYet)) => return Ok(None),
            Some((_, Resumed::Never(cause))) => {
                // Under writes that the log cannot follow, snapshots would otherwise never be finished.
                ensure!(
                    self.upkeep.is_none(),
                    "{cause}. The backup starts afresh after its snapshot"
                );
                if self.report().log_failure.is_none() {
                    tracing::warn!("starting the backup afresh: {cause}");
                }
            }
            None => self.forget_progress()?,
        }
        self.start_chain(newest).map(Some)
    }

    fn resume(&mut self, chain: ChainId) -> Result<Resumed> {
        let head = match catch_fault(Head::read(&*self.target, chain))? {
            Ok(head) => head,
            Err(fault) => {
                self.cancel_upkeep();
                return Ok(Resumed::Never(fault.to_string()));
            }
        };
        if !self.takeover.permits(head, self.interval())? {
            return Ok(Resumed::NotYet);
        }
        if head.time_ms > self.services.state.clock.now_ms().saturating_add(CLOCK_SLACK_MS) {
            return Ok(Resumed::Never(format!(
                "the clock has gone back from {}",
                shown(head.time_ms)
            )));
        }
        let kept = match self.kept == Some(head.position) {
            true => self.kept,
            false => self.keep(head.position)?,
        };
        Ok(match kept {
            Some(position) => Resumed::From(Head { position, ..head }),
            // A front end that is stopping has just added its last writes, and let go of them.
            None if Head::read(&*self.target, chain)?.position != head.position => Resumed::NotYet,
            None => Resumed::Never(format!(
                "the writes after {} are not in the change log, as the backup was off or too far \
                 behind, or the data has been replaced",
                shown(head.time_ms)
            )),
        })
    }

    /// Notes that the target has no backups, unless that looks like a disk that is not mounted.
    fn forget_progress(&mut self) -> Result<()> {
        if self.report().progress == Progress::default() {
            return Ok(());
        }
        ensure!(
            !self.target.is_absent(),
            "{:?} has had backups, and is gone. Mount its disk, or create the folder to start afresh",
            self.place
        );
        tracing::warn!("starting the backup afresh: {:?} has been emptied", self.place);
        self.report().progress = Progress::default();
        BackupState::clear(&*self.services.store)?;
        Ok(())
    }

    fn start_chain(&mut self, newest: Option<ChainId>) -> Result<(ChainId, Head)> {
        self.target.create()?;
        let (_, tip) = self.services.change_log().start(READER, self.retention())?;
        let chain = ChainId {
            number: newest.map_or(1, |newest| newest.number + 1),
            database: self.services.layout.store_identity(),
            started_ms: tip.time_ms,
        };
        let mark = self.takeover.mark;
        let head = Head { position: tip.position, time_ms: 0, snapshot: None, mark };
        if let Err(error) = head.write(&*self.target, chain) {
            // The target may be full, and without a chain no upkeep would ever prune it.
            if let Some(newest) = newest.filter(|_| Instant::now() >= self.rests_until) {
                self.rests_until = Instant::now() + SNAPSHOT_RETRY_PAUSE;
                let _ = retention::prune(&*self.target, newest, self.horizon_ms());
            }
            return Err(error);
        }
        (self.kept, self.rests_until) = (Some(tip.position), Instant::now());
        Ok((chain, head))
    }

    /// Adds all that has been committed by now. With nothing new, it still moves the head's time on.
    pub(super) fn add_log(&mut self, chain: ChainId, mut head: Head) -> Result<()> {
        let services = self.services.clone();
        let log = services.change_log();
        // If the log has gone, the next round finds that out, and starts afresh.
        let Some(tip) = log.catch_up()?.filter(|tip| tip.position.history == head.position.history)
        else {
            self.kept = None;
            return Ok(());
        };
        loop {
            let Ok(Commits { commits, end }) = log.read(head.position, SEGMENT_BYTES)? else {
                self.kept = None;
                return Ok(());
            };
            // A restore takes the commits up to a moment, so their times must not decrease.
            let (mut contents, mut last_ms) = (Vec::new(), head.time_ms + 1);
            for commit in commits {
                last_ms = last_ms.max(commit.time_ms);
                Commit::encode(&change_log::Commit { time_ms: last_ms, ..commit }, &mut contents);
            }
            let (from, is_at_tip) = (head.position.offset, end.offset >= tip.position.offset);
            // More commits may follow within the same millisecond.
            let open_ms = if is_at_tip { last_ms.max(tip.time_ms) } else { last_ms };
            (head.position, head.time_ms) = (end, open_ms - 1);
            if end.offset > from {
                let segment = SegmentId { from, to: end.offset, time_ms: head.time_ms };
                piece::write(&*self.target, &chain.segment(segment), &contents)?;
            }
            head.write(&*self.target, chain)?;
            self.takeover.note_write();
            if let Some((SnapshotId { time_ms: snapshot_ms, .. }, _)) = head.snapshot {
                let restorable_ms = head.time_ms.max(snapshot_ms);
                self.report().progress = Progress { restorable_ms, snapshot_ms };
            }
            if self.keep(end)?.is_none() || is_at_tip || end.offset == from {
                return Ok(());
            }
        }
    }
}
