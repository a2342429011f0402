//! PD's answers to the calls for garbage collection: first those of PD 8, then those of PD 9.

use rutile_tikv_proto::pdpb::*;

use super::pd::header;
use crate::cluster::COLLECTOR;
use crate::world::World;

pub fn safe_point(world: &World, _: GetGcSafePointRequest) -> GetGcSafePointResponse {
    let safe_point = world.cluster.lock().safe_points.current();
    GetGcSafePointResponse { header: header(None), safe_point }
}

pub fn update_safe_point(
    world: &World,
    request: UpdateGcSafePointRequest,
) -> UpdateGcSafePointResponse {
    match world.cluster.lock().collect(request.safe_point) {
        Ok(new_safe_point) => UpdateGcSafePointResponse { header: header(None), new_safe_point },
        Err(why) => UpdateGcSafePointResponse { header: header(Some(why)), new_safe_point: 0 },
    }
}

pub fn hold_safe_point(
    world: &World,
    request: UpdateServiceGcSafePointRequest,
) -> UpdateServiceGcSafePointResponse {
    match world.cluster.lock().hold(&request.service_id, request.safe_point, request.ttl) {
        Ok(lowest) => UpdateServiceGcSafePointResponse {
            header: header(None),
            service_id: lowest.service,
            ttl: lowest.ttl,
            min_safe_point: lowest.safe_point,
        },
        Err(why) => {
            UpdateServiceGcSafePointResponse { header: header(Some(why)), ..Default::default() }
        }
    }
}

pub fn state(world: &World, _: GetGcStateRequest) -> GetGcStateResponse {
    let points = &world.cluster.lock().safe_points;
    let state = GcState { txn_safe_point: points.granted(), gc_safe_point: points.current() };
    GetGcStateResponse { header: header(None), gc_state: Some(state) }
}

pub fn advance_txn_safe_point(
    world: &World,
    request: AdvanceTxnSafePointRequest,
) -> AdvanceTxnSafePointResponse {
    match world.cluster.lock().hold(&COLLECTOR, request.target, i64::MAX) {
        Ok(lowest) => AdvanceTxnSafePointResponse {
            header: header(None),
            new_txn_safe_point: lowest.safe_point,
            blocker_description: match lowest.safe_point < request.target {
                true => format!("GCBarrier {{ BarrierID: \"{}\" }}", lowest.service.escape_ascii()),
                false => String::new(),
            },
        },
        Err(why) => AdvanceTxnSafePointResponse { header: header(Some(why)), ..Default::default() },
    }
}

pub fn advance_safe_point(
    world: &World,
    request: AdvanceGcSafePointRequest,
) -> AdvanceGcSafePointResponse {
    let mut cluster = world.cluster.lock();
    let refusal = match request.target < cluster.safe_points.current() {
        true => Some("trying to update GC safe point to a smaller value".into()),
        false => cluster.collect(request.target).err(),
    };
    let new_gc_safe_point = if refusal.is_none() { request.target } else { 0 };
    AdvanceGcSafePointResponse { header: header(refusal), new_gc_safe_point }
}

pub fn set_barrier(world: &World, request: SetGcBarrierRequest) -> SetGcBarrierResponse {
    let SetGcBarrierRequest { barrier_id, barrier_ts, ttl_seconds, .. } = request;
    let mut cluster = world.cluster.lock();
    let refusal = if ttl_seconds <= 0 || COLLECTOR == barrier_id {
        Some("invalid argument".into())
    } else if barrier_ts < cluster.safe_points.granted() {
        Some("trying to set a GC barrier which is already behind the txn safe point".into())
    } else {
        cluster.hold(barrier_id.as_bytes(), barrier_ts, ttl_seconds).err()
    };
    SetGcBarrierResponse { header: header(refusal) }
}

pub fn delete_barrier(world: &World, request: DeleteGcBarrierRequest) -> DeleteGcBarrierResponse {
    let refusal = world.cluster.lock().hold(request.barrier_id.as_bytes(), 0, 0).err();
    DeleteGcBarrierResponse { header: header(refusal) }
}
