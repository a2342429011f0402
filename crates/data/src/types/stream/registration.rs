//! How streams plug into the keyspace.

use rutile_txn::{Error, Result};

use super::Stream;
use crate::encoding::meta::Kind;
use crate::keyspace::entry::Entry;
use crate::keyspace::garbage;
use crate::keyspace::hooks::{DataType, Wakes};
use crate::types::size;

impl Kind {
    pub const STREAM: Self = Self(6);
}

pub static TYPE: DataType = DataType {
    kind: Kind::STREAM,
    name: "stream",
    feature: None,
    encoding_name: None,
    wakes: Wakes::OnReplacement,
    check: |txn, entry, used| existing(entry)?.audit(txn, used),
    size: |_, entry, _| Ok(size::extrapolate(existing(entry)?.len(), std::iter::empty())),
    free: garbage::discard_object,
    member_expiry: None,
    rdb_kind: rutile_rdb::Kind::Stream,
    rdb_version: Some(|txn, entry| existing(entry)?.oldest_version(txn)),
    first_record: None,
    dump: |txn, entry, name, out| existing(entry)?.write_out(txn, name, out),
    restore: Stream::read_in,
};

fn existing(entry: Entry) -> Result<Stream> {
    Stream::of(entry)?.ok_or(Error::WrongType)
}
