//! `cmsgpack`: MessagePack without its binary and extension types, as lua-cmsgpack 0.4 has it.

use std::rc::Rc;

use mlua::{Lua, MultiValue, Result, Table, Value};

use super::{MAX_DEPTH, STEPS_PER_VALUE};
use crate::native::{self, Call, State, as_number, one, truncate};
use crate::variadic::Results;

/// A table nested this deep is packed as nil, which also ends a cycle.
const MAX_PACKED_DEPTH: usize = 16;

pub fn library(lua: &Lua, state: &Rc<State>) -> Result<Table> {
    let library = lua.create_table()?;
    native::add_variadic(
        lua,
        state,
        &library,
        &[
            ("pack", pack),
            ("unpack", |call| unpack(call, 0, 0)),
            ("unpack_one", |call| unpack(call, 1, call.integer_or(2, 0)?)),
            ("unpack_limit", |call| unpack(call, call.integer(2)?, call.integer_or(3, 0)?)),
        ],
    )?;
    library.raw_set("_NAME", "cmsgpack")?;
    library.raw_set("_VERSION", "lua-cmsgpack 0.4.0")?;
    Ok(library)
}

fn pack(call: &Call) -> Result<MultiValue> {
    if call.count() == 0 {
        return Err(call.bad_argument(0, "MessagePack pack needs input."));
    }
    let mut packer = Packer { call, out: Vec::new() };
    (1..=call.count()).try_for_each(|index| packer.value(&call.value(index)?, 0))?;
    one(call.string(&packer.out)?)
}

struct Packer<'a> {
    call: &'a Call<'a>,
    out: Vec<u8>,
}

impl Packer<'_> {
    /// A tag, then the low `width` bytes of a number.
    fn put(&mut self, tag: u8, number: u64, width: usize) -> Result<()> {
        self.out.push(tag);
        self.call.meter().append(&mut self.out, &number.to_be_bytes()[8 - width..])
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        match (value, as_number(value)) {
            (_, Some(number)) => self.number(number),
            (Value::Boolean(truth), _) => self.put(0xc2 + u8::from(*truth), 0, 0),
            (Value::String(text), _) => {
                let text = text.as_bytes();
                match text.len() as u64 {
                    len @ ..32 => self.put(0xa0 | len as u8, 0, 0),
                    len @ ..0x100 => self.put(0xd9, len, 1),
                    len @ ..0x1_0000 => self.put(0xda, len, 2),
                    len => self.put(0xdb, len, 4),
                }?;
                self.call.meter().append(&mut self.out, &text)
            }
            (Value::Table(table), _) if depth < MAX_PACKED_DEPTH => self.table(table, depth + 1),
            _ => self.put(0xc0, 0, 0),
        }
    }

    fn number(&mut self, number: f64) -> Result<()> {
        let (whole, single) = (truncate(number), number as f32);
        let (tag, width) = match whole {
            _ if whole as f64 != number && f64::from(single) == number => {
                return self.put(0xca, single.to_bits().into(), 4);
            }
            _ if whole as f64 != number => return self.put(0xcb, number.to_bits(), 8),
            -32..0x80 => (whole as u8, 0),
            0x80..0x100 => (0xcc, 1),
            0x100..0x1_0000 => (0xcd, 2),
            0x1_0000..0x1_0000_0000 => (0xce, 4),
            0x1_0000_0000.. => (0xcf, 8),
            -0x80..-32 => (0xd0, 1),
            -0x8000..-0x80 => (0xd1, 2),
            -0x8000_0000..-0x8000 => (0xd2, 4),
            _ => (0xd3, 8),
        };
        self.put(tag, whole as u64, width)
    }

    fn table(&mut self, table: &Table, depth: usize) -> Result<()> {
        let (mut count, mut last) = (0u64, 0);
        table.for_each(|key: Value, _: bool| {
            let index = if let Value::Integer(index @ 1..) = key { index as u64 } else { u64::MAX };
            (count, last) = (count + 1, index.max(last));
            self.call.meter().step(STEPS_PER_VALUE)
        })?;
        let is_array = last == count;
        let (short, long) = if is_array { (0x90, 0xdc) } else { (0x80, 0xde) };
        match count {
            ..16 => self.put(short | count as u8, 0, 0),
            16..0x1_0000 => self.put(long, count, 2),
            _ => self.put(long + 1, count, 4),
        }?;
        if is_array {
            return (1..=count).try_for_each(|index| self.value(&table.raw_get(index)?, depth));
        }
        table.for_each(|key: Value, value: Value| {
            self.value(&key, depth)?;
            self.value(&value, depth)
        })
    }
}

