//! Work that outlives the call that began it: bounded by permits, and counted so that a shutdown
//! can wait for it.

use std::sync::Arc;
use std::time::Instant;

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout_at;

use crate::error::{Error, Result};

/// Transactions that hold locks at once, counting those in their commit phase. Others queue.
const MAX_TRANSACTIONS: usize = 1024;

/// Optional cleanups at once. Others are left to whoever meets the locks next.
const MAX_CHORES: usize = 64;

pub(crate) struct Tasks {
    /// Kept because locks may be dropped on a thread outside the runtime.
    pub runtime: Handle,
    transactions: Arc<Semaphore>,
    chores: Arc<Semaphore>,
    running: watch::Sender<usize>,
}

/// The right to run one task.
pub(crate) type Permit = OwnedSemaphorePermit;

struct Running(watch::Sender<usize>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Tasks {
    pub fn new() -> Self {
        Self {
            runtime: Handle::current(),
            transactions: Arc::new(Semaphore::new(MAX_TRANSACTIONS)),
            chores: Arc::new(Semaphore::new(MAX_CHORES)),
            running: watch::Sender::new(0),
        }
    }

    pub async fn admit_transaction(&self, deadline: Instant) -> Result<Permit> {
        match timeout_at(deadline.into(), self.transactions.clone().acquire_owned()).await {
            Ok(Ok(permit)) => Ok(permit),
            _ => Err(Error::Unavailable("too many transactions are in progress".into())),
        }
    }

    pub fn admit_chore(&self) -> Option<Permit> {
        self.chores.clone().try_acquire_owned().ok()
    }

    pub fn spawn(&self, permit: Permit, work: impl Future<Output = ()> + Send + 'static) {
        self.running.send_modify(|count| *count += 1);
        let running = Running(self.running.clone());
        self.runtime.spawn(async move {
            work.await;
            drop((permit, running));
        });
    }

    pub async fn drain(&self, deadline: Instant) -> Result<()> {
        let mut running = self.running.subscribe();
        match timeout_at(deadline.into(), running.wait_for(|&count| count == 0)).await {
            Ok(_) => Ok(()),
            Err(_) => Err(Error::Unavailable("some transactions are still finishing".into())),
        }
    }
}
