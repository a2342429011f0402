//! Functions written in Rust that scripts call: their arguments, and their errors.
//!
//! An error that mlua raises is an opaque value. The sandbox turns it into the string or table that
//! Redis would have raised, wherever a script can catch one.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;

use mlua::{FromLua, Function, Lua, MultiValue, Result, Table, Value};
use rutile_resp::Protocol;

use crate::leftovers::{Leftover, Trial};
use crate::libraries::json::Settings;
use crate::meter::Meter;
use crate::registration::Declarations;
use crate::variadic;

/// The name of the sandbox's own code, which is left out of the positions in errors.
pub const SANDBOX: &str = "=sandbox";

/// The most arguments that a function gets one by one.
const FEW_ARGUMENTS: usize = 5;

/// Lua allows 200 nested calls of C functions, each of which is a level.
const MAX_SHALLOW_LEVEL: usize = 100;

/// What a script can change outside Lua. Each script starts with the default.
#[derive(Default)]
pub struct State {
    pub meter: Rc<Meter>,
    pub protocol: Cell<Protocol>,
    pub json: Cell<Settings>,
    pub seed: Cell<Option<u64>>,
    /// Whether the settings of `cjson`, and the seed, have been set and not used since.
    pub is_json_unused: Cell<bool>,
    pub is_seed_unused: Cell<bool>,
    pub has_run_command: Cell<bool>,
    /// In any script so far, since a library may keep one.
    pub has_made_coroutine: Cell<bool>,
    pub trial: Trial,
    /// Where the error that ended the script was raised.
    pub failed_at: RefCell<Option<Position>>,
    /// Present while a library is being loaded.
    pub declarations: RefCell<Option<Declarations>>,
}

impl State {
    pub fn reset(&self) {
        self.protocol.take();
        self.json.take();
        self.seed.take();
        self.is_json_unused.take();
        self.is_seed_unused.take();
        self.has_run_command.take();
        self.trial.finish();
        self.failed_at.take();
        self.declarations.take();
    }

    /// A setting that the script can only have made for later scripts, since it did nothing else.
    pub fn unused_setting(&self) -> Option<Leftover> {
        if self.has_run_command.get() {
            None
        } else if self.is_json_unused.get() && !self.json.get().acts_as_default() {
            Some(Leftover::JsonSettings)
        } else {
            self.is_seed_unused.get().then_some(Leftover::RandomSeed)
        }
    }
}

/// An error for the script to see.
#[derive(Clone, Debug)]
pub enum Raised {
    Text(Vec<u8>),
    /// A table whose `err` is this text, which starts with a code.
    Reply(Vec<u8>),
}

impl Raised {
    pub fn reply(message: &[u8]) -> mlua::Error {
        mlua::Error::external(Self::Reply([b"ERR ", message].concat()))
    }

    /// `None` if Lua ran out of memory.
    pub fn of(error: &mlua::Error) -> Option<Self> {
        match error {
            mlua::Error::CallbackError { cause, .. } | mlua::Error::BadArgument { cause, .. } => {
                Self::of(cause)
            }
            mlua::Error::MemoryError(_) => None,
            other => Some(other.downcast_ref::<Self>().cloned().unwrap_or_else(|| {
                Self::Text(other.to_string().lines().next().unwrap_or_default().into())
            })),
        }
    }
}

impl fmt::Display for Raised {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Text(text) | Self::Reply(text)) = self;
        write!(out, "{}", text.escape_ascii())
    }
}

impl std::error::Error for Raised {}

pub struct Position {
    /// The chunk's name as it was given, and as messages show it.
    pub source: String,
    pub short_source: String,
    pub line: usize,
}

impl Position {
    /// That of the function at a level of the stack, if it is the script's own.
    pub fn at(lua: &Lua, level: usize) -> Option<Self> {
        lua.inspect_stack(level, |frame| {
            let source = frame.source();
            Some(Self {
                source: source.source.filter(|name| *name != SANDBOX)?.into_owned(),
                short_source: source.short_src?.into_owned(),
                line: frame.current_line()?,
            })
        })?
    }

