//! The thread's interpreter, and running code in it.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use foldhash::HashMap;
use mlua::{
    ChunkMode, Function, HookTriggers, Lua, LuaOptions, MultiValue, RegistryKey, StdLib, Table,
    Value, VmState,
};
use rutile_resp::Reply;

use crate::convert::{Replier, error_line, tagged};
use crate::native::{
    self, Call, Position, Raised, SANDBOX, State, checking_memory_once, nothing, one,
};
use crate::registration::{self, Declarations};
use crate::source::{Code, MAX_SOURCE_BYTES, until_zero};
use crate::{
    Declaration, Digest, Error, Halt, Leftover, Library, Limits, Result, Script, Server, api,
    leftovers, libraries,
};

/// A few microseconds of Lua.
const INSTRUCTIONS_PER_TICK: u32 = 500;
/// An interpreter that holds more after a script, in compiled code or garbage, is dropped.
const MAX_IDLE_BYTES: usize = 32 << 20;
/// Compiling cannot be interrupted, so it is paid for beforehand.
const COMPILED_BYTES_PER_WORK: usize = 64;
/// Keys and arguments up to this size are handed to Lua with [one check](checking_memory_once) of its memory.
const MAX_SMALL_INPUT_BYTES: usize = 64 << 10;
/// How far up the stack an error looks for the script's own code.
const MAX_WRAPPER_LEVELS: usize = 16;
/// What Lua raises when an allocation is refused.
const NO_MEMORY: &str = "not enough memory";

thread_local! {
    /// Empty while it is in use, so that a panic drops it.
    static IDLE: Cell<Option<Box<Interpreter>>> = const { Cell::new(None) };
}

/// One use of the interpreter.
pub struct Run<'a> {
    pub server: &'a mut dyn Server,
    pub limits: Limits,
    /// Setting it halts the script.
    pub killed: Option<Arc<AtomicBool>>,
}

/// What a script or function is called with.
type Input<'a> = (&'a [Bytes], &'a [Bytes]);

impl Run<'_> {
    /// Checks that a script compiles.
    pub fn check(self, script: &Script) -> Result<()> {
        self.with(|interpreter, server| interpreter.script(script, server).map(drop))
    }

    pub fn eval(self, script: &Script, input: Input) -> Result<Reply> {
        let judges = self.limits.refuses_leftovers;
        self.with(|interpreter, server| {
            let chunk = interpreter.script(script, server)?;
            interpreter.run(chunk, None, script.digest().as_bytes(), input, judges, server)
        })
    }

    /// Runs a library, to learn which functions it registers.
    pub fn declare(self, library: &Library) -> Result<Vec<Declaration>> {
        self.with(|interpreter, server| {
            let chunk = interpreter.library(library, server)?;
            let Interpreter { lua, state, declare, .. } = interpreter;
            state.declarations.replace(Some(Declarations::default()));
            match lua.registry_value::<Function>(declare)?.call::<(bool, Value)>(chunk)? {
                (true, _) => Ok(state.declarations.take().unwrap_or_default().in_order),
                (false, error) => {
                    let text = interpreter.describe(error)?;
                    Err(Raised::reply(&[b"Error registering functions: ", &text[..]].concat()))
                }
            }
        })
    }

    /// Calls the function that the library registers at `index`, counted from 0. The library's own
    /// code runs only in the thread's first call.
    pub fn call(self, library: &Library, index: usize, name: &[u8], input: Input) -> Result<Reply> {
        let judges = self.limits.refuses_leftovers;
        self.with(|interpreter, server| {
            let chunk = interpreter.library(library, server)?;
            interpreter.run(chunk, Some(index), name, input, judges, server)
        })
    }

    fn with<T>(
        self,
        work: impl FnOnce(&mut Interpreter, &mut dyn Server) -> mlua::Result<T>,
    ) -> Result<T> {
        let failed = |error: mlua::Error| Error::raised(&[error.to_string().as_bytes()]);
        let mut interpreter = IDLE.take().map_or_else(Interpreter::new, Ok).map_err(failed)?;
        let Interpreter { lua, state, .. } = &*interpreter;
        let most = lua.used_memory().saturating_add(self.limits.memory_bytes);
        lua.set_memory_limit(most.min(isize::MAX as usize)).map_err(failed)?;
        state.meter.start(self.limits, self.killed, self.server.allowance());
        let result = work(&mut interpreter, self.server).map_err(|error| {
            if let Some(leftover) = error.downcast_ref::<Leftover>() {
                return Error::Left(leftover.clone());
            }
            match Raised::of(&error) {
                Some(Raised::Reply(text)) => Error::Raised(error_line(&text)),
                Some(Raised::Text(text)) => Error::raised(&[&error_line(&text)]),
                None => Error::Halted(Halt::Memory),
            }
        });
        let result = interpreter.state.meter.finish(self.server).map_err(Error::Halted).and(result);
        interpreter.state.reset();
        let is_full = matches!(result, Err(Error::Halted(Halt::Memory)));
        if !is_full && interpreter.lua.used_memory() <= MAX_IDLE_BYTES {
            IDLE.set(Some(interpreter));
        }
        result
    }
}

