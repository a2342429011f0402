//! Estimating the stored size of a collection from a few of its members.

/// About what the key of a member's record, or its place in a page, adds.
const MEMBER_OVERHEAD_BYTES: u64 = 16;
/// Assumed where no member has been sampled.
const USUAL_MEMBER_BYTES: u64 = 64;

/// The bytes of `len` members, given the sizes of some of them.
pub fn extrapolate(len: u64, sizes: impl ExactSizeIterator<Item = usize>) -> u64 {
    let sampled = sizes.len();
    let each = sizes.sum::<usize>().checked_div(sampled);
    len.saturating_mul(each.map_or(USUAL_MEMBER_BYTES, |each| each as u64) + MEMBER_OVERHEAD_BYTES)
}
