//! What the client does to spare PD and the stores, and what it tells them about itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use rutile_tikv::{Client, CommitError, Config, Error, Mutation};
use rutile_tikv_proto::errorpb;
use tikv_sim::{Gate, Method, Verdict};

use crate::harness::*;

#[tokio::test]
async fn a_cold_cache_fills_in_a_few_calls() {
    let names: Vec<String> = (0..1000).map(|n| format!("{n:03}")).collect();
    let cluster = Cluster::simulated(&Vec::from_iter(names.iter().map(String::as_str)));
    assert_eq!(numbers(&cluster.client("one").await, &cluster.keys(&names)).await, [0; 1000]);
    let counts = cluster.sim().counts();
    assert_eq!([Method::GetRegion, Method::ScanRegions].map(|it| counts.of(it)), [0, 4]);
}

#[tokio::test]
async fn a_rate_limit_at_pd_does_not_start_a_search_for_its_leader() {
    let cluster = Cluster::simulated(&[]);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    sim.reset_counts();
    sim.once(|call| call.method == Method::ScanRegions, Verdict::RateLimit);
    set(&client, &cluster.keys(&["a"]), 1).await;
    let counts = sim.counts();
    assert_eq!([Method::ScanRegions, Method::GetMembers].map(|it| counts.of(it)), [2, 0]);
}

#[tokio::test]
async fn small_requests_share_messages_and_large_ones_go_alone() {
    let cluster = Cluster::simulated(&[]);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    let keys = cluster.keys(&Vec::from_iter((0..100).map(|n| n.to_string())));
    let writes = keys.iter().map(|key| Mutation::Put(key.clone(), key.clone())).collect();
    try_write(&client, writes).await.unwrap();
    let (snapshot, before) = (snapshot(&client).await, client.stats());

    // The first is answered last, and each caller must still get its own reply.
    let gate = Gate::new();
    sim.once(|call| call.has_key("0"), Verdict::Hold(gate.clone()));
    sim.reset_trace();
    let get = async |key: &Bytes| {
        assert_eq!(snapshot.get(key.clone(), eventually()).await.unwrap().as_ref(), Some(key));
    };
    tokio::join!(get(&keys[0]), async {
        join_all(keys[1..].iter().map(get)).await;
        gate.open();
    });
    let messages = client.stats().store_batches - before.store_batches;
    assert!(messages <= 10, "100 requests took {messages} messages");
    assert_eq!(sim.trace().filter(|call| call.store.is_some() && !call.is_batched).methods(), []);

    try_write(&client, puts(&keys[..1], "x".repeat(100_000))).await.unwrap();
    snapshot.batch_get(&keys, eventually()).await.unwrap();
    let alone = sim.trace().filter(|call| call.store.is_some() && !call.is_batched).methods();
    assert_eq!(alone, [Method::Prewrite, Method::BatchGet]);
}

#[tokio::test]
async fn a_busy_store_is_given_time_and_told_when_to_give_up() {
    let cluster = Cluster::simulated(&[]);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    let arrivals = Arc::new(Mutex::new(Vec::new()));
    let noted = arrivals.clone();
    sim.set_hook(move |call| {
        if call.method != Method::Prewrite {
            return Verdict::Pass;
        }
        let mut arrivals = noted.lock();
        arrivals.push((Instant::now(), call.time_limit));
        let server_is_busy = Some(errorpb::ServerIsBusy { backoff_ms: 300, ..Default::default() });
        match arrivals.len() {
            1 | 2 => Verdict::busy(),
            3 => Verdict::Refuse(Box::new(errorpb::Error { server_is_busy, ..Default::default() })),
            _ => Verdict::Pass,
        }
    });
    set(&client, &cluster.keys(&["a"]), 1).await;
    let arrivals = arrivals.lock().clone();
    assert_eq!((arrivals.len(), client.stats().busy_replies), (4, 3));
    for (pair, least_ms) in arrivals.windows(2).zip([10, 20, 300]) {
        assert!(pair[1].0 - pair[0].0 >= Duration::from_millis(least_ms));
    }
    let timeout = cluster.config("one").request_timeout + Duration::from_millis(1);
    assert!(arrivals.iter().all(|(_, limit)| !limit.is_zero() && *limit <= timeout));
}

#[tokio::test]
async fn a_request_that_times_out_in_the_store_is_given_more_time() {
    let cluster = Cluster::simulated(&[]);
    let request_timeout = Duration::from_secs(1);
    let config = Config { request_timeout, ..cluster.config("one") };
    let client = Client::connect(&config, eventually()).await.unwrap();
    let attempts = Mutex::new(0);
    // The store answers at once, so the client's own timer never fires.
    cluster.sim().set_hook(move |call| {
        if call.method != Method::Prewrite {
            return Verdict::Pass;
        }
        *attempts.lock() += 1;
        let gives_up = *attempts.lock() > 10;
        if call.time_limit > 3 * request_timeout || gives_up {
            Verdict::Pass
        } else {
            Verdict::TimeOut
        }
    });
    set(&client, &cluster.keys(&["a"]), 1).await;
    assert!((3..=10).contains(&cluster.sim().counts().of(Method::Prewrite)));
}

