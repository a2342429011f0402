//! `cjson`, with the interface of Lua CJSON 2.1: the table and its settings.

use std::ops::RangeInclusive;
use std::rc::Rc;

use mlua::{IntoLua, Lua, MultiValue, Result, Table, Value};

use super::{json_decode, json_encode};
use crate::native::{self, Call, State, one};

const ANY_COUNT: RangeInclusive<i32> = 0..=i32::MAX;
const ANY_DEPTH: RangeInclusive<i32> = 1..=i32::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Choice {
    Off,
    On,
    /// Only for encoding what is not finite.
    Null,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Settings {
    /// Whether a sparse array becomes an object, and not an error.
    pub sparse_convert: Choice,
    /// An array is sparse if its last index exceeds both its elements times this, and `sparse_safe`.
    pub sparse_ratio: i32,
    pub sparse_safe: i32,
    pub encode_depth: i32,
    pub decode_depth: i32,
    pub precision: i32,
    pub encode_invalid_numbers: Choice,
    pub decode_invalid_numbers: Choice,
    keep_buffer: Choice,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            sparse_convert: Choice::Off,
            sparse_ratio: 2,
            sparse_safe: 10,
            encode_depth: 1000,
            decode_depth: 1000,
            precision: 14,
            encode_invalid_numbers: Choice::Off,
            decode_invalid_numbers: Choice::On,
            keep_buffer: Choice::On,
        }
    }
}

impl Settings {
    pub fn acts_as_default(self) -> bool {
        self == Self { keep_buffer: self.keep_buffer, ..Self::default() }
    }

    /// The settings with which to encode or decode.
    pub fn in_use(call: &Call) -> Self {
        call.state.is_json_unused.set(false);
        call.state.json.get()
    }

    fn store(self, call: &Call) {
        if call.state.json.replace(self) != self {
            call.state.is_json_unused.set(true);
        }
    }
}

pub fn library(lua: &Lua, state: &Rc<State>) -> Result<Table> {
    let library = native::table(
        lua,
        state,
        &[
            ("encode", |call| json_encode::encode(one_argument(call)?)),
            ("decode", |call| json_decode::decode(one_argument(call)?)),
            ("new", new),
            ("encode_sparse_array", encode_sparse_array),
            ("encode_max_depth", |call| {
                configure(call, |all| integer(call, 1, &mut all.encode_depth, ANY_DEPTH))
            }),
            ("decode_max_depth", |call| {
                configure(call, |all| integer(call, 1, &mut all.decode_depth, ANY_DEPTH))
            }),
            ("encode_number_precision", |call| {
                configure(call, |all| integer(call, 1, &mut all.precision, 1..=14))
            }),
            ("encode_keep_buffer", |call| {
                configure(call, |all| choice(call, &mut all.keep_buffer, false))
            }),
            ("encode_invalid_numbers", |call| {
                configure(call, |all| choice(call, &mut all.encode_invalid_numbers, true))
            }),
            ("decode_invalid_numbers", |call| {
                configure(call, |all| choice(call, &mut all.decode_invalid_numbers, false))
            }),
        ],
    )?;
    library.raw_set("null", Value::NULL)?;
    library.raw_set("_NAME", "cjson")?;
    library.raw_set("_VERSION", "2.1.0")?;
    Ok(library)
}

fn one_argument<'a>(call: &'a Call<'a>) -> Result<&'a Call<'a>> {
    if call.count() == 1 { Ok(call) } else { Err(call.bad_argument(1, "expected 1 argument")) }
}

/// A copy of the library with settings of its own.
fn new(call: &Call) -> Result<MultiValue> {
    let state = State { meter: Rc::clone(&call.state.meter), ..State::default() };
    one(Value::Table(library(call.lua, &Rc::new(state))?))
}

fn at_most(call: &Call, count: usize) -> Result<()> {
    if call.count() > count {
        return Err(call.bad_argument(count + 1, "found too many arguments"));
    }
    Ok(())
}

/// Changes one setting if it is given, and returns it.
fn configure(
    call: &Call,
    change: impl FnOnce(&mut Settings) -> Result<Value>,
) -> Result<MultiValue> {
    at_most(call, 1)?;
    let mut settings = call.state.json.get();
    let value = change(&mut settings)?;
    settings.store(call);
    one(value)
}

fn encode_sparse_array(call: &Call) -> Result<MultiValue> {
    at_most(call, 3)?;
    let mut settings = call.state.json.get();
    let values = vec![
        choice(call, &mut settings.sparse_convert, false)?,
        integer(call, 2, &mut settings.sparse_ratio, ANY_COUNT)?,
        integer(call, 3, &mut settings.sparse_safe, ANY_COUNT)?,
    ];
    settings.store(call);
    Ok(values.into())
}

fn integer(
    call: &Call,
    index: usize,
    setting: &mut i32,
    range: RangeInclusive<i32>,
) -> Result<Value> {
    *setting = call.integer_or(index, (*setting).into())? as i32;
    if !range.contains(setting) {
        let (least, most) = range.into_inner();
        return Err(call.bad_argument(1, format!("expected integer between {least} and {most}")));
    }
    Ok(Value::Integer((*setting).into()))
}

fn choice(call: &Call, setting: &mut Choice, takes_null: bool) -> Result<Value> {
    *setting = match call.value(1)? {
        Value::Nil => *setting,
        Value::Boolean(false) => Choice::Off,
        Value::Boolean(true) => Choice::On,
        _ => match &*call.text(1)?.to_string_lossy() {
            "off" => Choice::Off,
            "on" => Choice::On,
            "null" if takes_null => Choice::Null,
            other => return Err(call.bad_argument(1, format!("invalid option '{other}'"))),
        },
    };
    match setting {
        Choice::Null => "null".into_lua(call.lua),
        _ => Ok(Value::Boolean(*setting == Choice::On)),
    }
}
