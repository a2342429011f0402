//! The background job that deletes expired keys and garbage, in small transactions. Every front
//! end runs it, for its own share.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rutile_commands::executor::Executor;
use rutile_data::sweep::{Duty, Sweeper};

use crate::observe::statistics::Count;
use crate::state::State;

const IDLE_PAUSE: Duration = Duration::from_millis(100);
/// On TiKV, each check for work costs a dozen requests.
const REMOTE_IDLE_PAUSE: Duration = Duration::from_millis(400);
const ERROR_PAUSE: Duration = Duration::from_secs(1);

pub async fn run(state: Arc<State>, executor: Arc<Executor>) {
    let mut sweeper = Arc::new(Sweeper::default());
    loop {
        let pause = match step(&state, &executor, &mut sweeper).await {
            Ok(Some(rest)) => rest,
            Ok(None) if state.on_tikv => REMOTE_IDLE_PAUSE,
            Ok(None) => IDLE_PAUSE,
            Err(error) => {
                executor.pacing().lift();
                tracing::warn!("sweeping failed, and will be tried again: {error}");
                ERROR_PAUSE
            }
        };
        if !state.sleep_unless_stopping(pause).await {
            return;
        }
    }
}

/// This front end's share of the sweeping, if it knows the membership.
fn duty(state: &State) -> Option<Duty> {
    state.membership.borrow().as_ref().map(|membership| Duty {
        node_id: membership.own.node_id,
        runs_jobs: membership.runs_jobs(),
        others: membership.others.iter().map(|other| other.node_id).collect(),
    })
}

/// Returns how long to rest, if there was anything to do.
async fn step(
    state: &State,
    executor: &Executor,
    sweeper: &mut Arc<Sweeper>,
) -> Result<Option<Duration>, String> {
    let started = Instant::now();
    let duty = duty(state)
        .unwrap_or_else(|| Duty { runs_jobs: state.runs_jobs(), ..sweeper.duty().clone() });
    Arc::make_mut(sweeper).update(executor.take_queued(), duty);
    let current = Arc::clone(sweeper);
    let (mut step, next) = executor.read(move |txn| current.look(txn)).await?;
    state.counters.sweeper_backlog_ms.store(step.backlog_ms, Relaxed);
    // Checked after the look, so that nothing is swept that has expired since the pause began.
    if state.is_sweeper_paused.load(SeqCst) {
        executor.pacing().lift();
        return Ok(None);
    }
    let held = executor.slow_keys();
    step.leave_out(|key| held.contains(&key));
    let (busy, is_behind) = (!step.is_empty() || step.is_searching, step.is_behind);
    let expiries = step.expiry_count();
    // If slow requests hold all the keys that are due, making writes wait would gain nothing.
    let expiry_is_behind = step.is_expiry_behind && expiries > 0;
    if !step.is_empty() {
        let keys = step.name_hashes();
        let swept =
            executor.write(keys, move |txn| step.run(txn).map(|_| txn.events.stats.keys)).await?;
        state.statistics.count(Count::SweptKeys, swept.expired_keys as usize);
        state.statistics.count(Count::SweptFields, swept.expired_fields as usize);
    }
    *sweeper = Arc::new(next);
    match expiry_is_behind {
        true => executor.pacing().grant(expiries),
        false => executor.pacing().lift(),
    }
    // Resting as long as the step took leaves at least half of the store's time to clients.
    Ok(busy.then(|| if is_behind { Duration::ZERO } else { started.elapsed() }))
}
