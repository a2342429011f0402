//! Data in and out: RDB files, snapshots, MIGRATE, and following a master.

mod comparing;
pub mod contents;
mod exports;
mod following;
mod imports;
pub mod master;
mod merging;
mod modules;
mod moving;
mod real;
mod redis_cluster;
mod sharded;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use rutiledb::{Clock, Config, Server};
use tempfile::TempDir;

use crate::support::backend::Backend;
use crate::support::client::{Client, words};
use crate::support::tikv::Cluster;
use crate::support::{redis, text, trial, wait_for, with_workers};

type Test = (&'static str, fn(Backend) -> Result<()>);

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    let all = [real::TESTS, imports::TESTS, exports::TESTS, following::TESTS, moving::TESTS];
    let moving_in = [sharded::TESTS, merging::TESTS, comparing::TESTS, modules::TESTS];
    for (name, test) in [all.concat(), moving_in.concat()].concat() {
        for &backend in Backend::RUTILE {
            let trial =
                trial(format!("migration::{}::{name}", backend.name()), move || test(backend));
            trials.push(match name {
                _ if name.contains("redis_modules") => redis::modules_required_by(trial),
                _ if name.contains("redis") => redis::required_by(trial),
                _ => trial,
            });
        }
    }
    for &backend in Backend::RUTILE {
        let name = format!("migration::{}::valkey_is_followed_as_redis_is", backend.name());
        trials.push(redis::valkey_required_by(trial(name, move || real::valkey(backend))));
    }
    trials.push(trial("migration::tikv::a_long_export_holds_collection_back", exports::pinning));
    trials
        .push(trial("migration::embedded::a_long_export_outlasts_compaction", exports::compaction));
    trials.push(trial("migration::no_damage_goes_unnoticed", imports::every_byte_counts));
    trials
}

/// A database that need not be running, since import and export open it themselves.
struct Place {
    folder: TempDir,
    cluster: Option<Cluster>,
    clock: Clock,
}

impl Place {
    fn new(backend: Backend) -> Result<Place> {
        let cluster = (backend == Backend::Tikv).then(Cluster::any).transpose()?;
        Ok(Place { folder: TempDir::new()?, cluster, clock: Clock::system() })
    }

    /// Its servers' time stands still until it is advanced.
    fn with_manual_clock(backend: Backend) -> Result<Place> {
        Ok(Place { clock: Clock::manual(Clock::system().now_ms()), ..Place::new(backend)? })
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn args(&self) -> Result<Vec<&str>> {
        let folder = self.folder.path().to_str().context("the folder's name is not UTF-8")?;
        let cluster = self.cluster.iter().flat_map(Cluster::options);
        Ok(["--port", "0", "--dir", folder].into_iter().chain(cluster).collect())
    }

    fn config(&self, options: &[&str]) -> Result<Config> {
        Ok(Config::from_args(with_workers(&[&self.args()?[..], options].concat()))?)
    }

    /// One server, or on TiKV two front ends, of which the first runs the background jobs.
    fn serve(&self, options: &[&str]) -> Result<Running> {
        let start = |_| Server::start(self.config(options)?, self.clock.clone());
        Ok(Running((0..=self.cluster.iter().len()).map(start).collect::<Result<_>>()?))
    }

    fn import(&self, file: &Path, replaces: bool) -> Result<String> {
        let request =
            rutiledb::ImportRequest { paths: vec![file.into()], replaces, ..Default::default() };
        rutiledb::import(&self.config(&[])?, &request, &AtomicBool::new(false), &|_| {})
    }
}

struct Running(Vec<Server>);

impl Running {
    fn first(&self) -> Result<Client> {
        Client::connect(self.0.first().context("no server")?.address())
    }

    fn url(&self) -> Result<String> {
        Ok(format!("redis://{}", self.0.last().context("no server")?.address()))
    }

    /// On TiKV, a client of a front end that does not run the jobs.
    fn last(&self) -> Result<Client> {
        Client::connect(self.0.last().context("no server")?.address())
    }
}

/// Checks how a reply starts, as a transcript would show it.
pub fn expect(client: &mut Client, line: &str, start: &str) -> Result<()> {
    let reply = text::lines(&client.call(words(line))?).join("\n");
    ensure!(reply.starts_with(start), "{line} gave {reply}, not {start}");
    Ok(())
}

/// A field of INFO, which is empty if there is none.
pub fn info(client: &mut Client, field: &str) -> Result<String> {
    let reply = client.run("INFO")?;
    let mut lines = str::from_utf8(reply.bytes()?)?.lines();
    Ok(lines
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        .unwrap_or_default()
        .into())
}

pub fn await_info(client: &mut Client, field: &str, value: &str) -> Result<()> {
    let what = format!("{field}:{value}");
    let waited = wait_for(&what, || Ok((info(client, field)? == value).then_some(())));
    waited.with_context(|| info(client, "master_link_error").unwrap_or_default())
}
