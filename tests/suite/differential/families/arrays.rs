//! Arrays. Indexes gather near zero, at the edges of Redis's slices and at the very end, and runs of
//! elements make an array grow to several levels of pages.

use anyhow::Result;

use super::{DataType, Family, Form, checked, exact};
use crate::differential::check::{Case, Check, on_key};
use crate::differential::dice::{Dice, padded};
use crate::differential::pair::{Call, Pair, Who};
use crate::support::client::words;
use crate::support::reply::Reply;

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("array", |dice| vec![dice.key("array")]),
        ("element", |dice| vec![element(dice)]),
        ("run", run),
        ("index", |dice| vec![index(dice)]),
        ("range", range),
        ("near", |dice| vec![dice.roll(0..=300).to_string().into()]),
        ("count", |dice| vec![dice.pick(&["1", "2", "5", "5", "40", "40", "900", "0", "-1"])]),
        ("regex", |dice| vec![regex(dice)]),
    ],
    data_type: Some(DataType { name: "array", audit }),
};

/// The fields of ARINFO that depend on the order in which Redis has allocated memory.
const ALLOCATION: &[&str] = &[
    "directory-size",
    "super-dir-entries",
    "dense-slices",
    "sparse-slices",
    "avg-dense-size",
    "avg-dense-fill",
    "avg-sparse-size",
];

const INFO: Check = Check::forgiving(same_but_for_allocation);

const FORMS: &[Form] = &[
    exact(8, "ARSET <array> <index> (<element>|<element>|<value>){4}"),
    exact(4, "(ARSET <array> <index>|ARINSERT <array>) <run>"),
    exact(6, "ARMSET <array> (<index> (<element>|<integer>|<float>)){5}"),
    exact(5, "ARINSERT <array> (<element>){3}"),
    exact(6, "ARRING <array> <count> ((<element>){4}|(<element>){4}|<run>)"),
    exact(3, "ARSEEK <array> (<index>|<near>|0)"),
    exact(4, "ARDEL <array> (<index>){5}"),
    exact(4, "ARDELRANGE <array> (<index> <index>){2}"),
    exact(4, "(ARGET <array> <index>|ARMGET <array> (<index>){5})"),
    exact(3, "ARGETRANGE <array> (<near> <near>|<index> <index>)"),
    exact(3, "(ARLEN|ARCOUNT|ARNEXT) <array>"),
    exact(4, "ARSCAN <array> <range> [LIMIT <count>]"),
    exact(4, "ARLASTITEMS <array> <count> [REV]"),
    exact(6, "AROP <array> <range> (SUM|SUM|MIN|MAX|AND|OR|XOR|USED|MATCH <element>)"),
    exact(
        8,
        "ARGREP <array> (- +|+ -|<index> +|<range>) \
         (EXACT <element>|MATCH <element>|GLOB <glob>|RE <regex>|RE <regex>){3} \
         [AND|OR] [LIMIT <count>] [WITHVALUES] [NOCASE]",
    ),
    checked(2, "ARINFO <array> [FULL]", INFO),
];

fn element(dice: &mut Dice) -> Vec<u8> {
    match dice.roll(1..=100) {
        1..=4 => padded(dice.pick(&["a", "B"]), *dice.choose(&[497, 498, 499, 20_000])),
        5..=45 => dice.pick(&["", "a", "A", "ab", "aab", "Ab 1", "b-a", "a\nb", "a.b", "f1", "é"]),
        46..=70 => format!("{}.{}", dice.roll(0..=99), dice.roll(0..=999)).into(),
        _ => (dice.roll(0..=20) as i64 - 5).to_string().into(),
    }
}

fn run(dice: &mut Dice) -> Vec<Vec<u8>> {
    let len = if dice.percent(4) { 9000 } else { *dice.choose(&[30, 30, 100, 300, 700]) };
    let suffix = *dice.choose(&["", "", ".7", " of a run"]);
    (0..len).map(|n| format!("{n}{suffix}").into()).collect()
}

fn index(dice: &mut Dice) -> Vec<u8> {
    let number = match dice.roll(1..=100) {
        1..=3 => return dice.pick(&["-1", "+1", "01", " 1", "-0", "18446744073709551615"]),
        4..=45 => dice.roll(0..=12) as u64,
        46..=70 => dice.roll(0..=700) as u64,
        71..=80 => dice.roll(0..=13_000) as u64,
        _ => {
            dice.choose(&[4094, (1 << 23) - 2, 1 << 40, (1 << 63) - 2, u64::MAX - 4])
                + dice.roll(0..=3) as u64
        }
    };
    number.to_string().into()
}

fn range(dice: &mut Dice) -> Vec<Vec<u8>> {
    match dice.roll(1..=4) {
        1 => words("0 18446744073709551614"),
        2 => words("18446744073709551614 0"),
        _ => vec![index(dice), index(dice)],
    }
}

fn regex(dice: &mut Dice) -> Vec<u8> {
    const ATOMS: &[&str] = &[
        "a",
        "b",
        "A",
        "1",
        ".",
        "[a-c]",
        "[^a1]",
        "[]-]",
        "[[:digit:]]",
        r"\d",
        r"\w",
        r"\s",
        r"\.",
        r"\x31",
        "(a|b)",
        "(ab|)",
        "(?i:b)",
        "-",
    ];
    const REPETITIONS: &[&str] = &["", "", "", "", "*", "+", "?", "{2}", "{1,2}", "+?"];
    let mut regex = dice.pick(&["", "", "^"]);
    for _ in 0..dice.roll(1..=3) {
        regex.extend(dice.pick(ATOMS));
        regex.extend(dice.pick(REPETITIONS));
    }
    regex.extend(dice.pick(&["", "", "", "", "|^f", "|7", "(", "["]));
    regex
}

fn same_but_for_allocation(case: &Case) -> bool {
    let comparable = |reply: &Reply| {
        let fields = reply.pairs().ok()?.into_iter().map(|(name, value)| {
            let is_open = ALLOCATION.iter().any(|open| name == Reply::bulk(open));
            (name, (!is_open).then_some(value))
        });
        Some(Vec::from_iter(fields))
    };
    comparable(case.expected).is_some_and(|expected| Some(expected) == comparable(case.actual))
}

fn audit(pair: &mut Pair, key: &[u8]) -> Result<()> {
    let everything = [on_key("ARSCAN", key), words("0 18446744073709551614")].concat();
    let calls = [
        Call { command: everything, check: Check::EXACT },
        Call { command: on_key("ARNEXT", key), check: Check::EXACT },
        Call { command: on_key("ARINFO", key), check: INFO },
    ];
    pair.send(Who::Auditor, &calls).map(drop)
}
