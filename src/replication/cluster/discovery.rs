//! Asks the nodes of a cluster which masters it has.

use std::io::BufReader;
use std::time::Duration;

use rutile_data::replication::{Phase, ReplicationState};
use rutile_data::shards::{Cluster, Node, Shard};
use rutile_resp::Reply;

use super::change;
use crate::replication::fence::Fence;
use crate::replication::session::{self, Master};
use crate::replication::wire::Wire;
use crate::replication::{Halt, Result};
use crate::transfer::cluster_nodes::ClusterView;
use crate::transfer::peer::{self, Address};

/// A node that takes longer than this to answer is passed over for another.
const ANSWER_TIME: Duration = Duration::from_secs(3);

/// The view of a server that is a node of a Redis Cluster, or `None` for any other.
pub fn detect(server: &mut Master, host: &str) -> Result<Option<ClusterView>> {
    let is_node = match call(server, &["INFO", "server"])? {
        // Each of Rutile's front ends has all the data, whatever it tells Cluster clients.
        Reply::Bulk(info) => {
            let info = String::from_utf8_lossy(&info);
            peer::is_cluster_node(&info) && peer::info_field(&info, "rutile_version").is_none()
        }
        // A user that may only replicate can still say HELLO.
        Reply::Error(_) => {
            let Reply::Array(fields) = call(server, &["HELLO"])? else { return Ok(None) };
            let is = |reply: &Reply, word: &str| matches!(reply, Reply::Bulk(own) if own == word);
            fields
                .as_chunks()
                .0
                .iter()
                .any(|[name, value]| is(name, "mode") && is(value, "cluster"))
        }
        _ => false,
    };
    is_node.then(|| view(server, host)).transpose()
}

pub fn view(node: &mut Master, host: &str) -> Result<ClusterView> {
    let view = ClusterView::parse(&text(node, &["CLUSTER", "NODES"])?, host);
    view.ok_or_else(|| Halt::Lost("its answer to CLUSTER NODES cannot be read".into()))
}

/// Whether the view has any node that is followed.
pub fn is_of(view: &ClusterView, cluster: &Cluster) -> bool {
    cluster.members().any(|shard| view.nodes.iter().any(|node| node.id == shard.node_id))
}

/// How many keys the cluster has, and the most libraries of functions that any of its masters has.
pub fn size(
    fence: &Fence,
    replication: &ReplicationState,
    view: &ClusterView,
) -> Result<(u64, u64)> {
    let (mut keys, mut libraries) = (0u64, 0);
    for master in view.masters.iter().filter(|master| !master.slots.is_empty()) {
        let address = (master.host.clone(), master.port);
        let info =
            connect(fence, replication, &address).and_then(|mut it| text(&mut it, &["INFO"]));
        let info = info.map_err(|halt| Halt::Lost(at(&address, halt)))?;
        let number = |text: Option<&str>| text.and_then(|text| text.parse().ok()).unwrap_or(0);
        let counts = peer::info_field(&info, "db0").and_then(|it| it.strip_prefix("keys="));
        keys = keys.saturating_add(number(counts.and_then(|counts| counts.split(',').next())));
        libraries = number(peer::info_field(&info, "number_of_libraries")).max(libraries);
    }
    Ok((keys, libraries))
}

/// Where the stream of a shard's master ends now, if that answers.
pub fn offset(fence: &Fence, replication: &ReplicationState, shard: &Shard) -> Option<u64> {
    let mut master = connect(fence, replication, &(shard.host.clone(), shard.port)).ok()?;
    let info = text(&mut master, &["INFO", "replication"]).ok()?;
    peer::info_field(&info, "master_repl_offset")?.parse().ok()
}

pub struct Discovery<'a> {
    fence: &'a Fence<'a>,
    /// The nodes in the last view, replicas too.
    known: Vec<Address>,
    /// The masters in the view that the last refresh has got, if any.
    pub masters: Vec<Node>,
    connection: Option<(Address, Master<'a>)>,
    /// Counts the nodes that have been tried, so that they take turns.
    turn: usize,
    failures_in_a_row: usize,
}

