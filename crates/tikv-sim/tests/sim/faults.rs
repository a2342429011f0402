//! Scripted and random faults.

use std::time::Duration;

use rutile_tikv_proto::kvrpcpb::PessimisticRollbackRequest;
use tikv_sim::{Config, Faults, Gate, Health, Method, Verdict};
use tokio::time::{sleep, timeout};
use tonic::Code;

use crate::raw::{Raw, simulated, simulated_with};

const DELAY: Duration = Duration::from_millis(50);

/// Drives `call` until `later` has finished, and fails if the call ends first.
async fn assert_outlasts(call: impl Future, later: impl Future) {
    tokio::select! {
        biased;
        _ = call => panic!("the call has ended"),
        _ = later => {}
    }
}

async fn until(condition: impl Fn() -> bool) {
    let poll = async {
        while !condition() {
            sleep(Duration::from_millis(1)).await;
        }
    };
    timeout(Duration::from_secs(60), poll).await.unwrap();
}

#[tokio::test]
async fn a_verdict_decides_what_is_applied_and_what_is_heard() {
    let (sim, db) = simulated().await;
    let route = db.route("").await;
    let cases = [
        (Verdict::Pass, "committed", "1"),
        (Verdict::Delay(DELAY), "committed", "1"),
        (Verdict::DelayReply(DELAY), "committed", "1"),
        (Verdict::DropRequest, "lost", "(none)"),
        (Verdict::DropReply, "lost", "1"),
        (Verdict::busy(), "busy", "(none)"),
        (Verdict::Undetermined, "undetermined", "1"),
    ];
    for (index, (verdict, heard, value)) in cases.into_iter().enumerate() {
        let key = index.to_string();
        let request = db.one_pc(db.ts().await, &[&format!("{key}=1")]);
        sim.once(move |call| call.client == "raw" && call.has_key(index.to_string()), verdict);
        let outcome = match db.send_via(&route, request).await.map(|reply| reply.region_error) {
            Ok(None) => "committed",
            Ok(Some(error)) if error.server_is_busy.is_some() => "busy",
            Ok(Some(error)) if error.undetermined_result.is_some() => "undetermined",
            Err(status) if status.code() == Code::Unavailable => "lost",
            other => panic!("{other:?}"),
        };
        assert_eq!((outcome, db.read(&key).await.as_str()), (heard, value), "case {index}");
    }
}

#[tokio::test]
async fn a_held_request_is_served_after_its_caller_has_given_up() {
    let (sim, db) = simulated().await;
    let gate = Gate::new();
    sim.once(|call| call.method == Method::Prewrite, Verdict::Hold(gate.clone()));
    tokio::select! {
        _ = db.begin(&["k=1"]) => panic!("the request was not held"),
        () = gate.reached() => {}
    }
    assert_eq!(db.read("k").await, "(none)");
    gate.blocking_drain();
    assert_eq!(db.read("k").await, "(locked)");
}

#[tokio::test]
async fn a_held_reply_follows_its_effect() {
    let (sim, db) = simulated().await;
    let gate = Gate::new();
    sim.once(|call| call.method == Method::Prewrite, Verdict::HoldReply(gate.clone()));
    let watch = async {
        gate.reached().await;
        assert_eq!(db.read("k").await, "(locked)");
        gate.open();
    };
    tokio::join!(db.begin(&["k=1"]), watch);
}

#[tokio::test]
async fn a_late_duplicate_locks_again_after_a_release_but_not_after_a_commit() {
    let (sim, db) = simulated().await;
    let gate = Gate::new();
    sim.once(|call| call.method == Method::PessimisticLock, Verdict::Duplicate(gate.clone()));
    let start = db.ts().await;
    db.must_lock(db.lock(start, "k")).await;
    let mut commit = db.pessimistic_prewrite(start, &["k=1"]);
    commit.try_one_pc = true;
    db.must_prewrite(commit).await;
    // This copy meets the commit record, and is refused.
    gate.drain().await;
    assert_eq!(sim.contents().locks, 0);

    let (gate, start) = (Gate::new(), db.ts().await);
    sim.once(|call| call.method == Method::PessimisticLock, Verdict::Duplicate(gate.clone()));
    db.must_lock(db.lock(start, "k")).await;
    let release = PessimisticRollbackRequest {
        start_version: start,
        for_update_ts: start,
        keys: db.keys(&["k"]),
        context: None,
    };
    db.send(release).await;
    assert_eq!(sim.contents().locks, 0);
    gate.drain().await;
    assert_eq!(sim.contents().locks, 1);
}

