//! Matches the masters that a cluster names with the shards that are followed.
//!
//! This decides only whom to connect to. Which shard's keys are shown follows from the streams.

use super::{Cluster, MAX_SHARDS, Shard, ShardId, SlotSet};
use crate::system::replication::Phase;

/// A master, as one node of the cluster sees it.
#[derive(Clone, Default)]
pub struct Node {
    pub id: String,
    pub host: String,
    pub port: u16,
    pub epoch: u64,
    pub slots: SlotSet,
    /// The node that was asked cannot reach it.
    pub is_down: bool,
}

impl Node {
    /// Whether it has slots, or may be getting some. A master gets keys before it gets their slot.
    pub fn is_active(&self) -> bool {
        !self.slots.is_empty() || !self.is_down
    }
}

impl Cluster {
    /// The same shards under one node's view of the masters, or `None` if that view is from before a
    /// failover that is known here.
    pub fn under(&self, masters: &[Node]) -> Option<Self> {
        let mut next = self.clone();
        for at in 0..next.shards.len() {
            if next.shards[at].phase != Phase::Ended {
                next.find_master(at, masters)?;
            }
        }
        for master in masters.iter().filter(|master| master.is_active()) {
            if next.following(master).is_none() {
                let is_free = |id: &ShardId| next.shards.iter().all(|shard| shard.id != *id);
                let mut shard =
                    Shard { id: (0..MAX_SHARDS as ShardId).find(is_free)?, ..Shard::default() };
                shard.point_at(master);
                next.shards.push(shard);
            }
        }
        let held: SlotSet = next.shards.iter().flat_map(|shard| shard.held.ranges()).collect();
        // A snapshot that is being loaded must find each slot's keys where it has put the others.
        let may_gain = |shard: &&mut Shard| !matches!(shard.phase, Phase::Ended | Phase::Syncing);
        for shard in next.shards.iter_mut().filter(may_gain) {
            if let Some(master) = masters.iter().find(|master| master.id == shard.node_id) {
                shard.held |= &master.slots - &held;
            }
        }
        Some(next)
    }

    /// A shard that is not among `masters`, and whose slots all belong to masters that are streaming,
    /// with the shards of those.
    pub fn leaver(&self, masters: &[Node]) -> Option<(&Shard, Vec<&Shard>)> {
        let is_gone = |shard: &&Shard| masters.iter().all(|node| node.id != shard.node_id);
        // One that holds no slot has no heirs to vouch for it, and is left to `under`.
        let mut gone = self.members().filter(|shard| !shard.held.is_empty()).filter(is_gone);
        gone.find_map(|shard| {
            let (mut heirs, mut covered) = (Vec::new(), SlotSet::new());
            for master in masters.iter().filter(|master| !master.slots.is_disjoint(&shard.held)) {
                heirs.push(self.following(master).filter(|it| it.phase == Phase::Streaming)?);
                covered |= &master.slots;
            }
            shard.held.is_subset(&covered).then_some((shard, heirs))
        })
    }

    fn following(&self, master: &Node) -> Option<&Shard> {
        self.members().find(|shard| shard.node_id == master.id)
    }

    fn find_master(&mut self, at: usize, masters: &[Node]) -> Option<()> {
        let shard = &self.shards[at];
        // If a master is lost before it owns the slot that it was getting, the keys exist only here.
        let may_have_keys = !(shard.held.is_empty() && shard.aside.is_empty());
        let own = masters.iter().find(|master| master.id == shard.node_id);
        let own = own.filter(|own| own.is_active() || may_have_keys);
        let overlap = |master: &Node| (&master.slots & &shard.held).len();
        let successor = masters
            .iter()
            .filter(|_| own.is_none_or(|own| own.slots.is_empty()))
            .filter(|master| overlap(master) > 0 && self.following(master).is_none())
            .max_by_key(|master| overlap(master));
        match successor.or(own) {
            Some(_) if successor.is_some_and(|successor| successor.epoch <= shard.epoch) => {
                return None;
            }
            Some(master) => self.shards[at].point_at(master),
            None if shard.held.is_empty() => self.shards[at].retire(),
            // Its keys are kept until those of the slots' new masters have arrived.
            None => {}
        }
        Some(())
    }
}

impl Shard {
    fn point_at(&mut self, master: &Node) {
        if (&self.node_id, &self.host, self.port) != (&master.id, &master.host, master.port) {
            self.phase = Phase::Connecting;
        }
        self.node_id.clone_from(&master.id);
        self.host.clone_from(&master.host);
        self.port = master.port;
        if !master.slots.is_empty() {
            self.epoch = self.epoch.max(master.epoch);
        }
    }

    /// Has its keys deleted, and then the shard forgotten.
    pub fn retire(&mut self) {
        self.phase = Phase::Ended;
        self.forget_keys();
    }
}
