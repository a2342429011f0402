//! Commands for capped sorted sets, which Redis does not have.

use rutile_data::caps::{self, MaxAge, Rule, Side, Unit};
use rutile_data::{Db, trimming};

use super::prelude::*;
use super::{help, scanning};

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
        .about(
            "pattern <max | NONE> [HEAD | TAIL] [MAXAGE seconds] [UNIT <S | MS>]",
            "Caps the sorted sets whose names match a pattern, or exempts them.",
        )
        .differs(OWN),
    Command::new("zcap|try", -4, Handler::Read(zcap_try))
        .flags(ADMIN)
        .about(
            "pattern <max | NONE> [HEAD | TAIL] [MAXAGE seconds] [UNIT <S | MS>] [CURSOR cursor] [COUNT count]",
            "Tells what a rule would remove, and changes nothing.",
        )
        .differs(OWN),
];

/// Reads the arguments of ZCAP SET. `other` is given any further option, in lower case.
pub fn parse_rule(
    args: &mut Args,
    db: Db,
    mut other: impl FnMut(&[u8], &mut Args) -> Result<()>,
) -> Result<Rule> {
    let pattern = args.bytes()?.clone();
    let max = if args.accept("none") { None } else { Some(args.int()?.max(0) as u64) };
    let (mut side, mut seconds, mut unit) = (None, None, None);
    while let Some(word) = args.word() {
        match &*word {
            b"head" if side.is_none() => side = Some(Side::Head),
            b"tail" if side.is_none() => side = Some(Side::Tail),
            b"maxage" if seconds.is_none() => {
                seconds = Some(args.at_least(1, Error::fixed("ERR MAXAGE must be at least 1"))?);
            }
            b"unit" if unit.is_none() && args.accept("s") => unit = Some(Unit::Seconds),
            b"unit" if unit.is_none() && args.accept("ms") => unit = Some(Unit::Milliseconds),
            word => other(word, args)?,
        }
    }
    if unit.is_some() && seconds.is_none() {
        return Err(Error::other("UNIT needs MAXAGE"));
    }
    let max_age = seconds.map(|seconds| MaxAge { seconds, unit: unit.unwrap_or(Unit::Seconds) });
    let rule = Rule { db, pattern, max, side: side.unwrap_or(Side::Head), max_age };
    rule.check().map_err(Error::other)?;
    Ok(rule)
}

fn zcap_set(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let rule = parse_rule(args, call.session.db, |_, _| Err(Error::SYNTAX))?;
    caps::set(call.txn, &rule)?.map_err(Error::other)?;
    Ok(Reply::OK)
}

fn zcap_try(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (mut cursor, mut count) = (0, u64::MAX);
    let rule = parse_rule(args, call.session.db, |word, args| match word {
        b"cursor" => scanning::cursor(args).map(|given| cursor = given),
        b"count" => args.at_least(1, Error::SYNTAX).map(|given| count = given),
        _ => Err(Error::SYNTAX),
    })?;
    let found = trimming::preview(call.txn, &rule, cursor, count)?;
    let largest = found
        .largest
        .into_iter()
        .map(|(name, removed)| Reply::Array(vec![name.into(), removed.into()]));
    Ok(Reply::map([
        ("sets", Reply::from(found.sets)),
        ("trimmed-sets", found.trimmed_sets.into()),
        ("emptied-sets", found.emptied_sets.into()),
        ("removed-members", found.removed_members.into()),
        ("aged-members", found.aged_members.into()),
        ("largest", Reply::array(largest)),
        ("cursor", found.cursor.to_string().into()),
    ]))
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
    let max = rule.max.map_or("NONE".into(), Reply::from);
    let mut words = vec![rule.pattern.clone().into(), max, side.into()];
    if let Some(MaxAge { seconds, unit }) = rule.max_age {
        let unit = if unit == Unit::Seconds { "S" } else { "MS" };
        words.extend(["MAXAGE".into(), seconds.into(), "UNIT".into(), unit.into()]);
    }
    Reply::Array(words)
}
