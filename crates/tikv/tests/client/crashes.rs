//! A client that dies or stalls in the middle of a commit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rutile_tikv::CommitError;
use tikv_sim::{Gate, Method, Verdict};

use crate::harness::*;

/// Lets a commit make the writes in `served`, a bit for each of the first six in order of phase and
/// region. Then checks what another client finds, and returns whether the commit took effect.
async fn die_after(protocol: Protocol, pessimistic: bool, served: u32) -> bool {
    let scene = format!("{protocol:?}, pessimistic: {pessimistic}, served: {served:06b}");
    // The clock moves only when told, so the locks must expire by the time that is promised.
    let config = tikv_sim::Config::default().with_clock(|| 1_700_000_000_000);
    let cluster = Cluster::simulated_with(config, SPLITS);
    let (victim, heir) = (cluster.client("victim").await, cluster.client("heir").await);
    let keys = protocol.keys(&cluster);
    let (never, stalled) = (Gate::new(), Arc::new(AtomicBool::new(false)));
    let stall = stalled.clone();
    cluster.sim().set_hook(move |call| {
        let phase = match call.method {
            Method::Prewrite if call.client == "victim" => 0,
            Method::Commit if call.client == "victim" => 3,
            _ => return Verdict::Pass,
        };
        if served >> (phase + call.keys[0][0] - b'a') & 1 == 1 {
            return Verdict::Pass;
        }
        stall.store(true, SeqCst);
        Verdict::Hold(never.clone())
    });
    let (writer, locked, writes) = (victim.clone(), keys.clone(), puts(&keys, 1));
    let commit = tokio::spawn(async move {
        let result = match pessimistic {
            true => writer.lock(locked, eventually()).await?.commit(writes, eventually()).await,
            false => try_write(&writer, writes).await,
        };
        result.map(drop)
    });
    until(|| stalled.load(SeqCst) || commit.is_finished()).await;
    let prewrites = if protocol == Protocol::OnePhase { 1 } else { 3 };
    until(|| cluster.sim().counts().of(Method::Prewrite) >= prewrites).await;
    cluster.sim().cut_off("victim");

    // The victim counts real time into its locks' lifetime, which this clock has not.
    let acknowledged = commit.is_finished() && commit.await.is_ok_and(|result| result.is_ok());
    cluster.sim().advance_clock(LOCK_EXPIRY + Duration::from_secs(1));
    let found = numbers(&heir, &keys).await;
    assert_eq!(found, vec![found[0]; keys.len()], "{scene}");
    assert!(found[0] == 1 || !acknowledged, "{scene}");
    while let Err(error) = try_write(&heir, puts(&keys, 2)).await {
        assert!(matches!(error, CommitError::Conflict { .. }), "{scene}: {error}");
        assert!(heir.stats().lock_waits < 100, "{scene}: the keys stay locked");
    }
    assert_eq!(numbers(&heir, &keys).await, vec![2; keys.len()], "{scene}");
    found[0] == 1
}

async fn die_at_every_step(protocol: Protocol, commit_point: u32) {
    let prewriting = 0..0b111;
    let committing = (0..0b111).map(|commits| commits << 3 | 0b111);
    let steps: Vec<u32> = match protocol {
        Protocol::OnePhase => vec![0, 1],
        Protocol::Async => prewriting.chain(committing).collect(),
        // The other keys are committed only after the primary.
        Protocol::TwoPhase => prewriting.chain([0o07, 0o17, 0o37, 0o57]).collect(),
    };
    for served in steps {
        for pessimistic in [false, true] {
            let expected = served & commit_point == commit_point;
            let applied = die_after(protocol, pessimistic, served).await;
            assert_eq!(applied, expected, "pessimistic: {pessimistic}, served: {served:06b}");
        }
    }
}

#[tokio::test]
async fn a_dead_one_phase_commit_is_all_or_nothing() {
    die_at_every_step(Protocol::OnePhase, 0b1).await;
}

#[tokio::test]
async fn a_dead_async_commit_is_all_or_nothing() {
    die_at_every_step(Protocol::Async, 0b111).await;
}

#[tokio::test]
async fn a_dead_two_phase_commit_is_all_or_nothing() {
    die_at_every_step(Protocol::TwoPhase, 0b1111).await;
}

#[tokio::test]
async fn heartbeats_keep_a_slow_commit_alive_but_not_beyond_its_client() {
    let cluster = Cluster::simulated(SPLITS);
    let (slow, other) = (cluster.client("slow").await, cluster.client("other").await);
    let keys = Protocol::TwoPhase.keys(&cluster);
    let never = Gate::new();
    cluster.sim().set_hook(move |call| match is(call, Method::Prewrite, "c") {
        true => Verdict::Hold(never.clone()),
        false => Verdict::Pass,
    });
    let (writer, writes) = (slow.clone(), puts(&keys, 1));
    tokio::spawn(async move { try_write(&writer, writes).await });
    until(|| cluster.sim().contents().locks == 2).await;

    cluster.sim().advance_clock(Duration::from_secs(60));
    now(&slow).await;
    // The first of these may have been prepared before the clock moved.
    let beats = cluster.sim().counts().of(Method::TxnHeartBeat);
    until(|| cluster.sim().counts().of(Method::TxnHeartBeat) >= beats + 2).await;
    assert!(other.commit(now(&other).await, puts(&keys[1..2], 2), briefly()).await.is_err());
    assert_eq!(other.stats().resolved_locks, 0);

    cluster.sim().cut_off("slow");
    cluster.sim().advance_clock(LOCK_EXPIRY);
    let heir = cluster.client("heir").await;
    set(&heir, &keys[..2], 2).await;
    assert_eq!(heir.stats().lock_waits, 0);
}

#[tokio::test]
async fn a_commit_that_was_taken_for_dead_reports_a_conflict() {
    let cluster = Cluster::simulated(SPLITS);
    let (slow, other) = (cluster.client("slow").await, cluster.client("other").await);
    let keys = Protocol::TwoPhase.keys(&cluster);
    let gate = Gate::new();
    let held = gate.clone();
    cluster.sim().set_hook(move |call| match call.method {
        Method::Commit | Method::TxnHeartBeat => Verdict::Hold(held.clone()),
        _ => Verdict::Pass,
    });
    let (result, ()) = tokio::join!(try_write(&slow, puts(&keys, 1)), async {
        until(|| cluster.sim().counts().of(Method::Commit) > 0).await;
        cluster.sim().advance_clock(Duration::from_secs(60));
        assert_eq!(numbers(&other, &keys[1..2]).await, [0]);
        gate.open();
    });
    assert_conflict(result);
    slow.drain(eventually()).await.unwrap();
    assert_eq!(cluster.sim().contents().locks, 0);
}

#[tokio::test]
async fn dropping_the_future_does_not_cancel_a_commit() {
    let cluster = Cluster::simulated(SPLITS);
    let client = cluster.client("one").await;
    let keys = Protocol::TwoPhase.keys(&cluster);
    let gate = Gate::new();
    cluster.sim().once(|call| is(call, Method::Prewrite, "b"), Verdict::Hold(gate.clone()));
    tokio::select! {
        result = try_write(&client, puts(&keys, 1)) => panic!("not held: {result:?}"),
        () = gate.reached() => gate.open(),
    }
    client.drain(eventually()).await.unwrap();
    assert_eq!(cluster.sim().contents().locks, 0);
    assert_eq!(numbers(&client, &keys).await, vec![1; keys.len()]);
}