    pub fn prefix(&self) -> String {
        format!("{}:{}: ", self.short_source, self.line)
    }
}

/// An argument, which may be absent. That is not the same as nil.
pub struct Given<T>(pub Option<T>);

impl<T: FromLua> FromLua for Given<T> {
    fn from_lua(value: Value, lua: &Lua) -> Result<Self> {
        T::from_lua(value, lua).map(|value| Self(Some(value)))
    }

    /// mlua calls this only to pad a tuple of arguments.
    fn from_lua_arg(_: Value, _: usize, _: Option<&str>, _: &Lua) -> Result<Self> {
        Ok(Self(None))
    }
}

enum Arguments {
    /// Any beyond these are ignored.
    Few([Option<Value>; FEW_ARGUMENTS]),
    /// Their number and a table, since mlua cannot refer to as many as Lua can pass.
    Packed(usize, Table),
}

pub type Native = fn(&Call) -> Result<MultiValue>;

/// A call from Lua. Arguments are counted from 1.
pub struct Call<'a> {
    pub lua: &'a Lua,
    pub state: &'a State,
    arguments: Arguments,
    /// Whether the script called it through [`variadic::wrap`], which takes a level of the stack.
    is_wrapped: bool,
}

type Any = Given<Value>;

fn function(lua: &Lua, state: &Rc<State>, run: Native, is_wrapped: bool) -> Result<Function> {
    let state = Rc::clone(state);
    lua.create_function(move |lua, (a, b, c, d, e): (Any, Any, Any, Any, Any)| {
        let arguments = match [a.0, b.0, c.0, d.0, e.0] {
            [Some(mark), Some(Value::Integer(count)), Some(Value::Table(table)), ..]
                if mark == variadic::PACKED =>
            {
                Arguments::Packed(count as usize, table)
            }
            few => Arguments::Few(few),
        };
        run(&Call { lua, state: &state, arguments, is_wrapped })
    })
}

/// A table of functions that have few arguments and few results.
pub fn table(lua: &Lua, state: &Rc<State>, functions: &[(&str, Native)]) -> Result<Table> {
    let table = lua.create_table()?;
    for (name, run) in functions {
        table.raw_set(*name, function(lua, state, *run, false)?)?;
    }
    Ok(table)
}

/// Adds functions that take any number of arguments, or answer with [`variadic::Results`].
pub fn add_variadic(
    lua: &Lua,
    state: &Rc<State>,
    to: &Table,
    all: &[(&str, Native)],
) -> Result<()> {
    for &(name, run) in all {
        let holder = lua.create_sequence_from([function(lua, state, run, true)?])?;
        to.raw_set(name, variadic::wrap(lua, &holder, FEW_ARGUMENTS, None)?)?;
    }
    Ok(())
}

/// Does work that makes a bounded number of small values and runs no script, and checks Lua's memory
/// limit once, afterwards. Under a limit, mlua wraps each value in a protected call, which costs more
/// than the value.
///
/// Without that protection nothing may raise an error. Only a finalizer could, and only by overflowing
/// the stack. So deep in the stack the limit stays on, as it does with coroutines, which hide the depth.
pub fn checking_memory_once<T>(
    lua: &Lua,
    state: &State,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if state.has_made_coroutine.get() || lua.inspect_stack(MAX_SHALLOW_LEVEL, |_| ()).is_some() {
        return work();
    }
    let limit = lua.set_memory_limit(0)?;
    let result = work();
    lua.set_memory_limit(limit)?;
    if lua.used_memory() > limit { Err(mlua::Error::MemoryError(String::new())) } else { result }
}

pub fn one(value: Value) -> Result<MultiValue> {
    Ok(MultiValue::from_vec(vec![value]))
}

pub fn number(value: f64) -> Result<MultiValue> {
    one(Value::Number(value))
}

