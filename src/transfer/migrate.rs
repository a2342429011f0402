//! MIGRATE, as one transaction that holds its keys from before it reads them until it commits.
//!
//! So a write to one of them, through any front end, comes wholly before the move or wholly after
//! it, and a key is deleted only once the target has taken exactly what is deleted. If the
//! transaction has to run again, it sends nothing again: it deletes the keys that are still as they
//! were sent, and leaves any other on both servers.

use std::io::{self, BufReader, BufWriter, Write};

use bytes::Bytes;
use rutile_commands::{Error, Result};
use rutile_data::transfer::{self, TransferError};
use rutile_data::{Entry, EventClass, Txn};
use rutile_resp::Reply;
use tokio::runtime::Handle;

use super::Migration;
use super::peer::{self, Peer};
use crate::state::{Services, State};

/// A payload's checksum, and the key's expiry.
type Fingerprint = (Option<[u8; 8]>, Option<u64>);

#[derive(Default)]
struct Outcome {
    taken: Vec<(Bytes, Fingerprint)>,
    /// The first error.
    error: Option<String>,
}

pub fn run(Services { state, executor, .. }: Services, migration: Migration) -> Result<Reply> {
    let (db, keys, mut sent) = (migration.db, migration.keys.clone(), None);
    let moving = executor.write_locking(db, &keys, move |txn| {
        let is_rerun = sent.is_some();
        let outcome = match &mut sent {
            Some(outcome) => outcome,
            None if txn.follows_master() => return Ok(Err(Error::READ_ONLY)),
            None if !any_exists(txn, &migration)? => return Ok(Ok(Reply::status("NOKEY"))),
            unsent => unsent.insert(send(txn, &state, &migration)?),
        };
        let mut error = outcome.error.clone();
        for (key, fingerprint) in outcome.taken.iter().filter(|_| !migration.copies) {
            if txn.follows_master() || is_rerun && !is_unchanged(txn, &migration, key, fingerprint)?
            {
                error.get_or_insert(
                    "IOERR a key changed as it was moved, and is on both servers".into(),
                );
            } else if Entry::open(txn, db, key)?.delete(txn)? {
                txn.events.raise(EventClass::GENERIC, "del", db, key);
            }
        }
        Ok(error.map_or(Ok(Reply::OK), |text| Err(Error::Reply(text.into()))))
    });
    Handle::current().block_on(moving).unwrap_or_else(|cause| {
        let text = format!("IOERR each key may now be on either server, or on both: {cause}");
        Err(Error::Reply(text.into()))
    })
}

fn any_exists(txn: &mut Txn, Migration { db, keys, .. }: &Migration) -> rutile_data::Result<bool> {
    txn.prefetch(*db, keys.iter().map(|key| &key[..]))?;
    keys.iter().try_fold(false, |any, key| Ok(any || Entry::open(txn, *db, key)?.exists()))
}

/// A key's payload, unless it is missing.
fn payload_of(
    txn: &mut Txn,
    migration: &Migration,
    key: &Bytes,
) -> transfer::Result<Option<(Vec<u8>, Fingerprint)>> {
    let entry = Entry::open(txn, migration.db, key)?;
    let expires_at = entry.expires_at();
    let payload = entry.exists().then(|| transfer::dump(txn, entry)).transpose()?;
    Ok(payload.map(|payload| {
        let checksum = payload.last_chunk().copied();
        (payload, (checksum, expires_at))
    }))
}

/// A key that has gone counts as unchanged, since deleting it loses nothing.
fn is_unchanged(
    txn: &mut Txn,
    migration: &Migration,
    key: &Bytes,
    sent: &Fingerprint,
) -> rutile_data::Result<bool> {
    match payload_of(txn, migration, key) {
        Ok(found) => Ok(found.is_none_or(|(_, fingerprint)| fingerprint == *sent)),
        Err(TransferError::Txn(error)) => Err(error),
        Err(_) => Ok(false),
    }
}

fn send(txn: &mut Txn, state: &State, migration: &Migration) -> rutile_data::Result<Outcome> {
    let mut target = match Target::open(state, migration) {
        Ok(target) => target,
        Err(text) => return Ok(Outcome { error: Some(text), ..Outcome::default() }),
    };
    let (mut sent, mut outcome) = (Vec::new(), Outcome::default());
    for key in &migration.keys {
        let (payload, fingerprint) = match payload_of(txn, migration, key) {
            Ok(Some(found)) => found,
            Ok(None) => continue,
            Err(TransferError::Txn(error)) => return Err(error),
            Err(fault) => {
                outcome.error.get_or_insert(format!("ERR {fault}"));
                continue;
            }
        };
        let ttl = fingerprint.1.map_or(0, |at| at.saturating_sub(txn.now_ms()).max(1)).to_string();
        let words: [&[u8]; 5] = [b"RESTORE", key, ttl.as_bytes(), &payload, b"REPLACE"];
        if let Err(text) = target.send(&words[..4 + usize::from(migration.replaces)]) {
            return Ok(Outcome { error: Some(text), ..Outcome::default() });
        }
        sent.push((key.clone(), fingerprint));
    }
    for key in sent {
        let (text, is_lost) = match target.reply() {
            Ok(Ok(())) => {
                outcome.taken.push(key);
                continue;
            }
            Ok(Err(text)) => (text, false),
            Err(text) => (text, true),
        };
        outcome.error.get_or_insert(text);
        if is_lost {
            break;
        }
    }
    Ok(outcome)
}

/// The connection to MIGRATE's target. Its errors are replies for the client.
struct Target(BufReader<Peer>);

type TargetResult<T> = std::result::Result<T, String>;

fn lost(doing: &str) -> impl FnOnce(io::Error) -> String {
    move |_| format!("IOERR error or timeout {doing} to target instance")
}

impl Target {
    /// Waits for the target to agree to the database, or keys could land in another.
    fn open(state: &State, migration: &Migration) -> TargetResult<Self> {
        let (address, uses_tls) =
            ((&*migration.host, migration.port), state.config.read().tls.for_migrate);
        let peer = Peer::connect(state, address, uses_tls, migration.timeout);
        let peer = peer.map_err(|_| "IOERR error or timeout connecting to the client")?;
        let mut target = Self(BufReader::new(peer));
        if !migration.credentials.is_empty() {
            let credentials = migration.credentials.iter().map(|word| &word[..]);
            target.send(&[&b"AUTH"[..]].into_iter().chain(credentials).collect::<Vec<_>>())?;
            target.reply()??;
        }
        target.send(&[b"SELECT", migration.target_db.to_string().as_bytes()])?;
        target.reply()?.map(|()| target)
    }

    fn send(&mut self, words: &[&[u8]]) -> TargetResult<()> {
        let mut out = BufWriter::new(self.0.get_mut());
        peer::send(&mut out, words).and_then(|()| out.flush()).map_err(lost("writing"))
    }

    /// The inner error is the target's refusal, after which the connection is still good.
    fn reply(&mut self) -> TargetResult<TargetResult<()>> {
        let line = peer::line(&mut self.0).map_err(lost("reading"))?;
        match line.strip_prefix('-') {
            Some(error) => Ok(Err(format!("ERR Target instance replied with error: {error}"))),
            None if line == "+OK" => Ok(Ok(())),
            None => Err("IOERR the target instance does not answer as Redis does".into()),
        }
    }
}
