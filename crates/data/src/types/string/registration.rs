//! How strings plug into the keyspace.

use rutile_rdb::{Head, Part};
use rutile_txn::Result;

use super::Str;
use crate::encoding::meta::{Kind, RedisEncoding};
use crate::keyspace::blob::Blob;
use crate::keyspace::entry::Entry;
use crate::keyspace::hooks::{DataType, Wakes};
use crate::keyspace::serialization::{Out, Piece, TransferResult};
use crate::keyspace::txn::Txn;

/// How much of a long string is dumped at a time.
const STRING_PIECE_BYTES: usize = 4 << 20;

impl Kind {
    pub const STRING: Self = Self(1);
}

pub static TYPE: DataType = DataType {
    kind: Kind::STRING,
    name: "string",
    feature: None,
    encoding_name: None,
    wakes: Wakes::Never,
    check: |_, entry, used| {
        if let Some(object) = entry.value().and_then(|value| value.object) {
            used.add_sparse_blob(object);
        }
        Ok(())
    },
    size: |_, entry, _| Ok(Str::of(entry)?.len() as u64),
    free: |txn, object| Blob::of_object(object).free(txn),
    member_expiry: None,
    rdb_kind: rutile_rdb::Kind::String,
    rdb_version: None,
    // Most long strings have one chunk, so a page of them can share a round trip.
    first_record: Some(|object| Blob::of_object(object).first_key()),
    dump,
    restore,
};

fn dump(txn: &mut Txn, entry: Entry, name: &[u8], out: &mut Out) -> TransferResult<()> {
    let string = Str::of(entry)?;
    let len = string.len();
    if len <= STRING_PIECE_BYTES {
        return Ok(out.begin(name, Head::WholeString(&string.read(txn, 0..len)?))?);
    }
    let pieces = (0..len).step_by(STRING_PIECE_BYTES).map(|at| at..at + STRING_PIECE_BYTES);
    // The compressed length goes first. To learn it without holding the string, it is read twice.
    let (bytes, mut packed_bytes) = (len as u64, 0);
    if out.is_compressing() {
        for piece in pieces.clone() {
            packed_bytes += Out::packed_len(&string.read(txn, piece)?);
        }
    }
    let is_packed = out.is_compressing() && packed_bytes < bytes;
    let head =
        if is_packed { Head::PackedString { bytes, packed_bytes } } else { Head::String { bytes } };
    out.begin(name, head)?;
    for piece in pieces {
        let piece = string.read(txn, piece)?;
        if is_packed { out.packed_chunk(&piece) } else { out.chunk(&piece) }?;
    }
    Ok(())
}

fn restore(txn: &mut Txn, entry: Entry, piece: Piece) -> Result<()> {
    let mut string = Str::of(entry)?;
    for part in piece.parts {
        let Part::Chunk(chunk) = part else { continue };
        if string.entry.exists() {
            string.write(txn, string.len(), chunk)?;
            continue;
        }
        let encoding = RedisEncoding::of_string(chunk);
        Str::replace(txn, &mut string.entry, chunk.clone(), encoding, piece.expires_at)?;
    }
    Ok(())
}
