//! Commands for capped sorted sets, which Redis does not have: rules, and manual passes.

use rutile_types::caps::{self, Rule, Side};
use rutile_types::trimming::{self, END_CURSOR, Pass, SPEED_FACTORS, Status};

use super::help;
use super::prelude::*;
use crate::score;

pub const FAMILY: Family =
    Family { group: "sorted-set", categories: Categories::empty(), commands: COMMANDS };

const ADMIN: Flags = Flags::ADMIN.union(Flags::NOSCRIPT);
/// They make members go, so a user needs the right to write every key that they could touch.
const TRIMS: Flags = ADMIN.union(Flags::WRITE);
const OWN: &str = "Redis does not have it. See [capped-sorted-sets.md](capped-sorted-sets.md).";

const COMMANDS: &[Command] = &[
    Command::new("zcap", -2, Handler::Container)
        .about("", "Manages the rules that cap sorted sets on write."),
    Command::new("zcap|del", 3, Handler::Write(zcap_del))
        .flags(TRIMS)
        .about("pattern", "Removes a rule of the selected database.")
        .differs(OWN),
    Command::read("zcap|get", 3, zcap_get)
        .keys(&[Keys::At(2, INSPECT)])
        .categories(Categories::SORTEDSET)
        .about("key", "Tells the rule that governs a key.")
        .differs(OWN),
    Command::local("zcap|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::read("zcap|list", 2, zcap_list)
        .categories(Categories::SORTEDSET)
        .about("", "Lists the rules of the selected database, in order of precedence.")
        .differs(OWN),
    Command::new("zcap|set", -4, Handler::Write(zcap_set))
        .flags(TRIMS)
        .about("pattern max [HEAD | TAIL]", "Caps the sorted sets whose names match a pattern.")
        .differs(OWN),
    Command::new("zsetautodel", 3, Handler::Write(start_pass))
        .flags(TRIMS)
        .about("cursor speed-factor", "Starts a pass that trims the sorted sets of all databases.")
        .differs(OWN),
    Command::new("zsetautodeloff", 1, Handler::Write(stop_pass))
        .flags(ADMIN)
        .about("", "Stops the pass that ZSETAUTODEL started.")
        .differs(OWN),
];

fn zcap_set(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (pattern, max) = (args.bytes()?.clone(), args.int()?.max(0) as u64);
    let side = match args.word().as_deref() {
        None | Some(b"head") => Side::Head,
        Some(b"tail") => Side::Tail,
        Some(_) => return Err(Error::SYNTAX),
    };
    args.end()?;
    caps::set(call.txn, &Rule { db: call.session.db, pattern, max, side })?
        .map_err(Error::other)?;
    Ok(Reply::OK)
}

fn zcap_del(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(caps::remove(call.txn, call.session.db, args.bytes()?)?.into())
}

fn zcap_get(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let rules = caps::rules(call.txn)?;
    Ok(rules.governing(call.txn, call.session.db, args.bytes()?)?.map_or(Reply::Null, describe))
}

fn zcap_list(call: &mut Call, _: &mut Args) -> Result<Reply> {
    Ok(Reply::array(caps::rules(call.txn)?.of(call.session.db).iter().map(describe)))
}

/// The arguments of the ZCAP SET that made the rule.
fn describe(rule: &Rule) -> Reply {
    let side = match rule.side {
        Side::Head => "HEAD",
        Side::Tail => "TAIL",
    };
    Reply::Array(vec![rule.pattern.clone().into(), rule.max.into(), side.into()])
}

fn start_pass(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let cursor = args.int().ok().and_then(|cursor| u64::try_from(cursor).ok());
    let cursor = cursor.filter(|cursor| *cursor < END_CURSOR);
    let cursor = cursor.ok_or(Error::fixed("ERR invalid cursor"))?;
    let factor = score::parse(args.bytes()?).filter(|factor| SPEED_FACTORS.contains(factor));
    let factor = factor.ok_or_else(|| {
        let (least, most) = SPEED_FACTORS.into_inner();
        Error::other(format_args!("speed-factor must be a number between {least} and {most}"))
    })?;
    if call.txn.is_read_only() {
        return Err(Error::other("no set is trimmed while following a master"));
    }
    let threshold = call.host.trim_threshold(call.txn)?;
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
