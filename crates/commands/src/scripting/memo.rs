//! A bounded cache of what has been read from a system table.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::RwLock;

/// The cache is emptied when it would grow beyond this.
const MAX_BYTES: usize = 64 << 20;
/// What an entry costs beyond its code.
const ENTRY_BYTES: usize = 256;

/// The entries, and their size.
pub struct Memo<K, V>(RwLock<(HashMap<K, Arc<V>>, usize)>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(RwLock::new((HashMap::default(), 0)))
    }
}

impl<K: Hash + Eq, V> Memo<K, V> {
    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        self.0.read().0.get(key).cloned()
    }

    /// Adds entries that share `bytes` of code.
    pub fn extend(&self, entries: impl IntoIterator<Item = (K, Arc<V>)>, bytes: usize) {
        let (known, size) = &mut *self.0.write();
        if *size + bytes > MAX_BYTES {
            (*known, *size) = (HashMap::default(), 0);
        }
        let before = known.len();
        known.extend(entries);
        if known.len() > before {
            *size += bytes + (known.len() - before) * ENTRY_BYTES;
        }
    }
}
