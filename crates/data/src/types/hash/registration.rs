//! How hashes plug into the keyspace.

use rutile_rdb::Version;

use super::{Hash, drop_expired_fields, without_expired_fields};
use crate::encoding::meta::Kind;
use crate::keyspace::garbage;
use crate::keyspace::hooks::{DataType, MemberExpiry, Wakes};
use crate::types::size;

impl Kind {
    pub const HASH: Self = Self(2);
}

pub static TYPE: DataType = DataType {
    kind: Kind::HASH,
    name: "hash",
    feature: None,
    encoding_name: None,
    wakes: Wakes::Never,
    check: |txn, entry, used| Hash::of(entry)?.audit(txn, used),
    size: |txn, entry, samples| {
        let hash = Hash::of(entry)?;
        let (fields, _) = hash.scan(txn, 0, samples as usize, true)?;
        let sizes = fields.iter().map(|(name, value)| name.len() + value.len());
        Ok(size::extrapolate(hash.len(), sizes))
    },
    free: garbage::discard_object,
    member_expiry: Some(MemberExpiry { delete: drop_expired_fields, hide: without_expired_fields }),
    rdb_kind: rutile_rdb::Kind::Hash,
    rdb_version: Some(|txn, entry| {
        let may_expire = entry.value().is_some_and(|value| value.fields_expire_at.is_some());
        let expires = may_expire && Hash::of(entry)?.first_expiry(txn)?.is_some();
        Ok(if expires { Version::Redis74 } else { Version::Redis5 })
    }),
    first_record: None,
    dump: |txn, entry, name, out| Hash::of(entry)?.write_out(txn, name, out),
    restore: |txn, entry, piece| Hash::of(entry)?.read_in(txn, piece.parts),
};
