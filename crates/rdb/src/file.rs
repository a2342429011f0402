//! Reads an RDB file, an item at a time.

use std::io::BufRead;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use crate::format::{Dialect, FIRST_VERSION_WITH_CHECKSUM, opcode, tag};
use crate::input::Input;
use crate::module::{self, ModuleId};
use crate::value::{self, Encoding};
use crate::{Cause, Error, Kind, Part};

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    /// A name and a value, which Redis skips if it does not know the name.
    Aux(Bytes, Bytes),
    /// The source of a library of functions.
    Library(Bytes),
    /// Data that the module of this name keeps beside its keys has been skipped.
    ModuleData(String),
    /// Its value comes from [`FileReader::value`].
    Key(Key),
    /// A module's key that has no [`Kind`] has been skipped. Without [`FileReader::skip_module_keys`]
    /// it is an error.
    ModuleKey { db: u64, name: Bytes, module: String },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Key {
    pub db: u64,
    pub name: Bytes,
    pub kind: Kind,
    pub expires_at: Option<u64>,
}

/// Nothing that it yields is known to be sound until it has reached the checksum at the end.
pub struct FileReader<R> {
    input: Input<R>,
    version: u32,
    dialect: Dialect,
    db: u64,
    /// The last key's value, until it has been read.
    unread: Option<Encoding>,
    skips_module_keys: bool,
}

impl<R: BufRead> FileReader<R> {
    pub fn open(source: R) -> Result<Self, Error> {
        let mut input = Input::new(source);
        let header: [u8; 9] = input.array()?;
        let digits = header.strip_prefix(b"REDIS").or(header.strip_prefix(b"VALKEY"));
        let version = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
        let at_start = |cause| Error { offset: 0, cause };
        let version =
            version.ok_or(at_start(Cause::Damaged("it does not start as an RDB file")))?;
        let dialect = Dialect::of_version(version).ok_or(at_start(Cause::Version(version)))?;
        Ok(Self { input, version, dialect, db: 0, unread: None, skips_module_keys: false })
    }

    pub fn skip_module_keys(&mut self) {
        self.skips_module_keys = true;
    }

    /// How many bytes have been read.
    pub fn offset(&self) -> u64 {
        self.input.offset()
    }

    /// The next item, or `None` once the file has ended well. The source is then just past it.
    pub fn item(&mut self) -> Result<Option<Item>, Error> {
        self.value(|_| Ok::<_, Error>(()))?;
        let (input, mut expires_at) = (&mut self.input, None);
        let item = loop {
            match input.byte()? {
                opcode::END => return self.check_sum().map(|()| None),
                opcode::SELECT => self.db = input.length()?,
                opcode::EXPIRY_MS => expires_at = input.time()?,
                opcode::EXPIRY_SECONDS => {
                    expires_at = Some(u64::from(u32::from_le_bytes(input.array()?)) * 1000);
                }
                opcode::FREQUENCY => drop(input.byte()?),
                opcode::IDLE => skip_lengths(input, 1)?,
                opcode::RESIZE => skip_lengths(input, 2)?,
                opcode::SLOT_INFO => skip_lengths(input, 3)?,
                opcode::AUX => break Item::Aux(input.string()?, input.string()?),
                opcode::FUNCTION => break Item::Library(input.string()?),
                opcode::FUNCTION_PRERELEASE => {
                    return Err(input.unsupported("the function format of Redis 7.0's prereleases"));
                }
                opcode::MODULE_AUX => {
                    let id = ModuleId(input.length()?);
                    module::skip(input)?;
                    break Item::ModuleData(id.to_string());
                }
                tag => break self.key(tag, expires_at)?,
            }
        };
        Ok(Some(item))
    }

    /// Gives each part of the last key's value to `sink`. An empty collection has none.
    pub fn value<E: From<Error>>(
        &mut self,
        mut sink: impl FnMut(Part) -> Result<(), E>,
    ) -> Result<(), E> {
        self.unread.take().map_or(Ok(()), |encoding| encoding.read(&mut self.input, &mut sink))
    }

    /// [`Self::value`], but damage that is confined to the value is returned, and the file can be read
    /// on. `sink` gets no part from the damage on.
    pub fn value_or_flaw<E: From<Error>>(
        &mut self,
        mut sink: impl FnMut(Part) -> Result<(), E>,
    ) -> Result<Option<&'static str>, E> {
        let flaw = Arc::new(OnceLock::new());
        self.input.first_flaw = Some(flaw.clone());
        let read = self.value(|part| if flaw.get().is_none() { sink(part) } else { Ok(()) });
        self.input.first_flaw = None;
        read.map(|()| flaw.get().copied())
    }

    fn key(&mut self, tag: u8, expires_at: Option<u64>) -> Result<Item, Error> {
        let (offset, db) = (self.offset() - 1, self.db);
        let refusal = |what| Error { offset, cause: Cause::Unsupported(what) };
        let is_module = matches!(tag, tag::MODULE | tag::MODULE_PRERELEASE);
        if !is_module && Encoding::of(tag, None, self.dialect).is_none() {
            return Err(refusal(value::describe(tag, None)));
        }
        let name = self.input.string()?;
        let module = value::module_id(&mut self.input, tag)?;
        self.unread = Encoding::of(tag, module, self.dialect);
        match (self.unread, module) {
            (Some(Encoding { kind, .. }), _) => Ok(Item::Key(Key { db, name, kind, expires_at })),
            (None, Some(id)) if tag == tag::MODULE && self.skips_module_keys => {
                module::skip(&mut self.input)?;
                Ok(Item::ModuleKey { db, name, module: id.to_string() })
            }
            (None, _) => {
                let what = value::describe(tag, module);
                Err(refusal(format!("{what}, in key \"{}\",", crate::excerpt(&name))))
            }
        }
    }

    fn check_sum(&mut self) -> Result<(), Error> {
        let (computed, mismatch) = (self.input.checksum(), self.input.error(Cause::Checksum));
        if self.version < FIRST_VERSION_WITH_CHECKSUM {
            return Ok(());
        }
        // Redis writes zero under `rdbchecksum no`.
        let stated = u64::from_le_bytes(self.input.array()?);
        if stated == 0 || stated == computed { Ok(()) } else { Err(mismatch) }
    }
}

fn skip_lengths(input: &mut Input<impl BufRead>, count: usize) -> Result<(), Error> {
    (0..count).try_for_each(|_| input.length().map(drop))
}
