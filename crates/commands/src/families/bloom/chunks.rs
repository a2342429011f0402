//! BF.SCANDUMP and BF.LOADCHUNK, which move a filter as a header and then chunks of its bits.
//!
//! The iterator that comes with a chunk is one more than the offset of its end among the bytes of all
//! layers. That of the header is 1.

use rutile_data::bloom::{Bloom, Shape};
use rutile_resp::parse_int;

use super::{NOT_FOUND, existing, open};
use crate::families::prelude::*;

const MAX_CHUNK_BYTES: u64 = 16 << 20;
const HEADER_ITERATOR: i64 = 1;
const BAD_DATA: Error = Error::fixed("ERR received bad data");

pub fn scan(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let filter = existing(call, args.bytes()?)?;
    let iterator =
        parse_int(args.bytes()?).ok_or(Error::fixed("Second argument must be numeric"))?;
    let (next, chunk) = match place_of(filter.shape(), iterator) {
        _ if iterator == 0 => (HEADER_ITERATOR, filter.shape().to_header()),
        Some((offset, rest)) => {
            let len = rest.min(MAX_CHUNK_BYTES);
            (iterator + len as i64, filter.read(call.txn, offset..offset + len)?)
        }
        None => (0, Vec::new()),
    };
    Ok(Reply::Array(vec![next.into(), Bytes::from(chunk).into()]))
}

pub fn load(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, iterator, chunk) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let iterator =
        parse_int(iterator).ok_or(Error::fixed("ERR Second argument must be numeric"))?;
    let filter = match open(call, key)? {
        Ok(mut filter) => {
            let offset = offset_of(filter.shape(), iterator, chunk.len())?;
            filter.write(call.txn, offset, chunk)?;
            filter
        }
        Err(entry) if iterator == HEADER_ITERATOR => {
            Bloom::create(call.txn, entry, Shape::from_header(chunk).ok_or(BAD_DATA)?)?
        }
        Err(_) => return Err(NOT_FOUND),
    };
    filter.save(call.txn)?;
    Ok(Reply::OK)
}

/// The offset that an iterator stands for, and how many bytes its layer has from there on.
fn place_of(shape: &Shape, iterator: i64) -> Option<(u64, u64)> {
    let offset = u64::try_from(iterator).ok()?.checked_sub(1)?;
    Some((offset, shape.rest_of_layer(offset)?))
}

/// Where a chunk of `len` bytes that has come with `iterator` starts.
fn offset_of(shape: &Shape, iterator: i64, len: usize) -> Result<u64> {
    if iterator < 1.max(len as i64) {
        return Err(BAD_DATA);
    }
    match place_of(shape, iterator - len as i64) {
        Some((offset, rest)) if len as u64 <= rest => Ok(offset),
        Some(_) => Err(Error::fixed("ERR invalid chunk - Too big for current filter")),
        None => Err(Error::fixed("ERR invalid offset - no link found")),
    }
}
