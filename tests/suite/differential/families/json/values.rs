//! Random JSON texts.
//!
//! A member's name usually tells its type, so that a random path often finds what its command needs:
//! `n` is a number, `s` a string, `t` a boolean, `l` an array and `o` an object. A wide object also has
//! `f0`, `f1` and so on.

use crate::differential::dice::Dice;

pub const NAMES: [&str; 5] = ["n", "s", "t", "l", "o"];
/// As they are written between quotes, in JSON and in a path alike.
pub const ODD_NAMES: &[&str] = &["", "7", "0", "é", "a b", "q\\\"", "x.y", "*"];
/// The most members or elements of a large value.
pub const MOST_ITEMS: usize = 400;

#[rustfmt::skip]
const PLAIN_NUMBERS: &[&str] = &["0", "1", "1", "2", "3", "-1", "7", "100", "2.0", "1.5", "-0.25", "0.1"];
#[rustfmt::skip]
const EDGE_NUMBERS: &[&str] = &[
    "-0", "0.0", "127", "128", "-129", "255", "65536", "2147483648", "4294967296", "9007199254740993",
    "9223372036854775807", "-9223372036854775808", "9223372036854775808", "18446744073709551615",
    "18446744073709551616", "1e2", "1E-7", "1e16", "1e21", "123456789.123456789", "1e308", "5e-324",
];
#[rustfmt::skip]
const STRINGS: &[&str] = &[
    "", "a", "a", "bc", "Word", "1", "é", "😀", "\\n", "\\\"", "\\\\", "\\/", "\\u0000", "\\u00e9",
    "\\ud83d\\ude00", "\u{7f}", "a,b]}",
];

pub fn number(dice: &mut Dice) -> String {
    let pool = if dice.percent(75) { PLAIN_NUMBERS } else { EDGE_NUMBERS };
    dice.choose(pool).to_string()
}

pub fn string(dice: &mut Dice) -> String {
    format!("\"{}\"", dice.choose(STRINGS))
}

pub fn long_string(dice: &mut Dice) -> String {
    let most = *dice.choose(&[300, 1500, 5000, 5000, 40_000]);
    let (length, letter) = (dice.roll(most / 2..=most), dice.choose(&["a", "b", "c"]));
    format!("\"{}{}\"", letter.repeat(length), dice.choose(STRINGS))
}

pub fn small(dice: &mut Dice) -> String {
    nested(dice, 2)
}

fn nested(dice: &mut Dice, depth: usize) -> String {
    let name = *dice.choose(&["n", "n", "s", "t", "l", "o", "o", "null"]);
    of_type(dice, name, depth)
}

/// `depth` is how many levels of containers may still have contents.
fn of_type(dice: &mut Dice, name: &str, depth: usize) -> String {
    match (name, depth) {
        ("n", _) => number(dice),
        ("s", _) => string(dice),
        ("t", _) => dice.percent(50).to_string(),
        ("l", 0) => "[]".into(),
        ("o", 0) => "{}".into(),
        ("l", _) => {
            let first = dice.choose(&["o", "o", "o", "s", "l", "n"]);
            let mut items = vec![of_type(dice, first, depth - 1)];
            items.extend((0..dice.roll(0..=4)).map(|_| nested(dice, depth - 1)));
            array(items)
        }
        ("o", _) => object(members(dice, depth - 1)),
        _ => "null".into(),
    }
}

/// Most of the usual members, in any order, and now and then an odd or a repeated one.
fn members(dice: &mut Dice, depth: usize) -> Vec<(String, String)> {
    let mut members = Vec::new();
    for name in NAMES {
        if dice.percent(85) {
            let value = if dice.percent(90) { of_type(dice, name, depth) } else { nested(dice, 0) };
            members.insert(dice.roll(0..=members.len()), (name.into(), value));
        }
    }
    if dice.percent(25) {
        let pool = if dice.percent(80) { ODD_NAMES } else { &NAMES };
        members.push((dice.choose(pool).to_string(), nested(dice, 0)));
    }
    members
}

