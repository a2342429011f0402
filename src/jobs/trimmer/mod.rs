//! The background job that runs passes over the sorted sets, scheduled or manual.
//!
//! All that matters about a pass is stored, and each of its transactions first checks that the pass
//! is as this job left it. So the job can die, or run twice by mistake, and no step is lost or
//! counted twice. Steps are short and have a worker of their own, so clients do not queue behind them.

mod given;
mod schedule;
mod trim_state;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rutile_commands::executor::Executor;
use rutile_data::trimming::{self, END_CURSOR, Oversized, ScanPosition, Survey};
use rutile_data::{NameHash, Txn};

pub use self::given::adopt_given_rules;
use self::trim_state::Task;
pub use self::trim_state::TrimState;
use crate::state::State;

/// How often the schedule and the status are looked at, when idle and during a long rest.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const REMOTE_POLL_INTERVAL: Duration = Duration::from_millis(500);
const ERROR_PAUSE: Duration = Duration::from_secs(1);
/// The most keys that one read walks over.
const SURVEY_KEYS: u64 = 256;
/// The most sets that share a commit. A pass that is asked to go slowly takes fewer.
const STEP_SETS: f64 = 4.0;
/// A step that took longer was waiting for a key or for the store, which is no reason to rest.
const MAX_STEP_TIME: Duration = Duration::from_secs(1);
/// The timer cannot wait less, so shorter rests are added up.
const MIN_REST: Duration = Duration::from_millis(1);

/// Why a round ends early.
enum Halt {
    /// The pass has been stopped, suspended or changed, or is no longer this server's to run.
    Overtaken,
    Failed(String),
}

type Result<T> = std::result::Result<T, Halt>;

struct Trimmer {
    state: Arc<State>,
    executor: Arc<Executor>,
    poll_interval: Duration,
    rest_owed: Duration,
}

pub async fn run(state: Arc<State>, executor: Arc<Executor>) {
    let poll_interval = if state.on_tikv { REMOTE_POLL_INTERVAL } else { POLL_INTERVAL };
    let mut trimmer = Trimmer { state, executor, poll_interval, rest_owed: Duration::ZERO };
    let (state, mut pause) = (Arc::clone(&trimmer.state), poll_interval);
    while state.sleep_unless_stopping(pause).await {
        let outcome = tokio::select! {
            outcome = trimmer.work() => outcome,
            () = state.stopping() => return,
        };
        trimmer.rest_owed = Duration::ZERO;
        pause = match outcome {
            Ok(()) => poll_interval,
            Err(Halt::Overtaken) => MIN_REST,
            Err(Halt::Failed(error)) => {
                tracing::warn!("trimming failed, and will be tried again: {error}");
                ERROR_PAUSE
            }
        };
    }
}

impl Trimmer {
    /// Runs rounds for as long as some pass has its turn.
    async fn work(&mut self) -> Result<()> {
        while self.state.runs_jobs() {
            let state = Arc::clone(&self.state);
            let reading = self.executor.read(move |txn| TrimState::read(&state, txn));
            let mut trim_state = reading.await.map_err(Halt::Failed)?;
            if trim_state.catch_up() {
                self.catch_up().await?;
            } else if let Some(task) = trim_state.task() {
                self.round(task, trim_state.round_keys()).await?;
            } else {
                break;
            }
        }
        Ok(())
    }

    async fn catch_up(&self) -> Result<()> {
        let state = Arc::clone(&self.state);
        let writing = self.executor.write(Vec::new(), move |txn| {
            let mut trim_state = TrimState::read(&state, txn)?;
            if trim_state.catch_up() { trim_state.save(txn) } else { Ok(()) }
        });
        writing.await.map_err(Halt::Failed)
    }

    /// Examines `keys` keys, trims what is too large among them, and stores the cursor.
    async fn round(&mut self, mut task: Task, mut keys: u64) -> Result<()> {
        let mut mark = task.pass.mark;
        while keys > 0 && mark.cursor < END_CURSOR {
            let (started, count) = (Instant::now(), keys.min(SURVEY_KEYS) as usize);
            let surveying = self.read(task, move |txn, trim_state| {
                trimming::survey(txn, mark, count, trim_state.threshold())
            });
            let survey = surveying.await?;
            // Reading holds nobody up, so the job only has to avoid taking a whole core.
            self.rest(task, started.elapsed().mul_f64(task.speed_factor.min(1.0))).await?;
            (mark, keys) = (survey.end, keys.saturating_sub(survey.keys));
            task = self.trim(task, survey).await?;
        }
        task = self.step(task, Vec::new(), mark).await?.0;
        if mark.cursor < END_CURSOR { Ok(()) } else { self.finish(task).await }
    }

