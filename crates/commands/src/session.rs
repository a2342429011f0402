//! The part of a connection's state that commands see.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rutile_data::change_log::Position;
use rutile_data::{Db, Message, Txn, Watch};
use rutile_resp::Protocol;

use crate::acl::{Account, DEFAULT_USER};
use crate::tracking::Tracking;

/// A plain value, cheap to clone: the executor keeps a copy to go back to if a commit fails.
#[derive(Clone, Default)]
pub struct Session {
    pub id: u64,
    pub db: Db,
    pub protocol: Protocol,
    pub attributes: Arc<ClientAttributes>,
    pub subscriptions: Subscriptions,
    /// How long the connection is to hold back the reply that has just been made.
    pub delay: Option<Duration>,
    /// That reply is WAIT's. It is made anew once this many replicas have caught up, or the delay ends.
    pub awaited_replicas: Option<u64>,
    /// The connection is to close after that reply.
    pub is_leaving: bool,
    /// The users have been changed, and that reply is to wait until all front ends know.
    pub changed_users: bool,
    /// That change has said that the default user needs no password.
    pub removed_password: bool,
    /// The client has not authenticated, and is required to.
    pub(crate) is_unauthenticated: bool,
    /// The user that the running command has failed to log in as.
    pub(crate) failed_login: Option<Bytes>,
    pub snapshot: SnapshotRequest,
    pub muting: Muting,
    pub(crate) watches: Option<Arc<BTreeMap<(Db, Bytes), Watch>>>,
    /// CLIENT CACHING has made an exception for the next request.
    pub has_caching_exception: bool,
    /// The server's count of invalidations before this request's snapshot, by which it tells whether
    /// a write has raced a read. It is 0 until the server knows that this client is tracking.
    pub invalidations_seen: u64,
    /// It has read keys in the transaction that turned tracking on, before the server knew of that.
    pub has_untracked_reads: bool,
    /// It is a script's copy of its caller's session.
    pub(crate) in_script: bool,
    /// EXEC is running the queued commands.
    pub(crate) in_exec: bool,
}

/// What other threads can see of a client.
#[derive(Clone, Default)]
pub struct ClientAttributes {
    pub name: Bytes,
    pub library_name: Bytes,
    pub library_version: Bytes,
    pub no_evict: bool,
    pub no_touch: bool,
    pub is_monitor: bool,
    /// It has asked for the stream of commands.
    pub is_replica: bool,
    /// The address that a replica has given with REPLCONF.
    pub announced_ip: Bytes,
    pub tracking: Option<Arc<Tracking>>,
    pub account: Option<Arc<Account>>,
}

impl ClientAttributes {
    pub fn user_name(&self) -> Bytes {
        self.account.as_ref().map_or(DEFAULT_USER, |account| account.name.clone())
    }
}

/// What a client can subscribe to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Channel,
    Pattern,
    ShardChannel,
}

impl Topic {
    pub const ALL: [Self; 3] = [Self::Channel, Self::Pattern, Self::ShardChannel];

    /// The kind of channel that a message is sent to.
    pub fn of(message: &Message) -> Self {
        if message.is_sharded { Self::ShardChannel } else { Self::Channel }
    }
}

/// What a client has said with REPLCONF, and whether it has then asked for a snapshot.
#[derive(Clone, Copy, Default)]
pub struct SnapshotRequest {
    /// It can take a file that ends with a mark, in place of one that starts with its length.
    pub takes_end_mark: bool,
    pub only_functions: bool,
    /// Its user may read the other users, and with them the hashes of their passwords.
    pub may_read_users: bool,
    /// It has introduced itself as a replica does, and not as a tool that only wants a file.
    pub is_replica: bool,
    pub listening_port: u16,
    /// It knows that a partial resync may come with a replication id.
    pub takes_psync2: bool,
    pub reads_valkey_files: bool,
    pub wants_no_stream: bool,
    /// Where PSYNC has asked to go on.
    pub resumes_at: Option<Position>,
    /// The connection takes no further commands. It is to send the snapshot, or to serve a replica.
    pub is_asked_for: bool,
    pub is_psync: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Subscriptions {
    /// By [`Topic`].
    pub counts: [u32; 3],
    /// Tells apart two sets of subscriptions that have the same counts.
    changes: u32,
}

impl Subscriptions {
    pub fn is_empty(&self) -> bool {
        self.counts == [0; 3]
    }

    pub fn adjust_count(&mut self, topic: Topic, change: i32) {
        self.counts[topic as usize] = self.counts[topic as usize].saturating_add_signed(change);
        self.changes = self.changes.wrapping_add(1);
    }
}

/// The requests whose replies CLIENT REPLY has turned off.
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

    /// The session after RESET. The library's name and version outlast that.
    pub fn reset(&mut self) {
        let ClientAttributes { library_name, library_version, .. } = (*self.attributes).clone();
        let attributes = Arc::new(ClientAttributes {
            library_name,
            library_version,
            ..ClientAttributes::default()
        });
        *self = Self { attributes, ..Self::new(self.id) };
    }

    pub fn is_muted(&self) -> bool {
        self.muting != Muting::None
    }

    pub fn end_request(&mut self) {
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
    pub fn watches_hold(&self, txn: &mut Txn) -> rutile_data::Result<bool> {
        self.watches().try_fold(true, |held, watch| Ok(held && watch.holds(txn)?))
    }

    pub fn unwatch(&mut self) {
        self.watches = None;
    }
}
