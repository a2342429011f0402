//! The memcomparable form in which PD holds region bounds.
//!
//! A key is cut into groups of eight bytes. The last group is always short, if need be empty, and
//! is padded with zeros. Each group is followed by 255 less its padding. Encoded keys sort as raw
//! ones do, and none is a prefix of another, which lets TiKV append a timestamp.

use bytes::Bytes;

const GROUP_BYTES: usize = 8;
const FULL_GROUP_MARKER: u8 = 0xff;

/// The longest encoded key that a store takes by default.
pub const MAX_ENCODED_BYTES: usize = 8 * 1024;

/// The longest raw key whose encoding fits [`MAX_ENCODED_BYTES`].
pub const MAX_RAW_BYTES: usize = MAX_ENCODED_BYTES / (GROUP_BYTES + 1) * GROUP_BYTES - 1;

/// The length of the encoding of a key of `raw_len` bytes.
pub const fn encoded_len(raw_len: usize) -> usize {
    (raw_len / GROUP_BYTES + 1) * (GROUP_BYTES + 1)
}

/// Encodes a key.
pub fn encode(raw: &[u8]) -> Bytes {
    let mut encoded = Vec::with_capacity(encoded_len(raw.len()));
    let (groups, rest) = raw.as_chunks::<GROUP_BYTES>();
    for group in groups {
        encoded.extend_from_slice(group);
        encoded.push(FULL_GROUP_MARKER);
    }
    let padding = GROUP_BYTES - rest.len();
    encoded.extend_from_slice(rest);
    encoded.resize(encoded.len() + padding, 0);
    encoded.push(FULL_GROUP_MARKER - padding as u8);
    encoded.into()
}

/// Decodes a key, or gives `None` if `encoded` is not exactly one encoded key.
pub fn decode(encoded: &[u8]) -> Option<Bytes> {
    let ([full @ .., last], []) = encoded.as_chunks::<{ GROUP_BYTES + 1 }>() else {
        return None;
    };
    let mut raw = Vec::with_capacity(encoded.len());
    for [group @ .., marker] in full {
        if *marker != FULL_GROUP_MARKER {
            return None;
        }
        raw.extend_from_slice(group);
    }
    let [group @ .., marker] = last;
    let kept = GROUP_BYTES.checked_sub(usize::from(FULL_GROUP_MARKER - marker))?;
    let (rest, padding) = group.split_at(kept);
    if padding.is_empty() || padding.iter().any(|&byte| byte != 0) {
        return None;
    }
    raw.extend_from_slice(rest);
    Some(raw.into())
}

/// Encodes a region bound, where empty means open and stays empty.
pub fn encode_bound(raw: &[u8]) -> Bytes {
    if raw.is_empty() { Bytes::new() } else { encode(raw) }
}

/// Decodes a region bound, where empty means open and stays empty.
pub fn decode_bound(encoded: &[u8]) -> Option<Bytes> {
    if encoded.is_empty() { Some(Bytes::new()) } else { decode(encoded) }
}

/// The smallest key whose encoding is not below `bound`, which may be any bytes.
///
/// Clients of the raw API store keys without encoding them, so a region can begin or end at bytes
/// that are no encoded key. For transactions it begins or ends at this key.
pub fn first_from(bound: &[u8]) -> Bytes {
    let (groups, _) = bound.as_chunks::<{ GROUP_BYTES + 1 }>();
    let full = groups.iter().take_while(|[.., marker]| *marker == FULL_GROUP_MARKER);
    let mut key: Vec<u8> = full.flat_map(|[group @ .., _]| *group).collect();
    let rest = &bound[key.len() / GROUP_BYTES * (GROUP_BYTES + 1)..];
    let last = &rest[..rest.len().min(GROUP_BYTES)];
    key.extend(&last[..last.iter().rposition(|&byte| byte != 0).map_or(0, |index| index + 1)]);
    // Each zero raises the last marker by one, and a full group's marker is above any other.
    while encode(&key) < bound {
        key.push(0);
    }
    key.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_encodings() {
        assert_eq!(encode(b""), b"\0\0\0\0\0\0\0\0\xf7"[..]);
        assert_eq!(encode(b"abc"), b"abc\0\0\0\0\0\xfa"[..]);
        assert_eq!(encode(b"abcdefgh"), b"abcdefgh\xff\0\0\0\0\0\0\0\0\xf7"[..]);
    }

    #[test]
    fn encoding_is_reversible_and_keeps_order() {
        let mut keys: Vec<_> =
            (0..20).flat_map(|len| [0, 1, 0xff].map(|byte| vec![byte; len])).collect();
        keys.sort();
        assert!(keys.iter().map(|key| encode(key)).is_sorted());
        for key in keys {
            assert_eq!(encode(&key).len(), encoded_len(key.len()));
            assert_eq!(decode(&encode(&key)).unwrap(), key);
        }
    }

    #[test]
    fn malformed_keys_are_refused() {
        let malformed: [&[u8]; 6] = [
            b"",
            b"abc",
            b"abcdefgh\xff",
            b"abc\0\0\0\0x\xfa",
            b"\0\0\0\0\0\0\0\0\xf6",
            b"abc\0\0\0\0\0\xfaabc\0\0\0\0\0\xfa",
        ];
        for encoded in malformed {
            assert_eq!(decode(encoded), None, "{encoded:?}");
        }
    }

    #[test]
    fn any_bound_divides_keys_as_it_divides_their_encodings() {
        let mut keys = vec![Vec::new()];
        for head in (0..20).flat_map(|len| [0, 1, 0xff].map(|byte| vec![byte; len])) {
            for tail in [&[0][..], &[0, 0], &[1], &[0xf8], &[0xfe], &[0xff]] {
                keys.push([&head, tail].concat());
            }
        }
        for bound in keys.iter().flat_map(|key| [key.clone().into(), encode(key)]) {
            let first = first_from(&bound);
            assert!(encode(&first) >= bound, "{bound:?}");
            for key in &keys {
                assert_eq!(first <= key, encode(key) >= bound, "{key:?} against {bound:?}");
            }
        }
    }

    #[test]
    fn the_longest_raw_key_just_fits() {
        assert_eq!(MAX_RAW_BYTES, 7279);
        assert!(encoded_len(MAX_RAW_BYTES) <= MAX_ENCODED_BYTES);
        assert!(encoded_len(MAX_RAW_BYTES + 1) > MAX_ENCODED_BYTES);
    }
}
