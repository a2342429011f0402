//! Streams. Nearly all ids share one millisecond, so that random ids meet real entries and none
//! depends on a clock. Long values fill nodes early, which gives approximate trims work to do.

use anyhow::Result;

use super::{DataType, Family, Form, checked, exact};
use crate::differential::check::{Check, on_key};
use crate::differential::dice::{Dice, padded};
use crate::differential::pair::{Call, Pair, Who};
use crate::support::PATIENCE;
use crate::support::client::{Command, words};
use crate::support::reply::Reply;

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("stream", |dice| vec![stream(dice)]),
        ("group", |dice| vec![name(dice, &["g", "g", "g", "g", "g", "g", "g\0", ""])]),
        ("consumer", |dice| vec![name(dice, &["ann", "ann", "bob", "b\0b", "b", ""])]),
        ("orders", |dice| vec![dice.pick(&["orders:0", "orders:0", "orders:1"])]),
        ("producer", |dice| vec![name(dice, &["p", "p", "p", "p\0", "q", "7", ""])]),
        ("field", |dice| vec![dice.pick(&["a", "a", "a", "b", "7", ""])]),
        ("id", |dice| vec![id(dice)]),
        ("bound", |dice| vec![bound(dice)]),
        ("count", |dice| vec![dice.pick(&["0", "1", "1", "2", "3", "5", "12", "100", "-1"])]),
        ("idle", |dice| vec![dice.pick(&["0", "0", "0", "-1", "3600000"])]),
        ("sources", |dice| sources(dice, &["0", "$", "+", "+", "5-3", ">"])),
        ("shares", |dice| sources(dice, &[">", ">", ">", ">", ">", ">", "0", "5-3", "$"])),
    ],
    data_type: Some(DataType { name: "stream", audit }),
};

const TIMED: Check = Check::forgiving(|case| alike(case.expected, case.actual));

/// Idempotent producers need ids from the clock. An entry far ahead of it makes those the same on
/// both servers, and keeps the messages from expiring.
const FAR_AHEAD: Check = Check {
    witness: Some(|key| [on_key("XADD", key), words("9000000000000-* a 1")].concat()),
    ..Check::EXACT
};

const FORMS: &[Form] = &[
    exact(25, "XADD <stream> 5-* (<field> <value>){2}"),
    exact(25, "XADD <stream> 5-* <field> <value>"),
    exact(4, "XADD <stream> [NOMKSTREAM] (<id>|4-*|5-*) <field> <value>"),
    exact(4, "XADD <stream> (MAXLEN [~|=] (12|20)|MINID ~ <id> [LIMIT <count>]) 5-* a <value>"),
    exact(4, "XTRIM <stream> (MAXLEN ~ <count>|MINID ~ <id>) [LIMIT <count>]"),
    exact(2, "XTRIM <stream> (MAXLEN [=] <count>|MINID <id>|LIMIT <count>)"),
    exact(
        5,
        "XTRIM <stream> (MAXLEN [~] <count>|MINID [~] <id>|MAXLEN ~ 3 LIMIT <count>) (KEEPREF|DELREF|ACKED|ACKED)",
    ),
    exact(4, "XADD <stream> (KEEPREF|DELREF|ACKED) MAXLEN [~] (12|20) 5-* a <value>"),
    exact(5, "XDEL <stream> (<id>){3}"),
    exact(5, "XDELEX <stream> [KEEPREF|DELREF|ACKED|ACKED] IDS #(<id>){3}"),
    exact(6, "XACKDEL <stream> <group> [KEEPREF|DELREF|ACKED|ACKED] IDS #(<id>){3}"),
    exact(1, "XDELEX <stream> (DELREF|ACKED|IDS #(<id>){2}){3}"),
    exact(
        8,
        "XNACK <stream> <group> (SILENT|FAIL|FATAL) IDS #(<id>){4} [RETRYCOUNT <count>] [FORCE]",
    ),
    checked(
        8,
        "XREADGROUP GROUP <group> <consumer> [COUNT <count>] CLAIM <idle> [NOACK] STREAMS <shares>",
        TIMED,
    ),
    checked(
        10,
        "XADD <orders> (IDMP <producer> <producer>|IDMPAUTO <producer>) [MAXLEN 9] * (<field> (1|2)){2}",
        FAR_AHEAD,
    ),
    exact(1, "XADD <stream> [(IDMP <producer> <producer>|IDMPAUTO <producer>){2}] 5-* a 1"),
    exact(
        2,
        "XCFGSET (<orders>|<stream>) (IDMP-DURATION (0|100|900)|IDMP-MAXSIZE (1|2|2|100|10001)){2}",
    ),
    exact(5, "(XRANGE|XREVRANGE) <stream> <bound> <bound> [COUNT <count>]"),
    exact(1, "XLEN <stream>"),
    exact(2, "XSETID <stream> <id> [ENTRIESADDED <count>] [MAXDELETEDID <id>]"),
    exact(4, "XREAD [COUNT <count>] STREAMS <sources>"),
    exact(
        14,
        "XREADGROUP GROUP <group> <consumer> [COUNT <count>] [NOACK|COUNT 2] STREAMS <shares>",
    ),
    exact(8, "XGROUP CREATE <stream> <group> (0|$|<id>) [MKSTREAM] [ENTRIESREAD <count>]"),
    exact(5, "XGROUP CREATE <stream> g 0 MKSTREAM"),
    exact(3, "XGROUP SETID <stream> <group> (0|-|$|<id>) [ENTRIESREAD <count>]"),
    exact(3, "XGROUP (CREATECONSUMER|DELCONSUMER) <stream> <group> <consumer>"),
    exact(1, "XGROUP DESTROY <stream> <group>"),
    exact(5, "XACK <stream> <group> (<id>){3}"),
    exact(2, "XPENDING <stream> <group>"),
    checked(
        4,
        "XPENDING <stream> <group> [IDLE <idle>] (- +|<bound> <bound>) <count> [<consumer>]",
        TIMED,
    ),
    exact(
        6,
        "XCLAIM <stream> <group> <consumer> <idle> (<id>){4} [IDLE 7200000|TIME 1000|TIME -5] [RETRYCOUNT <count>] [FORCE] [JUSTID] [LASTID <id>]",
    ),
    exact(4, "XAUTOCLAIM <stream> <group> <consumer> <idle> <bound> [COUNT <count>] [JUSTID]"),
    exact(4, "XINFO GROUPS <stream>"),
    checked(2, "XINFO CONSUMERS <stream> <group>", TIMED),
    checked(4, "XINFO STREAM <stream> [FULL [COUNT <count>]]", TIMED),
];

