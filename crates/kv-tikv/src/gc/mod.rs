//! Having the cluster drop old versions, without harm to anyone else who uses it.
//!
//! A cluster has one safe point. Moving it drops every program's old versions and ends every
//! program's old transactions. So in [`Mode::Auto`] each [step](Collector::step) first makes sure
//! that all keys are Rutile's, that no other program moves the safe point (`claim`), and that no
//! namespace has turned collection off (`announce`).

mod announce;
mod claim;

use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_kv::{Error, Result};
use rutile_tikv::timestamp::{compose, physical_ms};
use rutile_tikv::{Client, Mutation, Round, SafePoints, Timestamp, Walk};

use self::claim::Claim;
use crate::{PREFIX, store_error};

/// A transaction reads for at most 5 minutes, and its commit can take 4½ more. None may be ended
/// by a round, in whichever namespace that runs. It is also the least that TiDB allows.
pub const MIN_LIFE_TIME: Duration = Duration::from_secs(600);
/// The safe point moves in steps of at least this, as each step looks at every region.
const ROUND_INTERVAL: Duration = Duration::from_secs(300);
/// A round is interrupted after this long, to look again whether the cluster is ours alone.
const WALK_TIME: Duration = Duration::from_secs(60);
/// Namespaces that decide at the same moment conflict, and one of them wins each time.
const DECISION_ATTEMPTS: usize = 10;
/// The first key above all that start with [`PREFIX`].
const PREFIX_END: &str = "Rutile0";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Collects while the cluster is Rutile's alone.
    Auto,
    /// Collects, whoever else uses the cluster.
    Yes,
    /// Does not collect, and stops those in [`Mode::Auto`] too.
    No,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub mode: Mode,
    /// How long a version is kept after it has been replaced. At least [`MIN_LIFE_TIME`].
    pub life_time: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { mode: Mode::Auto, life_time: MIN_LIFE_TIME }
    }
}

/// How a step ended.
#[derive(Debug)]
pub enum Step {
    /// A round is finished, or none is due.
    Done,
    /// A round has work left, and the next step should follow at once.
    Unfinished,
    /// Collection is turned off.
    Off,
    /// It is not for this front end to collect.
    Declined(Objection),
}

#[derive(Debug, thiserror::Error)]
pub enum Objection {
    #[error("another program has keys in the cluster, such as one that starts with \"{}\"", .0.escape_ascii())]
    ForeignKey(Bytes),
    #[error("another program has moved the cluster's safe point")]
    ForeignCollector,
    #[error("a front end of the namespace \"{0}\" has `tikv-gc no`")]
    Veto(String),
}

/// What the steps so far have seen and done.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    /// The cluster's safe point in Unix milliseconds, whoever moved it. Zero if nobody ever has.
    pub safe_point_ms: u64,
    /// The service that kept the last round from reaching its target.
    pub held_by: Option<String>,
    /// Ranges in which the current round has still to resolve locks.
    pub ranges_left: usize,
    /// Rounds that moved the safe point.
    pub rounds: u64,
}

enum Decision {
    Stop(Step),
    Resume,
    Begin(Timestamp),
}

pub struct Collector {
    client: Client,
    namespace: String,
    timeout: Duration,
    /// The life time that was last announced.
    announced_life_time: Duration,
    /// A round that is not finished. If this process ends, another begins it anew.
    round: Option<Round>,
    /// The last round's target. While a service keeps the safe point from reaching it, the next
    /// round is timed from this instead.
    last_target: Timestamp,
    progress: Progress,
}

impl Collector {
    pub(crate) fn new(client: Client, namespace: String, timeout: Duration) -> Self {
        Self {
            client,
            namespace,
            timeout,
            announced_life_time: MIN_LIFE_TIME,
            round: None,
            last_target: 0,
            progress: Progress::default(),
        }
    }

    pub fn progress(&self) -> Progress {
        let ranges_left = self.round.as_ref().map_or(0, Round::ranges_left);
        Progress { ranges_left, ..self.progress.clone() }
    }

    /// Looks at the cluster, and works on a round if one is due or `is_requested`. One front end
    /// of each namespace calls it. After an error the next step goes on where this one stopped.
    pub async fn step(
        &mut self,
        settings: Settings,
        is_alone: bool,
        is_requested: bool,
    ) -> Result<Step> {
        let mut decision = None;
        for _ in 0..DECISION_ATTEMPTS {
            decision = self.decide(settings, is_alone, is_requested).await?;
            if decision.is_some() {
                break;
            }
        }
        let contested = || Error::Unavailable("other namespaces keep deciding at once".into());
        match decision.ok_or_else(contested)? {
            Decision::Stop(step) => {
                self.round = None;
                return Ok(step);
            }
            Decision::Resume => {}
            Decision::Begin(target) => {
                let round =
                    self.client.begin_round(target, self.deadline()).await.map_err(store_error)?;
                self.progress.held_by = round.held_by().map(String::from);
                (self.round, self.last_target) = (Some(round), target);
            }
        }
        self.walk(settings.mode).await
    }

