//! Contended workloads. On the simulator they run under every fault at once, with fixed seeds.
//!
//! Each worker adds up only what it was told had committed, so a wrong answer in either direction
//! shows in the final state.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use rand::rngs::SmallRng;
use rand::seq::index::sample;
use rand::{Rng, SeedableRng};
use rutile_tikv::{Client, CommitError, Mutation, Timestamp};
use tikv_sim::Faults;

use crate::harness::*;

const SEEDS: [u64; 2] = [1, 2];
const WORKERS: u64 = 4;
const ROUNDS: usize = 12;
const ACCOUNTS: usize = 8;

fn stormy(seed: u64) -> Cluster {
    let faults = Faults {
        max_delay: Duration::from_millis(20),
        outage: Duration::from_millis(100),
        ..Faults::all(0.02)
    };
    Cluster::simulated_with(tikv_sim::Config { seed, faults, ..Default::default() }, &[])
}

/// Adds `deltas` to `keys` as a front end would: optimistically twice, and then under locks.
/// Returns the commit timestamp and the first key's old value.
async fn add(
    client: &Client,
    keys: &[Bytes],
    deltas: &[i64],
    extra: &[Mutation],
) -> (Timestamp, i64) {
    let writes = |old: &[i64]| {
        let new = keys.iter().zip(old).zip(deltas);
        let new =
            new.map(|((key, old), by)| Mutation::Put(key.clone(), (old + by).to_string().into()));
        new.chain(extra.iter().cloned()).collect()
    };
    let (mut losses, deadline) = (0, eventually());
    loop {
        let (old, result);
        if losses < 2 {
            let snapshot = snapshot(client).await;
            old = numbers_at(&snapshot, keys).await;
            result = client.commit(snapshot.timestamp(), writes(&old), deadline).await;
        } else {
            let txn = client.lock(keys.to_vec(), deadline).await.unwrap();
            old = numbers_at(&txn.snapshot(), keys).await;
            result = txn.commit(writes(&old), deadline).await;
        }
        match result {
            Ok(commit_ts) => return (commit_ts, old[0]),
            Err(CommitError::Conflict { .. }) => losses += 1,
            Err(error) => panic!("{error}"),
        }
    }
}

/// How many faults a run meets depends on timing, so it is repeated until it has met enough.
async fn under_faults(seed: u64, workload: impl AsyncFn(&Cluster, u64)) {
    let mut faults = 0;
    for _ in 0..3 {
        let cluster = stormy(seed);
        workload(&cluster, seed).await;
        faults += cluster.sim().counts().faults;
        if faults > 50 {
            return;
        }
    }
    panic!("seed {seed} met only {faults} faults");
}

async fn bank(cluster: &Cluster, seed: u64) {
    let accounts = &cluster.keys(&Vec::from_iter((0..ACCOUNTS).map(|n| format!("a{n}"))));
    let ledgers = join_all((0..WORKERS).map(|worker| async move {
        let client = cluster.client("teller").await;
        let mut rng = SmallRng::seed_from_u64(seed * WORKERS + worker);
        // Enough keys to rule out async commit.
        let bulk = Vec::from_iter((0..300).map(|n| cluster.key(&format!("b{worker}-{n}"))));
        let bulk = puts(&bulk, 0);
        let mut ledger = [0; ACCOUNTS];
        for _ in 0..ROUNDS {
            let (pair, amount) = (sample(&mut rng, ACCOUNTS, 2), rng.random_range(1..100));
            let (from, to) = (pair.index(0), pair.index(1));
            let keys = [accounts[from].clone(), accounts[to].clone()];
            let extra = if rng.random_ratio(1, 6) { &bulk[..] } else { &[] };
            add(&client, &keys, &[-amount, amount], extra).await;
            ledger[from] -= amount;
            ledger[to] += amount;

            let (audit, range) = (snapshot(&client).await, cluster.key("a")..cluster.key("b"));
            let rows = audit.scan(range, usize::MAX, eventually()).await;
            let total: i64 = rows.unwrap().iter().map(|(_, value)| number(value)).sum();
            assert_eq!(total, 0, "seed {seed}");
        }
        ledger
    }))
    .await;
    let expected = Vec::from_iter((0..ACCOUNTS).map(|n| ledgers.iter().map(|l| l[n]).sum::<i64>()));
    assert_eq!(numbers(&cluster.client("auditor").await, accounts).await, expected, "seed {seed}");
}

async fn counter(cluster: &Cluster, seed: u64) {
    let keys = &cluster.keys(&["a", "b"]);
    let clients = &[cluster.client("one").await, cluster.client("other").await];
    let tickets = join_all((0..WORKERS as usize).map(|worker| async move {
        let mut tickets = Vec::new();
        for _ in 0..ROUNDS {
            let (commit_ts, ticket) = add(&clients[worker % 2], keys, &[1, 1], &[]).await;
            let seen = numbers(&clients[(worker + 1) % 2], keys).await;
            assert!(seen[0] > ticket && seen[0] == seen[1], "seed {seed}: {seen:?} after {ticket}");
            tickets.push((commit_ts, ticket));
        }
        tickets
    }))
    .await;
    let mut tickets = tickets.concat();
    tickets.sort();
    let in_commit_order = Vec::from_iter(tickets.iter().map(|&(_, ticket)| ticket));
    assert_eq!(in_commit_order, Vec::from_iter(0..WORKERS as i64 * ROUNDS as i64), "seed {seed}");
}

#[tokio::test]
async fn transfers_balance() {
    bank(&Cluster::any(&["a3", "a6"]).await, 0).await;
}

#[tokio::test]
async fn a_counter_hands_out_each_number_once() {
    counter(&Cluster::any(SPLITS).await, 0).await;
}

#[tokio::test]
async fn transfers_balance_under_faults() {
    join_all(SEEDS.map(|seed| under_faults(seed, bank))).await;
}

#[tokio::test]
async fn a_counter_hands_out_each_number_once_under_faults() {
    join_all(SEEDS.map(|seed| under_faults(seed, counter))).await;
}
