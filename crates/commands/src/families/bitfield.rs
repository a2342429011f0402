//! BITFIELD: integers of 1 to 64 bits at any offset in a string.

use std::ops::Range;

use rutile_data::Str;
use rutile_resp::parse_int;

use super::bitmap::{BAD_OFFSET, bit_offset, bytes_of};
use super::prelude::*;
use crate::command::KeyUse;

/// The chunks of this many steps are fetched in one round trip.
const STEPS_PER_FETCH: usize = 256;

#[derive(Clone, Copy)]
struct Field {
    is_signed: bool,
    width: u32,
    offset: u64,
}

impl Field {
    fn parse(args: &mut Args) -> Result<Self> {
        let kind = args.bytes()?.split_first().map(|(sign, width)| (*sign, parse_int(width)));
        let (is_signed, width) = match kind {
            Some((b'i', Some(width @ 1..=64))) => (true, width as u32),
            Some((b'u', Some(width @ 1..=63))) => (false, width as u32),
            _ => {
                return Err(Error::other(
                    "Invalid bitfield type. Use something like i16 u8. Note that u64 is not supported but i64 is.",
                ));
            }
        };
        let offset = match &args.bytes()?[..] {
            [b'#', index @ ..] => bit_offset(index, width.into())?,
            offset => bit_offset(offset, 1)?,
        };
        Ok(Self { is_signed, width, offset })
    }

    fn bits(self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.width)
    }

    fn bytes(self) -> Range<usize> {
        bytes_of(&self.bits())
    }

    /// The least and the greatest value.
    fn limits(self) -> (i128, i128) {
        let least = if self.is_signed { -(1 << (self.width - 1)) } else { 0 };
        (least, least + (1 << self.width) - 1)
    }

    /// The value that has the same low bits as `value`.
    fn wrap(self, value: i128) -> i64 {
        let least = self.limits().0;
        (((value - least) & ((1 << self.width) - 1)) + least) as i64
    }

    /// Where the field's lowest bit is in a window.
    fn shift(self) -> u32 {
        u128::BITS - (self.offset % 8) as u32 - self.width
    }

    /// The field's bytes, at the top of a number that is wide enough for any nine.
    fn window(self, call: &mut Call, string: &Str) -> Result<u128> {
        let (stored, mut bytes) = (string.read(call.txn, self.bytes())?, [0; 16]);
        bytes[..stored.len()].copy_from_slice(&stored);
        Ok(u128::from_be_bytes(bytes))
    }

    fn get(self, window: u128) -> i64 {
        self.wrap(((window >> self.shift()) as u64).into())
    }

    fn with(self, window: u128, value: i64) -> u128 {
        let mask = ((1u128 << self.width) - 1) << self.shift();
        (window & !mask) | (((value as u128) << self.shift()) & mask)
    }

    /// The number that Redis takes SET's argument for. It has the same low bits, but some
    /// negative arguments count as too high: all for an unsigned field, and for a signed one
    /// those whose distance from its greatest value overflows.
    fn intended(self, value: i64) -> i128 {
        let is_high = match self.is_signed {
            true => self.width < 64 && self.limits().1 - i128::from(value) > i128::from(i64::MAX),
            false => true,
        };
        if is_high { (value as u64).into() } else { value.into() }
    }
}

#[derive(Clone, Copy)]
enum Overflow {
    Wrap,
    Saturate,
    Fail,
}

impl Overflow {
    fn parse(args: &mut Args) -> Result<Self> {
        match args.word().as_deref() {
            Some(b"wrap") => Ok(Self::Wrap),
            Some(b"sat") => Ok(Self::Saturate),
            Some(b"fail") => Ok(Self::Fail),
            _ => Err(Error::other("Invalid OVERFLOW type specified")),
        }
    }

