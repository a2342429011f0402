//! Doubles as Redis prints them.
//!
//! Redis takes its digits from Grisu2 (Florian Loitsch, "Printing Floating-Point Numbers Quickly
//! and Accurately with Integers", 2010). They always read back as the same number, but now and then
//! they are not the shortest or closest that do, which are the ones that Rust prints. Clients
//! compare scores as text, so the same algorithm is used here.

use std::io::Write;

/// Whole numbers up to this size are printed in full.
const MAX_WHOLE: f64 = (1u64 << 62) as f64;
/// Digits are padded with up to this many zeros before an exponent is used instead.
const MAX_PADDING: i32 = 7;
/// A fraction is written out if it has at most this many decimals, or a magnitude this near one.
const MAX_PLAIN_DECIMALS: i32 = 6;
const MAX_PLAIN_MAGNITUDE: i32 = 3;

/// The table holds every eighth power of ten from this one on.
const LEAST_POWER: i32 = -348;
const POWER_STEP: i32 = 8;
const POWERS: [Wide; 87] = powers_of_ten();
/// Scaling leaves at most this many bits after the point, so that a digit fits in front of them.
const MAX_FRACTION_BITS: i32 = 60;

/// Appends the text of a double.
pub fn write_double(value: f64, out: &mut Vec<u8>) {
    write_with_whole_up_to(MAX_WHOLE, value, out);
}

/// The same, but a whole number that ends in many zeros gets an exponent too, as in Redis's checksums.
pub fn write_short_double(value: f64, out: &mut Vec<u8>) {
    write_with_whole_up_to(0.0, value, out);
}

fn write_with_whole_up_to(max_whole: f64, value: f64, out: &mut Vec<u8>) {
    if value.is_nan() {
        return out.extend_from_slice(b"nan");
    }
    out.extend(value.is_sign_negative().then_some(b'-'));
    let (size, mut buffer) = (value.abs(), itoa::Buffer::new());
    if size.is_infinite() {
        return out.extend_from_slice(b"inf");
    }
    if size <= max_whole && size.fract() == 0.0 {
        return out.extend_from_slice(buffer.format(size as u64).as_bytes());
    }
    let (digits, power) = grisu2(size);
    let digits = buffer.format(digits);
    let magnitude = power + digits.len() as i32 - 1;
    let is_plain = -power <= MAX_PLAIN_DECIMALS || magnitude.abs() <= MAX_PLAIN_MAGNITUDE;
    let zeros = |count: i32| "0".repeat(count as usize);
    // Writing to a vector cannot fail.
    let _ = match power {
        0..=MAX_PADDING => write!(out, "{digits}{}", zeros(power)),
        ..0 if is_plain && magnitude < 0 => write!(out, "0.{}{digits}", zeros(-magnitude - 1)),
        ..0 if is_plain => {
            let (whole, fraction) = digits.split_at(magnitude as usize + 1);
            write!(out, "{whole}.{fraction}")
        }
        _ => match digits.split_at(1) {
            (first, "") => write!(out, "{first}e{magnitude:+}"),
            (first, rest) => write!(out, "{first}.{rest}e{magnitude:+}"),
        },
    };
}

/// `bits` times two to the power of `exponent`.
#[derive(Clone, Copy)]
struct Wide {
    bits: u64,
    exponent: i32,
}

/// Steps outwards from one with 60 guard bits, far more than the steps can spoil.
const fn powers_of_ten() -> [Wide; 87] {
    let mut table = [Wide { bits: 0, exponent: 0 }; 87];
    let mut step = -1;
    while step <= 1 {
        let (mut bits, mut exponent, mut power) = (1u128 << 123, -123, 0);
        while power >= LEAST_POWER && power < LEAST_POWER + POWER_STEP * table.len() as i32 {
            if (power - LEAST_POWER) % POWER_STEP == 0 {
                let rounded = ((bits + (1 << 59)) >> 60) as u64;
                table[((power - LEAST_POWER) / POWER_STEP) as usize] =
                    Wide { bits: rounded, exponent: exponent + 60 };
            }
            (bits, exponent) =
                if step > 0 { (bits * 10, exponent) } else { ((bits << 4) / 10, exponent - 4) };
            let excess = 4 - bits.leading_zeros();
            (bits, exponent, power) = (bits >> excess, exponent + excess as i32, power + step);
        }
        step += 2;
    }
    table
}

/// The digits of a positive, finite number, and the power of ten that they are to be multiplied by.
fn grisu2(value: f64) -> (u64, i32) {
    const HIDDEN_BIT: u64 = 1 << 52;
    let (field, fraction) = ((value.to_bits() >> 52) as i32, value.to_bits() % HIDDEN_BIT);
    let significand = if field == 0 { fraction } else { fraction + HIDDEN_BIT };
    // In quarters of the last place: the value, and the midpoints between it and its neighbours.
    let middle = significand * 4;
    let (low, high) = (middle - if fraction == 0 { 1 } else { 2 }, middle + 2);
    let shift = high.leading_zeros();
    let exponent = field.max(1) - 1077 - shift as i32;

    let fraction_bits = |scale: &Wide| -(exponent + scale.exponent + 64);
    let index = POWERS.partition_point(|scale| fraction_bits(scale) > MAX_FRACTION_BITS);
    let scale = POWERS[index];
    let scaled = |bits: u64| (u128::from(bits << shift) * u128::from(scale.bits) + (1 << 63)) >> 64;
    // The interval is narrowed by what scaling may have got wrong.
    let (low, middle, high) = (scaled(low) + 1, scaled(middle), scaled(high) - 1);

    // Takes digits from the upper end until what is left off is within the interval.
    let (mut slack, mut above, mut rest) = (high - low, high - middle, high);
    let mut place = 10u128.pow(9) << fraction_bits(&scale);
    let (mut digits, mut position) = (0, 9);
    loop {
        (digits, rest) = (digits * 10 + (rest / place) as u64, rest % place);
        if rest < slack || (rest == slack && position >= 0) {
            break;
        }
        if position > 0 {
            place /= 10;
        } else {
            (rest, slack, above) = (rest * 10, slack * 10, above * 10);
        }
        position -= 1;
    }
    // Then lowers the last digit for as long as that brings it closer to the value.
    while rest + place <= slack && (rest + place).abs_diff(above) < rest.abs_diff(above) {
        (digits, rest) = (digits - 1, rest + place);
    }
    (digits, position - (LEAST_POWER + POWER_STEP * index as i32))
}

#[cfg(test)]
mod tests {
    fn text(value: f64) -> String {
        let mut out = Vec::new();
        super::write_double(value, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn doubles_print_as_in_redis() {
        for (value, expected) in [
            (-0.0, "-0"),
            (0.1, "0.1"),
            (-1e-7, "-1e-7"),
            (1e-310, "1e-310"),
            (4611686018427387904.0, "4611686018427387904"),
            (5e18, "5e+18"),
            (1e23, "99999999999999990000000"),
            (f64::NEG_INFINITY, "-inf"),
        ] {
            assert_eq!(text(value), expected);
        }
    }

    #[test]
    fn doubles_of_every_exponent_read_back() {
        for field in 0..2047u64 {
            for fraction in [0, 1, field.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 12, (1 << 52) - 1] {
                let value = f64::from_bits(field << 52 | fraction);
                assert_eq!(text(value).parse(), Ok(value));
            }
        }
    }
}
