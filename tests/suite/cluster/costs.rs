//! Round trips and Raft writes, counted at the simulator.

use std::time::Duration;

use anyhow::{Result, ensure};
use tikv_sim::{Call, Config, Method};

use super::{Test, serve};
use crate::support::client::{Client, Command, words};
use crate::support::in_parallel;
use crate::support::tikv::Cluster;

pub const TESTS: &[Test] = &[
    ("costs::round_trips_are_few_and_shared", round_trips_are_few_and_shared),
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

fn round_trips_are_few_and_shared() -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    // The older front end runs the background jobs. Once it is cut off, the newer one is alone on
    // the wire until its lease runs out, which on a clock that stands still it never does.
    let clock = rutiledb::Clock::manual(1_800_000_000_000);
    let older = cluster.front_end(&clock, &["--tikv-timeout", "1"])?;
    let server = cluster.front_end(&clock, &[])?;
    let mut client = Client::connect(server.address())?;
    cluster.simulator()?.cut_off(&format!("rutile-{}", older.address().port()));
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
        let counted = cost(&cluster, &mut client, &commands, expected.0)?;
        ensure!(
            counted == expected,
            "{what}: (round trips, Raft writes) are {counted:?}, not {expected:?}"
        );
    }
    cluster.simulator()?.reconnect(&format!("rutile-{}", older.address().port()));
    Ok(())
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
