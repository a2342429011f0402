//! A large collection's members by name: one record each, in the order of their positions.
//!
//! The table gives each name a payload and keeps the totals, which its owner stores in the meta
//! record. Scans step over deleted records, so a table that has shrunk far below what passed
//! through it asks to be rebuilt under a new id.

use bytes::Bytes;
use rutile_kv::{Key, Record};
use rutile_txn::{Error, Result};

use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout::{self, Id};
use crate::encoding::meta::Object;
use crate::keyspace::blob::Blob;
use crate::keyspace::check::{self, UsedRecords, ensure};
use crate::keyspace::positions::{self, Named};
use crate::keyspace::txn::Txn;

/// A rebuild is due when the removals exceed this many times the members, plus the slack. It then
/// adds at most a quarter of a copy to each removal.
const REBUILD_RATIO: u64 = 4;
const RARE_REBUILD_RATIO: u64 = 16;
const REBUILD_SLACK: u64 = 128;
/// A rebuild happens inside one command. Larger tables are left to the store's own compaction.
const MAX_REBUILD_BYTES: u64 = 4 << 20;

pub struct Table {
    pub id: Id,
    pub len: u64,
    /// The members' names and payloads, and whatever the owner adds for their blobs.
    pub bytes: u64,
    removals: u64,
    /// It has just been given its object, so the store has none of its rows.
    is_new: bool,
}

/// A member's record, present or not.
pub struct Row {
    key: Key,
    long_name: Option<Blob>,
    pub payload: Option<Bytes>,
}

impl Table {
    pub fn create(txn: &mut Txn) -> Result<Self> {
        txn.new_object_id().map(Self::within)
    }

    /// An empty table in an object that has never had one.
    pub fn within(id: Id) -> Self {
        Self { id, len: 0, bytes: 0, removals: 0, is_new: true }
    }

    /// Reads the totals from the start of a meta record's body.
    pub fn decode(object: Object, body: &mut Reader) -> Result<Self> {
        let (bytes, removals) = (body.count()?, body.count()?);
        Ok(Self { id: object.id, len: object.len, bytes, removals, is_new: false })
    }

    pub fn encode(&self, body: &mut Vec<u8>) -> Object {
        body.number(self.bytes);
        body.number(self.removals);
        Object { id: self.id, len: self.len }
    }

    pub fn wants_rebuild(&self) -> bool {
        self.has_removals_beyond(REBUILD_RATIO)
    }

    /// For a table that only cursors scan, while whole reads and random picks go another way.
    pub fn wants_rare_rebuild(&self) -> bool {
        self.has_removals_beyond(RARE_REBUILD_RATIO)
    }

    fn has_removals_beyond(&self, ratio: u64) -> bool {
        self.removals > self.len.saturating_mul(ratio) + REBUILD_SLACK
            && self.bytes <= MAX_REBUILD_BYTES
    }

    /// Whether all its rows are from this transaction, so that the store need not be asked for any.
    fn is_unstored(&self, txn: &Txn) -> bool {
        self.is_new || txn.has_made(self.id)
    }

