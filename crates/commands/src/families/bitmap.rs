//! Strings as rows of bits, in which bit 0 is the highest of the first byte.
//!
//! Nothing here holds more than a piece of a string that it reads.

use std::ops::Range;

use rutile_data::{Str, Txn};
use rutile_resp::{MAX_BULK_BYTES, parse_int};

use super::bitfield::{bitfield, bitfield_ro, bitfield_usage};
use super::prelude::*;
use crate::args::int;

pub const FAMILY: Family =
    Family { group: "bitmap", categories: Categories::BITMAP, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::read("bitcount", -2, bitcount)
        .keys(&[Keys::At(1, READ)])
        .about("key [start end [BYTE | BIT]]", "Counts the bits that are set."),
    Command::write("bitfield", -2, bitfield)
        .keys(&[Keys::Varying(1, READ_UPDATE, bitfield_usage)])
        .flags(GROWS)
        .about(
            "key [GET type offset] [SET type offset value] [INCRBY type offset increment] [OVERFLOW <WRAP | SAT | FAIL>]",
            "Reads and changes integers of any width within a string, in any number of steps.",
        )
        .differs(
            "It refuses a write that would end beyond 512 MiB, and a `#` offset that overflows 64 bits. Lengthening the string counts as a change for WATCH even if every step fails.",
        ),
    Command::read("bitfield_ro", -2, bitfield_ro)
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key [GET type offset [GET type offset ...]]", "BITFIELD with only GET."),
    Command::write("bitop", -4, bitop)
        .keys(&[Keys::At(2, OVERWRITE), Keys::all_from(3, READ)])
        .flags(GROWS)
        .about(
            "<AND | OR | XOR | NOT | DIFF | DIFF1 | ANDOR | ONE> destination key [key ...]",
            "Combines strings bit by bit, and stores the result.",
        ),
    Command::read("bitpos", -3, bitpos)
        .keys(&[Keys::At(1, READ)])
        .about("key bit [start [end [BYTE | BIT]]]", "Finds the first bit that is set, or clear."),
    Command::read("getbit", 3, getbit)
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key offset", "Reads one bit, which is 0 beyond the end."),
    Command::write("setbit", 4, setbit)
        .keys(&[Keys::At(1, READ_UPDATE)])
        .flags(GROWS)
        .about("key offset value", "Changes one bit, padding the string with zeros if need be."),
];

const MAX_BITS: u64 = MAX_BULK_BYTES as u64 * 8;
pub const BAD_OFFSET: Error = Error::fixed("ERR bit offset is not an integer or out of range");

/// The most that BITCOUNT and BITPOS read at a time.
const MAX_PIECE_BYTES: usize = 4 << 20;
/// BITPOS often ends early, so its pieces start at this size and grow by this factor.
const FIRST_PIECE_BYTES: usize = 16 << 10;
const PIECE_GROWTH: usize = 4;
/// BITOP fetches a piece of this many strings in one round trip.
const SOURCES_PER_FETCH: usize = 16;
const COMBINED_BYTES_PER_WORK: usize = 4096;

/// A bit's offset, from a number of fields that are `width` bits wide.
pub fn bit_offset(text: &[u8], width: u64) -> Result<u64> {
    let offset = parse_int(text).and_then(|count| u64::try_from(count).ok()?.checked_mul(width));
    offset.filter(|offset| *offset < MAX_BITS).ok_or(BAD_OFFSET)
}

/// The bytes that hold a range of bits.
pub fn bytes_of(bits: &Range<u64>) -> Range<usize> {
    (bits.start / 8) as usize..bits.end.div_ceil(8) as usize
}

/// The byte that a bit is in, and its mask there.
fn locate(call: &Call, args: &mut Args) -> Result<(usize, u8)> {
    let offset = bit_offset(args.bytes()?, 1)?;
    let byte = (offset / 8) as usize;
    (byte < call.max_bulk_bytes()).then_some((byte, 0x80 >> (offset % 8))).ok_or(BAD_OFFSET)
}

fn getbit(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, (index, mask)) = (args.bytes()?, locate(call, args)?);
    let byte = call.string(key)?.read(call.txn, index..index + 1)?;
    Ok(byte.first().is_some_and(|byte| byte & mask != 0).into())
}

fn setbit(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, (index, mask)) = (args.bytes()?, locate(call, args)?);
    let bit = match &args.bytes()?[..] {
        b"0" => 0,
        b"1" => mask,
        _ => return Err(Error::other("bit is not an integer or out of range")),
    };
    let mut string = call.string(key)?;
    let stored = string.read(call.txn, index..index + 1)?.first().copied();
    let old = stored.unwrap_or(0);
    let new = (old & !mask) | bit;
    if stored == Some(new) {
        string.make_raw(call.txn)?;
    } else {
        string.write(call.txn, index, &[new])?;
        call.notify(EventClass::STRING, "setbit", key);
    }
    Ok((old & mask != 0).into())
}

