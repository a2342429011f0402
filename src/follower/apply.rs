//! Applies the master's units, many to a transaction, together with the position after them.

use std::io;
use std::sync::Arc;

use rutile_commands::{Call, Host, Invocation, Replay, Session};
use rutile_types::following::Link;
use rutile_types::{Db, Txn};

use super::claim::Claim;
use super::{Halt, Result};

/// Those that a transaction has no room for have their reads fetched again, so it takes few.
const MAX_BATCH_UNITS: usize = 1024;
/// No further unit joins a transaction after this much work, which also bounds what it writes.
const MAX_BATCH_WORK: u64 = 250_000;
/// Enough to walk down a deep tree.
const MAX_FETCH_ROUNDS: usize = 8;

/// A command, or the commands of a MULTI.
pub struct Unit {
    pub commands: Vec<Invocation>,
    /// The stream's offset just after it.
    pub end: u64,
}

/// Calls `committed` with the offset after each transaction. The units before one that cannot be
/// applied are kept, and nothing of that one.
pub fn apply(
    claim: &Claim,
    units: Vec<Unit>,
    mut committed: impl FnMut(u64) -> io::Result<()>,
) -> Result<()> {
    let (units, mut done) = (Arc::new(units), 0);
    while done < units.len() {
        if claim.reach.store.is_full() {
            return Err(Halt::Lost("free disk space is below `min-free-space`".into()));
        }
        let (units, state) = (units.clone(), claim.reach.state.clone());
        let (count, offset, failure) = claim.write(move |txn, link| {
            let batch = &units[done..units.len().min(done + MAX_BATCH_UNITS)];
            fetch_reads(txn, &*state, link.position.db, batch)?;
            let (count, failure) = run(txn, &*state, link, batch)?;
            Ok((count, link.position.offset, failure))
        })?;
        done += count;
        let told = committed(offset);
        if let Some(cause) = failure {
            return Err(Halt::Stuck(format!("after offset {offset}: {cause}")));
        }
        told?;
    }
    Ok(())
}

fn session_in(db: Db) -> Session {
    let mut session = Session::default();
    session.db = db;
    session
}

/// Returns how many units it has applied, and why the next cannot be if that is so.
fn run(
    txn: &mut Txn,
    host: &dyn Host,
    link: &mut Link,
    mut units: &[Unit],
) -> rutile_types::Result<(usize, Option<String>)> {
    let mut failure = None;
    'attempt: loop {
        let (mut session, limit) = (session_in(link.position.db), txn.work() + MAX_BATCH_WORK);
        let mut count = 0;
        while count < units.len() && (txn.work() < limit || failure.is_some()) {
            for command in &units[count].commands {
                let call = &mut Call { txn, session: &mut session, host };
                if let Err(cause) = Replay::run(call, command)? {
                    txn.fetch_and_restart()?;
                    (units, failure) = (&units[..count], Some(cause));
                    continue 'attempt;
                }
            }
            count += 1;
        }
        if let Some(last) = units[..count].last() {
            (link.position.offset, link.position.db) = (last.end, session.db);
        }
        link.heard_at = txn.now_ms();
        return Ok((count, failure));
    }
}

/// On a remote store, tries each command and undoes it, so that their reads share round trips.
fn fetch_reads(txn: &mut Txn, host: &dyn Host, db: Db, units: &[Unit]) -> rutile_types::Result<()> {
    for _ in 0..MAX_FETCH_ROUNDS {
        txn.defer_reads(true);
        if !txn.is_deferring() {
            break;
        }
        let mut session = session_in(db);
        for command in units.iter().flat_map(|unit| &unit.commands) {
            let _outcome = Replay::run(&mut Call { txn, session: &mut session, host }, command);
            txn.roll_back();
        }
        let has_missed = txn.has_deferred_reads();
        txn.fetch_and_restart()?;
        if !has_missed {
            break;
        }
    }
    Ok(())
}
