//! A frame: one commit in the log, behind a checksummed header. `docs/storage.md` has the layout.

use bytes::{Buf, BufMut};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::Sequence;

pub const HEADER_BYTES: usize = 40;
const TAG_BYTES: usize = 4;
/// The tag, and the checksum of the rest of the header.
const UNCHECKED_BYTES: usize = 8;

/// Ties frames to one segment of one store. What a reused file still holds fails its checksums.
#[derive(Clone, Copy)]
pub struct Seed(u64);

impl Seed {
    pub fn new(salt: u64, segment: Sequence) -> Self {
        Self(xxh3_64_with_seed(&segment.to_be_bytes(), salt))
    }

    /// What each frame starts with, by which a reader finds those behind a hole.
    pub fn tag(self) -> [u8; TAG_BYTES] {
        (self.0 as u32 | 1).to_be_bytes()
    }
}

pub struct Header {
    pub sequence: Sequence,
    /// The last commit that had been synced when this one was written. A hole up to there is damage,
    /// and one after it may be the work of a power cut.
    pub synced: Sequence,
    pub body_bytes: u64,
    body_checksum: u64,
}

impl Header {
    pub fn decode(bytes: &[u8; HEADER_BYTES], seed: Seed) -> Option<Self> {
        let (start, mut fields) = bytes.split_at(UNCHECKED_BYTES);
        (*start == Self::start_for(fields, seed)).then(|| Self {
            sequence: fields.get_u64(),
            synced: fields.get_u64(),
            body_bytes: fields.get_u64(),
            body_checksum: fields.get_u64(),
        })
    }

    pub fn matches(&self, body: &[u8]) -> bool {
        xxh3_64(body) == self.body_checksum
    }

    fn start_for(fields: &[u8], seed: Seed) -> [u8; UNCHECKED_BYTES] {
        let mut start = xxh3_64_with_seed(fields, seed.0).to_be_bytes();
        start[..TAG_BYTES].copy_from_slice(&seed.tag());
        start
    }
}

/// A commit that is ready for the log. Its worker has done the checksum, so that the one thread that
/// writes has little left to do.
pub struct Frame {
    pub sequence: Sequence,
    /// The next frame starts a new segment.
    pub ends_segment: bool,
    body: Vec<u8>,
    body_checksum: u64,
}

impl Frame {
    pub fn new(sequence: Sequence, body: Vec<u8>) -> Self {
        Self { sequence, ends_segment: false, body_checksum: xxh3_64(&body), body }
    }

    pub fn encoded_bytes(&self) -> usize {
        HEADER_BYTES + self.body.len()
    }

    pub fn encode(&self, out: &mut Vec<u8>, seed: Seed, synced: Sequence) {
        let mut header = [0; HEADER_BYTES];
        let (start, fields) = header.split_at_mut(UNCHECKED_BYTES);
        let mut rest = &mut *fields;
        for number in [self.sequence, synced, self.body.len() as u64, self.body_checksum] {
            rest.put_u64(number);
        }
        start.copy_from_slice(&Header::start_for(fields, seed));
        out.extend_from_slice(&header);
        out.extend_from_slice(&self.body);
    }
}
