//! One of the two things that are compared: a server, or all the masters of a cluster.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use rutile_data::{SLOTS, slot_of};
use rutile_resp::Reply;
use tokio_rustls::rustls::ClientConfig;

use super::connection::{Command, Connection, unexpected, word};
use super::url::Url;
use crate::Config;
use crate::net::tls;
use crate::transfer::cluster_nodes::ClusterView;
use crate::transfer::peer::{self, Address};

/// SCAN's COUNT, and how many keys are read side by side.
pub const KEYS_PER_PAGE: usize = 256;
/// Replies are read before more than this is sent, so that neither end waits for the other to read.
const MAX_PIPELINE_BYTES: usize = 32 << 10;
/// A key whose slot is being moved is sent to and fro for a moment.
const MAX_REDIRECTS: usize = 100;
const REDIRECT_PAUSE: Duration = Duration::from_millis(10);

pub struct Side {
    url: Url,
    tls: Option<Arc<ClientConfig>>,
    nodes: Vec<(Address, Connection)>,
    /// For each slot, the index of its node.
    owners: Vec<usize>,
    /// `None` if the side has no such database, and so no keys in it.
    db: Option<u32>,
}

/// A place in a walk over all nodes' keys.
pub struct Walk {
    node: usize,
    cursor: Bytes,
}

impl Side {
    pub fn connect(url: Url, config: &Config) -> Result<Self> {
        let tls = url.uses_tls.then(|| tls::outgoing(config)).transpose()?;
        let (address, owners) = (url.address.clone(), vec![0; SLOTS.into()]);
        let mut side = Self { url, tls, nodes: Vec::new(), owners, db: Some(0) };
        side.node_at(address.clone())?;
        if !peer::is_cluster_node(&side.on(0, |node| node.text("INFO server"))?) {
            return Ok(side);
        }
        let view = side.on(0, |node| {
            let view = ClusterView::parse(&node.text("CLUSTER NODES")?, &address.0);
            view.filter(ClusterView::has_slots).context("it names no master that has slots")
        })?;
        side.nodes.clear();
        for master in view.masters.into_iter().filter(|master| master.is_active()) {
            let node = side.node_at((master.host, master.port))?;
            master.slots.iter().for_each(|slot| side.owners[usize::from(slot)] = node);
        }
        Ok(side)
    }

    /// The index of the node at an address, to which it connects if need be.
    fn node_at(&mut self, address: Address) -> Result<usize> {
        if let Some(node) = self.nodes.iter().position(|(own, _)| *own == address) {
            return Ok(node);
        }
        let connection = Connection::open(&address, self.tls.as_ref(), &self.url.credentials)
            .with_context(|| format!("cannot connect to {}:{}", address.0, address.1))?;
        self.nodes.push((address, connection));
        let node = self.nodes.len() - 1;
        if let Some(db @ 1..) = self.db {
            self.on(node, |node| select(node, db))?;
        }
        Ok(node)
    }

    /// Names the node in any error.
    fn on<T>(&mut self, node: usize, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let ((host, port), connection) = &mut self.nodes[node];
        work(connection).with_context(|| format!("{host}:{port}"))
    }

    /// The databases that have keys, and database 0, since INFO may be a little behind.
    pub fn databases(&mut self) -> Result<BTreeSet<u32>> {
        let mut all = BTreeSet::from([0]);
        for node in 0..self.nodes.len() {
            let info = self.on(node, |node| node.text("INFO keyspace"))?;
            let number =
                |line: &str| line.strip_prefix("db")?.split_once(':')?.0.parse::<u32>().ok();
            all.extend(info.lines().filter_map(number));
        }
        Ok(all)
    }

    pub fn select(&mut self, db: u32) -> Result<()> {
        if self.db != Some(db) {
            self.db = Some(db);
            for node in 0..self.nodes.len() {
                if !self.on(node, |node| select(node, db))? {
                    self.db = None;
                }
            }
        }
        Ok(())
    }

    pub fn has_database(&self) -> bool {
        self.db.is_some()
    }

    pub fn walk(&self) -> Walk {
        Walk { node: 0, cursor: word(0) }
    }

    /// The next page of keys, which may be empty.
    pub fn next_keys(&mut self, walk: &mut Walk) -> Result<Option<Vec<Bytes>>> {
        if walk.node == self.nodes.len() || !self.has_database() {
            return Ok(None);
        }
        let command = [word("SCAN"), walk.cursor.clone(), word("COUNT"), word(KEYS_PER_PAGE)];
        let keys;
        (walk.cursor, keys) = self.on(walk.node, |node| {
            let reply = node.call(&command)?;
            scan_page(&reply).ok_or_else(|| unexpected("SCAN", &reply))
        })?;
        walk.node += usize::from(walk.cursor == "0");
        Ok(Some(keys))
    }

