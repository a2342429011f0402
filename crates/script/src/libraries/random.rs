//! `math.random`. A seed gives the numbers of POSIX's `lrand48`, as it does in Redis.

use std::rc::Rc;

use mlua::{Lua, MultiValue, Result, Table};

use crate::native::{self, Call, State, nothing, number};

const MULTIPLIER: u64 = 0x5_DEEC_E66D;
const INCREMENT: u64 = 0xB;
const SEED_SUFFIX: u64 = 0x330E;
const STATE_MASK: u64 = (1 << 48) - 1;

pub fn library(lua: &Lua, state: &Rc<State>) -> Result<Table> {
    native::table(lua, state, &[("random", random), ("randomseed", randomseed)])
}

fn randomseed(call: &Call) -> Result<MultiValue> {
    call.state.trial.forbid()?;
    call.state.seed.set(Some(u64::from(call.integer(1)? as u32) << 16 | SEED_SUFFIX));
    call.state.is_seed_unused.set(true);
    nothing()
}

fn random(call: &Call) -> Result<MultiValue> {
    call.state.trial.forbid()?;
    call.state.is_seed_unused.set(false);
    let seed = call.state.seed.get().unwrap_or_else(rand::random);
    let seed = seed.wrapping_mul(MULTIPLIER).wrapping_add(INCREMENT) & STATE_MASK;
    call.state.seed.set(Some(seed));
    let fraction = f64::from((seed >> 17) as i32 % i32::MAX) / f64::from(i32::MAX);
    let bound = |index| call.integer(index).map(|bound| f64::from(bound as i32));
    let (least, most) = match call.count() {
        0 => return number(fraction),
        1 => (1.0, bound(1)?),
        2 => (bound(1)?, bound(2)?),
        _ => return Err(call.error("wrong number of arguments")),
    };
    if least > most {
        return Err(call.bad_argument(call.count(), "interval is empty"));
    }
    number((fraction * (most - least + 1.0)).floor() + least)
}
