//! A set with a record for each member.
//!
//! A row's payload is its place in the order of insertion if it was added to a listpack, and zero
//! otherwise. Sorting by that and then by value gives Redis's order for an intset, for a listpack,
//! and for a listpack that began as an intset.

use bytes::Bytes;
use rutile_resp::parse_int;
use rutile_txn::Result;

use crate::encoding::codec::{Put, Reader};
use crate::encoding::meta::Object;
use crate::keyspace::txn::Txn;
use crate::types::table::{Row, Table};

pub struct Large {
    pub table: Table,
    last_order: u64,
}

impl Large {
    pub fn create(txn: &mut Txn) -> Result<Self> {
        Ok(Self { table: Table::create(txn)?, last_order: 0 })
    }

    pub fn decode(object: Object, body: &[u8]) -> Result<Self> {
        let mut body = Reader(body);
        Ok(Self { table: Table::decode(object, &mut body)?, last_order: body.count()? })
    }

    pub fn encode(&self) -> (Option<Object>, Bytes) {
        let mut body = Vec::with_capacity(16);
        let object = self.table.encode(&mut body);
        body.number(self.last_order);
        (Some(object), body.into())
    }

    pub fn contains(&self, txn: &mut Txn, member: &[u8]) -> Result<bool> {
        Ok(self.table.row(txn, member)?.payload.is_some())
    }

    /// Returns whether the member is new.
    pub fn insert(&mut self, txn: &mut Txn, member: &[u8], keep_order: bool) -> Result<bool> {
        let row = self.table.row(txn, member)?;
        if row.payload.is_some() {
            return Ok(false);
        }
        self.last_order += u64::from(keep_order);
        let mut payload = Vec::with_capacity(1);
        payload.number(if keep_order { self.last_order } else { 0 });
        self.table.put(txn, row, member, payload)?;
        Ok(true)
    }

    pub fn remove(&mut self, txn: &mut Txn, member: &[u8]) -> Result<bool> {
        let row = self.table.row(txn, member)?;
        let existed = row.payload.is_some();
        self.table.remove(txn, row)?;
        Ok(existed)
    }

    /// Every member, in the order of a compact set.
    pub fn all_in_order(&self, txn: &mut Txn) -> Result<Vec<Bytes>> {
        let (rows, _) = self.table.scan(txn, 0, usize::MAX)?;
        let mut members = Vec::with_capacity(rows.len());
        for row in rows {
            let order = Reader(row.payload.as_deref().unwrap_or_default()).number()?;
            let member = self.table.name(txn, &row)?;
            members.push((order, parse_int(&member), member));
        }
        members.sort_unstable();
        Ok(members.into_iter().map(|(_, _, member)| member).collect())
    }

    pub fn members_of(&self, txn: &mut Txn, rows: &[Row]) -> Result<Vec<Bytes>> {
        rows.iter().map(|row| self.table.name(txn, row)).collect()
    }
}
