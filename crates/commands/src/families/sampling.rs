//! The count that HRANDFIELD and its kin take.

use rutile_data::Picks;

use super::prelude::*;

/// A negative count makes a reply of any length from a few bytes of input, so it has a limit.
const MAX_REPEATING_PICKS: u64 = 10_000_000;

/// Parses `count [keyword]`, and returns the count and whether the keyword was there.
pub fn count_and_flag(args: &mut Args, keyword: &str) -> Result<(i64, bool)> {
    let count = args.int_in(-i64::MAX..=i64::MAX)?;
    let flagged = args.accept(keyword);
    args.end()?;
    if flagged && count.abs() > i64::MAX / 2 {
        return Err(Error::OUT_OF_RANGE);
    }
    Ok((count, flagged))
}

/// What `count` asks of a collection with `len` members.
pub fn picks(count: i64, len: u64) -> Result<Picks> {
    match count.unsigned_abs() {
        size if count >= 0 || len == 0 => Ok(Picks::Distinct(size.min(len) as usize)),
        size if size <= MAX_REPEATING_PICKS => Ok(Picks::Repeating(size as usize)),
        _ => Err(Error::OUT_OF_RANGE),
    }
}
