//! JSON documents.
//!
//! The forms steer clear of the cases in which RedisJSON's result is an accident, and Rutile's differs.
//! `docs/testing.md` lists them.

mod paths;
mod values;

use anyhow::Result;

use super::{DataType, Family, Form, checked, exact};
use crate::differential::check::{Case, Check, on_key};
use crate::differential::pair::{Call, Pair, Who};
use crate::support::client::{Command, words};
use crate::support::reply::Reply;
use crate::support::text::json_members;

const TYPE: &str = "ReJSON-RL";

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("doc", |dice| vec![dice.key(TYPE)]),
        // Paths with one match at most, which mostly lead to a value of a certain type.
        ("one", |dice| vec![paths::single(dice, None).into()]),
        ("to-number", |dice| vec![paths::single(dice, Some("n")).into()]),
        ("to-string", |dice| vec![paths::single(dice, Some("s")).into()]),
        ("to-boolean", |dice| vec![paths::single(dice, Some("t")).into()]),
        ("to-array", |dice| vec![paths::single(dice, Some("l")).into()]),
        ("to-object", |dice| vec![paths::single(dice, Some("o")).into()]),
        // A path with any number of matches.
        ("any", |dice| vec![paths::any(dice).into()]),
        ("elements-path", |dice| vec![dice.pick(&["$.l[0]", ".l[-1]", "$.l[:3]", "$.o.l[*]"])]),
        // Paths at which any value may be set.
        ("place", |dice| paths::settable(|| paths::single(dice, None))),
        ("array-place", |dice| paths::settable(|| paths::single(dice, Some("l")))),
        ("object-place", |dice| paths::settable(|| paths::single(dice, Some("o")))),
        ("places", |dice| paths::settable(|| paths::any(dice))),
        ("bad-path", |dice| vec![paths::damaged(dice)]),
        ("document", |dice| vec![values::document(dice).into()]),
        ("json", |dice| vec![values::small(dice).into()]),
        ("large", |dice| vec![values::large(dice).into()]),
        ("large-array", |dice| vec![values::long_array(dice).into()]),
        ("large-object", |dice| vec![values::wide_object(dice).into()]),
        ("elements", |dice| values::elements(dice).into_iter().map(Vec::from).collect()),
        ("number", |dice| vec![values::number(dice).into()]),
        ("numbers", |dice| vec![values::numbers(dice).into()]),
        ("string", |dice| vec![values::string(dice).into()]),
        ("long-string", |dice| vec![values::long_string(dice).into()]),
        ("patch", |dice| vec![values::patch(dice).into()]),
        ("bad-json", |dice| vec![values::damaged(dice)]),
        ("index", |dice| vec![paths::index(dice).into()]),
        ("layout", |dice| vec![dice.pick(&["", " ", "\t", "\n", "\r\n"])]),
    ],
    data_type: Some(DataType { name: TYPE, audit }),
};

/// The object that several paths give, and a map under FORMAT EXPAND, are in a hash table's order.
const ANY_ORDER: Check = Check::forgiving(|case| {
    (has_several_paths(case.command) && same_members(case))
        || with_sorted_maps(case.expected) == with_sorted_maps(case.actual)
});