pub fn nothing() -> Result<MultiValue> {
    Ok(MultiValue::new())
}

pub fn as_number(value: &Value) -> Option<f64> {
    match *value {
        Value::Integer(number) => Some(number as f64),
        Value::Number(number) => Some(number),
        _ => None,
    }
}

/// C's cast on x86-64, where what does not fit becomes the least integer.
pub fn truncate(number: f64) -> i64 {
    if number < i64::MAX as f64 { number as i64 } else { i64::MIN }
}

pub fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Integer(_) => "number",
        Value::LightUserData(_) | Value::Error(_) => "userdata",
        other => other.type_name(),
    }
}

impl Call<'_> {
    pub fn meter(&self) -> &Meter {
        &self.state.meter
    }

    pub fn count(&self) -> usize {
        match &self.arguments {
            Arguments::Few(values) => values.iter().flatten().count(),
            Arguments::Packed(count, _) => *count,
        }
    }

    /// Nil if it is absent.
    pub fn value(&self, index: usize) -> Result<Value> {
        match &self.arguments {
            Arguments::Few(values) => {
                Ok(values.get(index - 1).cloned().flatten().unwrap_or(Value::Nil))
            }
            Arguments::Packed(_, table) => table.raw_get(index),
        }
    }

    /// A string, or a number as one.
    pub fn text(&self, index: usize) -> Result<mlua::String> {
        self.lua.coerce_string(self.value(index)?)?.ok_or_else(|| self.bad_type(index, "string"))
    }

    /// A number, or a string that spells one.
    pub fn number(&self, index: usize) -> Result<f64> {
        self.lua.coerce_number(self.value(index)?)?.ok_or_else(|| self.bad_type(index, "number"))
    }

    pub fn integer(&self, index: usize) -> Result<i64> {
        self.number(index).map(truncate)
    }

    pub fn integer_or(&self, index: usize, default: i64) -> Result<i64> {
        if self.value(index)?.is_nil() { Ok(default) } else { self.integer(index) }
    }

    pub fn string(&self, bytes: &[u8]) -> Result<Value> {
        self.meter().step(bytes.len())?;
        self.lua.create_string(bytes).map(Value::String)
    }

    /// The level on the stack of the function that the script called, which may wrap this one.
    fn entry_level(&self) -> usize {
        let is_ours = |level: &usize| {
            let check = |frame: &mlua::Debug| frame.source().source.as_deref() == Some(SANDBOX);
            self.lua.inspect_stack(*level, check) == Some(true)
        };
        let wrappers = usize::from(self.is_wrapped);
        wrappers + (1 + wrappers..).take_while(is_ours).count()
    }

    /// An error as Lua's own libraries raise it, with the caller's position.
    pub fn error(&self, message: impl AsRef<[u8]>) -> mlua::Error {
        let prefix = Position::at(self.lua, self.entry_level() + 1).map(|at| at.prefix());
        let text = [prefix.unwrap_or_default().as_bytes(), message.as_ref()].concat();
        mlua::Error::external(Raised::Text(text))
    }

    pub fn bad_argument(&self, index: usize, reason: impl fmt::Display) -> mlua::Error {
        let names = self.lua.inspect_stack(self.entry_level(), |frame| {
            let names = frame.names();
            (names.name.map(|name| name.into_owned()), names.name_what == Some("method"))
        });
        let (name, is_method) = names.unwrap_or_default();
        let (name, index) = (name.unwrap_or("?".into()), index.saturating_sub(is_method.into()));
        self.error(match index {
            0 if is_method => format!("calling '{name}' on bad self ({reason})"),
            _ => format!("bad argument #{index} to '{name}' ({reason})"),
        })
    }

    pub fn bad_type(&self, index: usize, expected: &str) -> mlua::Error {
        let value = self.value(index).ok().filter(|_| index <= self.count());
        let found = value.as_ref().map_or("no value", type_name);
        self.bad_argument(index, format_args!("{expected} expected, got {found}"))
    }
}
