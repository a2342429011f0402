//! What commands need from the server that runs them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rutile_resp::Reply;
use rutile_types::following::Password;
use rutile_types::stream::NodeLimits;
use rutile_types::trimming::Threshold;
use rutile_types::{Class, Db, Events, Message, Txn};

use crate::acl::{Access, Given};
use crate::diagnostics::{Buckets, Diagnostics};
use crate::{Command, Labels, Result, Transfers};

pub use rutile_script::REDIS_VERSION;

pub struct InfoSection {
    pub title: &'static str,
    pub fields: Vec<(String, String)>,
}

pub trait Host: PubSub + Clients + Gate + Replica + Transfers + Send + Sync {
    /// Time since the Unix epoch, by this server's clock.
    fn now(&self) -> Duration;

    fn databases(&self) -> u32;

    /// Whether an EXEC in which a command fails is undone.
    fn rolls_back(&self) -> bool;

    /// The longest that a client may make a string.
    fn max_string_bytes(&self) -> usize;

    /// The length beyond which a sparse HyperLogLog turns dense.
    fn hll_sparse_max_bytes(&self) -> usize;

    /// The size of the nodes in which approximate trimming removes a stream's entries.
    fn stream_nodes(&self) -> NodeLimits;

    /// Whether commands that add data are to be refused.
    fn is_full(&self) -> bool;

    /// Whether a write is on disk by the time it is acknowledged.
    fn syncs_every_write(&self) -> bool;

    fn resident_bytes(&self) -> u64;

    /// The most that one command or transaction may gather, and again the most that it may answer.
    fn command_memory_limit(&self) -> u64;

    /// The keyspace events that are to be raised.
    fn wanted_events(&self, txn: &mut Txn) -> rutile_types::Result<Class>;

    /// Sends the messages and counts the work of commands whose outcome is final.
    fn report(&self, events: &Events);

    /// Counts a commit by how long it took to become durable.
    fn report_commit(&self, time: Duration);

    fn reset_statistics(&self);

    fn diagnostics(&self) -> &Diagnostics;

    /// The microseconds of the commands that have run.
    fn command_latencies(&self) -> Vec<(&'static str, Buckets)>;

    /// Writes the options in force to the config file.
    fn rewrite_options(&self) -> Result<()>;

    /// INFO's sections, but for the one on the keyspace.
    fn info(&self) -> Vec<InfoSection>;

    /// Every option and its value, leaving aside what the database has stored.
    fn options(&self) -> Vec<(String, String)>;

    /// Sets all of the options, or none. Those of the database are left to `store_options`.
    fn set_options(&self, changes: &[[Bytes; 2]]) -> Result<()>;

    /// The options that belong to the database, and are stored with its data.
    fn database_option_names(&self) -> Vec<&'static str>;

    /// Every option and the value that is in force.
    fn options_with_stored(&self, txn: &mut Txn) -> Result<Vec<(String, String)>>;

    /// Checks all of the changes, and stores those to options of the database.
    fn store_options(&self, txn: &mut Txn, changes: &[[Bytes; 2]]) -> Result<()>;

    /// Removes stored values, and returns how many there were.
    fn forget_options(&self, txn: &mut Txn, names: &[&str]) -> Result<u64>;

    /// The limit to which a pass trims the sorted sets that no rule governs.
    fn trim_threshold(&self, txn: &mut Txn) -> Result<Option<Threshold>>;

    /// INFO's section on those passes.
    fn trimming_info(&self, txn: &mut Txn) -> Result<InfoSection>;

    /// Ends a blocked client's wait with `reply`, and returns whether it was waiting.
    fn unblock(&self, client: u64, reply: &Reply) -> bool;

    fn scripting(&self) -> &crate::scripting::Scripting;

    fn script_limits(&self) -> crate::scripting::Limits;
}

/// How the database behaves while it follows a master.
pub trait Replica {
    fn replica_options(&self) -> ReplicaOptions;

    /// Whether the database followed a master a moment ago.
    fn was_following(&self) -> bool;

    /// `masteruser`, and `masterauth` in the form in which it may be stored.
    fn master_login(&self) -> Result<(String, Password)>;
}

#[derive(Clone, Copy, Debug)]
pub struct ReplicaOptions {
    /// Whether clients may read while the link is down.
    pub serves_stale_data: bool,
    /// A Sentinel promotes the replica with the lowest priority, and never one with 0.
    pub priority: u32,
    /// Whether a Sentinel tells its clients of this replica.
    pub is_announced: bool,
    /// A master that is silent for this long counts as lost.
    pub timeout: Duration,
}

/// Who may come in.
pub trait Gate {
    fn access(&self) -> &Access;

    /// Whether a new user starts with all channels.
    fn grants_all_channels(&self) -> bool;

    /// The users in `aclfile`, and `requirepass`.
    fn read_users_file(&self) -> Result<Given>;

    fn write_users_file(&self, text: &[u8]) -> Result<()>;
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

/// Subscriptions. The questions are about all front ends together.
pub trait PubSub {
    /// Returns whether the client had not subscribed yet.
    fn subscribe(&self, client: u64, topic: Topic, name: &[u8]) -> bool;

    /// Returns whether the client had subscribed.
    fn unsubscribe(&self, client: u64, topic: Topic, name: &[u8]) -> bool;

    fn subscriptions(&self, client: u64, topic: Topic) -> Vec<Bytes>;

    /// How many copies of the message would be delivered now.
    fn audience(&self, message: &Message) -> u64;

    fn subscribers(&self, topic: Topic, name: &[u8]) -> u64;

    /// The names that have subscribers, each once.
    fn names(&self, topic: Topic) -> Vec<Bytes>;
}

/// A connection as CLIENT LIST shows it.
pub struct ClientView {
    pub id: u64,
    pub address: Arc<str>,
    pub local_address: Arc<str>,
    pub descriptor: i32,
    pub age: Duration,
    pub idle: Duration,
    pub labels: Arc<Labels>,
    pub db: Db,
    pub is_resp3: bool,
    pub is_blocked: bool,
    /// By [`Topic`].
    pub subscriptions: [u32; 3],
    /// The commands that MULTI has queued.
    pub queued: Option<u64>,
    pub watches: u64,
    pub input_bytes: u64,
    pub output_bytes: u64,
    pub command: Option<&'static Command>,
}

impl ClientView {
    pub fn is_subscribed(&self) -> bool {
        self.subscriptions != [0; 3]
    }

    /// Whether it is sent things that it has not asked for one by one.
    pub fn is_listening(&self) -> bool {
        self.is_subscribed() || self.labels.is_monitor
    }
}

/// The connections of this front end.
pub trait Clients {
    /// All of them in order of id, or just one.
    fn clients(&self, only: Option<u64>) -> Vec<ClientView>;

    /// Closes a connection, whatever it has yet to be sent.
    fn kill(&self, client: u64);

    /// Holds back commands that write, or all commands, for at least this long.
    fn pause_clients(&self, time: Duration, all: bool);

    fn unpause_clients(&self);

    /// Has every other front end [obey](crate::obey) these words, and waits for them.
    fn relay(&self, words: Vec<Bytes>) -> Relayed;
}

/// What the other front ends have made of a request.
#[derive(Clone, Copy, Default)]
pub struct Relayed {
    /// The sum of their answers.
    pub count: u64,
    /// How many of them gave none.
    pub silent: usize,
}
