//! Transactions that lock before they read.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use rutile_tikv::{Client, CommitError, Error};
use tikv_sim::Method;

use crate::harness::*;

/// Adds one to `keys` while holding `held`.
async fn increment(client: &Client, held: &[Bytes], keys: &[Bytes]) -> Result<u64, CommitError> {
    let txn = client.lock(held.to_vec(), eventually()).await?;
    let old = numbers_at(&txn.snapshot(), keys).await;
    assert_eq!(old, vec![old[0]; keys.len()]);
    txn.commit(puts(keys, old[0] + 1), eventually()).await
}

#[tokio::test]
async fn lockers_that_name_keys_in_any_order_take_turns_without_conflicts() {
    let cluster = Cluster::any(SPLITS).await;
    let keys = cluster.keys(&["a", "a2", "a3", "b", "c", "c2"]);
    join_all((0..4).map(|worker| {
        let (cluster, mut keys) = (&cluster, keys.clone());
        keys.rotate_left(worker);
        // Each begins at a different key, so that batches are stopped in the middle too.
        let own = cluster.key(&format!("a1-{worker}"));
        let held = [&keys[..], &[own]].concat();
        async move {
            let client = cluster.client("worker").await;
            for _ in 0..5 {
                increment(&client, &held, &keys).await.unwrap();
            }
        }
    }))
    .await;
    assert_eq!(numbers(&cluster.client("one").await, &keys).await, [20; 6]);
}

#[tokio::test]
async fn what_the_last_holder_wrote_is_read_and_is_no_conflict_even_on_keys_not_held() {
    for splits in [&[], SPLITS] {
        let cluster = Cluster::any(splits).await;
        let (client, other) = (cluster.client("one").await, cluster.client("other").await);
        let keys = Protocol::Async.keys(&cluster);
        let first = other.lock(keys[1..2].to_vec(), eventually()).await.unwrap();
        // The batch of two is stopped at its second key.
        let held = cluster.keys(&["a9", "b"]);
        let (second, ()) = tokio::join!(increment(&client, &held, &keys), async {
            until(|| client.stats().lock_waits > 0).await;
            first.commit(puts(&keys, 1), eventually()).await.unwrap();
        });
        second.unwrap();
        assert_eq!(numbers(&other, &keys).await, [2; 3]);
    }
}

#[tokio::test]
async fn a_key_that_is_not_held_conflicts_if_it_changed_after_the_read() {
    for splits in [&[], SPLITS] {
        let cluster = Cluster::any(splits).await;
        let client = cluster.client("one").await;
        let keys = cluster.keys(&["a", "b"]);
        let txn = client.lock(keys[..1].to_vec(), eventually()).await.unwrap();
        set(&client, &keys[1..], 5).await;
        assert_conflict(txn.commit(puts(&keys, 1), eventually()).await);
        assert_eq!(numbers(&client, &keys).await, [0, 5]);
        client.drain(eventually()).await.unwrap();
        assert_eq!(cluster.raw().await.holder(&keys[0], now(&client).await).await, None);
    }
}

#[tokio::test]
async fn a_lost_lock_is_a_conflict_only_if_its_key_changed() {
    // The second key is held and left out of the mutations.
    for (lost, changed) in [(0, false), (0, true), (1, false), (1, true)] {
        let cluster = Cluster::any(SPLITS).await;
        let (client, raw) = (cluster.client("one").await, cluster.raw().await);
        let keys = cluster.keys(&["a", "b"]);
        let txn = client.lock(keys.clone(), eventually()).await.unwrap();
        raw.lose_lock(&keys[lost], now(&client).await).await;
        if changed {
            set(&client, &keys[lost..=lost], 5).await;
        }
        let result = txn.commit(puts(&keys[..1], 1), eventually()).await;
        assert_eq!(numbers(&client, &keys).await.contains(&1), !changed);
        if changed {
            assert_conflict(result);
        }
    }
}

#[tokio::test]
async fn every_ending_frees_the_locks() {
    let cluster = Cluster::any(SPLITS).await;
    let (client, raw) = (cluster.client("one").await, cluster.raw().await);
    let (keys, elsewhere) = (cluster.keys(&["a", "b"]), cluster.keys(&["c"]));
    for ending in ["release", "drop", "commit nothing", "commit other keys"] {
        let txn = client.lock(keys.clone(), eventually()).await.unwrap();
        assert!(raw.holder(&keys[1], now(&client).await).await.is_some());
        match ending {
            "release" => txn.release(eventually()).await.unwrap(),
            "drop" => drop(txn),
            "commit nothing" => _ = txn.commit(Vec::new(), eventually()).await.unwrap(),
            _ => _ = txn.commit(puts(&elsewhere, 1), eventually()).await.unwrap(),
        }
        client.drain(eventually()).await.unwrap();
        for key in &keys {
            assert_eq!(raw.holder(key, now(&client).await).await, None, "{ending}");
        }
    }
}

