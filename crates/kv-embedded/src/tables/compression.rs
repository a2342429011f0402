//! Whether a table is worth compressing. Every lookup pays for that, and data such as images, tokens
//! or what the client has compressed itself gains nothing.

use super::Entry;

/// A table's first records decide for all of it.
pub const SAMPLE_BYTES: u64 = 256 << 10;
/// As in a table, each block is compressed by itself.
const BLOCK_BYTES: usize = 4 << 10;
/// Compression has to save this fraction.
const MIN_SAVED_FRACTION: usize = 5;

pub fn is_worthwhile(sample: &[Entry]) -> bool {
    let parts = sample.iter().flat_map(|(key, value)| [key, value.as_deref().unwrap_or_default()]);
    let plain = Vec::<&[u8]>::from_iter(parts).concat();
    let blocks = plain.chunks(BLOCK_BYTES);
    let compressed: usize = blocks.map(|block| lz4_flex::compress(block).len()).sum();
    compressed <= plain.len() - plain.len() / MIN_SAVED_FRACTION
}
