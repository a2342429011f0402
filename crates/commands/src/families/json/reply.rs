//! Values as replies: as text, or in the protocol's own types.

use rutile_data::Txn;
use rutile_data::json::{
    Document, Event, Node, Number, PREFETCHED_MEMBERS, Packing, Style, TextWriter, Type, Wanted,
};
use rutile_resp::MAX_BULK_BYTES;

use crate::families::prelude::*;
use crate::json_path::Match;

const TOO_LONG: Error = Error::fixed("ERR the JSON text would be longer than 512 MiB");

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// One text for the whole reply.
    String,
    /// A text for each value.
    Strings,
    /// Numbers, booleans and null in RESP3's types, and a text for any other value.
    Expand1,
    /// Every value in RESP3's types.
    Expand,
}

impl Format {
    pub const UNKNOWN: Error = Error::fixed("ERR wrong reply format");
    pub const NEEDS_RESP3: Error = Error::fixed("ERR FORMAT argument is not supported on RESP2");

    pub fn parse(name: &str) -> Result<Self> {
        match name {
            "STRING" => Ok(Self::String),
            "STRINGS" => Ok(Self::Strings),
            "EXPAND1" => Ok(Self::Expand1),
            "EXPAND" => Ok(Self::Expand),
            _ => Err(Self::UNKNOWN),
        }
    }

    pub fn reply(
        self,
        txn: &mut Txn,
        document: &Document,
        value: &Node,
        style: Style,
    ) -> Result<Reply> {
        let is_word = matches!(value.kind(), Type::Null | Type::Bool(_) | Type::Number(_));
        if self == Self::Expand || self == Self::Expand1 && is_word {
            return nested(txn, document, value, Nesting::Resp3);
        }
        let mut text = Text::new(style);
        text.value(txn, document, value)?;
        Ok(text.into())
    }
}

/// A JSON text that is being put together.
pub struct Text<'a>(TextWriter<'a>);

impl<'a> Text<'a> {
    pub fn new(style: Style<'a>) -> Self {
        Self(TextWriter::new(style))
    }

    pub fn write(&mut self, event: Event) -> Result<()> {
        if self.0.out.len() + self.0.padding_bytes() > MAX_BULK_BYTES {
            return Err(TOO_LONG);
        }
        self.0.write(event);
        Ok(())
    }

    pub fn value(&mut self, txn: &mut Txn, document: &Document, value: &Node) -> Result<()> {
        /// The walk has charged for the value, but not for what a style adds.
        const BYTES_PER_WORK: usize = 1024;
        let before = self.0.out.len();
        document.walk(txn, value, &mut |event| self.write(event))?;
        Ok(txn.charge(((self.0.out.len() - before) / BYTES_PER_WORK) as u64)?)
    }

    /// Writes an array of the values.
    pub fn list(&mut self, txn: &mut Txn, document: &Document, matches: &[Match]) -> Result<()> {
        self.write(Event::Array { len: matches.len() as u64, packing: Packing::Mixed })?;
        for run in matches.chunks(PREFETCHED_MEMBERS) {
            document.prefetch(txn, run.iter().map(|it| &it.found.value), Wanted::Everything)?;
            run.iter().try_for_each(|it| self.value(txn, document, &it.found.value))?;
        }
        self.write(Event::EndArray)
    }
}

impl From<Text<'_>> for Reply {
    fn from(text: Text) -> Self {
        Self::Bulk(text.0.out.into())
    }
}

pub fn number(number: Number) -> Reply {
    match number {
        Number::Integer(value) => Reply::Integer(value),
        _ => Reply::Double(number.as_float()),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nesting {
    /// As JSON.RESP has it: booleans are words, and a container is an array led by its bracket.
    Resp2,
    Resp3,
}

pub fn nested(txn: &mut Txn, document: &Document, value: &Node, nesting: Nesting) -> Result<Reply> {
    let bracket =
        |bracket| Vec::from_iter((nesting == Nesting::Resp2).then_some(Reply::status(bracket)));
    let (mut items, mut outer, mut string) = (Vec::new(), Vec::new(), Vec::new());
    document.walk(txn, value, &mut |event| {
        let item = match event {
            Event::Null => Reply::Null,
            Event::Bool(truth) if nesting == Nesting::Resp3 => Reply::Boolean(truth),
            Event::Bool(truth) => Reply::status(if truth { "true" } else { "false" }),
            Event::Number(value) => number(value),
            Event::Name(name) => Bytes::copy_from_slice(name).into(),
            Event::String { bytes, piece, .. } => {
                string.extend_from_slice(piece);
                if (string.len() as u64) < bytes {
                    return Ok(());
                }
                Reply::Bulk(std::mem::take(&mut string).into())
            }
            Event::Array { .. } | Event::Object { .. } => {
                let opening = if matches!(event, Event::Array { .. }) { "[" } else { "{" };
                outer.push(std::mem::replace(&mut items, bracket(opening)));
                return Ok(());
            }
            Event::EndArray | Event::EndObject => {
                let inner = std::mem::replace(&mut items, outer.pop().unwrap_or_default());
                if nesting == Nesting::Resp3 && matches!(event, Event::EndObject) {
                    let mut inner = inner.into_iter();
                    Reply::map(std::iter::from_fn(|| inner.next().zip(inner.next())))
                } else {
                    Reply::Array(inner)
                }
            }
        };
        items.push(item);
        Result::Ok(())
    })?;
    // Even a short value can take much memory as a reply, and charging is what checks that.
    txn.charge(1)?;
    Ok(items.pop().into())
}