#[tokio::test]
async fn holding_no_keys_is_an_optimistic_transaction() {
    let cluster = Cluster::any(&[]).await;
    let client = cluster.client("one").await;
    let keys = cluster.keys(&["a"]);
    let txn = client.lock(Vec::new(), eventually()).await.unwrap();
    increment(&client, &[], &keys).await.unwrap();
    assert_conflict(txn.commit(puts(&keys, 5), eventually()).await);
}

#[tokio::test]
async fn a_locker_gets_through_constant_optimistic_traffic() {
    let cluster = Cluster::any(SPLITS).await;
    let keys = cluster.keys(&["a", "b"]);
    let done = AtomicBool::new(false);
    let traffic = join_all((0..3).map(|_| async {
        let (client, mut commits) = (cluster.client("traffic").await, 0);
        while !done.load(SeqCst) {
            let snapshot = snapshot(&client).await;
            let writes = puts(&keys, numbers_at(&snapshot, &keys).await[0] + 1);
            match client.commit(snapshot.timestamp(), writes, eventually()).await {
                Ok(_) => commits += 1,
                failed => assert_conflict(failed),
            }
        }
        commits
    }));
    let client = cluster.client("locker").await;
    let (commits, ()) = tokio::join!(traffic, async {
        // Holding both keys, and then holding only the one that guards both.
        for held in [2, 2, 2, 2, 2, 1, 1, 1, 1, 1] {
            let before = numbers(&client, &keys).await;
            while numbers(&client, &keys).await == before {}
            increment(&client, &keys[..held], &keys).await.unwrap();
        }
        done.store(true, SeqCst);
    });
    assert_eq!(numbers(&client, &keys).await, [commits.iter().sum::<i64>() + 10; 2]);
}

#[tokio::test]
async fn locks_last_while_their_client_lives_and_no_longer() {
    let cluster = Cluster::simulated(SPLITS);
    let (holder, other) = (cluster.client("holder").await, cluster.client("other").await);
    let _held = holder.lock(cluster.keys(&["b", "c"]), eventually()).await.unwrap();
    cluster.sim().advance_clock(Duration::from_secs(60));
    now(&holder).await;
    let beats = cluster.sim().counts().of(Method::TxnHeartBeat);
    until(|| cluster.sim().counts().of(Method::TxnHeartBeat) >= beats + 2).await;

    let wanted = cluster.keys(&["a", "c"]);
    assert!(matches!(other.lock(wanted.clone(), briefly()).await, Err(Error::Unavailable(_))));
    other.drain(eventually()).await.unwrap();
    assert_eq!(cluster.sim().contents().locks, 2);

    cluster.sim().cut_off("holder");
    cluster.sim().advance_clock(LOCK_EXPIRY);
    increment(&other, &wanted, &wanted).await.unwrap();
}

#[tokio::test]
async fn a_dead_holders_locks_cost_one_wait_however_many_they_are() {
    for has_prewritten in [false, true] {
        let cluster = Cluster::simulated(SPLITS);
        let (victim, heir) = (cluster.client("victim").await, cluster.client("heir").await);
        let keys = Protocol::TwoPhase.keys(&cluster);
        let locks = victim.lock(keys.clone(), eventually()).await.unwrap();
        let gate = tikv_sim::Gate::new();
        cluster.sim().once(
            |call| call.method == tikv_sim::Method::Commit,
            tikv_sim::Verdict::Hold(gate.clone()),
        );
        let writes = puts(&keys, 1);
        let _dying = tokio::spawn(async move {
            match has_prewritten {
                true => drop(locks.commit(writes, eventually()).await),
                false => std::future::pending().await,
            }
        });
        if has_prewritten {
            gate.reached().await;
        }
        cluster.sim().cut_off("victim");
        cluster.sim().advance_clock(std::time::Duration::from_secs(60));
        cluster.sim().reset_counts();

        heir.lock(keys.clone(), eventually()).await.unwrap();
        let requests = cluster.sim().counts().of(tikv_sim::Method::PessimisticLock);
        assert!(requests < 20, "{requests} requests for {} locks", keys.len());
    }
}

#[tokio::test]
async fn a_locker_gives_up_its_higher_keys_before_it_waits_for_another() {
    let cluster = Cluster::any(SPLITS).await;
    let (client, other) = (cluster.client("one").await, cluster.client("other").await);
    let keys = cluster.keys(&["a", "b", "c"]);
    let holder = other.lock(keys[1..2].to_vec(), eventually()).await.unwrap();
    let (waiter, ()) = tokio::join!(client.lock(keys.clone(), eventually()), async {
        until(|| client.stats().lock_waits > 0).await;
        let highest = other.lock(keys[2..].to_vec(), eventually()).await.unwrap();
        highest.release(eventually()).await.unwrap();
        holder.release(eventually()).await.unwrap();
    });
    waiter.unwrap().commit(puts(&keys, 1), eventually()).await.unwrap();
}
