//! Keeps the callbacks of this process's commits in commit order.
//!
//! A commit is visible in the cluster before its reply arrives. So a second transaction can read
//! it, commit, and get its own reply first. Each commit therefore joins a queue before it is sent,
//! and its callback waits for earlier commits that share a conflict key with it. Others, such as
//! one that is stuck on a region without a leader, do not hold it up.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex};
use rutile_kv::{Callback, Key, LockTable};

#[derive(Default)]
pub struct CallbackOrder {
    queue: Mutex<LockTable>,
    shortened: Condvar,
    next_id: AtomicU64,
}

/// A commit's place in the queue, which it leaves when this is dropped.
pub struct Place<'a> {
    order: &'a CallbackOrder,
    id: u64,
}

impl CallbackOrder {
    pub fn join(&self, mut conflict_keys: Vec<Key>) -> Place<'_> {
        conflict_keys.sort();
        let (id, keys) = (self.next_id.fetch_add(1, Ordering::Relaxed), conflict_keys.into());
        self.queue.lock().request(id, keys);
        Place { order: self, id }
    }
}

impl Place<'_> {
    pub fn call_in_turn(self, then: Callback) {
        let CallbackOrder { queue, shortened, .. } = self.order;
        shortened.wait_while(&mut queue.lock(), |queue| !queue.try_grant(self.id));
        then();
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.order.queue.lock().release(self.id);
        self.order.shortened.notify_all();
    }
}
