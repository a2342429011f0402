//! The scripts that EVAL and SCRIPT LOAD have stored.
//!
//! Adding a script does not revise the system table, since front ends cache only scripts that
//! exist, and read the table for any other. Removing one must invalidate those caches, so evictions
//! come in batches. After a revision each script in use is read again, which moves it to the back
//! of the eviction order.

use std::sync::Arc;

use bytes::Bytes;
use rutile_data::{Hash, SystemTable, Txn};
use rutile_script::{Digest, Script};

use super::bridge;
use super::memo::Memo;
use crate::{Call, Error, Result};

/// The field that holds the last position given out in the eviction order.
const LAST_PLACE: &[u8] = b"last";

/// How many evictable scripts always stay, and how many more there are before some go.
const KEPT: usize = 500;
const EVICTED_AT_ONCE: usize = 64;

fn memo(call: &mut Call) -> Result<Arc<Memo<Digest, Script>>> {
    call.context.shared.scripting.scripts.get(call.txn, |_| Ok(Memo::default()))
}

pub fn find(call: &mut Call, digest: Digest) -> Result<Option<Arc<Script>>> {
    let memo = memo(call)?;
    if let Some(script) = memo.get(&digest) {
        return Ok(Some(script));
    }
    let Some(text) = SystemTable::SCRIPTS.open(call.txn)?.get(call.txn, digest.as_bytes())? else {
        return Ok(None);
    };
    let script = Arc::new(Script::parse(digest, &Bytes::copy_from_slice(&text))?);
    let mut line = SystemTable::EVICTABLE_SCRIPTS.open(call.txn)?;
    if let Some(own) = line.get(call.txn, digest.as_bytes())?
        && last_place(call.txn, &line)?.saturating_sub(place(&own)?) > KEPT as u64 / 2
    {
        go_last(call.txn, &mut line, digest)?;
    }
    if !SystemTable::SCRIPTS.is_changed(call.txn) {
        memo.extend([(digest, Arc::clone(&script))], text.len());
    }
    Ok(Some(script))
}

/// Stores a script for EVAL, unless it is there already.
pub fn find_or_add(call: &mut Call, text: &Bytes) -> Result<Arc<Script>> {
    let digest = digest(call, text)?;
    if let Some(script) = find(call, digest)? {
        return Ok(script);
    }
    let script = add(call, digest, text)?;
    let mut line = SystemTable::EVICTABLE_SCRIPTS.open(call.txn)?;
    go_last(call.txn, &mut line, digest)?;
    if line.len() as usize > KEPT + EVICTED_AT_ONCE {
        evict(call.txn)?;
    } else if line.len().is_multiple_of(EVICTED_AT_ONCE as u64) {
        // A script in use moves back in the eviction order only when it is read from the table,
        // which this forces.
        SystemTable::SCRIPTS.revise(call.txn)?;
    }
    Ok(Arc::new(script))
}

/// Stores a script until the next flush.
pub fn load(call: &mut Call, text: &Bytes) -> Result<Digest> {
    let digest = digest(call, text)?;
    if SystemTable::SCRIPTS
        .open(call.txn)?
        .field_len_and_expiry(call.txn, digest.as_bytes())?
        .is_none()
    {
        add(call, digest, text)?;
    }
    let mut line = SystemTable::EVICTABLE_SCRIPTS.open(call.txn)?;
    line.remove(call.txn, digest.as_bytes())?;
    line.save(call.txn)?;
    Ok(digest)
}

pub fn exist(txn: &mut Txn, digests: &[Bytes]) -> Result<Vec<bool>> {
    let scripts = SystemTable::SCRIPTS.open(txn)?;
    let digests: Vec<Bytes> =
        digests.iter().map(|digest| digest.to_ascii_lowercase().into()).collect();
    scripts.prefetch(txn, &digests)?;
    digests.iter().map(|digest| Ok(scripts.field_len_and_expiry(txn, digest)?.is_some())).collect()
}

pub fn text(txn: &mut Txn, digest: &[u8]) -> Result<Option<Bytes>> {
    Ok(SystemTable::SCRIPTS.open(txn)?.get(txn, &digest.to_ascii_lowercase())?)
}

pub fn count(txn: &mut Txn) -> Result<u64> {
    Ok(SystemTable::SCRIPTS.open(txn)?.len())
}

pub fn flush(txn: &mut Txn) -> Result<()> {
    SystemTable::SCRIPTS.clear(txn)?;
    Ok(SystemTable::EVICTABLE_SCRIPTS.clear(txn)?)
}

fn digest(call: &mut Call, text: &[u8]) -> Result<Digest> {
    call.txn.charge(text.len() as u64 / 1024)?;
    Ok(Digest::of(text))
}

fn add(call: &mut Call, digest: Digest, text: &Bytes) -> Result<Script> {
    let (script, limits) = (Script::parse(digest, text)?, call.context.settings.scripts);
    bridge::prepare(call, limits, |run| run.check(&script))?;
    let mut scripts = SystemTable::SCRIPTS.open(call.txn)?;
    scripts.set(call.txn, digest.into(), text.clone(), None)?;
    scripts.save(call.txn)?;
    Ok(script)
}

fn place(value: &[u8]) -> Result<u64> {
    let damaged = |_| Error::Txn(rutile_data::Error::Corrupt("a script's place in line"));
    value.try_into().map(u64::from_be_bytes).map_err(damaged)
}

fn last_place(txn: &mut Txn, line: &Hash) -> Result<u64> {
    line.get(txn, LAST_PLACE)?.map_or(Ok(0), |value| place(&value))
}

fn go_last(txn: &mut Txn, line: &mut Hash, digest: Digest) -> Result<()> {
    let place = Bytes::copy_from_slice(&(last_place(txn, line)? + 1).to_be_bytes());
    line.set(txn, LAST_PLACE.into(), place.clone(), None)?;
    line.set(txn, digest.into(), place, None)?;
    Ok(line.save(txn)?)
}

fn evict(txn: &mut Txn) -> Result<()> {
    let (mut scripts, mut line) =
        (SystemTable::SCRIPTS.revise(txn)?, SystemTable::EVICTABLE_SCRIPTS.open(txn)?);
    let mut places = line.all(txn, true)?;
    places.sort_unstable_by(|a, b| a.1.cmp(&b.1));
    places.truncate(EVICTED_AT_ONCE);
    txn.events.stats.keys.evicted_scripts += places.len() as u64;
    scripts.prefetch(txn, places.iter().map(|(digest, _)| digest))?;
    for (digest, _) in &places {
        scripts.remove(txn, digest)?;
        line.remove(txn, digest)?;
    }
    scripts.save(txn)?;
    Ok(line.save(txn)?)
}
