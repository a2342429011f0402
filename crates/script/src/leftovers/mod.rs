//! *Leftovers*: what a call leaves in the interpreter, and a later call would find in Redis.
//!
//! Rutile cannot keep them. A call may run on any thread of any front end, and more than once
//! before it commits. So each thread loads a library once, and undoes after each call whatever that
//! has changed in the library's variables and tables. If a later call could notice the change, as
//! with a counter, the call fails. If not, as with a scratch table, it succeeds.
//!
//! | file | job |
//! |---|---|
//! | `library.lua` | settles a call, with the help of the others |
//! | `snapshot.lua` | finds changes, and undoes them |
//! | `readers.lua` | finds the code that could read a leftover |
//! | `statement.lua` | runs such code with and without the leftovers, in a *trial* |
//! | `bytecode.lua` | decodes functions |
//!
//! This is written in Lua because it handles more values than mlua can refer to, and because the
//! instruction hook then accounts for its time.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

use mlua::{IntoLuaMulti, Lua, MultiValue, Result, Table, Value};

use crate::native::{self, Call, SANDBOX, State, nothing, one};

/// How often the instruction hook may run in one trial, which makes 10 million instructions. A
/// statement that is taken out of its function may never end.
const MAX_TRIAL_TICKS: u32 = 20_000;

/// What a later call would have missed.
#[derive(Clone, Debug)]
pub enum Leftover {
    /// A variable of the library, or a table that it leads to.
    Variable(String),
    JsonSettings,
    RandomSeed,
}

impl fmt::Display for Leftover {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Variable(name) => write!(
                out,
                "Function changed its library's variable '{name}', which a later call could read. \
                 Rutile keeps no Lua state between calls: keep the value in a key"
            ),
            Self::JsonSettings => out.write_str(
                "Script only changed a setting of cjson. Rutile keeps no Lua state between calls: \
                 change it in each script that needs it",
            ),
            Self::RandomSeed => out.write_str(
                "Script only called math.randomseed. Rutile keeps no Lua state between calls: call \
                 it in each script that needs it",
            ),
        }
    }
}

impl std::error::Error for Leftover {}

/// The run of one statement by itself, which must have no effect outside the library.
#[derive(Default)]
pub struct Trial {
    /// `None` outside a trial.
    ticks_left: Cell<Option<u32>>,
    is_spoiled: Cell<bool>,
}

impl Trial {
    pub fn is_running(&self) -> bool {
        self.ticks_left.get().is_some()
    }

    /// Fails during a trial. It guards whatever may answer differently from one run to the next.
    pub fn forbid(&self) -> Result<()> {
        if !self.is_running() {
            return Ok(());
        }
        // The statement may catch the error.
        self.is_spoiled.set(true);
        Err(mlua::Error::runtime("not possible in a trial"))
    }

    pub fn tick(&self) -> Result<()> {
        let Some(left) = self.ticks_left.get().and_then(|left| left.checked_sub(1)) else {
            return self.forbid();
        };
        self.ticks_left.set(Some(left));
        Ok(())
    }

    /// Tells whether the statement kept to the rules.
    pub fn finish(&self) -> bool {
        self.ticks_left.take();
        !self.is_spoiled.take()
    }
}

fn start_trial(call: &Call) -> Result<MultiValue> {
    call.state.json.take();
    call.state.trial.ticks_left.set(Some(MAX_TRIAL_TICKS));
    nothing()
}

fn finish_trial(call: &Call) -> Result<MultiValue> {
    let is_repeatable = call.state.trial.finish();
    // A trial catches every error, and that of a halt must go on.
    call.meter().check()?;
    one(Value::Boolean(is_repeatable))
}

/// Loads the Lua files, and gives the class of `library.lua`.
pub fn library_class(lua: &Lua, state: &Rc<State>) -> Result<Value> {
    fn load(lua: &Lua, text: &str, imports: impl IntoLuaMulti) -> Result<Value> {
        lua.load(text).set_name(SANDBOX).call(imports)
    }
    let helpers: Table = lua.globals().raw_get("os")?;
    let trials = native::table(lua, state, &[("start", start_trial), ("finish", finish_trial)])?;
    let snapshot = load(lua, include_str!("snapshot.lua"), &helpers)?;
    let code = load(lua, include_str!("bytecode.lua"), &helpers)?;
    let statement = load(lua, include_str!("statement.lua"), (&helpers, &trials))?;
    let readers = load(lua, include_str!("readers.lua"), &snapshot)?;
    load(lua, include_str!("library.lua"), (snapshot, code, statement, readers, trials))
}
