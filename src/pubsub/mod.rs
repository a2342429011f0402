//! Who is subscribed to what, here and on the other front ends, and delivering to them.
//!
//! Each front end tells every other how many of its clients are subscribed to each name. So a
//! message is counted without a round trip, and sent only where it has receivers.
//!
//! A Cluster client subscribes to keyspace events on every master. So of the front ends in the slot
//! map only one gets each event, and the front end that raises it chooses which.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use bytes::Bytes;
use parking_lot::RwLock;
use rutile_commands::Topic;
use rutile_commands::executor::Listener;
use rutile_data::{EventClass, Events, Message, Txn, glob};

use crate::client::{Client, Push};
use crate::cluster::frame::Frame;
use crate::cluster::outbox::Outbox;
use crate::config::OutputLimit;
use crate::state::State;
use crate::topology::SlotMap;

/// A map from each name that has subscribers to a value, with one map for each [`Topic`].
#[derive(Default)]
struct Index<T>([HashMap<Bytes, T>; 3]);

impl<T> Index<T> {
    /// What is subscribed to the message's channel, and to each pattern that it matches.
    fn matching<'a>(
        &'a self,
        message: &'a Message,
    ) -> impl Iterator<Item = (Option<&'a Bytes>, &'a T)> {
        let exact = self.0[Topic::of(message) as usize].get(&message.channel);
        let patterns = self.0[Topic::Pattern as usize].iter().take_while(|_| !message.is_sharded);
        let patterns = patterns.filter(|(pattern, _)| glob::matches(pattern, &message.channel));
        exact
            .map(|all| (None, all))
            .into_iter()
            .chain(patterns.map(|(name, all)| (Some(name), all)))
    }
}

/// Another front end's subscriptions, and the way to its subscribers.
struct Mirror {
    counts: Index<u32>,
    outbox: Arc<Outbox>,
    is_complete: bool,
    /// The front end's id, if it is in the slot map.
    cluster_id: Option<Bytes>,
}

#[derive(Default)]
struct Registry {
    subscribers: Index<HashMap<u64, Arc<Client>>>,
    by_client: HashMap<u64, [BTreeSet<Bytes>; 3]>,
    /// The peer connections on which our subscriptions go out. `mirrors` has those on which the
    /// peers' subscriptions come in.
    peer_outboxes: HashMap<u64, Arc<Outbox>>,
    mirrors: HashMap<u64, Mirror>,
}

impl Registry {
    /// The id of the node whose subscribers are to get a keyspace event: the master of its slot or,
    /// while that has no connection to this front end, the next one that has.
    fn receiver<'a>(&self, message: &Message, map: &'a SlotMap) -> Option<&'a [u8]> {
        let is_linked = |id: &str| {
            self.mirrors.values().any(|it| it.cluster_id.as_deref() == Some(id.as_bytes()))
        };
        let mut candidates = map.candidates(message.slot?);
        let node =
            candidates.find(|node| map.own() == Some(node) || is_linked(&node.endpoint.id))?;
        Some(node.endpoint.id.as_bytes())
    }

    fn set(&mut self, topic: Topic, name: &Bytes, id: u64, client: Option<Arc<Client>>) {
        let names = &mut self.subscribers.0[topic as usize];
        let clients = names.entry(name.clone()).or_default();
        match client {
            Some(client) => clients.insert(id, client),
            None => clients.remove(&id),
        };
        let count = clients.len() as u32;
        if count == 0 {
            names.remove(name);
        }
        let frame = Frame::Interest { topic, count, name: name.clone() };
        self.peer_outboxes.values().for_each(|outbox| outbox.push(&frame));
    }
}

#[derive(Default)]
pub struct Broker {
    registry: RwLock<Registry>,
    last_connection_id: AtomicU64,
    has_published: AtomicBool,
}

impl Broker {
    /// Ends all of a client's subscriptions.
    pub fn forget(&self, client: u64) {
        if !self.registry.read().by_client.contains_key(&client) {
            return;
        }
        let mut registry = self.registry.write();
        for (topic, names) in
            Topic::ALL.into_iter().zip(registry.by_client.remove(&client).unwrap_or_default())
        {
            names.iter().for_each(|name| registry.set(topic, name, client, None));
        }
    }

    pub fn subscribed_clients(&self) -> Vec<u64> {
        self.registry.read().by_client.keys().copied().collect()
    }