#[tokio::test]
async fn a_hook_can_kill_one_client_in_the_middle_of_a_call() {
    let (sim, db) = simulated().await;
    let victim = Raw::connect(&sim.pd_address(), "victim").await;
    let (route, start, controls) = (victim.route("k").await, victim.ts().await, sim.controls());
    sim.set_hook(move |call| {
        if call.method == Method::Prewrite {
            controls.cut_off(&call.client);
        }
        Verdict::Pass
    });
    assert!(victim.send_via(&route, victim.prewrite(start, &["k=1"])).await.is_err());
    assert!(victim.send_via(&route, victim.prewrite(start, &["other=1"])).await.is_err());
    assert!(victim.timestamps(&[1]).await.is_err());
    assert_eq!([db.read("k").await, db.read("other").await], ["(locked)", "(none)"]);
    sim.reconnect("victim");
    victim.ts().await;
}

#[tokio::test]
async fn a_loss_can_be_silent() {
    let (sim, db) = simulated().await;
    let route = db.route("k").await;
    let silent = Faults { silence: Duration::MAX, ..Faults::default() };
    sim.set_faults(Faults { lost_request: 1.0, ..silent });
    let lost = async {
        tokio::select! {
            _ = db.send_via(&route, db.get("k", 1)) => {}
            _ = db.timestamps(&[1]) => {}
        }
    };
    // Later calls to both servers are answered, while the lost ones get not even an error.
    let later = async {
        until(|| sim.counts().faults >= 2).await;
        sim.set_faults(silent);
        db.read("k").await
    };
    assert_outlasts(lost, later).await;
}

#[tokio::test]
async fn a_frozen_pd_answers_late_and_a_dead_one_never() {
    let (sim, db) = simulated().await;
    let route = db.route("k").await;
    sim.set_pd(Health::Frozen);
    sim.reset_counts();
    let mut waiting = Box::pin(db.ts());
    let later = async {
        until(|| sim.counts().total() > 0).await;
        db.send_via(&route, db.get("k", 1)).await.unwrap()
    };
    assert_outlasts(&mut waiting, later).await;
    sim.set_pd(Health::Up);
    let before = waiting.await;

    sim.set_pd(Health::Down);
    assert!(db.timestamps(&[1]).await.is_err());
    sim.set_pd(Health::Up);
    assert!(Raw::connect(&sim.pd_address(), "again").await.ts().await > before);
}

#[tokio::test]
async fn a_seed_fixes_the_faults() {
    let run = async |seed| {
        let (sim, db) = simulated_with(Config { seed, ..Config::default() }).await;
        let route = db.route("k").await;
        sim.set_faults(Faults { lost_reply: 0.3, busy: 0.3, ..Faults::default() });
        let mut outcomes = Vec::new();
        for _ in 0..50 {
            let reply = db.send_via(&route, db.get("k", 1)).await;
            outcomes.push(reply.ok().map(|reply| reply.not_found));
        }
        let struck = outcomes.iter().filter(|&&outcome| outcome != Some(true)).count();
        assert_eq!(sim.counts().faults, struck as u64);
        outcomes
    };
    assert_eq!(run(1).await, run(1).await);
    assert_ne!(run(1).await, run(2).await);
}

#[tokio::test]
async fn random_faults_reshape_the_cluster_within_bounds() {
    let (sim, db) = simulated().await;
    let route = db.route("").await;
    sim.set_faults(Faults { split: 1.0, ..Faults::default() });
    for index in 0..300 {
        db.send_via(&route, db.get(&index.to_string(), 1)).await.unwrap();
    }
    assert!((255..=256).contains(&sim.region_count()));

    sim.set_faults(Faults { leader_move: 1.0, ..Faults::default() });
    db.send_via(&route, db.get("k", 1)).await.unwrap();
    assert_eq!(sim.leader_of("k"), Some(2));

    let outage = Duration::MAX;
    sim.set_faults(Faults { store_death: 1.0, outage, ..Faults::default() });
    assert!(db.send_via(&route, db.get("k", 1)).await.is_err());
    assert_eq!(db.read("k").await, "(none)", "only one store dies at a time");
}
