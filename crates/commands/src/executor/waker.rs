//! Serves blocked clients whose keys were given data by a commit that did not see them waiting:
//! another front end's, or a parallel worker's.

use std::sync::Arc;
use std::time::Duration;

use rutile_data::{Error, NameHash, Txn};
use rutile_engine::wait_queue::QueueName;
use rutile_kv::Error::{NotCached, Unavailable};

use super::{Executor, JobKeys, WaitQueues};
use crate::KeyState;

/// All waited-for keys are looked at this often, so a lost wake-up costs time, never an element.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// On a remote store, all queues share this many round trips: enough to reach a stream's groups.
const MAX_FETCH_ROUNDS: usize = 8;

impl Executor {
    /// Runs until it is dropped.
    pub async fn wake_waiters(&self) {
        let waiters = &self.core.waiters;
        let on_wake_ups = async {
            loop {
                waiters.signals.notified().await;
                self.serve_queues(waiters.take_signalled()).await;
            }
        };
        let on_polls = async {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                if waiters.is_occupied() {
                    // After a failure the next poll tries again.
                    self.serve_queues(self.keys_with_due_waiters().await.unwrap_or_default()).await;
                }
            }
        };
        tokio::join!(on_wake_ups, on_polls);
    }

    async fn serve_queues(&self, mut keys: Vec<NameHash>) {
        let held = self.slow_keys();
        keys.retain(|key| !held.contains(key));
        if !keys.is_empty() {
            // After a failure the waiters are still in the queue for the next poll.
            let job_keys = JobKeys { keys: keys.clone(), serves: keys, locks: Vec::new() };
            let _ = self.run_job(&self.writers, job_keys, |_| Ok(())).await;
        }
    }

    /// A read first, so that polling holds up no writer.
    async fn keys_with_due_waiters(&self) -> Result<Vec<NameHash>, String> {
        let waiters = Arc::clone(&self.core.waiters);
        let named = |key| waiters.queue_names(key).into_iter().map(move |name| (key, name));
        let queues: Vec<_> = waiters.keys().into_iter().flat_map(named).collect();
        self.read(move |txn| {
            let (mut keys, mut unknown) = (Vec::new(), Vec::from_iter(&queues));
            for round in 1.. {
                txn.defer_reads(round < MAX_FETCH_ROUNDS);
                for queue @ (key, name) in std::mem::take(&mut unknown) {
                    match is_due(txn, &waiters, *key, name) {
                        Ok(is_due) => keys.extend(is_due.then_some(*key)),
                        // It has expired, which ends some waits.
                        Err(Error::NeedsWrite) => keys.push(*key),
                        Err(Error::Store(NotCached)) if txn.is_deferring() => unknown.push(queue),
                        Err(error @ Error::Store(Unavailable(_))) => return Err(error),
                        // A damaged key must not keep those who wait for other keys waiting.
                        Err(_) => {}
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

/// Whether anybody in a queue would get a reply.
fn is_due(
    txn: &mut Txn,
    waiters: &WaitQueues,
    key: NameHash,
    name: &QueueName,
) -> Result<bool, Error> {
    let (mut state, mut last) = (KeyState::of(txn, name.0, &name.1)?, 0);
    while let Some(waiter) = waiters.next_in_queue(key, name, last, state.exists()) {
        if state.ends(txn, &waiter.payload.awaited)? {
            return Ok(true);
        }
        last = waiter.order();
    }
    Ok(false)
}
