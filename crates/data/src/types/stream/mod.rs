//! Streams, each three sorted trees in one object: the entries, the account of Redis's nodes, and
//! all that belongs to consumer groups and idempotent producers. Only the first has its root in the meta record.
//!
//! A stream can be read out and rebuilt in pieces of any size, over many transactions:
//!
//! | part | read with | rebuild with |
//! |---|---|---|
//! | entries | [`Stream::range`] | [`Stream::create`], then [`Stream::append`] |
//! | ids and counts | [`Stream::counters`] | [`Stream::set_counters`], after the entries |
//! | groups | [`Stream::groups`] | [`Stream::add_group`] |
//! | consumers | [`Stream::consumers`] | [`Stream::add_consumer`], [`Stream::put_consumer`] |
//! | pending entries | [`Stream::pending`] | [`Stream::put_pending`] |

mod audit;
mod detached;
mod entries;
mod groups;
mod id;
mod logging;
mod nodes;
mod pending;
mod producers;
mod progress;
mod queue;
mod references;
mod registration;
#[cfg(test)]
mod tests;
mod transfer;

use std::ops::{Range, RangeInclusive};

use bytes::Bytes;
pub use rutile_rdb::{IdempotenceCounts, IdempotenceLimits};
use rutile_txn::{Error, Result};

use self::detached::DetachedTree;
pub use self::entries::{StreamEntry, Threshold, Trim};
pub use self::groups::{Consumer, ConsumerId, Group};
pub use self::id::StreamId;
use self::logging::Changes;
use self::nodes::Nodes;
pub use self::nodes::{MAX_ENTRY_BYTES, NodeLimits};
pub use self::pending::Pending;
pub use self::producers::{Idempotence, Producer};
pub use self::references::{Deletion, Readers, References};
pub(crate) use self::registration::TYPE;
use crate::encoding::catalog::Db;
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout::{self, Id};
use crate::encoding::meta::{Kind, Object, RedisEncoding, Value};
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;
use crate::types::tree::{Direction, Shape, Tree};

const GROUP_TREE: u8 = 2;

/// What a stream remembers of entries that may be gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Every new entry is above it.
    pub last_id: StreamId,
    /// The highest that was deleted other than by trimming.
    pub max_deleted_id: StreamId,
    pub entries_added: u64,
}

/// A key that holds a stream. Changes count only once [`Stream::save`] is called.
pub struct Stream {
    entry: Entry,
    expires_at: Option<u64>,
    object: Id,
    counters: Counters,
    /// The ids of the first and the last entry, or zero.
    first_id: StreamId,
    top_id: StreamId,
    /// The last number given to a group, a consumer or a delivery.
    last_number: u64,
    nodes: Nodes,
    entries: Tree,
    groups: DetachedTree,
    /// As in Redis, WATCH notices only the stream's creation and changes to its entries.
    entries_changed: bool,
    counters_changed: bool,
    wakes: bool,
    unlogged: Changes,
}

