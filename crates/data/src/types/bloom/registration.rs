//! How Bloom filters plug into the keyspace.

use rutile_txn::{Error, Result};

use super::{Bloom, transfer};
use crate::encoding::meta::Kind;
use crate::keyspace::entry::Entry;
use crate::keyspace::garbage;
use crate::keyspace::hooks::{DataType, Wakes};
use crate::keyspace::txn::Txn;
use crate::types::size::USUAL_MEMBER_BYTES;

impl Kind {
    pub const BLOOM: Self = Self(9);
}

pub static TYPE: DataType = DataType {
    kind: Kind::BLOOM,
    name: "MBbloom--",
    feature: Some("bloom-filters"),
    encoding_name: Some("raw"),
    wakes: Wakes::Never,
    check: |txn, entry, used| {
        let filter = existing(txn, entry)?;
        filter.bits.audit(txn, used, filter.shape.bytes())
    },
    size: |_, entry, _| Ok(object_len(&entry).saturating_mul(USUAL_MEMBER_BYTES)),
    free: garbage::discard_object,
    member_expiry: None,
    rdb_kind: rutile_rdb::Kind::Bloom,
    rdb_version: None,
    first_record: None,
    dump: |txn, entry, name, out| existing(txn, entry)?.write_out(txn, name, out),
    restore: transfer::restore,
};

fn existing(txn: &Txn, entry: Entry) -> Result<Bloom> {
    Bloom::of(txn, entry)?.map_err(|_| Error::Corrupt("a Bloom filter is missing"))
}

fn object_len(entry: &Entry) -> u64 {
    entry.value().and_then(|value| value.object).map_or(0, |object| object.len)
}
