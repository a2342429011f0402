//! The background job that deletes expired keys and garbage, in small transactions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rutile_commands::executor::Executor;
use rutile_data::sweep::Sweeper;

use crate::state::State;

const IDLE_PAUSE: Duration = Duration::from_millis(100);
/// On TiKV, each check for work costs a dozen requests.
const REMOTE_IDLE_PAUSE: Duration = Duration::from_millis(400);
const ERROR_PAUSE: Duration = Duration::from_secs(1);

pub async fn run(state: Arc<State>, executor: Arc<Executor>) {
    let mut sweeper = Arc::new(Sweeper::default());
    loop {
        let stepped =
            if state.runs_jobs() { step(&state, &executor, &mut sweeper).await } else { Ok(None) };
        let pause = match stepped {
            Ok(Some(rest)) => rest,
            Ok(None) if state.on_tikv => REMOTE_IDLE_PAUSE,
            Ok(None) => IDLE_PAUSE,
            Err(error) => {
                tracing::warn!("sweeping failed, and will be tried again: {error}");
                ERROR_PAUSE
            }
        };
        if !state.sleep_unless_stopping(pause).await {
            return;
        }
    }
}

/// Returns how long to rest, if there was anything to do.
async fn step(
    state: &State,
    executor: &Executor,
    sweeper: &mut Arc<Sweeper>,
) -> Result<Option<Duration>, String> {
    let started = Instant::now();
    let current = Arc::clone(sweeper);
    let (mut step, next) = executor.read(move |txn| current.look(txn)).await?;
    state.counters.sweeper_backlog_ms.store(step.backlog_ms, Relaxed);
    let held = executor.slow_keys();
    step.leave_out(|key| held.contains(&key));
    let (busy, is_behind) = (!step.is_empty(), step.is_behind);
    if busy {
        executor.write(step.key_ids(), move |txn| step.run(txn)).await?;
    }
    *sweeper = Arc::new(next);
    // Resting as long as the step took leaves at least half of the store's time to clients.
    Ok(busy.then(|| if is_behind { Duration::ZERO } else { started.elapsed() }))
}
