//! Sorted sets: reading, counting, storing and removing ranges of ranks, scores or members.

use std::ops::Range;

use rutile_data::Direction::{self, Backward, Forward};
use rutile_data::{LexEdge, ScoreEdge, SortedSet};

use self::By::{Lex, Rank, Score};
use super::prelude::*;
use super::sorted_set::{family, listing};
use crate::args::int;
use crate::score;

pub const FAMILY: Family = family(COMMANDS);

const COMMANDS: &[Command] = &[
    Command::read("zcount", 4, |call, args| count(call, args, Score))
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key min max", "Counts the members in a range of scores."),
    Command::read("zlexcount", 4, |call, args| count(call, args, Lex))
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key min max", "Counts the members between two strings, where scores are equal."),
    Command::read("zrange", -4, |call, args| read(call, args, None))
        .keys(&[Keys::At(1, READ)])
        .about(
            "key start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count] [WITHSCORES]",
            "Lists the members in a range of ranks, scores or strings.",
        ),
    Command::read("zrangebylex", -4, |call, args| read(call, args, Some((Lex, Forward))))
        .keys(&[Keys::At(1, READ)])
        .about("key min max [LIMIT offset count]", "An old form of ZRANGE with BYLEX."),
    Command::read("zrangebyscore", -4, |call, args| read(call, args, Some((Score, Forward))))
        .keys(&[Keys::At(1, READ)])
        .about(
            "key min max [WITHSCORES] [LIMIT offset count]",
            "An old form of ZRANGE with BYSCORE.",
        ),
    Command::write("zrangestore", -5, zrangestore)
        .keys(&[Keys::At(1, OVERWRITE), Keys::At(2, READ)])
        .flags(GROWS)
        .about(
            "destination source start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count]",
            "Stores a range as a sorted set of its own.",
        ),
    Command::write("zremrangebylex", 4, |call, args| remove(call, args, Lex))
        .keys(&[Keys::At(1, DELETE)])
        .about("key min max", "Removes the members between two strings, where scores are equal."),
    Command::write("zremrangebyrank", 4, |call, args| remove(call, args, Rank))
        .keys(&[Keys::At(1, DELETE)])
        .about("key start stop", "Removes the members in a range of ranks."),
    Command::write("zremrangebyscore", 4, |call, args| remove(call, args, Score))
        .keys(&[Keys::At(1, DELETE)])
        .about("key min max", "Removes the members in a range of scores."),
    Command::read("zrevrange", -4, |call, args| read(call, args, Some((Rank, Backward))))
        .keys(&[Keys::At(1, READ)])
        .about("key start stop [WITHSCORES]", "An old form of ZRANGE with REV."),
    Command::read("zrevrangebylex", -4, |call, args| read(call, args, Some((Lex, Backward))))
        .keys(&[Keys::At(1, READ)])
        .about("key max min [LIMIT offset count]", "An old form of ZRANGE with BYLEX and REV."),
    Command::read("zrevrangebyscore", -4, |call, args| read(call, args, Some((Score, Backward))))
        .keys(&[Keys::At(1, READ)])
        .about(
            "key max min [WITHSCORES] [LIMIT offset count]",
            "An old form of ZRANGE with BYSCORE and REV.",
        ),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum By {
    Rank,
    Score,
    Lex,
}

#[derive(Clone, Copy)]
enum Span<'a> {
    /// Both are included, and count from the far end if negative.
    Ranks(i64, i64),
    Scores([ScoreEdge; 2]),
    Members([LexEdge<'a>; 2]),
}

impl<'a> Span<'a> {
    fn parse(by: By, min: &'a [u8], max: &'a [u8]) -> Result<Self> {
        match by {
            Rank => Ok(Self::Ranks(int(min)?, int(max)?)),
            Score => score_edge(min, false)
                .zip(score_edge(max, true))
                .map(|edges| Self::Scores(edges.into()))
                .ok_or(Error::fixed("ERR min or max is not a float")),
            Lex => lex_edge(min, false)
                .zip(lex_edge(max, true))
                .map(|edges| Self::Members(edges.into()))
                .ok_or(Error::fixed("ERR min or max not valid string range item")),
        }
    }

    fn ranks(self, call: &mut Call, set: &SortedSet) -> Result<Range<u64>> {
        Ok(match self {
            Self::Scores(edges) => set.ranks_by_score(call.txn, edges)?,
            Self::Members(edges) => set.ranks_by_member(call.txn, edges)?,
            Self::Ranks(start, stop) => {
                let len = i128::from(set.len());
                let rank = |given: i64| i128::from(given) + if given < 0 { len } else { 0 };
                let start = rank(start).clamp(0, len);
                start as u64..(rank(stop) + 1).clamp(start, len) as u64
            }
        })
    }
}

fn score_edge(text: &[u8], is_max: bool) -> Option<ScoreEdge> {
    let excluded = text.strip_prefix(b"(");
    let edge = if excluded.is_some() == is_max { ScoreEdge::Before } else { ScoreEdge::After };
    score::parse_limit(excluded.unwrap_or(text)).map(edge)
}

fn lex_edge(text: &[u8], is_max: bool) -> Option<LexEdge<'_>> {
    match text {
        [b'-'] | [b'-', 0, ..] => Some(LexEdge::Start),
        [b'+'] | [b'+', 0, ..] => Some(LexEdge::End),
        [bracket @ (b'(' | b'['), member @ ..] => Some(match (*bracket == b'(') == is_max {
            true => LexEdge::Before(member),
            false => LexEdge::After(member),
        }),
        _ => None,
    }
}

/// What ZRANGE and its kin ask for.
struct Query<'a> {
    span: Span<'a>,
    direction: Direction,
    offset: i64,
    /// Negative for no limit.
    limit: i64,
    with_scores: bool,
}

