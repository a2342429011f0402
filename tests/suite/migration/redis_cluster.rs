//! A real Redis Cluster on loopback, which a test can reshard, and a client that follows redirections.

use std::net::SocketAddr;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rutile_data::slot_of;

use super::info;
use crate::support::backend::Deployment;
use crate::support::client::{Client, Command, words};
use crate::support::free_port;
use crate::support::redis::Redis;
use crate::support::reply::Reply;
use crate::support::wait_for;

pub const PASSWORD: &str = "sesame";
const SLOT_RANGES: [&str; 3] = ["0 5460", "5461 10922", "10923 16383"];

pub struct Node {
    redis: Redis,
    pub id: String,
}

impl Node {
    pub fn address(&self) -> SocketAddr {
        self.redis.addresses()[0]
    }

    pub fn url(&self) -> String {
        format!("redis://:{PASSWORD}@{}", self.address())
    }

    pub fn client(&self) -> Result<Client> {
        login(self.address())
    }

    pub fn run(&self, line: &str) -> Result<Reply> {
        self.client()?.run(line)
    }

    /// A new master without slots, which joins the cluster of `peer`.
    pub fn start(peer: Option<&Node>) -> Result<Node> {
        let bus_port = free_port()?;
        let options = format!(
            "--cluster-enabled yes --cluster-port {bus_port} --requirepass {PASSWORD} \
             --masterauth {PASSWORD} --repl-diskless-sync-delay 0 --repl-backlog-size 64mb \
             --enable-debug-command yes"
        );
        let redis = Redis::start(&Vec::from_iter(options.split(' ').map(String::from)))?;
        let id = login(redis.addresses()[0])?.run("CLUSTER MYID")?;
        let node = Node { id: str::from_utf8(id.bytes()?)?.into(), redis };
        if let Some(peer) = peer {
            peer.run(&format!("CLUSTER MEET 127.0.0.1 {} {bus_port}", node.address().port()))?;
            node.await_text("CLUSTER NODES", &peer.id)?;
        }
        Ok(node)
    }

    pub fn await_text(&self, line: &str, text: &str) -> Result<()> {
        let mut client = self.client()?;
        wait_for(&format!("{text} in {line}"), || {
            Ok(str::from_utf8(client.run(line)?.bytes()?)?.contains(text).then_some(()))
        })
    }

    /// A replica of this master, once all of `voters` know it as one.
    pub fn add_replica(&self, voters: &[Node]) -> Result<Node> {
        let replica = Node::start(Some(self))?;
        replica.run(&format!("CLUSTER REPLICATE {}", self.id))?;
        replica.await_text("INFO replication", "master_link_status:up")?;
        for voter in voters {
            voter.await_text("CLUSTER NODES", &format!("slave {}", self.id))?;
            replica.await_text("CLUSTER NODES", &voter.id)?;
        }
        Ok(replica)
    }

    /// The slots of some of its keys.
    pub fn busy_slots(&self, among: Range<u16>, most: usize) -> Result<Vec<u16>> {
        let keys = self.run("KEYS *")?;
        let mut slots = Vec::from_iter(keys.items()?.iter().flat_map(Reply::bytes).map(slot_of));
        slots.retain(|slot| among.contains(slot));
        slots.sort_unstable();
        slots.dedup();
        slots.truncate(most);
        Ok(slots)
    }

    /// Moves a slot with MIGRATE, as `redis-cli --cluster reshard` does. `midway` runs after the
    /// first key.
    pub fn migrate(
        &self,
        slot: u16,
        target: &Node,
        midway: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (mut source, mut midway) = (self.client()?, Some(midway));
        target.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", self.id))?;
        source.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", target.id))?;
        let port = target.address().port();
        while let [key] = source.run(&format!("CLUSTER GETKEYSINSLOT {slot} 1"))?.items()? {
            let mut command =
                words(&format!("MIGRATE 127.0.0.1 {port}  0 60000 AUTH {PASSWORD} KEYS"));
            command.push(key.bytes()?.into());
            let reply = source.call(command)?;
            ensure!(!reply.is_error(), "MIGRATE: {reply}");
            midway.take().map(|midway| midway()).transpose()?;
        }
        let done = format!("CLUSTER SETSLOT {slot} NODE {}", target.id);
        target.run(&done).and_then(|_| source.run(&done)).map(drop)
    }

    /// Takes slots from their master with an atomic slot migration.
    pub fn import(&self, first: u16, last: u16) -> Result<()> {
        let task = self.run(&format!("CLUSTER MIGRATION IMPORT {first} {last}"))?;
        let status = format!("CLUSTER MIGRATION STATUS ID {}", str::from_utf8(task.bytes()?)?);
        wait_for("the migration", || {
            let fields = self.run(&status)?.items()?.first().context("no task")?.pairs()?;
            Ok(fields.contains(&(Reply::bulk("state"), Reply::bulk("completed"))).then_some(()))
        })
    }

    pub fn offset(&self) -> Result<u64> {
        Ok(info(&mut self.client()?, "master_repl_offset")?.parse()?)
    }
}

fn login(address: SocketAddr) -> Result<Client> {
    let mut client = Client::connect(address)?;
    client.run(&format!("AUTH {PASSWORD}")).map(|_| client)
}

/// Three masters that share the slots evenly.
pub fn three_shards() -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    for range in SLOT_RANGES {
        let node = Node::start(nodes.first())?;
        node.run(&format!("CLUSTER ADDSLOTSRANGE {range}"))?;
        nodes.push(node);
    }
    nodes.iter().try_for_each(|node| node.await_text("CLUSTER INFO", "cluster_state:ok"))?;
    Ok(nodes)
}

/// Sends each command to the node that it last used, and follows redirections from there.
pub struct ClusterClient(Vec<(SocketAddr, Client)>);

impl ClusterClient {
    pub fn new(node: &Node) -> Result<Self> {
        Ok(Self(vec![(node.address(), node.client()?)]))
    }

    pub fn call(&mut self, command: &Command) -> Result<Reply> {
        loop {
            let reply = self.0[0].1.call(command.clone())?;
            let Reply::Error(text) = &reply else { return Ok(reply) };
            let text = String::from_utf8_lossy(text);
            let [code @ ("MOVED" | "ASK"), _, address] = Vec::from_iter(text.split(' '))[..] else {
                return Ok(reply);
            };
            let address = address.parse()?;
            match self.0.iter().position(|(own, _)| *own == address) {
                Some(at) => self.0.swap(0, at),
                None => self.0.insert(0, (address, login(address)?)),
            }
            if code == "ASK" {
                self.0[0].1.run("ASKING")?;
            }
        }
    }

    pub fn run(&mut self, line: &str) -> Result<Reply> {
        let reply = self.call(&words(line))?;
        ensure!(!reply.is_error(), "{line}: {reply}");
        Ok(reply)
    }
}
