//! Reads a value in any of its encodings.

use std::io::BufRead;

use crate::format::{Dialect, MAX_FIELD_EXPIRY, tag};
use crate::input::Input;
use crate::module::{self, ModuleId};
use crate::packed::{Packed, Packing, parse_score};
use crate::{Error, Kind, ModulePart, Part, array, stream};

pub type Sink<'a, E> = &'a mut dyn FnMut(Part) -> Result<(), E>;

/// How a value is laid out.
#[derive(Clone, Copy)]
pub struct Encoding {
    pub kind: Kind,
    shape: Shape,
}

#[derive(Clone, Copy)]
enum Shape {
    String,
    /// A count, then each member.
    Plain,
    TextScores,
    Packed(Packing),
    Ziplists,
    /// Each node is a listpack, or one long element.
    Listpacks,
    /// Each field has its expiry before it, counted from the first if that is given.
    ExpiryFirst {
        has_base: bool,
    },
    ExpiryLast,
    ExpiringListpack {
        has_base: bool,
    },
    Array,
    Stream {
        version: u8,
    },
    Module {
        version: u16,
    },
}

impl Encoding {
    /// `module` is the [id](module_id) that has been read from the start of the value.
    pub fn of(tag: u8, module: Option<ModuleId>, dialect: Dialect) -> Option<Self> {
        use Kind::{Hash, List, Set, SortedSet, Stream};
        let (kind, shape) = match tag {
            tag::VALKEY_EXPIRING_HASH if dialect == Dialect::Valkey => (Hash, Shape::ExpiryLast),
            tag::VALKEY_EXPIRING_HASH.. if dialect == Dialect::Valkey => return None,
            tag::STRING => (Kind::String, Shape::String),
            tag::LIST => (List, Shape::Plain),
            tag::LIST_ZIPLIST => (List, Shape::Packed(Packing::Ziplist)),
            tag::LIST_OF_ZIPLISTS => (List, Shape::Ziplists),
            tag::LIST_OF_LISTPACKS => (List, Shape::Listpacks),
            tag::SET => (Set, Shape::Plain),
            tag::SET_INTSET => (Set, Shape::Packed(Packing::Intset)),
            tag::SET_LISTPACK => (Set, Shape::Packed(Packing::Listpack)),
            tag::ZSET => (SortedSet, Shape::Plain),
            tag::ZSET_TEXT_SCORES => (SortedSet, Shape::TextScores),
            tag::ZSET_ZIPLIST => (SortedSet, Shape::Packed(Packing::Ziplist)),
            tag::ZSET_LISTPACK => (SortedSet, Shape::Packed(Packing::Listpack)),
            tag::HASH => (Hash, Shape::Plain),
            tag::HASH_ZIPMAP => (Hash, Shape::Packed(Packing::Zipmap)),
            tag::HASH_ZIPLIST => (Hash, Shape::Packed(Packing::Ziplist)),
            tag::HASH_LISTPACK => (Hash, Shape::Packed(Packing::Listpack)),
            tag::EXPIRING_HASH => (Hash, Shape::ExpiryFirst { has_base: true }),
            tag::EXPIRING_HASH_PRERELEASE => (Hash, Shape::ExpiryFirst { has_base: false }),
            tag::EXPIRING_HASH_LISTPACK => (Hash, Shape::ExpiringListpack { has_base: true }),
            tag::EXPIRING_HASH_LISTPACK_PRERELEASE => {
                (Hash, Shape::ExpiringListpack { has_base: false })
            }
            tag::MODULE => (module?.kind()?, Shape::Module { version: module?.version() }),
            tag::ARRAY => (Kind::Array, Shape::Array),
            tag::STREAM_1 => (Stream, Shape::Stream { version: 1 }),
            tag::STREAM_2 => (Stream, Shape::Stream { version: 2 }),
            tag::STREAM_3 => (Stream, Shape::Stream { version: 3 }),
            tag::STREAM_4 => (Stream, Shape::Stream { version: 4 }),
            tag::STREAM_5 => (Stream, Shape::Stream { version: 5 }),
            _ => return None,
        };
        Some(Self { kind, shape })
    }

