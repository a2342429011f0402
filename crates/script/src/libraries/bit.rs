//! `bit`: operations on 32-bit integers, with the interface of LuaBitOp.

use std::rc::Rc;

use mlua::{Lua, MultiValue, Result, Table};

use crate::native::{self, Call, State, number, one};

pub fn library(lua: &Lua, state: &Rc<State>) -> Result<Table> {
    let library = native::table(
        lua,
        state,
        &[
            ("tobit", |call| result(bits(call, 1)?)),
            ("bnot", |call| result(!bits(call, 1)?)),
            ("bswap", |call| result(bits(call, 1)?.swap_bytes())),
            ("lshift", |call| shift(call, u32::wrapping_shl)),
            ("rshift", |call| shift(call, u32::wrapping_shr)),
            ("arshift", |call| shift(call, |bits, by| (bits as i32).wrapping_shr(by) as u32)),
            ("rol", |call| shift(call, u32::rotate_left)),
            ("ror", |call| shift(call, u32::rotate_right)),
            ("tohex", tohex),
        ],
    )?;
    native::add_variadic(
        lua,
        state,
        &library,
        &[
            ("band", |call| fold(call, |a, b| a & b)),
            ("bor", |call| fold(call, |a, b| a | b)),
            ("bxor", |call| fold(call, |a, b| a ^ b)),
        ],
    )?;
    Ok(library)
}

/// Adding 2^52 + 2^51 rounds a number to an integer, and leaves that in the low bits.
fn bits(call: &Call, index: usize) -> Result<u32> {
    Ok((call.number(index)? + (3u64 << 51) as f64).to_bits() as u32)
}

fn result(bits: u32) -> Result<MultiValue> {
    number((bits as i32).into())
}

fn shift(call: &Call, apply: fn(u32, u32) -> u32) -> Result<MultiValue> {
    result(apply(bits(call, 1)?, bits(call, 2)?))
}

fn fold(call: &Call, apply: fn(u32, u32) -> u32) -> Result<MultiValue> {
    let mut all = bits(call, 1)?;
    for index in (2..=call.count()).rev() {
        all = apply(all, bits(call, index)?);
    }
    result(all)
}

/// A negative number of digits asks for upper case.
fn tohex(call: &Call) -> Result<MultiValue> {
    let value = bits(call, 1)?;
    let digits = if call.count() < 2 { 8 } else { bits(call, 2)? as i32 };
    let text = if digits < 0 { format!("{value:08X}") } else { format!("{value:08x}") };
    one(call.string(&text.as_bytes()[8 - digits.unsigned_abs().min(8) as usize..])?)
}
