//! A cluster to test on, and shorthands for using it.

use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_tikv::{Client, CommitError, CommitOptions, Config, Mutation, Snapshot, Timestamp};
use tikv_sim::{Call, Method, Simulator};

use crate::raw::Raw;

/// Beyond the three seconds that a lock outlives its client, and within the five promised.
pub const LOCK_EXPIRY: Duration = Duration::from_secs(4);

/// A deadline that only a hang can reach.
pub fn eventually() -> Instant {
    Instant::now() + Duration::from_secs(90)
}

/// A deadline for a call that is expected to run into it.
pub fn briefly() -> Instant {
    Instant::now() + Duration::from_millis(600)
}

pub struct Cluster {
    pub pd: String,
    sim: Option<Simulator>,
    prefix: String,
}

impl Cluster {
    /// The real cluster if there is one, with regions that begin at `splits`.
    pub async fn any(splits: &[&str]) -> Self {
        let Ok(pd) = std::env::var("PD") else { return Self::simulated(splits) };
        let prefix = format!("~rutile-test/{:016x}/", rand::random::<u64>());
        let cluster = Self { pd, sim: None, prefix };
        let raw = cluster.raw().await;
        // The outer two keep other tests' splits, which drop pessimistic locks, out of this range.
        for name in [&["", "~"], splits].concat() {
            raw.split(&cluster.key(name)).await;
        }
        cluster
    }

    pub fn simulated(splits: &[&str]) -> Self {
        Self::simulated_with(tikv_sim::Config::default(), splits)
    }

    pub fn simulated_with(config: tikv_sim::Config, splits: &[&str]) -> Self {
        let sim = Simulator::start(config).unwrap();
        splits.iter().for_each(|key| sim.split_at(key));
        Self { pd: sim.pd_address(), sim: Some(sim), prefix: String::new() }
    }

    pub fn sim(&self) -> &Simulator {
        self.sim.as_ref().unwrap()
    }

    pub async fn raw(&self) -> Raw {
        Raw::connect(&self.pd).await
    }

    pub fn config(&self, name: &str) -> Config {
        Config { name: Some(name.into()), ..Config::new([&self.pd]) }
    }

    pub async fn client(&self, name: &str) -> Client {
        Client::connect(&self.config(name), eventually()).await.unwrap()
    }

    /// A client that soon gives up on a silent server.
    pub async fn impatient_client(&self, name: &str) -> Client {
        let config = Config { request_timeout: Duration::from_millis(250), ..self.config(name) };
        Client::connect(&config, eventually()).await.unwrap()
    }

    pub fn key(&self, name: &str) -> Bytes {
        format!("{}{name}", self.prefix).into()
    }

    pub fn keys(&self, names: &[impl AsRef<str>]) -> Vec<Bytes> {
        names.iter().map(|name| self.key(name.as_ref())).collect()
    }
}

pub fn puts(keys: &[Bytes], value: impl ToString) -> Vec<Mutation> {
    let value = Bytes::from(value.to_string());
    keys.iter().map(|key| Mutation::Put(key.clone(), value.clone())).collect()
}

pub async fn now(client: &Client) -> Timestamp {
    client.timestamp(eventually()).await.unwrap()
}

pub async fn snapshot(client: &Client) -> Snapshot {
    client.snapshot(now(client).await)
}

/// Commits without having read anything.
pub async fn try_write(client: &Client, writes: Vec<Mutation>) -> Result<Timestamp, CommitError> {
    client.commit(now(client).await, writes, eventually()).await
}

/// Sets `keys` to a number, and waits until their locks are gone.
pub async fn set(client: &Client, keys: &[Bytes], value: i64) -> Timestamp {
    let commit_ts = try_write(client, puts(keys, value)).await.unwrap();
    client.drain(eventually()).await.unwrap();
    commit_ts
}

/// The numbers at `keys`, with zero for a missing key.
pub async fn numbers_at(snapshot: &Snapshot, keys: &[Bytes]) -> Vec<i64> {
    let values = snapshot.batch_get(keys, eventually()).await.unwrap();
    values.iter().map(|value| value.as_ref().map_or(0, number)).collect()
}

pub async fn numbers(client: &Client, keys: &[Bytes]) -> Vec<i64> {
    numbers_at(&snapshot(client).await, keys).await
}

pub fn number(value: &Bytes) -> i64 {
    str::from_utf8(value).unwrap().parse().unwrap()
}

/// Checks that `keys` became `value` exactly at `commit_ts`, having been missing.
pub async fn assert_written_at(client: &Client, keys: &[Bytes], value: i64, commit_ts: Timestamp) {
    now(client).await;
    assert_eq!(numbers_at(&client.snapshot(commit_ts - 1), keys).await, vec![0; keys.len()]);
    assert_eq!(numbers_at(&client.snapshot(commit_ts), keys).await, vec![value; keys.len()]);
}

#[track_caller]
pub fn assert_conflict(result: Result<Timestamp, CommitError>) {
    assert!(matches!(result, Err(CommitError::Conflict { .. })), "{result:?}");
}

pub fn is(call: &Call, method: Method, key: &str) -> bool {
    call.method == method && call.has_key(key)
}

/// Waits for something that happens in the background.
pub async fn until(mut condition: impl FnMut() -> bool) {
    let deadline = eventually();
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// A transaction shaped for each protocol, in a cluster that is split at [`SPLITS`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    OnePhase,
    Async,
    TwoPhase,
}

pub const SPLITS: &[&str] = &["b", "c"];

impl Protocol {
    pub const ALL: [Self; 3] = [Self::OnePhase, Self::Async, Self::TwoPhase];

    /// The first, `a`, is the primary.
    pub fn keys(self, cluster: &Cluster) -> Vec<Bytes> {
        match self {
            Self::OnePhase => cluster.keys(&["a", "a2"]),
            Self::Async => cluster.keys(&["a", "b", "c"]),
            Self::TwoPhase => {
                let many = (0..256).map(|n| cluster.key(&format!("c{n:03}")));
                cluster.keys(&["a", "b", "c"]).into_iter().chain(many).collect()
            }
        }
    }
}

/// Commits at `start_ts` with options.
pub async fn commit_with(
    client: &Client,
    start_ts: Timestamp,
    mutations: Vec<Mutation>,
    options: CommitOptions,
) -> Result<Timestamp, CommitError> {
    client.commit_with(start_ts, mutations, options, eventually()).await
}

/// A whole round of collection. Returns the safe point that results.
pub async fn collect_garbage(
    client: &Client,
    target: Timestamp,
) -> Result<Timestamp, rutile_tikv::Error> {
    let deadline = eventually();
    let mut round = client.begin_round(target, deadline).await?;
    let patience = deadline.saturating_duration_since(Instant::now()) / 2;
    let walk = rutile_tikv::Walk { until: deadline - patience, patience, own_prefix: Bytes::new() };
    Ok(round.advance(&walk).await?.expect("old locks are still being resolved"))
}
