//! Serving blocked clients from inside a group, right after the unit that gave their key data.
//!
//! The push and the pop are then one commit, and no later command can get in between.

use std::collections::VecDeque;
use std::sync::Arc;

use rutile_commands::{Awaited, Call, Error, Host, Invocation, Sighting, Wait};
use rutile_resp::Reply;
use rutile_types::{KeyId, Layout, TOO_MUCH_MEMORY, Txn};

use crate::slice::Slice;
use crate::waiters::{Ending, LineName, Status, Waiter, Waiters};

/// What one attempt at a group has done to the waiters.
#[derive(Default)]
pub struct Dealings {
    /// Of wake-ups, from before the attempt's snapshot.
    pub epoch: u64,
    enlisted: Vec<Arc<Waiter>>,
    served: Vec<(Arc<Waiter>, Ending)>,
    /// Keys that were given data, and may have some left.
    arrivals: Vec<KeyId>,
    /// Those who wait for these keys, up to this order, have been offered all that arrived.
    seen: u64,
}

impl Dealings {
    /// The attempt has failed: it has blocked nobody and served nobody.
    pub fn undo(&mut self, waiters: &Waiters) {
        self.enlisted.iter().for_each(|waiter| waiters.strike(waiter));
        for (waiter, _) in self.served.drain(..) {
            if !self.enlisted.iter().any(|own| Arc::ptr_eq(own, &waiter)) {
                waiters.release(&waiter, Status::Claimed, Status::Waiting);
            }
        }
        self.enlisted.clear();
        self.arrivals.clear();
        self.seen = waiters.last_order();
    }

    /// The attempt has been committed, so later groups must find the lines as it left them.
    pub fn commit(&mut self, waiters: &Waiters, lane: usize) {
        self.served.iter().for_each(|(waiter, _)| waiters.strike(waiter));
        for waiter in self.enlisted.drain(..) {
            waiters.release(&waiter, Status::Fresh(lane), Status::Waiting);
            waiters.catch_up(&waiter, self.epoch);
        }
        if !self.arrivals.is_empty() {
            self.arrivals.sort_unstable();
            self.arrivals.dedup();
            waiters.announce(&self.arrivals, self.seen);
        }
    }

    /// The attempt may have been committed, so those that it served can be told nothing.
    pub fn hang_up(&mut self, waiters: &Waiters) {
        for (waiter, ending) in &mut self.served {
            waiters.strike(waiter);
            *ending = None;
        }
        self.enlisted.drain(..).for_each(|waiter| waiters.strike(&waiter));
    }

    /// Answers those that were served, now that the commit is durable.
    pub fn deliver(self) {
        self.served.into_iter().for_each(|(waiter, ending)| waiter.deliver(ending));
    }
}

pub struct Server<'a> {
    pub waiters: &'a Waiters,
    pub dealings: &'a mut Dealings,
    pub host: &'a dyn Host,
    pub layout: &'a Layout,
    pub lane: usize,
}

impl Server<'_> {
    pub fn enlist(&mut self, slice: &Slice, blocked: (Invocation, Wait)) -> Arc<Waiter> {
        let key_ids = blocked.1.keys.iter().map(|key| self.layout.key_id(key)).collect();
        let waiter = self.waiters.enlist(
            self.lane,
            blocked,
            key_ids,
            slice.session.clone(),
            slice.probe.clone(),
        );
        self.dealings.enlisted.push(Arc::clone(&waiter));
        waiter
    }

    /// Serves the lines of `keys`, and of the keys that the transaction has given data since the
    /// last call. Serving can give further keys data, as BLMOVE does.
    pub fn serve(&mut self, txn: &mut Txn, keys: Vec<KeyId>) -> rutile_types::Result<()> {
        let mut queue: VecDeque<(KeyId, bool)> = keys.into_iter().map(|key| (key, false)).collect();
        loop {
            let arrivals = txn.take_arrivals();
            queue.extend(arrivals.keys.into_iter().map(|key| (key, true)));
            if arrivals.swapped {
                queue.extend(self.waiters.keys().into_iter().map(|key| (key, false)));
            }
            let Some((key, is_news)) = queue.pop_front() else { return Ok(()) };
            let lines =
                if self.waiters.is_occupied() { self.waiters.lines(key) } else { Vec::new() };
            // With several lines under one id, which of their keys got the data is not known.
            let mut is_drained = lines.len() == 1;
            for line in &lines {
                is_drained &= self.serve_line(txn, key, line)?;
            }
            if is_news && !is_drained {
                self.dealings.arrivals.push(key);
            }
        }
    }

    /// Returns whether the waiters have used the key's data up.
    fn serve_line(
        &mut self,
        txn: &mut Txn,
        key: KeyId,
        line: &LineName,
    ) -> rutile_types::Result<bool> {
        txn.set_budget(None);
        txn.mark();
        let (mut sighting, mut last, mut has_popped) =
            (Sighting::of(txn, line.0, &line.1)?, 0, false);
        while let Some(waiter) = self.waiters.next_in_line(key, line, last, sighting.exists()) {
            last = waiter.order();
            if sighting.ends(txn, &waiter.wait.awaited)? {
                let pops = matches!(waiter.wait.awaited, Awaited::Elements(_));
                has_popped |= self.serve_waiter(txn, waiter)? && pops;
                txn.mark();
                sighting = Sighting::of(txn, line.0, &line.1)?;
            }
        }
        Ok(has_popped && !sighting.exists())
    }

    /// Returns whether the waiter has got its reply.
    fn serve_waiter(&mut self, txn: &mut Txn, waiter: Arc<Waiter>) -> rutile_types::Result<bool> {
        let Some(unclaimed) = waiter.claim(self.lane) else {
            // Another lane may have it, and let it go again.
            self.dealings.seen = 0;
            return Ok(false);
        };
        // Listed before the command runs, so that the claim is let go even after a panic.
        self.dealings.served.push((Arc::clone(&waiter), None));
        let session = &mut waiter.session.clone();
        let limit = self.host.command_memory_limit();
        txn.limit_growth(limit);
        let ran = waiter.invocation.run(&mut Call { txn, session, host: self.host });
        txn.set_budget(None);
        let reply = match ran {
            Ok(reply) if reply.weight() <= limit => Ok(Some(reply)),
            Ok(_) | Err(Error::Txn(rutile_types::Error::Stopped(_))) => {
                txn.roll_back();
                Ok(Some(Reply::Error(format!("ERR {TOO_MUCH_MEMORY}").into())))
            }
            Err(Error::Reply(text)) => Ok(Some(Reply::Error(text))),
            Err(Error::Block(_) | Error::HangUp) => Ok(None),
            Err(Error::Txn(error)) => Err(error),
        };
        self.dealings.served.pop();
        match &reply {
            Ok(Some(reply)) => {
                self.dealings.served.push((Arc::clone(&waiter), waiter.encode(reply)))
            }
            _ => self.waiters.release(&waiter, Status::Claimed, unclaimed),
        }
        reply.map(|reply| reply.is_some())
    }
}
