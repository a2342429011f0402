//! `struct`: packs numbers and strings as C lays them out on a little-endian 64-bit machine.

use std::rc::Rc;

use mlua::{Lua, MultiValue, Result, Table, Value};

use super::STEPS_PER_VALUE;
use crate::native::{self, Call, State, number, one, truncate};
use crate::source::until_zero;
use crate::variadic::Results;

const MAX_INTEGER_BYTES: usize = 32;
/// What `!` means without a number.
const NATIVE_ALIGNMENT: usize = 8;

pub fn library(lua: &Lua, state: &Rc<State>) -> Result<Table> {
    let library = native::table(lua, state, &[("size", size)])?;
    native::add_variadic(lua, state, &library, &[("pack", pack), ("unpack", unpack)])?;
    Ok(library)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Signed,
    Unsigned,
    Float,
    Padding,
    /// Of size 0, it is as long as the string, or as the number before it says.
    Characters,
    ZeroTerminated,
}

struct Format<'a> {
    call: &'a Call<'a>,
    rest: &'a [u8],
    is_big_endian: bool,
    alignment: usize,
    /// `struct.size` steps over letters and digits that it does not know.
    is_lenient: bool,
}

impl<'a> Format<'a> {
    fn new(call: &'a Call<'a>, text: &'a [u8]) -> Self {
        Self { call, rest: until_zero(text), is_big_endian: false, alignment: 1, is_lenient: false }
    }

    /// The next item and its size.
    fn next_item(&mut self) -> Result<Option<(Kind, usize)>> {
        while let Some(&letter) = self.rest.split_off_first() {
            self.call.meter().step(STEPS_PER_VALUE)?;
            let integer = if letter.is_ascii_lowercase() { Kind::Signed } else { Kind::Unsigned };
            return Ok(Some(match letter {
                b'b' | b'B' => (integer, 1),
                b'h' | b'H' => (integer, 2),
                b'l' | b'L' | b'T' => (integer, 8),
                b'i' | b'I' => match self.count_or(4)? {
                    size @ ..=MAX_INTEGER_BYTES => (integer, size),
                    size => {
                        return Err(self.call.error(format!(
                            "integral size {size} is larger than limit of {MAX_INTEGER_BYTES}"
                        )));
                    }
                },
                b'f' => (Kind::Float, 4),
                b'd' => (Kind::Float, 8),
                b'x' => (Kind::Padding, 1),
                b'c' => (Kind::Characters, self.count_or(1)?),
                b's' => (Kind::ZeroTerminated, 0),
                _ => {
                    self.control(letter)?;
                    continue;
                }
            }));
        }
        Ok(None)
    }

    fn control(&mut self, letter: u8) -> Result<()> {
        match letter {
            b' ' => {}
            b'<' | b'>' => self.is_big_endian = letter == b'>',
            b'!' => self.alignment = self.count_or(NATIVE_ALIGNMENT)?,
            _ if self.is_lenient && letter.is_ascii_alphanumeric() => {}
            _ => {
                let reason = format!("invalid format option '{}'", char::from(letter));
                return Err(self.call.bad_argument(1, reason));
            }
        }
        if !self.alignment.is_power_of_two() {
            return Err(self
                .call
                .error(format!("alignment {} is not a power of 2", self.alignment)));
        }
        Ok(())
    }

    fn count_or(&mut self, default: usize) -> Result<usize> {
        let len = self.rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let Some(digits @ [_, ..]) = self.rest.split_off(..len) else { return Ok(default) };
        let count = str::from_utf8(digits).ok().and_then(|digits| digits.parse::<i32>().ok());
        count.map(|count| count as usize).ok_or_else(|| self.call.error("integral size overflow"))
    }

    /// The bytes to skip before an item that would start at `offset`.
    fn padding(&self, offset: usize, (kind, size): (Kind, usize)) -> usize {
        if size == 0 || kind == Kind::Characters {
            return 0;
        }
        let unit = size.min(self.alignment);
        (unit - (offset & (unit - 1))) & (unit - 1)
    }

    fn write(&self, bits: u64, size: usize) -> Vec<u8> {
        let mut bytes = bits.to_le_bytes().to_vec();
        bytes.resize(size, 0);
        if self.is_big_endian {
            bytes.reverse();
        }
        bytes
    }

    /// The low 64 bits of a number.
    fn read(&self, bytes: &[u8]) -> u64 {
        let add = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        if self.is_big_endian { bytes.iter().fold(0, add) } else { bytes.iter().rfold(0, add) }
    }
}

