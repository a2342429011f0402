//! Hashes. Spans of fields are set and deleted together, so that a hash crosses the inline
//! limit and Redis's listpack limit in both directions.

use anyhow::Result;

use super::{DataType, Family, Form, checked, exact, walk};
use crate::differential::check::{Check, is_valid_pick, on_key};
use crate::differential::dice::{Dice, padded};
use crate::differential::pair::{Call, Pair, Who};

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("hash", |dice| vec![dice.key("hash")]),
        ("field", |dice| vec![field(dice)]),
        ("span", |dice| span(dice).collect()),
        ("span-with-values", |dice| {
            span(dice).flat_map(|field| [field, dice.pick(&["1", "v", "twelve bytes"])]).collect()
        }),
        ("count", |dice| vec![dice.pick(&["0", "1", "2", "5", "40", "900", "-1", "-5", "-40"])]),
    ],
    data_type: Some(DataType { name: "hash", audit }),
};

pub const RANDOM_FIELDS: Check = Check {
    witness: Some(|key| on_key("HGETALL", key)),
    ..Check::forgiving(|case| {
        let may_repeat = case.command.get(2).is_some_and(|count| count.starts_with(b"-"));
        is_valid_pick(case, 2, if case.command.len() == 4 { 2 } else { 1 }, may_repeat)
    })
};

const FORMS: &[Form] = &[
    exact(16, "(HSET|HSET|HMSET) <hash> (<field> (<integer>|<float>|short)){4}"),
    exact(8, "HSET <hash> (<field> <value>){3}"),
    exact(6, "HSET <hash> <span-with-values>"),
    exact(4, "HSETNX <hash> <field> <value>"),
    exact(10, "HDEL <hash> (<field>){4}"),
    exact(8, "HDEL <hash> <span>"),
    exact(10, "(HGET|HEXISTS|HSTRLEN) <hash> <field>"),
    exact(4, "HMGET <hash> ((<field>){4}|<span>)"),
    exact(4, "HLEN <hash>"),
    exact(6, "HINCRBY <hash> <field> <integer>"),
    exact(6, "HINCRBYFLOAT <hash> <field> <float>"),
    checked(6, "HGETALL <hash>", Check::LISTPACK_ORDER_OF_PAIRS),
    checked(4, "(HKEYS|HVALS) <hash>", Check::LISTPACK_ORDER),
    checked(6, "HRANDFIELD <hash> [<count> [WITHVALUES]]", RANDOM_FIELDS),
    walk(4, "HSCAN <hash> 0 [MATCH <glob>] [COUNT (3|100|0)]", 2, 2),
    walk(2, "HSCAN <hash> 0 [MATCH <glob>] NOVALUES", 2, 1),
    exact(5, "(HEXPIRE <hash> <seconds>|HPEXPIRE <hash> <ms>) [NX|XX|GT|LT] FIELDS #(<field>){4}"),
    exact(
        5,
        "(HEXPIREAT <hash> <at-seconds>|HPEXPIREAT <hash> <at-ms>) [NX|XX|GT|LT] FIELDS #(<field>){4}",
    ),
    exact(1, "HEXPIRE <hash> <seconds> (NX|GT|FIELDS #(<field>){2}){3}"),
    exact(
        8,
        "HSETEX <hash> [FNX|FXX] [EX <seconds>|PX <ms>|EXAT <at-seconds>|PXAT <at-ms>|KEEPTTL] FIELDS #(<field> (short|<integer>|<value>)){3}",
    ),
    exact(
        5,
        "HGETEX <hash> [EX <seconds>|PX <ms>|EXAT <at-seconds>|PXAT <at-ms>|PERSIST] FIELDS #(<field>){4}",
    ),
    exact(1, "(HSETEX|HGETEX) <hash> (FNX|FXX|KEEPTTL|PERSIST|PXAT <at-ms>|FIELDS 1 f1 [v]){4}"),
    exact(4, "HGETDEL <hash> FIELDS #(<field>){4}"),
    exact(3, "HPERSIST <hash> FIELDS #(<field>){4}"),
    checked(3, "(HTTL|HEXPIRETIME) <hash> FIELDS #(<field>){4}", Check::SECONDS),
    checked(3, "(HPTTL|HPEXPIRETIME) <hash> FIELDS #(<field>){4}", Check::MILLISECONDS),
];

fn field(dice: &mut Dice) -> Vec<u8> {
    match dice.roll(1..=100) {
        1..=3 => padded(dice.pick(&["a", "b"]), *dice.choose(&[64, 65, 512, 513, 5000])),
        4..=10 => dice.pick(&["", "\0", "7", "-7", "FIELDS"]),
        _ => format!("f{}", dice.roll(0..=7)).into(),
    }
}

fn span(dice: &mut Dice) -> impl Iterator<Item = Vec<u8>> + use<> {
    let start = *dice.choose(&[0, 0, 4, 30]);
    let end = *dice.choose(&[40, 40, 70, 70, 130, 130, 512, 600]);
    (start..end).map(|n| format!("f{n}").into())
}

fn audit(pair: &mut Pair, key: &[u8]) -> Result<()> {
    let get_all = Call::escorted(on_key("HGETALL", key), Check::LISTPACK_ORDER_OF_PAIRS);
    let entries = pair.send(Who::Auditor, &get_all)?.pairs()?;
    let mut times = on_key("HPEXPIRETIME", key);
    times.extend(["FIELDS".into(), entries.len().to_string().into()]);
    for (field, _) in &entries {
        times.push(field.bytes()?.to_vec());
    }
    let calls = [
        Call { command: times, check: Check::MILLISECONDS },
        Call { command: on_key("HLEN", key), check: Check::EXACT },
    ];
    pair.send(Who::Auditor, &calls).map(drop)
}
