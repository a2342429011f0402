//! What a test can do to a running simulator. Everything here is synchronous and takes effect
//! before it returns.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::config::Faults;
use crate::mvcc::Contents;
use crate::network::{Call, Counts, Trace, Verdict};
use crate::world::{Health, NodeId, World};

/// How far ahead of its clock PD's leader reserves timestamps. Its successor starts beyond them.
const PD_RESERVATION: Duration = Duration::from_secs(5);

/// A handle on a simulator, which other threads and hooks may keep. It does not keep the simulator
/// running. Methods that take a store id panic if there is no such store.
#[derive(Clone)]
pub struct Controls {
    pub(crate) world: Arc<World>,
}

/// The shape of the cluster.
impl Controls {
    /// The address of PD's first member, as `host:port`.
    pub fn pd_address(&self) -> String {
        self.world.node(NodeId::Pd(1)).address.to_string()
    }

    /// The addresses of all of PD's members.
    pub fn pd_addresses(&self) -> Vec<String> {
        self.world.pd.iter().map(|member| member.address.to_string()).collect()
    }

    /// The number of stores.
    pub fn store_count(&self) -> u64 {
        self.world.stores.len() as u64
    }

    /// Has the next member lead PD, and returns it. PD's clock [jumps](Self::jump_clock) by 5 seconds.
    pub fn move_pd_leader(&self) -> u64 {
        let mut cluster = self.world.cluster.lock();
        cluster.pd_leader = cluster.pd_leader % self.world.pd.len() as u64 + 1;
        cluster.pd_reachable =
            self.world.node(NodeId::Pd(cluster.pd_leader)).health() == Health::Up;
        cluster.oracle.jump(PD_RESERVATION);
        cluster.pd_leader
    }

    /// Gives every region a replica that cannot lead on this store, as TiFlash has.
    pub fn make_learner(&self, store: u64) {
        self.world.current().make_learner(store);
    }

    /// Makes `key` the first key of a region.
    pub fn split_at(&self, key: impl AsRef<[u8]>) {
        self.world.cluster.lock().regions.split(key.as_ref());
    }

    /// Dissolves the region of `key` into the one before it, if there is one.
    pub fn merge_at(&self, key: impl AsRef<[u8]>) {
        self.world.cluster.lock().regions.merge(key.as_ref());
    }

    /// The number of regions.
    pub fn region_count(&self) -> usize {
        self.world.cluster.lock().regions.count()
    }

    /// The store that leads the region of `key`, or `None` during an election.
    pub fn leader_of(&self, key: impl AsRef<[u8]>) -> Option<u64> {
        let cluster = self.world.current();
        let region = cluster.regions.containing(key.as_ref());
        region.election.is_none().then_some(region.leader)
    }

    /// Hands the region of `key` to the next live store and returns it, or `None` without a
    /// majority. The region loses its pessimistic locks, and refuses the next one-phase or async
    /// prewrite with `MaxTimestampNotSynced`.
    pub fn move_leader(&self, key: impl AsRef<[u8]>) -> Option<u64> {
        let mut cluster = self.world.cluster.lock();
        let region_id = cluster.regions.containing(key.as_ref()).id;
        cluster.move_leader(region_id)
    }
}

/// Faults.
impl Controls {
    /// Closes a store's connections. Its regions get new leaders after the election delay, provided
    /// that most stores are alive.
    pub fn kill_store(&self, store: u64) {
        self.set_store(store, Health::Down);
    }

    /// Has a store keep its connections and answer nothing. Its regions fare as if it were dead.
    pub fn freeze_store(&self, store: u64) {
        self.set_store(store, Health::Frozen);
    }

    /// Brings a dead or frozen store back on its old port. It leads those of its regions again that
    /// have not elected another.
    pub fn revive_store(&self, store: u64) {
        self.set_store(store, Health::Up);
    }

    fn set_store(&self, store: u64, health: Health) {
        let node = self.world.node(NodeId::Store(store));
        self.world.current().set_alive(store, health == Health::Up);
        node.set_health(health);
    }

    /// Elects leaders now, without waiting out the election delay. Hibernating regions sleep on.
    pub fn finish_elections(&self) {
        self.world.cluster.lock().end_elections();
    }

    /// Makes the stores' disks nearly full, or gives them room again. A nearly full store refuses
    /// prewrites, except those that ask to be let through.
    pub fn set_disks_full(&self, are_full: bool) {
        self.world.cluster.lock().disks_are_full = are_full;
    }

    /// Plants a bug for a checker to find: a read that asks whether its key has changed is told no.
    pub fn skip_read_checks(&self) {
        self.world.cluster.lock().skips_read_checks = true;
    }

    /// Makes the stores belong to another cluster than PD's, as after a mix-up of addresses.
    pub fn set_stores_foreign(&self, are_foreign: bool) {
        self.world.cluster.lock().stores_are_foreign = are_foreign;
    }

