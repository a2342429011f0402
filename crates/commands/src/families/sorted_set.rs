//! Sorted sets: the commands that name members, or pick them at random.

use rutile_data::{Picks, Scored};

use super::prelude::*;
use super::{sampling, scanning};
use crate::score;

pub const FAMILY: Family = family(COMMANDS);

const COMMANDS: &[Command] = &[
    Command::write("zadd", -4, zadd).keys(&[Keys::At(1, UPDATE)]).flags(GROWS_FAST).about(
        "key [NX | XX] [GT | LT] [CH] [INCR] score member [score member ...]",
        "Gives members scores, and counts those that are new.",
    ),
    Command::read("zcard", 2, |call, args| Ok(call.sorted_set(args.bytes()?)?.len().into()))
        .keys(&[Keys::At(1, INSPECT)])
        .flags(FAST)
        .about("key", "Counts the members."),
    Command::write("zincrby", 4, zincrby)
        .keys(&[Keys::At(1, READ_UPDATE)])
        .flags(GROWS_FAST)
        .about(
            "key increment member",
            "Adds a number to a member's score, counting a missing one as zero.",
        ),
    Command::read("zmscore", -3, zmscore)
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key member [member ...]", "Reads the scores of several members."),
    Command::read("zrandmember", -2, zrandmember)
        .keys(&[Keys::At(1, READ)])
        .tips(&[tip::VARIES])
        .about(
            "key [count [WITHSCORES]]",
            "Picks members at random. With a negative count they may repeat.",
        )
        .differs("A count below -10,000,000 is refused."),
    Command::read("zrank", -3, |call, args| rank(call, args, |rank, _| rank))
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key member [WITHSCORE]", "Counts the members that come before one."),
    Command::write("zrem", -3, zrem)
        .keys(&[Keys::At(1, DELETE)])
        .flags(FAST)
        .about("key member [member ...]", "Removes members, and the set with its last one."),
    Command::read("zrevrank", -3, |call, args| rank(call, args, |rank, len| len - 1 - rank))
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key member [WITHSCORE]", "Counts the members that come after one."),
    Command::read("zscan", -3, zscan)
        .keys(&[Keys::At(1, READ)])
        .tips(&[tip::VARIES])
        .about(
            "key cursor [MATCH pattern] [COUNT count] [NOSCORES]",
            "Walks a sorted set a page at a time.",
        )
        .differs("NOSCORES is Valkey's."),
    Command::read("zscore", 3, zscore)
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key member", "Reads one member's score."),
];

pub const fn family(commands: &'static [Command]) -> Family {
    Family { group: "sorted-set", categories: Categories::SORTEDSET, commands }
}

/// The reply that lists members, alone or each with its score.
pub fn listing(members: Vec<Scored>, with_scores: bool) -> Reply {
    let members = members.into_iter();
    match with_scores {
        true => Reply::Pairs(members.map(|one| (one.member.into(), one.score.into())).collect()),
        false => Reply::array(members.map(|one| one.member)),
    }
}

#[derive(Default)]
struct AddOptions {
    only_new: bool,
    only_existing: bool,
    only_greater: bool,
    only_less: bool,
    counts_changed: bool,
    increments: bool,
}

impl AddOptions {
    /// Parses the options, and the scores and members after them.
    fn parse<'a>(&mut self, args: &mut Args<'a>) -> Result<Vec<(f64, &'a Bytes)>> {
        while let Some(word) = args.clone().word() {
            *match &*word {
                b"nx" => &mut self.only_new,
                b"xx" => &mut self.only_existing,
                b"gt" => &mut self.only_greater,
                b"lt" => &mut self.only_less,
                b"ch" => &mut self.counts_changed,
                b"incr" => &mut self.increments,
                _ => break,
            } = true;
            args.optional();
        }
        let (pairs @ [_, ..], []) = args.rest().as_chunks() else { return Err(Error::SYNTAX) };
        if self.only_new && self.only_existing {
            return Err(Error::other("XX and NX options at the same time are not compatible"));
        }
        if u8::from(self.only_new) + u8::from(self.only_greater) + u8::from(self.only_less) > 1 {
            return Err(Error::other(
                "GT, LT, and/or NX options at the same time are not compatible",
            ));
        }
        if self.increments && pairs.len() > 1 {
            return Err(Error::other("INCR option supports a single increment-element pair"));
        }
        let offer = |[score, member]: &'a [Bytes; 2]| Some((score::parse(score)?, member));
        pairs.iter().map(offer).collect::<Option<_>>().ok_or(Error::NOT_FLOAT)
    }

    /// The score that a member is to have, unless the options rule it out. It may be NaN.
    fn outcome(&self, old: Option<f64>, offer: f64) -> Option<f64> {
        let Some(old) = old else { return (!self.only_existing).then_some(offer) };
        let new = if self.increments { old + offer } else { offer };
        let is_refused =
            self.only_new || (self.only_greater && new <= old) || (self.only_less && new >= old);
        (!is_refused).then_some(new)
    }
}

