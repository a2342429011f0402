//! How sorted sets plug into the keyspace.

use super::SortedSet;
use crate::encoding::meta::Kind;
use crate::keyspace::garbage;
use crate::keyspace::hooks::{DataType, Wakes};
use crate::types::size;
use crate::types::tree::Direction;

impl Kind {
    pub const SORTED_SET: Self = Self(5);
}

pub static TYPE: DataType = DataType {
    kind: Kind::SORTED_SET,
    name: "zset",
    feature: None,
    encoding_name: None,
    wakes: Wakes::OnCreation,
    check: |txn, entry, used| SortedSet::of(entry)?.audit(txn, used),
    size: |txn, entry, samples| {
        let set = SortedSet::of(entry)?;
        let members = set.range(txn, 0..samples, Direction::Forward)?;
        // Each is stored twice: by name, and in order.
        let sizes = members.iter().map(|one| 2 * (one.member.len() + size_of::<f64>()));
        Ok(size::extrapolate(set.len(), sizes))
    },
    free: garbage::discard_object,
    member_expiry: None,
    rdb_kind: rutile_rdb::Kind::SortedSet,
    rdb_version: None,
    first_record: None,
    dump: |txn, entry, name, out| SortedSet::of(entry)?.write_out(txn, name, out),
    restore: |txn, entry, piece| SortedSet::of(entry)?.read_in(txn, piece.parts),
};
