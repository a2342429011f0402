//! Which records the sweeper will delete, and which the store is to purge.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use rutile_kv::{Key, Record};
use rutile_txn::{Error, Result};

use super::ensure;
use crate::encoding::layout;
use crate::keyspace::purge;

#[derive(Default)]
pub struct Garbage {
    /// For each prefix, the key from which its records remain to be deleted.
    starts: HashMap<Key, Key>,
    prefix_lengths: BTreeSet<usize>,
    /// The prefixes of the keyspaces and objects that have a purge order.
    purged: HashSet<Key>,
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

    pub fn add_purge_order(&mut self, (order, _): &Record) -> Result<()> {
        let prefix =
            purge::prefix_of(order).ok_or(Error::Corrupt("it is a malformed purge order"))?;
        self.purged.insert(prefix.into());
        Ok(())
    }

    pub fn is_purged(&self, record: &[u8]) -> bool {
        let Some((home, _)) = layout::split_home(record).ok().filter(|_| !self.purged.is_empty())
        else {
            return false;
        };
        self.purged.contains(&layout::keyspace(home.keyspace()))
            || layout::object_of(record).is_some_and(|id| self.purged.contains(&layout::object(id)))
    }

    pub fn covers(&self, record: &[u8]) -> bool {
        if self.is_purged(record) {
            return true;
        }
        // The sweeper does not delete an object with the keyspace that it lies in.
        let shortest = layout::object_of(record).map_or(0, |id| layout::object(id).len());
        let prefixes = self.prefix_lengths.range(shortest..).map_while(|len| record.get(..*len));
        prefixes.filter_map(|prefix| self.starts.get(prefix)).any(|start| start[..] <= *record)
    }
}