#[tokio::test]
async fn a_request_that_times_out_in_the_store_is_sent_again() {
    let cluster = Cluster::simulated(SPLITS);
    let timed_out = Arc::new(Mutex::new(Vec::new()));
    let noted = timed_out.clone();
    cluster.sim().set_hook(move |call| {
        let mut timed_out = noted.lock();
        if call.store.is_none() || timed_out.contains(&call.method) {
            return Verdict::Pass;
        }
        timed_out.push(call.method);
        Verdict::TimeOut
    });
    let (client, keys) = (cluster.client("one").await, Protocol::Async.keys(&cluster));
    assert_eq!(client.foreign_key(b"own/", eventually()).await.unwrap(), None);
    let txn = client.lock(keys.clone(), eventually()).await.unwrap();
    txn.commit(puts(&keys, 1), eventually()).await.unwrap();
    client.drain(eventually()).await.unwrap();
    assert_eq!(numbers(&client, &keys).await, vec![1; keys.len()]);
    let value = snapshot(&client).await.get(keys[0].clone(), eventually()).await.unwrap();
    assert_eq!(number(&value.unwrap()), 1);

    use Method::{BatchGet, Commit, Get, PessimisticLock, Prewrite, RawScan};
    for method in [RawScan, PessimisticLock, Prewrite, Commit, BatchGet, Get] {
        assert!(timed_out.lock().contains(&method), "{method:?}");
    }
}

#[tokio::test]
async fn waiting_for_a_live_lock_does_not_keep_sending_the_store_to_pd() {
    // No lock expires while the clock stands still.
    let config = tikv_sim::Config::default().with_clock(|| 1_700_000_000_000);
    let cluster = Cluster::simulated_with(config, SPLITS);
    let (writer, reader) = (cluster.client("writer").await, cluster.client("reader").await);
    let (sim, keys, gate) = (cluster.sim(), Protocol::Async.keys(&cluster), Gate::new());
    let held = gate.clone();
    sim.set_hook(move |call| match call.method {
        Method::Commit => Verdict::Hold(held.clone()),
        _ => Verdict::Pass,
    });
    try_write(&writer, puts(&keys, 1)).await.unwrap();
    let began = Instant::now();
    let (found, ()) = tokio::join!(numbers(&reader, &keys[..1]), async {
        until(|| reader.stats().status_checks > 0).await;
        assert!(began.elapsed() >= Duration::from_millis(150), "it asked about a young lock");
        until(|| reader.stats().status_checks > 8).await;
        gate.open();
    });
    assert_eq!((found, sim.timestamp_checks()), (vec![1], 1));
}

#[tokio::test]
async fn a_store_of_another_cluster_is_neither_read_nor_written() {
    let cluster = Cluster::simulated(&[]);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    let keys = cluster.keys(&["a"]);
    sim.set_stores_foreign(true);
    let error = snapshot(&client).await.get("a".into(), briefly()).await.unwrap_err();
    assert!(matches!(error, Error::Unavailable(_)), "{error}");
    assert!(client.commit(now(&client).await, puts(&keys, 1), briefly()).await.is_err());
    assert_eq!(sim.contents().keys, 0);
    sim.set_stores_foreign(false);
    set(&client, &keys, 2).await;
}

#[tokio::test]
async fn a_cluster_on_api_version_2_is_named() {
    let config = tikv_sim::Config { api_v2: true, ..Default::default() };
    let cluster = Cluster::simulated_with(config, &[]);
    let error = snapshot(&cluster.client("one").await).await.get("a".into(), eventually()).await;
    assert!(
        matches!(&error, Err(Error::Config(why)) if why.contains("API version 2")),
        "{error:?}"
    );
}

#[tokio::test]
async fn a_full_disk_refuses_all_but_the_commits_that_may_use_the_reserve() {
    let cluster = Cluster::simulated(SPLITS);
    let client = cluster.client("one").await;
    let keys = Protocol::Async.keys(&cluster);
    set(&client, &keys, 1).await;
    cluster.sim().set_disks_full(true);
    let refused = try_write(&client, puts(&keys, 2)).await.unwrap_err();
    assert!(
        matches!(refused, CommitError::NotApplied(_)) && refused.to_string().contains("disk full")
    );

    let options = rutile_tikv::CommitOptions { may_use_reserve: true, ..Default::default() };
    let deletions = keys.iter().cloned().map(Mutation::Delete).collect();
    commit_with(&client, now(&client).await, deletions, options).await.unwrap();
    assert_eq!(numbers(&client, &keys).await, [0; 3]);
}
