//! The arithmetic of INCRBYFLOAT, HINCRBYFLOAT, INCREX and AROP.
//!
//! Redis on x86-64 adds in 80 bits and prints 17 decimals, which is why 0.1 plus 0.2 is 0.3 there.
//! Applications see those digits, so the same is done here in software, on every platform.

use bytes::Bytes;
use num_bigint::BigUint;
use rustc_apfloat::ieee::{Double, X87DoubleExtended};
use rustc_apfloat::{Float, FloatConvert, Round, Status};

/// Longer text is not a number to Redis.
pub const MAX_TEXT_BYTES: usize = 5 * 1024 - 1;
const DECIMALS: usize = 17;
const SIGNIFICAND_BITS: i32 = 64;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct LongDouble(X87DoubleExtended);

impl From<i64> for LongDouble {
    fn from(value: i64) -> Self {
        Self(X87DoubleExtended::from_i128(value.into()).value)
    }
}

impl From<f64> for LongDouble {
    fn from(value: f64) -> Self {
        Self(Double::from_bits(value.to_bits().into()).convert(&mut false).value)
    }
}

impl LongDouble {
    pub const ZERO: Self = Self(X87DoubleExtended::ZERO);

    /// The lowest and the highest finite number.
    pub fn limits() -> (Self, Self) {
        let largest = X87DoubleExtended::largest();
        (Self(-largest), Self(largest))
    }

    /// Accepts what C's `strtold` takes whole, except NaN and what is out of range.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok().filter(|text| text.len() <= MAX_TEXT_BYTES)?;
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase();
        let checked = match unsigned.strip_prefix("0x") {
            Some(digits) => format!("0x{}", checked_hex(digits)?),
            None if unsigned == "inf" || unsigned == "infinity" => "inf".to_owned(),
            None if unsigned.starts_with(['+', '-', 'n']) => return None,
            None => unsigned.parse::<f64>().ok().map(|_| unsigned)?,
        };
        let parsed = X87DoubleExtended::from_str_r(&checked, Round::NearestTiesToEven).ok()?;
        let vanished = parsed.status.contains(Status::UNDERFLOW) && parsed.value.is_zero();
        let value = if text.starts_with('-') { -parsed.value } else { parsed.value };
        (!vanished && !parsed.status.contains(Status::OVERFLOW)).then_some(Self(value))
    }

    pub fn is_finite(self) -> bool {
        self.0.is_finite()
    }

    pub fn plus(self, other: Self) -> Self {
        Self((self.0 + other.0).value)
    }

    /// The number without its fraction, if it lies within the range of the result.
    pub fn truncated(self) -> Option<i64> {
        let fits = (Self::from(i64::MIN)..=Self::from(i64::MAX)).contains(&self);
        fits.then(|| self.0.to_i128(64).value as i64)
    }

    /// The text of C's `%.17Lg`: 17 significant digits, with an exponent if they need one.
    pub fn general_text(self) -> String {
        const DIGITS: i32 = 17;
        const LEAST_PLAIN_POWER: i32 = -4;
        let sign = if self.0.is_negative() { "-" } else { "" };
        match self.0 {
            value if value.is_nan() => return "nan".into(),
            value if value.is_infinite() => return format!("{sign}inf"),
            value if value.is_zero() => return format!("{sign}0"),
            _ => {}
        }
        let (digits, power) = self.significant_digits(DIGITS as usize);
        let with_point = |digits: &str, whole_len: usize| {
            let (whole, fraction) = digits.split_at(whole_len);
            format!("{sign}{whole}.{fraction}")
                .trim_end_matches('0')
                .trim_end_matches('.')
                .to_owned()
        };
        match power {
            0..DIGITS => with_point(&digits, power as usize + 1),
            LEAST_PLAIN_POWER..0 => {
                with_point(&("0".repeat(power.unsigned_abs() as usize) + &digits), 1)
            }
            _ => format!("{}e{power:+03}", with_point(&digits, 1)),
        }
    }

    /// The first `count` digits of a finite number other than zero, rounded to even, and the power of
    /// ten of the first.
    fn significant_digits(self, count: usize) -> (String, i32) {
        let exponent = self.0.ilogb() - (SIGNIFICAND_BITS - 1);
        let significand = BigUint::from(self.0.abs().scalbn(-exponent).to_u128(128).value);
        // Halving is multiplying by five and moving the point, so these digits are exact.
        let exact = match u32::try_from(exponent) {
            Ok(doublings) => significand << doublings,
            Err(_) => significand * BigUint::from(5u8).pow(exponent.unsigned_abs()),
        };
        let exact = exact.to_string();
        let (kept, dropped) = exact.split_at(count);
        let kept: u64 = kept.parse().unwrap_or_default();
        let rounds_up = match dropped.trim_end_matches('0') {
            "5" => kept % 2 == 1,
            rest => rest > "5",
        };
        // Rounding up may carry into one more digit.
        let rounded = (kept + u64::from(rounds_up)).to_string();
        let power = (rounded.len() + dropped.len()) as i32 - 1 + exponent.min(0);
        (rounded[..count].to_owned(), power)
    }

    /// A thousand times the number, rounded up. It saturates.
    pub fn thousandths_rounded_up(self) -> i128 {
        let thousandths = (self.0 * X87DoubleExtended::from_i128(1000).value).value;
        thousandths.to_i128_r(128, Round::TowardPositive, &mut true).value
    }

    /// The sum, unless it is infinite or not a number.
    pub fn checked_add(self, other: Self) -> Option<Self> {
        Some(Self((self.0 + other.0).value)).filter(|sum| sum.is_finite())
    }

    pub fn checked_sub(self, other: Self) -> Option<Self> {
        self.checked_add(Self(-other.0))
    }

    /// The sum as text, unless it is infinite or not a number.
    pub fn sum_text(self, other: Self) -> Option<Bytes> {
        self.checked_add(other)?.text()
    }

    /// The digits of a finite number.
    pub fn text(self) -> Option<Bytes> {
        let number = self.0;
        if number.is_zero() {
            return Some("0".into());
        }
        // The number is `significand` times two to the power of `exponent`.
        let exponent = number.is_finite().then(|| number.ilogb() - (SIGNIFICAND_BITS - 1))?;
        let significand = number.abs().scalbn(-exponent).to_u128(128).value;
        let scaled = BigUint::from(significand) * 10u64.pow(DECIMALS as u32);
        let shift = u64::from(exponent.unsigned_abs());
        let units = if exponent >= 0 {
            scaled << shift
        } else {
            let is_tie = scaled.trailing_zeros() == Some(shift - 1);
            let round_up = scaled.bit(shift - 1) && (!is_tie || scaled.bit(shift));
            (scaled >> shift) + u8::from(round_up)
        };
        let sign = if number.is_negative() && units.bits() > 0 { "-" } else { "" };
        let digits = format!("{units:0>width$}", width = DECIMALS + 1);
        let (whole, fraction) = digits.split_at(digits.len() - DECIMALS);
        let fraction = fraction.trim_end_matches('0');
        let point = if fraction.is_empty() { "" } else { "." };
        Some(format!("{sign}{whole}{point}{fraction}").into())
    }
}