/// A range within a string. Both ends are included, and count from the string's end if negative.
struct Span {
    start: i64,
    end: i64,
    /// How many bits one step of `start` or `end` stands for.
    unit: i64,
}

impl Span {
    const WHOLE: Self = Self { start: 0, end: -1, unit: 8 };

    fn unit(word: Option<&Bytes>) -> Result<i64> {
        match word.map(|word| Word::new(word)).as_deref() {
            None | Some(b"byte") => Ok(8),
            Some(b"bit") => Ok(1),
            Some(_) => Err(Error::SYNTAX),
        }
    }

    /// As in GETRANGE, an end before the string counts as its start.
    fn bits(&self, string: &Str) -> Range<u64> {
        let units = string.len() as i64 * 8 / self.unit;
        let place = |index: i64| if index < 0 { (index + units).max(0) } else { index.min(units) };
        let (start, end) = (place(self.start), (place(self.end) + 1).min(units));
        if start < end { (start * self.unit) as u64..(end * self.unit) as u64 } else { 0..0 }
    }
}

/// Reads a range of bits in order, looking for those of one value.
struct Scan<'a> {
    string: &'a Str,
    bits: Range<u64>,
    sought: bool,
    piece_bytes: usize,
}

impl Scan<'_> {
    /// The next piece and the offset of its first bit. In it, just the sought bits are set.
    fn next_piece(&mut self, txn: &mut Txn) -> Result<Option<(u64, Vec<u8>)>> {
        if self.bits.is_empty() {
            return Ok(None);
        }
        let base = self.bits.start / 8 * 8;
        let end = self.bits.end.min(base + self.piece_bytes as u64 * 8);
        let mut piece = Vec::from(self.string.read(txn, bytes_of(&(base..end)))?);
        if !self.sought {
            piece.iter_mut().for_each(|byte| *byte = !*byte);
        }
        if let Some(first) = piece.first_mut() {
            *first &= u8::MAX >> (self.bits.start - base);
        }
        if let Some(last) = piece.last_mut() {
            *last &= u8::MAX << (end.next_multiple_of(8) - end);
        }
        self.bits.start = end;
        self.piece_bytes = (self.piece_bytes * PIECE_GROWTH).min(MAX_PIECE_BYTES);
        Ok(Some((base, piece)))
    }
}

/// Eight bytes at a time, with zeros after the last.
fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let (whole, rest) = bytes.as_chunks();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    whole.iter().copied().chain([last]).map(u64::from_be_bytes)
}

fn bitcount(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let span = match args.len() {
        0 => Span::WHOLE,
        2 | 3 => Span { start: args.int()?, end: args.int()?, unit: Span::unit(args.optional())? },
        _ => return Err(Error::SYNTAX),
    };
    let string = call.string(key)?;
    let bits = if span.end < span.start && span.start < 0 { 0..0 } else { span.bits(&string) };
    let mut scan = Scan { string: &string, bits, sought: true, piece_bytes: MAX_PIECE_BYTES };
    let mut count = 0u64;
    while let Some((_, piece)) = scan.next_piece(call.txn)? {
        count += words(&piece).map(|word| u64::from(word.count_ones())).sum::<u64>();
    }
    Ok(count.into())
}

fn bitpos(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, sought) = match (args.bytes()?, args.int()?) {
        (key, bit @ (0 | 1)) => (key, bit == 1),
        _ => return Err(Error::other("The bit argument must be 1 or 0.")),
    };
    let (start, end, unit) = (args.optional(), args.optional(), args.optional());
    args.end()?;
    let span = Span {
        start: start.map_or(Ok(0), |start| int(start))?,
        unit: Span::unit(unit)?,
        end: end.map_or(Ok(-1), |end| int(end))?,
    };
    let string = call.string(key)?;
    if !string.entry.exists() {
        return Ok(Reply::Integer(if sought { -1 } else { 0 }));
    }
    let bits = span.bits(&string);
    // Unless an end is given, the zeros that pad the string count too.
    let padding = (!sought && end.is_none() && !bits.is_empty()).then_some(bits.end);
    let mut scan = Scan { string: &string, bits, sought, piece_bytes: FIRST_PIECE_BYTES };
    while let Some((base, piece)) = scan.next_piece(call.txn)? {
        if let Some((index, word)) = words(&piece).enumerate().find(|(_, word)| *word != 0) {
            return Ok((base + index as u64 * 64 + u64::from(word.leading_zeros())).into());
        }
    }
    Ok(padding.map_or(Reply::Integer(-1), Reply::from))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    And,
    Or,
    Xor,
    Not,
    /// The bits of the first operand that no other has.
    Diff,
    /// The bits of the other operands that the first lacks.
    Diff1,
    /// The bits of the first operand that some other has.
    AndOr,
    /// The bits that exactly one operand has.
    One,
}

