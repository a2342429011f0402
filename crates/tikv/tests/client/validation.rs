//! Commits that check the keys which they have only read, without locking them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use futures_util::future::join_all;
use rutile_tikv::{Client, CommitError, CommitOptions, Mutation, ReadCheck, Timestamp};
use tikv_sim::{Gate, Method, Verdict};

use crate::harness::*;

fn checking(read_check: ReadCheck) -> CommitOptions {
    CommitOptions { read_check, ..Default::default() }
}

fn reads_and_writes(read: &Bytes, written: &Bytes) -> Vec<Mutation> {
    vec![Mutation::Lock(read.clone()), Mutation::Put(written.clone(), "1".into())]
}

async fn validating(
    client: &Client,
    start_ts: Timestamp,
    read: &Bytes,
    written: &Bytes,
) -> Result<Timestamp, CommitError> {
    commit_with(client, start_ts, reads_and_writes(read, written), checking(ReadCheck::Validate))
        .await
}

#[tokio::test]
async fn readers_of_one_key_do_not_conflict() {
    let cluster = Cluster::any(SPLITS).await;
    let client = cluster.client("one").await;
    let [shared, first, second] = ["a", "b", "c"].map(|name| cluster.key(name));
    let starts = (now(&client).await, now(&client).await);
    let commit_ts = validating(&client, starts.1, &shared, &second).await.unwrap();
    validating(&client, starts.0, &shared, &first).await.unwrap();
    assert_written_at(&client, &[second], 1, commit_ts).await;
    assert_eq!(client.stats().validated_keys, 2);
}

#[tokio::test]
async fn a_validating_commit_takes_five_round_trips() {
    let cluster = Cluster::simulated(&[]);
    let (client, keys) = (cluster.client("one").await, cluster.keys(&["a", "b"]));
    set(&client, &keys, 1).await;
    let start_ts = now(&client).await;
    // Locks are removed by a further Commit, in the background. The answer must not wait for it.
    let (never, mut has_committed) = (Gate::new(), false);
    cluster.sim().set_hook(move |call| match call.method {
        Method::Commit if std::mem::replace(&mut has_committed, true) => {
            Verdict::Hold(never.clone())
        }
        _ => Verdict::Pass,
    });
    cluster.sim().reset_trace();
    validating(&client, start_ts, &keys[0], &keys[1]).await.unwrap();
    // A slow machine adds heartbeats, and a search for another leader.
    let is_needed = |call: &tikv_sim::Call| call.store.is_none_or(|store| store == 1);
    let expected = [Method::Prewrite, Method::Tso, Method::Get, Method::BatchGet, Method::Commit];
    let calls = cluster.sim().trace().filter(is_needed).methods();
    let mut calls = Vec::from_iter(calls.into_iter().filter(|it| expected.contains(it)));
    calls.dedup_by(|later, earlier| *later == Method::Commit && *earlier == Method::Commit);
    assert_eq!(calls, expected);
}

#[tokio::test]
async fn any_change_to_a_read_key_is_a_conflict() {
    let cluster = Cluster::any(SPLITS).await;
    let client = cluster.client("one").await;
    let (read, written) = (cluster.key("a"), cluster.key("b"));
    let (put, delete) = (Mutation::Put(read.clone(), "1".into()), Mutation::Delete(read.clone()));
    // Created, rewritten with the same value, deleted, and created and deleted again.
    for changes in [&[&put][..], &[&put], &[&delete], &[&put, &delete]] {
        let start_ts = now(&client).await;
        for &change in changes {
            try_write(&client, vec![change.clone()]).await.unwrap();
        }
        assert_conflict(validating(&client, start_ts, &read, &written).await);
    }
    assert_eq!(numbers(&client, &[written]).await, [0]);
}

