//! Counts and traces of calls.
//!
//! Arrivals and replies are numbered by one counter, so a trace records their order and no times.
//! A reply is numbered before it is sent, so a call made in answer to it always comes later.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::call::{Call, Method};

/// The most calls in a trace, so that one left running cannot fill the memory.
const MAX_TRACED_CALLS: usize = 1 << 20;

/// Totals since the start or the last reset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Calls that arrived, served or not.
    pub by_method: BTreeMap<Method, u64>,
    /// Requests that changed a store's data. Pessimistic locks count, though TiKV usually keeps
    /// them out of Raft.
    pub raft_writes: u64,
    /// Random faults that were injected.
    pub faults: u64,
}

impl Counts {
    /// The calls of one method.
    pub fn of(&self, method: Method) -> u64 {
        self.by_method.get(&method).copied().unwrap_or(0)
    }

    /// The calls of all methods.
    pub fn total(&self) -> u64 {
        self.by_method.values().sum()
    }
}

/// One call in a [`Trace`].
#[derive(Clone, Debug)]
pub struct Traced {
    pub call: Call,
    /// The place of its arrival among all arrivals and replies.
    pub arrived: u64,
    /// The place of its reply or loss, if that has come.
    pub replied: Option<u64>,
    /// Whether it changed a store's data.
    pub raft_write: bool,
}

/// Calls in order of arrival.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub calls: Vec<Traced>,
}

impl Trace {
    /// Keeps the calls that `keep` accepts, such as one client's.
    pub fn filter(mut self, mut keep: impl FnMut(&Call) -> bool) -> Self {
        self.calls.retain(|traced| keep(&traced.call));
        self
    }

    /// The method of each call.
    pub fn methods(&self) -> Vec<Method> {
        self.calls.iter().map(|traced| traced.call.method).collect()
    }

    /// How many calls changed a store's data.
    pub fn raft_writes(&self) -> usize {
        self.calls.iter().filter(|traced| traced.raft_write).count()
    }

    /// The longest chain of calls of which each arrived after the reply to the one before.
    ///
    /// This is never less than the number of round trips that the client made one after another.
    /// It is more if one of two parallel calls was answered before the other arrived, so add
    /// latency when measuring a client that fans out.
    pub fn sequential_round_trips(&self) -> usize {
        let mut spans: Vec<_> =
            self.calls.iter().map(|it| (it.replied.unwrap_or(u64::MAX), it.arrived)).collect();
        spans.sort_unstable();
        // Always taking the call that ends first gives a longest chain.
        let (mut length, mut free_from) = (0, 0);
        for (replied, arrived) in spans {
            if arrived >= free_from {
                (length, free_from) = (length + 1, replied);
            }
        }
        length
    }
}

#[derive(Default)]
pub struct Meter {
    pub counts: Counts,
    /// `None` until a test asks for one.
    pub trace: Option<Trace>,
    events: u64,
}

impl Meter {
    /// Returns the number of the arrival, by which the call is known from then on.
    pub fn arrive(&mut self, call: &Call) -> u64 {
        self.events += 1;
        *self.counts.by_method.entry(call.method).or_default() += 1;
        if let Some(trace) = self.trace.as_mut().filter(|it| it.calls.len() < MAX_TRACED_CALLS) {
            // Copied, or each key would keep its whole request in memory.
            let keys = call.keys.iter().map(|key| Bytes::copy_from_slice(key)).collect();
            let call = Call { keys, client: call.client.clone(), ..*call };
            let arrived = self.events;
            trace.calls.push(Traced { call, arrived, replied: None, raft_write: false });
        }
        self.events
    }

    pub fn raft_write(&mut self, arrived: u64) {
        self.counts.raft_writes += 1;
        if let Some(traced) = self.traced(arrived) {
            traced.raft_write = true;
        }
    }

    pub fn reply(&mut self, arrived: u64) {
        self.events += 1;
        let replied = self.events;
        if let Some(traced) = self.traced(arrived) {
            traced.replied = Some(replied);
        }
    }

    fn traced(&mut self, arrived: u64) -> Option<&mut Traced> {
        let calls = &mut self.trace.as_mut()?.calls;
        let index = calls.binary_search_by_key(&arrived, |traced| traced.arrived).ok()?;
        calls.get_mut(index)
    }
}
