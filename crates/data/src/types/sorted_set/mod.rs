//! Sorted sets.
//!
//! The members are in a sorted tree, each behind its score. While that tree is only a root, the set
//! lives in its meta record. Beyond that it also has a table from member to score, in the same
//! object, and every member is in both.
//!
//! The tree cannot tell the two zeros apart, since they must sort as equals. A set that has held a
//! negative zero always has a table, and asks it for the sign.

mod algebra;
mod change;
mod element;
mod read;
mod registration;
#[cfg(test)]
mod tests;
mod transfer;

use bytes::Bytes;
use rutile_resp::int_bytes;
use rutile_txn::{Error, Result};

pub use self::algebra::{Aggregate, Operand};
pub use self::element::Scored;
pub use self::read::{LexEdge, ScoreEdge};
pub(crate) use self::registration::TYPE;
use crate::encoding::catalog::Db;
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout;
use crate::encoding::meta::{Kind, RedisEncoding, Value};
use crate::keyspace::blob::MAX_INLINE_BYTES;
use crate::keyspace::check::{self, Fingerprint, UsedRecords};
use crate::keyspace::entry::Entry;
use crate::keyspace::hooks::Change;
use crate::keyspace::txn::Txn;
use crate::types::table::Table;
use crate::types::tree::{Shape, Tree};

/// Redis's defaults for `zset-max-listpack-entries` and `zset-max-listpack-value`.
const MAX_LISTPACK_MEMBERS: u64 = 128;
const MAX_LISTPACK_MEMBER_BYTES: usize = 64;

/// A feed of a hundred members then is one record, where a table would add one for each member.
const SHAPE: Shape = Shape::SORTED.with_root_bytes(MAX_INLINE_BYTES);

const MISMATCH: Error = Error::Corrupt("a sorted set's order and scores disagree");

/// A key that holds a sorted set or is missing. Changes count only once [`SortedSet::save`] is
/// called.
pub struct SortedSet {
    entry: Entry,
    expires_at: Option<u64>,
    encoding: RedisEncoding,
    tree: Tree,
    table: Option<Table>,
    has_negative_zero: bool,
    changed: bool,
}

