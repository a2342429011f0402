//! Data in and out: RDB files, snapshots for clients, and keys for other servers.
//!
//! All of it waits on disks and networks, so it runs on threads that may block.

mod aof;
pub mod cluster_nodes;
mod compression;
pub mod export;
pub mod first_load;
pub mod functions;
mod load;
mod migrate;
pub mod peer;
pub mod rebuild;
pub mod saving;
pub mod snapshot;
mod snapshot_file;
mod source;
pub mod tool;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_commands::{Error, Result};
use rutile_data::Db;
use rutile_resp::Reply;

use self::saving::Saves;
use crate::state::{Counted, Services};

/// Each client that waits for a transfer has a thread to itself.
const MAX_WAITING_CLIENTS: u64 = 128;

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
    /// The timeout for each wait on the target.
    pub timeout: Duration,
    /// AUTH's arguments, if it is to be sent.
    pub credentials: Vec<Bytes>,
    pub copies: bool,
    pub replaces: bool,
}

/// A server's transfers.
#[derive(Default)]
pub struct Transfers {
    pub saves: Mutex<Saves>,
    /// One MIGRATE runs at a time, since each keeps a worker while it waits for its target.
    migrating: Mutex<()>,
    waiting_clients: Arc<AtomicU64>,
    snapshots: Arc<AtomicU64>,
}

/// These wait for disks and networks, so only commands that run after the commit may call them.
impl Services {
    /// Runs a command's blocking work, and lets other connections move to another thread.
    fn wait_for<T>(&self, work: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        let waiting = Counted::new(&self.state.transfers.waiting_clients);
        if waiting.others >= MAX_WAITING_CLIENTS {
            return Err(Error::other("too many clients are waiting for MIGRATE or SAVE"));
        }
        tokio::task::block_in_place(|| work(self.clone()))
    }

    /// Writes `dbfilename`. In the background, it returns once the snapshot has been taken.
    pub fn save(&self, in_background: bool) -> Result<()> {
        self.wait_for(|services| saving::save(services, in_background))
    }

    pub fn migrate(&self, migration: Migration) -> Result<Reply> {
        self.wait_for(|services| {
            let _turn = self.state.transfers.migrating.lock();
            migrate::run(services, migration)
        })
    }

    /// Saves if that is called for, and starts a clean stop. After an error the server goes on.
    pub fn shut_down(&self, how: Shutdown) -> Result<()> {
        let saves =
            how.saves.unwrap_or_else(|| !self.state.config.read().snapshots.save_rules.is_empty());
        let saved = if saves {
            self.wait_for(|services| Ok(saving::before_shutdown(&services, how)))?
        } else {
            false
        };
        if how.saves == Some(true) && !saved && !how.is_forced {
            self.state.own_pause.end();
            return Err(Error::other("Errors trying to SHUTDOWN. Check logs."));
        }
        // A write that was under way may yet commit, and then the snapshot is taken again.
        self.state.transfers.saves.lock().at_stop = Some(saved);
        self.state.stop();
        Ok(())
    }
}
