//! The reads and changes of keys that client-side caching needs to hear of, in order.

use bytes::Bytes;

/// Beyond either limit, telling clients to drop their whole caches is cheaper than listing keys.
const MAX_ACCESSES: usize = 1_000_000;
const MAX_KEY_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyAccess {
    /// `client` may cache the key. `since` is how many invalidations the server had made before the
    /// read began, so any later one may be of a change that the read has missed.
    Read { key: Bytes, client: u64, since: u64 },
    /// `by` is the client that changed the key, or `None` if it or some of its fields expired.
    Changed { key: Bytes, by: Option<u64> },
    /// Any key may have changed.
    Flushed,
}

impl KeyAccess {
    fn key_bytes(&self) -> usize {
        match self {
            Self::Read { key, .. } | Self::Changed { key, .. } => key.len(),
            Self::Flushed => 0,
        }
    }
}

#[derive(Default)]
pub struct Accesses {
    list: Vec<KeyAccess>,
    key_bytes: usize,
    /// The length of the list at the last savepoint.
    saved_len: usize,
    /// The list ends with a `Flushed` that stands for all further accesses. Those may include reads,
    /// so no rollback removes it.
    has_overflowed: bool,
}

impl Accesses {
    pub fn as_slice(&self) -> &[KeyAccess] {
        &self.list
    }

    pub fn note(&mut self, mut access: KeyAccess) {
        if self.has_overflowed || self.list.last() == Some(&access) {
            return;
        }
        if self.list.len() >= MAX_ACCESSES || self.key_bytes + access.key_bytes() > MAX_KEY_BYTES {
            self.has_overflowed = true;
            access = KeyAccess::Flushed;
        }
        self.key_bytes += access.key_bytes();
        self.list.push(access);
    }

    pub fn savepoint(&mut self) {
        self.saved_len = self.list.len();
    }

    /// Reads stay, since what was read may have reached a reply.
    pub fn roll_back(&mut self) {
        let end = self.list.len() - usize::from(self.has_overflowed);
        let is_undone = |access: &mut KeyAccess| !matches!(access, KeyAccess::Read { .. });
        for undone in self.list.extract_if(self.saved_len.min(end)..end, is_undone) {
            self.key_bytes -= undone.key_bytes();
        }
        self.savepoint();
    }
}