/// With neither a limit nor an offset, all values. Otherwise the next offset comes before them.
fn unpack(call: &Call, limit: i64, offset: i64) -> Result<MultiValue> {
    let text = call.text(1)?;
    let text = text.as_bytes();
    let (shown, len) = (offset as i32, text.len());
    if offset < 0 || limit < 0 {
        // The original shows the length in place of the limit.
        return Err(call.error(format!(
            "Invalid request to unpack with offset of {shown} and limit of {len}."
        )));
    }
    let Some(rest) = text.get(offset as usize..) else {
        return Err(call.error(format!("Start offset {shown} greater than input length {len}.")));
    };
    let wants_all = limit == 0 && offset == 0;
    let mut unpacker = Unpacker { call, rest };
    let mut values = Results::new(call.lua);
    if !wants_all {
        // This keeps the place of the next offset.
        values.push(Value::Nil)?;
    }
    let mut wanted = if wants_all { i64::MAX } else { limit };
    while !unpacker.rest.is_empty() && wanted > 0 {
        if values.is_full() {
            return Err(call.error(
                "stack overflow (too many return values at once; use unpack_one or unpack_limit instead.)",
            ));
        }
        values.push(unpacker.value(MAX_DEPTH)?)?;
        wanted -= 1;
    }
    if !wants_all {
        let left = unpacker.rest.len();
        values.replace_first(Value::Integer(if left == 0 { -1 } else { (len - left) as i64 }))?;
    }
    values.finish()
}

struct Unpacker<'a> {
    call: &'a Call<'a>,
    rest: &'a [u8],
}

impl<'a> Unpacker<'a> {
    fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        self.rest
            .split_off(..len as usize)
            .ok_or_else(|| self.call.error("Missing bytes in input."))
    }

    fn unsigned(&mut self, width: u64) -> Result<u64> {
        Ok(self.take(width)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// `levels` is how deep its tables may nest.
    fn value(&mut self, levels: usize) -> Result<Value> {
        self.call.meter().step(STEPS_PER_VALUE)?;
        let tag = self.unsigned(1)? as u8;
        let number = match tag {
            ..0x80 | 0xe0.. => (tag as i8).into(),
            0x80..0xa0 => return self.table((tag & 15).into(), tag < 0x90, levels),
            0xa0..0xc0 => return self.call.string(self.take((tag & 31).into())?),
            0xc0 => return Ok(Value::Nil),
            0xc2 | 0xc3 => return Ok(Value::Boolean(tag == 0xc3)),
            0xca => f32::from_bits(self.unsigned(4)? as u32).into(),
            0xcb => f64::from_bits(self.unsigned(8)?),
            // As in Redis, a number from 2^63 on comes out negative.
            0xcc..=0xcf => self.unsigned(1 << (tag - 0xcc))? as i64 as f64,
            0xd0..=0xd3 => {
                let width = 1 << (tag - 0xd0);
                let unused = 64 - 8 * width;
                ((self.unsigned(width)? << unused) as i64 >> unused) as f64
            }
            0xd9..=0xdb => {
                let len = self.unsigned(1 << (tag - 0xd9))?;
                return self.call.string(self.take(len)?);
            }
            0xdc..=0xdf => {
                let len = self.unsigned(2 << (tag & 1))?;
                return self.table(len, tag >= 0xde, levels);
            }
            _ => return Err(self.call.error("Bad data format in input.")),
        };
        Ok(Value::Number(number))
    }

    fn table(&mut self, len: u64, is_map: bool, levels: usize) -> Result<Value> {
        let Some(levels) = levels.checked_sub(1) else {
            return Err(self.call.error("stack overflow (too many nested data structures)"));
        };
        let table = self.call.lua.create_table()?;
        for index in 1..=len {
            let key = if is_map { self.value(levels)? } else { Value::Number(index as f64) };
            match (key, self.value(levels)?) {
                (Value::Nil, _) => return Err(self.call.error("table index is nil")),
                (Value::Number(key), _) if key.is_nan() => {
                    return Err(self.call.error("table index is NaN"));
                }
                (key, value) => table.raw_set(key, value)?,
            }
        }
        Ok(Value::Table(table))
    }
}
