//! The commands for the arrays in a document.

use rutile_data::json::{Container, Document, Node, Step, Style, Type};
use rutile_resp::Protocol;

use super::reply::Format;
use super::{
    NO_PATH, TOO_DEEP, Update, current, existing, integer, optional_path, parse, parse_operand,
    required, text, utf8, wrong_type,
};
use crate::families::prelude::*;
use crate::json_path::{Path, Search};

fn update<'a>(args: &Args, key: &'a Bytes, path: Path<'a>) -> Update<'a> {
    let applies_to = |kind| kind == Type::Array;
    Update {
        key,
        path,
        command: args.command,
        applies_to,
        problem: "not an array",
        moves_values: true,
    }
}

fn array_at(call: &mut Call, document: &Document, location: &[Step]) -> Result<Container> {
    let value = current(call, document, location)?.value;
    let array = document.container(call.txn, &value)?.filter(|container| !container.is_object());
    array.ok_or_else(|| wrong_type("array"))
}

/// The element that is nearest to an index, which counts from the end if it is negative. It is 0 in an
/// empty array.
fn nearest(index: i64, len: u64) -> u64 {
    match index {
        0.. => len.saturating_sub(1).min(index as u64),
        _ => len.saturating_sub(index.unsigned_abs()),
    }
}

/// The remaining arguments, of which there must be one.
fn values(call: &mut Call, args: &mut Args) -> Result<Vec<Node>> {
    required(&mut args.clone())?;
    args.rest().iter().map(|value| parse(call, utf8(value)?, None)).collect()
}

/// Without an index the values go to the end. Returns the new length.
fn insert_at(
    call: &mut Call,
    document: &mut Document,
    location: &[Step],
    index: Option<i64>,
    values: &[Node],
) -> Result<Option<Reply>> {
    let len = array_at(call, document, location)?.len();
    let index = match index {
        None => Some(len),
        Some(index @ 0..) => Some(index as u64).filter(|index| *index <= len),
        Some(index) => len.checked_sub(index.unsigned_abs()),
    };
    let index = index.ok_or(Error::fixed("ERR index out of bounds"))?;
    call.txn.charge(values.iter().map(Node::work).sum::<u64>() + values.len() as u64 / 16)?;
    if !values.iter().all(|value| value.fits_at(location.len() + 1)) {
        return Err(TOO_DEEP);
    }
    document.insert(call.txn, location, index, values)?;
    Ok(Some((len + values.len() as u64).into()))
}

pub fn append(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, path, values) = (args.bytes()?, Path(text(args)?), values(call, args)?);
    Update { moves_values: false, ..update(args, key, path) }
        .reply(call, |call, document, location| insert_at(call, document, location, None, &values))
}

pub fn insert(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, path, index) = (args.bytes()?, Path(text(args)?), integer(args.bytes()?)?);
    let values = values(call, args)?;
    update(args, key, path).reply(call, |call, document, location| {
        insert_at(call, document, location, Some(index), &values)
    })
}

pub fn pop(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, mut format) = (args.bytes()?, Format::Strings);
    // FORMAT with nothing after it is a legacy path.
    if args.len() > 1 && args.accept("format") {
        format = Format::parse(text(args)?)?;
        if format == Format::String {
            return Err(Format::UNKNOWN);
        }
        if call.session.protocol != Protocol::Resp3 {
            return Err(Format::NEEDS_RESP3);
        }
    }
    let path = optional_path(args)?;
    // As in Redis, an index that is no integer means the last element.
    let index = args.optional().and_then(|index| integer(index).ok()).unwrap_or(-1);
    if path.is_legacy() && format != Format::Strings {
        return Err(Error::fixed("Legacy paths are supported only with FORMAT STRINGS"));
    }
    update(args, key, path).reply(call, |call, document, location| {
        let array = array_at(call, document, location)?;
        let position = nearest(index, array.len());
        let Some(element) = array.get(call.txn, position)? else { return Ok(None) };
        let reply = format.reply(call.txn, document, &element.value, Style::default())?;
        document.remove(call.txn, &[location, &[Step::Index(position)]].concat())?;
        Ok(Some(reply))
    })
}

pub fn trim(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, path) = (args.bytes()?, Path(text(args)?));
    let (start, stop) = (integer(args.bytes()?)?, integer(args.bytes()?)?);
    update(args, key, path).reply(call, |call, document, location| {
        let len = array_at(call, document, location)?.len();
        let (first, last) = (nearest(start, len), nearest(stop, len));
        let kept =
            if len == 0 || start >= len as i64 || first > last { 0..0 } else { first..last + 1 };
        document.trim(call.txn, location, kept.clone())?;
        Ok(Some((kept.end - kept.start).into()))
    })
}

pub fn index(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, path, wanted) = (args.bytes()?, Path(text(args)?), text(args)?);
    let (start, stop) =
        (args.optional().map_or(Ok(0), integer)?, args.optional().map_or(Ok(0), integer)?);
    if !args.is_empty() {
        return Err(Error::arity(args.command));
    }
    let wanted = parse_operand(call, wanted)?;
    let document = existing(call, key)?.ok_or(NO_PATH)?;
    let mut search = Search::new(call.txn, &document);
    let matches = search.values(&path.parse()?)?;
    let mut find = |value: &Node| -> Result<Option<i64>> {
        let positions = |len: u64| match stop {
            0 => nearest(start, len)..len,
            1.. => nearest(start, len)..stop as u64,
            _ => nearest(start, len)..nearest(stop, len),
        };
        if value.kind() != Type::Array {
            return Ok(None);
        }
        Ok(Some(search.position(value, positions, &wanted)?.map_or(-1, |position| position as i64)))
    };
    if path.is_legacy() {
        let first = matches.first().ok_or(NO_PATH)?;
        return Ok(find(&first.found.value)?.ok_or_else(|| wrong_type("array"))?.into());
    }
    matches.iter().map(|it| find(&it.found.value)).collect::<Result<Vec<_>>>().map(Reply::array)
}
