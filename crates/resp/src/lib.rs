//! The Redis wire protocol, as a server sees it: requests in, RESP2 or RESP3 replies out.

mod double;
mod inline;
mod reply;
mod request;

pub use double::{write_double, write_short_double};
pub use inline::split_line;
pub use reply::{Protocol, Reply, encode_command};
pub use request::{MAX_BULK_BYTES, Parser, ProtocolError};

/// An integer as a value to store, or as a command's argument.
pub fn int_bytes(number: impl itoa::Integer) -> bytes::Bytes {
    bytes::Bytes::copy_from_slice(itoa::Buffer::new().format(number).as_bytes())
}

/// Parses an integer in its one canonical spelling: no `+`, spaces, leading zeros or `-0`.
pub fn parse_int(text: &[u8]) -> Option<i64> {
    let (negative, digits) = match text {
        b"0" => return Some(0),
        [b'-', digits @ ..] => (true, digits),
        digits => (false, digits),
    };
    if !matches!(digits.first(), Some(b'1'..=b'9')) {
        return None;
    }
    // Counting downwards reaches i64::MIN.
    let below_zero = digits.iter().try_fold(0i64, |sum, byte| {
        let digit = byte.is_ascii_digit().then(|| i64::from(byte - b'0'))?;
        sum.checked_mul(10)?.checked_sub(digit)
    })?;
    if negative { Some(below_zero) } else { below_zero.checked_neg() }
}

#[cfg(test)]
mod tests {
    use super::parse_int;

    #[test]
    fn integers_have_one_spelling() {
        for n in [0, 7, -7, i64::MAX, i64::MIN] {
            assert_eq!(parse_int(n.to_string().as_bytes()), Some(n));
        }
        for text in ["", "-", "-0", "+1", "01", " 1", "1 ", "1.0", "9223372036854775808"] {
            assert_eq!(parse_int(text.as_bytes()), None, "{text:?}");
        }
    }
}
