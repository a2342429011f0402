//! Keeps two copies of one data folder from writing to the same backup.
//!
//! Nothing in a copy tells it from the original. But a running server rewrites the chain's head in
//! every interval, with a random mark of its own. So another's mark is left alone until the head has
//! stood still for some intervals, as it does after a crash. A clean stop removes the mark.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::layout::Head;

/// The mark of a head that anyone may go on from.
pub const NO_MARK: u64 = 0;
/// For how many intervals another's head must stand still.
const QUIET_INTERVALS: u32 = 3;
/// Short intervals say little about how long a write to the target may take.
const MIN_QUIET_TIME: Duration = Duration::from_secs(1);

pub struct Takeover {
    pub mark: u64,
    watched: Option<Watched>,
    wrote_at: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Watched {
    head: Head,
    since: Instant,
    has_moved: bool,
}

fn quiet_time(interval: Duration) -> Duration {
    interval.saturating_mul(QUIET_INTERVALS).max(MIN_QUIET_TIME)
}

impl Takeover {
    /// Front ends on TiKV need no mark, since the store says which of them writes.
    pub fn new(needs_mark: bool) -> Self {
        let mark = if needs_mark { rand::random_range(1..=u64::MAX) } else { NO_MARK };
        Self { mark, watched: None, wrote_at: None }
    }

    /// Whether this server may write after `head`. It fails while another is seen to do so.
    pub fn permits(&mut self, head: Head, interval: Duration) -> Result<bool> {
        if [NO_MARK, self.mark].contains(&head.mark) {
            self.watched = None;
            return Ok(true);
        }
        let new = Watched { head, since: Instant::now(), has_moved: self.watched.is_some() };
        let watched =
            *self.watched.insert(self.watched.filter(|it| it.head == head).unwrap_or(new));
        let is_quiet = watched.since.elapsed() >= quiet_time(interval);
        ensure!(
            is_quiet || !watched.has_moved,
            "another server is backing up a copy of this database there. Give `backup-dir` a new place"
        );
        Ok(is_quiet)
    }

    pub fn note_write(&mut self) {
        self.wrote_at = Some(Instant::now());
    }

    /// Whether this server has been silent for so long that another may have begun a newer chain.
    pub fn may_be_replaced(&self, interval: Duration) -> bool {
        self.wrote_at.is_none_or(|at| at.elapsed() > quiet_time(interval) / 2)
    }
}