    /// Those of `keys` that it does not have.
    pub fn missing(&mut self, keys: Vec<Bytes>) -> Result<Vec<Bytes>> {
        if !self.has_database() {
            return Ok(keys);
        }
        let mut missing = Vec::new();
        let commands = keys.iter().map(|key| (key.clone(), vec![word("EXISTS"), key.clone()]));
        self.run(&Vec::from_iter(commands), |at, reply| match reply {
            Reply::Integer(count) => {
                missing.extend((count == 0).then(|| keys[at].clone()));
                Ok(())
            }
            other => Err(unexpected("EXISTS", &other)),
        })?;
        Ok(missing)
    }

    /// Sends each command to the node that has its key. `take` gets each reply with the index of its
    /// command, in any order, so that only one reply is held at a time.
    pub fn run(
        &mut self,
        commands: &[(Bytes, Command)],
        mut take: impl FnMut(usize, Reply) -> Result<()>,
    ) -> Result<()> {
        let mut by_node = vec![Vec::new(); self.nodes.len()];
        for (at, (key, _)) in commands.iter().enumerate() {
            by_node[self.owners[usize::from(slot_of(key))]].push(at);
        }
        let mut redirected = Vec::new();
        for (node, indexes) in by_node.iter().enumerate() {
            self.on(node, |node| {
                let mut answered = 0;
                for (sent, at) in indexes.iter().enumerate() {
                    node.queue(&commands[*at].1);
                    if node.queued_bytes() < MAX_PIPELINE_BYTES && sent + 1 < indexes.len() {
                        continue;
                    }
                    for at in &indexes[std::mem::replace(&mut answered, sent + 1)..=sent] {
                        match node.reply()? {
                            reply if Redirect::of(&reply).is_some() => redirected.push(*at),
                            reply => take(*at, reply)?,
                        }
                    }
                }
                Ok(())
            })?;
        }
        redirected.into_iter().try_for_each(|at| take(at, self.chase(&commands[at])?))
    }

    /// Sends one command, and follows where it is redirected to.
    fn chase(&mut self, (key, command): &(Bytes, Command)) -> Result<Reply> {
        let (slot, mut asked) = (usize::from(slot_of(key)), None);
        for _ in 0..MAX_REDIRECTS {
            let node = asked.unwrap_or(self.owners[slot]);
            let reply = self.on(node, |node| {
                asked.map(|_| node.call(&[word("ASKING")])).transpose()?;
                node.call(command)
            })?;
            let Some(Redirect { is_lasting, mut address }) = Redirect::of(&reply) else {
                return Ok(reply);
            };
            if asked.is_some() {
                std::thread::sleep(REDIRECT_PAUSE);
            }
            // A node that knows no address for another leaves the host out.
            if address.0.is_empty() {
                address.0.clone_from(&self.nodes[node].0.0);
            }
            let target = self.node_at(address)?;
            asked = (!is_lasting).then_some(target);
            if is_lasting {
                self.owners[slot] = target;
            }
        }
        bail!("the nodes of the cluster do not agree on which has slot {slot}")
    }
}

struct Redirect {
    /// MOVED, and not ASK.
    is_lasting: bool,
    address: Address,
}

impl Redirect {
    fn of(reply: &Reply) -> Option<Self> {
        let Reply::Error(text) = reply else { return None };
        let mut words = str::from_utf8(text).ok()?.split(' ');
        let code = words.next().filter(|code| ["MOVED", "ASK"].contains(code))?;
        let (host, port) = words.nth(1)?.rsplit_once(':')?;
        Some(Self { is_lasting: code == "MOVED", address: (host.into(), port.parse().ok()?) })
    }
}

/// Returns false if the server has no such database.
fn select(node: &mut Connection, db: u32) -> Result<bool> {
    match node.call(&[word("SELECT"), word(db)])? {
        Reply::Status(_) => Ok(true),
        Reply::Error(text)
            if text.ends_with(b"out of range") || text.ends_with(b"cluster mode") =>
        {
            Ok(false)
        }
        other => Err(unexpected("SELECT", &other)),
    }
}

/// The cursor and the items in a reply of SCAN or its kin.
pub fn scan_page(reply: &Reply) -> Option<(Bytes, Vec<Bytes>)> {
    let Reply::Array(parts) = reply else { return None };
    let [Reply::Bulk(cursor), items] = &parts[..] else { return None };
    Some((cursor.clone(), strings(items)?))
}

pub fn strings(reply: &Reply) -> Option<Vec<Bytes>> {
    let Reply::Array(items) = reply else { return None };
    items
        .iter()
        .map(|it| if let Reply::Bulk(bytes) = it { Some(bytes.clone()) } else { None })
        .collect()
}
