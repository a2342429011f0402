//! The background job that keeps the data within its limit. Every front end runs it.
//!
//! It measures the data's size from the counters records, tells commands when to wait or fail, and
//! evicts in rounds: one read for a sample, and one write for the coldest of it. Without a limit it
//! sleeps until an option changes.

mod budget;
mod choice;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rutile_commands::executor::Executor;
use rutile_data::keyspace::RecentCounts;
use rutile_data::keyspace::eviction::{self, Sampler};
use rutile_data::{Counts, Db};
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use self::budget::{Budget, Measurement};
pub use self::choice::describe_heat;
use crate::config::limits::EvictionOptions;
use crate::state::{Services, State};

/// How often the size is measured, and how long the job rests after a round that found nothing to evict.
const INTERVAL: Duration = Duration::from_millis(100);
const REMOTE_INTERVAL: Duration = Duration::from_millis(500);
/// Measuring a spread database reads a record for each slot. It is done more often over the limit.
const SPREAD_INTERVAL: Duration = Duration::from_secs(5);
const SPREAD_INTERVAL_OVER_LIMIT: Duration = Duration::from_secs(1);
const ERROR_PAUSE: Duration = Duration::from_secs(1);
/// A full cache evicts all the time, so the log mentions it again only after a break of this length.
const LOGGED_BREAK: Duration = Duration::from_secs(600);
/// The most keys that one commit is meant to evict.
const ROUND_KEYS: u64 = 512;
/// A smaller sample would often hold no cold key.
const MIN_SAMPLE_KEYS: u64 = 128;

#[derive(Default)]
pub struct Evictor {
    status: Mutex<Status>,
    /// Held through a measurement, so that an older one does not replace a newer.
    measuring: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, Default)]
struct Status {
    options: EvictionOptions,
    /// `None` while no limit applies.
    budget: Option<Budget>,
    next_measurement: Option<Instant>,
    over_limit_since: Option<Instant>,
    time_over_limit: Duration,
    last_eviction: Option<Instant>,
}

impl Evictor {
    /// The options as of the last measurement.
    pub fn options(&self) -> EvictionOptions {
        self.status.lock().options
    }

    /// For how long the data has been over its limit: in all, and this time.
    pub fn time_over_limit(&self) -> (Duration, Duration) {
        let status = self.status.lock();
        let current = status.over_limit_since.map_or(Duration::ZERO, |since| since.elapsed());
        (status.time_over_limit + current, current)
    }

    pub fn reset_statistics(&self) {
        let mut status = self.status.lock();
        status.time_over_limit = Duration::ZERO;
        status.over_limit_since = status.over_limit_since.map(|_| Instant::now());
    }
}

/// Changes the status, and passes on to commands what follows from it.
fn update(state: &State, change: impl FnOnce(&mut Status)) {
    let (mut status, limit) = (state.evictor.status.lock(), &state.shared.limit);
    change(&mut status);
    limit.set_bounds(status.budget.map(|budget| budget.bounds()));
    if status.budget.is_some_and(|budget| budget.is_over_limit(limit.growth())) {
        status.over_limit_since.get_or_insert_with(Instant::now);
    } else if let Some(since) = status.over_limit_since.take() {
        status.time_over_limit += since.elapsed();
    }
}

pub fn total_bytes(counts: &[(Db, Counts)]) -> i64 {
    counts.iter().fold(0, |sum, (_, counts)| sum.saturating_add(counts.bytes.max(0)))
}

fn interval(state: &State) -> Duration {
    if state.on_tikv { REMOTE_INTERVAL } else { INTERVAL }
}

/// Reads the options and, if there is a limit, the data's size. Commands obey them once it returns.
pub async fn measure(state: &Arc<State>, executor: &Executor) -> Result<(), String> {
    let _turn = state.evictor.measuring.lock().await;
    let (own, memory) = (Arc::clone(state), state.config.read().memory);
    let growth_before = state.shared.limit.growth();
    let reading = executor.read(move |txn| {
        // A commit that overlaps the snapshot may or may not be in it. The larger growth leaves more room.
        let growth = growth_before.max(own.shared.limit.growth());
        let options = own.stored_options.current(txn)?.eviction;
        // A follower's data is its master's to bound.
        let applies = options.limit(memory) > 0 && !txn.follows_master();
        let counts = applies.then(|| own.key_counts.refresh(txn)).transpose()?;
        Ok((options, counts, growth, RecentCounts::are_cheap(txn)?))
    });
    let (options, counts, growth, is_cheap) = reading.await?;
    let (limit, (scope, order)) = (options.limit(memory), options.policy.unzip());
    state.shared.limit.track(
        order,
        options.frequency,
        memory.access_table_bytes(),
        state.clock.now_ms(),
    );
    let found = counts.map(|counts| Measurement {
        limit,
        bytes: total_bytes(&counts),
        growth,
        front_ends: state.front_ends(),
        evicts: scope.is_some(),
        has_evictable_keys: scope
            .is_some_and(|scope| counts.iter().any(|(_, db)| scope.count(db) > 0)),
    });
    let pause = match found {
        Some(found) if !is_cheap && found.bytes as u64 > limit => SPREAD_INTERVAL_OVER_LIMIT,
        Some(_) if !is_cheap => SPREAD_INTERVAL,
        _ => interval(state),
    };
    update(state, |status| {
        status.options = options;
        status.budget = found.map(|found| Budget::new(found, status.budget));
        status.next_measurement = (limit > 0).then(|| Instant::now() + pause);
    });
    state.shared.limit.evictor_wanted.notify_one();
    Ok(())
}

