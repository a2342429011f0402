//! Bloom filters.

use anyhow::Result;

use super::{DataType, Family, Form, exact};
use crate::differential::check::{Check, on_key};
use crate::differential::dice::Dice;
use crate::differential::pair::{Call, Pair, Who};
use crate::support::client::{Command, words};

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("filter", |dice| vec![dice.key("MBbloom--")]),
        ("items", items),
        ("rate", |dice| vec![dice.pick(RATES)]),
        ("capacity", |dice| vec![dice.pick(CAPACITIES)]),
        ("expansion", |dice| vec![dice.pick(&["0", "1", "2", "2", "3", "9", "-1", "32769"])]),
        ("iterator", |dice| vec![dice.roll(0..=3000).to_string().into()]),
        ("chunk", |dice| vec![vec![*dice.choose(&[0, 0, 1, 0x90]); dice.roll(0..=600)]]),
    ],
    data_type: Some(DataType { name: "MBbloom--", audit }),
};

const RATES: &[&str] = &["0.01", "0.001", "0.2", "0.7", "1e-9", "0.0123456789", "0", "1", "x"];
/// On both sides of what fits in a meta record.
const CAPACITIES: &[&str] = &["1", "7", "50", "300", "1400", "1600", "20000", "0", "1073741825"];

const FORMS: &[Form] = &[
    exact(8, "BF.RESERVE <filter> <rate> <capacity> [EXPANSION <expansion>] [NONSCALING]"),
    exact(15, "BF.ADD <filter> <value>"),
    exact(20, "BF.MADD <filter> <items>"),
    exact(
        15,
        "BF.INSERT <filter> [CAPACITY <capacity>|ERROR <rate>|EXPANSION <expansion>|NOCREATE|NONSCALING]{3} ITEMS <items>",
    ),
    exact(10, "BF.EXISTS <filter> <value>"),
    exact(15, "BF.MEXISTS <filter> <items>"),
    exact(5, "(BF.CARD|BF.DEBUG) <filter>"),
    exact(5, "BF.INFO <filter> [CAPACITY|SIZE|FILTERS|ITEMS|EXPANSION]"),
    exact(5, "BF.SCANDUMP <filter> (0|1|-1|<iterator>)"),
    exact(6, "BF.LOADCHUNK <filter> (1|<iterator>|<iterator>) <chunk>"),
];

fn items(dice: &mut Dice) -> Command {
    let (first, most) = (dice.roll(0..=3000), *dice.choose(&[3, 3, 30, 300]));
    (first..first + dice.roll(1..=most)).map(|n| format!("item:{n}").into()).collect()
}

/// The header, and then every bit.
fn audit(pair: &mut Pair, key: &[u8]) -> Result<()> {
    let mut iterator = 0;
    loop {
        let command = [on_key("BF.SCANDUMP", key), words(&iterator.to_string())].concat();
        let reply = pair.send(Who::Auditor, &[Call { command, check: Check::EXACT }])?;
        iterator = reply.items()?.first().map_or(Ok(0), |next| next.integer())?;
        if iterator == 0 {
            return Ok(());
        }
    }
}