/// What lasts is kept in Lua's registry, since mlua has few direct references to give out.
struct Interpreter {
    lua: Lua,
    state: Rc<State>,
    compiled: HashMap<Digest, RegistryKey>,
    /// The sandbox's ways in.
    run: RegistryKey,
    settle: RegistryKey,
    declare: RegistryKey,
}

impl Interpreter {
    fn new() -> mlua::Result<Box<Self>> {
        // Opening `os` gives the functions of `c/helpers.c`.
        let standard = StdLib::TABLE | StdLib::STRING | StdLib::MATH | StdLib::OS;
        let lua = Lua::new_with(standard, LuaOptions::new())?;
        let state = Rc::<State>::default();
        let core = native::table(
            &lua,
            &state,
            &[
                ("compile", load_string),
                ("declare", registration::declare),
                ("halted", |call| one(Value::Boolean(call.meter().is_halted()))),
                ("locate", locate),
                ("note_coroutine", |call| {
                    call.state.has_made_coroutine.set(true);
                    // Each coroutine counts its instructions afresh.
                    call.meter().tick().and(nothing())
                }),
                ("recover", |call| one(recover(call.lua, call.state, call.value(1)?)?)),
                ("tick", |call| call.meter().tick().and(nothing())),
            ],
        )?;
        let library_class = leftovers::library_class(&lua, &state)?;
        let parts = (core, api::parts(&lua, &state)?, libraries::all(&lua, &state)?, library_class);
        let sandbox = lua.load(include_str!("sandbox.lua")).set_name(SANDBOX);
        let (run, settle, declare) = sandbox.call(parts)?;
        // Coroutines inherit a global hook.
        let hooked = Rc::clone(&state);
        let triggers = HookTriggers::new().every_nth_instruction(INSTRUCTIONS_PER_TICK);
        lua.set_global_hook(triggers, move |_, _| {
            hooked.meter.tick()?;
            hooked.trial.tick()?;
            Ok(VmState::Continue)
        })?;
        Ok(Box::new(Self { lua, state, compiled: HashMap::default(), run, settle, declare }))
    }

    fn script(&mut self, script: &Script, server: &mut dyn Server) -> mlua::Result<Function> {
        self.chunk(&script.code, "@user_script", "script (new function)", server)
    }

    fn library(&mut self, library: &Library, server: &mut dyn Server) -> mlua::Result<Function> {
        self.chunk(&library.code, "@user_function", "function", server)
    }

    fn chunk(
        &mut self,
        code: &Code,
        name: &str,
        kind: &str,
        server: &mut dyn Server,
    ) -> mlua::Result<Function> {
        if let Some(key) = self.compiled.get(&code.digest) {
            return self.lua.registry_value(key);
        }
        let work = (code.text.len() / COMPILED_BYTES_PER_WORK) as u64;
        let compiled = self.state.meter.delegate(server, |server| {
            server.charge(work).map(|()| compile(&self.lua, &code.text, name))
        })?;
        let chunk = compiled?.map_err(|message| {
            Raised::reply(format!("Error compiling {kind}: {message}").as_bytes())
        })?;
        self.compiled.insert(code.digest, self.lua.create_registry_value(&chunk)?);
        Ok(chunk)
    }

    /// With an `index`, the chunk is a library. With `judges`, leftovers that matter are an error.
    fn run(
        &self,
        chunk: Function,
        index: Option<usize>,
        name: &[u8],
        (keys, arguments): Input,
        judges: bool,
        server: &mut dyn Server,
    ) -> mlua::Result<Reply> {
        let Self { lua, state, .. } = self;
        let strings = |words: &[Bytes]| -> mlua::Result<Table> {
            let table = lua.create_table_with_capacity(words.len(), 0)?;
            for (index, word) in words.iter().enumerate() {
                table.raw_seti(index + 1, lua.create_string(word)?)?;
            }
            Ok(table)
        };
        let tables = || Ok((strings(keys)?, strings(arguments)?));
        let words = keys.iter().chain(arguments);
        let bytes: usize = words.map(|word| size_of::<Bytes>() + word.len()).sum();
        let (keys_table, arguments) = if bytes <= MAX_SMALL_INPUT_BYTES {
            checking_memory_once(lua, state, tables)?
        } else {
            tables()?
        };
        api::SERVER.set(server, || {
            let run: Function = lua.registry_value(&self.run)?;
            let outcome = run.call((chunk, index, keys_table, arguments))?;
            // The reply comes first, since it may be made from a table that settling empties.
            let reply = self.reply(outcome, name);
            state.meter.check()?;
            let setting =
                state.unused_setting().filter(|_| judges && keys.is_empty() && reply.is_ok());
            let variable = if index.is_some() { self.settle(judges)? } else { None };
            match variable.or(setting) {
                Some(leftover) => Err(mlua::Error::external(leftover)),
                None => reply,
            }
        })
    }

