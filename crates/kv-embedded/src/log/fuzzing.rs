//! The log's reader as a fuzzer drives it. Arbitrary bytes never pass a checksum, so they are given to
//! it both as they are and as the bodies of sound frames.

use std::io::{self, Cursor};

use super::changes::Body;
use super::frame::{Frame, Seed};
use super::replay::Reader;
use crate::memtable::Memtable;
use crate::{LAST_KEY, Sequence};

/// Stands between the bodies in an input.
const SEPARATOR: u8 = b'|';

/// Returns how many records the bodies came to, or why they were refused.
pub fn replay(input: &[u8]) -> io::Result<usize> {
    let mut segment = Vec::new();
    for (body, sequence) in input.split(|byte| *byte == SEPARATOR).zip(1..) {
        Frame::new(sequence, body.into()).encode(&mut segment, Seed::new(0, 1), sequence - 1);
    }
    let mut damaged = segment.clone();
    let at = input.iter().map(|byte| usize::from(*byte)).sum::<usize>() % segment.len();
    damaged.splice(at..=at, input.iter().copied());
    Reader::new(Cursor::new(damaged), 0, 1)?.salvage(
        0,
        Sequence::MAX,
        &Memtable::new(0),
        &mut drop,
    )?;

    let memtable = Memtable::new(0);
    let end = Reader::new(Cursor::new(segment), 0, 1)?.apply(1..Sequence::MAX, &memtable)?;
    Ok(memtable.range(&[], &LAST_KEY, end).count())
}

/// An input with a value, a deletion and a patch, which comes to two records.
pub fn seed() -> Vec<u8> {
    let (old, new) = ([b'a'; 300], [&[b'a'; 200][..], b"changed", &[b'a'; 100]].concat());
    let (mut first, mut second) = (Body::with_capacity(0), Body::with_capacity(0));
    first.add(b"page", Some(&old), None);
    second.add(b"gone", None, None);
    second.add(b"page", Some(&new), Some((1, &old)));
    [first.finish(0), second.finish(9)].join(&SEPARATOR)
}
