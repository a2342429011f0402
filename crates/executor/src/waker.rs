//! Serves blocked clients whose keys were given data by a commit that did not see them waiting:
//! another front end's, or a parallel lane's.

use std::time::Duration;

use rutile_types::{Entry, Error, KeyId};

use crate::Executor;

/// All waited-for keys are looked at this often, so a lost wake-up costs time, never an element.
const POLL_INTERVAL: Duration = Duration::from_millis(400);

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
        let waiters = &self.engine.waiters;
        let named = |key| waiters.lines(key).into_iter().map(move |(db, name)| (db, name, key));
        let mut lines: Vec<_> = waiters.keys().into_iter().flat_map(named).collect();
        lines.sort_unstable();
        self.read(move |txn| {
            for same_db in lines.chunk_by(|one, other| one.0 == other.0) {
                txn.prefetch(same_db[0].0, same_db.iter().map(|(_, name, _)| &name[..]))?;
            }
            let mut keys = Vec::new();
            for (db, name, key) in &lines {
                match Entry::open(txn, *db, name) {
                    Ok(entry) => keys.extend(entry.exists().then_some(*key)),
                    // It has expired.
                    Err(Error::NeedsWrite) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(keys)
        })
        .await
    }
}
