//! Serves blocked clients whose keys were given data by a commit that did not see them waiting:
//! another front end's, or a parallel lane's.

use std::sync::Arc;
use std::time::Duration;

use rutile_commands::Sighting;
use rutile_store::Error::NotCached;
use rutile_types::{Error, KeyId, Txn};

use crate::Executor;
use crate::waiters::{LineName, Waiters};

/// All waited-for keys are looked at this often, so a lost wake-up costs time, never an element.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// On a remote store, all lines share this many round trips: enough to reach a stream's groups.
const MAX_FETCH_ROUNDS: usize = 8;

impl Executor {
    /// Runs until it is dropped.
    pub async fn wake_waiters(&self) {
        let waiters = &self.engine.waiters;
        let on_wake_ups = async {
            loop {
                waiters.stirring.notified().await;
                self.serve_lines(waiters.take_stirred()).await;
            }
        };
        let on_polls = async {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                if waiters.is_occupied() {
                    // A failed poll has been logged by its lane, and the next will try again.
                    self.serve_lines(self.keys_with_data().await.unwrap_or_default()).await;
                }
            }
        };
        tokio::join!(on_wake_ups, on_polls);
    }

    async fn serve_lines(&self, mut keys: Vec<KeyId>) {
        let held = self.slowly_held();
        keys.retain(|key| !held.contains(key));
        if !keys.is_empty() {
            // After a failure the waiters are still in line for the next poll.
            let _ = crate::run_job(&self.engine.writers, keys.clone(), keys, |_| Ok(())).await;
        }
    }

    /// A read first, so that polling holds up no writer.
    async fn keys_with_data(&self) -> Result<Vec<KeyId>, String> {
        let waiters = Arc::clone(&self.engine.waiters);
        let named = |key| waiters.lines(key).into_iter().map(move |name| (key, name));
        let lines: Vec<_> = waiters.keys().into_iter().flat_map(named).collect();
        self.read(move |txn| {
            let (mut keys, mut unknown) = (Vec::new(), Vec::from_iter(&lines));
            for round in 1.. {
                txn.defer_reads(round < MAX_FETCH_ROUNDS);
                for line @ (key, name) in std::mem::take(&mut unknown) {
                    match is_due(txn, &waiters, *key, name) {
                        Ok(is_due) => keys.extend(is_due.then_some(*key)),
                        // It has expired, which ends some waits.
                        Err(Error::NeedsWrite) => keys.push(*key),
                        Err(Error::Store(NotCached)) if txn.is_deferring() => unknown.push(line),
                        Err(error) => return Err(error),
                    }
                }
                txn.fetch_and_restart()?;
                if unknown.is_empty() {
                    break;
                }
            }
            Ok(keys)
        })
        .await
    }
}

/// Whether anybody in a line would get a reply.
fn is_due(txn: &mut Txn, waiters: &Waiters, key: KeyId, name: &LineName) -> Result<bool, Error> {
    let (mut sighting, mut last) = (Sighting::of(txn, name.0, &name.1)?, 0);
    while let Some(waiter) = waiters.next_in_line(key, name, last, sighting.exists()) {
        if sighting.ends(txn, &waiter.wait.awaited)? {
            return Ok(true);
        }
        last = waiter.order();
    }
    Ok(false)
}
