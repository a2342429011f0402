//! The dense encoding: four registers of six bits in every three bytes, low bits first.

use super::REGISTERS;

const REGISTER_BITS: usize = 6;
const MASK: u32 = (1 << REGISTER_BITS) - 1;
const GROUP_REGISTERS: usize = 4;
const GROUP_BYTES: usize = 3;

pub const BYTES: usize = REGISTERS / GROUP_REGISTERS * GROUP_BYTES;

fn word([low, middle, high]: [u8; GROUP_BYTES]) -> u32 {
    u32::from_le_bytes([low, middle, high, 0])
}

/// Calls `each` with every register's index and value.
pub fn visit(packed: &[u8], mut each: impl FnMut(usize, u8)) {
    for (group, bytes) in packed.as_chunks().0.iter().enumerate() {
        let word = word(*bytes);
        for place in 0..GROUP_REGISTERS {
            each(group * GROUP_REGISTERS + place, ((word >> (place * REGISTER_BITS)) & MASK) as u8);
        }
    }
}

/// Sets a register that is below `rank`, and returns whether it was.
pub fn raise(packed: &mut [u8], index: usize, rank: u8) -> bool {
    let bytes = &mut packed.as_chunks_mut().0[index / GROUP_REGISTERS];
    let (old, shift) = (word(*bytes), index % GROUP_REGISTERS * REGISTER_BITS);
    let rises = (old >> shift) & MASK < u32::from(rank);
    if rises {
        let new = (old & !(MASK << shift)) | (u32::from(rank) << shift);
        bytes.copy_from_slice(&new.to_le_bytes()[..GROUP_BYTES]);
    }
    rises
}
