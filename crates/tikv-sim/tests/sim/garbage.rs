//! Safe points, and what goes when they move.

use std::time::Duration;

use rutile_tikv_proto::kvrpcpb::{Op, ResolveLockRequest, ScanLockRequest};
use rutile_tikv_proto::pdpb::{UpdateGcSafePointRequest, UpdateServiceGcSafePointRequest};
use tikv_sim::{Contents, LockKind, PlantedLock};

use crate::raw::{Raw, simulated};

impl Raw {
    /// Sets a service's safe point, and returns the lowest of all unless refused.
    pub async fn hold(&self, service: &'static str, safe_point: u64, ttl: i64) -> Option<u64> {
        let (header, service_id) = (self.header, service.into());
        let request = UpdateServiceGcSafePointRequest { header, service_id, safe_point, ttl };
        let reply = self.pd.clone().update_service_gc_safe_point(request).await;
        let reply = reply.unwrap().into_inner();
        reply.header.unwrap().error.is_none().then_some(reply.min_safe_point)
    }

    async fn advance(&self, safe_point: u64) -> Option<u64> {
        let request = UpdateGcSafePointRequest { header: self.header, safe_point };
        let reply = self.pd.clone().update_gc_safe_point(request).await.unwrap().into_inner();
        reply.header.unwrap().error.is_none().then_some(reply.new_safe_point)
    }
}

#[tokio::test]
async fn collection_keeps_what_the_safe_point_sees_and_older_reads_are_silently_wrong() {
    let (sim, db) = simulated().await;
    let old = db.write(&["kept=1", "gone=1", "only-locked"]).await;
    db.rollback(db.ts().await, &["kept"]).await;
    let safe_point = db.write(&["kept=2", "-gone"]).await;
    let last = db.write(&["kept=3"]).await;
    assert_eq!(sim.contents(), Contents { keys: 3, versions: 7, locks: 0 });

    db.hold("gc_worker", safe_point, i64::MAX).await;
    assert_eq!(db.advance(safe_point).await, Some(safe_point));
    assert_eq!(sim.contents(), Contents { keys: 1, versions: 2, locks: 0 });
    assert_eq!(db.read_at("kept", safe_point).await, "2");
    assert_eq!(db.read_at("kept", old).await, "(none)");

    db.hold("gc_worker", last, i64::MAX).await;
    db.advance(last).await;
    assert_eq!(sim.contents().versions, 1);
}

#[tokio::test]
async fn the_safe_point_passes_neither_the_collector_nor_a_live_service() {
    let (sim, db) = simulated().await;
    assert_eq!(db.advance(100).await, None);
    assert_eq!(db.hold("gc_worker", 100, 60).await, None);
    db.hold("backup", 50, 600).await;
    db.hold("feed", 70, 6000).await;
    assert_eq!(db.hold("gc_worker", 100, i64::MAX).await, Some(50));
    assert_eq!((db.advance(51).await, db.advance(50).await), (None, Some(50)));
    assert_eq!(db.advance(10).await, Some(50));
    assert_eq!(db.hold("too late", 10, 600).await, Some(50));

    sim.advance_clock(Duration::from_secs(602));
    assert_eq!(db.hold("gc_worker", 100, i64::MAX).await, Some(70));
    assert_eq!(db.hold("feed", 0, 0).await, Some(100));
    assert_eq!(sim.gc_safe_point(), 50);
}

#[tokio::test]
#[should_panic(expected = "TiKV would crash")]
async fn a_shared_lock_is_a_wrapper_and_resolving_that_fails_the_test() {
    let (sim, db) = simulated().await;
    for (kind, start_ts) in [(LockKind::Shared, 5), (LockKind::SharedPessimistic, 6)] {
        sim.plant_lock(PlantedLock { kind, key: b"k", primary: b"p", start_ts });
    }
    let locks = db.send(ScanLockRequest { max_version: 10, ..Default::default() }).await.locks;
    let [wrapper] = &locks[..] else { panic!("{locks:?}") };
    assert_eq!((wrapper.lock_type(), wrapper.lock_version), (Op::SharedLock, 0));
    let holders = wrapper.shared_lock_infos.iter().map(|it| (it.lock_type(), it.lock_version));
    assert_eq!(Vec::from_iter(holders), [(Op::Lock, 5), (Op::PessimisticLock, 6)]);

    let keys = vec![wrapper.key.clone()];
    assert!(db.send(ResolveLockRequest { keys, ..Default::default() }).await.error.is_some());
}
