//! A hash with a record for each field, and an index of the fields that expire, by time.

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Error, Result};

use super::{Field, FieldExpiry, is_live};
use crate::encoding::codec::{Put, Reader, flag};
use crate::encoding::layout::{self, Id};
use crate::encoding::meta::{Object, Value};
use crate::keyspace::blob::{Blob, MAX_INLINE_BYTES};
use crate::keyspace::check::{UsedRecords, ensure};
use crate::keyspace::entry::MARKER;
use crate::keyspace::txn::Txn;
use crate::types::table::{Row, Table};

const EXPIRES: u8 = 1;
const ORDERED: u8 = 2;
const CHUNKED: u8 = 4;

#[derive(Clone)]
enum Content {
    Inline(Bytes),
    Chunked(Blob),
}

/// A field's payload in the table.
#[derive(Clone)]
struct Item {
    expires_at: FieldExpiry,
    /// The field's place in the order of insertion, if it was added while the hash was compact.
    order: Option<u64>,
    content: Content,
}

impl Item {
    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(16 + self.len().min(MAX_INLINE_BYTES as u64) as usize);
        out.byte(
            flag(self.expires_at.is_some(), EXPIRES)
                | flag(self.order.is_some(), ORDERED)
                | flag(matches!(self.content, Content::Chunked(_)), CHUNKED),
        );
        out.optional(self.expires_at);
        out.optional(self.order);
        match &self.content {
            Content::Inline(bytes) => out.raw(bytes),
            Content::Chunked(blob) => blob.encode(&mut out),
        }
        out
    }

    fn decode(owner: Id, row: &Row) -> Result<Option<Self>> {
        let Some(payload) = &row.payload else { return Ok(None) };
        let mut reader = Reader(payload);
        let flags = reader.byte()?;
        let expires_at = reader.when(flags & EXPIRES != 0, Reader::number)?;
        let order = reader.when(flags & ORDERED != 0, Reader::number)?;
        let content = match flags & CHUNKED {
            0 => Content::Inline(reader.rest_of(payload)),
            _ => Content::Chunked(Blob::decode(owner, &mut reader)?),
        };
        Ok(Some(Self { expires_at, order, content }))
    }

    fn len(&self) -> u64 {
        match &self.content {
            Content::Inline(bytes) => bytes.len() as u64,
            Content::Chunked(blob) => blob.len,
        }
    }

    fn value(self, txn: &mut Txn) -> Result<Bytes> {
        match self.content {
            Content::Inline(bytes) => Ok(bytes),
            Content::Chunked(blob) => blob.read_all(txn),
        }
    }
}

pub struct Large {
    pub table: Table,
    next_order: u64,
    /// The index holds nothing earlier, so scans of it start here and skip what was deleted.
    first_expiry: FieldExpiry,
}

impl Large {
    pub fn create(txn: &mut Txn) -> Result<Self> {
        Ok(Self { table: Table::create(txn)?, next_order: 0, first_expiry: None })
    }

    pub fn decode(object: Object, value: &Value) -> Result<Self> {
        let mut body = Reader(&value.body);
        let table = Table::decode(object, &mut body)?;
        Ok(Self { table, next_order: body.count()?, first_expiry: value.fields_expire_at })
    }

    pub fn encode(&self) -> (Option<Object>, Bytes, FieldExpiry) {
        let mut body = Vec::with_capacity(16);
        let object = self.table.encode(&mut body);
        body.number(self.next_order);
        (Some(object), body.into(), self.first_expiry)
    }

    /// Never true while expired fields remain, since a rebuild would drop them without an event.
    pub fn wants_rebuild(&self, txn: &Txn) -> bool {
        self.table.wants_rebuild() && is_live(self.first_expiry, txn)
    }

    pub fn get(&self, txn: &mut Txn, name: &[u8]) -> Result<Option<Bytes>> {
        let row = self.table.row(txn, name)?;
        self.live(txn, &row)?.map(|item| item.value(txn)).transpose()
    }

    pub fn field_len_and_expiry(
        &self,
        txn: &mut Txn,
        name: &[u8],
    ) -> Result<Option<(u64, FieldExpiry)>> {
        let row = self.table.row(txn, name)?;
        Ok(self.live(txn, &row)?.map(|item| (item.len(), item.expires_at)))
    }

    /// Returns whether the field is new.
    pub fn put(&mut self, txn: &mut Txn, field: Field, keep_order: bool) -> Result<bool> {
        let row = self.table.row(txn, &field.name)?;
        let old = Item::decode(self.table.id, &row)?;
        self.reindex(txn, &row, old.as_ref().and_then(|old| old.expires_at), field.expires_at)?;
        old.as_ref().map(|old| self.free_content(txn, old)).transpose()?;
        let old = old.filter(|old| is_live(old.expires_at, txn));
        let order = old.as_ref().and_then(|old| old.order).or_else(|| {
            self.next_order += u64::from(keep_order);
            keep_order.then_some(self.next_order)
        });
        let content = if field.value.len() > MAX_INLINE_BYTES {
            self.table.bytes += field.value.len() as u64;
            Content::Chunked(Blob::create(txn, self.table.id, &field.value)?)
        } else {
            Content::Inline(field.value)
        };
        let item = Item { expires_at: field.expires_at, order, content };
        self.table.put(txn, row, &field.name, item.encode())?;
        Ok(old.is_none())
    }

    pub fn set_expiry(
        &mut self,
        txn: &mut Txn,
        name: &[u8],
        expires_at: FieldExpiry,
    ) -> Result<()> {
        let row = self.table.row(txn, name)?;
        let Some(item) = self.live(txn, &row)? else { return Ok(()) };
        self.reindex(txn, &row, item.expires_at, expires_at)?;
        self.table.put(txn, row, name, Item { expires_at, ..item }.encode())
    }

