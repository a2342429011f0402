//! The functions of `string` that a short script could keep busy for years.
//!
//! The sandbox builds `gmatch`, and `gsub` with a function or table, on `search`.

use std::ops::Range;
use std::rc::Rc;

use mlua::{Lua, MultiValue, Result, Table, Value};

use super::pattern::{Capture, Matcher};
use crate::native::{self, Call, State, nothing, one};
use crate::source::until_zero;

/// A pattern with none of these is plain text.
const SPECIAL: &[u8] = b"^$*+?.([%-";

pub fn library(lua: &Lua, state: &Rc<State>) -> Result<Table> {
    native::table(
        lua,
        state,
        &[
            ("find", find),
            ("match", first_match),
            ("rep", rep),
            ("check", check),
            ("search", search),
            ("replace", replace),
        ],
    )
}

fn rep(call: &Call) -> Result<MultiValue> {
    let text = call.text(1)?;
    let (text, count) = (text.as_bytes(), usize::try_from(call.integer(2)?).unwrap_or(0));
    call.meter().fit(text.len().saturating_mul(count))?;
    one(call.string(&text.repeat(count))?)
}

/// The offset that the third argument names. A negative one counts from the end.
fn start(call: &Call, len: usize) -> Result<usize> {
    let (position, len) = (call.integer_or(3, 1)?, len as i64);
    Ok(if position < 0 { position + len } else { position - 1 }.clamp(0, len) as usize)
}

/// The first and last positions of a match.
fn bounds(found: &Range<usize>) -> Vec<Value> {
    vec![Value::Number((found.start + 1) as f64), Value::Number(found.end as f64)]
}

fn is_true(value: &Value) -> bool {
    !matches!(value, Value::Nil | Value::Boolean(false))
}

fn find(call: &Call) -> Result<MultiValue> {
    let (text, pattern) = (call.text(1)?, call.text(2)?);
    let (text, pattern) = (text.as_bytes(), pattern.as_bytes());
    let from = start(call, text.len())?;
    if is_true(&call.value(4)?) || !until_zero(&pattern).iter().any(|byte| SPECIAL.contains(byte)) {
        let offset = memchr::memmem::find(&text[from..], &pattern);
        call.meter().step(offset.unwrap_or(text.len()))?;
        let Some(offset) = offset else { return one(Value::Nil) };
        return Ok(bounds(&(from + offset..from + offset + pattern.len())).into());
    }
    let mut matcher = Matcher::new(call, &text, &pattern, true);
    let Some(found) = matcher.search(from)? else { return one(Value::Nil) };
    let mut values = bounds(&found);
    matcher.push_captures(matcher.capture_count(), &found, &mut values)?;
    Ok(values.into())
}

fn first_match(call: &Call) -> Result<MultiValue> {
    let (text, pattern) = (call.text(1)?, call.text(2)?);
    let (text, pattern) = (text.as_bytes(), pattern.as_bytes());
    let mut matcher = Matcher::new(call, &text, &pattern, true);
    let Some(found) = matcher.search(start(call, text.len())?)? else { return one(Value::Nil) };
    let mut values = Vec::new();
    matcher.push_captures(matcher.capture_count().max(1), &found, &mut values)?;
    Ok(values.into())
}

/// The text, the pattern and the most replacements, from the arguments of `gsub`.
fn check(call: &Call) -> Result<MultiValue> {
    let (text, pattern) = (Value::String(call.text(1)?), Value::String(call.text(2)?));
    Ok(vec![text, pattern, Value::Integer(call.integer_or(4, i64::MAX)?)].into())
}

/// Takes a text, a pattern, a position and whether `^` anchors. Gives a match's bounds and captures.
fn search(call: &Call) -> Result<MultiValue> {
    let (text, pattern) = (call.text(1)?, call.text(2)?);
    let (text, pattern) = (text.as_bytes(), pattern.as_bytes());
    let mut matcher = Matcher::new(call, &text, &pattern, is_true(&call.value(4)?));
    let Some(found) = matcher.search(call.integer(3)? as usize - 1)? else { return nothing() };
    let mut values = bounds(&found);
    matcher.push_captures(matcher.capture_count().max(1), &found, &mut values)?;
    Ok(values.into())
}

/// `gsub` with a string.
fn replace(call: &Call) -> Result<MultiValue> {
    let (text, pattern, most) = (call.text(1)?, call.text(2)?, call.integer_or(4, i64::MAX)?);
    let Some(template) = call.lua.coerce_string(call.value(3)?)? else {
        return Err(call.bad_argument(3, "string/function/table expected"));
    };
    let (text, pattern, template) = (text.as_bytes(), pattern.as_bytes(), template.as_bytes());
    let mut matcher = Matcher::new(call, &text, &pattern, true);
    let most = if matcher.is_anchored { most.min(1) } else { most };
    let (mut out, mut count, mut copied, mut from) = (Vec::new(), 0, 0, 0);
    let mut append = |bytes: &[u8]| call.meter().append(&mut out, bytes);
    while count < most
        && let Some(found) = matcher.search(from)?
    {
        append(&text[copied..found.start])?;
        let mut rest = &template[..];
        while let Some(escape) = memchr::memchr(b'%', rest) {
            append(&rest[..escape])?;
            // At the end of the template, Lua reads the zero that ends its strings.
            match rest.get(escape + 1).copied().unwrap_or(0) {
                b'0' => append(&text[found.clone()])?,
                digit @ b'1'..=b'9' => match matcher.capture((digit - b'1').into(), &found)? {
                    Capture::Text(captured) => append(captured)?,
                    Capture::Position(position) => append(position.to_string().as_bytes())?,
                },
                literal => append(&[literal])?,
            }
            rest = rest.get(escape + 2..).unwrap_or_default();
        }
        append(rest)?;
        (count, copied, from) = (count + 1, found.end, found.end.max(found.start + 1));
    }
    append(&text[copied..])?;
    Ok(vec![call.string(&out)?, Value::Integer(count)].into())
}