/// One key gets most of the traffic, so that it grows.
fn stream(dice: &mut Dice) -> Vec<u8> {
    if dice.percent(65) { "stream:0".into() } else { dice.key("stream") }
}

fn name(dice: &mut Dice, usual: &[&str]) -> Vec<u8> {
    match dice.percent(8) {
        true => padded(dice.pick(&["a", "b"]), *dice.choose(&[200, 600, 20_000])),
        false => dice.pick(usual),
    }
}

fn id(dice: &mut Dice) -> Vec<u8> {
    if dice.percent(6) {
        return dice.pick(&["0", "0-1", "5", "4", "05-01", "5-", "5--1", "-", "5-256"]);
    }
    let most = *dice.choose(&[3, 10, 10, 40]);
    format!("5-{}", dice.roll(0..=most)).into()
}

fn bound(dice: &mut Dice) -> Vec<u8> {
    match dice.roll(1..=10) {
        1..=4 => dice.pick(&["-", "+"]),
        5..=6 => [b"(".to_vec(), id(dice)].concat(),
        _ => id(dice),
    }
}

fn sources(dice: &mut Dice, ids: &[&str]) -> Command {
    let count = *dice.choose(&[1, 1, 1, 2]);
    let keys: Command = (0..count).map(|_| stream(dice)).collect();
    keys.into_iter().chain((0..count).map(|_| dice.pick(ids))).collect()
}

/// Equal but for the times, which are each server's own, and the size of Redis's radix tree.
fn alike(expected: &Reply, actual: &Reply) -> bool {
    let flat = |pairs: &[(Reply, Reply)]| -> Vec<Reply> {
        pairs.iter().flat_map(|(name, value)| [name.clone(), value.clone()]).collect()
    };
    let (a, b) = match (expected, actual) {
        (Reply::Array(a), Reply::Array(b)) => (a.clone(), b.clone()),
        (Reply::Map(a), Reply::Map(b)) => (flat(a), flat(b)),
        _ => return expected == actual,
    };
    let follows = |index: usize, name: &str| index > 0 && a[index - 1] == Reply::bulk(name);
    // A pending entry ends with its time and its number of deliveries.
    let is_time = |index: usize| {
        matches!(a[index..], [Reply::Integer(_), Reply::Integer(_)])
            || ["idle", "inactive", "seen-time", "active-time"]
                .iter()
                .any(|name| follows(index, name))
    };
    a.len() == b.len()
        && a.iter().zip(&b).enumerate().all(|(index, pair)| match pair {
            (Reply::Integer(_), Reply::Integer(_)) if follows(index, "radix-tree-nodes") => true,
            (Reply::Integer(a @ 0..), Reply::Integer(b @ 0..)) if is_time(index) => {
                u128::from(a.abs_diff(*b)) <= PATIENCE.as_millis()
            }
            (a, b) => alike(a, b),
        })
}

fn audit(pair: &mut Pair, key: &[u8]) -> Result<()> {
    let command = [on_key("XINFO STREAM", key), words("FULL COUNT 0")].concat();
    pair.send(Who::Auditor, &[Call { command, check: TIMED }]).map(drop)
}
