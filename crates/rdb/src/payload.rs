//! The payloads of DUMP and FUNCTION DUMP: a body, its version, and a checksum of both.
//!
//! [`Writer::payload`] writes one with a value.

use bytes::Bytes;

use crate::format::{CRC, Dialect, opcode};
use crate::input::Input;
use crate::value::{self, Encoding};
use crate::{Cause, Error, Kind, Part, Writer};

/// A payload whose version and checksum are right.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    body: &'a [u8],
    dialect: Dialect,
}

impl<'a> Payload<'a> {
    /// `None` if the version or the checksum is wrong.
    pub fn open(bytes: &'a [u8]) -> Option<Self> {
        let (summed, checksum) = bytes.split_last_chunk()?;
        let (body, version) = summed.split_last_chunk()?;
        let dialect = Dialect::of_version(u16::from_le_bytes(*version).into())?;
        // Zero stands for no checksum, as in the payloads of an atomic slot migration.
        let stated = u64::from_le_bytes(*checksum);
        (stated == 0 || stated == CRC.checksum(summed)).then_some(Self { body, dialect })
    }

    /// Gives each part of the value to `sink`.
    pub fn value<E: From<Error>>(
        self,
        mut sink: impl FnMut(Kind, Part) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut input = Input::new(self.body);
        let tag = input.byte()?;
        let module = value::module_id(&mut input, tag)?;
        let Some(encoding) = Encoding::of(tag, module, self.dialect) else {
            let cause = Cause::Unsupported(value::describe(tag, module));
            return Err(Error { offset: 0, cause }.into());
        };
        encoding.read(&mut input, &mut |part| sink(encoding.kind, part))
    }

    /// Gives the source of each library of functions to `sink`.
    pub fn libraries<E: From<Error>>(
        self,
        mut sink: impl FnMut(Bytes) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut input = Input::new(self.body);
        while input.offset() < self.body.len() as u64 {
            match input.byte()? {
                opcode::FUNCTION => sink(input.string()?)?,
                opcode::FUNCTION_PRERELEASE => {
                    return Err(input.unsupported("a prerelease's function format").into());
                }
                _ => return Err(input.damaged("something other than a function is in it").into()),
            }
        }
        Ok(())
    }
}

/// The payload of FUNCTION DUMP, from the source of each library.
pub fn of_libraries(sources: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<u8> {
    let mut writer = Writer::payload(Vec::new());
    let written = sources.into_iter().try_for_each(|source| writer.library(source.as_ref()));
    // Writing to a vector cannot fail.
    written.and_then(|()| writer.finish()).unwrap_or_default()
}
