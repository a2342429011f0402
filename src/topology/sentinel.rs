//! Which front end Sentinel clients take for the master, and telling them when that changes.

use bytes::Bytes;
use rutile_data::Message;

use super::{Node, Viewpoint};
use crate::state::State;

const SWITCH_CHANNEL: Bytes = Bytes::from_static(b"+switch-master");

/// The front ends that have this one's `sentinel-master-name`.
#[derive(Default)]
pub struct Sentinels {
    /// The longest-standing first. That one is the master, so a front end that joins moves no client.
    nodes: Vec<Node>,
    own: Option<Node>,
}

impl Sentinels {
    /// `all` is in order of seniority.
    pub fn new(all: &[Node], own: Option<&Node>) -> Self {
        let Some(own) = own.filter(|own| !own.endpoint.sentinel_name.is_empty()) else {
            return Self::default();
        };
        let peers = all.iter().filter(|it| it.endpoint.sentinel_name == own.endpoint.sentinel_name);
        Self { nodes: peers.cloned().collect(), own: Some(own.clone()) }
    }

    pub fn master(&self) -> Option<&Node> {
        self.nodes.first()
    }

    pub fn own(&self) -> Option<&Node> {
        self.own.as_ref()
    }

    pub fn others(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| self.own().is_some_and(|own| !own.is_same(node)))
    }

    /// Tells this front end's subscribers if the master has changed. The others tell their own.
    pub fn announce_switch(&self, before: &Self, state: &State) {
        let (Some(old), Some(new)) = (before.master(), self.master()) else { return };
        if old.address() == new.address() {
            return;
        }
        let (name, (ip, port)) = (&new.endpoint.sentinel_name, new.address());
        tracing::info!("Sentinel clients are now told that {ip}:{port} is the master of {name}");
        for client in state.broker.subscribed_clients() {
            let viewpoint = Viewpoint::of(state, client);
            let [old, new] = [old, new]
                .map(|node| format!("{} {}", viewpoint.ip(node), node.port(viewpoint.uses_tls)));
            let payload = format!("{name} {old} {new}").into();
            let message =
                Message { is_sharded: false, slot: None, channel: SWITCH_CHANNEL, payload };
            state.deliver_to(client, &message);
        }
    }
}
