//! Reads an array of Redis 8.8.
//!
//! It is a count; a flag, and if that is 1 the index that was inserted at last; and then each
//! element as its index, a tag, and its value in the form that the tag names.

use std::io::BufRead;

use crate::input::{Input, digits};
use crate::value::Sink;
use crate::{Error, Part};

pub const STRING_TAG: u64 = 0;
const INTEGER_TAG: u64 = 1;
const FLOAT_TAG: u64 = 2;
const SHORT_STRING_TAG: u64 = 3;

/// Redis holds a float without these bits, so it takes only text that leaves them zero for one.
const SPARE_FLOAT_BITS: u64 = 0b11;

pub fn read<E: From<Error>>(input: &mut Input<impl BufRead>, sink: Sink<E>) -> Result<(), E> {
    let count = input.length()?;
    let last_inserted = match input.length()? {
        0 => None,
        // The highest number stands for none.
        1 => Some(input.length()?).filter(|index| *index != u64::MAX),
        _ => return Err(input.damaged("an array has an unknown flag").into()),
    };
    for _ in 0..count {
        sink(element(input)?)?;
    }
    match last_inserted {
        Some(index) if count > 0 => sink(Part::NextIndex(index + 1)),
        _ => Ok(()),
    }
}

fn element(input: &mut Input<impl BufRead>) -> Result<Part, Error> {
    let index = input.length()?;
    if index == u64::MAX {
        input.flaw("an array's index is out of range")?;
    }
    let value = match input.length()? {
        STRING_TAG | SHORT_STRING_TAG => input.string()?,
        INTEGER_TAG => digits(i64::from_le_bytes(input.array()?)),
        FLOAT_TAG => float_text(u64::from_le_bytes(input.array()?)).into(),
        _ => return Err(input.damaged("an array's element has an unknown encoding")),
    };
    Ok(Part::Indexed(index, value))
}

/// The text that a float stands for. A whole number ends in `.0`.
fn float_text(bits: u64) -> Vec<u8> {
    let mut text = Vec::new();
    rutile_resp::write_double(f64::from_bits(bits & !SPARE_FLOAT_BITS), &mut text);
    if text.iter().all(|byte| matches!(byte, b'-' | b'0'..=b'9')) {
        text.extend_from_slice(b".0");
    }
    text
}

/// The double that Redis holds in place of an element's text, if it does.
pub fn element_as_double(text: &[u8]) -> Option<f64> {
    const MAX_TEXT_BYTES: usize = 32;
    let is_plain = |byte: &u8| matches!(byte, b'-' | b'.' | b'0'..=b'9');
    if text.len() > MAX_TEXT_BYTES || !text.iter().all(is_plain) {
        return None;
    }
    let value: f64 = str::from_utf8(text).ok()?.parse().ok()?;
    (float_text(value.to_bits()) == text).then_some(value)
}