    async fn trim(&mut self, mut task: Task, survey: Survey) -> Result<Task> {
        let step_sets = (STEP_SETS / task.speed_factor.max(1.0)).max(1.0) as usize;
        let mut sets = VecDeque::from(survey.oversized);
        while !sets.is_empty() {
            let started = Instant::now();
            let after = sets.get(step_sets).map_or(survey.end, |next| next.mark);
            let first = sets.iter().take(step_sets).cloned().collect();
            let (advanced, done) = self.step(task, first, after).await?;
            task = advanced;
            if done == 0 {
                sets[0].spare_steps -= 1;
            }
            sets.drain(..done);
            self.rest(task, started.elapsed().min(MAX_STEP_TIME).mul_f64(task.speed_factor))
                .await?;
        }
        Ok(task)
    }

    /// Trims the first of `sets` and moves the cursor past them, or to `after` if that is all of
    /// them. Returns the task as it is then, and how many are done with.
    async fn step(
        &self,
        task: Task,
        sets: Vec<Oversized>,
        after: ScanPosition,
    ) -> Result<(Task, usize)> {
        let keys = sets.iter().map(|set| set.name_hash).collect();
        self.write(task, keys, move |txn, trim_state| {
            let mut task = task;
            let done = trimming::trim(txn, &sets, trim_state.threshold(), &mut task.pass)?;
            task.pass.mark = sets.get(done).map_or(after, |next| next.mark);
            trim_state.record(task);
            Ok((task, done))
        })
        .await
    }

    async fn finish(&self, task: Task) -> Result<()> {
        let gc_options = self.state.config.read().tikv_gc;
        let may_reclaim = !self.state.on_tikv || self.state.gc.would_collect(gc_options);
        let finishing = self
            .write(task, Vec::new(), move |_, trim_state| Ok(trim_state.finish(task, may_reclaim)));
        let (finished, pass) = (finishing.await?, task.pass);
        tracing::info!(
            "a pass has trimmed {} of {} sorted sets, by {} members",
            pass.trimmed,
            pass.mark.examined,
            pass.removed
        );
        if finished.reclaimed {
            self.state.reclaim_space();
        }
        Ok(())
    }

    async fn rest(&mut self, task: Task, time: Duration) -> Result<()> {
        self.rest_owed += time;
        while self.rest_owed >= MIN_REST {
            let started = Instant::now();
            tokio::time::sleep(self.rest_owed.min(self.poll_interval)).await;
            if self.rest_owed > self.poll_interval {
                self.read(task, |_, _| Ok(())).await?;
            }
            self.rest_owed = self.rest_owed.saturating_sub(started.elapsed());
        }
        Ok(())
    }

    /// Reads, provided that it is still the task's turn.
    async fn read<T: Send + 'static>(
        &self,
        task: Task,
        work: impl Fn(&mut Txn, &mut TrimState) -> rutile_data::Result<T> + Send + 'static,
    ) -> Result<T> {
        let state = Arc::clone(&self.state);
        let outcome = self.executor.read(move |txn| in_turn(&state, txn, task, &work)).await;
        outcome.map_err(Halt::Failed)?.ok_or(Halt::Overtaken)
    }

    /// Writes and saves the status, provided that it is still the task's turn.
    async fn write<T: Send + 'static>(
        &self,
        task: Task,
        keys: Vec<NameHash>,
        work: impl Fn(&mut Txn, &mut TrimState) -> rutile_data::Result<T> + Send + 'static,
    ) -> Result<T> {
        let state = Arc::clone(&self.state);
        let writing = self.executor.write(keys, move |txn| {
            in_turn(&state, txn, task, |txn, trim_state| {
                let value = work(txn, trim_state)?;
                trim_state.save(txn).map(|()| value)
            })
        });
        writing.await.map_err(Halt::Failed)?.ok_or(Halt::Overtaken)
    }
}

fn in_turn<T>(
    state: &State,
    txn: &mut Txn,
    task: Task,
    work: impl FnOnce(&mut Txn, &mut TrimState) -> rutile_data::Result<T>,
) -> rutile_data::Result<Option<T>> {
    let mut trim_state = TrimState::read(state, txn)?;
    let is_its_turn = state.runs_jobs() && trim_state.task() == Some(task);
    is_its_turn.then(|| work(txn, &mut trim_state)).transpose()
}
