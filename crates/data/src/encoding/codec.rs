//! The primitives of stored records. Numbers are LEB128 unless their order matters.

use bytes::Bytes;
use rutile_txn::{Error, Result};

/// Appending to a record's key or value.
pub trait Put {
    fn raw(&mut self, bytes: &[u8]);

    fn byte(&mut self, byte: u8) {
        self.raw(&[byte]);
    }

    fn number(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.byte(value as u8 | 0x80);
            value >>= 7;
        }
        self.byte(value as u8);
    }

    /// Zigzag, so that small negative numbers are short too.
    fn signed(&mut self, value: i64) {
        self.number(((value << 1) ^ (value >> 63)) as u64);
    }

    /// Nothing for `None`: the record's flags say which numbers are there.
    fn optional(&mut self, value: Option<u64>) {
        if let Some(value) = value {
            self.number(value);
        }
    }

    /// A length, then the bytes.
    fn sized(&mut self, bytes: &[u8]) {
        self.number(bytes.len() as u64);
        self.raw(bytes);
    }
}

impl Put for Vec<u8> {
    fn raw(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }

    fn byte(&mut self, byte: u8) {
        self.push(byte);
    }
}

impl Put for rutile_kv::Key {
    fn raw(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }

    fn byte(&mut self, byte: u8) {
        self.push(byte);
    }
}

/// A number that sorts as its bytes do: the count of its significant bytes, then those from the
/// highest down.
pub fn put_ordered(out: &mut impl Put, number: u64) {
    let significant = &number.to_be_bytes()[number.leading_zeros() as usize / 8..];
    out.byte(significant.len() as u8);
    out.raw(significant);
}

pub fn read_ordered(reader: &mut Reader) -> Result<u64> {
    let len @ ..=8 = reader.byte()? else { return Err(Error::Corrupt("a number is too long")) };
    Ok(reader.raw(len.into())?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
}

/// `bit` if `set`, for building a byte of flags.
pub fn flag(set: bool, bit: u8) -> u8 {
    if set { bit } else { 0 }
}

/// Reads what [`Put`] wrote. Damage is an error, never a panic.
pub struct Reader<'a>(pub &'a [u8]);

const TOO_LARGE: Error = Error::Corrupt("a number is too large");
const TRUNCATED: Error = Error::Corrupt("a record ends early");

impl<'a> Reader<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn raw(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or(TRUNCATED)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.raw(N)?.try_into().map_err(|_| TRUNCATED)
    }

    pub fn byte(&mut self) -> Result<u8> {
        self.0.split_off_first().copied().ok_or(TRUNCATED)
    }

    pub fn number(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Error::Corrupt("a number is too long"))
    }

    /// A length or a counter. No real one comes near the limit, so adding to it cannot overflow.
    pub fn count(&mut self) -> Result<u64> {
        Some(self.number()?).filter(|count| *count < 1 << 60).ok_or(TOO_LARGE)
    }

    pub fn small_number(&mut self) -> Result<u32> {
        self.number()?.try_into().map_err(|_| TOO_LARGE)
    }

    pub fn signed(&mut self) -> Result<i64> {
        self.number().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// Reads a value with `read` if `present`.
    pub fn when<T>(
        &mut self,
        present: bool,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        present.then(|| read(self)).transpose()
    }

    pub fn sized(&mut self) -> Result<&'a [u8]> {
        let len = self.small_number()?;
        self.raw(len as usize)
    }

    /// The same as text.
    pub fn text(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.sized()?).into_owned())
    }

    /// The unread part of `whole`, which must be what this reader reads, without copying.
    pub fn rest_of(self, whole: &Bytes) -> Bytes {
        whole.slice(whole.len() - self.0.len()..)
    }
}
