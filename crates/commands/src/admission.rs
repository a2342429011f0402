//! Whether a command may run. Every command passes [`admit`], whoever sends it.
//!
//! What depends on the data is checked as the command runs, by [`replica_refusal`]. So are the user's
//! rights once more, since they can change while a command waits.

use bytes::Bytes;
use rutile_data::replication::ReplicationState;
use rutile_data::{Stats, Txn};

use crate::command::{Flags, Handler};
use crate::error::READ_ONLY;
use crate::{Command, CommandSettings, Context, Error, Result, Session};

/// These commands are not writes, but Redis refuses them in read-only scripts.
const REFUSED_IN_READ_ONLY_SCRIPTS: [&str; 3] = ["publish", "spublish", "pfcount"];

#[derive(Clone, Copy)]
pub enum CommandSource {
    Client {
        in_multi: bool,
    },
    Script {
        is_read_only: bool,
        /// The disk is nearly full or the data is over its limit, and the script has not begun to write.
        is_full: bool,
        /// Too few replicas were keeping up when the script began.
        lacks_replicas: bool,
    },
}

/// The checks are in Redis's order, which decides the error when several fail.
pub fn admit(
    command: &'static Command,
    words: &[Bytes],
    sender: CommandSource,
    (session, context): (&Session, Context),
    stats: &mut Stats,
) -> Result<()> {
    let has = |flag| command.flags.contains(flag);
    let is_script = matches!(sender, CommandSource::Script { .. });
    if !command.accepts_word_count(words.len()) {
        return Err(match is_script {
            true => Error::other("Wrong number of args calling Redis command from script"),
            false => Error::arity(command.name),
        });
    }
    if !is_script && !has(Flags::NO_AUTH) && session.needs_auth(&context.shared.access) {
        return Err(Error::fixed("NOAUTH Authentication required."));
    }
    match sender {
        CommandSource::Client { in_multi: true }
            if has(Flags::NO_MULTI) || command.has_own_transaction() =>
        {
            return Err(Error::other("Command not allowed inside a transaction"));
        }
        CommandSource::Client { in_multi } => {
            session.check_ahead(command, words, in_multi, stats)?
        }
        CommandSource::Script { .. } if has(Flags::NOSCRIPT) || command.has_own_transaction() => {
            return Err(Error::other("This Redis command is not allowed from script"));
        }
        CommandSource::Script { .. } => session.check(command, words, false, stats)?,
    }
    // Redis refuses a subscription for lack of memory. It takes nothing of the disk.
    let adds_data = has(Flags::DENYOOM) && !has(Flags::PUBSUB);
    let is_full = match sender {
        CommandSource::Script { is_read_only: true, .. }
            if has(Flags::WRITE) || REFUSED_IN_READ_ONLY_SCRIPTS.contains(&command.name) =>
        {
            return Err(Error::other("Write commands are not allowed from read-only scripts."));
        }
        CommandSource::Script { is_full, .. } => is_full && adds_data,
        CommandSource::Client { .. } => adds_data && context.shared.is_full(),
    };
    if is_full {
        return Err(context.shared.full_error());
    }
    let lacks_replicas = match sender {
        CommandSource::Script { lacks_replicas, .. } => lacks_replicas,
        CommandSource::Client { .. } => context.lacks_replicas(),
    };
    if lacks_replicas && command.changes_keys() {
        return Err(context.lacks_replicas_error());
    }
    let suits_subscribers =
        || command.name.ends_with("subscribe") || matches!(command.name, "ping" | "quit" | "reset");
    if !is_script && session.is_in_subscriber_mode() && !suits_subscribers() {
        return Err(Error::other(format_args!(
            "Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET \
             are allowed in this context",
            command.name
        )));
    }
    Ok(())
}

/// The master has already admitted what it sends, so this only checks that the command can be
/// applied.
pub fn is_replayable(command: &Command, words: &[Bytes]) -> bool {
    command.accepts_word_count(words.len())
        && !command.flags.contains(Flags::ADMIN)
        && !matches!(command.handler, Handler::Control(_) | Handler::Container | Handler::Effect(_))
}

/// Why a command cannot run in a database that follows a master, if that is so.
pub fn replica_refusal(
    command: &Command,
    txn: &mut Txn,
    settings: &CommandSettings,
) -> rutile_data::Result<Option<Bytes>> {
    if !txn.follows_master() {
        Ok(None)
    } else if command.changes_keys() {
        Ok(Some(Bytes::from_static(READ_ONLY.as_bytes())))
    } else if command.flags.intersects(Flags::STALE | Flags::ADMIN) || !command.needs_data() {
        Ok(None)
    } else {
        Ok(staleness_refusal(txn, settings)?.map(Bytes::from))
    }
}

/// The error for commands that read, if the data is too far behind the master's to be served.
pub fn staleness_refusal(
    txn: &mut Txn,
    settings: &CommandSettings,
) -> rutile_data::Result<Option<&'static str>> {
    if ReplicationState::is_stopped(txn) {
        return Ok(Some(
            "MASTERDOWN Link with MASTER is down, and the following has stopped. \
             INFO replication gives the cause.",
        ));
    }
    let timeout_ms = settings.replica.timeout.as_millis() as u64;
    let is_down = !settings.replica.serves_stale_data
        && ReplicationState::current(txn)?.is_some_and(|own| !own.is_up(txn.now_ms(), timeout_ms));
    Ok(is_down.then_some(
        "MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'.",
    ))
}
