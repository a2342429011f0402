//! LZF, with which Redis's files compress each string.
//!
//! Decompression goes a piece at a time. The crates for LZF take a whole input and allocate the
//! announced output, which for one string can come to a gigabyte. A match reaches back at most 8 KiB,
//! so that is all that has to be kept.

use std::io::BufRead;

use bytes::Bytes;

use crate::Error;
use crate::input::Input;

const WINDOW_BYTES: usize = 8 << 10;
const READ_BYTES: u64 = 64 << 10;
/// A control byte and the longest literal.
const MAX_STEP_BYTES: usize = 33;
const MAX_LITERAL_BYTES: usize = 32;
const MIN_MATCH_BYTES: usize = 3;
const MAX_MATCH_BYTES: usize = 264;
const HASH_BITS: u32 = 13;
/// After this many bytes without a match, the search skips one more byte at each step. So data that
/// does not compress costs little time.
const MISSES_PER_SKIP: usize = 32;
const MAX_SKIP_BYTES: usize = 16;
const DAMAGED: &str = "a compressed string is malformed";

/// Expands the next `packed_len` bytes, which must come to `len`, into pieces of `piece_bytes`.
pub fn expand<E: From<Error>>(
    input: &mut Input<impl BufRead>,
    mut packed_len: u64,
    mut len: usize,
    piece_bytes: usize,
    mut emit: impl FnMut(Bytes) -> Result<(), E>,
) -> Result<(), E> {
    let (mut packed, mut used, mut out) = (Vec::new(), 0, Vec::new());
    loop {
        if packed.len() - used < MAX_STEP_BYTES && packed_len > 0 {
            let more = packed_len.min(READ_BYTES);
            packed.drain(..std::mem::take(&mut used));
            input.append(more as usize, &mut packed)?;
            packed_len -= more;
        }
        if used == packed.len() {
            break;
        }
        used += step(&packed[used..], &mut out)
            .filter(|_| out.len() <= len)
            .ok_or_else(|| input.damaged(DAMAGED))?;
        if out.len() >= piece_bytes.saturating_add(WINDOW_BYTES) {
            let rest = out.split_off(piece_bytes);
            emit(std::mem::replace(&mut out, rest).into())?;
            len -= piece_bytes;
        }
    }
    if out.len() == len { emit(out.into()) } else { Err(input.damaged(DAMAGED).into()) }
}

/// Expands one literal or match, and returns how many bytes it took.
fn step(packed: &[u8], out: &mut Vec<u8>) -> Option<usize> {
    let at = |index: usize| packed.get(index).copied().map(usize::from);
    let control = at(0)?;
    let (mut len, used) = match control >> 5 {
        0 => {
            out.extend_from_slice(packed.get(1..control + 2)?);
            return Some(control + 2);
        }
        7 => (9 + at(1)?, 3),
        short => (2 + short, 2),
    };
    let start = out.len().checked_sub(((control & 0x1f) << 8 | at(used - 1)?) + 1)?;
    // A match may overlap its own output, and then repeats.
    while len > 0 {
        let run = len.min(out.len() - start);
        out.extend_from_within(start..start + run);
        len -= run;
    }
    Some(used)
}

/// Compresses one string after another, and keeps its memory between them.
pub struct Compressor {
    /// For each hash of three bytes, where they were last seen. Entries from earlier strings do no
    /// harm, since every candidate is compared.
    seen: Vec<u32>,
    packed: Vec<u8>,
}

impl Compressor {
    pub fn new() -> Self {
        Self { seen: vec![0; 1 << HASH_BITS], packed: Vec::new() }
    }

    /// The result may be longer than `input`.
    pub fn compress(&mut self, input: &[u8]) -> &[u8] {
        self.packed.clear();
        let (mut at, mut literal_start) = (0, 0);
        while let Some(&[a, b, c]) = input.get(at..at + MIN_MATCH_BYTES) {
            let hash =
                u32::from_le_bytes([a, b, c, 0]).wrapping_mul(0x9e37_79b1) >> (32 - HASH_BITS);
            let earlier = std::mem::replace(&mut self.seen[hash as usize], at as u32) as usize;
            let is_in_reach = earlier < at && at - earlier <= WINDOW_BYTES;
            if !is_in_reach || input[earlier..earlier + MIN_MATCH_BYTES] != [a, b, c] {
                at += 1 + ((at - literal_start) / MISSES_PER_SKIP).min(MAX_SKIP_BYTES);
                continue;
            }
            let pairs = input[at..].iter().zip(&input[earlier..]).take(MAX_MATCH_BYTES);
            let len = pairs.take_while(|(new, old)| new == old).count();
            self.push_literals(&input[literal_start..at]);
            self.push_match(at - earlier, len);
            at += len;
            literal_start = at;
        }
        self.push_literals(&input[literal_start..]);
        &self.packed
    }

    fn push_literals(&mut self, bytes: &[u8]) {
        for run in bytes.chunks(MAX_LITERAL_BYTES) {
            self.packed.push(run.len() as u8 - 1);
            self.packed.extend_from_slice(run);
        }
    }

    fn push_match(&mut self, distance: usize, len: usize) {
        let [high, low] = (distance as u16 - 1).to_be_bytes();
        match len - 2 {
            short @ ..7 => self.packed.extend([(short as u8) << 5 | high, low]),
            long => self.packed.extend([7 << 5 | high, (long - 7) as u8, low]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Bytes with no pattern.
    fn noise(len: usize) -> Vec<u8> {
        let mut state = len as u64 + 1;
        let next = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 56) as u8
        };
        std::iter::repeat_with(next).take(len).collect()
    }

    #[test]
    fn what_is_compressed_expands_to_the_same() {
        let runs = (0..600).map(|len| vec![7; len]);
        let at_the_windows_edge = (WINDOW_BYTES - 2..WINDOW_BYTES + 3)
            .map(|distance| [&b"start"[..], &vec![0; distance - 5], b"start"].concat());
        let repeats = [1, 31, 32, 33, 265, 5000, 20_000].map(|len| noise(len).repeat(3));
        let mut compressor = Compressor::new();
        for input in runs.chain(at_the_windows_edge).chain(repeats) {
            let (mut packed, mut out) = (compressor.compress(&input), Vec::new());
            while !packed.is_empty() {
                packed = &packed[step(packed, &mut out).unwrap()..];
            }
            assert_eq!(out, input);
        }
        assert!(compressor.compress(&noise(100).repeat(100)).len() < 500);
    }
}