/// One piece of BITOP's result, as its operands arrive. A short operand is padded with zeros.
struct Combination {
    operation: Operation,
    /// The operands so far, combined.
    bits: Vec<u8>,
    /// The first operand where it stands apart, and for ONE the bits that have been met twice.
    aside: Vec<u8>,
    operands: usize,
}

fn merge(into: &mut [u8], operand: &[u8], combine: impl Fn(u8, u8) -> u8) {
    into.iter_mut().zip(operand).for_each(|(byte, other)| *byte = combine(*byte, *other));
}

impl Operation {
    fn sets_first_apart(self) -> bool {
        matches!(self, Self::Diff | Self::Diff1 | Self::AndOr)
    }
}

impl Combination {
    fn new(operation: Operation, len: usize) -> Self {
        // What leaves the first operand as it is, or for NOT inverts it.
        let start = if matches!(operation, Operation::And | Operation::Not) { u8::MAX } else { 0 };
        let needs_aside = operation.sets_first_apart() || operation == Operation::One;
        let aside = vec![0; if needs_aside { len } else { 0 }];
        Self { operation, bits: vec![start; len], aside, operands: 0 }
    }

    fn add(&mut self, operand: &[u8]) {
        let Self { operation, bits, aside, operands } = self;
        *operands += 1;
        match operation {
            _ if *operands == 1 && operation.sets_first_apart() => merge(aside, operand, |_, b| b),
            Operation::And => {
                bits.truncate(operand.len());
                merge(bits, operand, |a, b| a & b);
            }
            Operation::Xor | Operation::Not => merge(bits, operand, |a, b| a ^ b),
            Operation::One => {
                for ((once, twice), byte) in bits.iter_mut().zip(aside).zip(operand) {
                    *twice |= *once & byte;
                    *once |= byte;
                }
            }
            Operation::Or | Operation::Diff | Operation::Diff1 | Operation::AndOr => {
                merge(bits, operand, |a, b| a | b);
            }
        }
    }

    fn finish(self) -> Vec<u8> {
        let Self { operation, mut bits, aside, .. } = self;
        match operation {
            Operation::Diff => merge(&mut bits, &aside, |others, first| first & !others),
            Operation::Diff1 | Operation::One => merge(&mut bits, &aside, |a, b| a & !b),
            Operation::AndOr => merge(&mut bits, &aside, |others, first| first & others),
            Operation::And | Operation::Or | Operation::Xor | Operation::Not => {}
        }
        bits
    }
}

fn bitop(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let name = args.bytes()?;
    let operation = match &*Word::new(name) {
        b"and" => Operation::And,
        b"or" => Operation::Or,
        b"xor" => Operation::Xor,
        b"not" => Operation::Not,
        b"diff" => Operation::Diff,
        b"diff1" => Operation::Diff1,
        b"andor" => Operation::AndOr,
        b"one" => Operation::One,
        _ => return Err(Error::SYNTAX),
    };
    let (destination, keys) = (args.bytes()?, args.rest());
    if operation == Operation::Not && keys.len() > 1 {
        return Err(Error::other("BITOP NOT must be called with a single source key."));
    }
    if operation.sets_first_apart() && keys.len() < 2 {
        let after = " must be called with at least two source keys.";
        return Err(Error::quoting("BITOP ", &name.to_ascii_uppercase(), after));
    }
    let sources: Result<Vec<_>> =
        call.reading(true, |call| keys.iter().map(|key| call.string(key)).collect());
    let sources = sources?;
    let len = sources.iter().map(Str::len).max().unwrap_or(0);
    let mut target = call.entry(destination)?;
    if len == 0 {
        if target.delete(call.txn)? {
            call.notify(EventClass::GENERIC, "del", destination);
        }
        return Ok(len.into());
    }
    let old = target.kind();
    Str::replace_in_pieces(call.txn, &mut target, len, |txn, range| {
        let mut result = Combination::new(operation, range.len());
        for batch in sources.chunks(SOURCES_PER_FETCH) {
            Str::prefetch(txn, batch.iter().map(|source| (source, range.clone())))?;
            for source in batch {
                let operand = source.read(txn, range.clone())?;
                txn.charge(1 + (operand.len() / COMBINED_BYTES_PER_WORK) as u64)?;
                result.add(&operand);
            }
        }
        Ok(result.finish())
    })?;
    call.notify_overwritten(destination, old, target.kind());
    call.notify(EventClass::STRING, "set", destination);
    Ok(len.into())
}
