//! Sorted sets. Spans of members come and go together, so that a set crosses the inline limit in
//! both directions, and grows to thousands of members.

use anyhow::Result;

use super::{DataType, Family, Form, checked, exact, walk};
use crate::differential::check::{Check, is_valid_pick, on_key};
use crate::differential::dice::{Dice, padded};
use crate::differential::pair::{Call, Pair, Who};
use crate::support::client::{Command, words};

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("zset", |dice| vec![dice.key("zset")]),
        ("member", |dice| vec![member(dice)]),
        ("score", |dice| vec![score(dice)]),
        ("span", |dice| span(dice)),
        ("scored-span", scored_span),
        ("rank", |dice| vec![dice.pick(RANKS)]),
        ("limit", |dice| vec![[dice.pick(&["", "", "("]), limit(dice)].concat()]),
        ("lex", |dice| vec![lex(dice)]),
        ("count", |dice| vec![dice.pick(&["0", "1", "2", "5", "40", "900", "-1", "-5", "-40"])]),
        ("offset", |dice| vec![dice.pick(&["0", "0", "1", "2", "5", "40", "900"])]),
        ("inputs", |dice| inputs(dice, false)),
        ("weighted-inputs", |dice| inputs(dice, true)),
    ],
    data_type: Some(DataType { name: "zset", audit }),
};

const RANDOM_MEMBERS: Check = Check {
    witness: Some(everything),
    ..Check::forgiving(|case| {
        let may_repeat = case.command.get(2).is_some_and(|count| count.starts_with(b"-"));
        is_valid_pick(case, 2, if case.command.len() == 4 { 2 } else { 1 }, may_repeat)
    })
};

/// Ranges of members are defined only where scores are equal, so the witness makes them zero.
const WITH_EQUAL_SCORES: Check = Check {
    witness: Some(|key| {
        [on_key("ZUNIONSTORE", key), on_key("1", key), words("WEIGHTS 0")].concat()
    }),
    ..Check::EXACT
};

const FORMS: &[Form] = &[
    exact(14, "ZADD <zset> (<score> <member>){4}"),
    exact(10, "ZADD <zset> [NX|XX] [GT|LT] [CH] [INCR] (<score> <member>){2}"),
    exact(10, "ZADD <zset> [NX|XX|GT|CH] <scored-span>"),
    exact(5, "ZINCRBY <zset> <score> <member>"),
    exact(5, "ZREM <zset> ((<member>){4}|<span>)"),
    exact(2, "ZCARD <zset>"),
    exact(4, "(ZSCORE <zset> <member>|ZMSCORE <zset> ((<member>){4}|<span>))"),
    exact(5, "(ZRANK|ZREVRANK) <zset> <member> [WITHSCORE]"),
    exact(3, "ZCOUNT <zset> <limit> <limit>"),
    exact(5, "(ZRANGE <zset> <rank> <rank> [REV]|ZREVRANGE <zset> <rank> <rank>) [WITHSCORES]"),
    exact(4, "ZRANGE <zset> <limit> <limit> BYSCORE [REV] [LIMIT <offset> <count>] [WITHSCORES]"),
    exact(
        4,
        "(ZRANGEBYSCORE|ZREVRANGEBYSCORE) <zset> <limit> <limit> [WITHSCORES] [LIMIT <offset> <count>]",
    ),
    exact(1, "ZRANGE <zset> <rank> <rank> (REV|BYSCORE|WITHSCORES|LIMIT 1 <count>){3}"),
    checked(2, "ZRANGE <zset> <lex> <lex> BYLEX [REV] [LIMIT <offset> <count>]", WITH_EQUAL_SCORES),
    checked(
        2,
        "(ZRANGEBYLEX|ZREVRANGEBYLEX) <zset> <lex> <lex> [LIMIT <offset> <count>]",
        WITH_EQUAL_SCORES,
    ),
    checked(2, "(ZLEXCOUNT|ZREMRANGEBYLEX) <zset> <lex> <lex>", WITH_EQUAL_SCORES),
    exact(
        4,
        "ZRANGESTORE <zset> <zset> (<rank> <rank>|<limit> <limit> BYSCORE [LIMIT <offset> <count>]) [REV]",
    ),
    exact(4, "ZREMRANGEBYRANK <zset> <rank> <rank>"),
    exact(3, "ZREMRANGEBYSCORE <zset> <limit> <limit>"),
    exact(5, "(ZPOPMIN|ZPOPMAX) <zset> [<count>]"),
    exact(3, "ZMPOP #(<zset>){3} (MIN|MAX) [COUNT <count>]"),
    exact(4, "(ZUNION|ZINTER) <weighted-inputs> [AGGREGATE (SUM|MIN|MAX|COUNT)] [WITHSCORES]"),
    exact(4, "(ZUNIONSTORE|ZINTERSTORE) <zset> <weighted-inputs> [AGGREGATE (SUM|MIN|MAX|COUNT)]"),
    exact(3, "(ZDIFF <inputs> [WITHSCORES]|ZDIFFSTORE <zset> <inputs>)"),
    exact(2, "ZINTERCARD <inputs> [LIMIT <count>]"),
    checked(4, "ZRANDMEMBER <zset> [<count> [WITHSCORES]]", RANDOM_MEMBERS),
    walk(4, "ZSCAN <zset> 0 [MATCH <glob>] [COUNT (30|500|0)]", 2, 2),
];

