//! PD's part in garbage collection.
//!
//! A collector first *proposes* a point, which PD lowers to what backups and other services still
//! hold. It then resolves all older locks, and *publishes* the point for the stores to act on.
//!
//! | step | PD 8.5 | later |
//! |---|---|---|
//! | read | GetGCSafePoint, and the lowest service safe point | GetGCState |
//! | hold | a service safe point | SetGCBarrier, DeleteGCBarrier |
//! | propose | the service safe point of `gc_worker` | AdvanceTxnSafePoint |
//! | publish | UpdateGCSafePoint | AdvanceGCSafePoint |
//!
//! The later calls fail where the older ones ignore a request that comes too late. So each attempt
//! reads the state first, and one that loses a race is put right by the next.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rutile_tikv_proto::pdpb::{self, GcState, UpdateServiceGcSafePointResponse};
use tonic::{Code, Response};

use super::{Pd, ask};
use crate::Timestamp;
use crate::backoff::within;
use crate::error::{Failure, Result};
use crate::transport;

/// The service whose safe point stands for the collector itself. PD requires it never to expire.
const COLLECTOR: &str = "gc_worker";

/// PD 8.5 tells the lowest service safe point only in reply to a change. This service never has
/// one, so withdrawing it changes nothing.
const READER: &str = "rutile-reader";

/// How far collection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SafePoints {
    /// The point that a collector has been granted. It is too late to hold anything older.
    pub granted: Timestamp,
    /// The point up to which stores drop versions.
    pub published: Timestamp,
}

impl Pd {
    pub async fn safe_points(&self, deadline: Instant) -> Result<SafePoints> {
        let attempt = || async {
            if let Some(state) = self.gc_state(deadline).await? {
                return Ok(SafePoints {
                    granted: state.txn_safe_point,
                    published: state.gc_safe_point,
                });
            }
            let reply = ask!(self, deadline, get_gc_safe_point, GetGcSafePointRequest {}).await?;
            let lowest = self.update_service(READER, 0, 0, deadline).await?;
            Ok(SafePoints { granted: lowest.min_safe_point, published: reply.safe_point })
        };
        self.persist(deadline, attempt).await
    }

    /// Keeps collection from passing `wanted` for `seconds`. Returns false if it is too late.
    pub async fn hold(
        &self,
        service: &str,
        wanted: Timestamp,
        seconds: i64,
        deadline: Instant,
    ) -> Result<bool> {
        let attempt = || async {
            let Some(state) = self.gc_state(deadline).await? else {
                let lowest = self.update_service(service, wanted, seconds, deadline).await?;
                return Ok(lowest.min_safe_point <= wanted);
            };
            if state.txn_safe_point > wanted {
                return Ok(false);
            }
            let set = ask!(
                self,
                deadline,
                set_gc_barrier,
                SetGcBarrierRequest {
                    barrier_id: service.into(),
                    barrier_ts: wanted,
                    ttl_seconds: seconds
                }
            );
            set.await.map(|_| true)
        };
        self.persist(deadline, attempt).await
    }

    pub async fn release(&self, service: &str, deadline: Instant) -> Result<()> {
        let attempt = || async {
            if self.gc_state(deadline).await?.is_none() {
                return self.update_service(service, 0, 0, deadline).await.map(drop);
            }
            let barrier_id = service.into();
            let delete =
                ask!(self, deadline, delete_gc_barrier, DeleteGcBarrierRequest { barrier_id });
            delete.await.map(drop)
        };
        self.persist(deadline, attempt).await
    }

    /// Returns how much of `target` is granted, and who holds the rest back.
    pub async fn propose(
        &self,
        target: Timestamp,
        deadline: Instant,
    ) -> Result<(Timestamp, Option<String>)> {
        let attempt = || async {
            Ok(match self.gc_state(deadline).await? {
                None => {
                    let lowest = self.update_service(COLLECTOR, target, i64::MAX, deadline).await?;
                    (lowest.min_safe_point, lowest.service_id.escape_ascii().to_string())
                }
                Some(state) if state.txn_safe_point >= target => (target, String::new()),
                Some(_) => {
                    let advance = ask!(
                        self,
                        deadline,
                        advance_txn_safe_point,
                        AdvanceTxnSafePointRequest { target }
                    );
                    let reply = advance.await?;
                    (reply.new_txn_safe_point, reply.blocker_description)
                }
            })
        };
        let (granted, holder) = self.persist(deadline, attempt).await?;
        Ok((granted.min(target), (granted < target).then_some(holder)))
    }

    /// Returns the published point, which another collector may have moved beyond `target`.
    pub async fn publish(&self, target: Timestamp, deadline: Instant) -> Result<Timestamp> {
        let attempt = || async {
            match self.gc_state(deadline).await? {
                None => {
                    let update = ask!(
                        self,
                        deadline,
                        update_gc_safe_point,
                        UpdateGcSafePointRequest { safe_point: target }
                    );
                    Ok(update.await?.new_safe_point)
                }
                Some(state) if state.gc_safe_point >= target => Ok(state.gc_safe_point),
                Some(_) => {
                    let advance = ask!(
                        self,
                        deadline,
                        advance_gc_safe_point,
                        AdvanceGcSafePointRequest { target }
                    );
                    Ok(advance.await?.new_gc_safe_point)
                }
            }
        };
        self.persist(deadline, attempt).await
    }

    /// One attempt to read the state, which gives `None` if the leader has only the older calls.
    async fn gc_state(&self, deadline: Instant) -> Result<Option<GcState>, Failure> {
        let leader = self.leader(deadline).await?;
        if leader.lacks_gc_state.load(Relaxed) {
            return Ok(None);
        }
        let request = self.transport.request(pdpb::GetGcStateRequest { header: leader.header });
        let call = async {
            match leader.stub.clone().get_gc_state(request).await {
                Err(status) if status.code() == Code::Unimplemented => Ok(Response::new(None)),
                reply => reply.map(|reply| reply.map(Some)),
            }
        };
        self.counters.pd_requests.add(1);
        let until = within(self.transport.request_timeout, deadline);
        let reply = transport::reply(&leader.label, until, call).await;
        let Some(reply) = reply.inspect_err(|failure| self.blame(&leader, failure))? else {
            leader.lacks_gc_state.store(true, Relaxed);
            return Ok(None);
        };
        self.check_reply(&leader, reply.header.as_ref())?;
        reply.gc_state.map(Some).ok_or_else(|| Failure::rejected("PD's reply has no GC state"))
    }

    /// One attempt to set a service's safe point. The reply describes the lowest of all.
    async fn update_service(
        &self,
        service: &str,
        safe_point: Timestamp,
        ttl: i64,
        deadline: Instant,
    ) -> Result<UpdateServiceGcSafePointResponse, Failure> {
        let service_id = service.to_owned().into();
        let update = ask!(
            self,
            deadline,
            update_service_gc_safe_point,
            UpdateServiceGcSafePointRequest { service_id, ttl, safe_point }
        );
        update.await
    }
}