#[tokio::test]
async fn write_skew_fails_when_both_have_prewritten_before_either_checks() {
    let cluster = Cluster::simulated(SPLITS);
    let (one, other) = (cluster.client("one").await, cluster.client("other").await);
    let (keys, gate) = (cluster.keys(&["a", "b"]), Gate::new());
    let held = gate.clone();
    cluster.sim().set_hook(move |call| match call.method {
        Method::Prewrite => Verdict::HoldReply(held.clone()),
        _ => Verdict::Pass,
    });
    let starts = (now(&one).await, now(&other).await);
    let (first, second, ()) = tokio::join!(
        validating(&one, starts.0, &keys[0], &keys[1]),
        validating(&other, starts.1, &keys[1], &keys[0]),
        async {
            until(|| cluster.sim().contents().locks == 2).await;
            gate.open();
        }
    );
    let expected = [second.is_ok(), first.is_ok()].map(i64::from);
    assert_ne!(expected, [1, 1]);
    [first, second].into_iter().filter(Result::is_err).for_each(assert_conflict);
    assert_eq!(numbers(&one, &keys).await, expected);
}

/// Each takes one from its own key if the two keys hold more than nothing together.
#[tokio::test]
async fn write_skew_fails_in_every_mixture_of_checks() {
    let cluster = Cluster::any(SPLITS).await;
    let clients = [cluster.client("one").await, cluster.client("other").await];
    let checks = [ReadCheck::Validate, ReadCheck::Lock, ReadCheck::Adaptive];
    for round in 0..27 {
        let keys = &cluster.keys(&[format!("a{round}"), format!("b{round}")]);
        set(&clients[0], &keys[..1], 1).await;
        let withdraw = async |(own, check): (usize, ReadCheck)| loop {
            let snapshot = snapshot(&clients[own]).await;
            let found = numbers_at(&snapshot, keys).await;
            if found[0] + found[1] <= 0 {
                return;
            }
            let mut mutations = puts(&keys[own..=own], found[own] - 1);
            mutations.push(Mutation::Lock(keys[1 - own].clone()));
            let start_ts = snapshot.timestamp();
            match commit_with(&clients[own], start_ts, mutations, checking(check)).await {
                Ok(_) => return,
                conflict => assert_conflict(conflict),
            }
        };
        join_all([(0, checks[round % 3]), (1, checks[round / 3 % 3])].map(withdraw)).await;
        assert_eq!(numbers(&clients[0], keys).await.iter().sum::<i64>(), 0, "round {round}");
    }
}

/// The writer chooses its lowest timestamp before the reader takes its own, and arrives after the
/// check. If it committed below the reader, a snapshot could hold its write without the reader's.
#[tokio::test]
async fn a_write_that_arrives_after_the_check_commits_later() {
    for protocol in [Protocol::OnePhase, Protocol::Async] {
        let cluster = Cluster::simulated(SPLITS);
        let (reader, writer) = (cluster.client("reader").await, cluster.client("writer").await);
        let (keys, gate) = (protocol.keys(&cluster), Gate::new());
        cluster.sim().once(|call| is(call, Method::Prewrite, "a"), Verdict::Hold(gate.clone()));
        let start_ts = now(&reader).await;
        let (written_at, read_until) = tokio::join!(try_write(&writer, puts(&keys, 1)), async {
            gate.reached().await;
            let commit_ts = validating(&reader, start_ts, &keys[0], &"c9".into()).await;
            gate.open();
            commit_ts
        });
        assert!(written_at.unwrap() > read_until.unwrap(), "{protocol:?}");
    }
}

#[tokio::test]
async fn readers_cannot_keep_a_validating_commit_from_ending() {
    for is_pessimistic in [false, true] {
        let config = tikv_sim::Config::default().with_clock(|| 1_700_000_000_000);
        let cluster = Cluster::simulated_with(config, SPLITS);
        let (client, reader) = (cluster.client("one").await, cluster.client("reader").await);
        let (keys, gate, commits) =
            (cluster.keys(&["a", "b"]), Gate::new(), Arc::new(AtomicUsize::new(0)));
        let (held, counted) = (gate.clone(), commits.clone());
        cluster.sim().set_hook(move |call| match call.method {
            Method::Commit if counted.fetch_add(1, SeqCst) == 0 => Verdict::Hold(held.clone()),
            _ => Verdict::Pass,
        });
        let commit = async {
            if !is_pessimistic {
                return validating(&client, now(&client).await, &keys[1], &keys[0]).await;
            }
            let locks = client.lock(keys.clone(), eventually()).await.unwrap();
            let mutations = reads_and_writes(&keys[1], &keys[0]);
            locks.commit_with(mutations, checking(ReadCheck::Validate), eventually()).await
        };
        let read = async {
            gate.reached().await;
            numbers(&reader, &keys[..1]).await
        };
        let (committed, found, ()) = tokio::join!(commit, read, async {
            until(|| reader.stats().status_checks > 1).await;
            gate.open();
        });
        committed.unwrap();
        assert_eq!((found, client.stats().validated_keys), (vec![1], 1));
    }
}

