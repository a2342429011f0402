//! Sorted sets' scores as text. Redis reads them with C's `strtod`.

use bytes::Bytes;
use rustc_apfloat::ieee::Double;
use rustc_apfloat::{Float, Round};

use crate::error::excerpt;
use crate::long_double::checked_hex;

/// As many as tell any two doubles apart.
const FULL_DIGITS: i32 = 17;
/// C's `%g` uses an exponent below this magnitude.
const LEAST_PLAIN_MAGNITUDE: i32 = -4;

/// A score, an increment, a weight or what SORT orders by. One that is too large or too small for a
/// double is refused.
pub fn parse(text: &[u8]) -> Option<f64> {
    let (value, is_in_range) = strtod(text)?;
    is_in_range.then_some(value)
}

/// An end of a range. Redis is laxer here: it skips leading spaces, stops at a zero byte, takes
/// nothing for zero, and lets a number round to zero or infinity.
pub fn parse_limit(text: &[u8]) -> Option<f64> {
    let text = excerpt(text, usize::MAX);
    let spaces = text.iter().take_while(|byte| matches!(byte, b' ' | b'\t'..=b'\r')).count();
    if text.is_empty() { Some(0.0) } else { strtod(&text[spaces..]).map(|(value, _)| value) }
}

/// The number that is the whole of `text`, unless it is NaN, and whether it is in range.
fn strtod(text: &[u8]) -> Option<(f64, bool)> {
    let text = str::from_utf8(text).ok()?;
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let hex = unsigned.strip_prefix("0x").or_else(|| unsigned.strip_prefix("0X"));
    let value = match hex {
        None => text.parse().ok().filter(|value: &f64| !value.is_nan())?,
        Some(digits) => {
            let checked = format!("0x{}", checked_hex(&digits.to_ascii_lowercase())?);
            let size = Double::from_str_r(&checked, Round::NearestTiesToEven).ok()?.value;
            f64::from_bits(size.to_bits() as u64) * if text.starts_with('-') { -1.0 } else { 1.0 }
        }
    };
    let is_in_range = if value == 0.0 {
        let exponent_marks = if hex.is_some() { ['p', 'P'] } else { ['e', 'E'] };
        let mut digits =
            hex.unwrap_or(unsigned).chars().take_while(|c| !exponent_marks.contains(c));
        digits.all(|digit| matches!(digit, '0' | '.'))
    } else {
        value.is_finite() || unsigned.starts_with(['i', 'I'])
    };
    Some((value, is_in_range))
}

/// The text that a score has in most replies.
pub fn short_text(score: f64) -> Bytes {
    let mut text = Vec::new();
    rutile_resp::write_double(score, &mut text);
    text.into()
}

/// C's `%.17g`, which ZSCAN uses for a set that is not a listpack.
pub fn full_text(score: f64) -> Bytes {
    general_text(score, FULL_DIGITS)
}

/// C's `%g`, with this many significant digits.
pub(crate) fn general_text(score: f64, precision: i32) -> Bytes {
    let scientific = format!("{score:.*e}", precision as usize - 1);
    let parts = scientific.split_once('e');
    let Some((digits, Ok(magnitude))) = parts.map(|(digits, power)| (digits, power.parse())) else {
        return short_text(score);
    };
    let trimmed = |digits: &str| match digits.contains('.') {
        true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => digits.to_owned(),
    };
    match magnitude {
        _ if (LEAST_PLAIN_MAGNITUDE..precision).contains(&magnitude) => {
            trimmed(&format!("{score:.*}", (precision - 1 - magnitude) as usize)).into()
        }
        _ => format!("{}e{magnitude:+03}", trimmed(digits)).into(),
    }
}
