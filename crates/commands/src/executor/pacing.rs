//! Keeps clients from making keys that expire faster than the sweeper can delete them.
//!
//! While the sweeper is behind, each entry that it takes from the expiry index lets clients add one.
//! Writes wait only when they have added more than that. Many keys that expire at once therefore
//! hold up nobody, since the sweeper then removes far more than is added.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

const UNLIMITED: i64 = i64::MAX / 2;
/// No write waits longer, whether the sweeper is stuck or one request has run up a large debt.
const MAX_WAIT: Duration = Duration::from_secs(1);

pub struct Pacing {
    /// How many more entries clients may add to the expiry index.
    credit: AtomicI64,
    granted: Notify,
}

impl Default for Pacing {
    fn default() -> Self {
        Self { credit: UNLIMITED.into(), granted: Notify::new() }
    }
}

impl Pacing {
    /// The sweeper has dealt with this many entries, and is still behind. Credit is not saved up.
    pub fn grant(&self, entries: usize) {
        let _ = self.credit.fetch_update(SeqCst, SeqCst, |old| Some(old.min(0) + entries as i64));
        self.granted.notify_waiters();
    }

    /// The sweeper is not behind.
    pub fn lift(&self) {
        self.credit.store(UNLIMITED, SeqCst);
        self.granted.notify_waiters();
    }

    pub(super) fn spend(&self, entries: u64) {
        if entries > 0 {
            self.credit.fetch_sub(entries as i64, SeqCst);
        }
    }

    /// Completes once a write may go ahead.
    pub(super) async fn wait_for_credit(&self) {
        let mut deadline = None;
        while self.credit.load(SeqCst) < 0 {
            let granted = self.granted.notified();
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + MAX_WAIT);
            if self.credit.load(SeqCst) < 0 && timeout_at(deadline, granted).await.is_err() {
                self.lift();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use super::*;

    #[tokio::test]
    async fn writes_wait_only_while_they_are_ahead_of_a_sweeper_that_is_behind() {
        let pacing = Pacing::default();
        let is_admitted = || {
            pin!(pacing.wait_for_credit()).poll(&mut Context::from_waker(Waker::noop())).is_ready()
        };
        pacing.spend(1_000_000);
        assert!(is_admitted());
        pacing.grant(100);
        pacing.spend(100);
        assert!(is_admitted());
        pacing.spend(150);
        pacing.grant(100);
        assert!(!is_admitted());
        pacing.grant(100);
        assert!(is_admitted());
        pacing.spend(1000);
        assert!(!is_admitted());
        // A sweeper that says nothing more does not keep them for ever.
        pacing.wait_for_credit().await;
        pacing.spend(1000);
        assert!(is_admitted());
    }

    #[tokio::test]
    async fn a_sweeper_that_grants_too_little_does_not_keep_writes_for_ever() {
        let pacing = Pacing::default();
        pacing.grant(0);
        pacing.spend(1_000_000);
        let sweeper = async {
            for _ in 0..600 {
                tokio::time::sleep(MAX_WAIT / 10).await;
                pacing.grant(1);
            }
        };
        tokio::select! {
            () = pacing.wait_for_credit() => {}
            () = sweeper => panic!("the write is still waiting"),
        }
    }
}