#[rustfmt::skip]
const RANKS: &[&str] = &[
    "0", "0", "0", "1", "3", "30", "130", "1000", "-1", "-1", "-1", "-2", "-20", "-131", "-1500",
    "9223372036854775807", "-9223372036854775808",
];
#[rustfmt::skip]
const ODD_SCORES: &[&str] = &[
    "-0", "0.0", "inf", "+inf", "-inf", "Infinity", "nan", "1e308", "1e309", "5e-324", "1e-400", "0e-400",
    "0x1.8p1", "-0X10", ".5", "5.", "+3", "1e", " 1", "1 ", "", "1e23", "0.0001234", "7378697629483821",
    "4611686018427387904", "4611686018427389000",
];

fn member(dice: &mut Dice) -> Vec<u8> {
    match dice.roll(1..=100) {
        1..=6 => {
            let length = *dice.choose(&[64, 65, 120, 121, 492, 493, 513, 5000, 40_000]);
            padded(dice.pick(&["a", "b", "c"]), length)
        }
        7..=16 => dice.pick(&["", "\0", "7", "-7", "m1\0", "é", "NX"]),
        17..=30 => format!("m{}", dice.roll(0..=3000)).into(),
        _ => format!("m{}", dice.roll(0..=7)).into(),
    }
}

fn score(dice: &mut Dice) -> Vec<u8> {
    if dice.percent(15) { dice.pick(ODD_SCORES) } else { valid_score(dice) }
}

/// Often a tie, and often any double at all, to compare how they are printed.
fn valid_score(dice: &mut Dice) -> Vec<u8> {
    let text = match dice.roll(1..=10) {
        1..=4 => (dice.roll(0..=12) as i64 - 3).to_string(),
        5..=6 => format!("{}e-{}", dice.roll(0..=99_999), dice.roll(0..=9)),
        7..=8 => format!("{}e{}", dice.roll(0..=usize::MAX), dice.roll(0..=36) as i64 - 28),
        _ => {
            let any = f64::from_bits(dice.roll(0..=usize::MAX) as u64);
            format!("{:e}", if any.is_nan() { -0.0 } else { any })
        }
    };
    text.into()
}

fn limit(dice: &mut Dice) -> Vec<u8> {
    if dice.percent(35) { dice.pick(&["-inf", "+inf"]) } else { score(dice) }
}

fn lex(dice: &mut Dice) -> Vec<u8> {
    match dice.percent(35) {
        true => dice.pick(&["-", "-", "+", "+", "m1", "+1"]),
        false => [dice.pick(&["(", "["]), member(dice)].concat(),
    }
}

fn span(dice: &mut Dice) -> Command {
    let start = *dice.choose(&[0, 0, 4, 30]);
    let end = if dice.percent(3) { 3000 } else { *dice.choose(&[40, 40, 70, 100, 128, 129, 400]) };
    (start..end).map(|n| format!("m{n}").into()).collect()
}

fn scored_span(dice: &mut Dice) -> Command {
    let rises = dice.percent(40);
    let scored = span(dice).into_iter().enumerate().flat_map(|(index, member)| {
        [if rises { index.to_string().into() } else { valid_score(dice) }, member]
    });
    scored.collect()
}

fn inputs(dice: &mut Dice, may_weigh: bool) -> Command {
    let count = dice.roll(1..=3);
    let mut words = vec![count.to_string().into()];
    for _ in 0..count {
        let type_name = *dice.choose(&["zset", "zset", "zset", "set"]);
        words.push(dice.key(type_name));
    }
    if may_weigh && dice.percent(50) {
        words.push("WEIGHTS".into());
        words.extend((0..count).map(|_| dice.pick(&["1", "2", "0", "-1", "0.1", "inf", "-inf"])));
    }
    words
}

fn everything(key: &[u8]) -> Command {
    [on_key("ZRANGE", key), words("0 -1 WITHSCORES")].concat()
}

/// A range reads the order, and a scan the scores by member, which are stored apart.
fn audit(pair: &mut Pair, key: &[u8]) -> Result<()> {
    let commands = [everything(key), on_key("ZCARD", key)];
    pair.send(Who::Auditor, &commands.map(|command| Call { command, check: Check::EXACT }))?;
    pair.walk(Who::Auditor, &[on_key("ZSCAN", key), words("0 COUNT 500")].concat(), 2, 2)
}
