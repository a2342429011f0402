//! The bytes of one JSON value.
//!
//! Every value states its own length, so a reader steps over what it does not want, and allocates
//! nothing. A value is *inline*, or else a short reference to a long string or to a paged container.

use bytes::Bytes;
use rutile_txn::{Error, Result};

use super::number::{Number, Packing};
use crate::encoding::codec::{Put, Reader};
use crate::encoding::meta::Object;

/// The most arrays and objects that may lie inside each other, as in Redis.
pub const MAX_DEPTH: usize = 127;

/// Parsing or writing this many bytes of values counts as one unit of work.
pub const BYTES_PER_WORK: usize = 256;

pub(super) const DAMAGED: Error = Error::Corrupt("a JSON document is inconsistent");

const NULL: u8 = 0;
const FALSE: u8 = 1;
const TRUE: u8 = 2;
const INTEGER: u8 = 3;
const UNSIGNED: u8 = 4;
const FLOAT_32: u8 = 5;
const FLOAT_64: u8 = 6;
const STRING: u8 = 7;
const LONG_STRING: u8 = 8;
const OBJECT: u8 = 9;
const PAGED_OBJECT: u8 = 10;
const PAGED_ARRAY: u8 = 11;
/// An inline array's tag is this plus its packing.
const ARRAY: u8 = 16;

/// What a value is, as far as that takes no read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Null,
    Bool(bool),
    Number(Number),
    String { bytes: u64 },
    Array,
    Object,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Collection {
    Array(Packing),
    Object,
}

/// A decoded value.
#[derive(Clone, Copy)]
pub(super) enum View<'a> {
    Null,
    Bool(bool),
    Number(Number),
    String(&'a [u8]),
    /// The id and the length of a blob.
    LongString(Object),
    /// In an object, each member is a sized name and then a value.
    Inline {
        collection: Collection,
        len: u64,
        members: &'a [u8],
    },
    Paged {
        is_object: bool,
        number: u64,
    },
}

impl<'a> View<'a> {
    pub fn read(reader: &mut Reader<'a>) -> Result<Self> {
        let float = |value| Number::of_float(value).map(Self::Number).ok_or(DAMAGED);
        Ok(match reader.byte()? {
            NULL => Self::Null,
            tag @ (FALSE | TRUE) => Self::Bool(tag == TRUE),
            INTEGER => Self::Number(Number::Integer(reader.signed()?)),
            UNSIGNED => Self::Number(reader.number()?.into()),
            FLOAT_32 => float(f32::from_be_bytes(reader.array()?).into())?,
            FLOAT_64 => float(f64::from_be_bytes(reader.array()?))?,
            STRING => Self::String(reader.sized()?),
            LONG_STRING => Self::LongString(Object::decode(reader)?),
            tag @ (PAGED_OBJECT | PAGED_ARRAY) => {
                Self::Paged { is_object: tag == PAGED_OBJECT, number: reader.count()? }
            }
            tag => {
                let collection = Collection::of_tag(tag)?;
                let (len, members) = (reader.count()?, reader.sized()?);
                if len > members.len() as u64 {
                    return Err(DAMAGED);
                }
                Self::Inline { collection, len, members }
            }
        })
    }

    pub fn write(self, out: &mut Vec<u8>) {
        match self {
            Self::Null => out.byte(NULL),
            Self::Bool(truth) => out.byte(if truth { TRUE } else { FALSE }),
            Self::Number(Number::Integer(value)) => {
                out.byte(INTEGER);
                out.signed(value);
            }
            Self::Number(Number::Unsigned(value)) => {
                out.byte(UNSIGNED);
                out.number(value);
            }
            Self::Number(Number::Float(value)) if f64::from(value as f32) == value => {
                out.byte(FLOAT_32);
                out.raw(&(value as f32).to_be_bytes());
            }
            Self::Number(Number::Float(value)) => {
                out.byte(FLOAT_64);
                out.raw(&value.to_be_bytes());
            }
            Self::String(text) => {
                out.byte(STRING);
                out.sized(text);
            }
            Self::LongString(blob) => {
                out.byte(LONG_STRING);
                blob.encode(out);
            }
            Self::Inline { collection, len, members } => {
                collection.write_header(len, members.len(), out);
                out.raw(members);
            }
            Self::Paged { is_object, number } => {
                out.byte(if is_object { PAGED_OBJECT } else { PAGED_ARRAY });
                out.number(number);
            }
        }
    }

