//! Round trips and Raft writes, counted at the simulator.

use std::time::Duration;

use anyhow::{Result, ensure};
use tikv_sim::{Call, Config, Method};

use super::{Test, serve};
use crate::support::client::{Client, Command, words};
use crate::support::tikv::Cluster;
use crate::support::{in_parallel, scaled, wait_for};

pub const TESTS: &[Test] = &[
    ("costs::round_trips_are_few_and_shared", || undisturbed(round_trips_are_few_and_shared)),
    ("costs::a_rank_takes_a_round_trip_for_each_level", || undisturbed(a_rank_is_cheap)),
    ("costs::bits_and_places_read_only_what_they_need", || undisturbed(parts_are_cheap)),
    ("costs::scripts_pay_for_their_reads_only", || undisturbed(scripts_pay_for_their_reads_only)),
    ("costs::reads_that_depend_on_reads_are_shared", || undisturbed(dependent_reads_are_shared)),
    ("costs::all_regions_are_reached_in_one_round", || undisturbed(all_regions_in_one_round)),
    ("costs::a_pipeline_of_large_values_shares_its_commits", large_values_share_commits),
    ("costs::a_hot_key_shares_its_commits", a_hot_key_shares_its_commits),
];

/// Long enough for parallel requests to overlap on a busy machine.
const LATENCY: Duration = Duration::from_millis(15);
/// Background jobs make calls too, which can only lengthen a trace. The shortest is without them.
const MOST_TRIALS: usize = 40;

/// Sends `commands` until they take at most `limit` sequential round trips, and returns those
/// and the sequential Raft writes before the reply.
fn cost(
    cluster: &Cluster,
    client: &mut Client,
    commands: &[Command],
    limit: usize,
) -> Result<(usize, usize)> {
    let (simulator, mut best) = (cluster.simulator()?, (usize::MAX, 0));
    for _ in 0..MOST_TRIALS {
        // Lets the clean-up of the last commit finish.
        std::thread::sleep(4 * LATENCY);
        simulator.reset_trace();
        let replies = client.pipeline(commands)?;
        // Commit requests follow the reply when the prewrites have decided the outcome.
        let mut trace = simulator.trace();
        trace
            .calls
            .retain(|traced| traced.replied.is_some() || traced.call.method != Method::Commit);
        ensure!(!replies.iter().any(|reply| reply.is_error()), "{replies:?}");
        let round_trips = trace.sequential_round_trips();
        let is_write = |call: &Call| matches!(call.method, Method::Prewrite | Method::Commit);
        best = best.min((round_trips, trace.filter(is_write).sequential_round_trips()));
        if best.0 <= limit {
            break;
        }
    }
    Ok(best)
}

/// Runs `test` with a client of a front end that has no background jobs to make calls for.
fn undisturbed(test: fn(&Cluster, &mut Client) -> Result<()>) -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    // The older front end has the jobs. It is cut off, and its lease lasts for as long as the clock
    // stands still.
    let clock = rutiledb::Clock::manual(1_800_000_000_000);
    let older = cluster.front_end(&clock, &["--tikv-timeout", "1"])?;
    let server = cluster.front_end(&clock, &[])?;
    let name = format!("rutile-{}", older.address().port());
    cluster.simulator()?.cut_off(&name);
    let result = test(&cluster, &mut Client::connect(server.address())?);
    cluster.simulator()?.reconnect(&name);
    result
}

fn round_trips_are_few_and_shared(cluster: &Cluster, client: &mut Client) -> Result<()> {
    let each = |line: &str| {
        (0..100).map(|n| words(&line.replace('#', &n.to_string()))).collect::<Vec<_>>()
    };
    client.pipeline(&each("HSET big field:# a-value-that-is-long-enough"))?;
    cluster.simulator()?.set_latency(LATENCY);

    let in_multi =
        [vec![words("MULTI")], each("HINCRBY big count:# 1"), vec![words("EXEC")]].concat();
    for (what, commands, expected) in [
        ("GET", vec![words("GET key")], (2, 0)),
        ("SET", vec![words("SET key value")], (4, 1)),
        ("100 SETs", each("SET key:# value"), (4, 1)),
        ("100 GETs", each("GET key:#"), (2, 0)),
        ("100 HGETs of a large hash", each("HGET big field:#"), (3, 0)),
        ("100 HINCRBYs in MULTI", in_multi, (5, 1)),
    ] {
        let counted = cost(cluster, client, &commands, expected.0)?;
        ensure!(
            counted == expected,
            "{what}: (round trips, Raft writes) are {counted:?}, not {expected:?}"
        );
    }
    Ok(())
}

