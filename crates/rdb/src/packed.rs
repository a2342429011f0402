//! Collections that are packed into one string: listpacks, and the ziplists, intsets and zipmaps
//! of older versions.

use bytes::{Buf, Bytes};

use crate::input::digits;
use crate::listpack;

const END: u8 = 0xff;
/// A header's count when there are too many to say.
const UNCOUNTED: u16 = u16::MAX;

pub enum Atom {
    Int(i64),
    Text(Bytes),
}

#[derive(Clone, Copy)]
pub enum Packing {
    Listpack,
    Ziplist,
    Intset,
    Zipmap,
}

impl Packing {
    pub fn damage(self) -> &'static str {
        match self {
            Self::Listpack => "a listpack is malformed",
            Self::Ziplist => "a ziplist is malformed",
            Self::Intset => "an intset is malformed",
            Self::Zipmap => "a zipmap is malformed",
        }
    }
}

/// A cursor over a packed collection. `None` from any method means damage.
pub struct Packed {
    packing: Packing,
    rest: Bytes,
    /// How many atoms the header announces, if it does.
    count: Option<u64>,
    taken: u64,
    /// The size of an intset's members.
    width: usize,
}

impl Packed {
    pub fn open(packing: Packing, mut rest: Bytes) -> Option<Self> {
        let (size, mut width) = (rest.len(), 0);
        let count = match packing {
            Packing::Listpack | Packing::Ziplist => {
                (rest.try_get_u32_le().ok()? as usize == size).then_some(())?;
                if matches!(packing, Packing::Ziplist) {
                    let _last_entry = rest.try_get_u32_le().ok()?;
                }
                Some(rest.try_get_u16_le().ok()?).filter(|n| *n != UNCOUNTED).map(u64::from)
            }
            Packing::Intset => {
                width = rest.try_get_u32_le().ok().filter(|n| matches!(n, 2 | 4 | 8))? as usize;
                Some(rest.try_get_u32_le().ok()?.into())
            }
            Packing::Zipmap => {
                Some(rest.try_get_u8().ok()?).filter(|n| *n < 254).map(|n| 2 * u64::from(n))
            }
        };
        if !matches!(packing, Packing::Intset) {
            (*rest.last()? == END).then(|| rest.truncate(rest.len() - 1))?;
        }
        Some(Self { packing, rest, count, taken: 0, width })
    }

    pub fn has_more(&self) -> Option<bool> {
        let has_more = !self.rest.is_empty();
        (has_more || self.count.is_none_or(|count| count == self.taken)).then_some(has_more)
    }

    pub fn bytes(&mut self) -> Option<Bytes> {
        self.atom().map(|atom| match atom {
            Atom::Int(value) => digits(value),
            Atom::Text(text) => text,
        })
    }

    pub fn int(&mut self) -> Option<i64> {
        match self.atom()? {
            Atom::Int(value) => Some(value),
            Atom::Text(text) => rutile_resp::parse_int(&text),
        }
    }

    pub fn score(&mut self) -> Option<f64> {
        match self.atom()? {
            Atom::Int(value) => Some(value as f64),
            Atom::Text(text) => parse_score(&text),
        }
    }

    fn atom(&mut self) -> Option<Atom> {
        self.taken += 1;
        match self.packing {
            Packing::Listpack => listpack::take(&mut self.rest),
            Packing::Ziplist => take_from_ziplist(&mut self.rest),
            Packing::Intset => int(&mut self.rest, self.width),
            Packing::Zipmap => take_from_zipmap(&mut self.rest, self.taken.is_multiple_of(2)),
        }
    }
}

pub fn parse_score(text: &[u8]) -> Option<f64> {
    str::from_utf8(text).ok()?.parse().ok().filter(|score: &f64| !score.is_nan())
}

pub fn text(rest: &mut Bytes, len: usize) -> Option<Atom> {
    (len <= rest.len()).then(|| Atom::Text(rest.split_to(len)))
}

/// A signed, little-endian integer of 1 to 8 bytes.
pub fn int(rest: &mut Bytes, width: usize) -> Option<Atom> {
    let unused_bits = 64 - 8 * width;
    Some(Atom::Int((rest.try_get_uint_le(width).ok()? << unused_bits) as i64 >> unused_bits))
}

/// A length in one byte, or in four after the byte 254.
fn short_or_long(rest: &mut Bytes) -> Option<usize> {
    match rest.try_get_u8().ok()? {
        END => None,
        254 => Some(rest.try_get_u32_le().ok()? as usize),
        short => Some(short.into()),
    }
}

fn take_from_ziplist(rest: &mut Bytes) -> Option<Atom> {
    let _previous_size = short_or_long(rest)?;
    let first = rest.try_get_u8().ok()?;
    let len = match first {
        0x00..0x40 => first.into(),
        0x40..0x80 => usize::from(first & 0x3f) << 8 | usize::from(rest.try_get_u8().ok()?),
        0x80..0xc0 => rest.try_get_u32().ok()? as usize,
        0xfe => return int(rest, 1),
        0xc0 => return int(rest, 2),
        0xf0 => return int(rest, 3),
        0xd0 => return int(rest, 4),
        0xe0 => return int(rest, 8),
        0xf1..=0xfd => return Some(Atom::Int((first - 0xf1).into())),
        _ => return None,
    };
    text(rest, len)
}

fn take_from_zipmap(rest: &mut Bytes, is_value: bool) -> Option<Atom> {
    let len = short_or_long(rest)?;
    let padding = if is_value { rest.try_get_u8().ok()? } else { 0 };
    let atom = text(rest, len)?;
    text(rest, padding.into()).map(|_| atom)
}
