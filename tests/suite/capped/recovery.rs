//! Passes and stored options in real processes, and on a cluster that a test controls.

use std::time::Duration;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rustix::process::Signal;
use rutiledb::Clock;
use tempfile::TempDir;
use tikv_sim::{Config, Health};

use super::{Info, fill_sets, filling};
use crate::process::Rutile;
use crate::support::client::{Client, words};
use crate::support::reply::Reply;
use crate::support::tikv::Cluster;
use crate::support::{trial, wait_for};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("capped::embedded::a_killed_pass_resumes", || a_killed_pass_resumes(None)),
        trial("capped::tikv::a_killed_pass_resumes", || {
            a_killed_pass_resumes(Some(&Cluster::simulated(Config::default())?))
        }),
        trial("capped::tikv::another_front_end_takes_a_pass_over", another_takes_over),
        trial("capped::embedded::a_pass_ends_in_a_compaction", a_pass_ends_in_a_compaction),
        trial("capped::tikv::a_pass_ends_in_a_gc_round", a_pass_ends_in_a_gc_round),
        trial("capped::embedded::a_stored_option_that_differs_is_logged", a_difference_is_logged),
        trial("capped::tikv::other_options_need_no_cluster", other_options_need_no_cluster),
    ]
}

const SETS: i64 = 400;
/// Enough for a set to have records of its own, before a trim and after.
const MEMBERS: i64 = 150;
const KEPT: i64 = 99;
/// Longer than a front end's lease, and than its locks live.
const LEASE: Duration = Duration::from_secs(30);
const RECLAIMING: &str = "CONFIG SET zset-auto-del-threshold 100 zset-compact-del-num 1";

/// Checks that each set is whole or fully trimmed, and that the status agrees. Returns that.
fn check_sets(client: &mut Client) -> Result<Info> {
    let mut commands = vec![words("INFO zset")];
    for n in 0..SETS {
        let reads = ["ZRANGE set:# 0 -1", "ZMSCORE set:# m1 m51 m52", "ZCARD set:#"];
        commands.extend(reads.map(|line| words(&line.replace('#', &n.to_string()))));
    }
    let replies = client.transaction(&commands)?;
    let (info, mut trimmed) = (Info::of(&replies.items()?[0])?, 0);
    for [members, scores, size] in replies.items()?[1..].as_chunks().0 {
        let size = size.integer()?;
        ensure!(size == MEMBERS || size == KEPT, "a set has {size} members");
        let kept = MEMBERS - size + 1..=MEMBERS;
        let score = |n| if kept.contains(&n) { Reply::bulk(n.to_string()) } else { Reply::Nil };
        ensure!(scores.items()? == [1i64, 51, 52].map(score), "a set of {size} has {scores}");
        ensure!(*members == Reply::Array(kept.map(|n| Reply::bulk(format!("m{n}"))).collect()));
        trimmed += i64::from(size == KEPT);
    }
    let counted = info.number("current_del_keys_num") + info.number("last_del_keys_num");
    ensure!(counted == trimmed, "{trimmed} sets are trimmed, but the status is {info:?}");
    Ok(info)
}

fn wait_for_progress(client: &mut Client) -> Result<()> {
    let trimmed = |info: &Info| info.number("current_del_keys_num");
    let before = trimmed(&Info::read(client)?);
    Info::when(client, "further trims", |info| trimmed(info) > before + 1).map(drop)
}

fn kill(mut server: Rutile, cluster: Option<&Cluster>) -> Result<()> {
    server.child.signal(Signal::KILL)?;
    server.child.wait_for_exit()?;
    cluster.map_or(Ok(()), |cluster| cluster.simulator().map(|pd| pd.advance_clock(LEASE)))
}

fn a_killed_pass_resumes(cluster: Option<&Cluster>) -> Result<()> {
    let (folder, options) = (TempDir::new()?, cluster.map_or(Vec::new(), |c| c.options().into()));
    let mut server = Rutile::start(folder.path(), &options)?;
    let mut client = server.connect()?;
    fill_sets(&mut client, SETS, MEMBERS)?;
    client.run("CONFIG SET zset-auto-del-cron-speed-factor 30 zset-auto-del-scan-round-num 5")?;
    client.run("CONFIG SET zset-auto-del-threshold 100 zset-auto-del-interval 24")?;
    for _ in 0..3 {
        wait_for_progress(&mut client)?;
        kill(server, cluster)?;
        server = Rutile::start(folder.path(), &options)?;
        client = server.connect()?;
        ensure!(check_sets(&mut client)?.task() == "CRON_TASK");
    }
    client.run("CONFIG SET zset-auto-del-cron-speed-factor 0")?;
    Info::when_idle(&mut client)?;
    // A pass that had started over would have found fewer sets to trim, or counted some twice.
    check_sets(&mut client)?.expect_totals([SETS, SETS, SETS * (MEMBERS - KEPT)])
}

