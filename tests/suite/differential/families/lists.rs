//! Lists. Runs of elements are pushed, popped and trimmed together, so that a list grows to
//! several levels of pages and shrinks back into its meta record.

use anyhow::Result;

use super::{DataType, Family, Form, exact};
use crate::differential::check::{Check, on_key};
use crate::differential::dice::{Dice, padded};
use crate::differential::pair::{Call, Pair, Who};
use crate::support::client::words;

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("list", |dice| vec![dice.key("list")]),
        ("element", |dice| vec![element(dice)]),
        ("run", run),
        ("index", |dice| vec![index(dice)]),
        // Redis cuts LSET's index to 32 bits, and so replaces an element that was not named.
        ("index32", |dice| vec![index(dice).into_iter().take(9).collect()]),
        ("count", |dice| vec![dice.pick(&["0", "1", "2", "5", "40", "900", "-1", "-2", "-40"])]),
    ],
    data_type: Some(DataType { name: "list", audit }),
};

const FORMS: &[Form] = &[
    exact(12, "(LPUSH|RPUSH|LPUSH|RPUSH|LPUSHX|RPUSHX) <list> (<element>){4}"),
    exact(4, "(LPUSH|RPUSH) <list> (<value>){3}"),
    exact(7, "(LPUSH|RPUSH) <list> <run>"),
    exact(10, "(LPOP|RPOP) <list> [<count>]"),
    exact(4, "LMPOP #(<list>){3} (LEFT|RIGHT) [COUNT <count>]"),
    exact(6, "(LMOVE <list> <list> (LEFT|RIGHT) (LEFT|RIGHT)|RPOPLPUSH <list> <list>)"),
    exact(5, "(LINDEX <list> <index>|LLEN <list>)"),
    exact(5, "LRANGE <list> <index> <index>"),
    exact(5, "LSET <list> (<index32>|0|-1) (<element>|<value>)"),
    exact(5, "LINSERT <list> (BEFORE|AFTER) <element> (<element>|<value>)"),
    exact(5, "LREM <list> <count> <element>"),
    exact(5, "LTRIM <list> (<index> <index>|0 <index>|<index> -1)"),
    exact(5, "LPOS <list> <element> [RANK <count>] [COUNT <count>] [MAXLEN <count>]"),
];

fn element(dice: &mut Dice) -> Vec<u8> {
    match dice.roll(1..=100) {
        1..=5 => padded(dice.pick(&["a", "b"]), *dice.choose(&[500, 501, 20_000])),
        6..=15 => dice.pick(&["", "\0", "07", "a", "LEFT"]),
        _ => dice.roll(0..=9).to_string().into(),
    }
}

fn run(dice: &mut Dice) -> Vec<Vec<u8>> {
    let len = if dice.percent(4) { 5000 } else { *dice.choose(&[30, 30, 100, 100, 300, 700]) };
    let (period, suffix) = (*dice.choose(&[3, 10, 5000]), *dice.choose(&["", "", ".000000000005"]));
    (0..len).map(|n| format!("{}{suffix}", n % period).into()).collect()
}

fn index(dice: &mut Dice) -> Vec<u8> {
    if dice.percent(4) {
        return dice.pick(&["9223372036854775807", "-9223372036854775808"]);
    }
    let most = *dice.choose(&[2, 2, 40, 400, 5000]);
    let distance = dice.roll(0..=most) as i64;
    if dice.percent(50) { distance } else { -1 - distance }.to_string().into()
}

fn audit(pair: &mut Pair, key: &[u8]) -> Result<()> {
    let commands = [[on_key("LRANGE", key), words("0 -1")].concat(), on_key("LLEN", key)];
    pair.send(Who::Auditor, &commands.map(|command| Call { command, check: Check::EXACT }))
        .map(drop)
}
