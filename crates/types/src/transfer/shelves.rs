//! Shelves in a file: an AUX field for each of their fields, which Redis skips.
//!
//! They go by name and as they are stored, so a new shelf travels without a change here.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{Fault, Out, Result};
use crate::codec::{Put, Reader};
use crate::shelf::{SHELVES, new_revision};
use crate::{Entry, FORMAT_VERSION, Hash, Shelf, Txn, keyspace};

pub const AUX_NAME: &[u8] = b"rutile-shelf";
const DEFAULT_USER: Bytes = Bytes::from_static(b"default");

pub fn write(txn: &mut Txn, with_users: bool, out: &mut Out) -> Result<()> {
    for (shelf, _) in keyspace::scan(txn, SHELVES, 0, usize::MAX)?.0 {
        if !Shelf::travels(&shelf) || (shelf == Shelf::USERS.name() && !with_users) {
            continue;
        }
        for (field, value) in Hash::open(txn, SHELVES, &shelf)?.all(txn, true)? {
            let mut aux = Vec::new();
            aux.number(FORMAT_VERSION);
            aux.sized(&shelf);
            aux.sized(&field);
            aux.raw(&value);
            out.aux(AUX_NAME, &aux)?;
        }
    }
    Ok(())
}

/// The fields that a file has brought, by shelf.
#[derive(Default)]
pub struct Arrived(BTreeMap<Bytes, Vec<(Bytes, Bytes)>>);

impl Arrived {
    /// Returns false if the value is not one that this release writes.
    pub fn add(&mut self, aux: &Bytes) -> bool {
        let mut reader = Reader(aux);
        let (Ok(FORMAT_VERSION), Ok(shelf), Ok(field)) =
            (reader.number(), reader.sized(), reader.sized())
        else {
            return false;
        };
        if Shelf::travels(shelf) {
            let fields = self.0.entry(aux.slice_ref(shelf)).or_default();
            fields.push((aux.slice_ref(field), reader.rest_of(aux)));
        }
        true
    }

    /// Returns whether the file had that field.
    pub fn leave_out(&mut self, shelf: Shelf, field: &[u8]) -> bool {
        let fields = self.0.get_mut(shelf.name());
        fields.is_some_and(|fields| fields.extract_if(.., |(own, _)| own == field).count() > 0)
    }

    /// With `replace` each shelf that has come takes the place of the database's. Otherwise its
    /// fields are added, and one that would change is refused.
    pub fn store(&self, txn: &mut Txn, replace: bool) -> Result<()> {
        for (name, fields) in &self.0 {
            new_revision(txn)?;
            let mut kept = None;
            // A file that says nothing of the default user must not take its password away.
            if replace && name == Shelf::USERS.name() {
                kept = Hash::open(txn, SHELVES, name)?.get(txn, &DEFAULT_USER)?;
                Shelf::GIVEN_USERS.clear(txn)?;
                Shelf::RETIRED_PASSWORDS.clear(txn)?;
            }
            let holds_options = name == Shelf::OPTIONS.name();
            if replace && holds_options {
                Shelf::IMPORTED_OPTIONS.clear(txn)?;
            }
            if replace {
                Entry::open(txn, SHELVES, name)?.delete(txn)?;
            }
            let mut shelf = Hash::open(txn, SHELVES, name)?;
            if let Some(rules) =
                kept.filter(|_| fields.iter().all(|(field, _)| *field != DEFAULT_USER))
            {
                shelf.set(txn, DEFAULT_USER, rules, None)?;
            }
            for (field, value) in fields {
                if shelf.get(txn, field)?.is_some_and(|old| old != value) {
                    return Err(Fault::Refused(format!(
                        "the file and the database differ on \"{}\" among their {}",
                        field.escape_ascii(),
                        name.escape_ascii()
                    )));
                }
                if shelf.set(txn, field.clone(), value.clone(), None)? && holds_options {
                    let mut imported = Shelf::IMPORTED_OPTIONS.open(txn)?;
                    imported.set(txn, field.clone(), Bytes::new(), None)?;
                    imported.save(txn)?;
                }
            }
            shelf.save(txn)?;
        }
        Ok(())
    }
}
