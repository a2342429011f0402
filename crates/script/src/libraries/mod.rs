//! The libraries that Redis bundles, and the parts of Lua's own that are replaced.

mod bit;
pub mod json;
mod json_decode;
mod json_encode;
mod msgpack;
mod pattern;
mod random;
mod strings;
mod structs;

use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Instant;

use mlua::{Lua, MultiValue, Result, Table};

use crate::native::{self, Call, State, number};

/// The deepest nesting that is encoded or decoded, whatever a script asks for.
const MAX_DEPTH: usize = 1000;
/// What handling one Lua value counts as on the meter.
const STEPS_PER_VALUE: usize = 32;

pub fn all(lua: &Lua, state: &Rc<State>) -> Result<Table> {
    lua.create_table_from([
        ("bit", bit::library(lua, state)?),
        ("cjson", json::library(lua, state)?),
        ("cmsgpack", msgpack::library(lua, state)?),
        ("math", random::library(lua, state)?),
        ("os", native::table(lua, state, &[("clock", clock)])?),
        ("string", strings::library(lua, state)?),
        ("struct", structs::library(lua, state)?),
    ])
}

/// Elapsed time, since the process's CPU time would count every other thread too.
fn clock(call: &Call) -> Result<MultiValue> {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    call.state.trial.forbid()?;
    number(ORIGIN.elapsed().as_secs_f64())
}
