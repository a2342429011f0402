//! `cjson.encode`.

use mlua::{MultiValue, Result, Table, Value};

use super::json::{Choice, Settings};
use super::{MAX_DEPTH, STEPS_PER_VALUE};
use crate::native::{Call, as_number, one, type_name};

pub fn encode(call: &Call) -> Result<MultiValue> {
    let mut encoder = Encoder { call, settings: Settings::in_use(call), out: Vec::new() };
    encoder.value(&call.value(1)?, 0)?;
    one(call.string(&encoder.out)?)
}

struct Encoder<'a> {
    call: &'a Call<'a>,
    settings: Settings,
    out: Vec<u8>,
}

impl Encoder<'_> {
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.call.meter().append(&mut self.out, bytes)
    }

    fn refusal(&self, kind: &str, reason: &str) -> mlua::Error {
        self.call.error(format!("Cannot serialise {kind}: {reason}"))
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        match (value, as_number(value)) {
            (_, Some(number)) => self.number(number),
            (Value::String(text), _) => self.string(&text.as_bytes()),
            (Value::Boolean(true), _) => self.put(b"true"),
            (Value::Boolean(false), _) => self.put(b"false"),
            (Value::Nil | Value::LightUserData(_), _) => self.put(b"null"),
            (Value::Table(table), _) => self.table(table, depth + 1),
            _ => Err(self.refusal(type_name(value), "type not supported")),
        }
    }

    fn number(&mut self, number: f64) -> Result<()> {
        match self.settings.encode_invalid_numbers {
            _ if number.is_finite() => {
                self.put(general(number, self.settings.precision).as_bytes())
            }
            Choice::Off => Err(self.refusal("number", "must not be NaN or Inf")),
            Choice::On => self.put(number.to_string().to_lowercase().as_bytes()),
            Choice::Null => self.put(b"null"),
        }
    }

    fn string(&mut self, mut text: &[u8]) -> Result<()> {
        self.put(b"\"")?;
        let is_special = |byte: &u8| byte.is_ascii_control() || matches!(byte, b'"' | b'\\' | b'/');
        while let Some(index) = text.iter().position(is_special) {
            self.put(&text[..index])?;
            match text[index] {
                8 => self.put(b"\\b"),
                b'\t' => self.put(b"\\t"),
                b'\n' => self.put(b"\\n"),
                12 => self.put(b"\\f"),
                b'\r' => self.put(b"\\r"),
                byte if byte.is_ascii_control() => self.put(format!("\\u{byte:04x}").as_bytes()),
                byte => self.put(&[b'\\', byte]),
            }?;
            text = &text[index + 1..];
        }
        self.put(text)?;
        self.put(b"\"")
    }

    fn table(&mut self, table: &Table, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH.min(self.settings.encode_depth as usize) {
            return Err(self.call.error(format!("Cannot serialise, excessive nesting ({depth})")));
        }
        if let Some(len) = self.array_len(table)? {
            for index in 1..=len {
                self.put(if index == 1 { b"[" } else { b"," })?;
                self.value(&table.raw_get(index)?, depth)?;
            }
            return self.put(b"]");
        }
        self.put(b"{")?;
        let start = self.out.len();
        table.for_each(|key: Value, value: Value| {
            self.key(&key, self.out.len() == start)?;
            self.value(&value, depth)
        })?;
        self.put(b"}")
    }

    fn key(&mut self, key: &Value, is_first: bool) -> Result<()> {
        if !is_first {
            self.put(b",")?;
        }
        match (key, as_number(key)) {
            (Value::String(text), _) => self.string(&text.as_bytes())?,
            (_, Some(number)) => {
                self.put(b"\"")?;
                self.number(number)?;
                self.put(b"\"")?;
            }
            _ => return Err(self.refusal(type_name(key), "table key must be a number or string")),
        }
        self.put(b":")
    }

    /// The last index, if the table is to be an array. An empty one is an object.
    fn array_len(&self, table: &Table) -> Result<Option<i64>> {
        let (mut last, mut count) = (0, 0i64);
        for pair in table.pairs::<Value, bool>() {
            self.call.meter().step(STEPS_PER_VALUE)?;
            let Value::Integer(index @ 1..) = pair?.0 else { return Ok(None) };
            (last, count) = (last.max(index), count + 1);
        }
        let Settings { sparse_convert, sparse_ratio, sparse_safe, .. } = self.settings;
        let is_sparse = sparse_ratio > 0
            && last > count.saturating_mul(sparse_ratio.into()).max(sparse_safe.into());
        if is_sparse && sparse_convert == Choice::Off {
            return Err(self.refusal("table", "excessively sparse array"));
        }
        Ok((last > 0 && !is_sparse).then_some(last))
    }
}

/// A finite number as C's `%.*g` prints it.
fn general(number: f64, precision: i32) -> String {
    fn trim(digits: &str) -> &str {
        if digits.contains('.') {
            digits.trim_end_matches('0').trim_end_matches('.')
        } else {
            digits
        }
    }
    if number != 0.0 && number.fract() == 0.0 && number.abs() < 10f64.powi(precision) {
        return (number as i64).to_string();
    }
    let scientific = format!("{number:.*e}", precision as usize - 1);
    let (digits, exponent) = scientific.split_once('e').unwrap_or_default();
    match exponent.parse::<i32>().unwrap_or(0) {
        exponent if (-4..precision).contains(&exponent) => {
            trim(&format!("{number:.*}", (precision - 1 - exponent) as usize)).to_owned()
        }
        exponent => format!("{}e{exponent:+03}", trim(digits)),
    }
}