    pub fn read<E: From<Error>>(
        self,
        input: &mut Input<impl BufRead>,
        sink: Sink<E>,
    ) -> Result<(), E> {
        let mut base = None;
        match self.shape {
            Shape::String => return input.chunks(|chunk| sink(Part::Chunk(chunk))),
            Shape::Stream { version } => return stream::read(input, version, sink),
            Shape::Array => return array::read(input, sink),
            Shape::Module { version } => {
                sink(Part::Module(ModulePart::Version(version)))?;
                return module::read(input, |part| sink(Part::Module(part)));
            }
            Shape::Packed(packing) => return self.unpack(input, packing, sink),
            Shape::ExpiringListpack { has_base } => {
                has_base.then(|| input.time()).transpose()?;
                return self.unpack(input, Packing::Listpack, sink);
            }
            Shape::ExpiryFirst { has_base: true } => base = input.time()?,
            _ => {}
        }
        for _ in 0..input.length()? {
            match self.shape {
                Shape::Ziplists => self.unpack(input, Packing::Ziplist, sink)?,
                Shape::Listpacks => match input.length()? {
                    1 => sink(Part::Member(input.string()?))?,
                    2 => self.unpack(input, Packing::Listpack, sink)?,
                    _ => return Err(input.damaged("a list has a node of an unknown kind").into()),
                },
                _ => sink(self.member(input, base)?)?,
            }
        }
        Ok(())
    }

    fn member(self, input: &mut Input<impl BufRead>, base: Option<u64>) -> Result<Part, Error> {
        let mut expires_at = None;
        if let Shape::ExpiryFirst { .. } = self.shape {
            let after_base = input.length()?.checked_sub(1);
            expires_at = after_base.map(|time| time.saturating_add(base.unwrap_or(1)));
        }
        let name = input.string()?;
        match self.kind {
            Kind::SortedSet => {
                let score = match self.shape {
                    Shape::TextScores => text_score(input)?,
                    _ => Some(f64::from_le_bytes(input.array()?)).filter(|score| !score.is_nan()),
                };
                if score.is_none() {
                    input.flaw("a score is not a number")?;
                }
                Ok(Part::Scored(name, score.unwrap_or_default()))
            }
            Kind::Hash => {
                let value = input.string()?;
                if let Shape::ExpiryLast = self.shape {
                    // Valkey allows later times than Redis, which are all millennia away.
                    expires_at = input.time()?.map(|time| time.min(MAX_FIELD_EXPIRY));
                }
                if expires_at > Some(MAX_FIELD_EXPIRY) {
                    input.flaw("a field's expiry time is out of range")?;
                }
                Ok(Part::Field { name, value, expires_at })
            }
            _ => Ok(Part::Member(name)),
        }
    }

    fn unpack<E: From<Error>>(
        self,
        input: &mut Input<impl BufRead>,
        packing: Packing,
        sink: Sink<E>,
    ) -> Result<(), E> {
        let Some(mut packed) = Packed::open(packing, input.node()?) else {
            return Ok(input.flaw(packing.damage())?);
        };
        while let more @ (Some(true) | None) = packed.has_more() {
            match more.and_then(|_| self.packed_member(&mut packed)) {
                Some(part) => sink(part)?,
                None => return Ok(input.flaw(packing.damage())?),
            }
        }
        Ok(())
    }

    fn packed_member(self, packed: &mut Packed) -> Option<Part> {
        let name = packed.bytes()?;
        Some(match self.kind {
            Kind::SortedSet => Part::Scored(name, packed.score()?),
            Kind::Hash => {
                let (value, mut time) = (packed.bytes()?, 0);
                if let Shape::ExpiringListpack { .. } = self.shape {
                    time = packed.int()?.try_into().ok().filter(|at| *at <= MAX_FIELD_EXPIRY)?;
                }
                Part::Field { name, value, expires_at: (time != 0).then_some(time) }
            }
            _ => Part::Member(name),
        })
    }
}

fn text_score(input: &mut Input<impl BufRead>) -> Result<Option<f64>, Error> {
    Ok(match input.byte()? {
        253 => None,
        254 => Some(f64::INFINITY),
        255 => Some(f64::NEG_INFINITY),
        len => {
            let mut text = Vec::new();
            input.append(len.into(), &mut text)?;
            parse_score(&text)
        }
    })
}

/// Names a type that has no [`Encoding`]. `module` is the id that a module's value starts with.
pub fn describe(tag: u8, module: Option<ModuleId>) -> String {
    match module {
        Some(id) => format!("the module type {id}"),
        None => format!("type {tag}, which is damage or else from a later release,"),
    }
}

/// Reads the id at the start of a value, if `tag` says that it is a module's.
pub fn module_id(input: &mut Input<impl BufRead>, tag: u8) -> Result<Option<ModuleId>, Error> {
    let is_module = matches!(tag, tag::MODULE | tag::MODULE_PRERELEASE);
    is_module.then(|| input.length().map(ModuleId)).transpose()
}
