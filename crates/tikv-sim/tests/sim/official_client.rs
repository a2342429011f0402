//! The official client, as a second reading of the protocol that owes nothing to ours.

use std::time::Duration;

use tikv_client::{
    CheckLevel, Timestamp, TimestampExt, Transaction, TransactionClient, TransactionOptions,
};
use tikv_sim::{Config, Contents, Faults, Method, Simulator, Verdict};

use crate::raw::Raw;

async fn start() -> (Simulator, TransactionClient) {
    let sim = Simulator::start(Config::default()).unwrap();
    let client = TransactionClient::new(vec![sim.pd_address()]).await.unwrap();
    (sim, client)
}

async fn begin(client: &TransactionClient, options: TransactionOptions) -> Transaction {
    client.begin_with_options(options.drop_check(CheckLevel::None)).await.unwrap()
}

async fn optimistic(client: &TransactionClient) -> Transaction {
    begin(client, TransactionOptions::new_optimistic()).await
}

async fn put_all(mut txn: Transaction, keys: &[&str], value: &str) -> tikv_client::Result<()> {
    for key in keys {
        txn.put(key.to_string(), value).await?;
    }
    txn.commit().await.map(drop)
}

async fn read(client: &TransactionClient, key: &str) -> Option<String> {
    let value = optimistic(client).await.get(key.to_owned()).await.unwrap();
    value.map(|value| String::from_utf8(value).unwrap())
}

#[tokio::test]
async fn every_kind_of_commit_works_across_splits_and_leaders() {
    let (sim, client) = start().await;
    let keys = ["a", "b", "c", "d", "e", "f"];
    let kinds = [
        TransactionOptions::new_optimistic().try_one_pc(),
        TransactionOptions::new_optimistic().use_async_commit(),
        TransactionOptions::new_pessimistic().use_async_commit(),
        TransactionOptions::new_optimistic(),
        TransactionOptions::new_pessimistic(),
    ];
    for (round, options) in kinds.into_iter().enumerate() {
        // This client does not retry the error that a new leader gives the first three kinds.
        if round >= 3 {
            sim.move_leader(keys[round]);
        }
        let value = round.to_string();
        put_all(begin(&client, options).await, &keys, &value).await.unwrap();
        // It cannot resolve its own async locks either, so let its background commit finish.
        while sim.contents().locks > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        sim.split_at(keys[round + 1]);

        let mut txn = optimistic(&client).await;
        let range = || "a".to_owned().."z".to_owned();
        let forward: Vec<_> = txn.scan(range(), 10).await.unwrap().collect();
        assert!(forward.iter().map(|pair| Vec::from(pair.0.clone())).eq(keys.map(str::as_bytes)));
        assert!(forward.iter().all(|pair| pair.1 == value.as_bytes()));
        let mut txn = optimistic(&client).await;
        assert!(txn.scan_reverse(range(), 10).await.unwrap().eq(forward.into_iter().rev()));
        let mut txn = optimistic(&client).await;
        assert_eq!(txn.batch_get(keys.map(String::from)).await.unwrap().count(), keys.len());
    }
}

#[tokio::test]
async fn the_second_of_two_writers_loses() {
    let (_sim, client) = start().await;
    let (first, second) = (optimistic(&client).await, optimistic(&client).await);
    put_all(first, &["k"], "first").await.unwrap();
    let error = put_all(second, &["k"], "second").await.unwrap_err();
    assert!(format!("{error:?}").contains("WriteConflict"), "{error:?}");
    assert_eq!(read(&client, "k").await.unwrap(), "first");
}

#[tokio::test]
async fn contending_pessimistic_increments_all_count() {
    let (sim, client) = start().await;
    sim.set_faults(Faults { split: 0.2, duplicate: 0.1, ..Faults::default() });
    let increment = async || {
        let mut txn = begin(&client, TransactionOptions::new_pessimistic()).await;
        let attempt = async {
            let count = txn.get_for_update("count".to_owned()).await?.map_or(0, |value| value[0]);
            txn.put("count".to_owned(), vec![count + 1]).await?;
            txn.commit().await
        };
        let succeeded = attempt.await.is_ok();
        if !succeeded {
            txn.rollback().await.unwrap();
        }
        succeeded
    };
    let worker = async || {
        for _ in 0..10 {
            while !increment().await {}
        }
    };
    tokio::join!(worker(), worker(), worker());
    assert_eq!(read(&client, "count").await.unwrap().as_bytes(), [30]);
}

#[tokio::test]
async fn a_reader_cleans_up_after_a_dead_writer() {
    let (sim, client) = start().await;
    sim.split_at("b");
    put_all(optimistic(&client).await, &["a", "b"], "old").await.unwrap();
    assert_eq!(read(&client, "b").await.unwrap(), "old");
    let dead = Raw::connect(&sim.pd_address(), "dead").await;
    for (commits_primary, value) in [(false, "old"), (true, "new")] {
        let start = dead.begin(&["a=new"]).await;
        let mut secondary = dead.prewrite(start, &["b=new"]);
        secondary.primary_lock = dead.key("a");
        dead.must_prewrite(secondary).await;
        if commits_primary {
            assert_eq!(dead.commit(start, dead.ts().await, &["a"]).await, None);
        }
        sim.advance_clock(Duration::from_secs(10));
        assert_eq!(read(&client, "b").await.unwrap(), value);
        assert_eq!(sim.contents().locks, 0);
    }
}

#[tokio::test]
async fn a_resent_one_phase_commit_is_applied_once() {
    let (sim, client) = start().await;
    sim.once(|call| call.method == Method::Prewrite, Verdict::DropReply);
    let txn = begin(&client, TransactionOptions::new_optimistic().try_one_pc()).await;
    put_all(txn, &["k"], "1").await.unwrap();
    assert_eq!((sim.counts().of(Method::Prewrite), sim.contents().versions), (2, 1));
}

#[tokio::test]
async fn collection_works_once_the_collector_has_announced_itself() {
    let (sim, client) = start().await;
    for value in ["1", "2", "3"] {
        put_all(optimistic(&client).await, &["k"], value).await.unwrap();
    }
    sim.split_at("m");
    let raw = Raw::connect(&sim.pd_address(), "raw").await;
    raw.begin(&["stranded=1"]).await;
    sim.advance_clock(Duration::from_secs(600));
    let safe_point = sim.timestamp();
    let collect = async || client.gc(Timestamp::from_version(safe_point)).await;
    assert!(!collect().await.unwrap_or(false));
    assert_eq!(sim.gc_safe_point(), 0);

    raw.hold("gc_worker", safe_point, i64::MAX).await;
    assert!(collect().await.unwrap());
    assert_eq!(sim.contents(), Contents { keys: 1, versions: 1, locks: 0 });
    assert_eq!(read(&client, "k").await.unwrap(), "3");
}
