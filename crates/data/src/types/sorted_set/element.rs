//! A member and its score as one string, whose bytewise order is that of the sorted set.

use bytes::Bytes;
use rutile_txn::{Error, Result};
use smallvec::SmallVec;

use crate::encoding::codec::Reader;

pub const SCORE_BYTES: usize = 8;
const SIGN: u64 = 1 << 63;

/// Most are short enough to need no allocation.
pub type Element = SmallVec<[u8; 64]>;

#[derive(Clone, Debug, PartialEq)]
pub struct Scored {
    pub member: Bytes,
    /// Never NaN.
    pub score: f64,
}

impl Scored {
    pub(super) fn decode(mut element: Bytes) -> Result<Self> {
        let (score, _) = split(&element)?;
        bytes::Buf::advance(&mut element, SCORE_BYTES);
        Ok(Self { member: element, score })
    }

    /// By score and then by member, with both zeros equal.
    pub(super) fn order(&self, other: &Self) -> std::cmp::Ordering {
        (ordinal(self.score), &self.member).cmp(&(ordinal(other.score), &other.member))
    }
}

/// A number that grows with the score. Both zeros have the same.
pub fn ordinal(score: f64) -> u64 {
    if score < 0.0 { !score.to_bits() } else { score.to_bits() | SIGN }
}

pub fn encode(score: f64, member: &[u8]) -> Element {
    let mut element = Element::with_capacity(SCORE_BYTES + member.len());
    element.extend_from_slice(&ordinal(score).to_be_bytes());
    element.extend_from_slice(member);
    element
}

pub fn split(element: &[u8]) -> Result<(f64, &[u8])> {
    let mut reader = Reader(element);
    let ordinal = u64::from_be_bytes(reader.array()?);
    let bits = if ordinal & SIGN == 0 { !ordinal } else { ordinal ^ SIGN };
    Ok((checked(bits)?, reader.0))
}

/// A score as the table holds it, which keeps the sign of a zero.
pub fn payload(score: f64) -> [u8; SCORE_BYTES] {
    score.to_be_bytes()
}

pub fn score_in(payload: &[u8]) -> Result<f64> {
    checked(u64::from_be_bytes(Reader(payload).array()?))
}

pub fn is_negative_zero(score: f64) -> bool {
    score.to_bits() == SIGN
}

fn checked(bits: u64) -> Result<f64> {
    Some(f64::from_bits(bits))
        .filter(|score| !score.is_nan())
        .ok_or(Error::Corrupt("a score is NaN"))
}
