//! A set in Redis's serialization.

use bytes::Bytes;
use rutile_rdb::Head;
use rutile_txn::Result;

use super::{Members, Set};
use crate::keyspace::serialization::{Out, REPEATED, ROWS_PER_PAGE, TransferResult, check_count};
use crate::keyspace::txn::Txn;

impl Set {
    pub(crate) fn write_out(
        &self,
        txn: &mut Txn,
        name: &[u8],
        out: &mut Out,
    ) -> TransferResult<()> {
        out.begin(name, Head::Set { len: self.len() })?;
        let mut written = 0;
        let mut write = |member: &[u8]| {
            written += 1;
            out.member(member)
        };
        match &self.members {
            Members::Large(large) if !self.is_compact() => {
                let mut cursor = Some(0);
                while let Some(start) = cursor {
                    let (rows, next) = large.table.scan(txn, start, ROWS_PER_PAGE)?;
                    for row in rows {
                        write(&large.table.name(txn, &row)?)?;
                    }
                    cursor = (next != 0).then_some(next);
                }
            }
            _ => self.all(txn)?.iter().try_for_each(|member| write(member))?,
        }
        check_count(written, self.len())
    }

    /// Adds new members, and saves.
    pub(crate) fn read_in(mut self, txn: &mut Txn, members: &[Bytes]) -> Result<()> {
        if self.add(txn, members)? == members.len() as u64 { self.save(txn) } else { Err(REPEATED) }
    }
}
