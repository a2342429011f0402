//! What Cluster and Sentinel clients are told of the front ends.
//!
//! Each front end stores its [`Endpoint`] with its lease. The slot map and the Sentinel's master are
//! functions of the membership, so front ends that have read the same membership agree on them.
//! Neither decides which front end may serve a key: all of them do.

mod address;
mod redirect;
mod sentinel;
mod slot_map;

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use rutile_data::membership::{Endpoint, FrontEndLease, Identity, Membership};

pub use self::redirect::Redirector;
pub use self::sentinel::Sentinels;
pub use self::slot_map::SlotMap;
use crate::Config;
use crate::net::listener::ListeningSocket;
use crate::state::State;

/// A front end that clients are told of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub endpoint: Endpoint,
    /// A number that no other live front end has, which stands in for Redis's configuration epoch.
    pub epoch: u64,
    pub joined_at: u64,
}

impl Node {
    fn of(member: &FrontEndLease) -> Option<Self> {
        let (epoch, joined_at) = (u64::from(member.node_id) + 1, member.joined_at);
        Some(Self { endpoint: member.endpoint.clone()?, epoch, joined_at })
    }

    /// The port for a client of this kind, or the other one if there is no such port.
    pub fn port(&self, uses_tls: bool) -> u16 {
        let Endpoint { port, tls_port, .. } = self.endpoint;
        if port == 0 || (uses_tls && tls_port != 0) { tls_port } else { port }
    }

    /// Whether clients would take the two for one.
    fn is_same(&self, other: &Self) -> bool {
        self.endpoint.id == other.endpoint.id || self.address() == other.address()
    }

    fn address(&self) -> (&str, u16) {
        (&self.endpoint.ip, self.port(false))
    }
}

/// What is found out about this front end as it starts.
struct Own {
    id: String,
    ip: IpAddr,
}

#[derive(Default)]
pub struct Topology {
    /// Unset if this front end serves neither Cluster nor Sentinel clients.
    own: OnceLock<Own>,
    link_port: OnceLock<u16>,
    slot_map: RwLock<Arc<SlotMap>>,
    sentinels: RwLock<Arc<Sentinels>>,
    /// Peers whose process is known to be gone, and whose endpoints are yet to be withdrawn.
    dead: Mutex<Vec<Identity>>,
}

impl Topology {
    /// Finds out at which address clients reach this front end, if they are to be told.
    pub fn start(&self, config: &Config, sockets: &[ListeningSocket]) -> anyhow::Result<()> {
        if config.topology.is_cluster || !config.topology.sentinel_name.is_empty() {
            let bound = sockets.iter().filter_map(ListeningSocket::address).map(|it| it.ip());
            let ip = address::own_ip(config, &bound.collect::<Vec<_>>())?;
            self.own.get_or_init(|| Own { id: address::node_id(config, ip), ip });
        }
        Ok(())
    }

    pub fn set_link_port(&self, port: u16) {
        self.link_port.get_or_init(|| port);
    }

    /// The last one that could be read. It is empty unless some front end has `cluster-enabled`.
    pub fn slot_map(&self) -> Arc<SlotMap> {
        self.slot_map.read().clone()
    }

    pub fn sentinels(&self) -> Arc<Sentinels> {
        self.sentinels.read().clone()
    }

    pub fn take_dead(&self) -> Vec<Identity> {
        std::mem::take(&mut self.dead.lock())
    }
}

impl State {
    pub fn is_cluster(&self) -> bool {
        self.config.read().topology.is_cluster
    }

