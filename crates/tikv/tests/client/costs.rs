//! What the common paths cost, counted in requests.

use std::time::Duration;

use tikv_sim::{Gate, Method, Verdict};

use crate::harness::*;

#[tokio::test]
async fn a_small_commit_takes_a_timestamp_and_one_round_of_prewrites() {
    for (protocol, prewrites) in [(Protocol::OnePhase, 1), (Protocol::Async, 3)] {
        let cluster = Cluster::simulated(SPLITS);
        let client = cluster.client("one").await;
        let keys = protocol.keys(&cluster);
        set(&client, &keys, 1).await;
        let start_ts = now(&client).await;

        // No prewrite is served until all have arrived, and the commit phase is never served.
        let (round, never) = (Gate::new(), Gate::new());
        let mut arrived = 0;
        cluster.sim().set_hook(move |call| match call.method {
            Method::Prewrite => {
                arrived += 1;
                if arrived == prewrites {
                    round.open();
                }
                Verdict::Hold(round.clone())
            }
            Method::Commit => Verdict::Hold(never.clone()),
            _ => Verdict::Pass,
        });
        cluster.sim().reset_trace();
        client.commit(start_ts, puts(&keys, 2), eventually()).await.unwrap();
        let background = [Method::Commit, Method::TxnHeartBeat];
        let calls = cluster.sim().trace().filter(|call| !background.contains(&call.method));
        let calls = calls.methods();
        assert_eq!(calls, [vec![Method::Tso], vec![Method::Prewrite; prewrites]].concat());
    }
}

#[tokio::test]
async fn a_client_reads_through_its_own_unfinished_commit() {
    let cluster = Cluster::simulated(SPLITS);
    let client = cluster.client("one").await;
    let keys = Protocol::Async.keys(&cluster);
    let gate = Gate::new();
    let held = gate.clone();
    cluster.sim().set_hook(move |call| match call.method {
        Method::Commit => Verdict::Hold(held.clone()),
        _ => Verdict::Pass,
    });
    let commit_ts = try_write(&client, puts(&keys, 1)).await.unwrap();
    cluster.sim().reset_counts();
    assert_written_at(&client, &keys, 1, commit_ts).await;
    let snapshot = snapshot(&client).await;
    assert_eq!(snapshot.get("b".into(), eventually()).await.unwrap().unwrap(), "1");
    let rows = snapshot.scan("a".into().."d".into(), 9, eventually()).await.unwrap();
    assert_eq!(rows.len(), 3);

    let counts = cluster.sim().counts();
    let methods = [Method::BatchGet, Method::Get, Method::Scan, Method::CheckTxnStatus];
    assert_eq!(methods.map(|method| counts.of(method)), [6, 1, 3, 0]);
    assert!(client.drain(briefly()).await.is_err());
    assert_eq!(cluster.sim().contents().locks, 3);
    gate.open();
    client.drain(eventually()).await.unwrap();
    assert_eq!(cluster.sim().contents().locks, 0);
}

#[tokio::test]
async fn a_hot_counter_never_trips_over_its_own_locks() {
    let cluster = Cluster::simulated(SPLITS);
    let client = cluster.client("one").await;
    let keys = Protocol::Async.keys(&cluster);
    cluster.sim().set_hook(|call| match call.method {
        Method::Commit => Verdict::Delay(Duration::from_millis(20)),
        _ => Verdict::Pass,
    });
    for round in 0..30 {
        let snapshot = snapshot(&client).await;
        assert_eq!(numbers_at(&snapshot, &keys).await, [round; 3]);
        client.commit(snapshot.timestamp(), puts(&keys, round + 1), eventually()).await.unwrap();
    }
    let stats = client.stats();
    assert_eq!((stats.lock_waits, stats.status_checks, stats.resolved_locks), (0, 0, 0));
    assert_eq!(cluster.sim().counts().of(Method::Prewrite), 90);
}

#[tokio::test]
async fn a_scan_stops_at_the_region_that_fills_its_limit() {
    let cluster = Cluster::simulated(SPLITS);
    let client = cluster.client("one").await;
    set(&client, &Protocol::Async.keys(&cluster), 1).await;
    let snapshot = snapshot(&client).await;
    cluster.sim().reset_trace();
    snapshot.scan("a".into().."d".into(), 1, eventually()).await.unwrap();
    assert_eq!(cluster.sim().trace().methods(), [Method::Scan]);
}

#[tokio::test]
async fn two_commits_that_block_each_other_do_not_wait_for_expiry() {
    // The clock stands still, so no lock ever expires.
    let config = tikv_sim::Config::default().with_clock(|| 1_700_000_000_000);
    let cluster = Cluster::simulated_with(config, SPLITS);
    let (one, other) = (cluster.client("one").await, cluster.client("other").await);
    let keys = cluster.keys(&["a", "b"]);
    let gate = Gate::new();
    let held = gate.clone();
    cluster.sim().set_hook(move |call| {
        let second_key = if call.client == "one" { "b" } else { "a" };
        match is(call, Method::Prewrite, second_key) {
            true => Verdict::Hold(held.clone()),
            false => Verdict::Pass,
        }
    });
    let starts = (now(&one).await, now(&other).await);
    let (first, second, ()) = tokio::join!(
        one.commit(starts.0, puts(&keys, 1), eventually()),
        other.commit(starts.1, puts(&keys, 2), eventually()),
        async {
            until(|| cluster.sim().contents().locks == 2).await;
            gate.open();
        }
    );
    let winner = if first.is_ok() {
        1
    } else if second.is_ok() {
        2
    } else {
        0
    };
    [first, second].into_iter().filter(Result::is_err).for_each(assert_conflict);
    assert_eq!(numbers(&one, &keys).await, [winner; 2]);
}

#[tokio::test]
async fn the_keys_of_many_regions_are_locked_in_one_round_after_the_primary() {
    let names = Vec::from_iter((0..100).map(|n| format!("key{n:03}")));
    let cluster = Cluster::simulated(&Vec::from_iter(names.iter().map(String::as_str)));
    let (client, keys) = (cluster.client("one").await, cluster.keys(&names));
    // No further request is served until all have arrived.
    let (round, primary, mut missing) = (Gate::new(), keys[0].clone(), keys.len() - 1);
    cluster.sim().set_hook(move |call| {
        if call.method != Method::PessimisticLock || call.has_key(&primary) {
            return Verdict::Pass;
        }
        missing = missing.saturating_sub(1);
        if missing == 0 {
            round.open();
        }
        Verdict::Hold(round.clone())
    });
    let txn = client.lock(keys.clone(), eventually()).await.unwrap();
    assert_eq!(client.stats().retries, 0);
    txn.commit(puts(&keys, 1), eventually()).await.unwrap();
}
