//! How arrays plug into the keyspace.

use bytes::Bytes;
use rutile_rdb::Version;

use super::Array;
use crate::encoding::meta::Kind;
use crate::keyspace::garbage;
use crate::keyspace::hooks::{DataType, Wakes};
use crate::types::size;
use crate::types::tree::Direction;

impl Kind {
    pub const ARRAY: Self = Self(7);
}

pub static TYPE: DataType = DataType {
    kind: Kind::ARRAY,
    name: "array",
    feature: Some("arrays"),
    encoding_name: Some("sliced-array"),
    wakes: Wakes::Never,
    check: |txn, entry, used| Array::of(entry)?.audit(txn, used),
    size: |txn, entry, samples| {
        let array = Array::of(entry)?;
        let elements = array.tree.cursor(0..samples, Direction::Forward).collect(txn)?;
        Ok(size::extrapolate(array.count(), elements.iter().map(Bytes::len)))
    },
    free: garbage::discard_object,
    member_expiry: None,
    rdb_kind: rutile_rdb::Kind::Array,
    rdb_version: Some(|_, _| Ok(Version::Redis88)),
    first_record: None,
    dump: |txn, entry, name, out| Array::of(entry)?.write_out(txn, name, out),
    restore: |txn, entry, piece| Array::of(entry)?.read_in(txn, piece.parts),
};
