//! Scripts: commands called from Lua, and Lua's libraries on input that is often malformed.

use super::{Family, Form, exact};
use crate::differential::dice::Dice;
use crate::support::client::Command;

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("relay", |dice| vec![dice.pick(RELAYS)]),
        ("text-key", |dice| vec![dice.key("string")]),
        ("list-key", |dice| vec![dice.key("list")]),
        ("zset-key", |dice| vec![dice.key("zset")]),
        ("json-case", |dice| case(dice, JSON, &[JSON_PIECES])),
        ("msgpack-case", |dice| case(dice, MSGPACK, &[MSGPACK_PIECES])),
        ("struct-case", |dice| case(dice, STRUCT, &[FORMAT_PIECES, MSGPACK_PIECES])),
        ("pattern-case", |dice| case(dice, PATTERNS, &[TEXT_PIECES, PATTERN_PIECES])),
        ("number-case", |dice| case(dice, NUMBERS, &[DIGIT_PIECES, DIGIT_PIECES])),
    ],
    data_type: None,
};

const FORMS: &[Form] = &[
    exact(6, "(EVAL|EVAL_RO) <relay> 0 (GET|INCR|STRLEN|GETDEL|TYPE) <text-key>"),
    exact(4, "EVAL <relay> 0 (LPUSH <list-key> a b|RPOP <list-key> [2]|LRANGE <list-key> 0 3)"),
    exact(3, "EVAL <relay> 0 (ZINCRBY <zset-key> 1.5 m|ZRANGE <zset-key> 0 2 [WITHSCORES])"),
    exact(4, "EVAL (<json-case>|<msgpack-case>|<struct-case>|<pattern-case>|<number-case>)"),
];

/// Each runs the command in its arguments.
const RELAYS: &[&str] = &[
    "return redis.call(unpack(ARGV))",
    "return {redis.pcall(unpack(ARGV))}",
    "redis.setresp(3) return redis.call(unpack(ARGV))",
    "return {pcall(redis.call, unpack(ARGV))}",
    "#!lua flags=no-writes\nreturn redis.call(unpack(ARGV))",
];

const JSON: &str = "try(cjson.decode, a) try(cjson.encode, a) try(cjson.decode, '[' .. a .. ']') \
    local ok, value = pcall(cjson.decode, '[' .. a .. ']') if ok then try(cjson.encode, value) end";
const MSGPACK: &str = "try(cmsgpack.unpack, a) try(cmsgpack.unpack_one, a, 1) \
    try(cmsgpack.unpack_limit, a, 2) try(cmsgpack.pack, a, {#a, {a}})";
const STRUCT: &str = "try(struct.size, a) try(struct.unpack, a, b:rep(4)) \
    try(struct.pack, a, 3, -2, 70000, 1.5, 258)";
const PATTERNS: &str = "try(string.find, a, b) try(string.match, a, b, 2) \
    try(string.gsub, a, b, '<%1%0>') try(string.gsub, a, b, string.upper, 2) \
    try(function() for x, y in a:gmatch(b) do try(select, 1, x, y) end end)";
const NUMBERS: &str = "try(bit.bxor, a, b) try(bit.arshift, a, b) try(bit.tohex, a, b) \
    try(cmsgpack.pack, tonumber(a)) try(cjson.encode, {tonumber(b)}) \
    try(redis.pcall, 'echo', tonumber(a))";

const JSON_PIECES: &[&str] = &[
    "[",
    "]",
    "{",
    "}",
    ",",
    ",",
    ":",
    " ",
    "\"",
    "\"k\":",
    "\"a/\\n\"",
    "\"\\u00e9\"",
    "\"\\ud83d\\ude00\"",
    "\"\\ud83d\"",
    "\\",
    "1",
    "-",
    "0",
    ".5",
    "e3",
    "0x1f",
    "null",
    "true",
    "inf",
    "\0",
    "[1,2]",
    "{\"k\":[]}",
];
/// Each character stands for the byte of its code.
const MSGPACK_PIECES: &[&str] = &[
    "\0",
    "\u{1}",
    "\u{2}",
    "a",
    "\u{81}\u{1}",
    "\u{90}",
    "\u{92}",
    "\u{a1}",
    "\u{c0}",
    "\u{c1}",
    "\u{c3}",
    "\u{cc}",
    "\u{cd}",
    "\u{d0}",
    "\u{d1}",
    "\u{d2}",
    "\u{d9}",
    "\u{dc}",
    "\u{ff}",
];
const FORMAT_PIECES: &[&str] =
    &["b", "B", "h", "H", "i3", "I2", "l", "x", "c2", "c0", "s", "<", ">", "!", "!2", " ", "q"];
const TEXT_PIECES: &[&str] = &["a", "ab", "B", "1", " ", "(", ")", "-", "]", "\0", "aaa"];
const PATTERN_PIECES: &[&str] = &[
    "a", "b", ".", "%a", "%D", "%s", "*", "+", "-", "?", "(", ")", "()", "(a*)", "(.)", "^", "$",
    "[", "]", "[^a-c]", "[%d-]", "%b()", "%f[%w]", "%1", "%z",
];
const DIGIT_PIECES: &[&str] = &["1", "7", "0", "65536", "255", "4294", "-", ".", "e"];

/// A script that answers with the outcome of each `try`, then its arguments `a` and `b`.
fn case(dice: &mut Dice, body: &str, arguments: &[&[&str]]) -> Command {
    let script = format!(
        "local a, b, out = ARGV[1], ARGV[2], {{}} \
         local function try(...) out[#out + 1] = {{pcall(...)}} end {body} return out"
    );
    let arguments = arguments.iter().map(|pieces| {
        let text: String = (0..dice.roll(0..=5)).map(|_| *dice.choose(pieces)).collect();
        text.chars().map(|character| character as u8).collect()
    });
    [script.into(), b"0".to_vec()].into_iter().chain(arguments).collect()
}
