//! Applies the master's transactions, many to a commit, together with the stream position after
//! them.

use std::io;
use std::sync::Arc;

use rutile_commands::{Call, Context, Invocation, Replay, Session};
use rutile_data::replication::ReplicationState;
use rutile_data::{Db, Txn};

use super::fence::Fence;
use super::{Halt, Result};

/// The most transactions offered to one commit. It is low, because those that do not fit have their
/// reads fetched again.
const MAX_BATCH_TRANSACTIONS: usize = 1024;
/// No further transaction joins a commit after this much work, which also bounds what it writes.
const MAX_BATCH_WORK: u64 = 250_000;
/// Enough to walk down a deep tree.
const MAX_FETCH_ROUNDS: usize = 8;

/// One atomic step of the master's stream: a command, or the commands of a MULTI.
pub struct Transaction {
    pub commands: Vec<Invocation>,
    /// The stream's offset just after it.
    pub end: u64,
}

/// Calls `committed` with the offset after each commit. If a transaction cannot be applied, those
/// before it are kept, and nothing of that one.
pub fn apply(
    fence: &Fence,
    transactions: Vec<Transaction>,
    mut committed: impl FnMut(u64) -> io::Result<()>,
) -> Result<()> {
    let (transactions, mut done) = (Arc::new(transactions), 0);
    while done < transactions.len() {
        if fence.services.store.is_full() {
            return Err(Halt::Lost("free disk space is below `min-free-space`".into()));
        }
        let (transactions, state) = (transactions.clone(), fence.services.state.clone());
        let (count, offset, failure) = fence.write(move |txn, replication| {
            let batch = &transactions[done..transactions.len().min(done + MAX_BATCH_TRANSACTIONS)];
            let (count, failure) = state.with_context(|context| {
                fetch_reads(txn, context, replication.position.db, batch)?;
                run(txn, context, replication, batch)
            })?;
            Ok((count, replication.position.offset, failure))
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

/// Returns how many transactions it has applied, and the cause if the next one cannot be applied.
fn run(
    txn: &mut Txn,
    context: Context,
    replication: &mut ReplicationState,
    mut transactions: &[Transaction],
) -> rutile_data::Result<(usize, Option<String>)> {
    let mut failure = None;
    'attempt: loop {
        let (mut session, limit) =
            (session_in(replication.position.db), txn.work() + MAX_BATCH_WORK);
        let mut count = 0;
        while count < transactions.len() && (txn.work() < limit || failure.is_some()) {
            for command in &transactions[count].commands {
                let call = &mut Call { txn, session: &mut session, context };
                if let Err(cause) = Replay::run(call, command)? {
                    txn.fetch_and_restart()?;
                    (transactions, failure) = (&transactions[..count], Some(cause));
                    continue 'attempt;
                }
            }
            count += 1;
        }
        if let Some(last) = transactions[..count].last() {
            (replication.position.offset, replication.position.db) = (last.end, session.db);
        }
        replication.heard_at = txn.now_ms();
        return Ok((count, failure));
    }
}

/// On a remote store, tries each command and undoes it, so that their reads share round trips.
fn fetch_reads(
    txn: &mut Txn,
    context: Context,
    db: Db,
    transactions: &[Transaction],
) -> rutile_data::Result<()> {
    for _ in 0..MAX_FETCH_ROUNDS {
        txn.defer_reads(true);
        if !txn.is_deferring() {
            break;
        }
        let mut session = session_in(db);
        for command in transactions.iter().flat_map(|transaction| &transaction.commands) {
            let _outcome = Replay::run(&mut Call { txn, session: &mut session, context }, command);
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
