//! Keyspace events and published messages. They are gathered with a transaction's writes, undone
//! with them, and sent once those are durable.

use std::fmt;

use bytes::Bytes;
use rutile_txn::Result;

use crate::encoding::catalog::{Db, FIRST_STAGED};
use crate::encoding::slot::{Slot, slot_of};
use crate::keyspace::accesses::{Accesses, KeyAccess};
use crate::keyspace::stats::Stats;
use crate::keyspace::touches::Touches;
use crate::keyspace::txn::Txn;

/// The memory that the messages of one command, transaction or script may hold.
const MAX_MESSAGE_BYTES: usize = 2 << 30;

bitflags::bitflags! {
    /// The kinds of event that `notify-keyspace-events` chooses from, and where they go.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct EventClass: u32 {
        const GENERIC = 1;
        const STRING = 1 << 1;
        const LIST = 1 << 2;
        const SET = 1 << 3;
        const HASH = 1 << 4;
        const SORTED_SET = 1 << 5;
        const EXPIRED = 1 << 6;
        const STREAM = 1 << 7;
        const MISS = 1 << 8;
        const NEW = 1 << 9;
        const EVICTED = 1 << 10;
        /// The events of the types that are modules in Redis.
        const MODULE = 1 << 11;
        /// The event's name goes to a channel named after the key.
        const KEYSPACE = 1 << 12;
        /// The key goes to a channel named after the event.
        const KEYEVENT = 1 << 13;
        const ARRAY = 1 << 14;
        /// A key's whole value has been replaced.
        const OVERWRITTEN = 1 << 15;
        /// The value that has replaced it is of another type.
        const TYPE_CHANGED = 1 << 16;
        /// The event's name and its subkeys go to a channel named after the key.
        const SUBKEYSPACE = 1 << 17;
        /// The key and the subkeys go to a channel named after the event.
        const SUBKEYEVENT = 1 << 18;
        /// The event's name goes to a channel for each subkey.
        const SUBKEYSPACE_ITEM = 1 << 19;
        /// The subkeys go to a channel named after the event and the key.
        const SUBKEYSPACE_EVENT = 1 << 20;
    }
}

impl EventClass {
    /// How many of the low bits are in use.
    pub const BITS: u32 = u32::BITS - Self::all().bits().leading_zeros();
    const SUBKEY_CHANNELS: Self = Self::SUBKEYSPACE
        .union(Self::SUBKEYEVENT)
        .union(Self::SUBKEYSPACE_ITEM)
        .union(Self::SUBKEYSPACE_EVENT);
    const CHANNELS: Self = Self::KEYSPACE.union(Self::KEYEVENT).union(Self::SUBKEY_CHANNELS);
    const UNUSUAL: Self =
        Self::MISS.union(Self::NEW).union(Self::OVERWRITTEN).union(Self::TYPE_CHANGED);
    /// What `A` stands for.
    const USUAL: Self = Self::all().difference(Self::CHANNELS.union(Self::UNUSUAL));
    /// In the order in which Redis lists them.
    const LETTERS: [(char, Self); 22] = [
        ('A', Self::USUAL),
        ('g', Self::GENERIC),
        ('$', Self::STRING),
        ('l', Self::LIST),
        ('s', Self::SET),
        ('h', Self::HASH),
        ('z', Self::SORTED_SET),
        ('x', Self::EXPIRED),
        ('e', Self::EVICTED),
        ('t', Self::STREAM),
        ('d', Self::MODULE),
        ('a', Self::ARRAY),
        ('n', Self::NEW),
        ('o', Self::OVERWRITTEN),
        ('c', Self::TYPE_CHANGED),
        ('K', Self::KEYSPACE),
        ('E', Self::KEYEVENT),
        ('m', Self::MISS),
        ('S', Self::SUBKEYSPACE),
        ('T', Self::SUBKEYEVENT),
        ('I', Self::SUBKEYSPACE_ITEM),
        ('V', Self::SUBKEYSPACE_EVENT),
    ];

    pub fn parse(letters: &str) -> Option<Self> {
        let class = |letter| Some(Self::LETTERS.iter().find(|(own, _)| *own == letter)?.1);
        letters.chars().map(class).collect()
    }
}

