//! Keyspace events. They are gathered with a transaction's writes, and undone with them.

use bytes::Bytes;

use crate::Db;

bitflags::bitflags! {
    /// The kinds of event that `notify-keyspace-events` chooses from.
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
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub name: &'static str,
    pub db: Db,
    pub key: Bytes,
}

#[derive(Default)]
pub struct Events {
    wanted: Class,
    raised: Vec<Event>,
    /// How many a rollback keeps.
    marked: usize,
}

impl Events {
    /// Events of other classes cost nothing, and are not kept.
    pub fn want(&mut self, classes: Class) {
        self.wanted = classes;
    }

    pub fn raise(&mut self, class: Class, name: &'static str, db: Db, key: &Bytes) {
        if self.wanted.contains(class) {
            self.raised.push(Event { name, db, key: key.clone() });
        }
    }

    pub fn take(&mut self) -> Vec<Event> {
        self.marked = 0;
        std::mem::take(&mut self.raised)
    }

    pub(crate) fn mark(&mut self) {
        self.marked = self.raised.len();
    }

    pub(crate) fn roll_back(&mut self) {
        self.raised.truncate(self.marked);
    }
}
