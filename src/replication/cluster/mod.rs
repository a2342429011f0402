//! Follows all the shards of a Redis Cluster.
//!
//! Each shard's master is followed by a thread of its own. The thread here asks the cluster which
//! masters there are, starts and ends those threads, and hands slots from one shard to another.
//! [`rutile_data::shards`] explains how the streams are kept from harming each other.

mod command;
mod discovery;
mod leaving;
mod link;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use rutile_commands::scripting::libraries::{self, Policy};
use rutile_commands::{Call, Session};
use rutile_data::replication::{Phase, Position, ReplicationState};
use rutile_data::shards::{Cluster, KeyCount, Shard, ShardId};
use rutile_data::{Slot, Txn, keyspace};
use tokio::runtime::Handle;

use self::discovery::Discovery;
pub use self::discovery::detect;
use self::leaving::Departures;
use super::fence::Fence;
use super::{Halt, Result, session};
use crate::state::State;
use crate::transfer::cluster_nodes::ClusterView;
use crate::transfer::functions;

/// How often slots are looked at for a hand-over.
const TICK: Duration = Duration::from_millis(50);
/// How often the cluster is asked for its masters.
const DISCOVERY_INTERVAL: Duration = Duration::from_millis(250);
/// Looking at a slot takes two scans, so one transaction looks at only this many.
const SLOTS_PER_CHECK: usize = 128;

/// The thread that follows one shard's master.
struct Follower<'scope> {
    target: Target,
    is_ended: Arc<AtomicBool>,
    /// It ends with the cause if the following has to stop.
    thread: ScopedJoinHandle<'scope, Option<String>>,
}

/// A shard, and the master that it had when a thread began to follow it.
#[derive(Clone, PartialEq)]
struct Target {
    id: ShardId,
    node_id: String,
    host: String,
    port: u16,
}

impl Target {
    fn of(shard: &Shard) -> Self {
        let Shard { id, node_id, host, port, .. } = shard;
        Self { id: *id, node_id: node_id.clone(), host: host.clone(), port: *port }
    }

    fn is(&self, shard: &Shard) -> bool {
        shard.phase != Phase::Ended
            && (self.id, &self.node_id, &self.host, self.port)
                == (shard.id, &shard.node_id, &shard.host, shard.port)
    }
}

/// `named` is the view of the node that REPLICAOF has named, if that has just been asked.
pub fn run(
    fence: &Fence,
    replication: &ReplicationState,
    named: Option<ClusterView>,
) -> Result<Infallible> {
    if let Some(view) = &named
        && !replication.cluster.as_ref().is_some_and(|cluster| discovery::is_of(view, cluster))
    {
        begin(fence, replication, view)?;
    }
    change(fence, |_, cluster| {
        cluster.is_in_doubt = false;
        for shard in cluster.shards.iter_mut().filter(|shard| shard.phase != Phase::Ended) {
            shard.phase = Phase::Connecting;
        }
        Ok(())
    })?;
    thread::scope(|scope| {
        let mut followers = Vec::new();
        let ended = supervise(fence, Discovery::new(fence, named), scope, &mut followers);
        followers.iter().for_each(|follower| follower.is_ended.store(true, Relaxed));
        followers.into_iter().for_each(|follower| drop(follower.thread.join()));
        // Nothing would finish the steps after a stop, and a cut-over is refused until they are done.
        while matches!(ended, Err(Halt::Stuck(_)))
            && !fence.is_ended()
            && change(fence, |txn, cluster| cluster.step(txn))?.has_steps()
        {}
        ended
    })
}

/// Empties the database for a cluster that it has not followed before.
fn begin(fence: &Fence, replication: &ReplicationState, view: &ClusterView) -> Result<()> {
    let cluster = Cluster::default().under(&view.masters).filter(|_| view.has_slots());
    let cluster = cluster.ok_or_else(|| Halt::Lost("the cluster has assigned no slots".into()))?;
    let size = discovery::size(fence, replication, view)?;
    let replication_id = format!("{:040x}", rand::random::<u128>());
    let state = fence.services.state.clone();
    let objection = fence.write(move |txn, replication| {
        let objection = replication.objection(txn, &replication_id, size)?;
        if objection.is_none() {
            replication.cluster.replace(cluster.clone()).map(|old| old.discard(txn)).transpose()?;
            replication.position =
                Position { replication_id: replication_id.clone(), ..Position::default() };
            replication.total_bytes = 0;
            keyspace::flush(txn, None)?;
            store_libraries(txn, &state, Vec::new(), Policy::Flush)?.ok();
        }
        Ok(objection)
    })?;
    objection.map_or(Ok(()), |cause| Err(session::keep_data(&cause)))
}