/// A front end keeps no pages between transactions, so every ZRANK is cold.
fn a_rank_is_cheap(cluster: &Cluster, client: &mut Client) -> Result<()> {
    let (members, limit) = (scaled(20_000, 1_000_000), scaled(6, 8));
    for first in (0..members).step_by(1000) {
        let pairs: String = (first..first + 1000).map(|n| format!(" {n} member:{n}")).collect();
        client.run(&format!("ZADD board{pairs}"))?;
    }
    cluster.simulator()?.set_latency(LATENCY);
    for rank in [0, members / 3, members - 1] {
        let line = format!("ZRANK board member:{rank}");
        ensure!(client.run(&line)?.integer()? == rank as i64);
        let (round_trips, _) = cost(cluster, client, &[words(&line)], limit)?;
        println!("{line} among {members}: {round_trips} round trips");
        ensure!(round_trips <= limit, "{line} took {round_trips} round trips");
    }
    Ok(())
}

/// Each limit is far below what reading the whole value, or its parts one by one, would take.
fn parts_are_cheap(cluster: &Cluster, client: &mut Client) -> Result<()> {
    let each = |count: usize, part: fn(usize) -> String| (0..count).map(part).collect::<String>();
    client.run("CONFIG SET hll-sparse-max-bytes 0")?;
    client.pipeline(&(0..30).map(|n| words(&format!("PFADD day:{n} {n}"))).collect::<Vec<_>>())?;
    client.run("SETBIT bits 4294967295 1")?;
    let grid = each(10_000, |n| format!(" {} {} place:{n}", n / 100, (n % 100) as f64 / 2.0));
    client.run(&format!("GEOADD places{grid}"))?;
    cluster.simulator()?.set_latency(LATENCY);
    for (line, limit) in [
        ("GETBIT bits 4294967295".to_owned(), 3),
        ("BITFIELD bits INCRBY u8 4000000000 1".to_owned(), 5),
        ("BITPOS bits 0".to_owned(), 3),
        (format!("BITFIELD_RO bits{}", each(30, |n| format!(" GET u8 #{}", n * 100_000))), 3),
        (format!("PFCOUNT{}", each(30, |n| format!(" day:{n}"))), 3),
        ("GEOSEARCH places FROMLONLAT 45 21.3 BYRADIUS 100 km".to_owned(), 5),
    ] {
        let (round_trips, _) = cost(cluster, client, &[words(&line)], limit)?;
        ensure!(round_trips <= limit, "{line} took {round_trips} round trips");
    }
    Ok(())
}

/// Beyond a timestamp and the catalog, nothing is read to find a script or function.
fn scripts_pay_for_their_reads_only(cluster: &Cluster, client: &mut Client) -> Result<()> {
    const FOLLOW: &str = "local at = ARGV[1] for _ = 1, ARGV[2] do at = redis.call('GET', at) end";
    let follow = |first: usize, reads: usize| {
        [vec!["EVAL".into(), FOLLOW.into()], words(&format!("0 {first} {reads}"))].concat()
    };
    client.pipeline(&(0..500).map(|n| words(&format!("SET {n} {}", n + 1))).collect::<Vec<_>>())?;
    let library = "#!lua name=empty\nredis.register_function('empty', function() end)";
    client.pipeline(&[[words("FUNCTION LOAD"), vec![library.into()]].concat()])?;
    cluster.simulator()?.set_latency(LATENCY);
    for (what, commands, limit) in [
        ("a script", vec![follow(0, 0)], 2),
        ("a function", vec![words("FCALL empty 0")], 2),
        ("25 dependent reads", vec![follow(0, 25)], 27),
        ("20 scripts of 6 dependent reads", (0..20).map(|n| follow(n * 25, 6)).collect(), 8),
    ] {
        let (round_trips, _) = cost(cluster, client, &commands, limit)?;
        ensure!(round_trips <= limit, "{what} took {round_trips} round trips");
    }
    Ok(())
}

