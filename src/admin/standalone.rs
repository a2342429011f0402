//! WAIT, WAITAOF and LOLWUT.

use std::time::Duration;

use rutile_commands::REDIS_VERSION;

use super::prelude::*;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

const WAIT_TIPS: &[&str] = &[tip::ALL_SHARDS, "response_policy:agg_min"];

const COMMANDS: &[Command] = &[
    Command::local("lolwut", -1, lolwut).flags(Flags::READONLY.union(FAST))
        .about("[VERSION version]", "Tells the versions.")
        .differs("It draws nothing."),
    Command::local("wait", 3, wait).flags(Flags::BLOCKING).categories(Categories::CONNECTION).tips(WAIT_TIPS).pipeline_barrier()
        .about("numreplicas timeout", "Waits until this many replicas have all earlier writes, and counts those that do.")
        .differs("It waits for the earlier writes of all clients, and counts the replicas of all front ends. In MULTI or a script it counts none. TiKV's own copies are not counted: a majority has every write before it is acknowledged. CLIENT UNBLOCK does not end the wait."),
    Command::local("waitaof", 4, waitaof).flags(Flags::BLOCKING).categories(Categories::CONNECTION).tips(WAIT_TIPS).pipeline_barrier()
        .about("numlocal numreplicas timeout", "WAIT, also telling whether earlier writes are synced to disk.")
        .differs("On the embedded store, `numlocal` 1 needs `appendfsync always`. No replica is counted."),
];

/// Parses a timeout in milliseconds.
pub fn milliseconds(context: Context, text: &[u8]) -> Result<Duration> {
    rutile_commands::args::timeout(text, context.state().clock.now().as_millis() as i64)
}

fn or_for_ever(timeout: Duration) -> Duration {
    if timeout.is_zero() { Duration::MAX } else { timeout }
}

fn wait(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let (wanted, timeout) = (args.int()?.max(0) as u64, milliseconds(context, args.bytes()?)?);
    if wanted > 0 || context.state().master.knows_replicas() {
        (session.delay, session.awaited_replicas) = (Some(or_for_ever(timeout)), Some(wanted));
    }
    Ok(Reply::Integer(0))
}

fn waitaof(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let (local, replicas) = (args.int_in(0..=1)?, args.at_least(0, Error::NOT_POSITIVE)?);
    let (timeout, syncs) =
        (milliseconds(context, args.bytes()?)?, context.state().syncs_every_write());
    if local > 0 && !syncs {
        return Err(Error::other(
            "WAITAOF cannot be used when numlocal is set but appendfsync is not 'always'.",
        ));
    }
    // No replica's sync is counted, so a client that asks for one waits out its timeout.
    session.delay = (replicas > 0).then_some(or_for_ever(timeout));
    Ok(Reply::array([syncs, false]))
}

fn lolwut(_: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    if args.len() >= 2 && args.accept("version") {
        args.int()?;
    }
    let version = env!("CARGO_PKG_VERSION");
    Ok(Reply::Verbatim(format!("Rutile {version}, as Redis ver. {REDIS_VERSION}\n").into()))
}