const FORMS: &[Form] = &[
    exact(30, "JSON.SET <doc> ($|.) <document> [NX|NX|XX]"),
    exact(20, "JSON.SET <doc> $ <document> NX"),
    exact(2, "JSON.SET <doc> $ (<json>|<large-object>|<long-string>) [FORMAT JSON]"),
    exact(20, "JSON.SET <doc> <place> (<json>|<json>|<large>) [NX|XX]"),
    exact(8, "JSON.SET <doc> (<array-place> <large-array>|<object-place> <large-object>)"),
    exact(10, "JSON.SET <doc> (<places> <json>|<any> <number>|<one> <number>) [NX|XX]"),
    exact(5, "JSON.SET <doc> (<place> <bad-json>|<bad-path> 1)"),
    exact(6, "JSON.MSET (<doc> ($ <document>|<place> <json>|<places> <json>)){3}"),
    exact(12, "JSON.MERGE <doc> ($|<to-object>|<one>) (<patch>|<patch>|<large-object>|<json>)"),
    exact(3, "JSON.MERGE <doc> <any> <patch>"),
    exact(14, "(JSON.DEL|JSON.FORGET) <doc> (<one>|<any>)"),
    exact(1, "JSON.DEL <doc>"),
    exact(5, "JSON.CLEAR <doc> (<one>|<any>)"),
    checked(40, "JSON.GET <doc> (<one>|<any>|<any>)", ANY_ORDER),
    checked(5, "JSON.GET <doc> <bad-path>", ANY_ORDER),
    checked(
        6,
        "JSON.GET <doc> (INDENT <layout>|NEWLINE <layout>|SPACE <layout>){3} [<any>]",
        ANY_ORDER,
    ),
    checked(6, "JSON.GET <doc> [SPACE <layout>] <one> (<one>|<any>){3}", ANY_ORDER),
    checked(6, "JSON.GET <doc> FORMAT (EXPAND|EXPAND1) [<one>|<any>]{2}", ANY_ORDER),
    exact(5, "JSON.MGET (<doc>){4} (<one>|<any>)"),
    exact(8, "(JSON.TYPE|JSON.RESP) <doc> [<one>|<any>]"),
    exact(14, "(JSON.NUMINCRBY|JSON.NUMMULTBY|JSON.NUMPOWBY) <doc> <to-number> <number>"),
    exact(7, "(JSON.NUMINCRBY|JSON.NUMMULTBY) <doc> <any> (<number>|<number>|<json>)"),
    exact(6, "JSON.TOGGLE <doc> (<to-boolean>|<any>)"),
    exact(8, "JSON.STRAPPEND <doc> [<to-string>|<to-string>|<any>] (<string>|<string>|<json>)"),
    exact(4, "JSON.STRAPPEND <doc> <to-string> <long-string>"),
    exact(5, "JSON.STRLEN <doc> [<to-string>|<any>]"),
    exact(12, "JSON.ARRAPPEND <doc> <to-array> (<json>|<number>|<elements>|<large>){2}"),
    exact(3, "JSON.ARRAPPEND <doc> <any> (<json>|<number>){2}"),
    exact(12, "JSON.ARRINSERT <doc> <to-array> <index> (<json>|<number>|<elements>){2}"),
    exact(3, "JSON.ARRINSERT <doc> <any> <index> (<json>|<number>){2}"),
    exact(12, "JSON.ARRPOP <doc> (<to-array>|<to-array>|<any>) [<index>]"),
    checked(3, "JSON.ARRPOP <doc> [FORMAT (EXPAND|EXPAND1|STRINGS) <to-array>]", ANY_ORDER),
    exact(8, "JSON.ARRTRIM <doc> (<to-array>|<to-array>|<any>) <index> (<index>|-2)"),
    exact(8, "JSON.ARRINDEX <doc> (<to-array>|<any>) (<json>|<number>) [<index> [<index>]]"),
    exact(5, "JSON.ARRLEN <doc> [<to-array>|<any>]"),
    exact(8, "(JSON.OBJKEYS|JSON.OBJLEN) <doc> [<to-object>|<any>]"),
    // Arrays of nothing but numbers, which RedisJSON packs, and computes with in their own type.
    exact(8, "JSON.SET <doc> <array-place> <numbers> [FPHA (FP16|BF16|FP32|FP64)]"),
    exact(2, "JSON.SET <doc> <place> <json> FPHA (FP16|BF16|FP32|FP64)"),
    exact(8, "(JSON.NUMINCRBY|JSON.NUMMULTBY|JSON.SET) <doc> <elements-path> <number>"),
];

fn has_several_paths(get: &Command) -> bool {
    let options = ["indent", "newline", "space", "format"].map(str::as_bytes);
    let is_option = |word: &&Vec<u8>| options.contains(&&word.to_ascii_lowercase()[..]);
    get.len() > 3 + 2 * get.iter().filter(is_option).count()
}

fn same_members(case: &Case) -> bool {
    let [expected, actual] =
        [case.expected, case.actual].map(|it| it.bytes().and_then(json_members));
    matches!((expected, actual), (Ok(expected), Ok(actual)) if expected == actual)
}

fn with_sorted_maps(reply: &Reply) -> Reply {
    match reply {
        Reply::Array(items) => Reply::Array(items.iter().map(with_sorted_maps).collect()),
        Reply::Map(pairs) => {
            let pairs = pairs.iter().map(|(name, value)| (name.clone(), with_sorted_maps(value)));
            Reply::Map(pairs.collect()).sorted()
        }
        other => other.clone(),
    }
}

/// The lengths are asked for too, since a large value keeps its own apart from its contents.
fn audit(pair: &mut Pair, key: &[u8]) -> Result<()> {
    let calls = [("JSON.GET", "$"), ("JSON.ARRLEN", "$..l"), ("JSON.OBJLEN", "$..o")].map(
        |(name, path)| Call {
            command: [on_key(name, key), words(path)].concat(),
            check: Check::EXACT,
        },
    );
    pair.send(Who::Auditor, &calls).map(drop)
}
