//! The `redis` table.

use std::rc::Rc;

use bytes::Bytes;
use mlua::{Lua, MultiValue, Result, Table, Value};
use rutile_resp::{Protocol, Reply};

use crate::convert::{self, tagged, with_code};
use crate::native::{self, Call, Raised, State, checking_memory_once, nothing, one, truncate};
use crate::{Digest, Server, variadic};

/// The version that clients and scripts are told, and go by when they choose features.
pub const REDIS_VERSION: &str = "8.8.0";

/// How much of a message `redis.log` writes.
const MAX_LOG_BYTES: usize = 1024;

/// The most words of a command that are passed one by one, and not in a table.
const FEW_WORDS: usize = 256;

/// Which of the functions that share [`command`] the script has called.
const CALL: i64 = 0;
const PCALL: i64 = 1;
const ACL_CHECK: i64 = 2;

/// A reply up to this size is handed to Lua with [one check](checking_memory_once) of its memory.
const MAX_SMALL_REPLY_BYTES: u64 = 64 << 10;

// Whoever runs the commands of the script that this thread is running.
scoped_tls_hkt::scoped_thread_local!(pub static mut SERVER: for<'a> &'a mut (dyn Server + 'a));

/// The parts from which the sandbox builds the table.
pub fn parts(lua: &Lua, state: &Rc<State>) -> Result<Table> {
    let parts = native::table(
        lua,
        state,
        &[
            ("error_reply", error_reply),
            ("status_reply", status_reply),
            ("sha1hex", sha1hex),
            ("setresp", setresp),
            ("set_repl", set_repl),
        ],
    )?;
    native::add_variadic(lua, state, &parts, &[("log", log)])?;
    let numbers = REDIS_VERSION.split('.').filter_map(|number| number.parse::<u32>().ok());
    parts.raw_set("REDIS_VERSION", REDIS_VERSION)?;
    parts.raw_set("REDIS_VERSION_NUM", numbers.fold(0, |all, number| all << 8 | number))?;
    let state = Rc::clone(state);
    let holder =
        lua.create_sequence_from([lua.create_function(move |lua, arguments| {
            match SERVER.is_set() {
                true => SERVER.with(|server| command(lua, &state, server, arguments)),
                false => Err(Raised::reply(b"commands cannot run here")),
            }
        })?])?;
    for (name, purpose) in [("call", CALL), ("pcall", PCALL), ("acl_check_cmd", ACL_CHECK)] {
        parts.raw_set(name, variadic::wrap(lua, &holder, FEW_WORDS, Some(purpose))?)?;
    }
    Ok(parts)
}

/// `redis.call`, `redis.pcall` and `redis.acl_check_cmd`.
fn command(
    lua: &Lua,
    state: &State,
    server: &mut dyn Server,
    (purpose, arguments): (i64, MultiValue),
) -> Result<Value> {
    state.trial.forbid()?;
    state.has_run_command.set(true);
    state.meter.release();
    let mut texts = Vec::with_capacity(arguments.len());
    let mut valid = true;
    variadic::for_each(arguments, |argument| {
        match convert::word(&state.meter, &argument)? {
            Some(text) => texts.push(text),
            None => valid = false,
        }
        Ok(())
    })?;
    let refusal = |text: &'static str| Reply::Error(Bytes::from(text));
    let protocol = state.protocol.get();
    let reply = if !valid {
        refusal("ERR Lua redis lib command arguments must be strings or integers")
    } else if texts.is_empty() {
        refusal("ERR Please specify at least one argument for this redis lib call")
    } else if purpose == ACL_CHECK {
        match state.meter.delegate(server, |server| Ok(server.permits(texts)))? {
            Some(permitted) => return Ok(Value::Boolean(permitted)),
            None => refusal("ERR Invalid command passed to redis.acl_check_cmd()"),
        }
    } else {
        state.meter.delegate(server, |server| server.call(texts, protocol))?
    };
    match reply {
        Reply::Error(text) if purpose != PCALL => {
            Err(mlua::Error::external(Raised::Reply(with_code(&text))))
        }
        reply if reply.weight() <= MAX_SMALL_REPLY_BYTES => {
            checking_memory_once(lua, state, || convert::to_lua(lua, reply, protocol))
        }
        reply => convert::to_lua(lua, reply, protocol),
    }
}

/// A table made from the only argument. A misuse is returned as an error, and not raised.
fn reply_of(call: &Call, tag: &str, make: fn(&[u8]) -> Vec<u8>) -> Result<MultiValue> {
    one(match (call.count(), call.value(1)?) {
        (1, Value::String(text)) => tagged(call.lua, tag, call.string(&make(&text.as_bytes()))?)?,
        _ => tagged(call.lua, "err", "ERR wrong number or type of arguments")?,
    })
}

fn error_reply(call: &Call) -> Result<MultiValue> {
    reply_of(call, "err", |text| with_code(text.strip_prefix(b"-").unwrap_or(text)))
}

fn status_reply(call: &Call) -> Result<MultiValue> {
    reply_of(call, "ok", <[u8]>::to_vec)
}

fn sha1hex(call: &Call) -> Result<MultiValue> {
    if call.count() != 1 {
        return Err(Raised::reply(b"wrong number of arguments"));
    }
    let text = call.lua.coerce_string(call.value(1)?)?;
    let text = text.as_ref().map(|text| text.as_bytes());
    let text = text.as_deref().unwrap_or_default();
    call.meter().step(text.len())?;
    one(call.string(Digest::of(text).as_bytes())?)
}

/// The only argument as an integer, which is 0 for what is not a number.
fn setting(call: &Call, name: &str) -> Result<i64> {
    if call.count() != 1 {
        return Err(Raised::reply(format!("redis.{name}() requires one argument.").as_bytes()));
    }
    Ok(call.lua.coerce_number(call.value(1)?)?.map_or(0, truncate))
}

fn setresp(call: &Call) -> Result<MultiValue> {
    call.state.trial.forbid()?;
    call.state.protocol.set(match setting(call, "setresp")? {
        2 => Protocol::Resp2,
        3 => Protocol::Resp3,
        _ => return Err(Raised::reply(b"RESP version must be 2 or 3.")),
    });
    nothing()
}

/// Every write is durable and replicated, so a valid choice changes nothing.
fn set_repl(call: &Call) -> Result<MultiValue> {
    match setting(call, "set_repl")? {
        0..=3 => nothing(),
        _ => Err(Raised::reply(
            b"Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.",
        )),
    }
}

fn log(call: &Call) -> Result<MultiValue> {
    if call.count() < 2 {
        return Err(Raised::reply(b"redis.log() requires two arguments or more."));
    }
    let Some(level) = call.lua.coerce_number(call.value(1)?)? else {
        return Err(Raised::reply(b"First argument must be a number (log level)."));
    };
    let mut line = Vec::new();
    for index in 2..=call.count() {
        if let Some(text) = call.lua.coerce_string(call.value(index)?)? {
            let room = MAX_LOG_BYTES - line.len();
            line.extend(b" ".iter().chain(text.as_bytes().iter()).take(room));
        }
    }
    let line = String::from_utf8_lossy(&line).replace(char::is_control, " ");
    match truncate(level) {
        0..=3 if call.state.trial.is_running() => {}
        0 => tracing::trace!("script:{line}"),
        1 => tracing::debug!("script:{line}"),
        2 => tracing::info!("script:{line}"),
        3 => tracing::warn!("script:{line}"),
        _ => return Err(Raised::reply(b"Invalid log level.")),
    }
    nothing()
}
