//! How JSON documents plug into the keyspace.

use super::{Document, transfer};
use crate::encoding::meta::Kind;
use crate::keyspace::garbage;
use crate::keyspace::hooks::{DataType, Wakes};

impl Kind {
    pub const JSON: Self = Self(8);
}

pub static TYPE: DataType = DataType {
    kind: Kind::JSON,
    name: "ReJSON-RL",
    feature: Some("json"),
    encoding_name: Some("raw"),
    wakes: Wakes::Never,
    check: |txn, entry, used| Document::of(entry)?.audit(txn, used),
    size: |_, entry, _| Ok(Document::of(entry)?.object_bytes),
    free: garbage::discard_object,
    member_expiry: None,
    rdb_kind: rutile_rdb::Kind::Json,
    rdb_version: None,
    first_record: None,
    dump: |txn, entry, name, out| transfer::dump(txn, &Document::of(entry)?, name, out),
    restore: |txn, entry, piece| transfer::restore(txn, Document::of(entry)?, piece),
};