    pub fn remove(&mut self, txn: &mut Txn, name: &[u8]) -> Result<bool> {
        let row = self.table.row(txn, name)?;
        let Some(item) = self.live(txn, &row)? else { return Ok(false) };
        self.remove_row(txn, row, &item)?;
        Ok(true)
    }

    /// Every field, in the order of insertion as far as that is known.
    pub fn all(&self, txn: &mut Txn, with_values: bool) -> Result<Vec<Field>> {
        let (mut rows, _) = self.table.scan(txn, 0, usize::MAX)?;
        let order = |row: &Row| Item::decode(self.table.id, row).ok()??.order;
        rows.sort_by_cached_key(|row| order(row).unwrap_or(u64::MAX));
        self.fields_of(txn, rows, with_values)
    }

    pub fn scan(
        &self,
        txn: &mut Txn,
        cursor: u64,
        count: usize,
        with_values: bool,
    ) -> Result<(Vec<Field>, u64)> {
        let (rows, next) = self.table.scan(txn, cursor, count)?;
        Ok((self.fields_of(txn, rows, with_values)?, next))
    }

    /// The live fields among `rows`.
    pub fn fields_of(
        &self,
        txn: &mut Txn,
        rows: Vec<Row>,
        with_values: bool,
    ) -> Result<Vec<Field>> {
        let mut fields = Vec::with_capacity(rows.len());
        for row in rows {
            let Some(item) = self.live(txn, &row)? else { continue };
            let (name, expires_at) = (self.table.name(txn, &row)?, item.expires_at);
            let value = if with_values { item.value(txn)? } else { Bytes::new() };
            fields.push(Field { name, value, expires_at });
        }
        Ok(fields)
    }

    /// Deletes up to `limit` expired fields, and returns whether the index was due for a look.
    /// The names of the deleted fields are added to `names`, in the order of their expiry.
    pub fn drop_expired(
        &mut self,
        txn: &mut Txn,
        limit: usize,
        mut names: Option<&mut Vec<Bytes>>,
    ) -> Result<bool> {
        let Some(first) = self.first_expiry.filter(|first| *first < txn.expiry_horizon()) else {
            return Ok(false);
        };
        let (index, fields) =
            (layout::field_expiries(self.table.id), layout::fields(self.table.id));
        let now = layout::timed(&index, txn.now_ms(), b"");
        let due = txn.records.scan(&layout::timed(&index, first, b""), &now, limit)?;
        let row_key = |key: &Key| Ok(layout::joined(&fields, layout::split_timed(&index, key)?.1));
        let keys = due.iter().map(|(key, _)| row_key(key)).collect::<Result<Vec<_>>>()?;
        txn.records.prefetch(keys.iter().cloned())?;
        for key in keys {
            let row = self.table.row_at(txn, key)?;
            let item = Item::decode(self.table.id, &row)?;
            if let Some(names) = &mut names {
                names.push(self.table.name(txn, &row)?);
            }
            self.remove_row(
                txn,
                row,
                &item.ok_or(Error::Corrupt("an expiring field is missing"))?,
            )?;
        }
        let rest = due.get(limit - 1).map_or(now, |(last, _)| layout::after(last));
        let next = txn.records.scan(&rest, &layout::end_of(&index), 1)?;
        let next = next.first().map(|(key, _)| layout::split_timed(&index, key)).transpose()?;
        self.first_expiry = next.map(|(time, _)| time);
        Ok(true)
    }

    /// Returns the number of fields.
    pub fn audit(&self, txn: &mut Txn, used: &mut UsedRecords) -> Result<u64> {
        let index = layout::field_expiries(self.table.id);
        self.table.audit(txn, used, |used, row, _| {
            let Some(item) = Item::decode(self.table.id, row)? else { return Ok(()) };
            if let Content::Chunked(blob) = item.content {
                used.add_blob(blob)?;
            }
            let Some(time) = item.expires_at else { return Ok(()) };
            used.add_record(&layout::timed(&index, time, self.table.stored_name(row)));
            ensure(self.first_expiry.is_some_and(|first| first <= time), super::EXPIRES_UNSEEN)
        })
    }

    fn live(&self, txn: &Txn, row: &Row) -> Result<Option<Item>> {
        Ok(Item::decode(self.table.id, row)?.filter(|item| is_live(item.expires_at, txn)))
    }

    fn remove_row(&mut self, txn: &mut Txn, row: Row, item: &Item) -> Result<()> {
        self.reindex(txn, &row, item.expires_at, None)?;
        self.free_content(txn, item)?;
        self.table.remove(txn, row)
    }

    fn free_content(&mut self, txn: &mut Txn, item: &Item) -> Result<()> {
        let Content::Chunked(blob) = item.content else { return Ok(()) };
        self.table.bytes = self.table.bytes.saturating_sub(blob.len);
        blob.free(txn)
    }

    fn reindex(
        &mut self,
        txn: &mut Txn,
        row: &Row,
        old: FieldExpiry,
        new: FieldExpiry,
    ) -> Result<()> {
        let table = &self.table;
        let key =
            |time| layout::timed(&layout::field_expiries(table.id), time, table.stored_name(row));
        if old != new {
            old.map(|time| txn.records.delete(key(time), MARKER.len())).transpose()?;
            new.map(|time| txn.records.put(key(time), MARKER)).transpose()?;
            self.first_expiry = self.first_expiry.into_iter().chain(new).min();
        }
        Ok(())
    }
}
