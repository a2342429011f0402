//! Routing: splits, merges, leaders and dead stores.

use std::collections::BTreeSet;
use std::time::Duration;

use rutile_tikv_proto::key::encode;
use rutile_tikv_proto::kvrpcpb::*;
use rutile_tikv_proto::pdpb::GetMembersRequest;
use tikv_sim::Config;

use crate::raw::{simulated, simulated_with};
use crate::requests::sole;

#[tokio::test]
async fn a_split_or_merge_makes_routes_stale() {
    let (sim, db) = simulated().await;
    db.write(&["a=1", "z=2"]).await;
    let whole = db.route("a").await;
    sim.split_at("m");
    let error = db.send_via(&whole, db.get("a", 1)).await.unwrap().region_error.unwrap();
    let halves = error.epoch_not_match.unwrap().current_regions;
    assert_eq!((&halves[0].start_key, &halves[1].end_key), (&encode(b"m"), &encode(b"m")));
    assert_eq!([db.read("a").await, db.read("z").await], ["1", "2"]);

    let (left, right) = (db.route("a").await, db.route("m").await);
    sim.merge_at("m");
    let error = db.send_via(&right, db.get("z", 1)).await.unwrap().region_error.unwrap();
    assert!(error.region_not_found.is_some());
    let error = db.send_via(&left, db.get("a", 1)).await.unwrap().region_error.unwrap();
    assert!(error.epoch_not_match.is_some());
}

#[tokio::test]
async fn a_region_serves_nothing_beyond_its_bounds() {
    let (sim, db) = simulated().await;
    let now = db.write(&["a=1", "z=2"]).await;
    sim.split_at("m");
    let straddling = db.send(db.prewrite(db.ts().await, &["a=3", "z=3"])).await;
    assert!(sole(straddling.errors).abort.contains("NotInRange"));
    let beyond = db.send(db.scan("a", "n", now)).await;
    assert!(beyond.error.as_ref().unwrap().abort.contains("InvalidReqRange"));
    assert_eq!(beyond.pairs[0].error.as_deref(), beyond.error.as_ref());

    assert_eq!(db.rows(db.send(db.scan("a", "", now)).await.pairs), ["a=1"]);
    let down = |from| ScanRequest { reverse: true, ..db.scan(from, "", now) };
    assert_eq!(db.rows(db.send(down("zz")).await.pairs), ["z=2"]);
    assert_eq!(db.send_at(b"z", down("")).await.pairs, []);
}

#[tokio::test]
async fn a_scan_that_would_crash_a_store_is_refused() {
    let (sim, db) = simulated().await;
    let reply = db.send(ScanRequest { limit: u32::MAX, ..db.scan("a", "z", 1) }).await;
    assert!(reply.error.unwrap().abort.contains("would crash"));
    assert_eq!(sim.take_crashes().len(), 1);
}

#[tokio::test]
async fn regions_split_as_they_grow() {
    let config = Config { region_split_bytes: 10_000, ..Config::default() };
    let (sim, db) = simulated_with(config).await;
    let value = "v".repeat(1000);
    for index in 0..50 {
        db.write(&[&format!("{index:02}={value}")]).await;
    }
    assert_eq!(sim.region_count(), 5);
    assert_eq!(db.read("25").await, value);
    let leaders = (0..50).filter_map(|index| sim.leader_of(format!("{index:02}")));
    assert_eq!(BTreeSet::from_iter(leaders), BTreeSet::from([1, 2, 3]));
}

#[tokio::test]
async fn a_hibernating_region_elects_nobody_until_a_follower_is_asked() {
    let config = Config { hibernate: true, election_delay: Duration::ZERO, ..Config::default() };
    let (sim, db) = simulated_with(config).await;
    sim.move_leader("k");
    let follower = db.route("k").await;
    assert_eq!(sim.move_leader("k"), Some(3));
    sim.freeze_store(3);
    sim.finish_elections();
    assert_eq!(sim.leader_of("k"), None);
    let error = db.send_via(&follower, db.get("k", 1)).await.unwrap().region_error.unwrap();
    assert_eq!(error.not_leader.unwrap().leader.unwrap().store_id, 3);
    assert_eq!(sim.leader_of("k"), Some(1));
}

#[tokio::test]
async fn only_pds_leader_gives_timestamps() {
    let (sim, db) = simulated_with(Config { pd_members: 3, ..Config::default() }).await;
    db.ts().await;
    assert_eq!(sim.move_pd_leader(), 2);
    assert_eq!(db.timestamps(&[1]).await.unwrap_err().message(), "not leader");
    let members = db.pd.clone().get_members(GetMembersRequest::default()).await.unwrap();
    let members = members.into_inner();
    assert_eq!((members.members.len(), members.leader.unwrap().member_id), (3, 2));
}

#[tokio::test]
async fn destroying_an_open_range_would_crash_a_store() {
    let (sim, db) = simulated().await;
    let request = UnsafeDestroyRangeRequest { start_key: "a".into(), ..Default::default() };
    let reply = db.route("a").await.store.unsafe_destroy_range(request).await.unwrap();
    assert!(reply.into_inner().error.contains("would crash"));
    assert_eq!(sim.take_crashes().len(), 1);
}

#[tokio::test]
async fn a_new_leader_forgets_pessimistic_locks_and_must_learn_the_time() {
    let (sim, db) = simulated().await;
    let start = db.begin(&["prewritten=1"]).await;
    db.must_lock(db.lock(start, "locked")).await;
    let (old, reader) = (db.route("k").await, db.ts().await);
    db.read_at("k", reader).await;
    let leader = sim.move_leader("k").unwrap();

    let error = db.send_via(&old, db.get("k", 1)).await.unwrap().region_error.unwrap();
    assert_eq!(error.not_leader.unwrap().leader.unwrap().store_id, leader);
    assert_eq!(sim.contents().locks, 1);
    let new = db.route("k").await;
    let commit = async || db.send_via(&new, db.one_pc(start, &["k=1"])).await.unwrap();
    assert!(commit().await.region_error.unwrap().max_timestamp_not_synced.is_some());
    assert!(commit().await.one_pc_commit_ts > reader);
}

#[tokio::test]
async fn regions_need_an_election_and_a_majority_to_outlive_a_store() {
    let config = Config { election_delay: Duration::MAX, ..Config::default() };
    let (sim, db) = simulated_with(config).await;
    db.write(&["k=1"]).await;
    let first = db.route("k").await;
    sim.kill_store(1);
    assert!(db.send_via(&first, db.get("k", 1)).await.is_err());
    assert_eq!(sim.leader_of("k"), None);
    sim.finish_elections();
    assert_eq!((sim.leader_of("k"), db.read("k").await), (Some(2), "1".into()));

    sim.kill_store(3);
    sim.finish_elections();
    let reply = db.send_via(&db.route("k").await, db.get("k", 1)).await.unwrap();
    assert_eq!(reply.region_error.unwrap().not_leader.unwrap().leader, None);
    sim.revive_store(1);
    sim.finish_elections();
    assert_eq!((sim.leader_of("k"), db.read("k").await), (Some(1), "1".into()));
}

#[tokio::test]
async fn an_election_ends_by_itself() {
    let (sim, db) = simulated().await;
    sim.kill_store(1);
    let elected = async {
        while sim.leader_of("k").is_none() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), elected).await.unwrap();
    assert_eq!(db.read("k").await, "(none)");
}
