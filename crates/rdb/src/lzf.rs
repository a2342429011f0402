//! LZF decompression, a piece at a time.
//!
//! The crates for LZF take a whole input and allocate the announced output, which for one string
//! can come to a gigabyte. A match reaches back at most 8 KiB, so that is all that has to be kept.

use std::io::BufRead;

use bytes::Bytes;

use crate::Error;
use crate::input::Input;

const WINDOW_BYTES: usize = 8 << 10;
const READ_BYTES: u64 = 64 << 10;
/// A control byte and the longest literal.
const MAX_STEP_BYTES: usize = 33;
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
