//! The one place that knows how to start a database for a test.
//!
//! Transcripts, the differential test and the concurrency tests run once for each member of
//! [`Backend::RUTILE`], and see only a [`Deployment`].

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result};
use rutiledb::{Clock, Config, Server};
use tempfile::TempDir;

use super::client::Client;
use super::redis::Redis;
use super::tikv::{Cluster, OnTikv};
use super::{wait_for, with_workers};

/// In January 2027, and off a whole second so that rounding shows.
pub const MANUAL_CLOCK_START_MS: u64 = 1_800_000_000_250;

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Embedded,
    /// Two front ends.
    Tikv,
    /// The reference. Its time is always the system's.
    Redis,
}

#[derive(Clone, Copy)]
pub enum Time {
    /// Stands still between calls of [`Deployment::advance_clock`].
    Manual,
    System,
}

impl Backend {
    pub const RUTILE: &[Backend] = &[Backend::Embedded, Backend::Tikv];

    pub fn name(self) -> &'static str {
        match self {
            Backend::Embedded => "embedded",
            Backend::Tikv => "tikv",
            Backend::Redis => "redis",
        }
    }

    /// Starts an empty database. `options` are command-line words, such as `--databases`, `4`.
    pub fn start(self, time: Time, options: &[String]) -> Result<Box<dyn Deployment>> {
        let clock = match time {
            Time::Manual => Clock::manual(MANUAL_CLOCK_START_MS),
            Time::System => Clock::system(),
        };
        Ok(match self {
            Backend::Embedded => Box::new(Embedded::start(clock, options)?),
            Backend::Tikv => Box::new(OnTikv::start(Cluster::any()?, clock, options)?),
            Backend::Redis => Box::new(Redis::start(options)?),
        })
    }
}

/// One running database. Dropping it stops it and deletes its data.
pub trait Deployment: Send + Sync {
    /// One address for each front end.
    fn addresses(&self) -> Vec<SocketAddr>;

    fn now_ms(&self) -> u64;

    fn advance_clock(&self, by: Duration);

    /// Stops cleanly, then starts on the same data with these options. Addresses may change.
    fn restart(&mut self, options: &[String]) -> Result<()>;

    /// Stops, and fails if `rutile check` finds anything wrong with the data.
    fn stop_and_check(&mut self) -> Result<()> {
        Ok(())
    }

    /// Connects a test's `n`th client. Clients take the front ends in turn.
    fn connect(&self, n: usize) -> Result<Client> {
        let addresses = self.addresses();
        Client::connect(*addresses.iter().cycle().nth(n).context("no front end is running")?)
    }
}

/// Waits until every front end hears every other. A new peer connection drops clients' caches.
pub fn wait_for_links(addresses: &[SocketAddr]) -> Result<()> {
    let others = addresses.len() as u64 - 1;
    if others == 0 {
        return Ok(());
    }
    for &address in addresses {
        let mut listener = Client::connect(address)?;
        wait_for("the links", || Ok((listener.info("incoming_links")? == others).then_some(())))?;
        // A connection that has carried a message is up at both of its ends.
        listener.run("SUBSCRIBE links")?;
        for &sender in addresses {
            Client::connect(sender)?.run("PUBLISH links up")?;
            listener.read()?;
        }
    }
    Ok(())
}

pub fn check(config: Config) -> Result<()> {
    match rutiledb::check(&config, &AtomicBool::new(false)) {
        Err(error) if error.to_string().starts_with("nothing was ever written") => Ok(()),
        checked => checked.map(drop),
    }
}

struct Embedded {
    /// Declared before `folder`, so that it stops before its files go.
    server: Option<Server>,
    clock: Clock,
    folder: TempDir,
}

impl Embedded {
    fn start(clock: Clock, options: &[String]) -> Result<Embedded> {
        let mut embedded = Embedded { server: None, clock, folder: TempDir::new()? };
        embedded.restart(options)?;
        Ok(embedded)
    }
}

impl Deployment for Embedded {
    fn addresses(&self) -> Vec<SocketAddr> {
        self.server.iter().map(Server::address).collect()
    }

    fn now_ms(&self) -> u64 {
        self.clock.now_ms()
    }

    fn advance_clock(&self, by: Duration) {
        self.clock.advance(by);
    }

    fn stop_and_check(&mut self) -> Result<()> {
        self.server = None;
        check(Config::from_args([Path::new("--dir"), self.folder.path()])?)
    }

    fn restart(&mut self, options: &[String]) -> Result<()> {
        self.server = None;
        let mut args: Vec<OsString> =
            vec!["--port".into(), "0".into(), "--dir".into(), self.folder.path().into()];
        let options: Vec<&str> = options.iter().map(String::as_str).collect();
        args.extend(with_workers(&options).into_iter().map(OsString::from));
        self.server = Some(Server::start(Config::from_args(args)?, self.clock.clone())?);
        Ok(())
    }
}