impl fmt::Display for EventClass {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut left = *self;
        for (letter, class) in Self::LETTERS {
            if left.contains(class) {
                left.remove(class);
                write!(f, "{letter}")?;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Shard channels have names of their own, and no pattern matches them.
    pub is_sharded: bool,
    /// For a keyspace event, the slot of its key.
    pub slot: Option<Slot>,
    pub channel: Bytes,
    pub payload: Bytes,
}

/// What commands have to tell the world, once what they did is final.
#[derive(Default)]
pub struct Events {
    pub stats: Stats,
    pub touches: Touches,
    /// The client whose command is running, and to whom changes are ascribed.
    pub client: u64,
    wanted: EventClass,
    wants_changed_keys: bool,
    /// Changes are being made because something has expired, and so are no client's.
    is_expiring: bool,
    accesses: Accesses,
    messages: Vec<Message>,
    /// How many messages a rollback keeps.
    saved_len: usize,
    unsaved_bytes: usize,
}

impl Events {
    /// Events of other classes cost nothing, and are not kept.
    pub fn want(&mut self, classes: EventClass) {
        self.wanted =
            if classes.intersects(EventClass::CHANNELS) { classes } else { EventClass::empty() };
    }

    pub(crate) fn wants(&self, class: EventClass) -> bool {
        self.wanted.contains(class)
    }

    pub fn raise(&mut self, class: EventClass, name: &'static str, db: Db, key: &Bytes) {
        if !self.wants(class) || db >= FIRST_STAGED {
            return;
        }
        let slot = Some(slot_of(key));
        if self.wants(EventClass::KEYSPACE) {
            let channel = [format!("__keyspace@{db}__:").as_bytes(), key].concat().into();
            self.publish(Message { is_sharded: false, slot, channel, payload: name.into() });
        }
        if self.wants(EventClass::KEYEVENT) {
            let channel = format!("__keyevent@{db}__:{name}").into();
            self.publish(Message { is_sharded: false, slot, channel, payload: key.clone() });
        }
    }

    pub(crate) fn wants_subkeys(&self, class: EventClass) -> bool {
        self.wants(class) && self.wanted.intersects(EventClass::SUBKEY_CHANNELS)
    }

    /// Raises an event that concerns some *subkeys* of a key, such as fields of a hash. They are looked
    /// at only if they are wanted.
    pub fn raise_with_subkeys<'s>(
        &mut self,
        class: EventClass,
        name: &'static str,
        db: Db,
        key: &Bytes,
        subkeys: impl IntoIterator<Item = &'s Bytes>,
    ) {
        self.raise(class, name, db, key);
        if self.wants_subkeys(class) && db < FIRST_STAGED {
            self.publish_subkeys(name, db, key, &Vec::from_iter(subkeys));
        }
    }

    fn publish_subkeys(&mut self, name: &str, db: Db, key: &[u8], subkeys: &[&Bytes]) {
        let counted = |text: &[u8]| [format!("{}:", text.len()).as_bytes(), text].concat();
        let list = Vec::from_iter(subkeys.iter().map(|subkey| counted(subkey))).join(&b',');
        let (name, wanted) = (name.as_bytes(), self.wanted);
        let mut publish = |kind: &str, topic: &[&[u8]], payload: &[&[u8]]| {
            // A long key is repeated for each subkey. Past the limit the request fails in any case.
            if self.unsaved_bytes <= MAX_MESSAGE_BYTES {
                let channel =
                    [format!("__{kind}@{db}__:").into_bytes(), topic.concat()].concat().into();
                self.publish(Message {
                    is_sharded: false,
                    slot: Some(slot_of(key)),
                    channel,
                    payload: payload.concat().into(),
                });
            }
        };
        if wanted.contains(EventClass::SUBKEYSPACE) {
            publish("subkeyspace", &[key], &[name, b"|", &list]);
        }
        if wanted.contains(EventClass::SUBKEYEVENT) {
            publish("subkeyevent", &[name], &[&counted(key), b"|", &list]);
        }
        // A line break in the key would make the channel's name ambiguous.
        if wanted.contains(EventClass::SUBKEYSPACE_ITEM) && !key.contains(&b'\n') {
            for subkey in subkeys {
                publish("subkeyspaceitem", &[key, b"\n", subkey], &[name]);
            }
        }
        if wanted.contains(EventClass::SUBKEYSPACE_EVENT) {
            publish("subkeyspaceevent", &[name, b"|", key], &[&list]);
        }
    }

    pub fn publish(&mut self, message: Message) {
        self.unsaved_bytes += size_of::<Message>() + message.channel.len() + message.payload.len();
        self.messages.push(message);
    }

    /// Fails once too much has been gathered since the last savepoint.
    pub fn check_size(&self) -> Result<()> {
        if self.unsaved_bytes <= MAX_MESSAGE_BYTES {
            return Ok(());
        }
        let cause = format!("the transaction's messages exceed {MAX_MESSAGE_BYTES} bytes");
        Err(rutile_kv::Error::Failed(cause).into())
    }

    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Whether changes to keys are noted as [accesses](Self::accesses).
    pub fn want_changed_keys(&mut self, wanted: bool) {
        self.wants_changed_keys = wanted;
    }

    pub(crate) fn wants_changed_keys(&self) -> bool {
        self.wants_changed_keys
    }

    /// An access that equals the last is dropped. Once there are too many, a final `Flushed` stands
    /// for all the rest.
    pub fn note_access(&mut self, access: KeyAccess) {
        self.accesses.note(access);
    }

    pub(crate) fn note_change(&mut self, key: Bytes) {
        self.note_access(KeyAccess::Changed {
            key,
            by: (!self.is_expiring).then_some(self.client),
        });
    }

    pub(crate) fn note_flush(&mut self) {
        if self.wants_changed_keys {
            self.note_access(KeyAccess::Flushed);
        }
    }

    pub fn accesses(&self) -> &[KeyAccess] {
        self.accesses.as_slice()
    }

    /// Whether there is any message, note or access to pass on.
    pub fn has_announcements(&self) -> bool {
        !self.messages.is_empty() || !self.stats.notes().is_empty() || !self.accesses().is_empty()
    }

    /// Forgets all that has been gathered, but not what is wanted.
    pub fn clear(&mut self) {
        self.accesses = Accesses::default();
        self.is_expiring = false;
        (self.messages, self.saved_len, self.unsaved_bytes) = (Vec::new(), 0, 0);
        self.stats.clear();
        self.touches.clear();
    }

    pub(crate) fn savepoint(&mut self) {
        (self.saved_len, self.unsaved_bytes) = (self.messages.len(), 0);
        self.accesses.savepoint();
        self.stats.savepoint();
        self.touches.savepoint();
    }

    pub(crate) fn roll_back(&mut self) {
        self.messages.truncate(self.saved_len);
        self.unsaved_bytes = 0;
        self.is_expiring = false;
        self.accesses.roll_back();
        self.stats.roll_back();
        self.touches.roll_back();
    }
}

impl Txn<'_> {
    /// Runs `work`, which deletes what has expired or is evicted, without ascribing its changes to the client.
    pub(crate) fn as_expiry<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.events.is_expiring, true);
        let result = work(self);
        self.events.is_expiring = before;
        result
    }
}