    /// As HELLO and INFO name it.
    pub fn mode(&self) -> &'static str {
        if self.is_cluster() { "cluster" } else { "standalone" }
    }

    /// What clients are to be told of this front end, if anything.
    pub fn endpoint(&self) -> Option<Endpoint> {
        let Own { id, ip } = self.topology.own.get()?;
        let link_port = self.topology.link_port.get().copied().unwrap_or(0);
        Some(address::endpoint(&self.config.read(), id.clone(), *ip, link_port))
    }

    /// Has clients told of this front end as its options now say.
    pub fn announce(&self) {
        let Some(endpoint) = self.endpoint() else { return };
        match self.on_tikv {
            true => self.membership_is_stale.notify_one(),
            false => self.set_nodes(Some(Node { endpoint, epoch: 1, joined_at: 0 }), Vec::new()),
        }
    }

    pub fn follow_membership(&self, membership: &Membership) {
        let others = membership.others.iter().filter_map(Node::of);
        self.set_nodes(Node::of(&membership.own), others.collect());
    }

    /// Whether clients are told of this peer.
    pub fn is_announced(&self, peer: &Identity) -> bool {
        let is_it = |other: &FrontEndLease| other.identity == *peer && other.endpoint.is_some();
        self.membership.borrow().as_ref().is_some_and(|all| all.others.iter().any(is_it))
    }

    /// Has all front ends stop telling clients of a peer, before its lease ends.
    pub fn report_dead(&self, peer: Identity) {
        self.topology.dead.lock().push(peer);
        self.membership_is_stale.notify_one();
    }

    fn set_nodes(&self, own: Option<Node>, others: Vec<Node>) {
        let nodes = by_seniority(others.into_iter().chain(own.clone()).collect());
        let slot_map = SlotMap::new(&nodes, own.as_ref());
        if slot_map != *self.topology.slot_map() {
            // Under the lock, so that CONFIG SET cannot put an older share back.
            let mut config = self.config.write();
            config.topology.share = slot_map.own_share();
            self.shared.settings.store(config.settings().into());
            *self.topology.slot_map.write() = Arc::new(slot_map);
        }
        let sentinels = Arc::new(Sentinels::new(&nodes, own.as_ref()));
        let before = std::mem::replace(&mut *self.topology.sentinels.write(), sentinels.clone());
        sentinels.announce_switch(&before, self);
    }
}

/// The longest-standing first. A front end that has been restarted is a member twice until its old
/// lease ends, and counts as the later one.
fn by_seniority(mut nodes: Vec<Node>) -> Vec<Node> {
    nodes.sort_by_key(|node| (node.joined_at, node.epoch));
    let is_replaced = |index: usize| nodes[index + 1..].iter().any(|it| it.is_same(&nodes[index]));
    (0..nodes.len()).filter(|index| !is_replaced(*index)).map(|i| nodes[i].clone()).collect()
}

/// How a client has reached this front end, which decides how the front ends are named to it.
#[derive(Default)]
pub struct Viewpoint {
    pub uses_tls: bool,
    /// The address that it has connected to, where that serves better than the announced one.
    local_ip: Option<String>,
}

impl Viewpoint {
    pub fn of(state: &State, client: u64) -> Self {
        let local = state.clients.get(client).and_then(|client| client.local_socket());
        let Some(local) = local else { return Self::default() };
        let config = state.config.read();
        // With only one front end, nobody else has to agree on its address.
        let is_free = !state.on_tikv && config.topology.ip.is_empty();
        Self {
            uses_tls: local.port() == config.tls.port,
            local_ip: is_free.then(|| local.ip().to_canonical().to_string()),
        }
    }

    pub fn ip(&self, node: &Node) -> String {
        self.local_ip.as_ref().unwrap_or(&node.endpoint.ip).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A Cluster node and Sentinel, which has joined at the time `joined_at`.
    pub fn node(port: u16, joined_at: u64) -> Node {
        let endpoint = Endpoint {
            id: format!("id-{port}"),
            ip: "10.0.0.1".into(),
            port,
            is_cluster: true,
            sentinel_name: "shop".into(),
            ..Endpoint::default()
        };
        Node { endpoint, epoch: joined_at, joined_at }
    }

    #[test]
    fn a_restarted_front_end_is_listed_once_as_the_youngest() {
        let nodes = by_seniority(vec![node(1, 30), node(2, 20), node(1, 10)]);
        assert_eq!(nodes, [node(2, 20), node(1, 30)]);
    }
}
