//! Keyspace events and published messages. They are gathered with a transaction's writes, undone
//! with them, and sent once those are durable.

use std::fmt;

use bytes::Bytes;

use crate::shelf::SHELVES;
use crate::{Db, Result, Tally};

/// The memory that the messages of one command, transaction or script may hold.
const MAX_MESSAGE_BYTES: usize = 2 << 30;

bitflags::bitflags! {
    /// The kinds of event that `notify-keyspace-events` chooses from, and where they go.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Class: u16 {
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
        /// This and the next are accepted, and never raised.
        const EVICTED = 1 << 10;
        const MODULE = 1 << 11;
        /// The event's name goes to a channel named after the key.
        const KEYSPACE = 1 << 12;
        /// The key goes to a channel named after the event.
        const KEYEVENT = 1 << 13;
    }
}

impl Class {
    const CHANNELS: Self = Self::KEYSPACE.union(Self::KEYEVENT);
    /// What `A` stands for.
    const USUAL: Self = Self::all().difference(Self::CHANNELS.union(Self::MISS).union(Self::NEW));
    /// In the order in which Redis lists them.
    const LETTERS: [(char, Self); 15] = [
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
        ('n', Self::NEW),
        ('K', Self::KEYSPACE),
        ('E', Self::KEYEVENT),
        ('m', Self::MISS),
    ];

    pub fn parse(letters: &str) -> Option<Self> {
        let class = |letter| Some(Self::LETTERS.iter().find(|(own, _)| *own == letter)?.1);
        letters.chars().map(class).collect()
    }
}

impl fmt::Display for Class {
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
    pub channel: Bytes,
    pub payload: Bytes,
}

/// What commands have to tell the world, once what they did is final.
#[derive(Default)]
pub struct Events {
    pub tally: Tally,
    wanted: Class,
    messages: Vec<Message>,
    /// How many a rollback keeps.
    marked: usize,
    unmarked_bytes: usize,
}

impl Events {
    /// Events of other classes cost nothing, and are not kept.
    pub fn want(&mut self, classes: Class) {
        self.wanted = if classes.intersects(Class::CHANNELS) { classes } else { Class::empty() };
    }

    pub(crate) fn wants(&self, class: Class) -> bool {
        self.wanted.contains(class)
    }

    pub fn raise(&mut self, class: Class, name: &'static str, db: Db, key: &Bytes) {
        if !self.wants(class) || db == SHELVES {
            return;
        }
        if self.wants(Class::KEYSPACE) {
            let channel = [format!("__keyspace@{db}__:").as_bytes(), key].concat().into();
            self.publish(Message { is_sharded: false, channel, payload: name.into() });
        }
        if self.wants(Class::KEYEVENT) {
            let channel = format!("__keyevent@{db}__:{name}").into();
            self.publish(Message { is_sharded: false, channel, payload: key.clone() });
        }
    }

    pub fn publish(&mut self, message: Message) {
        self.unmarked_bytes += size_of::<Message>() + message.channel.len() + message.payload.len();
        self.messages.push(message);
    }

    /// Fails once too much has been gathered since the last mark.
    pub fn check_size(&self) -> Result<()> {
        if self.unmarked_bytes <= MAX_MESSAGE_BYTES {
            return Ok(());
        }
        let cause = format!("the transaction's messages exceed {MAX_MESSAGE_BYTES} bytes");
        Err(rutile_store::Error::Failed(cause).into())
    }

    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    pub fn clear(&mut self) {
        (self.messages, self.marked, self.unmarked_bytes) = (Vec::new(), 0, 0);
        self.tally.clear();
    }

    pub(crate) fn mark(&mut self) {
        (self.marked, self.unmarked_bytes) = (self.messages.len(), 0);
        self.tally.mark();
    }

    pub(crate) fn roll_back(&mut self) {
        self.messages.truncate(self.marked);
        self.unmarked_bytes = 0;
        self.tally.roll_back();
    }
}
