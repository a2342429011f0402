//! Front ends on a TiKV cluster: the one that `PD` names, or else a simulator of their own.

use std::env;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use rutile_data::{SLOTS, SPREAD_KEYS, Slot};
use rutile_kv_tikv::{ClientConfig, Options, ReadCheck, Tikv};
use rutiledb::{Clock, Config, Server};
use tikv_sim::Simulator;

use super::backend::{Deployment, check};
use super::client::Client;
use super::{wait_for, with_workers};

/// Small, so that a large value spreads over several regions too.
const REGION_BYTES: usize = 256 << 10;
pub const SLOTS_PER_REGION: Slot = 512;

pub struct Cluster {
    pub pd: String,
    /// New each time, since a real cluster is shared.
    pub namespace: String,
    simulator: Option<Simulator>,
}

impl Cluster {
    pub fn real() -> Option<Cluster> {
        let pd = env::var("PD").ok().filter(|pd| !pd.is_empty())?;
        let namespace = env::var("NAMESPACE").unwrap_or_else(|_| new_namespace());
        Some(Cluster { pd, namespace, simulator: None })
    }

    pub fn any() -> Result<Cluster> {
        Cluster::real().map_or_else(|| Cluster::simulated(tikv_sim::Config::default()), Ok)
    }

    /// For tests that need the simulator's controls. Even a few keys lie in many regions.
    pub fn simulated(config: tikv_sim::Config) -> Result<Cluster> {
        let region_split_bytes = config.region_split_bytes.min(REGION_BYTES);
        let simulator = Simulator::start(tikv_sim::Config { region_split_bytes, ..config })?;
        let cluster = Cluster {
            pd: simulator.pd_address(),
            namespace: new_namespace(),
            simulator: Some(simulator),
        };
        let at_root = ["E", "G", "K", "L", "S"].map(|tag| cluster.key(tag).into_bytes());
        // Those of databases 0 and 1, and of the first two flushes.
        let slots = || (0..SLOTS).step_by(SLOTS_PER_REGION.into());
        let homes = (1..=4).flat_map(|keyspace| slots().map(move |slot| (keyspace, slot)));
        for key in at_root.into_iter().chain(homes.map(|(it, slot)| cluster.home_key(it, slot))) {
            cluster.simulator()?.split_at(key);
        }
        Ok(cluster)
    }

    pub fn simulator(&self) -> Result<&Simulator> {
        self.simulator.as_ref().context("this test needs the simulator")
    }

    /// The key in TiKV of the records that start with `prefix`.
    pub fn key(&self, prefix: &str) -> String {
        format!("Rutile/{}/{prefix}", self.namespace)
    }

    /// The key in TiKV at which a slot of a database starts, unless that has been flushed or swapped.
    pub fn slot_key(&self, db: u8, slot: Slot) -> Vec<u8> {
        self.home_key(2 * db + 1, slot)
    }

    fn home_key(&self, keyspace: u8, slot: Slot) -> Vec<u8> {
        [self.key("K").as_bytes(), &[keyspace], &slot.to_be_bytes()].concat()
    }

    /// Makes these databases large, with one sparse string each, and waits until they are spread.
    pub fn spread(&self, client: &mut Client, databases: &[u8]) -> Result<()> {
        for &db in databases {
            client.run(&format!("SELECT {db}"))?;
            client.run(&format!("SETRANGE ballast {} x", SPREAD_KEYS * 4096))?;
            let counters = [self.slot_key(db, SLOTS - 1), b"S".into()].concat();
            wait_for("the spread", || {
                Ok((!self.stored(counters.clone())?.is_empty()).then_some(()))
            })?;
        }
        client.run("SELECT 0").map(drop)
    }

    /// A record as it is stored, or nothing.
    pub fn record(&self, key: &str) -> Result<Vec<u8>> {
        self.stored(self.key(key).into())
    }

    fn stored(&self, key: Vec<u8>) -> Result<Vec<u8>> {
        tokio::runtime::Runtime::new()?.block_on(async {
            let deadline = std::time::Instant::now() + super::PATIENCE;
            let client =
                rutile_tikv::Client::connect(&rutile_tikv::Config::new([&self.pd]), deadline)
                    .await?;
            let snapshot = client.snapshot(client.timestamp(deadline).await?);
            Ok(snapshot.get(key.into(), deadline).await?.unwrap_or_default().into())
        })
    }

    /// The namespace's store, with no server on top.
    pub fn store(&self, read_check: ReadCheck) -> Result<Tikv> {
        let (client, namespace) = (ClientConfig::new([&self.pd]), self.namespace.clone());
        let options = Options { client, namespace, timeout: Duration::from_secs(30) };
        Ok(Tikv::connect(options, Clock::system())?.with_read_check(read_check))
    }

    pub fn options(&self) -> [&str; 4] {
        ["--pd", &self.pd, "--namespace", &self.namespace]
    }

    pub fn front_end(&self, clock: &Clock, options: &[&str]) -> Result<Server> {
        let args = [&["--port", "0"], &self.options()[..], options].concat();
        Server::start(Config::from_args(with_workers(&args))?, clock.clone())
    }
}

pub fn new_namespace() -> String {
    format!("test-{:016x}", rand::random::<u64>())
}

/// Two front ends.
pub struct OnTikv {
    /// Declared before `cluster`, so that they stop while it is there.
    pub servers: Vec<Server>,
    pub cluster: Cluster,
    clock: Clock,
}

impl OnTikv {
    pub fn start(cluster: Cluster, clock: Clock, options: &[String]) -> Result<OnTikv> {
        let mut deployment = OnTikv { servers: Vec::new(), cluster, clock };
        deployment.restart(options)?;
        Ok(deployment)
    }
}

impl Deployment for OnTikv {
    fn addresses(&self) -> Vec<SocketAddr> {
        self.servers.iter().map(Server::address).collect()
    }

    fn now_ms(&self) -> u64 {
        self.clock.now_ms()
    }

    fn advance_clock(&self, by: Duration) {
        self.clock.advance(by);
    }

    fn stop_and_check(&mut self) -> Result<()> {
        self.servers.clear();
        check(Config::from_args(self.cluster.options())?)
    }

    fn restart(&mut self, options: &[String]) -> Result<()> {
        self.servers.clear();
        let options: Vec<&str> = options.iter().map(String::as_str).collect();
        for _ in 0..2 {
            self.servers.push(self.cluster.front_end(&self.clock, &options)?);
        }
        Ok(())
    }
}
