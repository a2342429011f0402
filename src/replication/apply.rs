//! Applies the master's transactions, many to a commit, together with the stream position after
//! them.

use std::io;
use std::sync::Arc;

use rutile_commands::{Call, Context, Invocation, Replay, Session};
use rutile_data::replication::Position;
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

/// A command in a master's stream.
pub trait Command {
    /// What the commands change beside the data. It is restored when they are run again.
    type State: Clone;

    /// The inner error says why the command cannot be applied.
    fn apply(&self, call: &mut Call, state: &mut Self::State) -> rutile_data::Result<Applied>;
}

pub type Applied = std::result::Result<(), String>;

impl Command for Invocation {
    type State = ();

    fn apply(&self, call: &mut Call, (): &mut ()) -> rutile_data::Result<Applied> {
        Replay::run(call, self)
    }
}

/// One atomic step of the master's stream: a command, or the commands of a MULTI.
pub struct Transaction<C = Invocation> {
    pub commands: Vec<C>,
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
        check_room(fence)?;
        let (transactions, state) = (transactions.clone(), fence.services.state.clone());
        let (count, offset, failure) = fence.write(move |txn, replication| {
            let (count, failure) = state.with_context(|context| {
                run_some(txn, context, &mut replication.position, &mut (), &transactions[done..])
            })?;
            replication.heard_at = txn.now_ms();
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

pub fn check_room(fence: &Fence) -> Result<()> {
    match fence.services.store.is_full() {
        true => Err(Halt::Lost(rutile_kv::DISK_IS_FULL.into())),
        false => Ok(()),
    }
}

pub fn session_in(db: Db) -> Session {
    let mut session = Session::default();
    session.db = db;
    session
}

/// Runs as many transactions as suit one commit, and moves `position` past them. Returns how many
/// that was, and the cause if the next one cannot be applied. `txn` must have no writes yet.
pub fn run_some<C: Command>(
    txn: &mut Txn,
    context: Context,
    position: &mut Position,
    state: &mut C::State,
    transactions: &[Transaction<C>],
) -> rutile_data::Result<(usize, Option<String>)> {
    let mut transactions = &transactions[..transactions.len().min(MAX_BATCH_TRANSACTIONS)];
    fetch_reads(txn, context, position.db, state, transactions)?;
    let (mut failure, before) = (None, state.clone());
    'attempt: loop {
        let (mut session, limit) = (session_in(position.db), txn.work() + MAX_BATCH_WORK);
        let mut count = 0;
        while count < transactions.len() && (txn.work() < limit || failure.is_some()) {
            for command in &transactions[count].commands {
                let call = &mut Call { txn, session: &mut session, context };
                if let Err(cause) = command.apply(call, state)? {
                    txn.fetch_and_restart()?;
                    state.clone_from(&before);
                    (transactions, failure) = (&transactions[..count], Some(cause));
                    continue 'attempt;
                }
            }
            count += 1;
        }
        if let Some(last) = transactions[..count].last() {
            (position.offset, position.db) = (last.end, session.db);
        }
        return Ok((count, failure));
    }
}

/// On a remote store, tries each command and undoes it, so that their reads share round trips.
fn fetch_reads<C: Command>(
    txn: &mut Txn,
    context: Context,
    db: Db,
    state: &C::State,
    transactions: &[Transaction<C>],
) -> rutile_data::Result<()> {
    for _ in 0..MAX_FETCH_ROUNDS {
        txn.defer_reads(true);
        if !txn.is_deferring() {
            break;
        }
        let (mut session, mut state) = (session_in(db), state.clone());
        for command in transactions.iter().flat_map(|transaction| &transaction.commands) {
            let _outcome =
                command.apply(&mut Call { txn, session: &mut session, context }, &mut state);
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
