//! Arrays in Redis's serialization.

use rutile_rdb::{Head, Part};
use rutile_txn::Result;

use super::Array;
use crate::keyspace::serialization::{Out, REPEATED, TransferResult};
use crate::keyspace::txn::Txn;

impl Array {
    pub(super) fn write_out(
        &self,
        txn: &mut Txn,
        name: &[u8],
        out: &mut Out,
    ) -> TransferResult<()> {
        out.begin(name, Head::Array { count: self.count(), next_index: self.next_index })?;
        let mut elements = self.all_elements();
        while let Some((index, value)) = elements.next(txn)? {
            out.indexed(index, &value)?;
        }
        Ok(())
    }

    pub(super) fn read_in(mut self, txn: &mut Txn, parts: &[Part]) -> Result<()> {
        let mut elements = Vec::with_capacity(parts.len());
        for part in parts {
            match part {
                Part::Indexed(index, value) => elements.push((*index, value.clone())),
                Part::NextIndex(index) => self.set_next_index(*index),
                _ => {}
            }
        }
        if self.set(txn, &elements)? != elements.len() as u64 {
            return Err(REPEATED);
        }
        self.save(txn)
    }
}