/// Each limit is a few more than one such command takes.
fn dependent_reads_are_shared(cluster: &Cluster, client: &mut Client) -> Result<()> {
    const JOB: &str = "local key = KEYS[1] .. redis.call('INCR', KEYS[1]) \
        redis.call('HSET', key, 'a', 1) redis.call('LPUSH', KEYS[2], key)";
    let each = |count: usize, line: &str| {
        Vec::from_iter((0..count).map(|n| words(&line.replace('#', &n.to_string()))))
    };
    client.pipeline(&each(50, &format!("HSET hash:# a {0} b {0}", "v".repeat(600))))?;
    client.pipeline(&each(5000, "SADD deck #"))?;
    let digest = client.call([words("SCRIPT LOAD"), vec![JOB.into()]].concat())?;
    let job = format!("EVALSHA {} 2 id queue", str::from_utf8(digest.bytes()?)?);
    client.run(&job)?;
    cluster.simulator()?.set_latency(LATENCY);
    for (what, commands, limit) in [
        ("50 HGETALLs", each(50, "HGETALL hash:#"), 3),
        ("50 SPOPs", each(50, "SPOP deck"), 6),
        (
            "300 ZADDs to a new key",
            [each(1, "DEL new"), each(300, "ZADD new # member:#")].concat(),
            6,
        ),
        ("50 scripts that derive a key", each(50, &job), 7),
    ] {
        let (round_trips, _) = cost(cluster, client, &commands, limit)?;
        println!("{what}: {round_trips} round trips");
        ensure!(round_trips <= limit, "{what} took {round_trips} round trips");
    }
    Ok(())
}

/// Too many keys for an async commit, so the primary is committed before the reply.
fn all_regions_in_one_round(cluster: &Cluster, client: &mut Client) -> Result<()> {
    for slot in (0..rutile_data::SLOTS).step_by(128) {
        cluster.simulator()?.split_at(cluster.slot_key(0, slot));
    }
    let commands = Vec::from_iter((0..300).map(|n| words(&format!("SET key:{n} 1"))));
    client.pipeline(&commands)?;
    cluster.simulator()?.set_latency(8 * LATENCY);
    let counted = cost(cluster, client, &commands, 6)?;
    ensure!(counted == (6, 2), "(round trips, Raft writes) are {counted:?}");
    Ok(())
}

/// The pipeline is far longer than one read. A busy machine can make a gap in it, so the best try counts.
fn large_values_share_commits() -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    let (_server, mut client) = serve(&cluster, &[])?;
    let value = "v".repeat(10_000);
    let commands = Vec::from_iter((0..100).map(|n| words(&format!("SET key:{n} {value}"))));
    wait_for("the pipeline to be one commit", || {
        let before = client.info("total_commits")?;
        client.pipeline(&commands)?;
        Ok((client.info("total_commits")? == before + 1).then_some(()))
    })
}

/// One client needs a commit for each increment. Many clients must not.
fn a_hot_key_shares_its_commits() -> Result<()> {
    let cluster = Cluster::simulated(Config { latency: LATENCY, ..Config::default() })?;
    let (server, mut client) = serve(&cluster, &[])?;
    in_parallel(50, |_| {
        let mut client = Client::connect(server.address())?;
        (0..20).try_for_each(|_| client.run("INCR hot")?.integer().map(drop))
    })?;
    ensure!(client.run("GET hot")?.integer()? == 1000);
    let commits = client.info("total_commits")?;
    ensure!(commits <= 100, "1000 increments took {commits} commits");
    ensure!(client.info("total_commit_conflicts")? == 0, "a front end conflicted with itself");
    Ok(())
}
