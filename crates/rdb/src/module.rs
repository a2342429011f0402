//! The values of Redis's modules.
//!
//! Such a value is an id, which names its type and the version of its encoding; any number of numbers
//! and strings, each led by an opcode; and an end mark. What they mean is up to the type, but anyone can
//! step over them.

use std::fmt;
use std::io::BufRead;

use bytes::Bytes;

use crate::input::Input;
use crate::{Error, Kind};

/// The types that have a [`Kind`], each with the last version of its encoding that is read.
const KNOWN_TYPES: [(Kind, &[u8; 9], u16); 2] =
    [(Kind::Json, b"ReJSON-RL", 4), (Kind::Bloom, b"MBbloom--", 4)];

const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
const VERSION_BITS: u32 = 10;

pub mod opcode {
    pub const END: u64 = 0;
    pub const SIGNED: u64 = 1;
    pub const UNSIGNED: u64 = 2;
    pub const FLOAT: u64 = 3;
    pub const DOUBLE: u64 = 4;
    pub const STRING: u64 = 5;
}

/// A value is its `Version`, any number of numbers and strings, and its `End`.
#[derive(Clone, Debug, PartialEq)]
pub enum ModulePart {
    /// The version of the type's encoding.
    Version(u16),
    /// Redis also writes a module's signed numbers as these, in two's complement.
    Unsigned(u64),
    Signed(i64),
    Float(f32),
    Double(f64),
    /// Some of a string's bytes. A string has at least one chunk, and may have any length.
    Chunk(Bytes),
    /// Follows a string's last chunk.
    EndOfString,
    End,
}

/// Nine characters of six bits, and then ten bits of version.
#[derive(Clone, Copy)]
pub struct ModuleId(pub u64);

impl ModuleId {
    /// `None` if the kind is not a module's.
    pub fn of(kind: Kind, version: u16) -> Option<Self> {
        let (_, name, _) = KNOWN_TYPES.iter().find(|(known, ..)| *known == kind)?;
        let name = name.iter().try_fold(0, |bits, letter| {
            Some(bits << 6 | ALPHABET.iter().position(|known| known == letter)? as u64)
        })?;
        Some(Self(name << VERSION_BITS | u64::from(version)))
    }

    pub fn version(self) -> u16 {
        (self.0 % (1 << VERSION_BITS)) as u16
    }

    /// `None` for another module's type, and for an encoding from a later release.
    pub fn kind(self) -> Option<Kind> {
        self.known().filter(|(_, last)| self.version() <= *last).map(|(kind, _)| kind)
    }

    fn known(self) -> Option<(Kind, u16)> {
        let name = self.name();
        let found = KNOWN_TYPES.iter().find(|(_, known, _)| **known == name);
        found.map(|(kind, _, last)| (*kind, *last))
    }

    fn name(self) -> [u8; 9] {
        std::array::from_fn(|index| ALPHABET[(self.0 >> (58 - 6 * index)) as usize & 63])
    }
}

impl fmt::Display for ModuleId {
    /// The name, and the version too if only that keeps the value from being read.
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.name().escape_ascii())?;
        match (self.known(), self.kind()) {
            (Some(_), None) => write!(out, " (version {})", self.version()),
            _ => Ok(()),
        }
    }
}

/// Reads what follows the id, up to and including the `End`.
pub fn read<E: From<Error>>(
    input: &mut Input<impl BufRead>,
    mut sink: impl FnMut(ModulePart) -> Result<(), E>,
) -> Result<(), E> {
    loop {
        let part = match input.length()? {
            opcode::END => return sink(ModulePart::End),
            opcode::SIGNED => ModulePart::Signed(input.length()?.cast_signed()),
            opcode::UNSIGNED => ModulePart::Unsigned(input.length()?),
            opcode::FLOAT => ModulePart::Float(f32::from_le_bytes(input.array()?)),
            opcode::DOUBLE => ModulePart::Double(f64::from_le_bytes(input.array()?)),
            opcode::STRING => {
                input.chunks_of_any_length(|chunk| sink(ModulePart::Chunk(chunk)))?;
                ModulePart::EndOfString
            }
            _ => return Err(input.damaged("a module's data is malformed").into()),
        };
        sink(part)?;
    }
}

/// Steps over what follows the id.
pub fn skip(input: &mut Input<impl BufRead>) -> Result<(), Error> {
    read(input, |_| Ok(()))
}
