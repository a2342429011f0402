//! Commands about replicas and the version, answered as by a Redis that has no replica.

use std::time::Duration;

use super::prelude::*;
use rutile_commands::REDIS_VERSION;
use rutile_commands::args::int;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

const WAIT_TIPS: &[&str] = &[tip::ALL_SHARDS, "response_policy:agg_min"];

const COMMANDS: &[Command] = &[
    Command::local("lolwut", -1, lolwut).flags(Flags::READONLY.union(FAST))
        .about("[VERSION version]", "Tells the versions.")
        .differs("It draws nothing."),
    Command::local("wait", 3, wait).flags(Flags::BLOCKING).categories(Categories::CONNECTION).tips(WAIT_TIPS).pipeline_barrier()
        .about("numreplicas timeout", "Counts no replicas, after the timeout if any are asked for.")
        .differs("TiKV's replicas are not counted: a majority has every write before it is acknowledged. CLIENT UNBLOCK does not end the wait."),
    Command::local("waitaof", 4, waitaof).flags(Flags::BLOCKING).categories(Categories::CONNECTION).tips(WAIT_TIPS).pipeline_barrier()
        .about("numlocal numreplicas timeout", "WAIT, also telling whether earlier writes are synced to disk.")
        .differs("On the embedded store, `numlocal` 1 needs `appendfsync always`."),
];

/// Parses a timeout in milliseconds.
pub fn milliseconds(context: Context, text: &[u8]) -> Result<Duration> {
    match int(text).map_err(|_| Error::other("timeout is not an integer or out of range"))? {
        ..0 => Err(Error::other("timeout is negative")),
        ms if ms > i64::MAX - context.state().clock.now().as_millis() as i64 => {
            Err(Error::other("timeout is out of range"))
        }
        ms => Ok(Duration::from_millis(ms as u64)),
    }
}

/// No replica ever answers, so a client that asks for one waits out its timeout.
fn await_replicas(session: &mut Session, replicas: i64, timeout: Duration) {
    session.delay =
        (replicas > 0).then_some(if timeout.is_zero() { Duration::MAX } else { timeout });
}

fn wait(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    await_replicas(session, args.int()?, milliseconds(context, args.bytes()?)?);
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
    await_replicas(session, replicas as i64, timeout);
    Ok(Reply::array([syncs, false]))
}

fn lolwut(_: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    if args.len() >= 2 && args.accept("version") {
        args.int()?;
    }
    let version = env!("CARGO_PKG_VERSION");
    Ok(Reply::Verbatim(format!("Rutile {version}, as Redis ver. {REDIS_VERSION}\n").into()))
}