    pub fn prefetch<'n>(
        &self,
        txn: &mut Txn,
        names: impl IntoIterator<Item = &'n [u8]>,
    ) -> Result<()> {
        if self.is_unstored(txn) {
            return Ok(());
        }
        let layout = txn.layout;
        txn.records.prefetch(names.into_iter().map(|name| layout.field(self.id, name)))
    }

    pub fn row(&self, txn: &mut Txn, name: &[u8]) -> Result<Row> {
        self.row_at(txn, txn.layout.field(self.id, name))
    }

    /// The row of a name whose payload the caller knows, which saves a read unless it has a blob.
    pub fn known_row(&self, txn: &mut Txn, name: &[u8], payload: Option<Bytes>) -> Result<Row> {
        if payload.is_some() && layout::is_long(name) {
            return self.row(txn, name);
        }
        Ok(Row { key: txn.layout.field(self.id, name), long_name: None, payload })
    }

    /// The row whose record has this key.
    pub fn row_at(&self, txn: &mut Txn, key: Key) -> Result<Row> {
        match if self.is_unstored(txn) {
            txn.records.written(&key)?
        } else {
            txn.records.get(&key)?
        } {
            Some(value) => self.decode_row((key, value)),
            None => Ok(Row { key, long_name: None, payload: None }),
        }
    }

    /// A row's name as its record's key has it: a position, then the name or its digest.
    pub fn stored_name<'r>(&self, row: &'r Row) -> &'r [u8] {
        &row.key[layout::fields(self.id).len()..]
    }

    /// The name of a row that is present.
    pub fn name(&self, txn: &mut Txn, row: &Row) -> Result<Bytes> {
        match row.long_name {
            Some(blob) => blob.read_all(txn),
            None => Ok(Bytes::copy_from_slice(&self.stored_name(row)[layout::POSITION_BYTES..])),
        }
    }

    /// Gives the row for `name` a payload, which must not be empty.
    pub fn put(&mut self, txn: &mut Txn, row: Row, name: &[u8], payload: Vec<u8>) -> Result<()> {
        match &row.payload {
            Some(old) => self.bytes = self.bytes.saturating_sub(old.len() as u64),
            None => (self.len, self.bytes) = (self.len + 1, self.bytes + name.len() as u64),
        }
        self.bytes += payload.len() as u64;
        if !layout::is_long(name) {
            return txn.records.put(row.key, payload);
        }
        let mut record = Vec::new();
        row.long_name.map_or_else(|| Blob::create(txn, self.id, name), Ok)?.encode(&mut record);
        record.raw(&payload);
        txn.records.put(row.key, record)
    }

    /// Does nothing to a row that is not present.
    pub fn remove(&mut self, txn: &mut Txn, row: Row) -> Result<()> {
        let Some(payload) = &row.payload else { return Ok(()) };
        let plain_len = self.stored_name(&row).len() - layout::POSITION_BYTES;
        let name_len = row.long_name.map_or(plain_len as u64, |blob| blob.len);
        self.len =
            self.len.checked_sub(1).ok_or(Error::Corrupt("a collection's length is too low"))?;
        self.bytes = self.bytes.saturating_sub(name_len + payload.len() as u64);
        self.removals += 1;
        row.long_name.map(|blob| blob.free(txn)).transpose()?;
        txn.records.delete(row.key, payload.len())
    }

    /// About `count` rows from `cursor` on, and the next cursor, which is 0 after the last.
    pub fn scan(&self, txn: &mut Txn, cursor: u64, count: usize) -> Result<(Vec<Row>, u64)> {
        let (records, next) =
            positions::page(txn, &Named(&layout::fields(self.id)), cursor, count)?;
        let rows = records.into_iter().map(|record| self.decode_row(record));
        Ok((rows.collect::<Result<_>>()?, next))
    }

    /// A random row of a table that is not empty.
    pub fn pick(&self, txn: &mut Txn) -> Result<Row> {
        let record =
            positions::pick(txn, &Named(&layout::fields(self.id)), |record| Ok(Some(record)))?;
        self.decode_row(record.ok_or(Error::Corrupt("a collection's members are missing"))?)
    }

    /// Whether `picks` random members come cheaper from reading the whole table.
    pub fn is_cheaper_whole(&self, picks: usize) -> bool {
        self.len <= (picks as u64).saturating_mul(2 * positions::NEIGHBOURS as u64)
    }

    /// `count` different random rows. Meant for when [`Self::is_cheaper_whole`] says no.
    pub fn pick_distinct(&self, txn: &mut Txn, count: usize) -> Result<Vec<Row>> {
        let (mut seen, mut rows) = (foldhash::HashSet::default(), Vec::new());
        // Repeats are rare, unless the length is wrong.
        for _ in 0..count.saturating_mul(64) {
            let row = self.pick(txn)?;
            rows.extend(seen.insert(row.key.clone()).then_some(row));
            if rows.len() == count {
                break;
            }
        }
        Ok(rows)
    }

    /// Gives each row and its name to `visit`, and returns how many there are.
    pub fn audit(
        &self,
        txn: &mut Txn,
        used: &mut UsedRecords,
        mut visit: impl FnMut(&mut UsedRecords, &Row, &[u8]) -> Result<()>,
    ) -> Result<u64> {
        let (prefix, mut rows) = (layout::fields(self.id), 0);
        check::for_each_page(txn, (&prefix, &layout::end_of(&prefix)), |txn, page| {
            rows += page.len() as u64;
            page.into_iter().try_for_each(|record| {
                let row = self.decode_row(record)?;
                used.add_record(&row.key);
                row.long_name.map(|blob| used.add_blob(blob)).transpose()?;
                let name = self.name(txn, &row)?;
                let is_in_place = txn.layout.named(prefix.clone(), &name) == row.key;
                ensure(is_in_place, "a lookup would miss one of its members")?;
                visit(used, &row, &name)
            })
        })?;
        Ok(rows)
    }

    fn decode_row(&self, (key, value): Record) -> Result<Row> {
        let is_long = layout::plain_name(&key[layout::fields(self.id).len()..])?.is_none();
        let mut reader = Reader(&value);
        let long_name = reader.when(is_long, |reader| Blob::decode(self.id, reader))?;
        Ok(Row { key, long_name, payload: Some(reader.rest_of(&value)) })
    }
}
