//! Comparing a string with a value or a digest, for DIGEST and the conditional writes.

use rutile_data::Str;
use xxhash_rust::xxh3::Xxh3Default;

use super::prelude::*;
use crate::command::KeyUse;

/// The most of a string that is held at a time.
const PIECE_BYTES: usize = 4 << 20;
const DIGEST_DIGITS: usize = 16;

/// IFEQ, IFNE, IFDEQ or IFDNE.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Comparison {
    of_digest: bool,
    wants_equal: bool,
}

impl Comparison {
    const EQUAL: Self = Self { of_digest: false, wants_equal: true };

    pub fn of_option(word: &[u8]) -> Option<Self> {
        match word {
            b"ifeq" => Some(Self::EQUAL),
            b"ifne" => Some(Self { of_digest: false, wants_equal: false }),
            b"ifdeq" => Some(Self { of_digest: true, wants_equal: true }),
            b"ifdne" => Some(Self { of_digest: true, wants_equal: false }),
            _ => None,
        }
    }

    pub fn is_among(words: &[Bytes]) -> bool {
        words.iter().any(|word| Self::of_option(&Word::new(word)).is_some())
    }

    /// A missing key differs from every operand.
    pub fn holds(self, call: &mut Call, string: &Str, operand: &[u8]) -> Result<bool> {
        let is_equal = if !string.entry.exists() {
            false
        } else if !self.of_digest {
            has_value(call, string, operand)?
        } else if operand.len() == DIGEST_DIGITS {
            digest_of(call, string)?.as_bytes().eq_ignore_ascii_case(operand)
        } else {
            return Err(Error::other(format_args!(
                "must be exactly {DIGEST_DIGITS} hexadecimal characters"
            )));
        };
        Ok(is_equal == self.wants_equal)
    }
}

fn has_value(call: &mut Call, string: &Str, value: &[u8]) -> Result<bool> {
    if string.len() != value.len() {
        return Ok(false);
    }
    for (start, piece) in (0..).step_by(PIECE_BYTES).zip(value.chunks(PIECE_BYTES)) {
        if string.read(call.txn, start..start + piece.len())? != piece {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The string's 64-bit XXH3, in hexadecimal.
fn digest_of(call: &mut Call, string: &Str) -> Result<String> {
    let mut hasher = Xxh3Default::new();
    for start in (0..string.len()).step_by(PIECE_BYTES) {
        hasher.update(&string.read(call.txn, start..start + PIECE_BYTES)?);
    }
    Ok(format!("{:0DIGEST_DIGITS$x}", hasher.digest()))
}

pub fn digest(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let string = call.string(args.bytes()?)?;
    Ok(string.entry.exists().then(|| digest_of(call, &string)).transpose()?.into())
}

/// DELEX looks at its key's value only when it has a condition.
pub fn delex_usage(words: &[Bytes]) -> KeyUse {
    if Comparison::is_among(words.get(2..).unwrap_or_default()) { DELETE } else { REMOVE }
}

pub fn delex(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let (option, operand) = match args.rest() {
        [] => {
            let mut entry = call.entry(key)?;
            return Ok(call.delete(key, &mut entry)?.into());
        }
        [option, operand] => (option, operand),
        _ => return Err(Error::arity(args.command)),
    };
    let entry = call.reading(true, |call| call.entry(key))?;
    if !entry.exists() {
        return Ok(false.into());
    }
    let string = Str::of(entry)
        .map_err(|_| Error::other("Key should be of string type if conditions are specified"))?;
    let comparison = Comparison::of_option(&Word::new(option))
        .ok_or(Error::fixed("ERR Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE"))?;
    delete_if(call, key, string, comparison, operand)
}

pub fn delifeq(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let string = call.string(key)?;
    delete_if(call, key, string, Comparison::EQUAL, args.bytes()?)
}

fn delete_if(
    call: &mut Call,
    key: &Bytes,
    mut string: Str,
    comparison: Comparison,
    operand: &[u8],
) -> Result<Reply> {
    let holds = comparison.holds(call, &string, operand)?;
    Ok((holds && call.delete(key, &mut string.entry)?).into())
}