fn another_takes_over() -> Result<()> {
    let (cluster, folder) = (Cluster::simulated(Config::default())?, TempDir::new()?);
    let victim = Rutile::start(folder.path(), &cluster.options())?;
    let survivor = cluster.front_end(&Clock::system(), &[])?;
    let mut client = Client::connect(survivor.address())?;
    fill_sets(&mut client, SETS, MEMBERS)?;
    client.run(&format!("ZCAP SET set:* {KEPT}"))?;
    client.run("ZSETAUTODEL 0 30")?;
    wait_for_progress(&mut client)?;
    ensure!(client.info("runs_background_jobs")? == 0);

    kill(victim, Some(&cluster))?;
    wait_for_progress(&mut client)?;
    let info = check_sets(&mut client)?;
    ensure!(info.task() == "MANUAL_TASK" && client.info("runs_background_jobs")? == 1, "{info:?}");
    ensure!(info.number("current_all_keys_num") == info.number("current_del_keys_num"));
    Ok(())
}

/// Runs a pass that trims the only set, and returns whether it asked for space to be reclaimed.
fn pass_reclaims(client: &mut Client) -> Result<bool> {
    client.call(filling("feed", MEMBERS))?;
    client.run("ZSETAUTODEL 0 0")?;
    Ok(Info::when_idle(client)?.0["last_compact_zset_db"] == "yes")
}

fn a_pass_ends_in_a_compaction() -> Result<()> {
    let folder = TempDir::new()?;
    let mut server = Rutile::start(folder.path(), &[])?;
    let mut client = server.connect()?;
    client.run(RECLAIMING)?;
    ensure!(pass_reclaims(&mut client)?);
    server.child.wait_for_log("compacted ").map(drop)
}

fn a_pass_ends_in_a_gc_round() -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    // The regular rounds go by this clock, so there is only the first.
    let server = cluster.front_end(&Clock::manual(1_800_000_000_000), &[])?;
    let (simulator, mut client) = (cluster.simulator()?, Client::connect(server.address())?);
    let first = wait_for("a round", || Ok(Some(simulator.gc_safe_point()).filter(|at| *at > 0)))?;
    simulator.advance_clock(Duration::from_secs(5));
    client.run(&format!("{RECLAIMING} tikv-gc no"))?;
    ensure!(!pass_reclaims(&mut client)? && simulator.gc_safe_point() == first);
    client.run("CONFIG SET tikv-gc yes")?;
    ensure!(pass_reclaims(&mut client)?);
    wait_for("another round", || Ok((simulator.gc_safe_point() > first).then_some(())))
}

fn a_difference_is_logged() -> Result<()> {
    const WARNING: &str =
        "`zset-auto-del-num` is \"9\", as stored by CONFIG SET, and not this server's \"7\"";
    let (folder, options) = (TempDir::new()?, ["--zset-auto-del-num", "7"]);
    let server = Rutile::start(folder.path(), &options)?;
    server.connect()?.run("CONFIG SET zset-auto-del-num 9 zset-auto-del-interval 0")?;
    ensure!(server.child.log()?.contains(WARNING));
    kill(server, None)?;
    let log = Rutile::start(folder.path(), &options)?.child.log()?;
    ensure!(log.contains(WARNING) && !log.contains("zset-auto-del-interval"), "{log}");
    Ok(())
}

fn other_options_need_no_cluster() -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    let server = cluster.front_end(&Clock::system(), &["--tikv-timeout", "1"])?;
    let mut client = Client::connect(server.address())?;
    cluster.simulator()?.set_pd(Health::Down);
    client.run("CONFIG SET maxclients 50")?;
    for line in ["CONFIG SET maxclients 60 zset-auto-del-num 2", "CONFIG GET zset-*"] {
        let reply = client.call(words(line))?;
        ensure!(reply.to_string().contains("TiKV is unavailable"), "{line} gave {reply}");
    }
    ensure!(client.run("CONFIG GET maxclients")?.items()?[1].integer()? == 50);
    cluster.simulator()?.set_pd(Health::Up);
    Ok(())
}