impl SortedSet {
    pub fn open(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Self> {
        Self::of(Entry::open(txn, db, name)?)
    }

    pub fn of(entry: Entry) -> Result<Self> {
        let Some(value) = entry.value_of(Kind::SORTED_SET)? else {
            return Ok(Self { changed: false, ..Self::replacing(entry) });
        };
        let mut body = Reader(&value.body);
        let table = value.object.map(|object| Table::decode(object, &mut body)).transpose()?;
        let has_negative_zero = body.when(table.is_some(), Reader::byte)? == Some(1);
        let owner = value.object.map(|object| object.id);
        let tree = Tree::decode(SHAPE, owner, &value.body, &mut body)?;
        if !table.as_ref().map_or(tree.is_inline(), |table| table.len == tree.len()) {
            return Err(MISMATCH);
        }
        let (encoding, expires_at) = (value.encoding, value.expires_at);
        Ok(Self { entry, expires_at, encoding, tree, table, has_negative_zero, changed: false })
    }

    /// An empty set that takes the place of the key's value and expiry when it is saved. Until
    /// then, other handles can go on reading the old value.
    pub fn replacing(entry: Entry) -> Self {
        Self {
            entry,
            expires_at: None,
            encoding: RedisEncoding::Listpack,
            tree: Tree::new(SHAPE, None),
            table: None,
            has_negative_zero: false,
            changed: true,
        }
    }

    pub fn len(&self) -> u64 {
        self.tree.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether Redis would keep the set in a listpack.
    pub fn is_compact(&self) -> bool {
        self.encoding == RedisEncoding::Listpack
    }

    /// Leaves the compact encoding if it could not hold that many members, or one that long.
    /// Redis does so for what a command announces, before it looks for repeats.
    pub fn expect(&mut self, members: u64, member_bytes: usize) {
        if members > MAX_LISTPACK_MEMBERS || member_bytes > MAX_LISTPACK_MEMBER_BYTES {
            self.encoding = RedisEncoding::Skiplist;
        }
    }

    /// Stores the changes, if there are any. A set with no members left is deleted.
    pub fn save(mut self, txn: &mut Txn) -> Result<()> {
        if self.changed {
            return self.save_as(txn, Change::Stored);
        }
        self.save_encoding(txn)?;
        // A write that changes nothing must not leave the set over its cap either.
        if self.is_empty() { Ok(()) } else { self.entry.run_triggers(txn, Change::SortedSetNoOp) }
    }

    /// Removes runs of ranks, one after the other, and saves. It is for trims, which may leave a set
    /// over its cap between their steps.
    pub(crate) fn trim(mut self, txn: &mut Txn, runs: [std::ops::Range<u64>; 2]) -> Result<()> {
        runs.iter().try_for_each(|ranks| self.remove_ranks(txn, ranks.clone()))?;
        let Some(key) = self.entry.logged_key(txn)? else {
            return self.save_as(txn, Change::CapTrimStep);
        };
        let removals = runs.iter().filter(|ranks| !ranks.is_empty()).map(|ranks| {
            vec![
                "ZREMRANGEBYRANK".into(),
                key.name.clone(),
                int_bytes(ranks.start),
                int_bytes(ranks.end - 1),
            ]
        });
        let removals = Vec::from_iter(removals);
        txn.describing(key, removals, |txn| self.save_as(txn, Change::CapTrimStep))
    }

    fn save_as(mut self, txn: &mut Txn, change: Change) -> Result<()> {
        if !self.changed {
            return self.save_encoding(txn);
        }
        if self.is_empty() {
            self.clear(txn)?;
            return self.entry.delete(txn).map(drop);
        }
        if self
            .table
            .as_ref()
            .is_some_and(|table| table.wants_rare_rebuild() || !self.needs_table())
        {
            self.rebuild_without(txn, 0..0)?;
        }
        let mut body = Vec::new();
        let object = self.table.as_ref().map(|table| table.encode(&mut body));
        if object.is_some() {
            body.byte(self.has_negative_zero.into());
        }
        self.tree.encode(&mut body);
        let Self { encoding, expires_at, .. } = self;
        let (kind, body) = (Kind::SORTED_SET, body.into());
        let value = Value { kind, encoding, expires_at, fields_expire_at: None, object, body };
        self.entry.put_as(txn, value, change)
    }

    fn save_encoding(&mut self, txn: &mut Txn) -> Result<()> {
        let is_recoded = self.entry.encoding().is_some_and(|old| old != self.encoding);
        if is_recoded { self.entry.recode(txn, self.encoding) } else { Ok(()) }
    }

    pub(crate) fn audit(&self, txn: &mut Txn, used: &mut UsedRecords) -> Result<()> {
        let (mut in_tree, mut in_table) = (Fingerprint::default(), Fingerprint::default());
        self.tree.audit(txn, used, &mut |element| {
            in_tree.add(&element[..]);
            element::split(element).map(drop)
        })?;
        let Some(table) = &self.table else {
            let members = self.tree.inline_elements().map(|it| Ok(element::split(it?)?.1));
            let members: Vec<_> = members.collect::<Result<_>>()?;
            return self.entry.audit_len(check::count_distinct(members.into_iter())?);
        };
        self.entry.audit_len(table.audit(txn, used, |_, row, member| {
            let score = element::score_in(row.payload.as_deref().unwrap_or_default())?;
            in_table.add(&element::encode(score, member)[..]);
            Ok(())
        })?)?;
        (in_tree == in_table).then_some(()).ok_or(MISMATCH)
    }

    fn needs_table(&self) -> bool {
        !self.tree.is_inline() || self.has_negative_zero
    }

    /// Starts afresh. The object is discarded here because the meta record may not refer to it yet.
    fn clear(&mut self, txn: &mut Txn) -> Result<()> {
        (self.tree, self.has_negative_zero) = (Tree::new(SHAPE, None), false);
        self.table.take().map_or(Ok(()), |table| txn.queue_as_garbage(&layout::object(table.id)))
    }
}

/// The number of members, from the meta record alone. A tree's header starts with it.
pub(crate) fn len_of(value: &Value) -> Result<u64> {
    value.object.map_or_else(|| Reader(&value.body).number(), |object| Ok(object.len))
}
