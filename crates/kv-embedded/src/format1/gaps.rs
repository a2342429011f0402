//! Finding where fjall's records go on after a bad block. Its scans cannot tell, so this tries keys.

use rutile_kv::Key;

/// A longer start of a key narrows a gap no further to speak of.
const MAX_PROBE_BYTES: usize = 64;

/// About the first key after `bad` at which a scan can start, if there is one.
pub fn end_of_gap(bad: &[u8], is_readable: impl Fn(&[u8]) -> bool) -> Option<Key> {
    let extended = |start: &[u8], byte: u8| Key::from_iter(start.iter().copied().chain([byte]));
    // First ever larger steps away from the bad key, so that no sound stretch is stepped over.
    let steps = (0..bad.len().min(MAX_PROBE_BYTES))
        .rev()
        .flat_map(|len| (bad[len]..u8::MAX).map(move |byte| extended(&bad[..len], byte + 1)));
    let (mut bad, mut good) = (Key::from_slice(bad), None);
    let mut try_in_turn = |probes: &mut dyn Iterator<Item = Key>, bad: &mut Key| {
        for probe in probes {
            if is_readable(&probe) {
                good = Some(probe);
                break;
            }
            *bad = probe;
        }
    };
    try_in_turn(&mut { steps }, &mut bad);
    // Then ever smaller ones, from the last key that has failed.
    while bad.len() < MAX_PROBE_BYTES {
        let (start, len) = (bad.clone(), bad.len());
        try_in_turn(&mut (0..=u8::MAX).map(|byte| extended(&start, byte)), &mut bad);
        if bad.len() == len {
            break;
        }
    }
    good
}

#[test]
fn a_gap_ends_where_the_damage_does() {
    for (first, last) in [(&b"key:100"[..], &b"key:137"[..]), (b"Mzz", b"O\x01\x05"), (b"a", b"b")]
    {
        let is_readable = |key: &[u8]| !(first..=last).contains(&key) && !key.starts_with(b"x");
        assert_eq!(end_of_gap(first, is_readable), Some(crate::successor(last)));
    }
    assert_eq!(end_of_gap(b"key", |_| false), None);
}
