//! The commands that change numbers, booleans and strings.

use rutile_data::json::{Event, Found, Node, Number, Packing, Style, Type};
use rutile_resp::Protocol;

use super::reply::{self, Text};
use super::{Update, current, parse_operand, text, wrong_type};
use crate::families::prelude::*;
use crate::json_path::Path;

const OVERFLOW: Error = Error::fixed("ERR numeric overflow");
const NOT_A_NUMBER: Error = Error::fixed("ERR result is not a number");

#[derive(Clone, Copy)]
struct Operation {
    on_integers: fn(i128, i128) -> Option<i128>,
    on_floats: fn(f64, f64) -> f64,
}

pub fn add(call: &mut Call, args: &mut Args) -> Result<Reply> {
    calculate(call, args, Operation { on_integers: i128::checked_add, on_floats: |a, b| a + b })
}

pub fn multiply(call: &mut Call, args: &mut Args) -> Result<Reply> {
    calculate(call, args, Operation { on_integers: i128::checked_mul, on_floats: |a, b| a * b })
}

pub fn raise(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let on_integers = |base: i128, power: i128| base.checked_pow(power.try_into().ok()?);
    calculate(call, args, Operation { on_integers, on_floats: f64::powf })
}

impl Operation {
    /// `packing` is that of the array that holds `value`. Integers above `i64::MAX` stay integers only
    /// in a packed array, and its floats are rounded to its type if they are within its range.
    fn apply(self, value: Number, operand: Number, packing: Packing) -> Result<Number> {
        let is_allowed =
            |number: &Number| packing != Packing::Mixed || !matches!(number, Number::Unsigned(_));
        let integer = |number| Some(number).filter(is_allowed)?.as_integer();
        if let Some((value, operand)) = integer(value).zip(integer(operand)) {
            let result = (self.on_integers)(value, operand).and_then(Number::of_integer);
            return result.filter(is_allowed).ok_or(OVERFLOW);
        }
        let result = (self.on_floats)(value.as_float(), operand.as_float());
        let error =
            if matches!(packing, Packing::F32 | Packing::F64) { OVERFLOW } else { NOT_A_NUMBER };
        Number::of_float(packing.round(result)).or(Number::of_float(result)).ok_or(error)
    }
}

fn calculate(call: &mut Call, args: &mut Args, operation: Operation) -> Result<Reply> {
    let (key, path, operand) = (args.bytes()?, Path(text(args)?), text(args)?);
    let update = Update {
        key,
        path,
        command: args.command,
        applies_to: |kind| matches!(kind, Type::Number(_)),
        problem: "does not contains a number",
        moves_values: false,
    };
    // The operand counts only if there is a match.
    let operand = match parse_operand(call, operand).map(|operand| operand.kind()) {
        Ok(Type::Number(number)) => Ok(number),
        Ok(_) => Err(Bytes::from("bad input number")),
        Err(Error::Reply(text)) => Err(text),
        Err(error) => return Err(error),
    };
    let is_resp3 = call.session.protocol == Protocol::Resp3;
    let is_legacy = path.is_legacy() && !is_resp3;
    let results = update.run(call, is_legacy, |call, document, location| {
        let operand = operand.clone().map_err(Error::Reply)?;
        let Found { value, packing } = current(call, document, location)?;
        let Type::Number(value) = value.kind() else { return Ok(None) };
        let result = operation.apply(value, operand, packing)?;
        document.set_number(call.txn, location, result)?;
        Ok(Some(result))
    })?;
    if is_resp3 {
        return Ok(Reply::array(results.into_iter().map(|result| result.map(reply::number))));
    }
    let mut text = Text::new(Style::default());
    let start = Event::Array { len: results.len() as u64, packing: Packing::Mixed };
    let [start, end] = [start, Event::EndArray].map(|bracket| (!is_legacy).then_some(bracket));
    let numbers = results.into_iter().map(|result| result.map_or(Event::Null, Event::Number));
    start.into_iter().chain(numbers).chain(end).try_for_each(|event| text.write(event))?;
    Ok(text.into())
}

pub fn toggle(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, path) = (args.bytes()?, Path(text(args)?));
    let update = Update {
        key,
        path,
        command: args.command,
        applies_to: |kind| matches!(kind, Type::Bool(_)),
        problem: "not a bool",
        moves_values: false,
    };
    update.reply(call, |call, document, location| {
        let truth = current(call, document, location)?.value.kind() != Type::Bool(true);
        document.set(call.txn, location, &Node::of_bool(truth))?;
        Ok(Some(if path.is_legacy() { truth.to_string().into() } else { truth.into() }))
    })
}

pub fn append_text(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let path = if args.len() > 1 { Path(text(args)?) } else { Path::DEFAULT };
    let update = Update {
        key,
        path,
        command: args.command,
        applies_to: |kind| matches!(kind, Type::String { .. }),
        problem: "not a string",
        moves_values: false,
    };
    let (suffix_text, mut parsed) = (text(args)?, None);
    update.reply(call, |call, document, location| {
        if parsed.is_none() {
            let value = parse_operand(call, suffix_text)?;
            parsed = document.string(call.txn, &value)?;
        }
        let suffix = parsed.as_ref().ok_or_else(|| wrong_type("string"))?;
        let Type::String { bytes } = current(call, document, location)?.value.kind() else {
            return Ok(None);
        };
        let len = bytes as usize + suffix.len();
        if len > call.max_bulk_bytes() {
            return Err(Error::STRING_TOO_LONG);
        }
        document.append_text(call.txn, location, suffix)?;
        Ok(Some(len.into()))
    })
}
