//! Replies as Lua values, and Lua values as replies and as the words of a command.

use bytes::Bytes;
use mlua::{IntoLua, Lua, Result, Table, Value};
use rutile_resp::{Protocol, Reply, write_double};

use crate::meter::Meter;
use crate::native::{as_number, truncate};
use crate::source::until_zero;

/// A table nested deeper, as one that holds itself is, becomes an error within the reply.
const MAX_REPLY_DEPTH: usize = 1000;

/// An argument of `redis.call` as a word of the command, unless it is of the wrong type.
pub fn word(meter: &Meter, value: &Value) -> Result<Option<Bytes>> {
    meter.hold(size_of::<Bytes>())?;
    if let Value::String(text) = value {
        let text = text.as_bytes();
        meter.hold(text.len())?;
        return Ok(Some(Bytes::copy_from_slice(&text)));
    }
    Ok(as_number(value).map(|number| {
        if number.is_nan() && number.is_sign_negative() {
            return Bytes::from_static(b"-nan");
        }
        let mut text = Vec::new();
        // Adding zero drops the sign of a negative zero.
        write_double(number + 0.0, &mut text);
        text.into()
    }))
}

/// A table of one field.
pub fn tagged(lua: &Lua, tag: &str, value: impl IntoLua) -> Result<Value> {
    let table = lua.create_table_with_capacity(0, 1)?;
    table.raw_set(tag, value).map(|()| Value::Table(table))
}

/// An error's text with a code in front, which is `ERR` if it has only one word.
pub fn with_code(text: &[u8]) -> Vec<u8> {
    let text = until_zero(text);
    let (code, mut message) = match memchr::memchr(b' ', text) {
        Some(space) => (&text[..space], &text[space + 1..]),
        None => (&b"ERR"[..], text),
    };
    while let [b'\r' | b'\n', rest @ ..] | [rest @ .., b'\r' | b'\n'] = message {
        message = rest;
    }
    [code, b" ", message].concat()
}

pub fn to_lua(lua: &Lua, reply: Reply, protocol: Protocol) -> Result<Value> {
    let resp3 = protocol == Protocol::Resp3;
    let string = |bytes: &[u8]| lua.create_string(bytes).map(Value::String);
    let sequence = |len: usize, items: &mut dyn Iterator<Item = Reply>| -> Result<Value> {
        let table = lua.create_table_with_capacity(len, 0)?;
        for (index, item) in items.enumerate() {
            table.raw_seti(index + 1, to_lua(lua, item, protocol)?)?;
        }
        Ok(Value::Table(table))
    };
    let map = |tag: &str, pairs: &mut dyn Iterator<Item = (Reply, Reply)>| -> Result<Value> {
        let table = lua.create_table()?;
        for (key, value) in pairs {
            table.raw_set(to_lua(lua, key, protocol)?, to_lua(lua, value, protocol)?)?;
        }
        tagged(lua, tag, table)
    };
    let verbatim = |format: &[u8], text: &[u8]| {
        let fields = [("string", string(text)?), ("format", string(format)?)];
        tagged(lua, "verbatim_string", lua.create_table_from(fields)?)
    };
    match reply {
        Reply::Status(text) => tagged(lua, "ok", string(&text)?),
        Reply::Error(text) => tagged(lua, "err", string(&with_code(&text))?),
        Reply::Integer(number) => Ok(Value::Number(number as f64)),
        Reply::Boolean(truth) if resp3 => Ok(Value::Boolean(truth)),
        Reply::Boolean(truth) => Ok(Value::Integer(truth.into())),
        Reply::Double(number) if resp3 => tagged(lua, "double", number),
        Reply::Double(number) => {
            let mut text = Vec::new();
            write_double(number, &mut text);
            string(&text)
        }
        Reply::Decimal(text) if resp3 => tagged(
            lua,
            "double",
            str::from_utf8(&text).ok().and_then(|text| text.parse::<f64>().ok()),
        ),
        Reply::BigNumber(digits) if resp3 => tagged(lua, "big_number", string(&digits)?),
        Reply::Verbatim(text) if resp3 => verbatim(b"txt", &text),
        Reply::Formatted(format, text) if resp3 => verbatim(&format, &text),
        Reply::Bulk(text)
        | Reply::BigNumber(text)
        | Reply::Decimal(text)
        | Reply::Verbatim(text)
        | Reply::Formatted(_, text) => string(&text),
        Reply::Null | Reply::NullArray if resp3 => Ok(Value::Nil),
        Reply::Null | Reply::NullArray => Ok(Value::Boolean(false)),
        Reply::Set(items) if resp3 => {
            map("set", &mut items.into_iter().map(|item| (item, Reply::Boolean(true))))
        }
        Reply::Pushes(frames) => sequence(frames.len(), &mut frames.into_iter().map(Reply::Array)),
        Reply::Array(items) | Reply::Set(items) => sequence(items.len(), &mut items.into_iter()),
        Reply::Map(pairs) if resp3 => map("map", &mut pairs.into_iter()),
        Reply::Pairs(pairs) if resp3 => {
            sequence(pairs.len(), &mut pairs.into_iter().map(|(a, b)| Reply::Array(vec![a, b])))
        }
        Reply::Map(pairs) | Reply::Pairs(pairs) => {
            sequence(pairs.len() * 2, &mut pairs.into_iter().flat_map(|(a, b)| [a, b]))
        }
    }
}