#[tokio::test]
async fn a_held_key_that_is_validated_is_freed_without_a_trace() {
    let cluster = Cluster::any(SPLITS).await;
    let (client, other) = (cluster.client("one").await, cluster.client("other").await);
    let [written, shared, elsewhere] = ["a", "b", "c"].map(|name| cluster.key(name));
    let earlier = now(&other).await;
    let locks = client.lock(vec![written.clone(), shared.clone()], eventually()).await.unwrap();
    let mutations = reads_and_writes(&shared, &written);
    locks.commit_with(mutations, checking(ReadCheck::Validate), eventually()).await.unwrap();
    client.drain(eventually()).await.unwrap();
    other.commit(earlier, reads_and_writes(&shared, &elsewhere), eventually()).await.unwrap();
    assert_eq!(other.stats().lock_waits, 0);
}

#[tokio::test]
async fn a_key_is_validated_from_a_conflict_until_it_is_written() {
    let cluster = Cluster::any(SPLITS).await;
    let (client, other) = (cluster.client("one").await, cluster.client("other").await);
    let [shared, own, theirs] = ["a", "a2", "a3"].map(|name| cluster.key(name));
    let commit = |start_ts, mutations| {
        commit_with(&client, start_ts, mutations, checking(ReadCheck::Adaptive))
    };
    let start_ts = now(&client).await;
    try_write(&other, reads_and_writes(&shared, &theirs)).await.unwrap();
    assert_conflict(commit(start_ts, reads_and_writes(&shared, &own)).await);
    assert_eq!(client.stats().validated_keys, 0);

    commit(now(&client).await, reads_and_writes(&shared, &own)).await.unwrap();
    assert_eq!(client.stats().validated_keys, 1);

    commit(now(&client).await, reads_and_writes(&own, &shared)).await.unwrap();
    commit(now(&client).await, reads_and_writes(&shared, &own)).await.unwrap();
    assert_eq!(client.stats().validated_keys, 1);
}

#[tokio::test]
async fn two_lockers_that_have_each_prewritten_what_the_other_wants_do_not_wait_it_out() {
    let cluster = Cluster::simulated(SPLITS);
    let (one, other) = (cluster.client("one").await, cluster.client("other").await);
    // Both begin before either reads, and each gets to a different key first.
    let (begun, crossed) = (Gate::new(), Gate::new());
    let (mut locks, mut early_prewrites) = (0, 0);
    cluster.sim().set_hook(move |call| match call.method {
        Method::PessimisticLock => {
            locks += 1;
            if locks == 2 {
                begun.open();
            }
            Verdict::Hold(begun.clone())
        }
        Method::Prewrite if call.has_key(if call.client == "one" { "b" } else { "a" }) => {
            Verdict::Hold(crossed.clone())
        }
        Method::Prewrite if call.has_key("a") || call.has_key("b") => {
            early_prewrites += 1;
            if early_prewrites == 2 {
                let crossed = crossed.clone();
                tokio::spawn(async move {
                    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                    crossed.open();
                });
            }
            Verdict::Pass
        }
        _ => Verdict::Pass,
    });
    let commit = async |client: &Client, held: &str| {
        let txn = client.lock(cluster.keys(&[held]), eventually()).await.unwrap();
        let mut mutations = puts(&cluster.keys(&["a", "b"]), 1);
        mutations.push(Mutation::Lock(cluster.key("c-shared")));
        txn.commit_with(mutations, checking(ReadCheck::Validate), eventually()).await
    };
    let outcomes = tokio::join!(commit(&one, "c1"), commit(&other, "c2"));
    for outcome in [outcomes.0, outcomes.1] {
        assert!(matches!(outcome, Ok(_) | Err(CommitError::Conflict { .. })), "{outcome:?}");
    }
}
