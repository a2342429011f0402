//! The background job that has the TiKV cluster drop old versions, and what it shows of its work.
//!
//! Every front end announces its settings. The one that runs the jobs also takes the collector's
//! steps. [`rutile_kv_tikv::gc`] decides whether the cluster is ours to collect.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rutile_kv_tikv::Tikv;
use rutile_kv_tikv::gc::{self, Mode, Progress, Settings, Step};

use crate::observe::metrics::Page;
use crate::state::State;

/// How soon a change of the options or of the membership takes effect.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often the cluster is looked at, and a round that failed is taken up again.
const STEP_INTERVAL_MS: u64 = 30_000;
/// A warning is repeated this often for as long as the safe point stands still.
const WARNING_INTERVAL_MS: u64 = 3_600_000;

#[derive(Clone, Copy, Default, PartialEq)]
enum Status {
    /// Another front end runs the jobs, or this one has not looked at the cluster yet.
    #[default]
    Standby,
    Collecting,
    Off,
    Declined,
    Stuck,
}

#[derive(Clone, Default)]
struct Report {
    status: Status,
    /// Why it has declined or is stuck.
    cause: String,
    progress: Progress,
}

/// What the rest of the server sees of the job.
#[derive(Default)]
pub struct Collector {
    is_requested: AtomicBool,
    report: Mutex<Report>,
}

impl Collector {
    /// Asks for a round now, whether or not one is due.
    pub fn request_round(&self) {
        self.is_requested.store(true, Relaxed);
    }

    /// Whether a round that is requested would run, as far as is known.
    pub fn would_collect(&self, settings: Settings) -> bool {
        match settings.mode {
            Mode::Auto => self.report.lock().status != Status::Declined,
            Mode::Yes => true,
            Mode::No => false,
        }
    }

    /// Its fields of `INFO storage`.
    pub fn info(&self) -> Vec<(String, String)> {
        let Report { status, cause, progress } = self.report.lock().clone();
        let name = match status {
            Status::Standby => "standby",
            Status::Collecting => "collecting",
            Status::Off => "off",
            Status::Declined => "declined",
            Status::Stuck => "stuck",
        };
        let fields: [(&str, &dyn ToString); _] = [
            ("tikv_gc_status", &name),
            ("tikv_gc_cause", &cause),
            ("tikv_gc_declined", &u8::from(status == Status::Declined)),
            ("tikv_gc_stuck", &u8::from(status == Status::Stuck)),
            ("tikv_gc_ranges_left", &progress.ranges_left),
            ("tikv_gc_rounds", &progress.rounds),
            ("tikv_gc_safe_point_time", &(progress.safe_point_ms / 1000)),
            ("tikv_gc_held_by", &progress.held_by.unwrap_or_default()),
        ];
        // Some of the text comes from the cluster, and a field must stay on one line.
        let line = |value: &dyn ToString| value.to_string().replace(char::is_control, " ");
        fields.map(|(name, value)| (name.to_owned(), line(value))).into()
    }

    pub fn add_metrics(&self, page: &mut Page) {
        let Report { status, progress, .. } = &*self.report.lock();
        page.gauge(
            "tikv_gc_declined",
            "1 while `tikv-gc auto` leaves old versions to others, so that nobody may be collecting.",
            *status == Status::Declined,
        );
        page.gauge(
            "tikv_gc_stuck",
            "1 while collecting old versions fails.",
            *status == Status::Stuck,
        );
        page.gauge(
            "tikv_gc_ranges_left",
            "Ranges that the current round has yet to clear.",
            progress.ranges_left,
        );
        page.counter(
            "tikv_gc_rounds_total",
            "Rounds in which this front end moved the safe point.",
            progress.rounds,
        );
        page.gauge(
            "tikv_gc_safe_point_timestamp_seconds",
            "The cluster's safe point, whoever moves it. 0 on front ends that do not run the jobs.",
            progress.safe_point_ms / 1000,
        );
    }
}

/// All that a step depends on in this server. A change interrupts the step, and calls for another.
#[derive(Clone, Copy, PartialEq)]
struct StepInputs {
    settings: Settings,
    runs_jobs: bool,
}

impl StepInputs {
    fn of(state: &State) -> Self {
        let settings = state.config.read().tikv_gc;
        Self { settings, runs_jobs: state.runs_jobs() }
    }