/// Turns what a script returns into its reply. No metamethod runs.
pub struct Replier<'a> {
    pub meter: &'a Meter,
    /// The script's choice, which decides only what booleans become.
    pub protocol: Protocol,
}

impl Replier<'_> {
    pub fn reply(&self, value: Value, depth: usize) -> Result<Reply> {
        // Tables may share their parts, so a reply can be far larger than Lua's heap.
        self.meter.hold(size_of::<Reply>())?;
        Ok(match value {
            Value::String(text) => Reply::Bulk(self.copy(&text.as_bytes())?),
            Value::Boolean(truth) if self.protocol == Protocol::Resp3 => Reply::Boolean(truth),
            Value::Boolean(true) => Reply::Integer(1),
            Value::Table(_) if depth >= MAX_REPLY_DEPTH => {
                Reply::Error("ERR reached lua stack limit".into())
            }
            Value::Table(table) => match self.scalar(&table)? {
                Some(reply) => reply,
                None => self.collection(&table, depth + 1)?,
            },
            other => as_number(&other).map_or(Reply::Null, |number| truncate(number).into()),
        })
    }

    fn copy(&self, bytes: &[u8]) -> Result<Bytes> {
        self.meter.hold(bytes.len())?;
        Ok(Bytes::copy_from_slice(bytes))
    }

    fn text(&self, table: &Table, field: &str) -> Result<Option<Bytes>> {
        let value = table.raw_get::<Value>(field)?;
        value.as_string().map(|text| self.copy(&text.as_bytes())).transpose()
    }

    fn scalar(&self, table: &Table) -> Result<Option<Reply>> {
        if let Some(text) = self.text(table, "err")? {
            return Ok(Some(Reply::Error(error_line(&text))));
        }
        if let Some(text) = self.text(table, "ok")? {
            return Ok(Some(Reply::Status(text.slice_ref(until_zero(&text)))));
        }
        if let Some(number) = as_number(&table.raw_get("double")?) {
            return Ok(Some(Reply::Double(number)));
        }
        if let Some(digits) = self.text(table, "big_number")? {
            let unbroken = |byte: &u8| if matches!(byte, b'\r' | b'\n') { b' ' } else { *byte };
            return Ok(Some(Reply::BigNumber(digits.iter().map(unbroken).collect())));
        }
        if let Value::Table(verbatim) = table.raw_get("verbatim_string")?
            && let Some(format) = self.text(&verbatim, "format")?
            && let Some(text) = self.text(&verbatim, "string")?
        {
            let padded = |index| until_zero(&format).get(index).copied().unwrap_or(b' ');
            return Ok(Some(Reply::Formatted(std::array::from_fn(padded), text)));
        }
        Ok(None)
    }

    fn collection(&self, table: &Table, depth: usize) -> Result<Reply> {
        if let Value::Table(map) = table.raw_get("map")? {
            let mut pairs = Vec::new();
            map.for_each(|key, value| {
                pairs.push((self.reply(key, depth)?, self.reply(value, depth)?));
                Ok(())
            })?;
            return Ok(Reply::Map(pairs));
        }
        let mut items = Vec::new();
        if let Value::Table(set) = table.raw_get("set")? {
            set.for_each(|key, _: bool| self.reply(key, depth).map(|item| items.push(item)))?;
            return Ok(Reply::Set(items));
        }
        loop {
            match table.raw_get(items.len() + 1)? {
                Value::Nil => return Ok(Reply::Array(items)),
                item => items.push(self.reply(item, depth)?),
            }
        }
    }
}

/// What Redis sends of a script's error text.
pub fn error_line(text: &[u8]) -> Bytes {
    let mut text = until_zero(text);
    while let [rest @ .., b'\r' | b'\n'] = text {
        text = rest;
    }
    Bytes::copy_from_slice(text)
}
