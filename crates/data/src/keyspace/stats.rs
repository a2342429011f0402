//! What a transaction adds to the server's statistics. It is undone with the transaction, so work
//! that runs again is counted once.

use std::time::Duration;

use bytes::Bytes;

use crate::encoding::catalog::Db;

/// Further notes of one client batch are dropped, so that a script's loop cannot fill the memory.
const MAX_NOTES: usize = 200_000;
/// This many runs of one request keep their own times, for the percentiles.
const MAX_SEPARATE_RUNS: usize = 128;
const MAX_BATCH_RUNS: usize = 4096;
/// A connection keeps room for this many between its batches.
const KEPT_RUNS: usize = 256;

/// Something about a client's command that a log or a monitor is to show.
pub struct Note {
    pub client: u64,
    pub what: Noted,
}

pub enum Noted {
    Run {
        command: u16,
        words: Vec<Bytes>,
        db: Db,
        in_script: bool,
        time: Duration,
        reply_bytes: u64,
    },
    Refusal {
        reason: &'static str,
        context: &'static str,
        user: Bytes,
        object: Bytes,
        /// The command that the client has sent, unless EXEC or a script runs the refused one.
        command: Option<u16>,
    },
}

#[derive(Clone, Copy, Default)]
pub struct KeyStats {
    pub hits: u64,
    pub misses: u64,
    pub expired_keys: u64,
    pub expired_fields: u64,
    pub evicted_keys: u64,
    pub evicted_scripts: u64,
    /// Writes after which a cap has trimmed the sorted set.
    pub capped_writes: u64,
    /// The members that those removed for being too many, and for being too old.
    pub capped_members: u64,
    pub aged_members: u64,
    /// By how much the size of the data has changed.
    pub grown_bytes: i64,
    /// Commands that changed something, and keys that were flushed.
    pub changes: u64,
}

/// Runs of one command that ended alike.
#[derive(Default)]
pub struct Usage {
    /// The command's number in the command table, if the request named a command.
    pub command: Option<u16>,
    pub calls: u64,
    pub nanoseconds: u64,
    pub failed: u64,
    /// Calls that were refused before they ran.
    pub rejected: u64,
    /// The code of the error that each of them answered with, unless that is counted elsewhere.
    pub error: Option<Bytes>,
}

#[derive(Default)]
pub struct Stats {
    pub keys: KeyStats,
    /// Lookups are for reading, so they count as hits and misses.
    pub is_reading: bool,
    /// Commands are those of blocked clients, which were counted when they blocked.
    pub is_resuming: bool,
    /// A key has been written since this was last cleared.
    pub has_changed: bool,
    /// The code of the error that the latest command answered with.
    pub last_error: Option<Bytes>,
    usages: Vec<Usage>,
    notes: Vec<Note>,
    /// The key counts, and the numbers of usages and notes, at the last savepoint.
    saved: (KeyStats, usize, usize),
}

impl Stats {
    /// Once a request or its batch has many runs, those that ended alike are merged, so that a script's loop cannot
    /// fill the memory.
    pub fn add(&mut self, usage: Usage) {
        let has_room = self.usages.len() < MAX_BATCH_RUNS;
        let unsaved = self.usages.get_mut(self.saved.1..).unwrap_or_default();
        if has_room && unsaved.len() < MAX_SEPARATE_RUNS {
            return self.usages.push(usage);
        }
        let is_like =
            |like: &&mut Usage| like.command == usage.command && like.error == usage.error;
        match unsaved.iter_mut().rfind(is_like) {
            None => self.usages.push(usage),
            Some(like) => {
                like.calls += usage.calls;
                like.nanoseconds += usage.nanoseconds;
                like.failed += usage.failed;
                like.rejected += usage.rejected;
            }
        }
    }

    pub fn note(&mut self, place: usize, note: Note) {
        if place < MAX_NOTES {
            self.notes.insert(place.min(self.notes.len()), note);
        }
    }

    pub fn notes(&self) -> &[Note] {
        &self.notes
    }

    pub fn usages(&self) -> &[Usage] {
        &self.usages
    }

    /// Keeps some of its memory, so that a connection's next command allocates none.
    pub(crate) fn clear(&mut self) {
        self.saved = Default::default();
        self.roll_back();
        self.usages.shrink_to(KEPT_RUNS);
    }

    pub(crate) fn savepoint(&mut self) {
        self.saved = (self.keys, self.usages.len(), self.notes.len());
    }

    pub(crate) fn roll_back(&mut self) {
        (self.keys, self.is_reading) = (self.saved.0, false);
        self.usages.truncate(self.saved.1);
        self.notes.truncate(self.saved.2);
    }
}