fn array(items: Vec<String>) -> String {
    format!("[{}]", items.join(","))
}

fn object(members: Vec<(String, String)>) -> String {
    let members = members.into_iter().map(|(name, value)| format!("\"{name}\":{value}"));
    format!("{{{}}}", Vec::from_iter(members).join(","))
}

/// An object, of which one member may be large.
pub fn document(dice: &mut Dice) -> String {
    let mut members = members(dice, 2);
    match dice.roll(1..=10) {
        1..=2 => members.push(("l".into(), long_array(dice))),
        3..=4 => members.push(("o".into(), wide_object(dice))),
        5 => members.push(("s".into(), long_string(dice))),
        6 => return wide_object(dice),
        _ => {}
    }
    object(members)
}

pub fn large(dice: &mut Dice) -> String {
    let kinds = [long_string, long_array, wide_object, document];
    dice.choose(&kinds)(dice)
}

/// The contents of a large value, from a few hundred bytes to tens of thousands. Each tells its
/// place, so that one which is misplaced shows.
pub fn elements(dice: &mut Dice) -> Vec<String> {
    let most = *dice.choose(&[20, 100, MOST_ITEMS]);
    let padding = "p".repeat(*dice.choose(&[0, 30, 30, 150]));
    let count = dice.roll(most / 2..=most);
    let element = |n| match dice.roll(1..=200) {
        1 => long_string(dice),
        2 if most == 20 => long_array(dice),
        3..=50 => format!("{n}"),
        51..=100 => format!("{{\"n\":{n},\"s\":\"{padding}\"}}"),
        101..=110 => nested(dice, 1),
        _ => format!("\"{padding}{n}\""),
    };
    (0..count).map(element).collect()
}

pub fn long_array(dice: &mut Dice) -> String {
    array([vec![of_type(dice, "o", 2)], elements(dice)].concat())
}

pub fn wide_object(dice: &mut Dice) -> String {
    let numbered = elements(dice).into_iter().zip(0..).map(|(value, n)| (format!("f{n}"), value));
    let mut all = Vec::from_iter(numbered);
    for member in members(dice, 1) {
        all.insert(dice.roll(0..=all.len()), member);
    }
    object(all)
}

/// An array of nothing but numbers, which are often all integers or all doubles.
pub fn numbers(dice: &mut Dice) -> String {
    let ending = *dice.choose(&[None, Some(""), Some(".5"), Some(".1")]);
    let (count, most) =
        (*dice.choose(&[0, 1, 2, 2, 5, 5, 1500]), *dice.choose(&[100, 300, 70_000]));
    let draw = |_| match ending {
        Some(ending) => format!("{}{ending}", dice.roll(0..=most)),
        None => number(dice),
    };
    array((0..count).map(draw).collect())
}

/// For JSON.MERGE: it removes some members, at two levels, and sets others.
pub fn patch(dice: &mut Dice) -> String {
    let mut members = members(dice, 1);
    members.truncate(dice.roll(0..=3));
    let start = dice.roll(0..=MOST_ITEMS / 4);
    let mut removals = vec![(dice.choose(&NAMES).to_string(), "null".to_owned())];
    let count = *dice.choose(&[0, 1, 60]);
    removals.extend((start..start + count).map(|n| (format!("f{n}"), "null".into())));
    match dice.roll(1..=3) {
        1 => members.extend(removals),
        2 => members.push(("o".into(), object(removals))),
        _ => {}
    }
    object(members)
}

/// A text that is cut short, or has a byte too many.
pub fn damaged(dice: &mut Dice) -> Vec<u8> {
    let mut text = small(dice).into_bytes();
    let at = dice.roll(0..=text.len());
    match dice.percent(30) {
        true => text.truncate(at),
        false => text.insert(at, *dice.choose(b"[]{},:\"\\ \n.-e0x\xff")),
    }
    text
}