    /// The peer connections on which our subscriptions go out.
    pub fn peer_outboxes(&self) -> Vec<Arc<Outbox>> {
        self.registry.read().peer_outboxes.values().cloned().collect()
    }

    /// Sends all subscriptions to a peer, and every change from now on. Also returns the clients
    /// that subscribed before the connection was up.
    pub fn follow(&self, outbox: &Arc<Outbox>) -> (Attachment<'_>, Vec<u64>) {
        let (attachment, mut registry) = (self.attachment(), self.registry.write());
        for (topic, names) in Topic::ALL.into_iter().zip(&registry.subscribers.0) {
            for (name, clients) in names {
                outbox.push(&Frame::Interest {
                    topic,
                    count: clients.len() as u32,
                    name: name.clone(),
                });
            }
        }
        registry.peer_outboxes.insert(attachment.connection_id, outbox.clone());
        (attachment, registry.by_client.keys().copied().collect())
    }

    /// Starts an empty mirror of the subscriptions of the peer that `outbox` writes to.
    pub fn mirror(&self, outbox: &Arc<Outbox>) -> Attachment<'_> {
        let mirror = Mirror {
            counts: Index::default(),
            outbox: outbox.clone(),
            is_complete: false,
            cluster_id: None,
        };
        let attachment = self.attachment();
        self.registry.write().mirrors.insert(attachment.connection_id, mirror);
        attachment
    }

    fn attachment(&self) -> Attachment<'_> {
        Attachment { broker: self, connection_id: self.last_connection_id.fetch_add(1, Relaxed) }
    }

    /// Whether there is a whole mirror for each front end that we have reached.
    pub fn has_all_mirrors(&self) -> bool {
        let registry = self.registry.read();
        registry.mirrors.values().filter(|mirror| mirror.is_complete).count()
            >= registry.peer_outboxes.len()
    }

    /// Whether all messages for other front ends have been written to their connections.
    pub fn is_flushed(&self) -> bool {
        self.registry.read().mirrors.values().all(|mirror| mirror.outbox.is_flushed())
    }
}

/// A peer connection's entry in the broker, which is removed when this is dropped.
pub struct Attachment<'a> {
    broker: &'a Broker,
    connection_id: u64,
}

impl Attachment<'_> {
    pub fn set_count(&self, topic: Topic, name: Bytes, count: u32) {
        if let Some(mirror) = self.broker.registry.write().mirrors.get_mut(&self.connection_id) {
            let names = &mut mirror.counts.0[topic as usize];
            match count {
                0 => names.remove(&name),
                _ => names.insert(name, count),
            };
        }
    }

    pub fn set_cluster_id(&self, id: Option<Bytes>) {
        if let Some(mirror) = self.broker.registry.write().mirrors.get_mut(&self.connection_id) {
            mirror.cluster_id = id;
        }
    }

    /// Marks the mirror as up to date, and returns whether anything has ever been published here.
    pub fn complete(&self) -> bool {
        let mut registry = self.broker.registry.write();
        registry.mirrors.entry(self.connection_id).and_modify(|mirror| mirror.is_complete = true);
        self.broker.has_published.load(Relaxed)
    }
}

impl Drop for Attachment<'_> {
    fn drop(&mut self) {
        let mut registry = self.broker.registry.write();
        registry.peer_outboxes.remove(&self.connection_id);
        registry.mirrors.remove(&self.connection_id);
    }
}

/// Sends messages and keyspace events once they are final.
pub struct Publisher(pub Arc<State>);

impl Listener for Publisher {
    fn event_classes(&self, txn: &mut Txn) -> rutile_data::Result<EventClass> {
        self.0.stored_options.keyspace_events(txn)
    }

    fn on_events(&self, events: &Events) {
        if !events.messages().is_empty() {
            self.0.publish(events.messages());
        }
    }
}

impl State {
    /// Sends messages that were published here to their subscribers on all front ends.
    pub fn publish(&self, messages: &[Message]) {
        if !self.broker.has_published.load(Relaxed) {
            self.broker.has_published.store(true, Relaxed);
        }
        let (map, limit) = (self.topology.slot_map(), self.config.read().output_limits.of(true));
        let own_id = map.own().map(|own| own.endpoint.id.as_bytes());
        let registry = self.broker.registry.read();
        for message in messages {
            let receiver = registry.receiver(message, &map);
            let is_for = |id: Option<&[u8]>| receiver.is_none() || id.is_none() || id == receiver;
            if is_for(own_id) {
                self.post_to_subscribers(&registry, message, limit);
            }
            for mirror in registry.mirrors.values() {
                if is_for(mirror.cluster_id.as_deref())
                    && mirror.counts.matching(message).next().is_some()
                {
                    mirror.outbox.push(&Frame::Message(message.clone()));
                }
            }
        }
    }