    /// Returns once the inputs have changed, or the server stops.
    async fn ended(self, state: &State) {
        while state.sleep_unless_stopping(POLL_INTERVAL).await && Self::of(state) == self {}
    }
}

/// Without TiDB, nothing else on the cluster does this, and the disks would fill.
pub async fn run(store: Arc<Tikv>, state: Arc<State>) {
    let (mut collector, mut log) = (store.collector(), Log::default());
    // The inputs and the time of the last step that left nothing to do.
    let mut last: Option<(StepInputs, u64)> = None;
    while state.sleep_unless_stopping(POLL_INTERVAL).await {
        let (inputs, now_ms) = (StepInputs::of(&state), state.clock.now_ms());
        let is_requested = state.gc.is_requested.swap(false, Relaxed);
        let is_resting = last.is_some_and(|(before, then_ms)| {
            before == inputs && now_ms.abs_diff(then_ms) < STEP_INTERVAL_MS
        });
        if is_resting && !is_requested {
            continue;
        }
        last = None;
        let step = tokio::select! {
            step = step(&mut collector, &state, inputs, is_requested) => step,
            () = inputs.ended(&state) => continue,
        };
        if !matches!(step, Ok(Some(Step::Unfinished))) {
            last = Some((inputs, now_ms));
        }
        let (status, cause) = match step {
            Ok(None) => (Status::Standby, String::new()),
            Ok(Some(Step::Done | Step::Unfinished)) => (Status::Collecting, String::new()),
            Ok(Some(Step::Off)) => (Status::Off, String::new()),
            Ok(Some(Step::Declined(objection))) => (Status::Declined, objection.to_string()),
            Err(error) => (Status::Stuck, error.to_string()),
        };
        let mut progress = collector.progress();
        if status == Status::Standby {
            // What it saw while it ran the jobs is out of date.
            progress = Progress { rounds: progress.rounds, ..Progress::default() };
        }
        let report = Report { status, cause, progress };
        log.note(&report, now_ms);
        *state.gc.report.lock() = report;
    }
}

/// Returns `None` on a front end that only has its settings to announce.
async fn step(
    collector: &mut gc::Collector,
    state: &State,
    StepInputs { settings, runs_jobs }: StepInputs,
    is_requested: bool,
) -> rutile_kv::Result<Option<Step>> {
    let is_alone =
        state.membership.borrow().as_ref().is_some_and(|membership| membership.others.is_empty());
    collector.announce(settings, is_alone).await?;
    match runs_jobs {
        true => collector.step(settings, is_alone, is_requested).await.map(Some),
        false => Ok(None),
    }
}

/// Tells the log of each change of status, and of a safe point that stands still.
#[derive(Default)]
struct Log {
    status: Status,
    safe_point_ms: u64,
    /// When the log was last told, or the safe point was last seen to move.
    quiet_since_ms: u64,
}

impl Log {
    fn note(&mut self, Report { status, cause, progress }: &Report, now_ms: u64) {
        if progress.safe_point_ms != self.safe_point_ms {
            (self.safe_point_ms, self.quiet_since_ms) = (progress.safe_point_ms, now_ms);
        }
        let is_new = std::mem::replace(&mut self.status, *status) != *status;
        if !is_new && now_ms.abs_diff(self.quiet_since_ms) < WARNING_INTERVAL_MS {
            return;
        }
        self.quiet_since_ms = now_ms;
        match (status, is_new, &progress.held_by) {
            (Status::Declined, ..) => tracing::warn!(
                "nobody may be collecting old versions, which would fill the cluster's disks. \
                 Rutile does not, because {cause}. `tikv-gc yes` makes it collect all the same"
            ),
            (Status::Stuck, ..) => tracing::warn!("cannot collect old versions: {cause}"),
            (Status::Collecting, true, _) => tracing::info!("collecting old versions"),
            (Status::Collecting, false, Some(service)) => {
                tracing::warn!("no old versions have gone for an hour, as {service} holds them");
            }
            (Status::Off, false, _) => tracing::warn!(
                "`tikv-gc` is `no`, and nobody else has collected old versions for an hour"
            ),
            (Status::Standby | Status::Collecting | Status::Off, ..) => {}
        }
    }
}
