//! PD's timestamps as stores take them: Unix milliseconds above an 18-bit counter.

use crate::pdpb;

/// The width of the counter that orders timestamps within a millisecond.
pub const LOGICAL_BITS: u32 = 18;

/// Joins Unix milliseconds and a counter.
pub const fn compose(physical_ms: u64, logical: u64) -> u64 {
    (physical_ms << LOGICAL_BITS) + logical
}

/// A timestamp's Unix milliseconds.
pub const fn physical_ms(timestamp: u64) -> u64 {
    timestamp >> LOGICAL_BITS
}

/// A timestamp's counter.
pub const fn logical(timestamp: u64) -> u64 {
    timestamp & ((1 << LOGICAL_BITS) - 1)
}

impl From<pdpb::Timestamp> for u64 {
    fn from(parts: pdpb::Timestamp) -> Self {
        compose(parts.physical as u64, logical(parts.logical as u64))
    }
}

impl From<u64> for pdpb::Timestamp {
    fn from(timestamp: u64) -> Self {
        Self { physical: physical_ms(timestamp) as i64, logical: logical(timestamp) as i64 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_survive_the_wire() {
        let parts = pdpb::Timestamp { physical: 1_700_000_000_000, logical: 262_143 };
        assert_eq!(u64::from(parts), 445_644_800_000_262_143);
        assert_eq!(pdpb::Timestamp::from(445_644_800_000_262_143), parts);
    }
}
