//! AROP. Arithmetic passes over the elements that are not numbers.

use rutile_data::array::Elements;
use rutile_resp::parse_int;

use super::range;
use crate::families::prelude::*;
use crate::long_double::{LongDouble, MAX_TEXT_BYTES};

enum Operation<'a> {
    Arithmetic(fn(LongDouble, LongDouble) -> LongDouble),
    Bitwise(fn(i64, i64) -> i64),
    Match(&'a Bytes),
    Used,
}

impl<'a> Operation<'a> {
    fn parse(args: &mut Args<'a>) -> Result<Self> {
        let operation = match &*Word::new(args.bytes()?) {
            b"sum" => Self::Arithmetic(LongDouble::plus),
            b"min" => Self::Arithmetic(|least, next| if next < least { next } else { least }),
            b"max" => Self::Arithmetic(|most, next| if next > most { next } else { most }),
            b"and" => Self::Bitwise(|all, next| all & next),
            b"or" => Self::Bitwise(|all, next| all | next),
            b"xor" => Self::Bitwise(|all, next| all ^ next),
            b"match" if args.len() == 1 => Self::Match(args.bytes()?),
            b"match" => return Err(Error::other("MATCH requires a value argument")),
            b"used" => Self::Used,
            _ => return Err(Error::other("unknown operation")),
        };
        if args.is_empty() { Ok(operation) } else { Err(Error::arity(args.command)) }
    }
}

pub fn arop(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, (indexes, direction)) = (args.bytes()?, range(args)?);
    let operation = Operation::parse(args)?;
    let array = call.array(key)?;
    // A sum is rounded at each step, so the direction matters.
    let mut elements = array.elements(call.txn, indexes.clone(), direction, u64::MAX)?;
    Ok(match operation {
        Operation::Arithmetic(combine) => {
            reduce(call, elements, Some, combine)?.map(LongDouble::general_text).into()
        }
        Operation::Bitwise(combine) => {
            reduce(call, elements, LongDouble::truncated, combine)?.into()
        }
        Operation::Match(wanted) => {
            let mut count = 0u64;
            while let Some((_, value)) = elements.next(call.txn)? {
                count += u64::from(value == wanted);
            }
            count.into()
        }
        Operation::Used => array.count_in(call.txn, indexes)?.into(),
    })
}

/// Combines the numbers among `elements` that `convert` accepts, if there are any.
fn reduce<T>(
    call: &mut Call,
    mut elements: Elements,
    convert: fn(LongDouble) -> Option<T>,
    combine: fn(T, T) -> T,
) -> Result<Option<T>> {
    let mut result = None;
    while let Some((_, value)) = elements.next(call.txn)? {
        if let Some(next) = number(call, &value)?.and_then(convert) {
            result = Some(match result {
                Some(so_far) => combine(so_far, next),
                None => next,
            });
        }
    }
    Ok(result)
}

/// An element's value as a number, with the precision in which Redis has it.
fn number(call: &mut Call, text: &[u8]) -> Result<Option<LongDouble>> {
    if let Some(integer) = parse_int(text) {
        return Ok(Some(integer.into()));
    }
    call.txn.charge(1 + text.len().min(MAX_TEXT_BYTES) as u64 / 4)?;
    Ok(rutile_rdb::element_as_double(text)
        .map(LongDouble::from)
        .or_else(|| LongDouble::parse(text)))
}
