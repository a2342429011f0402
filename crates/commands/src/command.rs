//! The description of a command, which drives dispatch, scheduling, COMMAND and the reference.

use bytes::Bytes;
use rutile_data::Events;
use rutile_resp::Reply;

use crate::args::Args;
use crate::keys::Keys;
use crate::{Call, Context, Result, Session};

pub type DataFn = fn(&mut Call, &mut Args) -> Result<Reply>;
pub type SessionFn = fn(&mut Session, Context, &mut Args) -> Result<Reply>;
pub type PublishFn = fn(&mut Events, Context, &mut Args) -> Result<Reply>;
pub type VariantFn = fn(&[Bytes], Context) -> Option<&'static Command>;

#[derive(Clone, Copy)]
pub enum Handler {
    /// Reads data. It may still be run as a write, to delete what it finds expired.
    Read(DataFn),
    Write(DataFn),
    /// Needs no data, and changes nothing but the session.
    Local(SessionFn),
    /// Acts on the server, so it runs exactly once: inside MULTI, after the commit.
    Effect(SessionFn),
    /// Needs no data, and leaves messages that are sent if its request is not undone.
    Publish(PublishFn),
    /// Controls how commands are grouped into requests, as MULTI does, and is never queued.
    Control(Control),
    /// Only its subcommands run.
    Container,
}

#[derive(Clone, Copy)]
pub enum Control {
    Multi,
    Exec,
    Discard,
    Quit,
}

bitflags::bitflags! {
    /// Redis's command flags, with the names and in the order that COMMAND gives them.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct Flags: u32 {
        const WRITE = 1;
        const READONLY = 1 << 1;
        /// Refused while the disk is nearly full, or the data is over its limit.
        const DENYOOM = 1 << 2;
        /// In Redis it comes from a module, and so is in `@fast` or `@slow` only if it says so.
        const MODULE = 1 << 19;
        const ADMIN = 1 << 3;
        const PUBSUB = 1 << 4;
        const NOSCRIPT = 1 << 5;
        const BLOCKING = 1 << 6;
        const LOADING = 1 << 7;
        const STALE = 1 << 8;
        const SKIP_MONITOR = 1 << 9;
        const SKIP_SLOWLOG = 1 << 10;
        const ASKING = 1 << 18;
        const FAST = 1 << 11;
        const NO_AUTH = 1 << 12;
        const NO_MANDATORY_KEYS = 1 << 13;
        const NO_ASYNC_LOADING = 1 << 14;
        const NO_MULTI = 1 << 15;
        /// This flag is derived from the command's keys, so no table entry states it.
        const MOVABLEKEYS = 1 << 16;
        const ALLOW_BUSY = 1 << 17;
    }

    /// Redis's ACL categories, in its order. An entry omits those that follow from its flags.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct Categories: u32 {
        const KEYSPACE = 1;
        const READ = 1 << 1;
        const WRITE = 1 << 2;
        const SET = 1 << 3;
        const SORTEDSET = 1 << 4;
        const LIST = 1 << 5;
        const HASH = 1 << 6;
        const STRING = 1 << 7;
        const ARRAY = 1 << 8;
        const BITMAP = 1 << 9;
        const HYPERLOGLOG = 1 << 10;
        const GEO = 1 << 11;
        const STREAM = 1 << 12;
        const PUBSUB = 1 << 13;
        const ADMIN = 1 << 14;
        const FAST = 1 << 15;
        const SLOW = 1 << 16;
        const BLOCKING = 1 << 17;
        const DANGEROUS = 1 << 18;
        const CONNECTION = 1 << 19;
        const TRANSACTION = 1 << 20;
        const SCRIPTING = 1 << 21;
        const JSON = 1 << 22;
        const BLOOM = 1 << 23;
    }

    /// What a command does to a key, in the terms of Redis's key specifications.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct KeyUse: u16 {
        const RO = 1;
        const RW = 1 << 1;
        const OW = 1 << 2;
        const RM = 1 << 3;
        const ACCESS = 1 << 4;
        const UPDATE = 1 << 5;
        const INSERT = 1 << 6;
        const DELETE = 1 << 7;
        /// A shard channel, which clients route like a key.
        const NOT_KEY = 1 << 8;
        const INCOMPLETE = 1 << 9;
        const VARIABLE_FLAGS = 1 << 10;
    }
}

