//! How sets plug into the keyspace.

use bytes::Bytes;

use super::Set;
use crate::encoding::meta::Kind;
use crate::keyspace::garbage;
use crate::keyspace::hooks::{DataType, Wakes};
use crate::types::size;

impl Kind {
    pub const SET: Self = Self(4);
}

pub static TYPE: DataType = DataType {
    kind: Kind::SET,
    name: "set",
    feature: None,
    encoding_name: None,
    wakes: Wakes::Never,
    check: |txn, entry, used| Set::of(entry)?.audit(txn, used),
    size: |txn, entry, samples| {
        let set = Set::of(entry)?;
        let (members, _) = set.scan(txn, 0, samples as usize)?;
        Ok(size::extrapolate(set.len(), members.iter().map(Bytes::len)))
    },
    free: garbage::discard_object,
    member_expiry: None,
    rdb_kind: rutile_rdb::Kind::Set,
    rdb_version: None,
    first_record: None,
    dump: |txn, entry, name, out| Set::of(entry)?.write_out(txn, name, out),
    restore: |txn, entry, piece| Set::of(entry)?.read_in(txn, &piece.members()),
};
