//! Reads an RDB file, an item at a time.

use std::io::BufRead;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use crate::format::{Dialect, FIRST_VERSION_WITH_CHECKSUM, opcode, tag};
use crate::input::Input;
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
    /// A module's key has been skipped. Without [`FileReader::skip_module_keys`] it is an error.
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
                opcode::MODULE_AUX => break Item::ModuleData(skip_module_data(input)?),
                tag::MODULE if self.skips_module_keys => {
                    let name = input.string()?;
                    break Item::ModuleKey { db: self.db, name, module: skip_module_data(input)? };
                }
                tag => break Item::Key(self.key(tag, expires_at)?),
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

    fn key(&mut self, tag: u8, expires_at: Option<u64>) -> Result<Key, Error> {
        if let Some(encoding) = Encoding::of(tag, self.dialect) {
            self.unread = Some(encoding);
            let name = self.input.string()?;
            return Ok(Key { db: self.db, name, kind: encoding.kind, expires_at });
        }
        let (offset, mut place) = (self.offset() - 1, String::new());
        if matches!(tag, tag::MODULE | tag::MODULE_PRERELEASE) {
            let name = self.input.string()?;
            place = format!(", in key \"{}\",", crate::excerpt(&name));
        }
        let what = value::describe(&mut self.input, tag);
        Err(Error { offset, cause: Cause::Unsupported(what + &place) })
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

/// Each of a module's items says what it is, so that others can step over them.
fn skip_module_data(input: &mut Input<impl BufRead>) -> Result<String, Error> {
    let name = value::module_name(input.length()?);
    loop {
        match input.length()? {
            0 => return Ok(name),
            1 | 2 => skip_lengths(input, 1)?,
            3 => drop(input.array::<4>()?),
            4 => drop(input.array::<8>()?),
            5 => input.chunks(|_| Ok::<_, Error>(()))?,
            _ => return Err(input.damaged("a module's data is malformed")),
        }
    }
}
