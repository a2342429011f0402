//! What commands that move data to files and other servers need from the server.

use std::time::Duration;

use bytes::Bytes;
use rutile_resp::Reply;
use rutile_types::Db;

use crate::Result;

/// They wait for disks and networks, so only effects may call them.
pub trait Transfers {
    /// Writes `dbfilename`. In the background, it returns once the snapshot has been taken.
    fn save(&self, in_background: bool) -> Result<()>;

    /// In Unix seconds. Before the first save, it is when the server started.
    fn last_save(&self) -> u64;

    fn migrate(&self, migration: Migration) -> Result<Reply>;

    /// Saves if that is called for, and starts a clean stop. After an error the server goes on.
    fn shut_down(&self, how: Shutdown) -> Result<()>;
}

/// SHUTDOWN's options.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shutdown {
    /// `None` leaves it to the option `save`.
    pub saves: Option<bool>,
    /// It stops even if the save fails.
    pub is_forced: bool,
}

pub struct Migration {
    pub db: Db,
    pub keys: Vec<Bytes>,
    pub host: String,
    pub port: u16,
    pub target_db: i64,
    /// For each wait on the target.
    pub timeout: Duration,
    /// AUTH's arguments, if it is to be sent.
    pub credentials: Vec<Bytes>,
    pub copies: bool,
    pub replaces: bool,
}

/// What a client has said with REPLCONF, and whether it has then asked for a snapshot.
#[derive(Clone, Copy, Default)]
pub struct SnapshotRequest {
    /// It can take a file that ends with a mark, in place of one that starts with its length.
    pub takes_end_mark: bool,
    pub only_functions: bool,
    /// Its user may read the other users, and with them the hashes of their passwords.
    pub may_read_users: bool,
    pub(crate) is_replica: bool,
    pub(crate) wants_no_stream: bool,
    /// The connection is to send it, and close.
    pub is_made: bool,
    pub is_psync: bool,
}
