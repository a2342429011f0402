//! The sizes that Redis's listpacks would have, which decide the encodings that clients see.

use rutile_resp::parse_int;

/// What an element takes in a listpack: a header, its bytes or its value, and the length of both.
pub fn packed_size(element: &[u8]) -> u64 {
    let len = element.len() as u64;
    let size = match (parse_int(element), len) {
        (Some(0..=127), _) => 1,
        (Some(-4096..=4095), _) => 2,
        (Some(-32_768..=32_767), _) => 3,
        (Some(-8_388_608..=8_388_607), _) => 4,
        (Some(value), _) if i32::try_from(value).is_ok() => 5,
        (Some(_), _) => 9,
        (None, 0..64) => len + 1,
        (None, 64..4096) => len + 2,
        (None, _) => len + 5,
    };
    size + u64::from(size.ilog2() / 7 + 1)
}
