//! Committing a large batch without making other writers wait for all of it.
//!
//! Most of such a batch is usually a new object, whose records nobody can reach before the commit
//! ([`WriteBatch::unreachable`]). The transaction passes its conflict check and locks its conflict
//! keys, after which it cannot fail. It then writes those records ahead in pieces. Each piece is an
//! ordinary commit, and others commit in between. The rest of the batch comes last, all at once.
//!
//! The first piece also writes a *marker* for each prefix, and the last commit deletes them. A
//! marker that is found at the next start shows which records a crash has left behind.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::MutexGuard;
use rutile_kv::{CommitError, Key, Snapshot, WriteBatch};

use crate::commit_state::CommitState;
use crate::transaction::{Prepared, Registration, Writes};
use crate::view::{Kind, View};
use crate::{LAST_KEY, Shared, checkpoint, successor};

/// A marker's key is this, and then the prefix that it stands for.
pub const MARKER_PREFIX: &[u8] = b"\0ahead";
/// A piece ends at either limit. Each takes about a millisecond to apply.
pub const PIECE_RECORDS: usize = 1024;
const PIECE_BYTES: usize = 1 << 20;
/// Fewer pieces under one prefix are not worth their extra syncs.
const MIN_PIECES: usize = 4;

/// Their values are read too, which makes at most 64 MiB.
const DELETED_AT_ONCE: usize = 256;

type Write = (Key, Option<Bytes>);

fn size((key, value): &Write) -> usize {
    key.len() + value.as_ref().map_or(0, Bytes::len)
}

/// The prefixes that are worth writing ahead, each with the positions of its writes.
fn large_prefixes(batch: &WriteBatch) -> impl Iterator<Item = (&Key, Range<usize>)> {
    let mut end = 0;
    // Recovery from an empty prefix would delete the whole store.
    batch.unreachable.iter().filter(|prefix| !prefix.is_empty()).filter_map(move |prefix| {
        let start = end + batch.writes[end..].partition_point(|(key, _)| key < prefix);
        end = start + batch.writes[start..].partition_point(|(key, _)| key.starts_with(prefix));
        let writes = &batch.writes[start..end];
        let is_large = writes.len() >= MIN_PIECES * PIECE_RECORDS
            || writes.iter().map(size).sum::<usize>() >= MIN_PIECES * PIECE_BYTES;
        is_large.then_some((prefix, start..end))
    })
}

pub fn is_large(batch: &WriteBatch) -> bool {
    large_prefixes(batch).next().is_some()
}

pub struct LargeCommit<'a> {
    registration: Registration<'a>,
    /// Shared with the lock table, so that they are not freed under its mutex.
    _locks: Arc<[Key]>,
    /// Empty once the first piece has been written.
    markers: Writes,
    ahead: std::vec::IntoIter<Write>,
    last: WriteBatch,
}

impl<'a> LargeCommit<'a> {
    /// Checks for conflicts. If this succeeds, so does the commit.
    pub fn start(
        registration: Registration<'a>,
        mut batch: WriteBatch,
    ) -> Result<Self, CommitError> {
        let hashes = registration.unlocked_hashes(&batch);
        let mut locks = Vec::from_iter(batch.conflict_keys().cloned());
        locks.sort();
        let locks = Arc::<[Key]>::from(locks);

        let marker = |prefix: &Key| Key::from_vec([MARKER_PREFIX, prefix].concat());
        let (markers, ranges): (Vec<_>, Vec<_>) =
            large_prefixes(&batch).map(|(prefix, range)| (marker(prefix), range)).unzip();
        let mut ahead = Vec::with_capacity(ranges.iter().map(Range::len).sum());
        // Markers sort before all other keys.
        let mut rest = Writes::from_iter(markers.iter().map(|key| (key.clone(), None)));
        let (mut writes, mut position) = (batch.writes.into_iter(), 0);
        for range in ranges {
            rest.extend(writes.by_ref().take(range.start - position));
            ahead.extend(writes.by_ref().take(range.len()));
            position = range.end;
        }
        rest.extend(writes);
        batch.writes = rest;

        let id = registration.id;
        let mut state = registration.shared.state.lock();
        let room = checkpoint::wait_for_room(registration.shared, &mut state);
        let keys = locks.iter().chain(batch.writes.iter().map(|(key, _)| key));
        if state.has_changed(id, &hashes) || state.locks.is_any_locked(id, keys) {
            return Err(CommitError::Conflict);
        }
        room?;
        state.locks.seize(id, Arc::clone(&locks));
        state.close_transaction(id);
        drop(state);

        let present = Some(Bytes::from_static(&[1]));
        let markers = markers.into_iter().map(|key| (key, present.clone())).collect();
        Ok(Self { registration, _locks: locks, markers, ahead: ahead.into_iter(), last: batch })
    }

    /// Returns false if there was no piece left to write.
    pub fn write_piece(&mut self) -> Result<bool, CommitError> {
        let (mut writes, mut bytes) = (std::mem::take(&mut self.markers), 0);
        for write in self.ahead.by_ref().take(PIECE_RECORDS) {
            bytes += size(&write);
            writes.push(write);
            if bytes >= PIECE_BYTES {
                break;
            }
        }
        if writes.is_empty() {
            return Ok(false);
        }
        let shared = self.registration.shared;
        let piece = WriteBatch {
            writes,
            conflict_exempt_tag: self.last.conflict_exempt_tag,
            ..WriteBatch::default()
        };
        let piece = Prepared::new(shared, piece);
        piece.apply(shared, lock_with_room(shared), Duration::ZERO)?;
        Ok(true)
    }

    pub fn finish(mut self) -> Result<(), CommitError> {
        while self.write_piece()? {}
        let shared = self.registration.shared;
        let last = Prepared::new(shared, self.last);
        let mut state = lock_with_room(shared);
        self.registration.end(&mut state);
        last.apply(shared, state, Duration::ZERO)
    }
}

/// A commit that has begun cannot be refused. If checkpoints are failing, it goes past the memtable's
/// limit, with records that are in memory already.
fn lock_with_room(shared: &Shared) -> MutexGuard<'_, CommitState> {
    let mut state = shared.state.lock();
    if shared.log.is_some() {
        let _ = checkpoint::wait_for_room(shared, &mut state);
    }
    state
}

/// Deletes what large commits wrote ahead and never finished. A marker goes after its records, so a
/// crash in here is made good by the next start.
pub fn delete_unfinished(shared: &Shared) -> Result<(), CommitError> {
    let first_under = |prefix: &[u8], from: &[u8], limit| {
        let end = [prefix, &LAST_KEY].concat();
        View::published(shared, Kind::Pinned).scan(from, &end, limit)
    };
    let delete = |keys: Vec<Key>, freed_bytes| {
        let writes = keys.into_iter().map(|key| (key, None)).collect();
        let batch =
            Prepared::new(shared, WriteBatch { writes, freed_bytes, ..WriteBatch::default() });
        batch.apply(shared, lock_with_room(shared), Duration::ZERO)
    };
    for (marker, _) in first_under(MARKER_PREFIX, MARKER_PREFIX, usize::MAX)? {
        let prefix = &marker[MARKER_PREFIX.len()..];
        let mut from = Key::from_slice(prefix);
        while let records = first_under(prefix, &from, DELETED_AT_ONCE)?
            && let Some((last, _)) = records.last()
        {
            from = successor(last);
            let bytes = records.iter().map(|(key, value)| (key.len() + value.len()) as u64).sum();
            delete(records.into_iter().map(|(key, _)| key).collect(), bytes)?;
        }
        delete(vec![marker], 0)?;
    }
    Ok(())
}
