//! System tables in a file: an AUX field for each of their fields, which Redis skips.
//!
//! They go by name and as they are stored, so a new system table travels without a change here.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{Out, Result, TransferError};
use crate::encoding::catalog::SYSTEM_DB;
use crate::encoding::codec::{Put, Reader};
use crate::keyspace;
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;
use crate::system::caps;
use crate::system::table::{SystemTable, new_revision};
use crate::types::hash::Hash;

/// The version of the fields' encoding. It does not follow that of the stored format.
const AUX_VERSION: u64 = 1;
pub const AUX_NAME: &[u8] = b"rutile-shelf";
const DEFAULT_USER: Bytes = Bytes::from_static(b"default");

pub fn write(txn: &mut Txn, with_users: bool, out: &mut Out) -> Result<()> {
    for (table, _) in keyspace::scan(txn, SYSTEM_DB, 0, usize::MAX)?.0 {
        if !SystemTable::is_exported(&table) || (table == SystemTable::USERS.name() && !with_users)
        {
            continue;
        }
        for (field, value) in Hash::open(txn, SYSTEM_DB, &table)?.all(txn, true)? {
            let mut aux = Vec::new();
            aux.number(AUX_VERSION);
            aux.sized(&table);
            aux.sized(&field);
            aux.raw(&value);
            out.aux(AUX_NAME, &aux)?;
        }
    }
    Ok(())
}

/// The fields that a file has brought, by system table.
#[derive(Default)]
pub struct Imported {
    tables: BTreeMap<Bytes, Vec<(Bytes, Bytes)>>,
    /// The options for which the database keeps its own value.
    own_options: Vec<Bytes>,
}

impl Imported {
    /// Returns false if the value is not one that this release writes.
    pub fn add(&mut self, aux: &Bytes, map_db: impl Fn(u64) -> u64) -> bool {
        let mut reader = Reader(aux);
        let (Ok(AUX_VERSION), Ok(table), Ok(field)) =
            (reader.number(), reader.sized(), reader.sized())
        else {
            return false;
        };
        let mut field = aux.slice_ref(field);
        // A cap's field starts with its database.
        if table == SystemTable::CAPS.name() {
            let (mut rest, mut mapped) = (Reader(&field), Vec::new());
            let Ok(db) = rest.number() else { return false };
            mapped.number(map_db(db));
            mapped.raw(rest.0);
            field = mapped.into();
        }
        if SystemTable::is_exported(table) {
            let fields = self.tables.entry(aux.slice_ref(table)).or_default();
            fields.push((field, reader.rest_of(aux)));
        }
        true
    }

    /// Counts the table as one of the file's, even if that has none of its fields.
    pub fn include(&mut self, table: SystemTable) {
        self.tables.entry(Bytes::from_static(table.name())).or_default();
    }

    /// Returns whether the file had that option.
    pub fn leave_out_option(&mut self, name: &[u8]) -> bool {
        self.own_options.push(Bytes::copy_from_slice(name));
        let fields = self.tables.get_mut(SystemTable::OPTIONS.name());
        fields.is_some_and(|fields| fields.extract_if(.., |(own, _)| own == name).count() > 0)
    }

    /// The fields of a system table that outlast its replacement.
    fn kept_fields(&self, txn: &mut Txn, name: &Bytes) -> Result<Vec<(Bytes, Bytes)>> {
        let mut fields = Vec::new();
        // A file that says nothing of the default user must not take its password away.
        if name == SystemTable::USERS.name() {
            fields.push(DEFAULT_USER);
        }
        if name == SystemTable::OPTIONS.name() {
            let imported = SystemTable::IMPORTED_OPTIONS.open(txn)?;
            for option in &self.own_options {
                fields.extend(imported.get(txn, option)?.is_none().then(|| option.clone()));
            }
        }
        fields.retain(|kept| self.tables[name].iter().all(|(field, _)| field != kept));
        let (table, mut kept) = (Hash::open(txn, SYSTEM_DB, name)?, Vec::new());
        for field in fields {
            kept.extend(table.get(txn, &field)?.map(|value| (field, value)));
        }
        Ok(kept)
    }

    /// With `replace` each of the file's system tables takes the place of the database's. Otherwise
    /// its fields are added, and one that would change is refused.
    pub fn store(&self, txn: &mut Txn, replace: bool) -> Result<()> {
        for (name, fields) in &self.tables {
            new_revision(txn)?;
            let kept = if replace { self.kept_fields(txn, name)? } else { Vec::new() };
            if replace && name == SystemTable::USERS.name() {
                SystemTable::GIVEN_USERS.clear(txn)?;
                SystemTable::RETIRED_PASSWORDS.clear(txn)?;
            }
            let mut given_caps = Vec::new();
            if replace && name == SystemTable::CAPS.name() {
                given_caps = caps::given_and_in_force(txn)?;
                SystemTable::GIVEN_CAPS.clear(txn)?;
            }
            let holds_options = name == SystemTable::OPTIONS.name();
            if replace && holds_options {
                SystemTable::IMPORTED_OPTIONS.clear(txn)?;
            }
            if replace {
                Entry::open(txn, SYSTEM_DB, name)?.delete(txn)?;
            }
            let mut table = Hash::open(txn, SYSTEM_DB, name)?;
            for (field, value) in kept {
                table.set(txn, field, value, None)?;
            }
            for (field, value) in fields {
                if table.get(txn, field)?.is_some_and(|old| old != value) {
                    return Err(TransferError::Refused(format!(
                        "the file and the database differ on \"{}\" among their {}",
                        field.escape_ascii(),
                        name.escape_ascii()
                    )));
                }
                if table.set(txn, field.clone(), value.clone(), None)? && holds_options {
                    let mut imported = SystemTable::IMPORTED_OPTIONS.open(txn)?;
                    imported.set(txn, field.clone(), Bytes::new(), None)?;
                    imported.save(txn)?;
                }
            }
            table.save(txn)?;
            // What has been cached under the first revision is from before the change.
            new_revision(txn)?;
            // Front ends that are running would not set their `zcap` lines again before their next start.
            if !given_caps.is_empty() {
                caps::adopt(txn, &given_caps)?;
            }
        }
        Ok(())
    }
}
