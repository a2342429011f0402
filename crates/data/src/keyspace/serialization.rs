//! What a data type needs to write and read Redis's serialization of its values.

use std::any::Any;
use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use rutile_rdb::{Part, Writer};
use rutile_txn::Error;

use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;

/// Rows read from a table at a time. Long names and values are not among them.
pub const ROWS_PER_PAGE: usize = 1024;

pub const REPEATED: Error = Error::Malformed("a member is repeated");

pub type Out<'a> = Writer<&'a mut dyn Write>;
pub type TransferResult<T> = std::result::Result<T, TransferError>;

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error(transparent)]
    Input(#[from] rutile_rdb::Error),
    #[error(transparent)]
    Output(#[from] io::Error),
    #[error(transparent)]
    Txn(#[from] Error),
    /// Trying again would end in the same way.
    #[error("{0}")]
    Refused(String),
    /// Trying again may work.
    #[error("{0}")]
    Interrupted(String),
}

/// Some of the parts of a serialized value. The pieces of one value may be restored in different
/// transactions.
pub struct Piece<'a> {
    /// Never empty.
    pub parts: &'a [Part],
    /// The key's expiry. A type may store it at once, which saves rewriting the key.
    pub expires_at: Option<u64>,
    pub carried: &'a mut Carried,
}

/// Whatever a type wants to remember from one piece for the next.
pub type Carried = Option<Arc<dyn Any + Send + Sync>>;

impl Piece<'_> {
    /// The parts of a list or a set.
    pub fn members(&self) -> Vec<Bytes> {
        let member =
            |part: &Part| if let Part::Member(bytes) = part { Some(bytes.clone()) } else { None };
        self.parts.iter().filter_map(member).collect()
    }
}

/// Fails unless as many members have been written as were announced, which keeps damage in the
/// store from becoming a file that only seems whole.
pub fn check_count(written: u64, announced: u64) -> TransferResult<()> {
    match written == announced {
        true => Ok(()),
        false => Err(Error::Corrupt("a collection's length does not match its members").into()),
    }
}

/// Has a key's type write it out. A missing key writes nothing.
pub fn write_value(txn: &mut Txn, entry: Entry, name: &[u8], out: &mut Out) -> TransferResult<()> {
    let Some(kind) = entry.kind() else { return Ok(()) };
    (txn.data_type(kind)?.dump)(txn, entry, name, out)
}

/// A key's value as RESTORE takes it. It fails as soon as that has over `max_bytes`.
pub fn payload(txn: &mut Txn, entry: Entry, max_bytes: usize) -> TransferResult<Vec<u8>> {
    let mut payload = Bounded { bytes: Vec::new(), max_bytes };
    let mut out: Out = Writer::payload(&mut payload);
    write_value(txn, entry, b"", &mut out)?;
    out.finish()?;
    Ok(payload.bytes)
}

struct Bounded {
    bytes: Vec<u8>,
    max_bytes: usize,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.max_bytes {
            let text = format!("the value is over {} bytes when serialized", self.max_bytes);
            return Err(io::Error::other(text));
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
