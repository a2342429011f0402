//! ARINFO.

use rutile_data::array::{MAX_INDEX, SLICE_LEN};

use super::unsigned;
use crate::families::prelude::*;

pub fn arinfo(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, is_full) = (args.bytes()?, args.accept("full"));
    args.end()?;
    let array = call.array(key)?;
    if array.is_empty() {
        return Err(Error::NO_SUCH_KEY);
    }
    let next_index = Some(array.next_index()).filter(|next| *next <= MAX_INDEX).unwrap_or(0);
    let mut fields = vec![
        ("count", array.count().into()),
        ("len", unsigned(array.len())),
        ("next-insert-index", unsigned(next_index)),
        ("slices", array.slices().into()),
        ("directory-size", array.directory_size().into()),
        ("super-dir-entries", array.blocks().into()),
        ("slice-size", SLICE_LEN.into()),
    ];
    if is_full {
        let stats = array.slice_stats(call.txn)?;
        let mean = |total: u64, count: u64| Reply::Double(total as f64 / count.max(1) as f64);
        fields.extend([
            ("dense-slices", stats.dense.into()),
            ("sparse-slices", stats.sparse.into()),
            ("avg-dense-size", mean(stats.dense_capacity, stats.dense)),
            ("avg-dense-fill", mean(stats.dense_elements, stats.dense_capacity)),
            ("avg-sparse-size", mean(stats.sparse_capacity, stats.sparse)),
        ]);
    }
    Ok(Reply::map(fields))
}
