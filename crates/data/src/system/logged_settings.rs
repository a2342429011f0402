//! Users, caps and options in the change log. Redis has no commands for them that a replica could
//! take, so a commit that changes any carries all of them beside its commands.

use bytes::Bytes;
use rutile_txn::Result;

use crate::encoding::codec::{Put, Reader};
use crate::keyspace::txn::Txn;
use crate::system::table::SystemTable;

pub fn changed_settings(txn: &mut Txn) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    if SystemTable::SETTINGS.iter().any(|table| table.is_changed(txn)) {
        for table in SystemTable::SETTINGS {
            let fields = table.open(txn)?.all(txn, true)?;
            out.sized(table.name());
            out.number(fields.len() as u64);
            for (field, value) in fields {
                out.sized(&field);
                out.sized(&value);
            }
        }
    }
    Ok(out)
}

/// Replaces all users, caps and options with those that a commit has logged.
pub fn restore_settings(txn: &mut Txn, settings: &Bytes) -> Result<()> {
    let mut reader = Reader(settings);
    while !reader.is_empty() {
        let name = reader.sized()?;
        let table = SystemTable::SETTINGS.into_iter().find(|table| table.name() == name);
        let unknown = || {
            format!(
                "the change log has the table '{}', which this release lacks",
                name.escape_ascii()
            )
        };
        let table = table.ok_or_else(|| rutile_txn::Error::Unsupported(unknown()))?;
        table.clear(txn)?;
        let mut fields = table.open(txn)?;
        for _ in 0..reader.number()? {
            let (field, value) = (reader.sized()?, reader.sized()?);
            fields.set(txn, settings.slice_ref(field), settings.slice_ref(value), None)?;
        }
        fields.save(txn)?;
    }
    Ok(())
}
