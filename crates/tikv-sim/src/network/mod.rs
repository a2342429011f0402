//! Everything between a client and the node that serves it.
//!
//! A call is judged once, on arrival: by whether its client is cut off, then by the test's hook,
//! then by chance. From there it is a message in flight, which its caller cannot take back. A lost
//! request and a lost reply look the same to the caller.

mod call;
mod chaos;
mod gate;
mod meter;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rutile_tikv_proto::errorpb;
use rutile_tikv_proto::kvrpcpb::KeyError;
use tokio::time::{Instant, sleep, sleep_until};
use tonic::{Response, Status};

pub use self::call::{Call, Method, Verdict};
pub use self::chaos::Chaos;
pub use self::gate::Gate;
pub use self::meter::{Counts, Meter, Trace, Traced};
use crate::cluster::Served;
use crate::controls::Controls;
use crate::world::{NodeId, World};

pub type Hook = Arc<Mutex<dyn FnMut(&Call) -> Verdict + Send>>;

/// What tests have arranged for calls.
#[derive(Default)]
pub struct Script {
    pub latency: Duration,
    pub hook: Option<Hook>,
    pub cut_off: HashSet<String>,
}

/// A request on its way to one node.
pub trait Rpc: Clone + Send + 'static {
    type Reply: Send + 'static;

    fn serve(self, world: &World) -> impl Future<Output = Served<Self::Reply>> + Send;

    /// The reply that carries a region error, if this kind of reply can.
    fn refusal(error: errorpb::Error) -> Option<Self::Reply>;

    /// The reply that carries a key error, if this kind of reply can.
    fn key_refusal(_error: KeyError) -> Option<Self::Reply> {
        None
    }
}

/// A call that has arrived and been judged.
#[derive(Clone)]
pub struct Transit {
    controls: Controls,
    client: String,
    node: NodeId,
    arrived: u64,
    due: Option<Instant>,
    verdict: Verdict,
}

/// Carries a unary call, in a task of its own so that it outlives a caller that gives up.
pub async fn deliver<R: Rpc>(
    controls: &Controls,
    node: NodeId,
    call: Call,
    rpc: R,
) -> Result<Response<R::Reply>, Status> {
    let transit = Transit::admit(controls, node, call);
    let is_limited = matches!(transit.verdict, Verdict::RateLimit);
    match tokio::spawn(transit.complete(rpc)).await {
        Ok(Some(reply)) => Ok(Response::new(reply)),
        Ok(None) if is_limited => Err(Status::resource_exhausted("rate limit exceeded")),
        Ok(None) => Err(loss(controls).await),
        Err(panic) => Err(Status::internal(format!("the simulator failed: {panic}"))),
    }
}

/// What the caller of a lost call gets, in the end.
pub async fn loss(controls: &Controls) -> Status {
    let silence = controls.world.chaos.lock().faults.silence;
    if !silence.is_zero() {
        sleep(silence).await;
    }
    Status::unavailable("the simulator lost this call")
}

impl Transit {
    pub fn admit(controls: &Controls, node: NodeId, call: Call) -> Self {
        let world = &controls.world;
        let arrived = world.meter.lock().arrive(&call);
        let (latency, hook, cut_off) = {
            let script = world.script.lock();
            (script.latency, script.hook.clone(), script.cut_off.contains(&call.client))
        };
        // No other lock is held here, so the hook may use the controls.
        let mut verdict = match hook {
            _ if cut_off => Verdict::DropRequest,
            Some(hook) => hook.lock()(&call),
            None => Verdict::Pass,
        };
        if matches!(verdict, Verdict::Pass) {
            let faults;
            (verdict, faults) = world.chaos.lock().strike(controls, &call);
            world.meter.lock().counts.faults += faults;
        }
        let due = (!latency.is_zero()).then(|| Instant::now() + latency);
        Self { controls: controls.clone(), client: call.client, node, arrived, due, verdict }
    }

    /// The reply, unless the call is lost.
    pub async fn complete<R: Rpc>(self, rpc: R) -> Option<R::Reply> {
        if let Some(due) = self.due {
            sleep_until(due).await;
        }
        let reply = self.carry_out(rpc).await;
        let world = &self.controls.world;
        world.meter.lock().reply(self.arrived);
        reply.filter(|_| !world.script.lock().cut_off.contains(&self.client))
    }

    async fn carry_out<R: Rpc>(&self, rpc: R) -> Option<R::Reply> {
        match &self.verdict {
            Verdict::Pass => self.serve(rpc).await,
            Verdict::DropRequest | Verdict::RateLimit => None,
            Verdict::DropReply => self.serve(rpc).await.and(None),
            Verdict::Delay(delay) => {
                sleep(*delay).await;
                self.serve(rpc).await
            }
            Verdict::DelayReply(delay) => {
                let reply = self.serve(rpc).await;
                sleep(*delay).await;
                reply
            }
            Verdict::Hold(gate) => gate.pass(self.serve(rpc)).await,
            Verdict::HoldReply(gate) => {
                let reply = self.serve(rpc).await;
                gate.pass(async { reply }).await
            }
            Verdict::Duplicate(gate) => {
                let reply = self.serve(rpc.clone()).await;
                let (copy, gate) = (self.clone(), gate.clone());
                tokio::spawn(async move { gate.pass(copy.serve(rpc)).await });
                reply
            }
            Verdict::Refuse(error) => R::refusal(error.as_ref().clone()),
            Verdict::TimeOut => {
                let abort = "Error(Txn(Error(Engine(Error(Timeout(139ms))))))".into();
                R::key_refusal(KeyError { abort, ..Default::default() })
            }
            Verdict::Undetermined => {
                self.serve(rpc).await?;
                let undetermined_result = Some(errorpb::UndeterminedResult {});
                R::refusal(errorpb::Error { undetermined_result, ..Default::default() })
            }
        }
    }

    async fn serve<R: Rpc>(&self, rpc: R) -> Option<R::Reply> {
        let world = &self.controls.world;
        if !world.node(self.node).is_up_once_thawed().await {
            return None;
        }
        let Served { reply, wrote } = rpc.serve(world).await;
        if wrote {
            world.meter.lock().raft_write(self.arrived);
        }
        Some(reply)
    }
}
