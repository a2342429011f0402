//! Counts, traces and PD's clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rutile_tikv_proto::timestamp::{compose, physical_ms};
use tikv_sim::{Config, Gate, Method, Verdict};

use crate::raw::{simulated, simulated_with};

#[tokio::test]
async fn only_requests_that_change_data_are_raft_writes() {
    let (sim, db) = simulated().await;
    let start = db.begin(&["k=1"]).await;
    db.must_prewrite(db.prewrite(start, &["k=1"])).await;
    db.send(db.prewrite(db.ts().await, &["k=2"])).await;
    db.read("k").await;
    let counts = sim.counts();
    assert_eq!(
        (counts.of(Method::Prewrite), counts.of(Method::Get), counts.raft_writes),
        (3, 1, 1)
    );
    sim.reset_counts();
    assert_eq!(sim.counts().total(), 0);
}

#[tokio::test]
async fn overlapping_calls_are_one_round_trip() {
    let (sim, db) = simulated().await;
    let (route, gate) = (db.route("").await, Gate::new());
    sim.once(|call| call.has_key("slow"), Verdict::Hold(gate.clone()));
    sim.reset_trace();
    let start = db.ts().await;
    let get = async |name| db.send_via(&route, db.get(name, start)).await.unwrap();
    tokio::join!(get("slow"), async {
        gate.reached().await;
        get("quick").await;
        gate.open();
    });
    db.send_via(&route, db.one_pc(start, &["k=1"])).await.unwrap();

    let trace = sim.trace();
    assert_eq!(trace.methods(), [Method::Tso, Method::Get, Method::Get, Method::Prewrite]);
    assert_eq!((trace.sequential_round_trips(), trace.raft_writes()), (3, 1));
    assert_eq!(trace.filter(|call| call.start_ts == start).sequential_round_trips(), 2);
}

#[tokio::test]
async fn latency_delays_pipelined_timestamps_together() {
    let latency = Duration::from_millis(300);
    let (sim, db) = simulated().await;
    sim.set_latency(latency);
    sim.reset_trace();
    let began = Instant::now();
    assert!(db.timestamps(&[1, 1, 1]).await.unwrap().is_sorted());
    assert!(began.elapsed() >= latency);
    assert_eq!((sim.trace().calls.len(), sim.trace().sequential_round_trips()), (3, 1));
}

#[tokio::test]
async fn timestamps_follow_the_clock_and_never_repeat() {
    let now = Arc::new(AtomicU64::new(1000));
    let clock = Arc::clone(&now);
    let config = Config::default().with_clock(move || clock.load(Ordering::Relaxed));
    let (sim, db) = simulated_with(config).await;
    let batches = db.timestamps(&[1, 200_000, 100_000]).await.unwrap();
    assert_eq!(batches, [compose(1000, 1), compose(1000, 200_001), compose(1001, 100_000)]);
    now.store(500, Ordering::Relaxed);
    assert_eq!(db.ts().await, compose(1001, 100_001));
    now.store(5000, Ordering::Relaxed);
    sim.advance_clock(Duration::from_secs(2));
    assert_eq!(physical_ms(db.ts().await), 7000);
    assert!(db.timestamps(&[0]).await.is_err());
}

#[tokio::test]
async fn the_clock_moves_in_steps_and_stands_still_after_a_jump() {
    let now = Arc::new(AtomicU64::new(1000));
    let clock = Arc::clone(&now);
    let config = Config::default().with_clock(move || clock.load(Ordering::Relaxed));
    let (sim, _) = simulated_with(config).await;
    let shown_at = |ms| {
        now.store(ms, Ordering::Relaxed);
        physical_ms(sim.timestamp())
    };
    assert_eq!([1049, 1050, 1099].map(shown_at), [1000, 1050, 1050]);
    sim.jump_clock(Duration::from_secs(5));
    assert_eq!([1100, 6099, 6100].map(shown_at), [6050, 6050, 6100]);
}
