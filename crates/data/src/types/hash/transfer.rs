//! A hash in Redis's serialization.

use rutile_rdb::{Head, Part};
use rutile_txn::Result;

use super::{Fields, Hash};
use crate::encoding::layout;
use crate::keyspace::serialization::{Out, REPEATED, ROWS_PER_PAGE, TransferResult, check_count};
use crate::keyspace::txn::Txn;

impl Hash {
    /// If any field expires, a time before which none does.
    pub(crate) fn first_expiry(&self, txn: &mut Txn) -> Result<Option<u64>> {
        let bound = self.entry.value().and_then(|value| value.fields_expire_at);
        // A large hash keeps its bound when its last field with an expiry is made to persist.
        if let (Some(_), Fields::Large(large)) = (bound, &self.fields) {
            let index = layout::field_expiries(large.table.id);
            if txn.records.scan(&index, &layout::end_of(&index), 1)?.is_empty() {
                return Ok(None);
            }
        }
        Ok(bound)
    }

    pub(crate) fn write_out(
        &self,
        txn: &mut Txn,
        name: &[u8],
        out: &mut Out,
    ) -> TransferResult<()> {
        let first_expiry = self.first_expiry(txn)?;
        out.begin(name, Head::Hash { len: self.len(), first_expiry })?;
        let mut written = 0;
        let mut write = |fields: &[super::Field]| {
            written += fields.len() as u64;
            fields
                .iter()
                .try_for_each(|field| out.field(&field.name, &field.value, field.expires_at))
        };
        match &self.fields {
            Fields::Small(small) => write(&small.fields)?,
            Fields::Large(large) if self.is_compact() => write(&large.all(txn, true)?)?,
            Fields::Large(large) => {
                let mut cursor = Some(0);
                while let Some(start) = cursor {
                    let (rows, next) = large.table.scan(txn, start, ROWS_PER_PAGE)?;
                    for row in rows {
                        write(&large.fields_of(txn, vec![row], true)?)?;
                    }
                    cursor = (next != 0).then_some(next);
                }
            }
        }
        check_count(written, self.len())
    }

    /// Adds new fields, and saves.
    pub(crate) fn read_in(mut self, txn: &mut Txn, parts: &[Part]) -> Result<()> {
        let fields = || {
            parts.iter().filter_map(|part| match part {
                Part::Field { name, value, expires_at } => Some((name, value, *expires_at)),
                _ => None,
            })
        };
        self.prefetch(txn, fields().map(|(name, ..)| name))?;
        for (name, value, expires_at) in fields() {
            if !self.set(txn, name.clone(), value.clone(), expires_at)? {
                return Err(REPEATED);
            }
            if expires_at.is_some() {
                self.recode_for_expiries(txn)?;
            }
        }
        self.save(txn)
    }
}
