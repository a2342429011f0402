//! The primitives of the format: lengths, strings and times, with a running offset and checksum.

use std::io::{BufRead, ErrorKind};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use crate::error::{Cause, Error, Result};
use crate::format::{CRC, Digest, MAX_STRING_BYTES, prefix};
use crate::lzf;

/// A long string is handed on in chunks of about this size.
pub const CHUNK_BYTES: usize = 1 << 20;
/// A packed node can hold a string of the greatest length, and more.
const MAX_NODE_BYTES: u64 = 1 << 30;

/// It takes no byte from its source that it does not need, since more may follow the data.
pub struct Input<R> {
    source: R,
    offset: u64,
    digest: Digest,
    /// While this is there, it takes a value's first [flaw](Self::flaw).
    pub first_flaw: Option<Arc<OnceLock<&'static str>>>,
}

impl<R: BufRead> Input<R> {
    pub fn new(source: R) -> Self {
        Self { source, offset: 0, digest: CRC.digest(), first_flaw: None }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The checksum of all that has been read.
    pub fn checksum(&self) -> u64 {
        self.digest.clone().finalize()
    }

    pub fn error(&self, cause: Cause) -> Error {
        Error { offset: self.offset, cause }
    }

    pub fn damaged(&self, what: &'static str) -> Error {
        self.error(Cause::Damaged(what))
    }

    /// Reports damage within a value that leaves no doubt about where the value ends. Unless this
    /// fails, the caller reads on to there.
    pub fn flaw(&self, what: &'static str) -> Result<()> {
        let first = self.first_flaw.as_ref().ok_or_else(|| self.damaged(what))?;
        first.get_or_init(|| what);
        Ok(())
    }

    pub fn unsupported(&self, what: impl Into<String>) -> Error {
        self.error(Cause::Unsupported(what.into()))
    }

    /// Shows the next `len` bytes to `take`, as they arrive.
    fn consume(&mut self, mut len: usize, mut take: impl FnMut(&[u8])) -> Result<()> {
        while len > 0 {
            let bytes = match self.source.fill_buf() {
                Ok([]) => return Err(self.error(Cause::Truncated)),
                Ok(bytes) => &bytes[..bytes.len().min(len)],
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(self.error(Cause::Io(error))),
            };
            let count = bytes.len();
            self.digest.update(bytes);
            take(bytes);
            self.source.consume(count);
            (self.offset, len) = (self.offset + count as u64, len - count);
        }
        Ok(())
    }

    pub fn append(&mut self, len: usize, out: &mut Vec<u8>) -> Result<()> {
        self.consume(len, |bytes| match out.capacity() {
            // An exact allocation becomes `Bytes` without a second one.
            0 => *out = bytes.to_vec(),
            _ => out.extend_from_slice(bytes),
        })
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (mut array, mut filled) = ([0; N], 0);
        self.consume(N, |bytes| {
            array[filled..][..bytes.len()].copy_from_slice(bytes);
            filled += bytes.len();
        })?;
        Ok(array)
    }

    pub fn byte(&mut self) -> Result<u8> {
        self.array().map(|[byte]| byte)
    }

    pub fn length(&mut self) -> Result<u64> {
        let first = self.byte()?;
        self.length_from(first)
    }

    fn length_from(&mut self, first: u8) -> Result<u64> {
        Ok(match first {
            0x00..0x40 => first.into(),
            0x40..0x80 => u64::from(first & 0x3f) << 8 | u64::from(self.byte()?),
            prefix::LENGTH_32 => u32::from_be_bytes(self.array()?).into(),
            prefix::LENGTH_64 => u64::from_be_bytes(self.array()?),
            _ => return Err(self.damaged("a length has an unknown encoding")),
        })
    }

    /// Unix milliseconds, or `None` for -1. Any other time before 1970 is as past as 1970.
    pub fn time(&mut self) -> Result<Option<u64>> {
        let time = i64::from_le_bytes(self.array()?);
        Ok((time != -1).then_some(time.max(0) as u64))
    }

    pub fn string(&mut self) -> Result<Bytes> {
        self.whole(MAX_STRING_BYTES)
    }

    /// A string that holds a packed collection.
    pub fn node(&mut self) -> Result<Bytes> {
        self.whole(MAX_NODE_BYTES)
    }

    fn whole(&mut self, limit: u64) -> Result<Bytes> {
        let mut whole = Bytes::new();
        self.pieces(limit, usize::MAX, |piece| {
            whole = piece;
            Result::Ok(())
        })?;
        Ok(whole)
    }

    /// Reads a string as one chunk or more.
    pub fn chunks<E: From<Error>>(
        &mut self,
        emit: impl FnMut(Bytes) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        self.pieces(MAX_STRING_BYTES, CHUNK_BYTES, emit)
    }

    /// [`Self::chunks`] for a module's string, which can be longer than any other.
    pub fn chunks_of_any_length<E: From<Error>>(
        &mut self,
        emit: impl FnMut(Bytes) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        self.pieces(usize::MAX as u64, CHUNK_BYTES, emit)
    }

    fn pieces<E: From<Error>>(
        &mut self,
        limit: u64,
        piece_bytes: usize,
        mut emit: impl FnMut(Bytes) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let (packed_len, len) = match self.byte()? {
            prefix::INT_8 => return emit(digits(i8::from_le_bytes(self.array()?).into())),
            prefix::INT_16 => return emit(digits(i16::from_le_bytes(self.array()?).into())),
            prefix::INT_32 => return emit(digits(i32::from_le_bytes(self.array()?).into())),
            prefix::LZF => (Some(self.length()?), self.length()?),
            first => (None, self.length_from(first)?),
        };
        if len > limit {
            return Err(self.damaged("a string is longer than any that can be stored").into());
        }
        let mut left = len as usize;
        if let Some(packed_len) = packed_len {
            return lzf::expand(self, packed_len, left, piece_bytes, emit);
        }
        loop {
            let mut piece = Vec::new();
            self.append(left.min(piece_bytes), &mut piece)?;
            left -= piece.len();
            emit(piece.into())?;
            if left == 0 {
                return Ok(());
            }
        }
    }
}

pub fn digits(value: i64) -> Bytes {
    Bytes::copy_from_slice(itoa::Buffer::new().format(value).as_bytes())
}