/// The inner error says why a library is refused.
fn store_libraries(
    txn: &mut Txn,
    state: &State,
    sources: Vec<bytes::Bytes>,
    policy: Policy,
) -> rutile_data::Result<std::result::Result<(), String>> {
    let stored = state.with_context(|context| {
        libraries::restore(
            &mut Call { txn, session: &mut Session::default(), context },
            sources,
            policy,
        )
    });
    match stored {
        Err(rutile_commands::Error::Txn(error)) => Err(error),
        stored => Ok(stored.map_err(|error| functions::fault(error).to_string())),
    }
}

/// Commits `work`'s changes to the cluster's state.
fn change(
    fence: &Fence,
    mut work: impl FnMut(&mut Txn, &mut Cluster) -> rutile_data::Result<()> + Send + 'static,
) -> Result<Cluster> {
    fence.write(move |txn, replication| {
        let cluster = replication.cluster.get_or_insert_default();
        work(txn, cluster)?;
        let changed = cluster.clone();
        replication.sum_up_shards();
        Ok(changed)
    })
}

fn count_keys(fence: &Fence, mut count: KeyCount) -> Result<u64> {
    while !count.is_done() {
        count = fence.read(move |txn, _| count.clone().step(txn))?;
    }
    Ok(count.total)
}

fn supervise<'scope, 'env>(
    fence: &Fence<'env>,
    mut discovery: Discovery,
    scope: &'scope Scope<'scope, 'env>,
    followers: &mut Vec<Follower<'scope>>,
) -> Result<Infallible> {
    let (mut discover_at, mut departures) = (Instant::now(), Departures::default());
    while !fence.is_ended() {
        let replication = fence.read(|_, replication| Ok(replication))?;
        let cluster = replication.cluster.clone().filter(|cluster| !cluster.is_in_doubt);
        let mut cluster = cluster.ok_or_else(|| Halt::Lost("REPLICAOF has come again".into()))?;
        if Instant::now() >= discover_at {
            cluster = discovery.refresh(&replication, cluster)?;
            cluster = departures.settle(fence, &replication, cluster, &discovery.masters)?;
            discover_at = Instant::now() + DISCOVERY_INTERVAL;
        }
        // A shard's old thread is gone before its number can be used again, or another thread starts.
        let is_over = |follower: &mut Follower| {
            follower.thread.is_finished() || !cluster.members().any(|it| follower.target.is(it))
        };
        while let Some(follower) = followers.extract_if(.., is_over).next() {
            follower.is_ended.store(true, Relaxed);
            let Target { host, port, .. } = follower.target;
            match follower.thread.join() {
                Ok(None) => {}
                Ok(Some(cause)) => return Err(Halt::Stuck(format!("{host}:{port}: {cause}"))),
                Err(_) => return Err(Halt::Lost(format!("following {host}:{port} has panicked"))),
            }
        }
        for shard in cluster.members() {
            if !followers.iter().any(|follower| follower.target.is(shard)) {
                followers.push(spawn(fence, scope, Target::of(shard))?);
            }
        }
        hand_over(fence, &cluster)?;
        if cluster.has_steps() {
            change(fence, |txn, cluster| cluster.step(txn))?;
        } else {
            thread::sleep(TICK);
        }
    }
    Err(Halt::Lost("the server that followed has stopped".into()))
}

fn spawn<'scope, 'env>(
    fence: &Fence<'env>,
    scope: &'scope Scope<'scope, 'env>,
    target: Target,
) -> Result<Follower<'scope>> {
    let is_ended = Arc::new(AtomicBool::new(false));
    let fence = fence.for_shard(target.id, is_ended.clone());
    let (runtime, own_target) = (Handle::current(), target.clone());
    let thread = thread::Builder::new().name("shard".into()).spawn_scoped(scope, move || {
        let _runtime = runtime.enter();
        link::follow(&fence, &own_target)
    })?;
    Ok(Follower { target, is_ended, thread })
}

/// Gives each slot that its holder has emptied to the shard that has keys in it. The search only
/// reads, so that a long migration takes no turns away from the streams.
fn hand_over(fence: &Fence, cluster: &Cluster) -> Result<()> {
    let contested = Vec::from_iter(cluster.contested_slots());
    for slots in contested.chunks(SLOTS_PER_CHECK).map(<[Slot]>::to_vec) {
        let due = fence.read(move |txn, replication| {
            let (mut cluster, mut due) = (replication.cluster.unwrap_or_default(), Vec::new());
            for slot in &slots {
                due.extend(cluster.hand_over(txn, *slot)?.then_some(*slot));
            }
            Ok(due)
        })?;
        if !due.is_empty() {
            change(fence, move |txn, cluster| {
                due.iter().try_for_each(|slot| cluster.hand_over(txn, *slot).map(drop))
            })?;
        }
    }
    Ok(())
}