/// The usual combinations, for the table's entries.
pub mod uses {
    use super::{Flags, KeyUse};

    pub const INSPECT: KeyUse = KeyUse::RO;
    pub const READ: KeyUse = KeyUse::RO.union(KeyUse::ACCESS);
    pub const UPDATE: KeyUse = KeyUse::RW.union(KeyUse::UPDATE);
    pub const READ_UPDATE: KeyUse = UPDATE.union(KeyUse::ACCESS);
    pub const INSERT: KeyUse = KeyUse::RW.union(KeyUse::INSERT);
    pub const DELETE: KeyUse = KeyUse::RW.union(KeyUse::DELETE);
    pub const READ_DELETE: KeyUse = DELETE.union(KeyUse::ACCESS);
    pub const OVERWRITE: KeyUse = KeyUse::OW.union(KeyUse::UPDATE);
    pub const CREATE: KeyUse = KeyUse::OW.union(KeyUse::INSERT);
    pub const REMOVE: KeyUse = KeyUse::RM.union(KeyUse::DELETE);

    pub const FAST: Flags = Flags::FAST;
    pub const GROWS: Flags = Flags::DENYOOM;
    pub const GROWS_FAST: Flags = GROWS.union(FAST);
    /// Runs whatever state the data is in.
    pub const ANYTIME: Flags = Flags::LOADING.union(Flags::STALE);
}

/// Redis's tips for clients and proxies that spread commands over a cluster.
pub mod tip {
    pub const VARIES: &str = "nondeterministic_output";
    pub const UNORDERED: &str = "nondeterministic_output_order";

    pub const ALL_NODES: &str = "request_policy:all_nodes";
    pub const ALL_SHARDS: &str = "request_policy:all_shards";
    pub const MULTI_SHARD: &str = "request_policy:multi_shard";
    pub const SPECIAL_REQUEST: &str = "request_policy:special";

    pub const ALL_SUCCEEDED: &str = "response_policy:all_succeeded";
    pub const ONE_SUCCEEDED: &str = "response_policy:one_succeeded";
    pub const ALL_TRUE: &str = "response_policy:agg_logical_and";
    pub const SUM: &str = "response_policy:agg_sum";
    pub const SPECIAL_RESPONSE: &str = "response_policy:special";
}

#[derive(Clone, Copy)]
pub struct Command {
    /// In lower case. A subcommand's is `container|name`.
    pub name: &'static str,
    /// The number of words, the name included, or minus the least number.
    pub arity: i32,
    pub handler: Handler,
    pub keys: &'static [Keys],
    pub flags: Flags,
    pub categories: Categories,
    pub tips: &'static [&'static str],
    /// The family's name.
    pub group: &'static str,
    pub syntax: &'static str,
    pub summary: &'static str,
    /// How it differs from Redis, if it does.
    pub difference: &'static str,
    /// The command's number, which the table assigns.
    pub(crate) id: Option<u16>,
    /// It runs once all that the client sent before it is final, and what follows waits for it.
    pub is_pipeline_barrier: bool,
    /// Gives the entry that runs in this one's place, for requests that need another kind of handler.
    pub variant: Option<VariantFn>,
    /// An effect that runs on the same words if the handler succeeds, and gives the reply.
    pub sequel: Option<&'static Command>,
}

impl Command {
    pub const fn new(name: &'static str, arity: i32, handler: Handler) -> Self {
        let (flags, categories) = (Flags::empty(), Categories::empty());
        Self {
            name,
            arity,
            handler,
            keys: &[],
            flags,
            categories,
            tips: &[],
            group: "",
            syntax: "",
            summary: "",
            difference: "",
            id: None,
            is_pipeline_barrier: matches!(handler, Handler::Effect(_)),
            variant: None,
            sequel: None,
        }
    }

    pub const fn read(name: &'static str, arity: i32, run: DataFn) -> Self {
        Self::new(name, arity, Handler::Read(run)).flags(Flags::READONLY)
    }

