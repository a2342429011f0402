//! A listpack's entries. Each is a header, its content, and the size of both for reading backwards.

use bytes::{Buf, Bytes};

use crate::packed::{Atom, int, text};

const HEADER_BYTES: usize = 6;

pub fn take(rest: &mut Bytes) -> Option<Atom> {
    let (before, first) = (rest.len(), rest.try_get_u8().ok()?);
    let atom = match first {
        0x00..0x80 => Atom::Int(first.into()),
        0x80..0xc0 => text(rest, (first & 0x3f).into())?,
        0xc0..0xe0 => {
            let bits = i16::from_be_bytes([first, rest.try_get_u8().ok()?]);
            Atom::Int((bits << 3 >> 3).into())
        }
        0xe0..0xf0 => {
            let len = u16::from_be_bytes([first & 0x0f, rest.try_get_u8().ok()?]);
            text(rest, len.into())?
        }
        0xf0 => {
            let len = rest.try_get_u32_le().ok()?;
            text(rest, len as usize)?
        }
        0xf1..=0xf3 => int(rest, usize::from(first - 0xf1) + 2)?,
        0xf4 => int(rest, 8)?,
        _ => return None,
    };
    let (size, mut stated) = (before - rest.len(), 0);
    // Seven bits to a byte, the highest first, and perhaps after a zero.
    while stated < size {
        stated = stated << 7 | usize::from(rest.try_get_u8().ok()? & 0x7f);
    }
    (stated == size).then_some(atom)
}

pub struct Builder {
    bytes: Vec<u8>,
    count: usize,
}

impl Builder {
    pub fn new() -> Self {
        Self { bytes: vec![0; HEADER_BYTES], count: 0 }
    }

    pub fn int(&mut self, value: i64) {
        let (start, le) = (self.bytes.len(), value.to_le_bytes());
        match value {
            0..128 => self.bytes.push(le[0]),
            -4096..4096 => self.bytes.extend([0xc0 | le[1] & 0x1f, le[0]]),
            -0x8000..0x8000 => self.bytes.extend([0xf1, le[0], le[1]]),
            -0x80_0000..0x80_0000 => self.bytes.extend([0xf2, le[0], le[1], le[2]]),
            -0x8000_0000..0x8000_0000 => self.bytes.extend([0xf3, le[0], le[1], le[2], le[3]]),
            _ => self.bytes.extend([0xf4].into_iter().chain(le)),
        }
        self.close_entry(start);
    }

    pub fn text(&mut self, text: &[u8]) {
        if let Some(value) = rutile_resp::parse_int(text) {
            return self.int(value);
        }
        let (start, le) = (self.bytes.len(), (text.len() as u32).to_le_bytes());
        match text.len() {
            0..64 => self.bytes.push(0x80 | le[0]),
            64..4096 => self.bytes.extend([0xe0 | le[1], le[0]]),
            _ => self.bytes.extend([0xf0].into_iter().chain(le)),
        }
        self.bytes.extend_from_slice(text);
        self.close_entry(start);
    }

    fn close_entry(&mut self, start: usize) {
        let size = self.bytes.len() - start;
        // Redis works this width out from the size, and its later limits are each one short.
        let width = [128, 16_383, 2_097_151, 268_435_455].partition_point(|limit| *limit <= size);
        self.bytes.push((size >> (7 * width)) as u8);
        self.bytes.extend((0..width).rev().map(|place| (size >> (7 * place)) as u8 | 0x80));
        self.count += 1;
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.push(0xff);
        let (size, count) = (self.bytes.len() as u32, self.count.try_into().unwrap_or(u16::MAX));
        self.bytes[..4].copy_from_slice(&size.to_le_bytes());
        self.bytes[4..HEADER_BYTES].copy_from_slice(&count.to_le_bytes());
        self.bytes
    }
}