impl<'a> Discovery<'a> {
    pub fn new(fence: &'a Fence<'a>, view: Option<ClusterView>) -> Self {
        let known = view.as_ref().map(addresses).unwrap_or_default();
        Self { fence, known, masters: Vec::new(), connection: None, turn: 0, failures_in_a_row: 0 }
    }

    /// Asks one node, and stores what has changed.
    pub fn refresh(&mut self, replication: &ReplicationState, cluster: Cluster) -> Result<Cluster> {
        // A node that is cut off from the others would never tell of the failover that is needed.
        if replication.phase == Phase::Connecting {
            self.connection = None;
        }
        let shards = cluster.members().map(|shard| (shard.host.clone(), shard.port));
        let named = (replication.master.host.clone(), replication.master.port);
        let mut candidates = Vec::from_iter(shards.chain(self.known.clone()).chain([named]));
        candidates.sort_unstable();
        candidates.dedup();
        self.masters.clear();
        let (masters, error) = match self.ask(replication, &cluster, &candidates) {
            Ok(view) => {
                (self.known, self.failures_in_a_row) = (addresses(&view), 0);
                self.masters.clone_from(&view.masters);
                (Some(view.masters), String::new())
            }
            Err(cause) => {
                self.failures_in_a_row += 1;
                if self.failures_in_a_row < candidates.len() || !cluster.error.is_empty() {
                    return Ok(cluster);
                }
                (None, format!("no node tells of the cluster's masters. {cause}"))
            }
        };
        let update = move |cluster: &Cluster| {
            let next = masters.as_ref().and_then(|masters| cluster.under(masters));
            Cluster { error: error.clone(), ..next.unwrap_or_else(|| cluster.clone()) }
        };
        if update(&cluster) == cluster {
            return Ok(cluster);
        }
        change(self.fence, move |_, cluster| {
            *cluster = update(cluster);
            Ok(())
        })
    }

    /// The connection is kept only if its view is of use.
    fn ask(
        &mut self,
        replication: &ReplicationState,
        cluster: &Cluster,
        candidates: &[Address],
    ) -> std::result::Result<ClusterView, String> {
        let (address, mut node) = match self.connection.take() {
            Some(connection) => connection,
            None => {
                self.turn += 1;
                let address = candidates[self.turn % candidates.len()].clone();
                let node = connect(self.fence, replication, &address);
                (address.clone(), node.map_err(|halt| at(&address, halt))?)
            }
        };
        let view = view(&mut node, &address.0).map_err(|halt| at(&address, halt))?;
        let fault = if !view.has_slots() || !is_of(&view, cluster) {
            "it is not of the cluster that has been followed; REPLICAOF starts afresh"
        } else if cluster.under(&view.masters).is_none() {
            "it has missed a failover"
        } else {
            self.connection = Some((address, node));
            return Ok(view);
        };
        Err(at(&address, Halt::Lost(fault.into())))
    }
}

fn addresses(view: &ClusterView) -> Vec<Address> {
    let reachable = view.nodes.iter().filter(|node| !node.host.is_empty());
    reachable.map(|node| (node.host.clone(), node.port)).collect()
}

fn at((host, port): &Address, (Halt::Lost(cause) | Halt::Stuck(cause)): Halt) -> String {
    format!("{host}:{port}: {cause}")
}

fn connect<'a>(
    fence: &'a Fence,
    replication: &ReplicationState,
    (host, port): &Address,
) -> Result<Master<'a>> {
    let mut node = BufReader::new(Wire::connect(fence, (host, *port))?);
    node.get_mut().give_up_after(ANSWER_TIME);
    session::log_in(&mut node, fence.services, replication).map(|()| node)
}

fn call(server: &mut Master, words: &[&str]) -> Result<Reply> {
    server.get_mut().send(words)?;
    Ok(peer::reply(server)?)
}

fn text(server: &mut Master, words: &[&str]) -> Result<String> {
    let answer = match call(server, words)? {
        Reply::Bulk(text) => return Ok(String::from_utf8_lossy(&text).into_owned()),
        Reply::Error(text) => String::from_utf8_lossy(&text).into_owned(),
        _ => "no text".into(),
    };
    Err(Halt::Lost(format!("it answered {} with {answer}", words.join(" "))))
}
