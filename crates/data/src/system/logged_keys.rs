//! Logs a key's whole state, for a change that nobody has described.

use rutile_resp::int_bytes;
use rutile_txn::Result;

use crate::encoding::meta::Kind;
use crate::keyspace::effects::{LoggedKey, MAX_LOGGED_BYTES};
use crate::keyspace::entry::Entry;
use crate::keyspace::serialization::{TransferError, payload};
use crate::keyspace::txn::Txn;
use crate::types::hash::Hash;
use crate::types::string::Str;

pub(crate) fn log_key(txn: &mut Txn, LoggedKey { record, db, name }: LoggedKey) -> Result<()> {
    let stored = txn.records.get(&record)?;
    let (entry, db) = (Entry::as_stored(record, stored.as_ref())?, Some(db));
    let expiry = entry.expires_at().map(int_bytes);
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
        Some(_) => match payload(txn, entry, MAX_LOGGED_BYTES) {
            Ok(payload) => {
                let at = expiry.unwrap_or("0".into());
                txn.log(
                    db,
                    &[
                        "RESTORE".into(),
                        name,
                        at,
                        payload.into(),
                        "REPLACE".into(),
                        "ABSTTL".into(),
                    ],
                );
            }
            Err(TransferError::Txn(error)) => return Err(error),
            Err(_too_large) => txn.break_log(),
        },
    }
    Ok(())
}