    fn fit(self, value: i128, field: Field) -> Option<i64> {
        let (least, greatest) = field.limits();
        match self {
            Self::Wrap => Some(field.wrap(value)),
            Self::Saturate => Some(value.clamp(least, greatest) as i64),
            Self::Fail => (least..=greatest).contains(&value).then_some(value as i64),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Get,
    Set(i64),
    Add(i64),
}

struct Step {
    field: Field,
    action: Action,
    overflow: Overflow,
}

fn parse(args: &mut Args) -> Result<Vec<Step>> {
    let (mut steps, mut overflow) = (Vec::new(), Overflow::Wrap);
    while let Some(word) = args.word() {
        let (field, action) = match (&*word, args.len()) {
            (b"get", 2..) => (Field::parse(args)?, Action::Get),
            (b"set", 3..) => (Field::parse(args)?, Action::Set(args.int()?)),
            (b"incrby", 3..) => (Field::parse(args)?, Action::Add(args.int()?)),
            (b"overflow", 1..) => {
                overflow = Overflow::parse(args)?;
                continue;
            }
            _ => return Err(Error::SYNTAX),
        };
        steps.push(Step { field, action, overflow });
    }
    Ok(steps)
}

/// The end of the last bit that any step writes.
fn written_end(steps: &[Step]) -> Option<u64> {
    let writes = steps.iter().filter(|step| step.action != Action::Get);
    writes.map(|step| step.field.bits().end).max()
}

/// BITFIELD only reads if it is made of GET and OVERFLOW alone.
pub fn bitfield_usage(words: &[Bytes]) -> KeyUse {
    let mut rest = words.get(2..).unwrap_or_default();
    loop {
        rest = match rest {
            [] => return READ,
            [word, _, _, rest @ ..] if word.eq_ignore_ascii_case(b"get") => rest,
            [word, _, rest @ ..] if word.eq_ignore_ascii_case(b"overflow") => rest,
            _ => return READ_UPDATE,
        };
    }
}

pub fn bitfield(call: &mut Call, args: &mut Args) -> Result<Reply> {
    run(call, args.bytes()?, &parse(args)?)
}

pub fn bitfield_ro(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, steps) = (args.bytes()?, parse(args)?);
    if written_end(&steps).is_some() {
        return Err(Error::other("BITFIELD_RO only supports the GET subcommand"));
    }
    run(call, key, &steps)
}

fn run(call: &mut Call, key: &Bytes, steps: &[Step]) -> Result<Reply> {
    let end = written_end(steps);
    if end > Some(call.max_bulk_bytes() as u64 * 8) {
        return Err(BAD_OFFSET);
    }
    let mut string = call.reading(end.is_none(), |call| call.string(key))?;
    let needed_len = end.map_or(0, |end| end.div_ceil(8) as usize);
    let (grows, mut changed) = (string.len() < needed_len, false);
    let mut replies = Vec::with_capacity(steps.len());
    for batch in steps.chunks(STEPS_PER_FETCH) {
        call.txn.charge(batch.len() as u64)?;
        Str::prefetch(call.txn, batch.iter().map(|step| (&string, step.field.bytes())))?;
        for &Step { field, action, overflow } in batch {
            let window = field.window(call, &string)?;
            let old = field.get(window);
            let new = match action {
                Action::Get => None,
                Action::Set(value) => overflow.fit(field.intended(value), field),
                Action::Add(amount) => overflow.fit(i128::from(old) + i128::from(amount), field),
            };
            if let Some(new) = new.filter(|new| *new != old) {
                let (place, bytes) = (field.bytes(), field.with(window, new).to_be_bytes());
                string.write(call.txn, place.start, &bytes[..place.len()])?;
            }
            changed |= new.is_some_and(|new| grows || new != old);
            replies.push(match action {
                Action::Get => Some(old),
                Action::Set(_) => new.and(Some(old)),
                Action::Add(_) => new,
            });
        }
    }
    // Even a step that fails or changes nothing makes room for its field.
    if string.len() < needed_len {
        string.write(call.txn, needed_len - 1, &[0])?;
    } else if end.is_some() {
        string.make_raw(call.txn)?;
    }
    if changed {
        call.notify(EventClass::STRING, "setbit", key);
    }
    Ok(Reply::array(replies))
}
