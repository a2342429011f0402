//! Lost, late and repeated messages. Whatever a commit then reports must be true.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rutile_tikv::CommitError;
use tikv_sim::{Gate, Method, Verdict};

use crate::harness::*;
use crate::raw::two_phase;

/// Long enough for a busy machine to settle a commit in the last quarter.
fn time_to_settle() -> Instant {
    Instant::now() + Duration::from_secs(4)
}

#[tokio::test]
async fn one_lost_message_changes_nothing() {
    let faults = [
        Verdict::DropRequest,
        Verdict::DropReply,
        Verdict::Undetermined,
        Verdict::busy(),
        Verdict::TimeOut,
    ];
    for protocol in Protocol::ALL {
        for method in [Method::Prewrite, Method::Commit] {
            for fault in &faults {
                let cluster = Cluster::simulated(SPLITS);
                let client = cluster.client("one").await;
                let keys = protocol.keys(&cluster);
                cluster.sim().once(move |call| is(call, method, "a"), fault.clone());
                let commit_ts = set(&client, &keys, 1).await;
                assert_eq!(cluster.sim().contents().locks, 0, "{protocol:?} {method:?} {fault:?}");
                assert_written_at(&client, &keys, 1, commit_ts).await;
            }
        }
    }
}

#[tokio::test]
async fn a_lost_one_phase_reply_survives_a_split_and_a_later_write() {
    // After the split, the smaller transaction goes on by async commit and the larger in two phases.
    for shape in [Protocol::Async, Protocol::TwoPhase] {
        let cluster = Cluster::simulated(&[]);
        let (client, other) =
            (cluster.impatient_client("one").await, cluster.client("other").await);
        let keys = shape.keys(&cluster);
        let (retry, mut first) = (Gate::new(), true);
        let held = retry.clone();
        cluster.sim().set_hook(move |call| match call.method {
            Method::Prewrite if std::mem::take(&mut first) => Verdict::DropReply,
            Method::Prewrite if call.client == "one" => Verdict::Hold(held.clone()),
            _ => Verdict::Pass,
        });
        let (result, ()) = tokio::join!(try_write(&client, puts(&keys, 1)), async {
            retry.reached().await;
            until(|| cluster.sim().contents().keys > 0).await;
            cluster.sim().split_at("b");
            set(&other, &keys, 2).await;
            retry.open();
        });
        assert_written_at(&other, &keys, 1, result.unwrap()).await;
        assert_eq!(numbers(&other, &keys).await, vec![2; keys.len()]);
    }
}

#[tokio::test]
async fn late_copies_of_a_commits_requests_apply_nothing_twice() {
    for protocol in Protocol::ALL {
        let cluster = Cluster::simulated(SPLITS);
        let client = cluster.client("one").await;
        let keys = protocol.keys(&cluster);
        let gate = Gate::new();
        let late = gate.clone();
        cluster.sim().set_hook(move |call| match call.store {
            Some(_) => Verdict::Duplicate(late.clone()),
            None => Verdict::Pass,
        });
        set(&client, &keys, 1).await;
        cluster.sim().clear_hook();
        set(&client, &keys, 2).await;
        gate.drain().await;
        assert_eq!(numbers(&client, &keys).await, vec![2; keys.len()]);
    }
}

#[tokio::test]
async fn a_commit_that_never_hears_back_asks_what_became_of_it() {
    let cases = [
        (Protocol::OnePhase, Method::Prewrite),
        (Protocol::Async, Method::Prewrite),
        (Protocol::TwoPhase, Method::Commit),
    ];
    join_all(cases.map(|(protocol, method)| async move {
        let cluster = Cluster::simulated(SPLITS);
        let client = cluster.client("one").await;
        let keys = protocol.keys(&cluster);
        cluster.sim().set_hook(move |call| match is(call, method, "a") {
            true => Verdict::DropReply,
            false => Verdict::Pass,
        });
        let result = client.commit(now(&client).await, puts(&keys, 1), time_to_settle()).await;
        assert_written_at(&cluster.client("other").await, &keys, 1, result.unwrap()).await;
    }))
    .await;
}

#[tokio::test]
async fn a_request_that_arrives_after_its_commit_was_reported_failed_is_refused() {
    let cases = [
        (Protocol::OnePhase, Method::Prewrite, "a"),
        (Protocol::Async, Method::Prewrite, "a"),
        (Protocol::Async, Method::Prewrite, "c"),
        (Protocol::TwoPhase, Method::Prewrite, "c"),
        (Protocol::TwoPhase, Method::Commit, "a"),
    ];
    join_all(cases.map(|(protocol, method, key)| async move {
        let cluster = Cluster::simulated(SPLITS);
        let client = cluster.client("one").await;
        let keys = protocol.keys(&cluster);
        let gate = Gate::new();
        let held = gate.clone();
        // Rollbacks are lost, so that only what came before the answer protects it.
        cluster.sim().set_hook(move |call| match call.method {
            _ if is(call, method, key) => Verdict::Hold(held.clone()),
            Method::BatchRollback => Verdict::DropRequest,
            _ => Verdict::Pass,
        });
        let result = client.commit(now(&client).await, puts(&keys, 1), time_to_settle()).await;
        assert!(matches!(result, Err(CommitError::NotApplied(_))), "{protocol:?}: {result:?}");
        gate.drain().await;
        cluster.sim().advance_clock(LOCK_EXPIRY);
        assert_eq!(numbers(&cluster.client("other").await, &keys).await, vec![0; keys.len()]);
    }))
    .await;
}

