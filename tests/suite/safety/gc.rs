//! Collecting old versions on a TiKV cluster that others may share.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use rutile_kv::{Snapshot, Store};
use rutile_kv_tikv::{ClientConfig, Options, ReadCheck, Tikv};
use rutile_tikv::timestamp::{compose, physical_ms};
use rutiledb::{Clock, Server};
use tempfile::TempDir;
use tikv_sim::{Config, Controls, LockKind, Method, PdVersion, PlantedLock, Verdict};

use crate::process::Rutile;
use crate::support::backend::check;
use crate::support::client::{Client, words};
use crate::support::free_port;
use crate::support::tikv::Cluster;
use crate::support::{in_parallel, trial, wait_for};

type Test = (&'static str, fn(PdVersion) -> Result<()>);

const TESTS: &[Test] = &[
    ("any_foreign_key_is_noticed", any_foreign_key_is_noticed),
    ("the_log_and_a_metric_say_that_nobody_may_be_collecting", declining_is_shown),
    ("a_neighbour_that_arrives_later_is_noticed", a_later_neighbour_is_noticed),
    ("a_collector_that_keeps_more_is_never_replaced", a_patient_collector_is_never_replaced),
    ("a_collector_that_keeps_no_more_is_replaced_when_silent", a_silent_collector_is_replaced),
    ("a_cluster_that_the_first_release_collected_is_taken_over", an_upgrade_goes_on_collecting),
    ("namespaces_take_turns", namespaces_take_turns),
    ("the_longest_life_time_counts", the_longest_life_time_counts),
    ("a_pinned_snapshot_holds_collection_back", a_pinned_snapshot_holds_collection_back),
    ("a_large_database_is_purged_once_the_safe_point_is_past_its_flush", a_flush_is_purged),
    ("no_stops_auto_in_other_namespaces_but_not_yes", no_is_a_veto),
    ("yes_clears_shared_locks_and_passes_raw_bounds", yes_collects_a_shared_cluster),
    ("a_region_without_a_leader_shows_and_delays", a_failing_region_shows),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![trial("safety::gc::life_times_are_read_and_shown", life_times_are_read)];
    for (pd, version) in [("pd_8", PdVersion::V8), ("pd_9", PdVersion::V9)] {
        for &(name, test) in TESTS {
            trials.push(trial(format!("safety::gc::{pd}::{name}"), move || test(version)));
        }
    }
    trials
}

const DAY_MINUTES: u64 = 24 * 60;
/// The start of the keys of TiDB's tables.
const TABLE: &[u8] = b"t\x80\0\0\0\0\0\0\x01_r";

/// A simulated cluster, and the clock of its front ends.
struct Site {
    cluster: Cluster,
    sim: Controls,
    clock: Clock,
}

struct FrontEnd {
    client: Client,
    server: Server,
}

impl Site {
    fn new(pd_version: PdVersion) -> Result<Site> {
        let cluster = Cluster::simulated(Config { pd_version, ..Config::default() })?;
        Ok(Site { sim: cluster.simulator()?.controls(), cluster, clock: Clock::system() })
    }

    fn serve(&self, options: &[&str]) -> Result<FrontEnd> {
        let server = self.cluster.front_end(&self.clock, options)?;
        Ok(FrontEnd { client: Client::connect(server.address())?, server })
    }

    fn pass(&self, minutes: u64) {
        self.sim.advance_clock(Duration::from_secs(60 * minutes));
        self.clock.advance(Duration::from_secs(60 * minutes));
    }

    fn minutes_ago(&self, minutes: u64) -> u64 {
        compose(physical_ms(self.sim.timestamp()) - minutes * 60_000, 0)
    }

    /// Waits until the safe point is no more than `minutes` old, and a minute for the test's pace.
    fn wait_for_round(&self, minutes: u64) -> Result<u64> {
        let least = self.minutes_ago(minutes + 1);
        wait_for("a round", || Ok(Some(self.sim.gc_safe_point()).filter(|point| *point >= least)))
    }

    /// Checks that the front end declines for `cause`, and that collection stays at `point`.
    fn expect_declined(&self, end: &mut FrontEnd, point: u64, cause: &str) -> Result<()> {
        wait_for("it to decline", || {
            let has_declined = end.field("tikv_gc_cause")?.contains(cause);
            ensure!(self.sim.granted_safe_point() == point, "it has moved the safe point");
            Ok(has_declined.then_some(()))
        })?;
        ensure!(
            end.field("tikv_gc_status")? == "declined" && end.field("tikv_gc_declined")? == "1"
        );
        Ok(())
    }

    /// Waits until a step that began after this call has ended, on the only front end that runs.
    fn wait_for_step(&self) -> Result<()> {
        // The second step shows that the first has ended. Each reads the claim once.
        for _ in 0..2 {
            self.sim.reset_trace();
            self.clock.advance(Duration::from_secs(31));
            wait_for("a step", || {
                let calls = self.sim.trace().calls;
                Ok(calls.iter().any(|it| it.call.has_key("Rutile//gc/claim")).then_some(()))
            })?;
        }
        Ok(())
    }
}

impl FrontEnd {
    /// Empty if INFO lacks it.
    fn field(&mut self, name: &str) -> Result<String> {
        let info = self.client.run("INFO storage")?;
        let mut lines = str::from_utf8(info.bytes()?)?.lines();
        Ok(lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or("").into())
    }

    fn wait_for_status(&mut self, status: &str) -> Result<()> {
        wait_for(status, || Ok((self.field("tikv_gc_status")? == status).then_some(())))
    }
}

fn lock(sim: &Controls, kind: LockKind, key: &[u8], start_ts: u64) {
    sim.plant_lock(PlantedLock { kind, key, primary: b"m-primary", start_ts });
}

fn any_foreign_key_is_noticed(pd: PdVersion) -> Result<()> {
    let neighbours: [fn(&Controls); 7] = [
        |sim| sim.plant_commit("mDB:1", 5),
        |sim| sim.plant_commit("App/users", 5),
        |sim| sim.plant_commit("x\0\0\x01in a keyspace", 5),
        |sim| sim.plant_raw_key("raw"),
        |sim| sim.split_at_raw_key("raw"),
        |sim| lock(sim, LockKind::Pessimistic, TABLE, 5),
        |sim| lock(sim, LockKind::Shared, TABLE, 5),
    ];
    let check = |n: usize| {
        let site = Site::new(pd)?;
        ["B", "m", "r", "t", "x"].into_iter().for_each(|key| site.sim.split_at(key));
        neighbours[n](&site.sim);
        site.expect_declined(&mut site.serve(&[])?, 0, "has keys")
    };
    in_parallel(neighbours.len(), |n| check(n).with_context(|| format!("neighbour {n}"))).map(drop)
}

fn declining_is_shown(pd: PdVersion) -> Result<()> {
    let (site, folder) = (Site::new(pd)?, TempDir::new()?);
    let yesterday = site.minutes_ago(DAY_MINUTES);
    site.sim.plant_commit(TABLE, 5);
    site.sim.collect_garbage(yesterday);
    let port = free_port()?;
    let metrics = ["--metrics-port", &port.to_string()];
    let server = Rutile::start(folder.path(), &[&site.cluster.options()[..], &metrics].concat())?;
    let page = wait_for("the metric", || {
        let (mut stream, mut page) = (TcpStream::connect(("127.0.0.1", port))?, String::new());
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
        stream.read_to_string(&mut page)?;
        ensure!(site.sim.granted_safe_point() == yesterday, "it has moved TiDB's safe point");
        Ok(Some(page).filter(|page| page.contains("\nrutile_tikv_gc_declined 1\n")))
    })?;
    let seconds = physical_ms(yesterday) / 1000;
    ensure!(page.contains(&format!("\nrutile_tikv_gc_safe_point_timestamp_seconds {seconds}\n")));
    let log = server.child.log()?;
    ensure!(log.contains("nobody may be collecting old versions"), "{log}");
    Ok(())
}

fn a_later_neighbour_is_noticed(pd: PdVersion) -> Result<()> {
    let site = Site::new(pd)?;
    let mut end = site.serve(&[])?;
    let point = site.wait_for_round(10)?;
    lock(&site.sim, LockKind::Pessimistic, TABLE, site.sim.timestamp());
    site.pass(20);
    site.expect_declined(&mut end, point, "has keys")?;

    site.sim.remove_lock(TABLE);
    site.pass(1);
    site.wait_for_round(10)?;
    end.wait_for_status("collecting")
}

fn a_patient_collector_is_never_replaced(pd: PdVersion) -> Result<()> {
    let site = Site::new(pd)?;
    let yesterday = site.minutes_ago(DAY_MINUTES);
    site.sim.collect_garbage(yesterday);
    site.expect_declined(&mut site.serve(&[])?, yesterday, "safe point")?;
    // By now Rutile's keys are as old as if it had collected, but it remembers that it did not.
    site.pass(7 * DAY_MINUTES);
    let two_days_ago = site.minutes_ago(2 * DAY_MINUTES);
    site.sim.collect_garbage(two_days_ago);
    let mut end = site.serve(&[])?;
    site.expect_declined(&mut end, two_days_ago, "safe point")?;
    site.pass(7 * DAY_MINUTES);
    site.wait_for_step()?;
    site.expect_declined(&mut end, two_days_ago, "safe point")?;

    // One round by request makes the cluster Rutile's again.
    end.client.run("CONFIG SET tikv-gc yes")?;
    site.wait_for_round(10)?;
    end.client.run("CONFIG SET tikv-gc auto")?;
    site.pass(6);
    site.wait_for_round(10).map(drop)
}

fn a_silent_collector_is_replaced(pd: PdVersion) -> Result<()> {
    let site = Site::new(pd)?;
    let mut end = site.serve(&[])?;
    site.wait_for_round(10)?;
    // The other collector has only begun its round.
    let point = site.sim.propose_safe_point(site.minutes_ago(5));
    site.pass(6);
    site.expect_declined(&mut end, point, "safe point")?;
    site.pass(20);
    site.wait_for_step()?;
    site.expect_declined(&mut end, point, "safe point")?;
    site.pass(11);
    site.wait_for_round(10).map(drop)
}

fn an_upgrade_goes_on_collecting(pd: PdVersion) -> Result<()> {
    let site = Site::new(pd)?;
    // What the first release leaves: its keys, and a safe point ten minutes before its last round.
    site.sim.plant_commit("Rutile/old/F", site.sim.timestamp());
    site.pass(1);
    site.sim.collect_garbage(site.minutes_ago(10));
    site.pass(3 * DAY_MINUTES);
    let _end = site.serve(&[])?;
    site.wait_for_round(10).map(drop)
}

fn namespaces_take_turns(pd: PdVersion) -> Result<()> {
    let site = Site::new(pd)?;
    let mut ends = Vec::new();
    for name in ["a", "b", "c"] {
        ends.push(site.serve(&["--namespace", name])?);
    }
    while !ends.is_empty() {
        site.wait_for_round(10)?;
        ends.iter_mut().try_for_each(|end| end.wait_for_status("collecting"))?;
        ends.remove(0);
        site.pass(6);
    }
    Ok(())
}

fn the_longest_life_time_counts(pd: PdVersion) -> Result<()> {
    let site = Site::new(pd)?;
    let two_hours = ["--namespace", "long", "--tikv-gc-life-time", "2h"];
    // It is not the front end that runs its namespace's jobs that wants the two hours.
    let mut first = site.serve(&["--namespace", "long", "--tikv-gc", "no"])?;
    let second = site.serve(&two_hours)?;
    let is_hold = |method| matches!(method, Method::SetGcBarrier | Method::GetGcSafePoint);
    let name = format!("rutile-{}", second.server.address().port());
    site.sim.reset_trace();
    wait_for("the hold", || {
        site.clock.advance(Duration::from_secs(31));
        let calls = site.sim.trace().filter(|call| call.client == name && is_hold(call.method));
        Ok((calls.calls.len() > 1).then_some(()))
    })?;
    first.wait_for_status("off")?;

    // The hold outlasts the front end, as it must through a restart.
    drop((first, second));
    site.pass(30);
    let mut short = site.serve(&["--tikv-gc", "yes"])?;
    short.wait_for_status("collecting")?;
    let point = site.sim.gc_safe_point();
    ensure!(0 < point && point <= site.minutes_ago(120), "two hours of versions are not kept");
    ensure!(short.field("tikv_gc_held_by")?.contains("rutile-long-7200s"));

    let mut long = site.serve(&two_hours)?;
    long.wait_for_status("collecting")?;
    ensure!(site.sim.gc_safe_point() <= site.minutes_ago(120));
    long.client.run("CONFIG SET tikv-gc-life-time 10m")?;
    site.wait_for_round(10).map(drop)
}

fn a_pinned_snapshot_holds_collection_back(pd: PdVersion) -> Result<()> {
    let site = Site::new(pd)?;
    let (client, timeout) = (ClientConfig::new([&site.cluster.pd]), Duration::from_secs(30));
    let options = Options { client, namespace: "exporting".into(), timeout };
    let store = Tikv::connect(options, Clock::system())?;
    let _end = site.serve(&[])?;
    let first = site.wait_for_round(10)?;
    let snapshot = store.pinned_snapshot()?;
    let after = site.sim.timestamp();
    site.pass(25);
    let held = wait_for("a round", || Ok(Some(site.sim.gc_safe_point()).filter(|at| *at > first)))?;
    ensure!(held < after, "the safe point has passed the snapshot");
    drop(snapshot);
    site.pass(6);
    site.wait_for_round(10).map(drop)
}

fn a_flush_is_purged(pd: PdVersion) -> Result<()> {
    const KEYS: usize = 1000;
    let site = Site::new(pd)?;
    let mut end = site.serve(&[])?;
    let fill = Vec::from_iter((0..KEYS).map(|n| words(&format!("SET key:{n} old"))));
    end.client.pipeline(&fill)?;
    site.cluster.spread(&mut end.client, &[0])?;
    let exporter = site.cluster.store(ReadCheck::Adaptive)?;
    let snapshot = exporter.pinned_snapshot()?;
    let flushed = |snapshot: &dyn Snapshot| snapshot.scan(b"K\x01", b"K\x02", usize::MAX);
    let before = flushed(&*snapshot)?;
    end.client.pipeline(&[words("FLUSHALL"), words("SET key:0 new")])?;

    let first = site.sim.gc_safe_point();
    site.pass(25);
    wait_for("a round", || Ok((site.sim.gc_safe_point() > first).then_some(())))?;
    // The second look at the orders shows that the first has ended.
    let order = [site.cluster.key("PK").as_bytes(), &[1]].concat();
    site.sim.reset_trace();
    wait_for("two looks", || {
        let looks =
            site.sim.trace().filter(|it| it.method == Method::BatchGet && it.has_key(&order));
        Ok((looks.calls.len() >= 2).then_some(()))
    })?;
    ensure!(flushed(&*snapshot)? == before, "the export has lost records");
    ensure!(flushed(&*exporter.snapshot()?)?.len() > KEYS, "they are deleted one by one");

    drop(snapshot);
    site.pass(6);
    wait_for("the purge", || Ok((site.sim.contents().keys < 100).then_some(())))?;
    ensure!(end.client.run("GET key:0")?.bytes()? == b"new");
    drop(end);
    check(rutiledb::Config::from_args(site.cluster.options())?)
}

fn no_is_a_veto(pd: PdVersion) -> Result<()> {
    let site = Site::new(pd)?;
    let keeping = |mode| site.serve(&["--namespace", "keeping", "--tikv-gc", mode]);
    let mut keeper = keeping("no")?;
    keeper.wait_for_status("off")?;
    // The veto outlasts the front end, as it must through a restart.
    drop(keeper);
    site.pass(60);
    let mut end = site.serve(&[])?;
    site.expect_declined(&mut end, 0, "\"keeping\" has `tikv-gc no`")?;
    end.client.run("CONFIG SET tikv-gc yes")?;
    site.wait_for_round(10)?;
    end.client.run("CONFIG SET tikv-gc auto")?;
    end.wait_for_status("declined")?;

    keeping("auto")?.wait_for_status("collecting")?;
    site.pass(6);
    let point = site.wait_for_round(10)?;

    // A namespace that has gone for good loses its say after a day.
    keeping("no")?.wait_for_status("off")?;
    site.pass(DAY_MINUTES - 5);
    site.expect_declined(&mut end, point, "keeping")?;
    site.pass(6);
    site.wait_for_round(10).map(drop)
}

fn yes_collects_a_shared_cluster(pd: PdVersion) -> Result<()> {
    let site = Site::new(pd)?;
    lock(&site.sim, LockKind::Shared, TABLE, site.minutes_ago(30));
    lock(&site.sim, LockKind::SharedPessimistic, TABLE, site.minutes_ago(20));
    site.sim.split_at("u");
    site.sim.split_at_raw_key("v-raw");
    lock(&site.sim, LockKind::Put, b"w", site.minutes_ago(25));
    let end = site.serve(&["--tikv-gc", "yes"])?;
    wait_for("a round", || {
        let crashes = site.sim.take_crashes();
        ensure!(crashes.is_empty(), "TiKV would crash on {crashes:?}");
        Ok((site.sim.gc_safe_point() > 0).then_some(()))
    })?;
    drop(end);
    ensure!(site.sim.contents().locks == 0, "old locks are left");
    Ok(())
}

fn a_failing_region_shows(pd: PdVersion) -> Result<()> {
    let site = Site::new(pd)?;
    ["a", "b", "c"].into_iter().for_each(|key| site.sim.split_at(key));
    let (start_ts, kind) = (site.minutes_ago(30), LockKind::Put);
    for key in [b"a", b"b", b"c"] {
        site.sim.plant_lock(PlantedLock { kind, key, primary: key, start_ts });
    }
    site.sim.set_hook(|call| if call.has_key("a") { Verdict::busy() } else { Verdict::Pass });
    let mut end = site.serve(&["--tikv-gc", "yes", "--tikv-timeout", "3"])?;
    wait_for("the other regions", || Ok((site.sim.contents().locks == 1).then_some(())))?;
    end.wait_for_status("stuck")?;
    ensure!(end.field("tikv_gc_stuck")? == "1" && end.field("tikv_gc_ranges_left")? == "1");
    ensure!(end.field("tikv_gc_cause")?.contains("in region"));
    ensure!(site.sim.gc_safe_point() == 0, "the safe point has passed a lock");

    site.sim.clear_hook();
    site.sim.reset_trace();
    site.pass(1);
    end.wait_for_status("collecting")?;
    ensure!(site.sim.gc_safe_point() > start_ts && end.field("tikv_gc_rounds")? == "1");
    let scans = site.sim.trace().filter(|call| call.method == Method::ScanLock).calls;
    ensure!(scans.iter().all(|scan| scan.call.has_key("a")), "it began again from the start");
    Ok(())
}

fn life_times_are_read() -> Result<()> {
    let site = Site::new(PdVersion::V8)?;
    let mut end = site.serve(&[])?;
    let get = |client: &mut Client, name: &str| {
        let reply = client.run(&format!("CONFIG GET {name}"))?;
        anyhow::Ok(String::from_utf8(reply.items()?.get(1).context("no option")?.bytes()?.into())?)
    };
    ensure!(get(&mut end.client, "tikv-gc")? == "auto");
    ensure!(get(&mut end.client, "tikv-gc-life-time")? == "10m");
    let forms =
        [("601", "601s"), ("10m0s", "10m"), ("1h30m", "90m"), ("24H", "1d"), ("365d", "365d")];
    for (given, shown) in forms {
        end.client.run(&format!("CONFIG SET tikv-gc-life-time {given}"))?;
        ensure!(get(&mut end.client, "tikv-gc-life-time")? == shown, "{given}");
    }
    let huge = "18446744073709551615d1d";
    for refused in ["599", "9m59s", "366d", "-10m", "1.5h", "h", "1h30", "600000ms", "1é", huge] {
        let reply = end.client.call(words(&format!("CONFIG SET tikv-gc-life-time {refused}")))?;
        ensure!(reply.is_error(), "{refused} was accepted");
    }
    Ok(())
}