    /// Undoes what the function that has just run has changed in its library.
    fn settle(&self, judges: bool) -> mlua::Result<Option<Leftover>> {
        let settle: Function = self.lua.registry_value(&self.settle)?;
        let name: Option<mlua::String> = settle.call(judges)?;
        Ok(name.map(|name| Leftover::Variable(name.to_string_lossy())))
    }

    fn reply(&self, (succeeded, value): (bool, Value), name: &[u8]) -> mlua::Result<Reply> {
        let state = &self.state;
        state.meter.check()?;
        if succeeded {
            state.meter.release();
            return Replier { meter: &state.meter, protocol: state.protocol.get() }.reply(value, 0);
        }
        let mut text = self.describe(value)?;
        if let Some(Position { source, line, .. }) = state.failed_at.take() {
            text.extend([b" script: ", name, format!(", on {source}:{line}.").as_bytes()].concat());
        }
        Err(mlua::Error::external(Raised::Reply(text)))
    }

    /// The text, with a code, of an error that nothing caught.
    fn describe(&self, error: Value) -> mlua::Result<Vec<u8>> {
        let (code, text) = match recover(&self.lua, &self.state, error)? {
            Value::Table(table) => match self.lua.coerce_string(table.raw_get("err")?)? {
                Some(text) => ("", text.as_bytes().to_vec()),
                None => ("ERR ", b"unknown error".to_vec()),
            },
            other => match self.lua.coerce_string(other.clone())? {
                Some(text) => ("ERR ", text.as_bytes().to_vec()),
                None => ("ERR ", other.to_string()?.into()),
            },
        };
        Ok([code.as_bytes(), until_zero(&text)].concat())
    }
}

/// The function, or what is wrong with its text. Bytecode could corrupt memory, and is refused.
fn compile(
    lua: &Lua,
    text: &[u8],
    name: &str,
) -> mlua::Result<std::result::Result<Function, String>> {
    if text.len() > MAX_SOURCE_BYTES {
        return Ok(Err(format!("the source is longer than {MAX_SOURCE_BYTES} bytes")));
    }
    match lua.load(text).set_name(name).set_mode(ChunkMode::Text).into_function() {
        Ok(function) => Ok(Ok(function)),
        Err(mlua::Error::SyntaxError { message, .. } | mlua::Error::RuntimeError(message)) => {
            Ok(Err(message))
        }
        Err(other) => Err(other),
    }
}

fn load_string(call: &Call) -> mlua::Result<MultiValue> {
    /// More than an error shows of a chunk's name.
    const MAX_NAME_BYTES: usize = 256;
    let text = call.text(1)?;
    let name = if call.value(2)?.is_nil() { text.clone() } else { call.text(2)? };
    let (text, name) = (text.as_bytes(), name.as_bytes());
    let name = String::from_utf8_lossy(until_zero(&name[..name.len().min(MAX_NAME_BYTES)]));
    call.meter().step(text.len())?;
    match compile(call.lua, &text, &name)? {
        Ok(function) => one(Value::Function(function)),
        Err(message) => Ok(vec![Value::Nil, call.string(message.as_bytes())?].into()),
    }
}

/// Notes the innermost line of the script, while an error is being raised.
fn locate(call: &Call) -> mlua::Result<MultiValue> {
    let position = (1..MAX_WRAPPER_LEVELS).find_map(|level| Position::at(call.lua, level));
    call.state.failed_at.replace(position);
    nothing()
}

/// A caught error as the script is to see it. Fails if the script must not go on.
fn recover(lua: &Lua, state: &State, error: Value) -> mlua::Result<Value> {
    state.meter.check()?;
    let string = |text: &[u8]| lua.create_string(text).map(Value::String);
    match &error {
        Value::Error(error) => match Raised::of(error) {
            Some(Raised::Text(text)) => string(&text),
            Some(Raised::Reply(text)) => tagged(lua, "err", string(&text)?),
            None => Err(state.meter.halt(Halt::Memory)),
        },
        Value::String(text) if *text == NO_MEMORY => Err(state.meter.halt(Halt::Memory)),
        // One of Lua's functions has blamed the line of the sandbox that called it.
        Value::String(text) => {
            let text = text.as_bytes();
            let Some([b':', rest @ ..]) = text.strip_prefix(&SANDBOX.as_bytes()[1..]) else {
                return Ok(error.clone());
            };
            let message = rest.splitn(2, |byte| *byte == b' ').last().unwrap_or(rest);
            let prefix = state.failed_at.borrow().as_ref().map(Position::prefix);
            string(&[prefix.unwrap_or_default().as_bytes(), message].concat())
        }
        _ => Ok(error.clone()),
    }
}
