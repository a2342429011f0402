//! CLIENT PAUSE.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// As good as for ever, and within what a clock can count.
pub const MAX_WAIT_TIME: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Clone, Copy)]
struct Terms {
    until: Instant,
    /// Not only writes are held back.
    all: bool,
}

#[derive(Default)]
pub struct Pause {
    /// Whether there are terms, for a look that takes no lock.
    is_on: AtomicBool,
    terms: watch::Sender<Option<Terms>>,
}

impl Pause {
    /// A pause that is under way is only made longer or stricter.
    pub fn start(&self, time: Duration, all: bool) {
        let now = Instant::now();
        let until = now + time.min(MAX_WAIT_TIME);
        self.change(|old| match old.filter(|old| old.until > now) {
            Some(old) => Some(Terms { until: until.max(old.until), all: all || old.all }),
            None => Some(Terms { until, all }),
        });
    }

    pub fn end(&self) {
        self.change(|_| None);
    }

    /// How long it has yet to last, and whether it holds back all commands.
    pub fn rest(&self) -> Option<(Duration, bool)> {
        let Terms { until, all } = (*self.terms.borrow())?;
        Some((until.checked_duration_since(Instant::now())?, all))
    }

    fn change(&self, change: impl FnOnce(Option<Terms>) -> Option<Terms>) {
        self.terms.send_modify(|terms| {
            *terms = change(*terms);
            self.is_on.store(terms.is_some(), SeqCst);
        });
    }

    /// If it holds back the work in question, something that completes when it may no longer.
    pub fn hold<W: FnOnce() -> bool>(&self, writes: W) -> Option<Hold> {
        if !self.is_on.load(SeqCst) {
            return None;
        }
        let (mut changes, now) = (self.terms.subscribe(), Instant::now());
        let Terms { until, all } = (*changes.borrow_and_update())?;
        if until <= now {
            self.change(|terms| terms.filter(|terms| terms.until > now));
            return None;
        }
        (all || writes()).then_some(Hold { until, changes })
    }
}

pub struct Hold {
    until: Instant,
    changes: watch::Receiver<Option<Terms>>,
}

impl Hold {
    pub async fn end(mut self) {
        // However it ends, the caller asks again.
        let _ = timeout_at(self.until, self.changes.changed()).await;
    }
}