/// Hexadecimal digits with an optional point and exponent, with the exponent spelled out.
pub fn checked_hex(text: &str) -> Option<String> {
    let (digits, exponent) = text.split_once('p').unwrap_or((text, "0"));
    let bare = digits.replacen('.', "", 1);
    let exponent: i16 = exponent.parse().ok()?;
    let is_hex = !bare.is_empty() && bare.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_hex.then(|| format!("{digits}p{exponent}"))
}

#[cfg(test)]
mod tests {
    use super::LongDouble;

    #[test]
    fn sums_print_as_in_redis() {
        let parse = |text: &str| LongDouble::parse(text.as_bytes());
        for (one, other, sum) in [
            ("0.1", "0.2", "0.3"),
            ("5.0e3", "2.0E2", "5200"),
            ("-1e-18", "0", "0"),
            ("0x1.8", "-.5", "1"),
            ("1000", "1.8", "1001.79999999999999999"),
        ] {
            assert_eq!(parse(one).unwrap().sum_text(parse(other).unwrap()).unwrap(), sum);
        }
        for text in [
            "",
            " 1",
            "1 ",
            "1e",
            "--1",
            "nan",
            "0x",
            "1e5000",
            "1e-5000",
            "1e99999999999999999999",
        ] {
            assert!(parse(text).is_none(), "{text:?}");
        }
        assert!(parse("-Infinity").unwrap().sum_text(LongDouble::ZERO).is_none());
    }
}
