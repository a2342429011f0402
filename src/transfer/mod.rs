//! Data in and out: RDB files, snapshots for clients, and keys for other servers.
//!
//! All of it waits on disks and networks, so it runs on threads that may block.

mod aof;
mod export;
pub mod first_load;
pub mod functions;
mod load;
mod migrate;
pub mod peer;
pub mod saving;
pub mod snapshot;
mod snapshot_file;
mod source;
pub mod tool;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rutile_commands::{Error, Migration, Result, Shutdown, Transfers};
use rutile_executor::Executor;
use rutile_resp::Reply;
use rutile_store::Store;
use rutile_types::Layout;

use self::saving::Saves;
use crate::state::{Counted, State};

/// Each client that waits for a transfer has a thread to itself.
const MAX_WAITING_CLIENTS: u64 = 128;

/// The running server, as a thread of its own needs it.
#[derive(Clone)]
pub struct Reach {
    pub state: Arc<State>,
    pub executor: Arc<Executor>,
    pub store: Arc<dyn Store>,
    pub layout: Layout,
}

type WeakReach = (Weak<State>, Weak<Executor>, Weak<dyn Store>, Layout);

/// A server's transfers.
#[derive(Default)]
pub struct Dock {
    /// Weak, since the executor holds the state that holds this.
    parts: OnceLock<WeakReach>,
    pub saves: Mutex<Saves>,
    /// One MIGRATE runs at a time, since each keeps a lane while it waits for its target.
    migrating: Mutex<()>,
    waiting_clients: Arc<AtomicU64>,
    snapshots: Arc<AtomicU64>,
}

impl Dock {
    pub fn open(Reach { state, executor, store, layout }: &Reach) {
        let parts =
            (Arc::downgrade(state), Arc::downgrade(executor), Arc::downgrade(store), *layout);
        state.dock.parts.get_or_init(|| parts);
    }

    fn reach(&self) -> Option<Reach> {
        let (state, executor, store, layout) = self.parts.get()?;
        let (state, executor, store) = (state.upgrade()?, executor.upgrade()?, store.upgrade()?);
        Some(Reach { state, executor, store, layout: *layout })
    }

    /// Runs a command's blocking work, and lets other connections move to another thread.
    fn wait_for<T>(&self, work: impl FnOnce(Reach) -> Result<T>) -> Result<T> {
        let waiting = Counted::new(&self.waiting_clients);
        if waiting.others >= MAX_WAITING_CLIENTS {
            return Err(Error::other("too many clients are waiting for MIGRATE or SAVE"));
        }
        let reach = self.reach().ok_or(Error::HangUp)?;
        tokio::task::block_in_place(|| work(reach))
    }
}

impl Transfers for State {
    fn save(&self, in_background: bool) -> Result<()> {
        self.dock.wait_for(|reach| saving::save(reach, in_background))
    }

    fn last_save(&self) -> u64 {
        self.dock.saves.lock().last_end
    }

    fn migrate(&self, migration: Migration) -> Result<Reply> {
        self.dock.wait_for(|reach| {
            let _turn = self.dock.migrating.lock();
            migrate::run(reach, migration)
        })
    }

    fn shut_down(&self, how: Shutdown) -> Result<()> {
        let saves =
            how.saves.unwrap_or_else(|| !self.config.read().snapshots.save_points.is_empty());
        let saved = if saves {
            self.dock.wait_for(|reach| Ok(saving::before_shutdown(&reach, how)))?
        } else {
            false
        };
        if how.saves == Some(true) && !saved && !how.is_forced {
            self.final_pause.end();
            return Err(Error::other("Errors trying to SHUTDOWN. Check logs."));
        }
        // A write that was under way may yet commit, and then the snapshot is taken again.
        self.dock.saves.lock().at_stop = Some(saved);
        self.stop();
        Ok(())
    }
}
