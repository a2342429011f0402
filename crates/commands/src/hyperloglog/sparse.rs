//! The sparse encoding: runs of equal registers. These functions take the whole string.
//!
//! | bits | run |
//! |---|---|
//! | `00nnnnnn` | `n + 1` zeros |
//! | `01nnnnnn nnnnnnnn` | `n + 1` zeros |
//! | `1vvvvvnn` | `n + 1` registers of `v + 1` |
//!
//! The same registers can be cut into runs in many ways. Redis's cuts depend on the order of the
//! changes, so a change is made in place, and never by encoding afresh.

use super::{Damaged, HEADER_BYTES, REGISTERS};

/// All registers zero.
pub const EMPTY: [u8; 2] = [0x7f, 0xff];

const MAX_RANK: u8 = 32;
const MAX_RANKED_RUN: usize = 4;
const MAX_SHORT_RUN: usize = 64;
const LONG_ZEROS: u8 = 0x40;
const RANKED: u8 = 0x80;
/// After a change, Redis takes this many steps in search of runs to join.
const JOINING_STEPS: usize = 5;

#[derive(Clone, Copy)]
struct Run {
    rank: u8,
    len: usize,
}

impl Run {
    /// The run that starts at `at`, and where the next one starts.
    fn read(string: &[u8], at: usize) -> Option<(Self, usize)> {
        let first = *string.get(at)?;
        let (rank, len, bytes) = match first {
            ..LONG_ZEROS => (0, first.into(), 1),
            LONG_ZEROS..RANKED => {
                (0, u16::from_be_bytes([first - LONG_ZEROS, *string.get(at + 1)?]), 2)
            }
            RANKED.. => (((first - RANKED) >> 2) + 1, (first & 3).into(), 1),
        };
        Some((Self { rank, len: usize::from(len) + 1 }, at + bytes))
    }

    /// An empty run takes no bytes.
    fn encode(self) -> impl Iterator<Item = u8> {
        let [high, low] = (self.len.saturating_sub(1) as u16).to_be_bytes();
        let (bytes, len) = match (self.rank, self.len) {
            (_, 0) => ([0, 0], 0),
            (0, ..=MAX_SHORT_RUN) => ([low, 0], 1),
            (0, _) => ([LONG_ZEROS | high, low], 2),
            (rank, _) => ([RANKED | ((rank - 1) << 2) | low, 0], 1),
        };
        bytes.into_iter().take(len)
    }
}

/// Calls `each` with the index and value of every register that is not zero.
pub fn visit(string: &[u8], mut each: impl FnMut(usize, u8)) -> Result<(), Damaged> {
    let (mut at, mut index) = (HEADER_BYTES, 0);
    while index < REGISTERS {
        let (run, next) = Run::read(string, at).ok_or(Damaged)?;
        if index + run.len > REGISTERS {
            return Err(Damaged);
        }
        if run.rank > 0 {
            (index..index + run.len).for_each(|index| each(index, run.rank));
        }
        (at, index) = (next, index + run.len);
    }
    if at == string.len() { Ok(()) } else { Err(Damaged) }
}

/// A word for each run: `z:length` or `Z:length` for zeros in one byte or two, or `v:value,length`.
pub fn describe(string: &[u8]) -> Result<String, Damaged> {
    // A sound string has at most a run for each register, which bounds the text.
    visit(string, |_, _| {})?;
    let (mut at, mut words) = (HEADER_BYTES, Vec::new());
    while let Some((Run { rank, len }, next)) = Run::read(string, at) {
        words.push(match (rank, next - at) {
            (0, 1) => format!("z:{len}"),
            (0, _) => format!("Z:{len}"),
            _ => format!("v:{rank},{len}"),
        });
        at = next;
    }
    Ok(words.join(" "))
}

pub enum Raised {
    Yes,
    /// The register is as high already.
    No,
    /// Nothing has changed: the rank is too high for a run, or the string would be too long.
    NeedsDense,
}

/// Sets a register that is below `rank`. As in Redis, damage beyond it goes unnoticed.
pub fn raise(
    string: &mut Vec<u8>,
    index: usize,
    rank: u8,
    max_bytes: usize,
) -> Result<Raised, Damaged> {
    if rank > MAX_RANK {
        return Ok(Raised::NeedsDense);
    }
    let (mut previous, mut at, mut before) = (HEADER_BYTES, HEADER_BYTES, index);
    let (run, next) = loop {
        let (run, next) = Run::read(string, at).ok_or(Damaged)?;
        if before < run.len {
            break (run, next);
        }
        (previous, at, before) = (at, next, before - run.len);
    };
    if run.rank >= rank {
        return Ok(Raised::No);
    }
    let parts = [
        Run { len: before, ..run },
        Run { rank, len: 1 },
        Run { len: run.len - before - 1, ..run },
    ];
    let encoded: Vec<u8> = parts.into_iter().flat_map(Run::encode).collect();
    let growth = encoded.len().saturating_sub(next - at);
    if growth > 0 && string.len() + growth > max_bytes {
        return Ok(Raised::NeedsDense);
    }
    string.splice(at..next, encoded);
    join_runs(string, previous);
    Ok(Raised::Yes)
}

/// Joins neighbours of one rank, from the run at `at` on. Runs of zeros are never joined.
fn join_runs(string: &mut Vec<u8>, mut at: usize) {
    for _ in 0..JOINING_STEPS {
        let Some((run, next)) = Run::read(string, at) else { return };
        let Some((neighbour, end)) = Run::read(string, next) else { return };
        let joined = Run { len: run.len + neighbour.len, ..run };
        if run.rank > 0 && run.rank == neighbour.rank && joined.len <= MAX_RANKED_RUN {
            string.splice(at..end, joined.encode());
        } else {
            at = next;
        }
    }
}
