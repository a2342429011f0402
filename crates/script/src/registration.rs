//! `redis.register_function`, with which a library declares its functions.

use bytes::Bytes;
use foldhash::HashSet;
use mlua::{MultiValue, Result, Table, Value};

use crate::Flags;
use crate::native::{Call, Raised, nothing};
use crate::source::{BAD_NAME, is_name};

#[derive(Clone)]
pub struct Declaration {
    pub name: Bytes,
    pub description: Option<Bytes>,
    pub flags: Flags,
}

#[derive(Default)]
pub struct Declarations {
    pub in_order: Vec<Declaration>,
    names: HashSet<Bytes>,
}

fn refuse<T>(message: &str) -> Result<T> {
    Err(Raised::reply(message.as_bytes()))
}

pub fn declare(call: &Call) -> Result<MultiValue> {
    let Some(declarations) = &mut *call.state.declarations.borrow_mut() else {
        return refuse("redis.register_function can only be called on FUNCTION LOAD command");
    };
    call.meter().hold(2 * size_of::<Declaration>())?;
    let declaration = match (call.count(), call.value(1)?) {
        (1, Value::Table(named)) => from_named(call, &named)?,
        (1, _) => {
            return refuse(
                "calling redis.register_function with a single argument is only applicable to Lua \
                 table (representing named arguments).",
            );
        }
        (2, name) => {
            let refusal = "first argument to redis.register_function must be a string";
            let name = text(call, name, refusal)?;
            if !call.value(2)?.is_function() {
                return refuse("second argument to redis.register_function must be a function");
            }
            Declaration { name, description: None, flags: Flags::empty() }
        }
        _ => return refuse("wrong number of arguments to redis.register_function"),
    };
    if !is_name(&declaration.name) {
        return Err(Raised::reply(BAD_NAME));
    }
    if !declarations.names.insert(declaration.name.clone()) {
        return refuse("Function already exists in the library");
    }
    declarations.in_order.push(declaration);
    nothing()
}

fn text(call: &Call, value: Value, refusal: &str) -> Result<Bytes> {
    let Some(text) = call.lua.coerce_string(value)? else { return refuse(refusal) };
    let text = text.as_bytes();
    call.meter().hold(text.len())?;
    Ok(Bytes::copy_from_slice(&text))
}

fn from_named(call: &Call, named: &Table) -> Result<Declaration> {
    let (mut name, mut description, mut flags) = (None, None, Flags::empty());
    let mut has_callback = false;
    named.for_each(|key: Value, value: Value| {
        let must_be = |argument: &str, kind: &str| {
            format!("{argument} argument given to redis.register_function must be a {kind}")
        };
        let refusal = "named argument key given to redis.register_function is not a string";
        match (&text(call, key, refusal)?.to_ascii_lowercase()[..], value) {
            (b"function_name", value) => {
                name = Some(text(call, value, &must_be("function_name", "string"))?);
            }
            (b"description", value) => {
                description = Some(text(call, value, &must_be("description", "string"))?);
            }
            (b"callback", Value::Function(_)) => has_callback = true,
            (b"callback", _) => return refuse(&must_be("callback", "function")),
            (b"flags", Value::Table(words)) => flags = read_flags(call, &words)?,
            (b"flags", _) => {
                return refuse(
                    "flags argument to redis.register_function must be a table representing \
                     function flags",
                );
            }
            _ => return refuse("unknown argument given to redis.register_function"),
        }
        Ok(())
    })?;
    match name {
        None => refuse("redis.register_function must get a function name argument"),
        Some(_) if !has_callback => refuse("redis.register_function must get a callback argument"),
        Some(name) => Ok(Declaration { name, description, flags }),
    }
}

fn read_flags(call: &Call, words: &Table) -> Result<Flags> {
    const UNKNOWN: &str = "unknown flag given";
    words.sequence_values().try_fold(Flags::empty(), |flags, word| {
        let flag = Flags::from_word(&text(call, word?, UNKNOWN)?.to_ascii_lowercase());
        flag.map_or_else(|| refuse(UNKNOWN), |flag| Ok(flags | flag))
    })
}
