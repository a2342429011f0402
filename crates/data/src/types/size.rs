//! The stored size of a value's object: from its meta record alone, which is what limits count, or from
//! a few of its members.

use rutile_txn::Result;

use crate::encoding::codec::Reader;
use crate::encoding::meta::{Kind, Object, Value};
use crate::keyspace::entry::Entry;
use crate::types::list;
use crate::types::stream::Stream;
use crate::types::table::Table;

/// About what the key of a member's record, or its place in a page, adds.
const MEMBER_OVERHEAD_BYTES: u64 = 16;
/// Assumed where no member has been sampled.
pub const USUAL_MEMBER_BYTES: u64 = 64;

/// The bytes of `len` members, given the sizes of some of them.
pub fn extrapolate(len: u64, sizes: impl ExactSizeIterator<Item = usize>) -> u64 {
    let sampled = sizes.len();
    let each = sizes.sum::<usize>().checked_div(sampled);
    len.saturating_mul(each.map_or(USUAL_MEMBER_BYTES, |each| each as u64) + MEMBER_OVERHEAD_BYTES)
}

/// The counters records hold sums of this, so its result is part of the format. A type with a feature
/// flag counts by its length alone, since a release that lacks the type must be able to delete its keys.
pub fn object_bytes(value: &Value) -> u64 {
    let Some(object) = value.object else { return 0 };
    let known = match value.kind {
        Kind::STRING => Some(object.len),
        Kind::HASH | Kind::SET => table_bytes(value, object).ok(),
        // Each member is stored twice: by name, and in order.
        Kind::SORTED_SET => table_bytes(value, object).ok().map(|bytes| bytes.saturating_mul(2)),
        Kind::LIST => list::object_bytes(value).ok(),
        Kind::STREAM => {
            Stream::of(Entry::detached(value)).ok().flatten().map(|it| it.entry_bytes())
        }
        _ => None,
    };
    known.unwrap_or(object.len.saturating_mul(USUAL_MEMBER_BYTES))
}

fn table_bytes(value: &Value, object: Object) -> Result<u64> {
    let table = Table::decode(object, &mut Reader(&value.body))?;
    Ok(table.len.saturating_mul(MEMBER_OVERHEAD_BYTES).saturating_add(table.bytes))
}
