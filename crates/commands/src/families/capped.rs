//! Commands for capped sorted sets, which Redis does not have.

use rutile_data::caps::{self, Rule, Side};

use super::help;
use super::prelude::*;

pub const FAMILY: Family =
    Family { group: "sorted-set", categories: Categories::empty(), commands: COMMANDS };

pub const ADMIN: Flags = Flags::ADMIN.union(Flags::NOSCRIPT);
/// These commands remove members, so a user needs the right to write every key that they could
/// touch.
pub const TRIMS: Flags = ADMIN.union(Flags::WRITE);
pub const OWN: &str = "Redis does not have it. See [capped-sorted-sets.md](capped-sorted-sets.md).";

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
