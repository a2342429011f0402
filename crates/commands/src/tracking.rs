//! A connection's part in client-side trackers: what it has asked for, and which of its reads count.

use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use rutile_data::{Events, KeyAccess};

use crate::{Flags, Invocation, Session};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The keys that it reads.
    Reads,
    /// Those that it reads right after CLIENT CACHING YES.
    OptIn,
    /// Those that it reads, but not right after CLIENT CACHING NO.
    OptOut,
    /// All keys with one of its prefixes.
    Broadcast,
}

/// The options of CLIENT TRACKING ON.
pub struct Tracking {
    pub mode: Mode,
    /// The prefixes are sorted, and none starts with another.
    pub prefixes: Vec<Bytes>,
    /// The client that gets the invalidations in this one's place.
    pub redirect: Option<u64>,
    pub is_redirect_broken: AtomicBool,
    /// It is not told of its own writes.
    pub skips_own_writes: bool,
}

impl Session {
    /// Notes the keys that a command has read, if the client may now cache them.
    pub(crate) fn note_reads(&mut self, invocation: &Invocation, events: &mut Events) {
        let is_tracked = match self.attributes.tracking.as_ref().map(|tracking| tracking.mode) {
            None | Some(Mode::Broadcast) => false,
            Some(Mode::Reads) => true,
            Some(Mode::OptIn) => self.has_caching_exception,
            Some(Mode::OptOut) => !self.has_caching_exception,
        };
        self.has_untracked_reads |=
            self.attributes.tracking.is_some() && self.invalidations_seen == 0;
        // A script's commands count one by one.
        if is_tracked
            && invocation.command.flags.contains(Flags::READONLY)
            && !invocation.runs_script()
        {
            for key in invocation.keys() {
                let (client, since) = (self.id, self.invalidations_seen);
                events.note_access(KeyAccess::Read { key: key.clone(), client, since });
            }
        }
    }
}