impl Services {
    /// Has changed options take effect before the next command. It blocks.
    pub fn apply_limits(&self) {
        let measuring = measure(&self.state, &self.executor);
        if block_in_place(|| Handle::current().block_on(measuring)).is_err() {
            // The job tries again, and logs why it fails.
            self.state.stored_options.revised.notify_one();
        }
    }
}

pub async fn run(state: Arc<State>, executor: Arc<Executor>) {
    let (mut sampler, mut must_measure) = (Sampler::default(), false);
    loop {
        let outcome = tokio::select! {
            outcome = step(&state, &executor, &mut sampler, must_measure) => outcome,
            () = state.stopping() => return,
        };
        must_measure = outcome.is_err();
        match outcome {
            Ok(Step::Evicted) => {}
            Ok(Step::Blocked) => _ = state.sleep_unless_stopping(interval(&state)).await,
            Ok(Step::Idle) => {
                let due = state.evictor.status.lock().next_measurement;
                tokio::select! {
                    () = state.stored_options.revised.notified() => must_measure = true,
                    () = state.shared.limit.evictor_wanted.notified() => {}
                    () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {}
                    () = state.stopping() => {}
                }
            }
            Err(error) => {
                tracing::warn!(
                    "enforcing the data's limit failed, and will be tried again: {error}"
                );
                state.sleep_unless_stopping(ERROR_PAUSE).await;
            }
        }
        if state.is_stopping() {
            return;
        }
    }
}

enum Step {
    Evicted,
    /// There is too much data, and none can be evicted for now.
    Blocked,
    Idle,
}

async fn step(
    state: &Arc<State>,
    executor: &Executor,
    sampler: &mut Sampler,
    must_measure: bool,
) -> Result<Step, String> {
    let (limit, status) = (&state.shared.limit, *state.evictor.status.lock());
    if must_measure
        || status.next_measurement.is_some_and(|due| due <= Instant::now())
        || status.budget.is_some_and(|budget| budget.needs_measuring(limit.growth()))
    {
        measure(state, executor).await?;
    }
    let Status { options, budget, .. } = *state.evictor.status.lock();
    let goal = budget.map_or(0, |budget| budget.goal(limit.growth()));
    let Some((scope, order)) = options.policy.filter(|_| goal > 0) else { return Ok(Step::Idle) };
    update(state, |_| {});
    // As in Redis, the data stands still while writes are paused.
    if state.pause_wait(|| true).is_some() {
        return Ok(Step::Blocked);
    }

    // After an error the hands start afresh, and so get past damage.
    let (own, before) = (Arc::clone(state), std::mem::take(sampler));
    let sampling = executor.read(move |txn| {
        // The options may have changed while the job was too busy to hear of it.
        let current = own.stored_options.current(txn)?.eviction;
        let (counts, mut sampler) = (own.key_counts.get(txn)?, before.clone());
        let keys: i64 = counts.iter().map(|(_, counts)| counts.keys).sum();
        let mean_bytes = (total_bytes(&counts) / keys.max(1)).max(1) as u64;
        let wanted = goal.div_ceil(mean_bytes).min(ROUND_KEYS) * options.samples;
        let can_sample = current == options && counts.iter().any(|(_, db)| scope.count(db) > 0);
        let sample =
            can_sample.then(|| sampler.sample(txn, &counts, scope, wanted.max(MIN_SAMPLE_KEYS)));
        Ok((sample.transpose()?, sampler))
    });
    let sample;
    (sample, *sampler) = sampling.await?;
    let Some(mut sample) = sample else {
        // Only fresh counts can tell whether writes are to be refused. Once they are, there is no hurry.
        if !limit.is_exceeded() {
            measure(state, executor).await?;
        }
        return Ok(Step::Blocked);
    };
    let held = executor.slow_keys();
    sample.retain(|key| !held.contains(&key.name_hash));
    if sample.is_empty() {
        return Ok(Step::Blocked);
    }

    let victims = choice::choose(state, sample, order, options.samples, goal).await;
    let keys = victims.iter().map(|key| key.name_hash).collect();
    let own = Arc::clone(state);
    let evicting = executor.write(keys, move |txn| {
        match own.stored_options.current(txn)?.eviction == options {
            true => eviction::evict(txn, &victims),
            false => Ok(Vec::new()),
        }
    });
    let evicted = evicting.await?;
    limit.forget(&evicted);
    if !evicted.is_empty() {
        log_start(state, options);
    }
    update(state, |status| {
        status.budget.iter_mut().for_each(|budget| budget.note_eviction(limit.growth()))
    });
    Ok(Step::Evicted)
}

/// Hears that keys have been evicted, and logs it if they are the first in a while.
fn log_start(state: &State, options: EvictionOptions) {
    let previous = state.evictor.status.lock().last_eviction.replace(Instant::now());
    if previous.is_none_or(|at| at.elapsed() >= LOGGED_BREAK) {
        let (limit, policy) = (options.limit(state.config.read().memory), options.policy_name());
        tracing::info!(
            "the data has reached its limit of {limit} bytes: evicting keys by {policy}"
        );
    }
}