    /// Hands messages to this front end's subscribers.
    pub fn deliver(&self, messages: &[Message]) {
        let limit = self.config.read().output_limits.of(true);
        let registry = self.broker.registry.read();
        messages.iter().for_each(|message| self.post_to_subscribers(&registry, message, limit));
    }

    /// Hands a message to one client, if that has subscribed to it.
    pub fn deliver_to(&self, client: u64, message: &Message) {
        let limit = self.config.read().output_limits.of(true);
        for (pattern, clients) in self.broker.registry.read().subscribers.matching(message) {
            clients.get(&client).inspect(|client| self.post(client, pattern, message, limit));
        }
    }

    fn post_to_subscribers(&self, registry: &Registry, message: &Message, limit: OutputLimit) {
        for (pattern, clients) in registry.subscribers.matching(message) {
            clients.values().for_each(|client| self.post(client, pattern, message, limit));
        }
    }

    fn post(
        &self,
        client: &Client,
        pattern: Option<&Bytes>,
        message: &Message,
        limit: OutputLimit,
    ) {
        if !client.is_killed()
            && !client.post(Push::Message(pattern.cloned(), message.clone()), limit)
        {
            self.drop_for_output(client);
        }
    }
}

/// The counts and lists that these methods return cover all front ends together. But Cluster
/// clients add up what each master says, so with `cluster-enabled` PUBSUB's cover only this one.
impl State {
    /// Returns whether the client had not subscribed yet.
    pub fn subscribe(&self, id: u64, topic: Topic, name: &[u8]) -> bool {
        // A slice would pin the whole buffer that the request arrived in.
        let (Some(client), name) = (self.clients.get(id), Bytes::copy_from_slice(name)) else {
            return false;
        };
        let mut registry = self.broker.registry.write();
        let is_new = registry.by_client.entry(id).or_default()[topic as usize].insert(name.clone());
        if is_new {
            registry.set(topic, &name, id, Some(client));
        }
        is_new
    }

    /// Returns whether the client had subscribed.
    pub fn unsubscribe(&self, id: u64, topic: Topic, name: &[u8]) -> bool {
        let mut registry = self.broker.registry.write();
        let name = registry.by_client.get_mut(&id).and_then(|own| own[topic as usize].take(name));
        name.inspect(|name| registry.set(topic, name, id, None)).is_some()
    }

    pub fn subscriptions(&self, id: u64, topic: Topic) -> Vec<Bytes> {
        let registry = self.broker.registry.read();
        registry
            .by_client
            .get(&id)
            .into_iter()
            .flat_map(|own| &own[topic as usize])
            .cloned()
            .collect()
    }

    /// How many copies of the message would be delivered now.
    pub fn audience(&self, message: &Message) -> u64 {
        let registry = self.broker.registry.read();
        let own = registry.subscribers.matching(message).map(|(_, clients)| clients.len() as u64);
        let others = registry.mirrors.values().flat_map(|mirror| mirror.counts.matching(message));
        own.chain(others.map(|(_, count)| u64::from(*count))).sum()
    }

    pub fn subscribers(&self, topic: Topic, name: &[u8]) -> u64 {
        let is_cluster = self.is_cluster();
        let (registry, topic) = (self.broker.registry.read(), topic as usize);
        let mirrors = registry.mirrors.values().filter(|_| !is_cluster);
        let own = registry.subscribers.0[topic].get(name).map_or(0, HashMap::len);
        let others = mirrors.filter_map(|mirror| mirror.counts.0[topic].get(name));
        own as u64 + others.copied().map(u64::from).sum::<u64>()
    }

    /// The names that have subscribers, each once.
    pub fn names(&self, topic: Topic) -> Vec<Bytes> {
        let is_cluster = self.is_cluster();
        let (registry, topic) = (self.broker.registry.read(), topic as usize);
        let mirrors = registry.mirrors.values().filter(|_| !is_cluster);
        let others = mirrors.flat_map(|mirror| mirror.counts.0[topic].keys());
        let names: HashSet<_> = registry.subscribers.0[topic].keys().chain(others).collect();
        names.into_iter().cloned().collect()
    }
}
