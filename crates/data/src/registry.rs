//! The data types and triggers of this release. A new one is added to a list here.
//!
//! The layers below reach them only through their transaction, which is why it is made here.

use std::sync::Arc;

use bytes::Bytes;
use rutile_kv::Snapshot;
use rutile_txn::Result;

use crate::encoding::catalog::Db;
use crate::encoding::layout::Layout;
use crate::encoding::meta::Kind;
use crate::keyspace::caches::Caches;
use crate::keyspace::entry::Entry;
use crate::keyspace::hooks::HookRegistry;
use crate::keyspace::txn::Txn;
use crate::system::{caps, logged_keys, logged_settings};
use crate::types::{array, bloom, hash, json, list, set, size, sorted_set, stream, string};

pub static REGISTRY: HookRegistry = HookRegistry {
    types: &[
        &string::TYPE,
        &hash::TYPE,
        &list::TYPE,
        &set::TYPE,
        &sorted_set::TYPE,
        &stream::TYPE,
        &array::TYPE,
        &json::TYPE,
        &bloom::TYPE,
    ],
    triggers: &[&caps::TRIGGER],
    object_bytes: size::object_bytes,
    log_key: logged_keys::log_key,
    changed_settings: logged_settings::changed_settings,
};

impl Kind {
    /// The name that TYPE gives. A type of a later release, which SCAN may meet, is `unknown`.
    pub fn name(self) -> &'static str {
        REGISTRY.data_type(self).map_or("unknown", |data_type| data_type.name)
    }
}

impl Entry {
    /// The name that OBJECT ENCODING gives.
    pub fn encoding_name(&self) -> Option<&'static str> {
        let value = self.value()?;
        let fixed = REGISTRY.data_type(value.kind).and_then(|data_type| data_type.encoding_name);
        fixed.or_else(|| Some(self.encoding()?.name()))
    }
}

impl<'a> Txn<'a> {
    /// Starts a transaction that may write if it has a `writer_id`, which is the number of its counters
    /// record, and otherwise only reads.
    pub fn new(snapshot: &'a dyn Snapshot, layout: Layout, writer_id: Option<u32>) -> Result<Self> {
        Self::begin(&REGISTRY, snapshot, layout, writer_id, None, std::iter::empty())
    }

    /// Like [`Txn::new`], but reuses what earlier transactions on the same store have decoded.
    ///
    /// Where a read is a round trip, the meta records of the `expected` keys are fetched together
    /// with the catalog. Elsewhere `expected` is not iterated.
    pub fn with_caches<'k>(
        snapshot: &'a dyn Snapshot,
        layout: Layout,
        writer_id: Option<u32>,
        caches: &Arc<Caches>,
        expected: impl Iterator<Item = (Db, &'k Bytes)>,
    ) -> Result<Self> {
        Self::begin(&REGISTRY, snapshot, layout, writer_id, Some(caches), expected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_has_its_own_number_and_name_and_a_later_type_has_a_feature() {
        for (index, data_type) in REGISTRY.types.iter().enumerate() {
            let name = data_type.name;
            assert!((1..16).contains(&data_type.kind.0), "{name} does not fit in four bits");
            assert_eq!(data_type.feature.is_some(), data_type.kind.0 > Kind::STREAM.0, "{name}");
            for earlier in &REGISTRY.types[..index] {
                assert_ne!(earlier.kind, data_type.kind);
                assert_ne!(earlier.name, name);
            }
        }
    }
}
