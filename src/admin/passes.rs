//! Manual passes that trim sorted sets, which Redis does not have.

use rutile_commands::families::capped::{ADMIN, OWN, TRIMS};
use rutile_commands::score;
use rutile_data::trimming::{self, END_CURSOR, Pass, SPEED_FACTORS, Status};

use super::prelude::*;

pub const FAMILY: Family =
    Family { group: "sorted-set", categories: Categories::empty(), commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::new("zsetautodel", 3, Handler::Write(start_pass))
        .flags(TRIMS)
        .about("cursor speed-factor", "Starts a pass that trims the sorted sets of all databases.")
        .differs(OWN),
    Command::new("zsetautodeloff", 1, Handler::Write(stop_pass))
        .flags(ADMIN)
        .about("", "Stops the pass that ZSETAUTODEL started.")
        .differs(OWN),
];

fn start_pass(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let cursor = args.int().ok().and_then(|cursor| u64::try_from(cursor).ok());
    let cursor = cursor.filter(|cursor| *cursor < END_CURSOR);
    let cursor = cursor.ok_or(Error::fixed("ERR invalid cursor"))?;
    let factor = score::parse(args.bytes()?).filter(|factor| SPEED_FACTORS.contains(factor));
    let factor = factor.ok_or_else(|| {
        let (least, most) = SPEED_FACTORS.into_inner();
        Error::other(format_args!("speed-factor must be a number between {least} and {most}"))
    })?;
    if call.txn.follows_master() {
        return Err(Error::other("no set is trimmed while following a master"));
    }
    let threshold = call.context.state().stored_options.current(call.txn)?.trimming.threshold();
    if !trimming::has_something_to_enforce(call.txn, threshold)? {
        return Err(Error::other(
            "nothing to enforce: zset-auto-del-threshold is 0 and there is no ZCAP rule",
        ));
    }
    let mut status = Status::read(call.txn)?;
    if status.manual.is_some() {
        return Err(Error::other("a manual pass is running already; ZSETAUTODELOFF stops it"));
    }
    status.manual = Some((Pass::starting(call.txn.now_ms(), cursor), factor.abs()));
    status.write(call.txn)?;
    Ok(Reply::OK)
}

fn stop_pass(call: &mut Call, _: &mut Args) -> Result<Reply> {
    let mut status = Status::read(call.txn)?;
    if status.stop_manual() {
        status.write(call.txn)?;
    }
    Ok(Reply::OK)
}
