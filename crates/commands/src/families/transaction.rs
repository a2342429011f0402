//! Transactions. MULTI's queue is in `intake`, and EXEC is run by the executor.

use std::sync::Arc;

use rutile_data::Watch;

use super::prelude::*;
use crate::command::Control;

pub const FAMILY: Family =
    Family { group: "transactions", categories: Categories::TRANSACTION, commands: COMMANDS };

const FLAGS: Flags = ANYTIME.union(Flags::NOSCRIPT);
const FAST_FLAGS: Flags = FLAGS.union(FAST).union(Flags::ALLOW_BUSY);

const COMMANDS: &[Command] = &[
    Command::new("discard", 1, Handler::Control(Control::Discard)).flags(FAST_FLAGS)
        .about("", "Drops the queued commands and the watches."),
    Command::new("exec", 1, Handler::Control(Control::Exec)).flags(FLAGS.union(Flags::SKIP_SLOWLOG))
        .about("", "Runs the queued commands as one transaction, unless a watched key has changed.")
        .differs("With `transaction-rollback yes`, a command that fails undoes them all. CONFIG SET changes the options of the server after the commit, and those of the database with it."),
    Command::new("multi", 1, Handler::Control(Control::Multi)).flags(FAST_FLAGS)
        .about("", "Starts queueing commands for EXEC."),
    Command::local("unwatch", 1, unwatch).flags(FAST_FLAGS).about("", "Drops the watches."),
    Command::new("watch", -2, Handler::Read(watch)).keys(&[Keys::all_from(1, INSPECT)]).flags(FAST_FLAGS)
        .about("key [key ...]", "Makes the next EXEC fail if any of the keys changes first.")
        .differs(
            "Watching a missing key is a write. EXEC may fail with no change to such a key after ten minutes, \
             after two flushes or swaps of its database, or after one swap and a write to the key in the other \
             database. It overlooks one that is created and deleted again after a flush or swap.",
        ),
];

/// The keys that one connection may watch.
const MAX_WATCHES: usize = 1 << 20;

fn watch(call: &mut Call, args: &mut Args) -> Result<Reply> {
    if call.session.watch_count() + args.len() > MAX_WATCHES {
        return Err(Error::other(format_args!(
            "a connection may watch at most {MAX_WATCHES} keys"
        )));
    }
    let started = args.rest().iter().map(|key| Watch::start(call.txn, call.session.db, key));
    for watch in started.collect::<rutile_data::Result<Vec<_>>>()? {
        let watches = Arc::make_mut(call.session.watches.get_or_insert_default());
        watches.entry((watch.db, watch.name.clone())).or_insert(watch);
    }
    Ok(Reply::OK)
}

fn unwatch(session: &mut Session, _: Context, _: &mut Args) -> Result<Reply> {
    session.unwatch();
    Ok(Reply::OK)
}
