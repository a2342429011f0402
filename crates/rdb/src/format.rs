//! The format's numbers.

use crc::{CRC_64_REDIS, Crc, Table};

pub static CRC: Crc<u64, Table<16>> = Crc::<u64, Table<16>>::new(&CRC_64_REDIS);
pub type Digest = crc::Digest<'static, u64, Table<16>>;

/// The versions that are written. A server refuses data in a later version than its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    /// Holds strings, lists, sets, sorted sets, plain hashes, and streams that have only been added to.
    #[default]
    Redis5 = 9,
    /// Adds functions, and the counters of streams and their groups.
    Redis7 = 10,
    /// Adds the time at which a consumer was last active. It is the last that Valkey reads.
    Redis72 = 11,
    /// Adds the expiry of a hash's fields.
    Redis74 = 12,
    /// Adds what a stream keeps about idempotent producers.
    Redis86 = 13,
    /// Adds arrays, and pending entries that have been released by their consumer.
    Redis88 = 14,
}

impl Version {
    /// It holds any data.
    pub const LATEST: Self = Self::Redis88;
}

pub const FIRST_VERSION_WITH_CHECKSUM: u32 = 5;
/// The longest string that Redis or Rutile holds.
pub const MAX_STRING_BYTES: u64 = 512 << 20;
/// Redis keeps a field's expiry in 48 bits.
pub const MAX_FIELD_EXPIRY: u64 = (1 << 48) - 1;

/// Redis and Valkey have given different meanings to the types from 22 on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Redis,
    Valkey,
}

impl Dialect {
    /// Later versions only add types, and one of those is refused by name when it turns up.
    pub fn of_version(version: u32) -> Option<Self> {
        match version {
            1..=15 => Some(Self::Redis),
            80..=81 => Some(Self::Valkey),
            _ => None,
        }
    }
}

/// What a value starts with.
pub mod tag {
    pub const STRING: u8 = 0;
    pub const LIST: u8 = 1;
    pub const SET: u8 = 2;
    pub const ZSET_TEXT_SCORES: u8 = 3;
    pub const HASH: u8 = 4;
    pub const ZSET: u8 = 5;
    pub const MODULE_PRERELEASE: u8 = 6;
    pub const MODULE: u8 = 7;
    pub const HASH_ZIPMAP: u8 = 9;
    pub const LIST_ZIPLIST: u8 = 10;
    pub const SET_INTSET: u8 = 11;
    pub const ZSET_ZIPLIST: u8 = 12;
    pub const HASH_ZIPLIST: u8 = 13;
    pub const LIST_OF_ZIPLISTS: u8 = 14;
    pub const STREAM_1: u8 = 15;
    pub const HASH_LISTPACK: u8 = 16;
    pub const ZSET_LISTPACK: u8 = 17;
    pub const LIST_OF_LISTPACKS: u8 = 18;
    pub const STREAM_2: u8 = 19;
    pub const SET_LISTPACK: u8 = 20;
    pub const STREAM_3: u8 = 21;
    pub const EXPIRING_HASH_PRERELEASE: u8 = 22;
    pub const EXPIRING_HASH_LISTPACK_PRERELEASE: u8 = 23;
    pub const EXPIRING_HASH: u8 = 24;
    pub const EXPIRING_HASH_LISTPACK: u8 = 25;
    pub const STREAM_4: u8 = 26;
    pub const STREAM_5: u8 = 27;
    pub const ARRAY: u8 = 28;

    pub const VALKEY_EXPIRING_HASH: u8 = 22;
}

/// What the other items of a file start with.
pub mod opcode {
    pub const SLOT_INFO: u8 = 244;
    pub const FUNCTION: u8 = 245;
    pub const FUNCTION_PRERELEASE: u8 = 246;
    pub const MODULE_AUX: u8 = 247;
    pub const IDLE: u8 = 248;
    pub const FREQUENCY: u8 = 249;
    pub const AUX: u8 = 250;
    pub const RESIZE: u8 = 251;
    pub const EXPIRY_MS: u8 = 252;
    pub const EXPIRY_SECONDS: u8 = 253;
    pub const SELECT: u8 = 254;
    pub const END: u8 = 255;
}

/// The first bytes of a length that is not in 6 or 14 bits, and of a string that has none.
pub mod prefix {
    pub const LENGTH_32: u8 = 0x80;
    pub const LENGTH_64: u8 = 0x81;
    pub const INT_8: u8 = 0xc0;
    pub const INT_16: u8 = 0xc1;
    pub const INT_32: u8 = 0xc2;
    pub const LZF: u8 = 0xc3;
}
