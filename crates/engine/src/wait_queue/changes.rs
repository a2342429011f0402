//! What one attempt at a group has done to the wait queues, which is undone or kept with the attempt.

use std::sync::Arc;

use super::{Ending, Status, Wait, WaitQueues, Waiter};
use crate::NameHash;
use crate::scheduler::WorkerId;

pub struct WaiterChanges<P> {
    worker: WorkerId,
    /// The wake-up counter, read before the snapshot, so that a push which races it is not missed.
    pub epoch: u64,
    enqueued: Vec<Arc<Waiter<P>>>,
    served: Vec<(Arc<Waiter<P>>, Ending)>,
    /// Keys that were given data, and may have some left.
    pub ready_keys: Vec<NameHash>,
    /// The waiters numbered up to this have been offered all the data that this attempt has added.
    offered_up_to: u64,
}

impl<P> WaiterChanges<P> {
    pub fn new(worker: WorkerId) -> Self {
        let (enqueued, served, ready_keys) = (Vec::new(), Vec::new(), Vec::new());
        Self { worker, epoch: 0, enqueued, served, ready_keys, offered_up_to: 0 }
    }

    /// Puts a client at the end of its keys' queues. Until the commit, only this group can serve it.
    pub fn enqueue(&mut self, waiters: &WaitQueues<P>, wait: Wait<P>) -> Arc<Waiter<P>> {
        let waiter = waiters.enqueue(self.worker, wait);
        self.enqueued.push(Arc::clone(&waiter));
        waiter
    }

    /// Claims a waiter and has `run` make its reply. Returns whether it has got one.
    pub fn serve<E>(
        &mut self,
        waiters: &WaitQueues<P>,
        waiter: &Arc<Waiter<P>>,
        run: impl FnOnce(&P) -> Result<Option<Vec<u8>>, E>,
    ) -> Result<bool, E> {
        let Some(unclaimed) = waiter.claim(self.worker) else {
            // Another worker may have claimed the waiter, and may yet release it.
            self.offered_up_to = 0;
            return Ok(false);
        };
        // The waiter is listed before the command runs, so that it is released even after a panic.
        self.served.push((Arc::clone(waiter), None));
        let reply = run(&waiter.payload);
        self.served.pop();
        if let Ok(Some(reply)) = reply {
            self.served.push((Arc::clone(waiter), Some(reply)));
            return Ok(true);
        }
        waiters.release(waiter, Status::Claimed, unclaimed);
        reply.map(|_| false)
    }

    pub fn has_served(&self) -> bool {
        !self.served.is_empty()
    }

    /// Undoes the last attempt, if there was one, and prepares for the next.
    pub fn undo_attempt(&mut self, waiters: &WaitQueues<P>) {
        self.enqueued.iter().for_each(|waiter| waiters.dequeue(waiter));
        for (waiter, _) in self.served.drain(..) {
            if !self.enqueued.iter().any(|own| Arc::ptr_eq(own, &waiter)) {
                waiters.release(&waiter, Status::Claimed, Status::Waiting);
            }
        }
        self.enqueued.clear();
        self.ready_keys.clear();
        self.offered_up_to = waiters.last_order();
    }

    /// The attempt has been committed, so later groups must find the queues as it left them.
    pub fn commit(&mut self, waiters: &WaitQueues<P>) {
        self.served.iter().for_each(|(waiter, _)| waiters.dequeue(waiter));
        for waiter in self.enqueued.drain(..) {
            waiters.release(&waiter, Status::Uncommitted(self.worker), Status::Waiting);
            waiters.catch_up(&waiter, self.epoch);
        }
        if !self.ready_keys.is_empty() {
            self.ready_keys.sort_unstable();
            self.ready_keys.dedup();
            waiters.announce(&self.ready_keys, self.offered_up_to);
        }
    }

    /// The attempt may have been committed, so those that it served can be told nothing.
    pub fn hang_up(&mut self, waiters: &WaitQueues<P>) {
        for (waiter, ending) in &mut self.served {
            waiters.dequeue(waiter);
            *ending = None;
        }
        self.enqueued.drain(..).for_each(|waiter| waiters.dequeue(&waiter));
    }

    /// Answers those that were served, now that the commit is durable.
    pub fn deliver(self) {
        self.served.into_iter().for_each(|(waiter, ending)| waiter.deliver(ending));
    }
}
