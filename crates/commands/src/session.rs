//! The part of a connection's state that commands see.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rutile_resp::Protocol;
use rutile_types::{Db, Txn, Watch};

use crate::Topic;
use crate::acl::{Account, DEFAULT_USER};

/// A plain value, cheap to clone: the executor keeps a copy to go back to if a commit fails.
#[derive(Clone, Default)]
pub struct Session {
    pub id: u64,
    pub db: Db,
    pub protocol: Protocol,
    pub labels: Arc<Labels>,
    pub subscriptions: Subscriptions,
    /// How long the connection is to hold back the reply that has just been made.
    pub delay: Option<Duration>,
    /// The connection is to close after that reply.
    pub is_leaving: bool,
    /// The users have been changed, and that reply is to wait until all front ends know.
    pub changed_users: bool,
    /// That change has said that the default user needs no password.
    pub removed_password: bool,
    /// It has not logged in, and was not let in without.
    pub(crate) is_stranger: bool,
    /// The user that the running command has failed to log in as.
    pub(crate) failed_login: Option<Bytes>,
    pub snapshot: crate::SnapshotRequest,
    pub(crate) muting: Muting,
    pub(crate) watches: Option<Arc<BTreeMap<(Db, Bytes), Watch>>>,
    /// It is a script's copy of its caller's session.
    pub(crate) in_script: bool,
}

/// What other threads can see of a client.
#[derive(Clone, Default)]
pub struct Labels {
    pub name: Bytes,
    pub library_name: Bytes,
    pub library_version: Bytes,
    pub no_evict: bool,
    pub no_touch: bool,
    pub is_monitor: bool,
    pub account: Option<Arc<Account>>,
}

impl Labels {
    pub fn user_name(&self) -> Bytes {
        self.account.as_ref().map_or(DEFAULT_USER, |account| account.name.clone())
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Subscriptions {
    /// By [`Topic`].
    pub counts: [u32; 3],
    /// Tells two states apart that have the same counts.
    changes: u32,
}

impl Subscriptions {
    pub fn is_empty(&self) -> bool {
        self.counts == [0; 3]
    }

    pub(crate) fn count(&mut self, topic: Topic, change: i32) {
        self.counts[topic as usize] = self.counts[topic as usize].saturating_add_signed(change);
        self.changes = self.changes.wrapping_add(1);
    }
}

/// The units whose replies CLIENT REPLY has turned off.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Muting {
    #[default]
    None,
    This,
    ThisAndNext,
    All,
}

impl Session {
    pub fn new(id: u64) -> Self {
        Self { id, ..Self::default() }
    }

    /// Under RESP2 a message looks like a reply, so a subscriber may send only a few commands.
    pub fn is_in_subscriber_mode(&self) -> bool {
        self.protocol == Protocol::Resp2 && !self.subscriptions.is_empty()
    }

    pub fn is_muted(&self) -> bool {
        self.muting != Muting::None
    }

    pub fn end_unit(&mut self) {
        self.muting = match self.muting {
            Muting::None | Muting::This => Muting::None,
            Muting::ThisAndNext => Muting::This,
            Muting::All => Muting::All,
        };
    }

    pub fn watch_count(&self) -> usize {
        self.watches.as_ref().map_or(0, |watches| watches.len())
    }

    pub fn watches(&self) -> impl Iterator<Item = &Watch> {
        self.watches.iter().flat_map(|watches| watches.values())
    }

    /// Whether no watched key has changed.
    pub fn watches_hold(&self, txn: &mut Txn) -> rutile_types::Result<bool> {
        self.watches().try_fold(true, |held, watch| Ok(held && watch.holds(txn)?))
    }

    pub fn unwatch(&mut self) {
        self.watches = None;
    }
}
