//! Rutile as a master: real replicas of each kind end up equal, and the protocol keeps its promises.

mod equality;
mod protocol;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;

use self::equality::Kind;
use crate::migration::{await_info, info};
use crate::process::Rutile;
use crate::safety::site::Site;
use crate::support::backend::Backend;
use crate::support::child::Child;
use crate::support::client::Client;
use crate::support::free_port;
use crate::support::{redis, trial};

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for &backend in Backend::RUTILE {
        let name = |test: &str| format!("replicas::{}::{test}", backend.name());
        let equal = |test, kind| trial(name(test), move || equality::ends_up_equal(backend, kind));
        trials.extend([
            equal("rutile_ends_up_equal", Kind::Rutile),
            redis::required_by(equal("redis_ends_up_equal", Kind::Redis)),
            redis::modules_required_by(equal("redis_modules_end_up_equal", Kind::RedisWithModules)),
            trial(name("a_snapshot_keeps_how_json_arrays_are_packed"), move || {
                equality::packing(backend)
            }),
            redis::peers_required_by(equal("older_redis_and_valkey_end_up_equal", Kind::Peers)),
            redis::required_by(trial(name("redis_is_cut_over_and_rolled_back"), move || {
                equality::rollback(backend)
            })),
        ]);
        for (test, run) in protocol::TESTS {
            trials.push(trial(name(test), move || run(&Master::start(backend, "")?)));
        }
        trials.push(trial(name("a_trim_passes_over_an_entry"), move || {
            equality::trimming_past_an_entry(backend)
        }));
        trials.push(trial(name("a_merge_reaches_replicas"), move || protocol::merging(backend)));
        trials
            .push(trial(name("the_backlog_outlasts_a_kill"), move || protocol::resuming(backend)));
    }
    trials
}

/// The program on the embedded store, or two front ends on TiKV.
struct Master {
    /// Declared before `site`, so that they stop before their files go.
    servers: Vec<Rutile>,
    site: Site,
    options: &'static str,
}

impl Master {
    fn start(backend: Backend, options: &'static str) -> Result<Master> {
        let site = Site::new(backend)?;
        // The first is restarted on its port, which nothing may take meanwhile.
        let mut servers = vec![Self::serve(&site, options, free_port()?)?];
        servers.extend(site.cluster.as_ref().map(|_| site.start(options)).transpose()?);
        Ok(Master { servers, site, options })
    }

    fn serve(site: &Site, options: &str, port: u16) -> Result<Rutile> {
        Rutile::of(Child::spawn(site.command(options).args(["--port", &port.to_string()]))?)
    }

    /// The front end to which replicas connect.
    fn first(&self) -> &Rutile {
        &self.servers[0]
    }

    /// On TiKV, a client of the other front end.
    fn client(&self) -> Result<Client> {
        self.servers.last().context("no server")?.connect()
    }

    /// Kills the first front end, and starts another on its port.
    fn replace_first(&mut self) -> Result<()> {
        self.servers[0].kill()?;
        self.servers[0] = Self::serve(&self.site, self.options, self.first().address.port())?;
        Ok(())
    }

    fn attach(&self, replica: &mut Client) -> Result<()> {
        replica.run(&format!("REPLICAOF 127.0.0.1 {}", self.first().address.port()))?;
        await_info(replica, "master_link_status", "up")
    }

    /// Returns once the replicas have all that has been written.
    fn wait_for(&self, replicas: &mut [Client]) -> Result<()> {
        let count = self.client()?.run(&format!("WAIT {} 50000", replicas.len()))?.integer()?;
        let errors = replicas.iter_mut().map(|replica| info(replica, "master_link_error"));
        let errors = errors.collect::<Result<Vec<_>>>()?;
        ensure!(count == replicas.len() as i64, "{count} replicas have caught up: {errors:?}");
        Ok(())
    }
}