fn pack(call: &Call) -> Result<MultiValue> {
    let text = call.text(1)?;
    let text = text.as_bytes();
    let (mut format, mut out, mut index) = (Format::new(call, &text), Vec::new(), 1);
    while let Some(item @ (kind, size)) = format.next_item()? {
        out.resize(out.len() + format.padding(out.len(), item), 0);
        index += usize::from(kind != Kind::Padding);
        if index > call.count() {
            let is_text = matches!(kind, Kind::Characters | Kind::ZeroTerminated);
            let expected = if is_text { "string" } else { "number" };
            // The original finds a nil of its own after the arguments.
            return Err(call.bad_argument(index, format_args!("{expected} expected, got nil")));
        }
        let bits = match kind {
            Kind::Padding => 0,
            Kind::Float if size == 4 => (call.number(index)? as f32).to_bits().into(),
            Kind::Float => call.number(index)?.to_bits(),
            Kind::Signed | Kind::Unsigned => match call.number(index)? {
                large if large >= u64::MAX as f64 => 0,
                positive if positive > 0.0 => positive as u64,
                other => truncate(other) as u64,
            },
            Kind::Characters | Kind::ZeroTerminated => {
                let text = call.text(index)?;
                let text = text.as_bytes();
                let Some(text) = text.get(..if size == 0 { text.len() } else { size }) else {
                    return Err(call.bad_argument(index + 1, "string too short"));
                };
                call.meter().append(&mut out, text)?;
                out.extend((kind == Kind::ZeroTerminated).then_some(0));
                continue;
            }
        };
        call.meter().append(&mut out, &format.write(bits, size))?;
    }
    one(call.string(&out)?)
}

/// The values, then the position after them.
fn unpack(call: &Call) -> Result<MultiValue> {
    let (text, data) = (call.text(1)?, call.text(2)?);
    let (text, data) = (text.as_bytes(), data.as_bytes());
    let Some(mut at) = (call.integer_or(3, 1)? as usize).checked_sub(1) else {
        return Err(call.bad_argument(3, "offset must be 1 or greater"));
    };
    let piece = |at: usize, size: usize| {
        let piece = data.get(at..).and_then(|rest| rest.get(..size));
        piece.ok_or_else(|| call.bad_argument(2, "data string too short"))
    };
    let (mut format, mut values) = (Format::new(call, &text), Results::new(call.lua));
    while let Some(item @ (kind, mut size)) = format.next_item()? {
        at = at.saturating_add(format.padding(at, item));
        let bytes = piece(at, size)?;
        let value = match kind {
            Kind::Padding => {
                at += size;
                continue;
            }
            Kind::Unsigned => Value::Number(format.read(bytes) as f64),
            Kind::Signed => {
                let unused = 64 - 8 * size.clamp(1, 8);
                Value::Number(((format.read(bytes) << unused) as i64 >> unused) as f64)
            }
            Kind::Float if size == 4 => {
                Value::Number(f32::from_bits(format.read(bytes) as u32).into())
            }
            Kind::Float => Value::Number(f64::from_bits(format.read(bytes))),
            Kind::Characters if size > 0 => call.string(bytes)?,
            Kind::Characters => {
                let Some(len) = call.lua.coerce_number(values.pop().unwrap_or(Value::Nil))? else {
                    return Err(call.error("format 'c0' needs a previous size"));
                };
                size = truncate(len) as usize;
                call.string(piece(at, size)?)?
            }
            Kind::ZeroTerminated => {
                let Some(len) = memchr::memchr(0, &data[at..]) else {
                    return Err(call.error("unfinished string in data"));
                };
                size = len + 1;
                call.string(piece(at, len)?)?
            }
        };
        values.push(value)?;
        // The position needs a place too.
        if values.is_full() {
            return Err(call.error("stack overflow (too many results)"));
        }
        at += size;
    }
    values.push(Value::Number(at as f64 + 1.0))?;
    values.finish()
}

fn size(call: &Call) -> Result<MultiValue> {
    let text = call.text(1)?;
    let text = text.as_bytes();
    let (mut format, mut total) = (Format { is_lenient: true, ..Format::new(call, &text) }, 0);
    while let Some(item) = format.next_item()? {
        total += match item {
            (Kind::ZeroTerminated, _) => {
                return Err(call.bad_argument(1, "option 's' has no fixed size"));
            }
            (Kind::Characters, 0) => {
                return Err(call.bad_argument(1, "option 'c0' has no fixed size"));
            }
            (_, size) => format.padding(total, item) + size,
        };
    }
    number(total as f64)
}
