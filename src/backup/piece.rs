//! A piece is one file of a backup: a Zstandard frame, and then a frame that decoders skip.
//!
//! That trailer holds a checksum of the first frame and of the piece's name, so a piece that has
//! taken another's place counts as damaged. `zstd -d` reads any piece, and any run of them.

use std::fmt;

use anyhow::{Result, bail};
use bytes::Bytes;
use xxhash_rust::xxh3::Xxh3;

use super::target::Target;

/// The quickest usual level, since the server compresses while it serves.
const LEVEL: i32 = 1;
/// Zstandard's mark of a frame to skip, and the length of what follows in it.
const TRAILER_START: [u8; 8] = [0x52, 0x2a, 0x4d, 0x18, 17, 0, 0, 0];
/// The version of the whole layout of a target.
const VERSION: u8 = 1;

/// A piece that cannot be used. Other errors are the target's, and may pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub piece: String,
    pub is_missing: bool,
}

impl Fault {
    pub fn missing(piece: impl Into<String>) -> Self {
        Self { piece: piece.into(), is_missing: true }
    }

    pub fn damaged(piece: impl Into<String>) -> Self {
        Self { piece: piece.into(), is_missing: false }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} is {}", self.piece, if self.is_missing { "missing" } else { "damaged" })
    }
}

impl std::error::Error for Fault {}

/// Separates a [`Fault`] from other errors.
pub fn catch_fault<T>(outcome: Result<T>) -> Result<Result<T, Fault>> {
    outcome.map(Ok).or_else(|error| error.downcast().map(Err))
}

pub fn write(target: &dyn Target, name: &str, contents: &[u8]) -> Result<()> {
    target.put(name, seal(name, contents)?)
}

/// Fails with a [`Fault`] if the piece is missing or damaged.
pub fn read(target: &dyn Target, name: &str) -> Result<Bytes> {
    unseal(name, &target.get(name)?.ok_or_else(|| Fault::missing(name))?)
}

pub fn seal(name: &str, contents: &[u8]) -> Result<Bytes> {
    let mut piece = zstd::bulk::compress(contents, LEVEL)?;
    piece.extend(TRAILER_START);
    piece.push(VERSION);
    piece.extend(checksum(name, &piece));
    Ok(piece.into())
}

fn unseal(name: &str, piece: &[u8]) -> Result<Bytes> {
    let damaged = || Fault::damaged(name);
    let sound = piece.split_last_chunk().filter(|(summed, sum)| checksum(name, summed) == **sum);
    let (version, rest) = sound.and_then(|(summed, _)| summed.split_last()).ok_or_else(damaged)?;
    if *version != VERSION {
        bail!("{name} is from a later release of Rutile");
    }
    let frame = rest.strip_suffix(&TRAILER_START).ok_or_else(damaged)?;
    Ok(zstd::decode_all(frame).map_err(|_| damaged())?.into())
}

fn checksum(name: &str, bytes: &[u8]) -> [u8; 16] {
    let mut hasher = Xxh3::new();
    hasher.update(name.as_bytes());
    hasher.update(bytes);
    hasher.digest128().to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_change_to_a_piece_or_its_name_is_damage() {
        let contents = b"some contents ".repeat(20);
        let piece = seal("a", &contents).unwrap();
        assert_eq!(unseal("a", &piece).unwrap(), contents);
        assert_eq!(zstd::decode_all(&piece[..]).unwrap(), contents);

        let fault = |name, piece: &[u8]| catch_fault(unseal(name, piece)).unwrap().unwrap_err();
        assert_eq!(fault("b", &piece), Fault::damaged("b"));
        for at in 0..piece.len() {
            let mut flipped = piece.to_vec();
            flipped[at] ^= 1;
            assert_eq!(fault("a", &flipped), Fault::damaged("a"));
            assert_eq!(fault("a", &piece[..at]), Fault::damaged("a"));
        }
    }
}
