//! The expiry index, which lists keys by the time at which the sweeper should next look at them.
//!
//! A key with anything that expires has exactly one entry, no later than its first expiry. So has a
//! placeholder. `Entry` keeps the index in step with the keys, and deletes what it finds expired.

use std::ops::Range;

use rutile_kv::Key;
use rutile_txn::Result;

use crate::encoding::layout;
use crate::encoding::meta::Meta;
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;

/// A watch on a missing key holds at least this long. Once its placeholder is swept it reports a
/// change, which costs the client a retry.
pub const PLACEHOLDER_LIFE_MS: u64 = 10 * 60 * 1000;

/// Acts on an index entry that the sweeper has found for the record `meta`. The clock has leapt over
/// the times in `skipped`.
pub fn visit(txn: &mut Txn, index_entry: &Key, meta: &Key, skipped: &Range<u64>) -> Result<()> {
    if txn.is_left_to_purge(meta)? {
        let is_at_root = layout::split_entry(index_entry)?.0.is_none();
        return if is_at_root { txn.records.delete(index_entry.clone(), 0) } else { Ok(()) };
    }
    let stored = txn.records.get(meta)?.as_ref().map(Meta::decode).transpose()?;
    let is_flushed = txn.catalog().db_of(layout::split_meta(meta)?.0.keyspace()).is_none();
    // A flushed key is garbage, and counts no more.
    let Some(stored) = stored.filter(|stored| !is_flushed || stored.value.is_none()) else {
        txn.records.add_to_read_set(meta);
        return txn.records.delete(index_entry.clone(), 0);
    };
    let is_mistimed = |at| at > latest_placeholder_end(txn.now_ms()) || skipped.contains(&at);
    if stored.value.is_none() && stored.sweep_due_at.is_some_and(is_mistimed) {
        // The placeholder gets a new life, and keeps its stamp, as a client may still be watching.
        Entry::open_at(txn, meta.clone())?.hold_place(txn, PLACEHOLDER_LIFE_MS)?;
    } else if stored.sweep_due_at.is_some_and(|at| at < txn.now_ms()) {
        Entry::open_at(txn, meta.clone())?.renew_index_entry(txn)?;
    }
    Ok(())
}

/// No placeholder that was made until `now_ms` lives beyond this.
pub fn latest_placeholder_end(now_ms: u64) -> u64 {
    now_ms + 2 * PLACEHOLDER_LIFE_MS
}
