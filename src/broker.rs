//! Who is subscribed to what, here and on the other front ends, and delivering to them.
//!
//! Each front end tells every other how many of its clients are subscribed to each name. So a
//! message is counted without a round trip, and sent only where it has receivers.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use bytes::Bytes;
use parking_lot::RwLock;
use rutile_commands::{PubSub, Topic, glob_matches};
use rutile_types::Message;

use crate::clients::Client;
use crate::cluster::frame::Frame;
use crate::cluster::outbox::Outbox;
use crate::state::State;

/// Something for each name that has subscribers, by [`Topic`].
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
        let patterns = patterns.filter(|(pattern, _)| glob_matches(pattern, &message.channel));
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
}

#[derive(Default)]
struct Registry {
    subscribers: Index<HashMap<u64, Arc<Client>>>,
    by_client: HashMap<u64, [BTreeSet<Bytes>; 3]>,
    /// The links that mirror our subscriptions, and those whose subscriptions we mirror.
    followers: HashMap<u64, Arc<Outbox>>,
    mirrors: HashMap<u64, Mirror>,
}

impl Registry {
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
        self.followers.values().for_each(|outbox| outbox.push(&frame));
    }
}

#[derive(Default)]
pub struct Broker {
    registry: RwLock<Registry>,
    last_link: AtomicU64,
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

    /// The links on which our subscriptions go out.
    pub fn followers(&self) -> Vec<Arc<Outbox>> {
        self.registry.read().followers.values().cloned().collect()
    }

    /// Sends all subscriptions over a link, and every change from now on. Also returns the clients
    /// that subscribed before the link was there.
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
        registry.followers.insert(attachment.link, outbox.clone());
        (attachment, registry.by_client.keys().copied().collect())
    }

    /// Starts an empty mirror of the front end at the other end of a link.
    pub fn mirror(&self, outbox: &Arc<Outbox>) -> Attachment<'_> {
        let mirror =
            Mirror { counts: Index::default(), outbox: outbox.clone(), is_complete: false };
        let attachment = self.attachment();
        self.registry.write().mirrors.insert(attachment.link, mirror);
        attachment
    }

    fn attachment(&self) -> Attachment<'_> {
        Attachment { broker: self, link: self.last_link.fetch_add(1, Relaxed) }
    }

    /// Whether there is a whole mirror for each front end that we have reached.
    pub fn has_all_mirrors(&self) -> bool {
        let registry = self.registry.read();
        registry.mirrors.values().filter(|mirror| mirror.is_complete).count()
            >= registry.followers.len()
    }

    /// Whether all messages for other front ends have been written to their links.
    pub fn is_flushed(&self) -> bool {
        self.registry.read().mirrors.values().all(|mirror| mirror.outbox.is_flushed())
    }
}

/// A link's place in the broker, which it loses when this is dropped.
pub struct Attachment<'a> {
    broker: &'a Broker,
    link: u64,
}

impl Attachment<'_> {
    pub fn set_count(&self, topic: Topic, name: Bytes, count: u32) {
        if let Some(mirror) = self.broker.registry.write().mirrors.get_mut(&self.link) {
            let names = &mut mirror.counts.0[topic as usize];
            match count {
                0 => names.remove(&name),
                _ => names.insert(name, count),
            };
        }
    }

    /// Marks the mirror as up to date, and returns whether anything has ever been published here.
    pub fn complete(&self) -> bool {
        let mut registry = self.broker.registry.write();
        registry.mirrors.entry(self.link).and_modify(|mirror| mirror.is_complete = true);
        self.broker.has_published.load(Relaxed)
    }
}

impl Drop for Attachment<'_> {
    fn drop(&mut self) {
        let mut registry = self.broker.registry.write();
        registry.followers.remove(&self.link);
        registry.mirrors.remove(&self.link);
    }
}

impl State {
    /// Sends messages that were published here to their subscribers on all front ends.
    pub fn publish(&self, messages: &[Message]) {
        if !self.broker.has_published.load(Relaxed) {
            self.broker.has_published.store(true, Relaxed);
        }
        self.deliver(messages);
        for mirror in self.broker.registry.read().mirrors.values() {
            for message in
                messages.iter().filter(|message| mirror.counts.matching(message).next().is_some())
            {
                mirror.outbox.push(&Frame::Message(message.clone()));
            }
        }
    }

    /// Hands messages to this front end's subscribers.
    pub fn deliver(&self, messages: &[Message]) {
        let limit = self.config.read().output_limits.of(true);
        let registry = self.broker.registry.read();
        for message in messages {
            for (pattern, clients) in registry.subscribers.matching(message) {
                for client in clients.values() {
                    if !client.is_killed() && !client.post(pattern, message, limit) {
                        self.drop_for_output(client);
                    }
                }
            }
        }
    }
}

impl PubSub for State {
    fn subscribe(&self, id: u64, topic: Topic, name: &[u8]) -> bool {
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

    fn unsubscribe(&self, id: u64, topic: Topic, name: &[u8]) -> bool {
        let mut registry = self.broker.registry.write();
        let name = registry.by_client.get_mut(&id).and_then(|own| own[topic as usize].take(name));
        name.inspect(|name| registry.set(topic, name, id, None)).is_some()
    }

    fn subscriptions(&self, id: u64, topic: Topic) -> Vec<Bytes> {
        let registry = self.broker.registry.read();
        registry
            .by_client
            .get(&id)
            .into_iter()
            .flat_map(|own| &own[topic as usize])
            .cloned()
            .collect()
    }

    fn audience(&self, message: &Message) -> u64 {
        let registry = self.broker.registry.read();
        let own = registry.subscribers.matching(message).map(|(_, clients)| clients.len() as u64);
        let others = registry.mirrors.values().flat_map(|mirror| mirror.counts.matching(message));
        own.chain(others.map(|(_, count)| u64::from(*count))).sum()
    }

    fn subscribers(&self, topic: Topic, name: &[u8]) -> u64 {
        let (registry, topic) = (self.broker.registry.read(), topic as usize);
        let own = registry.subscribers.0[topic].get(name).map_or(0, HashMap::len);
        let others =
            registry.mirrors.values().filter_map(|mirror| mirror.counts.0[topic].get(name));
        own as u64 + others.copied().map(u64::from).sum::<u64>()
    }

    fn names(&self, topic: Topic) -> Vec<Bytes> {
        let (registry, topic) = (self.broker.registry.read(), topic as usize);
        let others = registry.mirrors.values().flat_map(|mirror| mirror.counts.0[topic].keys());
        let names: HashSet<_> = registry.subscribers.0[topic].keys().chain(others).collect();
        names.into_iter().cloned().collect()
    }
}
