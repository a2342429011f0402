//! The background job that deletes expired keys and garbage, in small transactions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rutile_executor::Executor;
use rutile_types::sweep::Sweeper;

use crate::state::State;

const IDLE_PAUSE: Duration = Duration::from_millis(100);
/// On TiKV a look costs a dozen requests.
const REMOTE_IDLE_PAUSE: Duration = Duration::from_millis(400);
const ERROR_PAUSE: Duration = Duration::from_secs(1);

pub async fn run(state: Arc<State>, executor: Arc<Executor>) {
    let mut sweeper = Arc::new(Sweeper::default());
    loop {
        let stepped =
            if state.runs_jobs() { step(&executor, &mut sweeper).await } else { Ok(None) };
        let pause = match stepped {
            Ok(Some(rest)) => rest,
            Ok(None) if state.on_tikv => REMOTE_IDLE_PAUSE,
            Ok(None) => IDLE_PAUSE,
            Err(error) => {
                tracing::warn!("sweeping failed, and will be tried again: {error}");
                ERROR_PAUSE
            }
        };
        if !state.pause(pause).await {
            return;
        }
    }
}

/// Returns how long to rest, if there was anything to do.
async fn step(executor: &Executor, sweeper: &mut Arc<Sweeper>) -> Result<Option<Duration>, String> {
    let started = Instant::now();
    let current = Arc::clone(sweeper);
    let (mut chores, next) = executor.read(move |txn| current.look(txn)).await?;
    let held = executor.slowly_held();
    chores.leave_out(|key| held.contains(&key));
    let (busy, is_behind) = (!chores.is_empty(), chores.is_behind);
    if busy {
        executor.write(chores.key_ids(), move |txn| chores.run(txn)).await?;
    }
    *sweeper = Arc::new(next);
    // Resting as long as the step took leaves at least half of the store's time to clients.
    Ok(busy.then(|| if is_behind { Duration::ZERO } else { started.elapsed() }))
}