    /// Takes all members of PD down, freezes them, or brings them back.
    pub fn set_pd(&self, health: Health) {
        (1..=self.world.pd.len() as u64).for_each(|member| self.set_pd_member(member, health));
    }

    /// The same for one member. If it leads, it does so until [`Self::move_pd_leader`].
    pub fn set_pd_member(&self, member: u64, health: Health) {
        let mut cluster = self.world.cluster.lock();
        if cluster.pd_leader == member {
            cluster.pd_reachable = health == Health::Up;
        }
        self.world.node(NodeId::Pd(member)).set_health(health);
    }

    /// Replaces the random faults. An outage under way still runs its course.
    pub fn set_faults(&self, faults: Faults) {
        self.world.chaos.lock().faults = faults;
    }

    /// Replaces the latency that is added to every call.
    pub fn set_latency(&self, latency: Duration) {
        self.world.script.lock().latency = latency;
    }

    /// Lets `hook` decide the fate of each call, in order of arrival. It may use the controls. It
    /// runs on the simulator's only thread, so it must not block, and a panic fails only the call.
    pub fn set_hook(&self, hook: impl FnMut(&Call) -> Verdict + Send + 'static) {
        self.world.script.lock().hook = Some(Arc::new(Mutex::new(hook)));
    }

    /// Gives `verdict` to the first call that `matches`, and passes all others. Replaces the hook.
    pub fn once(&self, mut matches: impl FnMut(&Call) -> bool + Send + 'static, verdict: Verdict) {
        let mut verdict = Some(verdict);
        self.set_hook(move |call| verdict.take_if(|_| matches(call)).unwrap_or(Verdict::Pass));
    }

    /// Removes the hook.
    pub fn clear_hook(&self) {
        self.world.script.lock().hook = None;
    }

    /// Loses all further requests from a client and replies to it, PD's too, as if it had died.
    /// Requests that have already arrived are still served.
    pub fn cut_off(&self, client: &str) {
        self.world.script.lock().cut_off.insert(client.into());
    }

    /// Undoes [`Self::cut_off`].
    pub fn reconnect(&self, client: &str) {
        self.world.script.lock().cut_off.remove(client);
    }

    pub(crate) fn after(&self, delay: Duration, action: impl FnOnce(&Self) + Send + 'static) {
        let controls = self.clone();
        self.world.runtime.spawn(async move {
            tokio::time::sleep(delay).await;
            action(&controls);
        });
    }
}

/// Time and measurement.
impl Controls {
    /// Moves PD's clock forward for good, which ages locks and service safe points.
    pub fn advance_clock(&self, by: Duration) {
        self.world.cluster.lock().oracle.advance(by);
    }

    /// Has PD's clock jump ahead, and then stand still until real time has caught up.
    pub fn jump_clock(&self, by: Duration) {
        self.world.cluster.lock().oracle.jump(by);
    }

    /// Stops PD's clock. From then on only [`Self::advance_clock`] moves it.
    pub fn stop_clock(&self) {
        self.world.cluster.lock().oracle.stop();
    }

    /// How often a store has had to ask PD, and wait, because a status check brought a timestamp
    /// that was new to it.
    pub fn timestamp_checks(&self) -> u64 {
        self.world.cluster.lock().timestamp_checks
    }

    /// A fresh timestamp, taken without a call.
    pub fn timestamp(&self) -> u64 {
        self.world.cluster.lock().oracle.allocate(1)
    }

    /// The timestamp up to which old versions have been dropped.
    pub fn gc_safe_point(&self) -> u64 {
        self.world.cluster.lock().safe_points.current()
    }

    /// The timestamp up to which a collector has been allowed to go, whether or not it has.
    pub fn granted_safe_point(&self) -> u64 {
        self.world.cluster.lock().safe_points.granted()
    }

    /// How many keys, versions and locks are stored.
    pub fn contents(&self) -> Contents {
        self.world.cluster.lock().engine.contents()
    }

    /// The kinds of request that would have crashed a real store since this was last called. If a
    /// test leaves any, dropping the simulator panics.
    pub fn take_crashes(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.world.cluster.lock().crashes).into_iter().collect()
    }

    /// Totals since the start or [`Self::reset_counts`].
    pub fn counts(&self) -> Counts {
        self.world.meter.lock().counts.clone()
    }

    /// Sets the counts to zero.
    pub fn reset_counts(&self) {
        self.world.meter.lock().counts = Counts::default();
    }

    /// Starts a new trace. Nothing is traced before the first call of this.
    pub fn reset_trace(&self) {
        self.world.meter.lock().trace = Some(Trace::default());
    }

    /// The calls since [`Self::reset_trace`], up to about a million. Panics if that was never
    /// called, as an empty trace would satisfy any upper bound.
    pub fn trace(&self) -> Trace {
        self.world.meter.lock().trace.clone().expect("reset_trace starts the trace")
    }
}
