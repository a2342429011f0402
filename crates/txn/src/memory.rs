//! The memory of running commands: each is charged for its own, and all together are bounded too.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::{Error, Result};

pub const TOO_MUCH_MEMORY: Error =
    Error::Stopped("the command needs more than 'command-memory-limit', and has changed nothing");
const TOO_MUCH_IN_ALL: Error = Error::Stopped(
    "the running commands need more than 'command-memory-total'. This is the largest, and has changed nothing",
);

#[derive(Clone, Copy, Debug)]
pub struct MemoryLimits {
    pub each_bytes: u64,
    pub total_bytes: u64,
}

/// What each running command held when it last looked, by its thread.
#[derive(Default)]
pub struct MemoryAccounts(Mutex<HashMap<ThreadId, u64>>);

/// The account of the command on this thread, until it is dropped.
pub(crate) struct Account {
    pool: Arc<MemoryAccounts>,
    limits: MemoryLimits,
    /// The thread's count of bytes at which the command holds nothing.
    pub baseline: isize,
    is_in_pool: bool,
}

impl Account {
    pub fn open(pool: &Arc<MemoryAccounts>, limits: MemoryLimits) -> Self {
        let baseline = rutile_alloc::thread_bytes();
        Self { pool: Arc::clone(pool), limits, baseline, is_in_pool: false }
    }

    /// When the total is too large only the largest command fails, so that no innocent one does.
    pub fn check(&mut self) -> Result<()> {
        // Freeing what others have allocated earns no credit.
        self.baseline = self.baseline.min(rutile_alloc::thread_bytes());
        let held = rutile_alloc::thread_bytes().abs_diff(self.baseline) as u64;
        if held > self.limits.each_bytes {
            return Err(TOO_MUCH_MEMORY);
        }
        let mut all = self.pool.0.lock();
        all.insert(thread::current().id(), held);
        self.is_in_pool = true;
        let is_largest = all.values().all(|other| *other <= held);
        match is_largest && all.values().sum::<u64>() > self.limits.total_bytes {
            true => Err(TOO_MUCH_IN_ALL),
            false => Ok(()),
        }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        if self.is_in_pool {
            self.pool.0.lock().remove(&thread::current().id());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_command_pays_for_its_own_memory_and_the_largest_for_the_total() {
        let (pool, step) = (Arc::default(), Barrier::new(2));
        let limits = MemoryLimits { each_bytes: 10 << 20, total_bytes: 12 << 20 };
        let hold = |mebibytes: usize| black_box(vec![1u8; mebibytes << 20]);
        let run = |mebibytes| {
            let mut account = Account::open(&pool, limits);
            let _held = hold(mebibytes);
            let _first_look = account.check();
            step.wait();
            let outcome = account.check().map_err(|error| error.to_string());
            step.wait();
            outcome
        };
        let (small, large) = thread::scope(|scope| {
            let large = scope.spawn(|| run(9));
            (run(5), large.join().unwrap())
        });
        assert_eq!((small, large), (Ok(()), Err(TOO_MUCH_IN_ALL.to_string())));

        let mut account = Account::open(&pool, limits);
        let _of_another_thread = thread::scope(|scope| scope.spawn(|| hold(50)).join());
        let _held = hold(9);
        account.check().unwrap();
        let _more = hold(2);
        assert_eq!(account.check().unwrap_err().to_string(), TOO_MUCH_MEMORY.to_string());
    }
}
