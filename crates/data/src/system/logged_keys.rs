//! Logs a key's whole state, for a change that nobody has described.

use std::io::{self, Write};

use bytes::Bytes;
use rutile_rdb::Writer;
use rutile_txn::Result;

use crate::encoding::meta::Kind;
use crate::keyspace::effects::{LoggedKey, MAX_LOGGED_BYTES, word};
use crate::keyspace::entry::Entry;
use crate::keyspace::serialization::{Out, TransferError};
use crate::keyspace::txn::Txn;
use crate::types::hash::Hash;
use crate::types::string::Str;

pub(crate) fn log_key(txn: &mut Txn, LoggedKey { record, db, name }: LoggedKey) -> Result<()> {
    let stored = txn.records.get(&record)?;
    let (entry, db) = (Entry::as_stored(record, stored.as_ref())?, Some(db));
    let expiry = entry.expires_at().map(word);
    let has_expiring_fields = entry.value().is_some_and(|value| value.fields_expire_at.is_some());
    match entry.kind() {
        None => txn.log(db, &["DEL".into(), name]),
        Some(Kind::STRING) => {
            let value = Str::of(entry)?.get(txn)?.unwrap_or_default();
            match expiry {
                None => txn.log(db, &["SET".into(), name, value]),
                Some(at) => txn.log(db, &["SET".into(), name, value, "PXAT".into(), at]),
            }
        }
        // Redis and Valkey cannot read each other's serializations of such a hash.
        Some(Kind::HASH) if has_expiring_fields => {
            txn.log(db, &["DEL".into(), name.clone()]);
            Hash::of(entry)?.as_commands(txn, &name)?.iter().for_each(|words| txn.log(db, words));
            expiry.into_iter().for_each(|at| txn.log(db, &["PEXPIREAT".into(), name.clone(), at]));
        }
        Some(kind) => match payload(txn, entry, kind) {
            Ok(payload) => {
                let at = expiry.unwrap_or("0".into());
                txn.log(
                    db,
                    &["RESTORE".into(), name, at, payload, "REPLACE".into(), "ABSTTL".into()],
                );
            }
            Err(TransferError::Txn(error)) => return Err(error),
            Err(_too_large) => txn.break_log(),
        },
    }
    Ok(())
}

fn payload(txn: &mut Txn, entry: Entry, kind: Kind) -> std::result::Result<Bytes, TransferError> {
    let mut payload = Bounded(Vec::new());
    let mut out: Out = Writer::payload(&mut payload);
    (txn.data_type(kind)?.dump)(txn, entry, b"", &mut out)?;
    out.finish()?;
    Ok(payload.0.into())
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.len() + bytes.len() <= MAX_LOGGED_BYTES {
            true => self.0.write(bytes),
            false => Err(io::ErrorKind::FileTooLarge.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