pub fn zadd(call: &mut Call, args: &mut Args) -> Result<Reply> {
    add(call, args, AddOptions::default())
}

/// Redis reads ZADD's options here too, so an increment of `NX` is an error of syntax.
fn zincrby(call: &mut Call, args: &mut Args) -> Result<Reply> {
    add(call, args, AddOptions { increments: true, ..AddOptions::default() })
}

fn add(call: &mut Call, args: &mut Args, mut options: AddOptions) -> Result<Reply> {
    let (key, offers) = (args.bytes()?, options.parse(args)?);
    let mut set = call.sorted_set(key)?;
    let (mut count, mut last, mut is_changed) = (0u64, None, false);
    set.expect(offers.len() as u64, 0);
    set.update(call.txn, &offers, |old, offer| {
        last = options.outcome(old, offer);
        let new = last.filter(|new| !new.is_nan())?;
        count += u64::from(old.is_none_or(|old| options.counts_changed && old != new));
        is_changed |= old != Some(new);
        Some(new)
    })?;
    // Only an increment makes NaN, and it comes alone, so nothing has changed.
    if last.is_some_and(f64::is_nan) {
        return Err(Error::other("resulting score is not a number (NaN)"));
    }
    set.save(call.txn)?;
    if is_changed {
        call.notify(EventClass::SORTED_SET, if options.increments { "zincr" } else { "zadd" }, key);
    }
    Ok(if options.increments { last.into() } else { count.into() })
}

fn zrem(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let mut set = call.sorted_set(key)?;
    let removed = set.remove(call.txn, args.rest())?;
    if removed > 0 {
        call.notify_removal(EventClass::SORTED_SET, "zrem", key, set.is_empty());
    }
    set.save(call.txn)?;
    Ok(removed.into())
}

fn zscore(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(call.sorted_set(args.bytes()?)?.score(call.txn, args.bytes()?)?.into())
}

fn zmscore(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (set, members) = (call.sorted_set(args.bytes()?)?, args.rest());
    set.prefetch(call.txn, members)?;
    let scores = members.iter().map(|member| Ok(set.score(call.txn, member)?.into()));
    scores.collect::<Result<_>>().map(Reply::Array)
}

/// `shown` makes the answer from the rank and the set's length.
fn rank(call: &mut Call, args: &mut Args, shown: fn(u64, u64) -> u64) -> Result<Reply> {
    let (key, member) = (args.bytes()?, args.bytes()?);
    if args.len() > 1 {
        return Err(Error::arity(args.command));
    }
    let with_score = args.accept("withscore");
    args.end()?;
    let set = call.sorted_set(key)?;
    let found = set.rank(call.txn, member)?.map(|(rank, score)| (shown(rank, set.len()), score));
    Ok(match found {
        Some((rank, score)) if with_score => Reply::Array(vec![rank.into(), score.into()]),
        None if with_score => Reply::NullArray,
        found => found.map(|(rank, _)| rank).into(),
    })
}

fn zrandmember(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    if args.is_empty() {
        let picked = call.sorted_set(key)?.sample(call.txn, Picks::Distinct(1))?;
        return Ok(picked.into_iter().next().map(|one| one.member).into());
    }
    let (count, with_scores) = sampling::count_and_flag(args, "withscores")?;
    let set = call.sorted_set(key)?;
    Ok(listing(set.sample(call.txn, sampling::picks(count, set.len())?)?, with_scores))
}

fn zscan(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, cursor) = (args.bytes()?, scanning::cursor(args)?);
    let set = call.sorted_set(key)?;
    if set.is_empty() {
        return Ok(scanning::reply(0, Vec::new()));
    }
    let options = scanning::Options::parse(args, scanning::Target::SortedSet)?;
    let (members, next) = set.scan(call.txn, cursor, options.count)?;
    let text = if set.is_compact() { score::short_text } else { score::full_text };
    let mut items = Vec::new();
    for Scored { member, score } in members {
        if options.selects(call, &member)? {
            items.push(member.into());
            items.extend(options.with_values.then(|| text(score).into()));
        }
    }
    Ok(scanning::reply(next, items))
}