impl Stream {
    pub fn open(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Option<Self>> {
        Self::of(Entry::open(txn, db, name)?)
    }

    pub fn of(entry: Entry) -> Result<Option<Self>> {
        let Some(value) = entry.value_of(Kind::STREAM)? else { return Ok(None) };
        let object = value.object.ok_or(Error::Corrupt("a stream has no object"))?.id;
        let body = &mut Reader(&value.body);
        Ok(Some(Self {
            counters: Counters {
                last_id: StreamId::decode(body)?,
                max_deleted_id: StreamId::decode(body)?,
                entries_added: body.number()?,
            },
            first_id: StreamId::decode(body)?,
            top_id: StreamId::decode(body)?,
            last_number: body.number()?,
            groups: DetachedTree::new(GROUP_TREE, object, body.count()?),
            nodes: Nodes::decode(object, body)?,
            entries: Tree::decode(Shape::SORTED, Some(object), &value.body, body)?,
            expires_at: value.expires_at,
            object,
            entry,
            entries_changed: false,
            counters_changed: false,
            wakes: false,
            unlogged: Changes::default(),
        }))
    }

    /// Makes a key an empty stream with no expiry, whatever it held.
    pub fn create(txn: &mut Txn, entry: Entry) -> Result<Self> {
        let object = txn.new_object_id()?;
        if entry.exists() {
            entry.note_for_log(txn)?;
        }
        Ok(Self {
            entry,
            expires_at: None,
            object,
            counters: Counters::default(),
            first_id: StreamId::ZERO,
            top_id: StreamId::ZERO,
            last_number: 0,
            nodes: Nodes::new(object),
            entries: Tree::new(Shape::SORTED, Some(object)),
            groups: DetachedTree::new(GROUP_TREE, object, 0),
            entries_changed: true,
            counters_changed: false,
            wakes: false,
            unlogged: Changes::default(),
        })
    }

    pub fn len(&self) -> u64 {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn entry_bytes(&self) -> u64 {
        self.entries.bytes()
    }

    /// The id of the first entry, or zero if there is none.
    pub fn first_id(&self) -> StreamId {
        self.first_id
    }

    /// The id of the last entry, or zero if there is none.
    pub fn top_id(&self) -> StreamId {
        self.top_id
    }

    /// How many nodes Redis would keep the entries in.
    pub fn node_count(&self) -> u64 {
        self.nodes.len()
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Returns false, and changes nothing, if the last id would be below an entry.
    pub fn set_counters(&mut self, counters: Counters) -> bool {
        let is_valid = counters.last_id >= self.top_id;
        if is_valid {
            (self.counters, self.counters_changed) = (counters, true);
            self.unlogged.note_counters();
        }
        is_valid
    }

    /// Has blocked readers look at the stream again once it is saved.
    pub fn wake_readers(&mut self) {
        self.wakes = true;
    }

    /// Stores the changes, if there are any.
    pub fn save(mut self, txn: &mut Txn) -> Result<()> {
        if !self.entries_changed && !self.counters_changed && !self.groups.is_changed() {
            return Ok(());
        }
        if let Some(key) = self.entry.logged_key(txn)?
            && let Some(commands) = self.describe(txn, &key.name)?
        {
            return txn.describing(key, commands, |txn| self.store(txn));
        }
        self.store(txn)
    }

    /// The body of the meta record.
    fn encode(&self) -> Bytes {
        let mut body = Vec::new();
        self.counters.last_id.encode(&mut body);
        self.counters.max_deleted_id.encode(&mut body);
        body.number(self.counters.entries_added);
        self.first_id.encode(&mut body);
        self.top_id.encode(&mut body);
        body.number(self.last_number);
        body.number(self.groups.len());
        self.nodes.encode(&mut body);
        self.entries.encode(&mut body);
        body.into()
    }

    fn store(mut self, txn: &mut Txn) -> Result<()> {
        let body = self.encode();
        self.nodes.save(txn)?;
        self.groups.save(txn)?;
        if self.wakes {
            self.entry.wake_waiters(txn);
        }
        let value = Value {
            kind: Kind::STREAM,
            encoding: RedisEncoding::Stream,
            expires_at: self.expires_at,
            fields_expire_at: None,
            object: Some(Object { id: self.object, len: self.len() }),
            body,
        };
        match self.entries_changed {
            true => self.entry.put(txn, value),
            false => self.entry.amend(txn, |_| value),
        }
    }
}

/// Shows `edit` the tree of a stream's entries, and returns the value's body after that.
pub(crate) fn edit_tree(value: &Value, edit: impl FnOnce(&mut Tree)) -> Result<Bytes> {
    let stream = Stream::of(Entry::detached(value))?;
    let mut stream = stream.ok_or(Error::Corrupt("a stream has no value"))?;
    edit(&mut stream.entries);
    Ok(stream.encode())
}

/// The indexes of the elements that start with `prefix`.
fn span(txn: &mut Txn, tree: &Tree, prefix: &[u8]) -> Result<Range<u64>> {
    between(txn, tree, prefix, prefix)
}

/// The indexes of the elements that start with `prefix` and then one of `ids`.
fn span_of_ids(
    txn: &mut Txn,
    tree: &Tree,
    prefix: &[u8],
    ids: &RangeInclusive<StreamId>,
) -> Result<Range<u64>> {
    between(txn, tree, &ids.start().key(prefix), &ids.end().key(prefix))
}

/// Callers go on from the last id that they have read, so one outside its range could make them loop.
fn check_within(ids: &RangeInclusive<StreamId>, id: StreamId) -> Result<()> {
    ids.contains(&id).then_some(()).ok_or(Error::Corrupt("a stream's ids are out of order"))
}

fn between(txn: &mut Txn, tree: &Tree, first: &[u8], last: &[u8]) -> Result<Range<u64>> {
    let end = layout::end_of(last);
    tree.prefetch_probes(txn, &[first, &end[..]])?;
    let (start, end) = (tree.rank(txn, first)?.0, tree.rank(txn, &end)?.0);
    Ok(start..end.max(start))
}

/// The first `limit` elements that a walk over `indexes` meets.
fn read_some(
    txn: &mut Txn,
    tree: &Tree,
    Range { start, end }: Range<u64>,
    direction: Direction,
    limit: u64,
) -> Result<Vec<Bytes>> {
    let indexes = match direction {
        Direction::Forward => start..end.min(start.saturating_add(limit)),
        Direction::Backward => start.max(end.saturating_sub(limit))..end,
    };
    tree.cursor(indexes, direction).collect(txn)
}