#[tokio::test]
async fn a_copy_of_a_prewrite_that_met_a_lock_cannot_commit_after_the_conflict() {
    let cluster = Cluster::simulated(SPLITS);
    let (client, other) = (cluster.client("one").await, cluster.client("other").await);
    let keys = cluster.keys(&["a"]);
    let rival = other.lock(keys.clone(), eventually()).await.unwrap();
    let gate = Gate::new();
    cluster.sim().once(|call| call.method == Method::Prewrite, Verdict::Duplicate(gate.clone()));
    assert_conflict(try_write(&client, puts(&keys, 1)).await);
    rival.release(eventually()).await.unwrap();
    gate.drain().await;
    assert_eq!(numbers(&other, &keys).await, [0]);
}

#[tokio::test]
async fn an_outcome_that_cannot_be_learned_is_unknown_and_its_locks_are_left_alone() {
    join_all(Protocol::ALL.map(|protocol| async move {
        let cluster = Cluster::simulated(SPLITS);
        let client = cluster.client("one").await;
        let keys = protocol.keys(&cluster);
        let decisive =
            if protocol == Protocol::TwoPhase { Method::Commit } else { Method::Prewrite };
        cluster.sim().set_hook(move |call| match call.method {
            Method::CheckTxnStatus if call.client == "one" => Verdict::DropRequest,
            method if method == decisive => Verdict::DropReply,
            _ => Verdict::Pass,
        });
        let result = client.commit(now(&client).await, puts(&keys, 1), time_to_settle()).await;
        assert!(matches!(result, Err(CommitError::Unknown(_))), "{protocol:?}: {result:?}");
        client.drain(eventually()).await.unwrap();
        assert_eq!(cluster.sim().counts().of(Method::BatchRollback), 0);
        cluster.sim().advance_clock(LOCK_EXPIRY);
        assert_eq!(numbers(&cluster.client("other").await, &keys).await, vec![1; keys.len()]);
    }))
    .await;
}

#[tokio::test]
async fn a_prewrite_that_is_too_late_to_commit_by_itself_falls_back_to_two_phases() {
    for protocol in [Protocol::OnePhase, Protocol::Async] {
        let cluster = Cluster::simulated(SPLITS);
        let (client, other) = (cluster.client("one").await, cluster.client("other").await);
        let keys = protocol.keys(&cluster);
        let gate = Gate::new();
        cluster.sim().once(|call| is(call, Method::Prewrite, "a"), Verdict::Hold(gate.clone()));
        let (result, read_ts) = tokio::join!(try_write(&client, puts(&keys, 1)), async {
            gate.reached().await;
            cluster.sim().advance_clock(Duration::from_secs(10));
            let reader = snapshot(&other).await;
            assert_eq!(numbers_at(&reader, &keys[..1]).await, [0]);
            gate.open();
            reader.timestamp()
        });
        let commit_ts = result.unwrap();
        assert!(commit_ts > read_ts);
        assert_eq!(client.stats().two_phase_commits, 1);
        assert_written_at(&other, &keys, 1, commit_ts).await;
    }
}

#[tokio::test]
async fn a_commit_that_a_reader_pushed_takes_a_later_timestamp() {
    let cluster = Cluster::simulated(SPLITS);
    let (client, other) = (cluster.client("one").await, cluster.client("other").await);
    let keys = Protocol::TwoPhase.keys(&cluster);
    let gate = Gate::new();
    cluster.sim().once(|call| call.method == Method::Commit, Verdict::Hold(gate.clone()));
    let (result, read_ts) = tokio::join!(try_write(&client, puts(&keys, 1)), async {
        gate.reached().await;
        let reader = snapshot(&other).await;
        assert_eq!(numbers_at(&reader, &keys[1..2]).await, [0]);
        gate.open();
        reader.timestamp()
    });
    assert!(result.unwrap() > read_ts);
}

#[tokio::test]
async fn a_reader_waits_for_a_primary_that_is_still_on_its_way() {
    let cluster = Cluster::simulated(SPLITS);
    let (client, raw) = (cluster.client("one").await, cluster.raw().await);
    let keys = cluster.keys(&["a", "b"]);
    let mut live = two_phase(now(&client).await, &keys[0]);
    live.lock_ttl = 3_600_000;
    raw.prewrite(&keys[1], 1, &live).await;
    let (found, ()) = tokio::join!(numbers(&client, &keys), async {
        until(|| client.stats().lock_waits > 0).await;
        assert_eq!(raw.prewrite(&keys[0], 1, &live).await.errors, []);
    });
    assert_eq!(found, [0, 0]);
}