    pub const fn write(name: &'static str, arity: i32, run: DataFn) -> Self {
        Self::new(name, arity, Handler::Write(run)).flags(Flags::WRITE)
    }

    pub const fn local(name: &'static str, arity: i32, run: SessionFn) -> Self {
        Self::new(name, arity, Handler::Local(run))
    }

    pub const fn keys(self, keys: &'static [Keys]) -> Self {
        Self { keys, ..self }
    }

    pub const fn flags(self, flags: Flags) -> Self {
        Self { flags: self.flags.union(flags), ..self }
    }

    /// Replaces the family's categories.
    pub const fn categories(self, categories: Categories) -> Self {
        Self { categories, ..self }
    }

    pub const fn tips(self, tips: &'static [&'static str]) -> Self {
        Self { tips, ..self }
    }

    /// `syntax` follows the name, in the notation of the `syntax` module.
    pub const fn about(self, syntax: &'static str, summary: &'static str) -> Self {
        Self { syntax, summary, ..self }
    }

    pub const fn differs(self, difference: &'static str) -> Self {
        Self { difference, ..self }
    }

    pub const fn pipeline_barrier(self) -> Self {
        Self { is_pipeline_barrier: true, ..self }
    }

    /// Whether some argument is a key. A shard channel is described like one, but is none.
    pub fn has_keys(&self) -> bool {
        !self.keys.is_empty() && !self.flags.contains(Flags::PUBSUB)
    }

    pub fn keys_in<'a>(&'a self, words: &'a [Bytes]) -> impl Iterator<Item = &'a Bytes> {
        let runs = if self.has_keys() { self.keys } else { &[] };
        runs.iter().flat_map(|keys| keys.find(words))
    }

    pub const fn with_variant(self, variant: VariantFn) -> Self {
        Self { variant: Some(variant), ..self }
    }

    pub const fn followed_by(self, effect: &'static Self) -> Self {
        Self { sequel: Some(effect), ..self.pipeline_barrier() }
    }

    /// The stated categories, and those that follow from the flags.
    pub fn all_categories(&self) -> Categories {
        let implied = [
            (Flags::WRITE, Categories::WRITE),
            (Flags::READONLY, Categories::READ),
            (Flags::ADMIN, Categories::ADMIN | Categories::DANGEROUS),
            (Flags::PUBSUB, Categories::PUBSUB),
            (Flags::BLOCKING, Categories::BLOCKING),
        ];
        let mut flags = self.flags;
        // What a script reads is granted command by command.
        if self.categories.contains(Categories::SCRIPTING) {
            flags.remove(Flags::READONLY);
        }
        let implied = implied.into_iter().filter(|(flag, _)| flags.contains(*flag));
        let speed = match self.flags {
            flags if flags.contains(Flags::MODULE) => Categories::empty(),
            flags if flags.contains(Flags::FAST) => Categories::FAST,
            _ => Categories::SLOW,
        };
        implied.fold(self.categories | speed, |all, (_, categories)| all | categories)
    }

    /// Whether it changes what a master's snapshot replaces: keys or functions. A command that is
    /// both a write and for administrators changes only the rules for them.
    pub fn changes_keys(&self) -> bool {
        self.flags.contains(Flags::WRITE) && !self.flags.contains(Flags::ADMIN)
    }

    /// Whether it writes in a transaction of its own, and so cannot be part of another.
    pub fn has_own_transaction(&self) -> bool {
        self.flags.contains(Flags::WRITE) && matches!(self.handler, Handler::Effect(_))
    }

    pub fn needs_data(&self) -> bool {
        matches!(self.handler, Handler::Read(_) | Handler::Write(_))
    }

    pub fn accepts_word_count(&self, words: usize) -> bool {
        let arity = self.arity.unsigned_abs() as usize;
        if self.arity < 0 { words >= arity } else { words == arity }
    }
}

/// Commands that share a file, a section of the reference and, by default, their categories.
pub struct Family {
    pub group: &'static str,
    pub categories: Categories,
    pub commands: &'static [Command],
}
