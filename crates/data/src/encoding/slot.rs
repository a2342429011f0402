//! Redis Cluster's hash slots, by which the records of a keyspace are ordered.

pub type Slot = u16;

pub const SLOT_BITS: u32 = 14;
pub const SLOTS: Slot = 1 << SLOT_BITS;

/// The polynomial of CRC-16/XMODEM, which Redis Cluster's specification names.
const POLYNOMIAL: u16 = 0x1021;

/// The checksum of each single byte.
const CHECKSUMS: [u16; 256] = {
    let mut table = [0; 256];
    let mut byte = 0;
    while byte < table.len() {
        let mut sum = (byte as u16) << 8;
        let mut bit = 0;
        while bit < 8 {
            sum = if sum & 0x8000 == 0 { sum << 1 } else { sum << 1 ^ POLYNOMIAL };
            bit += 1;
        }
        table[byte] = sum;
        byte += 1;
    }
    table
};

/// The slot of the key with this name.
pub fn slot_of(name: &[u8]) -> Slot {
    let add = |sum: u16, byte: &u8| sum << 8 ^ CHECKSUMS[usize::from((sum >> 8) as u8 ^ byte)];
    hash_tag(name).unwrap_or(name).iter().fold(0, add) % SLOTS
}

/// What stands between the first `{` and the next `}`, unless that is nothing.
fn hash_tag(name: &[u8]) -> Option<&[u8]> {
    let rest = &name[name.iter().position(|byte| *byte == b'{')? + 1..];
    let len = rest.iter().position(|byte| *byte == b'}')?;
    (len > 0).then(|| &rest[..len])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_are_those_of_redis_cluster() {
        assert_eq!([&b"123456789"[..], b"foo", b""].map(slot_of), [0x31c3, 12182, 0]);
    }

    #[test]
    fn only_the_first_pair_of_braces_can_be_a_tag() {
        for (name, tag) in [
            ("{user}.following", Some("user")),
            ("a{b}{c}", Some("b")),
            ("a{{b}}c", Some("{b")),
            ("a{}{b}", None),
            ("a}b{", None),
        ] {
            assert_eq!(slot_of(name.as_bytes()), slot_of(tag.unwrap_or(name).as_bytes()));
            assert_eq!(hash_tag(name.as_bytes()), tag.map(str::as_bytes), "{name}");
        }
    }
}
