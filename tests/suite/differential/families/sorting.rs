//! SORT. Its patterns name the keys and fields that the other families write.
//!
//! BY with ALPHA is left to the transcripts, since Redis gives equal weights no certain order.

use super::{Family, Form, checked};
use crate::differential::check::{Case, Check, on_key};
use crate::support::client::words;
use crate::support::reply::Reply;

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("source", |dice| {
            let type_name = *dice.choose(&["list", "list", "set", "zset"]);
            vec![dice.key(type_name)]
        }),
        ("list", |dice| vec![dice.key("list")]),
        ("pattern", |dice| {
            vec![dice.pick(&["string:*", "hash:*->f1", "hash:*->7", "hash:*", "no:*", "#", "x"])]
        }),
        ("bound", |dice| vec![dice.pick(&["0", "1", "3", "40", "900", "-1"])]),
    ],
    data_type: None,
};

const SORTED: Check = Check {
    // After it has read a number that is out of range, Redis refuses to sort until another
    // command parses a good one. This does so, and changes nothing.
    witness: Some(|_| words("ZADD no-such-key XX 0.5 member")),
    // Redis turns a sorted set into a skiplist to sort it. This stores it afresh on both servers.
    follow_up: Some(|key| [on_key("ZRANGESTORE", key), vec![key.to_vec()], words("0 -1")].concat()),
    forgives: |case| {
        let (Ok(expected), Ok(actual)) = (case.expected.items(), case.actual.items()) else {
            return false;
        };
        expected.len() == actual.len()
            && (is_unsorted(case) || expected.iter().zip(actual).all(|(a, b)| collate(a, b)))
    },
};

const FORMS: &[Form] = &[
    checked(
        6,
        "(SORT|SORT_RO) <source> [BY <pattern>] [LIMIT <bound> <bound>] [GET <pattern>]{2} [ASC|DESC]",
        SORTED,
    ),
    checked(3, "(SORT|SORT_RO) <source> ALPHA [DESC] [LIMIT <bound> <bound>]", SORTED),
    checked(
        3,
        "SORT <source> STORE <list> [BY <pattern>|ALPHA] [LIMIT <bound> <bound>] [GET <pattern>] [DESC]",
        SORTED,
    ),
];

/// Without sorting, a set comes in no certain order. Other types are checked through STORE.
fn is_unsorted(case: &Case) -> bool {
    let is_by = |word: &[u8]| word.eq_ignore_ascii_case(b"BY");
    case.command.windows(2).any(|pair| is_by(&pair[0]) && !pair[1].contains(&b'*'))
}

/// Redis compares text only up to a zero byte, and so leaves the order of such ties open.
fn collate(a: &Reply, b: &Reply) -> bool {
    let text = |bytes: &[u8]| bytes.split(|byte| *byte == 0).next().map(<[u8]>::to_vec);
    a == b || matches!((a, b), (Reply::Bulk(a), Reply::Bulk(b)) if text(a) == text(b))
}
