//! Which front end Cluster clients take for the master of each slot.

use rutile_data::Slot;
use rutile_data::keyspace::Share;

use super::Node;

/// The front ends that have `cluster-enabled`, each with an equal share of the slots.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct SlotMap {
    /// In order of address, so that a front end has the same share after a restart.
    nodes: Vec<Node>,
    /// This front end's index, if it is among them.
    own: Option<usize>,
}

impl SlotMap {
    pub fn new(all: &[Node], own: Option<&Node>) -> Self {
        let mut nodes: Vec<_> = all.iter().filter(|it| it.endpoint.is_cluster).cloned().collect();
        nodes.sort_by(|a, b| a.address().cmp(&b.address()));
        let own = own.filter(|own| own.endpoint.is_cluster);
        Self { own: own.and_then(|own| nodes.iter().position(|it| it.is_same(own))), nodes }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Each node with its share, in the order of the slots.
    pub fn shards(&self) -> impl Iterator<Item = (&Node, Share)> {
        self.nodes.iter().enumerate().map(|(index, node)| (node, self.share(index)))
    }

    pub fn own(&self) -> Option<&Node> {
        self.own.map(|index| &self.nodes[index])
    }

    pub fn own_share(&self) -> Option<Share> {
        self.own.map(|index| self.share(index))
    }

    pub fn is_own_slot(&self, slot: Slot) -> bool {
        self.own_share().is_some_and(|share| share.slots().contains(&slot))
    }

    /// Whether it lists this run of a front end. One that has been restarted counts as another.
    pub fn has(&self, node: &Node) -> bool {
        self.nodes.iter().any(|it| it.joined_at == node.joined_at && it.is_same(node))
    }

    pub fn master(&self, slot: Slot) -> Option<&Node> {
        self.candidates(slot).next()
    }

    /// The slot's master, and then all the other nodes in an order of succession.
    pub fn candidates(&self, slot: Slot) -> impl Iterator<Item = &Node> {
        let master = Share::containing(slot, self.nodes.len().max(1)).index;
        self.nodes[master..].iter().chain(&self.nodes[..master])
    }

    fn share(&self, index: usize) -> Share {
        Share { index, count: self.nodes.len() }
    }
}
