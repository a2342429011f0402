//! Strings, with offsets that gather at the inline limit and at chunk boundaries.

use super::{DataType, Family, Form, exact};
use crate::differential::check::{Check, on_key};
use crate::differential::dice::Dice;
use crate::differential::pair::{Call, Who};
use crate::support::client::Command;

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("string", |dice| vec![dice.key("string")]),
        ("offset", |dice| vec![offset(dice).to_string().into()]),
        ("index", |dice| vec![format!("{}{}", dice.choose(&["", "-"]), offset(dice)).into()]),
        ("usual", |dice| vec![dice.pick(USUAL)]),
        ("condition", condition),
        // LCS is quadratic, so it has keys of its own that stay short.
        ("text-key", |dice| vec![dice.pick(&["text:0", "text:1", "text:2"])]),
        ("text", |dice| vec![(0..dice.roll(0..=24)).map(|_| *dice.choose(b"abc")).collect()]),
    ],
    data_type: Some(DataType {
        name: "string",
        audit: |pair, key| {
            let get = Call { command: on_key("GET", key), check: Check::EXACT };
            pair.send(Who::Auditor, &[get]).map(drop)
        },
    }),
};

const FORMS: &[Form] = &[
    exact(16, "SET <string> <value>"),
    exact(10, "SET <string> <value> [NX|XX] [GET] [EX <seconds>|PX <ms>|KEEPTTL]"),
    exact(2, "SET <string> <value> (NX|XX|GET|KEEPTTL|PERSIST|EX <seconds>|PX <ms>){3}"),
    exact(4, "SET <string> <value> (EXAT <at-seconds>|PXAT <at-ms>) [NX|XX] [GET]"),
    // With GET and a malformed digest, Redis sends two replies.
    exact(4, "SET <string> <usual> <condition> [EX <seconds>|PXAT <at-ms>|KEEPTTL]"),
    exact(4, "SET <string> <usual> (IFEQ|IFNE) <usual> [GET] [PX <ms>|EXAT <at-seconds>]"),
    exact(1, "SET <string> <usual> (NX|XX|<condition>){3}"),
    exact(4, "DELEX <string> [<condition>|<condition>|<value>]"),
    exact(2, "DIGEST <string>"),
    // No time here is past: Redis would store such keys, and count them until it has noticed.
    exact(
        5,
        "MSETEX #(<string> <value>){3} [NX|XX] [EX <seconds>|PX <ms>|EXAT 8000000000|KEEPTTL]",
    ),
    exact(
        6,
        "INCREX <string> [BYINT <integer>] [LBOUND <integer>] [UBOUND <integer>] [SATURATE] [EX <seconds> [ENX]|PXAT <at-ms> [ENX]|PERSIST]",
    ),
    exact(
        4,
        "INCREX <string> BYFLOAT <float> [LBOUND <float>] [UBOUND <float>] [SATURATE] [PX <ms>|EXAT <at-seconds> [ENX]]",
    ),
    exact(1, "INCREX <string> (BYINT 1|BYFLOAT 1|UBOUND 9|SATURATE|ENX|PERSIST|EX <seconds>){3}"),
    exact(4, "(SETNX|GETSET) <string> <value>"),
    exact(3, "(SETEX <string> <seconds>|PSETEX <string> <ms>) <value>"),
    exact(5, "(MSET|MSETNX) (<string> <value>){3}"),
    exact(12, "(GET|STRLEN) <string>"),
    exact(4, "MGET (<string>){4}"),
    exact(2, "GETDEL <string>"),
    exact(4, "GETEX <string> [EX <seconds>|PX <ms>|EXAT <at-seconds>|PXAT <at-ms>|PERSIST]"),
    exact(10, "APPEND <string> <value>"),
    exact(10, "SETRANGE <string> <offset> <value>"),
    exact(1, "SETRANGE <string> (0|-1|536870912|9223372036854775807) <value>"),
    exact(10, "(GETRANGE|SUBSTR) <string> (<index>|<index>|<integer>) (<index>|<index>|<integer>)"),
    exact(4, "SET <string> (<integer>|<float>)"),
    exact(6, "(INCR|DECR) <string>"),
    exact(6, "(INCRBY|DECRBY) <string> <integer>"),
    exact(6, "INCRBYFLOAT <string> <float>"),
    exact(3, "MSET (<text-key> <text>){3}"),
    exact(1, "HSET <text-key> field value"),
    exact(4, "LCS <text-key> <text-key> [LEN|IDX|IDX] [MINMATCHLEN (0|2|3|-1)] [WITHMATCHLEN]"),
];

fn offset(dice: &mut Dice) -> usize {
    let near = *dice.choose(&[0, 0, 0, 40, 1000, 4092, 16_380, 32_764, 70_000]);
    near + dice.roll(0..=8)
}

/// Few enough for conditions to meet them.
const USUAL: &[&str] = &["", "a", "42"];

fn condition(dice: &mut Dice) -> Command {
    /// Those of the usual values, and one that is too short.
    const DIGESTS: &[&str] = &["2d06800538d394c2", "E6C632B61E964E1F", "1217cb28c0ef2191", "2d06"];
    match dice.percent(60) {
        true => vec![dice.pick(&["IFEQ", "IFNE"]), dice.pick(USUAL)],
        false => vec![dice.pick(&["IFDEQ", "IFDNE"]), dice.pick(DIGESTS)],
    }
}