impl<'a> Query<'a> {
    /// `fixed` is what an old form's name says, and its options cannot.
    fn parse(args: &mut Args<'a>, fixed: Option<(By, Direction)>, stores: bool) -> Result<Self> {
        let (first, second) = (args.bytes()?, args.bytes()?);
        let (mut by, mut direction) = fixed.unzip();
        let (mut offset, mut limit, mut with_scores) = (0, -1, false);
        while let Some(word) = args.word() {
            match &*word {
                b"withscores" if !stores => with_scores = true,
                b"limit" if args.len() >= 2 => (offset, limit) = (args.int()?, args.int()?),
                b"rev" if direction.is_none() => direction = Some(Backward),
                b"bylex" if by.is_none() => by = Some(Lex),
                b"byscore" if by.is_none() => by = Some(Score),
                _ => return Err(Error::SYNTAX),
            }
        }
        let (by, direction) = (by.unwrap_or(Rank), direction.unwrap_or(Forward));
        if by == Rank && limit != -1 {
            return Err(Error::other(
                "syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX",
            ));
        }
        if by == Lex && with_scores {
            return Err(Error::other(
                "syntax error, WITHSCORES not supported in combination with BYLEX",
            ));
        }
        let span = match direction {
            Backward if by != Rank => Span::parse(by, second, first)?,
            _ => Span::parse(by, first, second)?,
        };
        Ok(Self { span, direction, offset, limit, with_scores })
    }

    /// The ranks to read, counted from the lowest score whatever the direction.
    fn ranks(&self, call: &mut Call, set: &SortedSet) -> Result<Range<u64>> {
        let found = self.span.ranks(call, set)?;
        // `part` counts within `whole`, in the query's direction.
        let (whole, part) = match self.span {
            Span::Ranks(..) => (0..set.len(), found),
            _ => {
                // A negative offset skips everything, and a negative limit takes everything.
                let at_most = |given: i64, most: u64| given.try_into().unwrap_or(most).min(most);
                let start = at_most(self.offset, size(&found));
                let end = start + at_most(self.limit, size(&found) - start);
                (found, start..end)
            }
        };
        Ok(match self.direction {
            Forward => whole.start + part.start..whole.start + part.end,
            Backward => whole.end - part.end..whole.end - part.start,
        })
    }
}

fn size(ranks: &Range<u64>) -> u64 {
    ranks.end - ranks.start
}

fn read(call: &mut Call, args: &mut Args, fixed: Option<(By, Direction)>) -> Result<Reply> {
    let (key, query) = (args.bytes()?, Query::parse(args, fixed, false)?);
    let set = call.sorted_set(key)?;
    let ranks = query.ranks(call, &set)?;
    Ok(listing(set.range(call.txn, ranks, query.direction)?, query.with_scores))
}

fn zrangestore(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (destination, key, query) = (args.bytes()?, args.bytes()?, Query::parse(args, None, true)?);
    let source = call.reading(true, |call| call.sorted_set(key))?;
    let ranks = query.ranks(call, &source)?;
    let (count, entry) = (size(&ranks), call.entry(destination)?);
    let kinds = (entry.kind(), Kind::SORTED_SET);
    let mut target = SortedSet::replacing(entry);
    // Redis knows the size beforehand only for a range of ranks.
    if let Span::Ranks(..) = query.span {
        target.expect(count, 0);
    }
    target.copy_range(call.txn, &source, ranks, query.direction)?;
    target.save(call.txn)?;
    call.notify_stored(EventClass::SORTED_SET, "zrangestore", destination, kinds, count);
    Ok(count.into())
}

/// Parses `key min max`, and finds that range.
fn locate(call: &mut Call, args: &mut Args, by: By) -> Result<(SortedSet, Range<u64>)> {
    let (key, span) = (args.bytes()?, Span::parse(by, args.bytes()?, args.bytes()?)?);
    let set = call.sorted_set(key)?;
    span.ranks(call, &set).map(|ranks| (set, ranks))
}

fn count(call: &mut Call, args: &mut Args, by: By) -> Result<Reply> {
    locate(call, args, by).map(|(_, ranks)| size(&ranks).into())
}

fn remove(call: &mut Call, args: &mut Args, by: By) -> Result<Reply> {
    let key = args.clone().bytes()?;
    let (mut set, ranks) = locate(call, args, by)?;
    set.remove_ranks(call.txn, ranks.clone())?;
    if !ranks.is_empty() {
        call.notify_removal(EventClass::SORTED_SET, args.command, key, set.is_empty());
    }
    set.save(call.txn)?;
    // Ranks mean the same on any replica. A range of names does not, where scores differ.
    if !ranks.is_empty() {
        let rank = |rank: u64| Bytes::from(rank.to_string());
        call.log_as(|| {
            ["ZREMRANGEBYRANK".into(), key.clone(), rank(ranks.start), rank(ranks.end - 1)]
        });
    }
    Ok(size(&ranks).into())
}
