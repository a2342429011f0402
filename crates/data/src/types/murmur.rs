//! Austin Appleby's MurmurHash2, which Redis's HyperLogLogs and Bloom filters are defined by.

/// The variant for 64-bit machines, MurmurHash64A.
pub fn murmur_64a(bytes: &[u8], seed: u64) -> u64 {
    let multiply = |word: u64| word.wrapping_mul(0xc6a4_a793_5bd1_e995);
    let fold = |word: u64| word ^ (word >> 47);
    let (words, tail) = bytes.as_chunks();
    let mut hash = words.iter().fold(seed ^ multiply(bytes.len() as u64), |hash, word| {
        multiply(hash ^ multiply(fold(multiply(u64::from_le_bytes(*word)))))
    });
    if !tail.is_empty() {
        hash =
            multiply(hash ^ tail.iter().rfold(0u64, |word, byte| (word << 8) | u64::from(*byte)));
    }
    fold(multiply(fold(hash)))
}

pub fn murmur_32(bytes: &[u8], seed: u32) -> u32 {
    let multiply = |word: u32| word.wrapping_mul(0x5bd1_e995);
    let fold = |word: u32, shift: u32| word ^ (word >> shift);
    let (words, tail) = bytes.as_chunks();
    let mut hash = words.iter().fold(seed ^ bytes.len() as u32, |hash, word| {
        multiply(hash) ^ multiply(fold(multiply(u32::from_le_bytes(*word)), 24))
    });
    if !tail.is_empty() {
        hash =
            multiply(hash ^ tail.iter().rfold(0u32, |word, byte| (word << 8) | u32::from(*byte)));
    }
    fold(multiply(fold(hash, 13)), 15)
}
