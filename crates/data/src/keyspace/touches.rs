//! The uses of keys that an eviction policy needs to hear of. They are gathered with a transaction's
//! events and never stored, so a read stays a read.

use crate::encoding::layout;

/// Further touches of one client batch are dropped, so that a script's loop cannot fill the memory.
const MAX_TOUCHES: usize = 1 << 18;
/// A connection keeps room for this many between its batches.
const KEPT_CAPACITY: usize = 256;

/// A hash of a key's name and keyspace. It is the same on every front end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyId(pub u64);

impl KeyId {
    /// Of the key with this meta record, whose slot and position are hashes of its name already.
    pub(crate) fn of(record: &[u8]) -> Self {
        let (home, name) = layout::split_meta(record).unwrap_or_default();
        let position = layout::position(name).unwrap_or_default();
        let id = home.0.rotate_left(u32::BITS) ^ u64::from(position);
        // An odd multiplier and a shift spread those bits over all 64, and keep different ids different.
        let mix = |id: u64| (id ^ id >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self(mix(mix(id)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Touch {
    Used,
    Created,
    /// RESTORE has said for how many seconds the key has gone unused, or how often it is used.
    IdleFor(u32),
    Frequency(u8),
}

/// What counts as a touch while a command runs. Creations do whenever anything does.
#[derive(Clone, Copy, Default)]
pub struct WantedTouches {
    pub creations: bool,
    pub lookups: bool,
    pub changes: bool,
}

#[derive(Default)]
pub struct Touches {
    pub(crate) wanted: WantedTouches,
    list: Vec<(KeyId, Touch)>,
    /// The length of the list when the running command began, and at the last savepoint.
    command_start: usize,
    saved_len: usize,
}

impl Touches {
    /// Call it before and after each command.
    pub fn want(&mut self, wanted: WantedTouches) {
        (self.wanted, self.command_start) = (wanted, self.list.len());
    }

    pub fn as_slice(&self) -> &[(KeyId, Touch)] {
        &self.list
    }

    /// A command that looks a key up again has not used it twice.
    pub(crate) fn note(&mut self, key: KeyId, touch: Touch) {
        let last = self.list.last().filter(|_| self.list.len() > self.command_start);
        let is_repeat = touch == Touch::Used && last.is_some_and(|(last, _)| *last == key);
        if !is_repeat && self.list.len() < MAX_TOUCHES {
            self.list.push((key, touch));
        }
    }

    pub(crate) fn savepoint(&mut self) {
        self.saved_len = self.list.len();
    }

    pub(crate) fn roll_back(&mut self) {
        self.list.truncate(self.saved_len);
        self.wanted = WantedTouches::default();
    }

    pub(crate) fn clear(&mut self) {
        self.saved_len = 0;
        self.roll_back();
        self.list.shrink_to(KEPT_CAPACITY);
    }
}