    /// Returns `None` if the shared records changed meanwhile.
    async fn decide(
        &mut self,
        Settings { mode, life_time }: Settings,
        is_alone: bool,
        is_requested: bool,
    ) -> Result<Option<Decision>> {
        // PD is read first. The claim then covers every round of ours that PD has seen.
        let points = self.client.safe_points(self.deadline()).await.map_err(store_error)?;
        self.progress.safe_point_ms = physical_ms(points.published);
        let now = self.client.timestamp(self.deadline()).await.map_err(store_error)?;
        let snapshot = self.client.snapshot(now);
        let stored = snapshot.get(claim::KEY, self.deadline()).await.map_err(store_error)?;
        let stored = stored.map(|record| Claim::decode(&record));
        let mut claim = match stored {
            Some(claim) => claim,
            None => self.first_claim(points, now).await?,
        }
        .after_seeing(points.granted.max(points.published), now);

        let (veto, mut writes) = match mode {
            Mode::No => (None, Vec::new()),
            Mode::Auto | Mode::Yes => self.vetoes(&snapshot, is_alone).await?,
        };
        let objection = match mode {
            Mode::Auto => {
                let key = self
                    .client
                    .foreign_key(PREFIX.as_bytes(), self.deadline())
                    .await
                    .map_err(store_error)?;
                let collector =
                    claim.is_foreign(life_time, now).then_some(Objection::ForeignCollector);
                key.map(Objection::ForeignKey).or(collector).or(veto.map(Objection::Veto))
            }
            Mode::Yes | Mode::No => None,
        };

        let target = before(now, life_time);
        let is_due = between(points.published.max(self.last_target), target) >= ROUND_INTERVAL;
        let decision = match objection {
            _ if mode == Mode::No => Decision::Stop(Step::Off),
            Some(objection) => Decision::Stop(Step::Declined(objection)),
            // A round that goes further than a newly raised life time allows is dropped.
            None if self.round.as_ref().is_some_and(|round| round.safe_point() <= target) => {
                Decision::Resume
            }
            None if is_due || (is_requested && target > points.published) => {
                claim = Claim::ours(claim.point.max(target));
                Decision::Begin(target)
            }
            None => Decision::Stop(Step::Done),
        };
        if stored != Some(claim) {
            writes.push(Mutation::Put(claim::KEY, claim.encode()));
        }
        Ok(self.commit(now, writes).await?.then_some(decision))
    }

    /// What may be claimed on a cluster that has no record of who collects.
    ///
    /// Rutile 0.1 kept none. It moved the safe point to ten minutes before its own time, so its
    /// keys were there ten minutes after any point that it set. It also never published a point
    /// that PD had not granted.
    async fn first_claim(&self, points: SafePoints, now: Timestamp) -> Result<Claim> {
        let moved_ms = physical_ms(points.granted) + MIN_LIFE_TIME.as_millis() as u64;
        if points.granted == 0 || points.published > points.granted || moved_ms > physical_ms(now) {
            return Ok(Claim::default());
        }
        let then = self.client.snapshot(compose(moved_ms + 1, 0).min(now));
        let keys = then
            .scan(PREFIX.into()..PREFIX_END.into(), 1, self.deadline())
            .await
            .map_err(store_error)?;
        // A backup may have hidden how far its last round asked to go.
        let furthest = before(now, MIN_LIFE_TIME).max(points.granted);
        Ok(if keys.is_empty() { Claim::default() } else { Claim::ours(furthest) })
    }

    async fn walk(&mut self, mode: Mode) -> Result<Step> {
        let Some(round) = &mut self.round else { return Ok(Step::Done) };
        // A program that has arrived since the last look keeps its locks.
        let own_prefix = if mode == Mode::Yes { "" } else { PREFIX }.into();
        let walk = Walk { until: Instant::now() + WALK_TIME, patience: self.timeout, own_prefix };
        let Some(published) = round.advance(&walk).await.map_err(store_error)? else {
            return Ok(Step::Unfinished);
        };
        self.progress.rounds += u64::from(physical_ms(published) > self.progress.safe_point_ms);
        self.progress.safe_point_ms = physical_ms(published);
        self.round = None;
        Ok(Step::Done)
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }
}

fn before(timestamp: Timestamp, time: Duration) -> Timestamp {
    compose(physical_ms(timestamp).saturating_sub(time.as_millis() as u64), 0)
}

/// Zero if `later` is not.
fn between(earlier: Timestamp, later: Timestamp) -> Duration {
    Duration::from_millis(physical_ms(later).saturating_sub(physical_ms(earlier)))
}
