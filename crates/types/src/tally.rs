//! What a transaction adds to the server's statistics. It is undone with the transaction, so work
//! that runs again is counted once.

use bytes::Bytes;

#[derive(Clone, Copy, Default)]
pub struct KeyCounts {
    pub hits: u64,
    pub misses: u64,
    pub expired_keys: u64,
    pub expired_fields: u64,
    /// Commands that changed something, and keys that were flushed.
    pub changes: u64,
}

/// Runs of one command that ended alike.
#[derive(Default)]
pub struct Usage {
    /// Its number in the table, if the request named a command.
    pub command: Option<u16>,
    pub calls: u64,
    pub nanoseconds: u64,
    pub failed: u64,
    /// Refused before they ran.
    pub rejected: u64,
    /// The code of the error that each of them answered with, unless that is counted elsewhere.
    pub error: Option<Bytes>,
}

#[derive(Default)]
pub struct Tally {
    pub keys: KeyCounts,
    /// Lookups are for reading, so they count as hits and misses.
    pub is_reading: bool,
    /// Commands are those of blocked clients, which were counted when they blocked.
    pub is_resuming: bool,
    /// A key has been written since this was last cleared.
    pub has_changed: bool,
    /// The code of the error that the latest command answered with.
    pub last_error: Option<Bytes>,
    usages: Vec<Usage>,
    marked: (KeyCounts, usize),
}

impl Tally {
    /// Like runs are merged, so a script's loop takes no more memory than one round of it.
    pub fn add(&mut self, usage: Usage) {
        let mut unmarked = self.usages.iter_mut().skip(self.marked.1);
        match unmarked.find(|like| like.command == usage.command && like.error == usage.error) {
            None => self.usages.push(usage),
            Some(like) => {
                like.calls += usage.calls;
                like.nanoseconds += usage.nanoseconds;
                like.failed += usage.failed;
                like.rejected += usage.rejected;
            }
        }
    }

    pub fn usages(&self) -> &[Usage] {
        &self.usages
    }

    /// Keeps its memory, so that a connection's next command allocates none.
    pub(crate) fn clear(&mut self) {
        self.marked = Default::default();
        self.roll_back();
    }

    pub(crate) fn mark(&mut self) {
        self.marked = (self.keys, self.usages.len());
    }

    pub(crate) fn roll_back(&mut self) {
        (self.keys, self.is_reading) = (self.marked.0, false);
        self.usages.truncate(self.marked.1);
    }
}