    pub fn number(self) -> Option<Number> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }
}

impl Collection {
    pub fn of_tag(tag: u8) -> Result<Self> {
        let packing = tag.checked_sub(ARRAY).and_then(|at| Packing::ALL.get(usize::from(at)));
        match packing {
            Some(packing) => Ok(Self::Array(*packing)),
            None => (tag == OBJECT).then_some(Self::Object).ok_or(DAMAGED),
        }
    }

    pub fn tag(self) -> u8 {
        match self {
            Self::Array(packing) => ARRAY + packing as u8,
            Self::Object => OBJECT,
        }
    }

    /// Writes what comes before an inline container's members.
    pub fn write_header(self, len: u64, member_bytes: usize, out: &mut impl Put) {
        out.byte(self.tag());
        out.number(len);
        out.number(member_bytes as u64);
    }

    /// Reads a member's name, which is empty in an array, and its value's bytes.
    pub fn read_member<'a>(self, reader: &mut Reader<'a>) -> Result<(&'a [u8], &'a [u8])> {
        let name = if self == Self::Object { reader.sized()? } else { &[] };
        let start = reader.0;
        View::read(reader)?;
        Ok((name, &start[..start.len() - reader.0.len()]))
    }

    pub fn write_member(self, name: &[u8], value: &[u8], out: &mut Vec<u8>) {
        if self == Self::Object {
            out.sized(name);
        }
        out.raw(value);
    }
}

/// One encoded value. One that was read from a document is valid only until that document changes.
#[derive(Clone, PartialEq, Eq)]
pub struct Node(pub(super) Bytes);

impl Node {
    pub const NULL: Self = Self(Bytes::from_static(&[NULL]));
    pub const EMPTY_ARRAY: Self = Self(Bytes::from_static(&[ARRAY, 0, 0]));
    pub const EMPTY_OBJECT: Self = Self(Bytes::from_static(&[OBJECT, 0, 0]));

    pub(super) fn of(view: View) -> Self {
        let mut bytes = Vec::new();
        view.write(&mut bytes);
        Self(bytes.into())
    }

    pub fn of_bool(truth: bool) -> Self {
        Self::of(View::Bool(truth))
    }

    pub fn of_number(number: Number) -> Self {
        Self::of(View::Number(number))
    }

    pub fn of_string(text: &str) -> Self {
        Self::of(View::String(text.as_bytes()))
    }

    /// This cannot fail, since a node's bytes were decoded to find their end.
    pub(super) fn view(&self) -> View<'_> {
        View::read(&mut Reader(&self.0)).unwrap_or(View::Null)
    }

    pub fn kind(&self) -> Type {
        match self.view() {
            View::Null => Type::Null,
            View::Bool(truth) => Type::Bool(truth),
            View::Number(number) => Type::Number(number),
            View::String(text) => Type::String { bytes: text.len() as u64 },
            View::LongString(blob) => Type::String { bytes: blob.len },
            View::Inline { collection: Collection::Object, .. }
            | View::Paged { is_object: true, .. } => Type::Object,
            View::Inline { .. } | View::Paged { .. } => Type::Array,
        }
    }

    /// Whether it is an array or an object with no members. Such a one is never paged.
    pub fn is_empty_container(&self) -> bool {
        matches!(self.view(), View::Inline { len: 0, .. })
    }

    /// About the work of going through a value that has been parsed.
    pub fn work(&self) -> u64 {
        (self.0.len() / BYTES_PER_WORK) as u64
    }

    /// Whether a value that has been parsed stays within [`MAX_DEPTH`] inside this many containers.
    pub fn fits_at(&self, depth: usize) -> bool {
        MAX_DEPTH.checked_sub(depth).is_some_and(|room| nests_at_most(&self.0, room))
    }
}

fn nests_at_most(value: &[u8], room: usize) -> bool {
    let Ok(View::Inline { collection, members, .. }) = View::read(&mut Reader(value)) else {
        return true;
    };
    let mut reader = Reader(members);
    let mut members = std::iter::from_fn(|| collection.read_member(&mut reader).ok());
    room > 0 && members.all(|(_, member)| nests_at_most(member, room - 1))
}
