//! From elements to registers, and from registers to a count.
//!
//! The estimator is Otmar Ertl's improved raw estimator, as in Redis. The order of the
//! floating-point operations decides the last digit, so it must stay as it is.

use rutile_data::murmur_64a;

use super::{INDEX_BITS, REGISTERS};

const SEED: u64 = 0xadc8_3b19;
/// The bits of a hash that are left once it has chosen a register.
const RANK_BITS: usize = (u64::BITS - INDEX_BITS) as usize;
/// 1 / (2 ln 2).
const ALPHA: f64 = std::f64::consts::LOG2_E / 2.0;

/// The register that an element belongs to, and the value that it offers.
pub fn observe(element: &[u8]) -> (usize, u8) {
    let hash = murmur_64a(element, SEED);
    let zeros = (hash >> INDEX_BITS).trailing_zeros().min(RANK_BITS as u32);
    (hash as usize % REGISTERS, zeros as u8 + 1)
}

/// Forged registers can mean more than an `i64` holds. Redis then answers the lowest one.
pub fn cardinality(registers: &[u8]) -> i64 {
    let mut histogram = [0u32; 1 << u8::BITS];
    registers.iter().for_each(|rank| histogram[usize::from(*rank)] += 1);
    let all = REGISTERS as f64;
    let saturated = all * tau((all - f64::from(histogram[RANK_BITS + 1])) / all);
    let ranked = histogram[1..=RANK_BITS]
        .iter()
        .rfold(saturated, |sum, count| (sum + f64::from(*count)) * 0.5);
    let estimate = ALPHA * all * all / (ranked + all * sigma(f64::from(histogram[0]) / all));
    if estimate < i64::MAX as f64 { estimate.round() as i64 } else { i64::MIN }
}

/// Adds terms until one is too small to count.
fn series(first: f64, mut next_term: impl FnMut() -> f64) -> f64 {
    let mut sum = first;
    loop {
        let next = sum + next_term();
        if next == sum {
            return sum;
        }
        sum = next;
    }
}

/// The correction for the share of registers that are zero.
fn sigma(share: f64) -> f64 {
    if share == 1.0 {
        return f64::INFINITY;
    }
    let (mut power, mut weight) = (share, 0.5);
    series(share, || {
        (power, weight) = (power * power, weight * 2.0);
        power * weight
    })
}

/// The correction for the share of registers that are below the highest rank.
fn tau(share: f64) -> f64 {
    if share == 0.0 || share == 1.0 {
        return 0.0;
    }
    let (mut root, mut weight) = (share, 1.0);
    let sum = series(1.0 - share, || {
        (root, weight) = (root.sqrt(), weight * 0.5);
        -((1.0 - root) * (1.0 - root) * weight)
    });
    sum / 3.0
}
