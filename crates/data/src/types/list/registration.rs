//! How lists plug into the keyspace.

use bytes::Bytes;
use rutile_rdb::Head;
use rutile_txn::Result;

use super::{End, List};
use crate::encoding::meta::Kind;
use crate::keyspace::entry::Entry;
use crate::keyspace::garbage;
use crate::keyspace::hooks::{DataType, Wakes};
use crate::keyspace::serialization::{Out, Piece, TransferResult};
use crate::keyspace::txn::Txn;
use crate::types::size;

impl Kind {
    pub const LIST: Self = Self(3);
}

pub static TYPE: DataType = DataType {
    kind: Kind::LIST,
    name: "list",
    feature: None,
    encoding_name: None,
    wakes: Wakes::OnCreation,
    check: |txn, entry, used| List::of(entry)?.audit(txn, used),
    size: |txn, entry, samples| {
        let list = List::of(entry)?;
        let elements = list.range(txn, 0..samples, End::Left)?;
        Ok(size::extrapolate(list.len(), elements.iter().map(Bytes::len)))
    },
    free: garbage::discard_object,
    member_expiry: None,
    rdb_kind: rutile_rdb::Kind::List,
    rdb_version: None,
    first_record: None,
    dump,
    restore,
};

fn dump(txn: &mut Txn, entry: Entry, name: &[u8], out: &mut Out) -> TransferResult<()> {
    let list = List::of(entry)?;
    out.begin(name, Head::List { len: list.len() })?;
    let mut cursor = list.cursor();
    while let Some(element) = cursor.next(txn)? {
        out.member(&element)?;
    }
    Ok(())
}

fn restore(txn: &mut Txn, entry: Entry, piece: Piece) -> Result<()> {
    let mut list = List::of(entry)?;
    list.push(txn, End::Right, &piece.members())?;
    list.save(txn)
}
