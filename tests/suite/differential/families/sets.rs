//! Sets. Spans of members are added and removed together, so that a set crosses the inline limit
//! and the limits of Redis's encodings in both directions.

use anyhow::Result;

use super::{DataType, Family, Form, checked, exact, walk};
use crate::differential::check::{Check, is_valid_pick, on_key};
use crate::differential::dice::{Dice, padded};
use crate::differential::pair::{Call, Pair, Who};
use crate::support::reply::Reply;

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("set", |dice| vec![dice.key("set")]),
        ("member", |dice| vec![member(dice)]),
        ("span", span),
        ("count", |dice| vec![dice.pick(&["0", "1", "2", "5", "40", "900", "-1", "-5", "-40"])]),
    ],
    data_type: Some(DataType { name: "set", audit }),
};

/// Only an intset's order is certain. A listpack may have been filled from a hash table.
const INTSET_ORDER: Check = Check {
    witness: Some(|key| on_key("OBJECT ENCODING", key)),
    ..Check::forgiving(|case| {
        *case.witness != Reply::bulk("intset") && Check::UNORDERED.passes(case)
    })
};

const RANDOM_MEMBERS: Check = Check {
    witness: Some(|key| on_key("SMEMBERS", key)),
    ..Check::forgiving(|case| {
        is_valid_pick(case, 1, 1, case.command.get(2).is_some_and(|count| count.starts_with(b"-")))
    })
};

/// The two servers are left with different members, so the set has to go.
const POPPED_MEMBERS: Check = Check { follow_up: Some(|key| on_key("DEL", key)), ..RANDOM_MEMBERS };

const FORMS: &[Form] = &[
    exact(12, "SADD <set> (<member>){5}"),
    exact(4, "SADD <set> (<integer>|<value>){3}"),
    exact(8, "SADD <set> <span>"),
    exact(8, "SREM <set> (<member>){5}"),
    exact(6, "SREM <set> <span>"),
    exact(5, "SMOVE <set> <set> <member>"),
    exact(5, "(SISMEMBER <set> <member>|SCARD <set>)"),
    exact(3, "SMISMEMBER <set> ((<member>){4}|<span>)"),
    checked(4, "SMEMBERS <set>", INTSET_ORDER),
    checked(4, "SRANDMEMBER <set> [<count>]", RANDOM_MEMBERS),
    checked(2, "SPOP <set> [<count>]", POPPED_MEMBERS),
    checked(8, "(SINTER|SUNION|SDIFF) (<set>){4}", Check::UNORDERED),
    exact(4, "SINTERCARD #(<set>){3} [LIMIT <count>]"),
    exact(5, "(SINTERSTORE|SUNIONSTORE) <set> (<set>){3}"),
    // With more sources Redis may start from a copy of the first, which shows in the encoding.
    exact(2, "SDIFFSTORE <set> (<set>){2}"),
    walk(3, "SSCAN <set> 0 [MATCH <glob>] [COUNT (30|1000|0)]", 2, 1),
];

fn member(dice: &mut Dice) -> Vec<u8> {
    match dice.roll(1..=100) {
        1..=3 => padded(dice.pick(&["a", "b"]), *dice.choose(&[64, 65, 512, 513, 5000])),
        4..=8 => dice.pick(&["", "\0", "07", "-7"]),
        9..=30 => format!("f{}", dice.roll(0..=7)).into(),
        _ => dice.roll(0..=9).to_string().into(),
    }
}

fn span(dice: &mut Dice) -> Vec<Vec<u8>> {
    let prefix = *dice.choose(&["", "", "-100000000000", "f", "a longer member "]);
    let start = *dice.choose(&[0, 0, 4, 30]);
    let end = *dice.choose(&[40, 40, 40, 70, 70, 70, 128, 129, 300, 512, 513]);
    let end = if dice.percent(3) { 2200 } else { end };
    (start..end).map(|n| format!("{prefix}{n}").into()).collect()
}

fn audit(pair: &mut Pair, key: &[u8]) -> Result<()> {
    let mut calls = Call::escorted(on_key("SMEMBERS", key), INTSET_ORDER);
    calls.push(Call { command: on_key("SCARD", key), check: Check::EXACT });
    pair.send(Who::Auditor, &calls).map(drop)
}
