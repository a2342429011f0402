//! A cache shard's entries, packed into segments that are filled and emptied in turn.
//!
//! An entry costs no allocation of its own, and a lookup finds its key and its value side by side.
//!
//! ```text
//! state  room  key's length  value's length  since  key  value  spare room
//! u8     u16   u16           u16             u64
//! ```

use std::collections::VecDeque;

use crate::Sequence;

const HEADER_BYTES: usize = 15;
const MAX_SEGMENT_BYTES: usize = 32 << 10;
/// Small shards have smaller segments, so as to evict a little at a time.
const MIN_SEGMENTS: usize = 16;

const UNUSED: u8 = 0;
const USED: u8 = 1;
const REPLACED: u8 = 2;
/// In the place of a value's length, which is never 0.
const ABSENT: u16 = 0;
const ON_DISK: u16 = u16::MAX;

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Absent,
    Bytes(&'a [u8]),
    /// The record exists, and is too large to be here.
    OnDisk,
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub key: &'a [u8],
    pub value: Value<'a>,
    pub since: Sequence,
}

fn length_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_ne_bytes([bytes[at], bytes[at + 1]])
}

fn room_of(entry: &[u8]) -> usize {
    length_at(entry, 1).into()
}

impl<'a> Entry<'a> {
    pub fn live_bytes(&self) -> usize {
        if matches!(self.value, Value::Absent) { 0 } else { self.bytes() }
    }

    fn bytes(&self) -> usize {
        HEADER_BYTES
            + self.key.len()
            + if let Value::Bytes(bytes) = self.value { bytes.len() } else { 0 }
    }

    fn read(bytes: &'a [u8]) -> Self {
        let (key, rest) = bytes[HEADER_BYTES..].split_at(length_at(bytes, 3).into());
        let value = match length_at(bytes, 5) {
            ABSENT => Value::Absent,
            ON_DISK => Value::OnDisk,
            len => Value::Bytes(&rest[..len.into()]),
        };
        let mut since = [0; 8];
        since.copy_from_slice(&bytes[7..HEADER_BYTES]);
        Self { key, value, since: u64::from_ne_bytes(since) }
    }

    /// Writes all but the state and the room.
    fn write(&self, out: &mut [u8]) {
        let (len, value) = match self.value {
            Value::Absent => (ABSENT, &[][..]),
            Value::OnDisk => (ON_DISK, &[][..]),
            Value::Bytes(bytes) => (bytes.len() as u16, bytes),
        };
        out[3..5].copy_from_slice(&(self.key.len() as u16).to_ne_bytes());
        out[5..7].copy_from_slice(&len.to_ne_bytes());
        out[7..HEADER_BYTES].copy_from_slice(&self.since.to_ne_bytes());
        let (key, rest) = out[HEADER_BYTES..].split_at_mut(self.key.len());
        key.copy_from_slice(self.key);
        rest[..value.len()].copy_from_slice(value);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    segment: u32,
    offset: u32,
}

pub struct Segment {
    number: u32,
    bytes: Vec<u8>,
}

impl Segment {
    /// The entries that have not been replaced, and whether each has been used.
    pub fn entries(&self) -> impl Iterator<Item = (Place, Entry<'_>, bool)> {
        let next = |at: &usize| {
            Some(at + room_of(&self.bytes[*at..])).filter(|next| *next < self.bytes.len())
        };
        std::iter::successors(Some(0), next).filter(|at| self.bytes[*at] != REPLACED).map(|at| {
            (
                Place { segment: self.number, offset: at as u32 },
                Entry::read(&self.bytes[at..]),
                self.bytes[at] == USED,
            )
        })
    }
}

pub struct Log {
    /// Oldest first. Each has at least one entry.
    segments: VecDeque<Vec<u8>>,
    /// The number of the oldest. Numbers wrap round.
    first: u32,
    segment_bytes: usize,
    bytes: usize,
    spare: Option<Vec<u8>>,
}

impl Log {
    pub fn new(capacity_bytes: usize) -> Self {
        let segment_bytes = (capacity_bytes / MIN_SEGMENTS).min(MAX_SEGMENT_BYTES);
        Self { segments: VecDeque::new(), first: 0, segment_bytes, bytes: 0, spare: None }
    }

    pub fn segments(&self) -> usize {
        self.segments.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn entry(&self, place: Place) -> Entry<'_> {
        Entry::read(
            &self.segments[place.segment.wrapping_sub(self.first) as usize]
                [place.offset as usize..],
        )
    }

    pub fn mark_used(&mut self, place: Place) {
        self.at(place)[0] = USED;
    }

    pub fn append(&mut self, entry: Entry) -> Place {
        self.append_in(entry, entry.bytes())
    }

    /// A record that grows is likely to again, so it gets room to spare.
    pub fn replace(&mut self, place: Place, entry: Entry) -> Place {
        let (old, bytes) = (self.at(place), entry.bytes());
        if (room_of(old) / 2..=room_of(old)).contains(&bytes) {
            entry.write(old);
            return place;
        }
        let has_grown = bytes > room_of(old) && length_at(old, 5) != ABSENT;
        old[0] = REPLACED;
        self.append_in(entry, if has_grown { bytes + bytes / 4 } else { bytes })
    }

    /// The log must not be empty.
    pub fn take_oldest(&mut self) -> Segment {
        let segment =
            Segment { number: self.first, bytes: self.segments.pop_front().unwrap_or_default() };
        self.first = self.first.wrapping_add(1);
        self.bytes -= segment.bytes.capacity();
        segment
    }

    pub fn recycle(&mut self, Segment { mut bytes, .. }: Segment) {
        bytes.clear();
        self.spare = Some(bytes).filter(|bytes| bytes.capacity() == self.segment_bytes);
    }

    fn at(&mut self, place: Place) -> &mut [u8] {
        &mut self.segments[place.segment.wrapping_sub(self.first) as usize][place.offset as usize..]
    }

    fn append_in(&mut self, entry: Entry, room: usize) -> Place {
        if self.segments.back().is_none_or(|last| last.capacity() - last.len() < room) {
            let spare = self.spare.take_if(|spare| spare.capacity() >= room);
            let new = spare.unwrap_or_else(|| Vec::with_capacity(self.segment_bytes.max(room)));
            self.bytes += new.capacity();
            self.segments.push_back(new);
        }
        let index = self.segments.len() - 1;
        let (last, segment) = (&mut self.segments[index], self.first.wrapping_add(index as u32));
        let offset = last.len();
        last.resize(offset + room, UNUSED);
        last[offset + 1..offset + 3].copy_from_slice(&(room as u16).to_ne_bytes());
        entry.write(&mut last[offset..]);
        Place { segment, offset: offset as u32 }
    }
}
