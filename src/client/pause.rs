//! CLIENT PAUSE.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// As good as for ever, and within what a clock can count.
pub const MAX_WAIT_TIME: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Clone, Copy)]
struct ActivePause {
    until: Instant,
    /// Whether all commands are held back, and not only writes.
    all: bool,
}

#[derive(Default)]
pub struct Pause {
    /// Whether `active` is set, which can thus be checked without a lock.
    is_on: AtomicBool,
    active: watch::Sender<Option<ActivePause>>,
}

impl Pause {
    /// A pause that is under way is only made longer or stricter.
    pub fn start(&self, time: Duration, all: bool) {
        let now = Instant::now();
        let until = now + time.min(MAX_WAIT_TIME);
        self.change(|old| match old.filter(|old| old.until > now) {
            Some(old) => Some(ActivePause { until: until.max(old.until), all: all || old.all }),
            None => Some(ActivePause { until, all }),
        });
    }

    pub fn end(&self) {
        self.change(|_| None);
    }

    /// How long it has yet to last, and whether it holds back all commands.
    pub fn rest(&self) -> Option<(Duration, bool)> {
        let ActivePause { until, all } = (*self.active.borrow())?;
        Some((until.checked_duration_since(Instant::now())?, all))
    }

    fn change(&self, change: impl FnOnce(Option<ActivePause>) -> Option<ActivePause>) {
        self.active.send_modify(|active| {
            *active = change(*active);
            self.is_on.store(active.is_some(), SeqCst);
        });
    }

    /// If the pause holds back the caller's commands, returns a way to wait until it ends or
    /// changes.
    pub fn wait_if_paused<W: FnOnce() -> bool>(&self, writes: W) -> Option<PauseWait> {
        if !self.is_on.load(SeqCst) {
            return None;
        }
        let (mut changes, now) = (self.active.subscribe(), Instant::now());
        let ActivePause { until, all } = (*changes.borrow_and_update())?;
        if until <= now {
            self.change(|active| active.filter(|active| active.until > now));
            return None;
        }
        (all || writes()).then_some(PauseWait { until, changes })
    }
}

pub struct PauseWait {
    until: Instant,
    changes: watch::Receiver<Option<ActivePause>>,
}

impl PauseWait {
    pub async fn wait_for_change(mut self) {
        // However it ends, the caller asks again.
        let _ = timeout_at(self.until, self.changes.changed()).await;
    }
}
