//! A hash's changes in the change log. Whichever command has made them, they are logged field by
//! field as HSET, HPEXPIREAT, HPERSIST and HDEL, which Redis and Valkey share.

use bytes::Bytes;
use rutile_resp::int_bytes;
use rutile_txn::Result;

use super::{FieldExpiry, Fields, Hash};
use crate::keyspace::effects::Words;
use crate::keyspace::txn::Txn;

/// Each starts with the field's name.
pub(super) enum FieldChange {
    /// It also stops the field from expiring.
    Set(Bytes, Bytes),
    Expiry(Bytes, FieldExpiry),
    Removal(Bytes),
}

impl FieldChange {
    fn shares_command_with(&self, next: &Self) -> bool {
        match (self, next) {
            (Self::Set(..), Self::Set(..)) | (Self::Removal(_), Self::Removal(_)) => true,
            (Self::Expiry(_, own), Self::Expiry(_, other)) => own == other,
            _ => false,
        }
    }
}

/// The commands that make `changes`. `None` if they might empty the hash on the way, which would cost
/// it its expiry.
pub(super) fn describe(key: &Bytes, changes: Vec<FieldChange>) -> Option<Vec<Words>> {
    let mut from_first_removal =
        changes.iter().skip_while(|it| !matches!(it, FieldChange::Removal(_)));
    if from_first_removal.any(|change| matches!(change, FieldChange::Set(..))) {
        return None;
    }
    let commands = changes.chunk_by(FieldChange::shares_command_with).map(|run| {
        let (key, count) = (key.clone(), || int_bytes(run.len()));
        let mut words = match run[0] {
            FieldChange::Set(..) => vec!["HSET".into(), key],
            FieldChange::Removal(_) => vec!["HDEL".into(), key],
            FieldChange::Expiry(_, None) => vec!["HPERSIST".into(), key, "FIELDS".into(), count()],
            FieldChange::Expiry(_, Some(at)) => {
                vec!["HPEXPIREAT".into(), key, int_bytes(at), "FIELDS".into(), count()]
            }
        };
        for change in run {
            match change {
                FieldChange::Set(name, value) => words.extend([name.clone(), value.clone()]),
                FieldChange::Expiry(name, _) | FieldChange::Removal(name) => {
                    words.push(name.clone())
                }
            }
        }
        words
    });
    Some(commands.collect())
}

impl Hash {
    pub(super) fn note(&mut self, txn: &Txn, change: impl FnOnce() -> FieldChange) {
        if txn.is_logged() {
            self.unlogged.push(change());
        }
    }

    /// The commands that build this hash in a missing key.
    pub(crate) fn as_commands(&self, txn: &mut Txn, key: &Bytes) -> Result<Vec<Words>> {
        let fields = match &self.fields {
            Fields::Small(small) => small.fields.clone(),
            Fields::Large(large) => large.all(txn, true)?,
        };
        let values = fields.iter().map(|it| FieldChange::Set(it.name.clone(), it.value.clone()));
        let expiring = fields.iter().filter(|field| field.expires_at.is_some());
        let expiries = expiring.map(|it| FieldChange::Expiry(it.name.clone(), it.expires_at));
        Ok(describe(key, values.chain(expiries).collect()).unwrap_or_default())
    }
}
