//! HyperLogLogs in Redis's string format, which `docs/format.md` gives byte by byte.
//!
//! Clients copy these strings between servers, so the same commands must leave the same bytes as in
//! Redis. Clients can also store any bytes at all: nothing here trusts them, or touches a store.

mod dense;
mod estimate;
mod sparse;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::sparse::Raised;

const INDEX_BITS: u32 = 14;
const REGISTERS: usize = 1 << INDEX_BITS;

pub const HEADER_BYTES: usize = 16;
const MAGIC: &[u8] = b"HYLL";
const ENCODING_AT: usize = 4;
const DENSE: u8 = 0;
const SPARSE: u8 = 1;
/// The last estimate, little-endian. Its sign bit says that it is out of date.
const CACHE: Range<usize> = 8..HEADER_BYTES;

/// The header is sound, but the runs after it do not describe each register once.
#[derive(Debug, PartialEq, Eq)]
pub struct Damaged;

/// A string with a sound header. Damage after that shows only when an operation meets it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sketch(Vec<u8>);

impl Default for Sketch {
    /// An empty one, whose estimate is yet to be cached.
    fn default() -> Self {
        let mut sketch = Self(MAGIC.to_vec());
        sketch.0.push(SPARSE);
        sketch.0.resize(HEADER_BYTES, 0);
        sketch.0.extend(sparse::EMPTY);
        sketch.expire_cache();
        sketch
    }
}

impl Sketch {
    /// Whether a string of `len` bytes that starts with `head` would decode.
    pub fn has_header(head: &[u8], len: usize) -> bool {
        head.len() >= HEADER_BYTES
            && head.starts_with(MAGIC)
            && match head[ENCODING_AT] {
                DENSE => len == HEADER_BYTES + dense::BYTES,
                encoding => encoding == SPARSE,
            }
    }

    pub fn decode(bytes: Vec<u8>) -> Option<Self> {
        Self::has_header(&bytes, bytes.len()).then_some(Self(bytes))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }

    pub fn is_dense(&self) -> bool {
        self.0[ENCODING_AT] == DENSE
    }

    /// Returns whether a register rose. The string turns dense rather than grow beyond
    /// `max_sparse_bytes`.
    pub fn add(&mut self, element: &[u8], max_sparse_bytes: usize) -> Result<bool, Damaged> {
        let (index, rank) = estimate::observe(element);
        self.raise(index, rank, max_sparse_bytes)
    }

    /// Takes in all that `union` has seen, and turns dense if one of its inputs was.
    pub fn absorb(&mut self, union: &Union, max_sparse_bytes: usize) -> Result<(), Damaged> {
        if union.has_dense_input {
            self.make_dense()?;
        }
        for (index, &rank) in union.registers.iter().enumerate().filter(|(_, rank)| **rank > 0) {
            self.raise(index, rank, max_sparse_bytes)?;
        }
        self.expire_cache();
        Ok(())
    }

    pub fn cached_estimate(&self) -> Option<i64> {
        Some(i64::from_le_bytes(self.0[CACHE].try_into().ok()?)).filter(|count| *count >= 0)
    }

    /// Estimates afresh, and caches the result.
    pub fn refresh_estimate(&mut self) -> Result<i64, Damaged> {
        let mut union = Union::default();
        union.include(self)?;
        let count = union.estimate();
        self.0[CACHE].copy_from_slice(&count.to_le_bytes());
        Ok(count)
    }

    pub fn registers(&self) -> Result<Vec<u8>, Damaged> {
        let mut union = Union::default();
        union.include(self).map(|()| union.registers)
    }

    /// The runs of a sparse string, as PFDEBUG DECODE shows them.
    pub fn describe_runs(&self) -> Result<String, Damaged> {
        sparse::describe(&self.0)
    }

    fn expire_cache(&mut self) {
        self.0[CACHE.end - 1] |= 0x80;
    }

    fn raise(&mut self, index: usize, rank: u8, max_sparse_bytes: usize) -> Result<bool, Damaged> {
        let outcome = match self.is_dense() {
            true => Raised::NeedsDense,
            false => sparse::raise(&mut self.0, index, rank, max_sparse_bytes)?,
        };
        let rose = match outcome {
            Raised::Yes => true,
            Raised::No => false,
            Raised::NeedsDense => {
                self.make_dense()?;
                dense::raise(&mut self.0[HEADER_BYTES..], index, rank)
            }
        };
        if rose {
            self.expire_cache();
        }
        Ok(rose)
    }

    pub fn make_dense(&mut self) -> Result<(), Damaged> {
        if self.is_dense() {
            return Ok(());
        }
        let mut packed = vec![0; dense::BYTES];
        sparse::visit(&self.0, |index, rank| {
            dense::raise(&mut packed, index, rank);
        })?;
        self.0.truncate(HEADER_BYTES);
        self.0[ENCODING_AT] = DENSE;
        self.0.append(&mut packed);
        Ok(())
    }
}

/// The highest value that each register has in any of several sketches.
pub struct Union {
    registers: Vec<u8>,
    has_dense_input: bool,
}

impl Default for Union {
    fn default() -> Self {
        Self { registers: vec![0; REGISTERS], has_dense_input: false }
    }
}

impl Union {
    pub fn include(&mut self, sketch: &Sketch) -> Result<(), Damaged> {
        let registers = &mut self.registers;
        let keep_higher = |index: usize, rank: u8| registers[index] = registers[index].max(rank);
        if !sketch.is_dense() {
            return sparse::visit(&sketch.0, keep_higher);
        }
        dense::visit(&sketch.0[HEADER_BYTES..], keep_higher);
        self.has_dense_input = true;
        Ok(())
    }

    /// How many registers are not zero.
    pub fn occupied(&self) -> usize {
        self.registers.iter().filter(|rank| **rank > 0).count()
    }

    pub fn estimate(&self) -> i64 {
        estimate::cardinality(&self.registers)
    }
}
