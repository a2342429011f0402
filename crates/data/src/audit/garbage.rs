//! Which records the sweeper will delete.

use std::collections::BTreeSet;

use foldhash::HashMap;
use rutile_kv::{Key, Record};
use rutile_txn::Result;

use super::ensure;
use crate::encoding::layout;

#[derive(Default)]
pub struct Garbage {
    /// For each prefix, the key from which its records remain to be deleted.
    starts: HashMap<Key, Key>,
    prefix_lengths: BTreeSet<usize>,
}

impl Garbage {
    pub fn add(&mut self, (entry, start): &Record) -> Result<()> {
        let (_, _, prefix) = layout::split_entry(entry)?;
        let is_sound = matches!(
            prefix,
            [layout::OBJECT_TAG | layout::KEYSPACE_TAG | layout::EXPIRY_TAG, _, ..]
        ) && start.starts_with(prefix);
        ensure(is_sound, "it is a malformed entry of the garbage queue")?;
        self.prefix_lengths.insert(prefix.len());
        let earliest = self.starts.entry(prefix.into()).or_insert_with(|| start[..].into());
        if start[..] < earliest[..] {
            *earliest = start[..].into();
        }
        Ok(())
    }

    pub fn covers(&self, record: &[u8]) -> bool {
        // An object is not deleted with the keyspace that it lies in.
        let shortest = layout::object_of(record).map_or(0, |id| layout::object(id).len());
        let prefixes = self.prefix_lengths.range(shortest..).map_while(|len| record.get(..*len));
        prefixes.filter_map(|prefix| self.starts.get(prefix)).any(|start| start[..] <= *record)
    }
}
