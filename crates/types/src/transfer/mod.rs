//! Values and whole databases in Redis's serialization, in both directions.
//!
//! Each type writes itself out a member at a time, and takes itself back in pieces that may be in
//! different transactions. Both happen [verbatim](Txn::verbatim): nothing expires on the way.

mod export;
mod fill;
mod header;
mod import;
mod shelves;
mod sieve;
pub(crate) mod staging;

use std::io::{self, Write};

use bytes::Bytes;
use rutile_rdb::payload::Payload;
use rutile_rdb::{Part, Writer};

pub use self::export::{Progress, Scope, export};
use self::fill::{Filler, Target};
pub use self::header::Header;
pub use self::import::{Import, Terms};
use crate::stream::Stream;
use crate::{Db, Entry, Error, Hash, Kind, List, Set, SortedSet, Str, Txn};

/// Twice the longest argument, so that the longest string fits.
const MAX_PAYLOAD_BYTES: usize = 1 << 30;
/// How much of a payload is unpacked before it is stored.
const PIECE_BYTES: usize = 1 << 20;
/// Rows read from a table at a time. Long names and values are not among them.
pub(crate) const ROWS_PER_PAGE: usize = 1024;

pub(crate) const REPEATED: Error = Error::Malformed("a member is repeated");

pub(crate) type Out<'a> = Writer<&'a mut dyn Write>;
pub type Result<T> = std::result::Result<T, Fault>;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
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

/// The payload of DUMP, for a key that exists.
pub fn dump(txn: &mut Txn, entry: Entry) -> Result<Vec<u8>> {
    let mut payload = Bounded(Vec::new());
    let mut out: Out = Writer::payload(&mut payload);
    txn.verbatim(|txn| write_value(txn, entry, b"", &mut out))?;
    out.finish()?;
    Ok(payload.0)
}

/// Reads a payload through, and returns whether it holds a value.
pub fn is_sound(txn: &mut Txn, payload: Payload) -> crate::Result<bool> {
    let mut has_parts = false;
    let read = payload.value(|_, part| {
        has_parts = true;
        Result::Ok(txn.records.charge_bytes(part.weight())?)
    });
    match read {
        Err(Fault::Txn(error)) => Err(error),
        read => Ok(read.is_ok() && has_parts),
    }
}

/// Gives a missing key the value in a payload that [is sound](is_sound).
pub fn restore(txn: &mut Txn, db: Db, name: &Bytes, payload: Payload) -> Result<()> {
    let (mut filler, mut parts, mut weight) = (Filler::default(), Vec::<Part>::new(), 0);
    let (mut target, mut is_first) = (None, true);
    let mut store = |target: &Target, parts: Vec<Part>| {
        txn.verbatim(|txn| filler.add(txn, target, std::mem::take(&mut is_first), &parts))
    };
    payload.value(|kind, part| {
        let target =
            target.get_or_insert_with(|| Target { db, name: name.clone(), kind, expires_at: None });
        if weight >= PIECE_BYTES {
            store(target, std::mem::take(&mut parts))?;
            weight = 0;
        }
        weight += part.weight();
        parts.push(part);
        Result::Ok(())
    })?;
    Ok(target.map_or(Ok(()), |target| store(&target, parts))?)
}

fn write_value(txn: &mut Txn, entry: Entry, name: &[u8], out: &mut Out) -> Result<()> {
    match entry.kind() {
        None => Ok(()),
        Some(Kind::String) => export::write_string(txn, &Str::of(entry)?, name, out),
        Some(Kind::List) => export::write_list(txn, &List::of(entry)?, name, out),
        Some(Kind::Set) => Set::of(entry)?.write_out(txn, name, out),
        Some(Kind::Hash) => Hash::of(entry)?.write_out(txn, name, out),
        Some(Kind::SortedSet) => SortedSet::of(entry)?.write_out(txn, name, out),
        Some(Kind::Stream) => Stream::of(entry)?.map_or(Ok(()), |s| s.write_out(txn, name, out)),
    }
}

/// Fails unless as many members have been written as were announced, which keeps damage in the
/// store from becoming a file that only seems whole.
pub(crate) fn check_count(written: u64, announced: u64) -> Result<()> {
    match written == announced {
        true => Ok(()),
        false => Err(Error::Corrupt("a collection's length does not match its members").into()),
    }
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PAYLOAD_BYTES {
            let text = format!("the value is over {MAX_PAYLOAD_BYTES} bytes when serialized");
            return Err(io::Error::other(text));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
