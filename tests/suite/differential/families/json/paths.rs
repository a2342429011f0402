//! Random paths into the documents of `values`, as JSONPath and in the legacy forms.

use super::values::{MOST_ITEMS, NAMES, ODD_NAMES};
use crate::differential::dice::Dice;
use crate::support::client::Command;

#[rustfmt::skip]
const TERMS: &[&str] = &[
    "@", "@", "@.n", "@.n", "@.s", "@.t", "@.o", "@.l[0]", "@.l[*]", "@.*", "@..n", "@['n']", "$.n", "$.s",
];
#[rustfmt::skip]
const LITERALS: &[&str] = &[
    "0", "1", "2", "2.0", "-0.25", "50", "9223372036854775807", "18446744073709551615", "\"a\"", "'bc'",
    "\"\"", "\"p\"", "\"\\\"\"", "true", "false", "null",
];
const PATTERNS: &[&str] = &["\"a\"", "'^.$'", "\"(?i)WORD\"", "\"[27]$\"", "\"(\""];

pub fn index(dice: &mut Dice) -> String {
    match dice.roll(1..=100) {
        1..=60 => dice.choose(&["0", "0", "1", "2", "3", "-1", "-1", "-2"]).to_string(),
        61..=80 => dice.roll(0..=MOST_ITEMS / 4).to_string(),
        81..=88 => dice.roll(0..=MOST_ITEMS).to_string(),
        89..=97 => format!("-{}", dice.roll(1..=MOST_ITEMS / 4)),
        _ => dice.choose(&["9223372036854775807", "-9223372036854775807"]).to_string(),
    }
}

fn member(dice: &mut Dice, name: &str) -> String {
    match dice.roll(1..=10) {
        1 => format!("['{name}']"),
        2 => format!("[\"{name}\"]"),
        _ => format!(".{name}"),
    }
}

/// Steps that mostly lead to an object.
fn approach(dice: &mut Dice) -> String {
    dice.choose(&["", "", "", "", "", ".o", ".o", ".l[0]", ".o.o", "['o'].l[0]", ".l[-1]"])
        .to_string()
}

/// Steps from an object to one value.
fn to_value(dice: &mut Dice) -> String {
    match dice.roll(1..=10) {
        1..=4 => {
            let name = dice.choose(&NAMES);
            member(dice, name)
        }
        5..=6 => format!(".l[{}]", index(dice)),
        7 => format!(".f{}", dice.roll(0..=10)),
        8 => format!(".f{}", dice.roll(0..=MOST_ITEMS)),
        9 => format!("[\"{}\"]", dice.choose(ODD_NAMES)),
        _ => format!(".l[{}].n", index(dice)),
    }
}

/// Puts `$` before the steps, or makes a legacy path of them.
fn rooted(dice: &mut Dice, steps: &str) -> String {
    match dice.roll(1..=10) {
        1..=2 => steps.into(),
        3 if !steps.starts_with("..") => steps.trim_start_matches('.').into(),
        _ => format!("${steps}"),
    }
}

/// A path with one match at most, which usually ends in `name` if one is given.
pub fn single(dice: &mut Dice, name: Option<&str>) -> String {
    let last = match name {
        Some(name) if dice.percent(85) => member(dice, name),
        _ => to_value(dice),
    };
    let steps = approach(dice) + &last;
    rooted(dice, &steps)
}

fn slice(dice: &mut Dice) -> String {
    let [start, end] = [(); 2].map(|()| if dice.percent(60) { index(dice) } else { String::new() });
    format!("[{start}:{end}{}]", dice.choose(&["", "", ":", ":2", ":7"]))
}

fn condition(dice: &mut Dice) -> String {
    let (term, space) = (dice.choose(TERMS), dice.choose(&["", " "]));
    match dice.roll(1..=20) {
        1..=2 => term.to_string(),
        3..=4 => {
            let joint = dice.choose(&["&&", "||"]);
            format!("{}{space}{joint}{space}{}", condition(dice), condition(dice))
        }
        5 => format!("({})", condition(dice)),
        n => {
            let operator = dice.choose(&["==", "==", "!=", "<", "<=", ">", ">="]);
            let other = dice.choose(if n <= 8 { TERMS } else { LITERALS });
            format!("{term}{space}{operator}{space}{other}")
        }
    }
}

/// A path whose matches differ, and are all equally deep.
fn level(dice: &mut Dice) -> String {
    let choice = match dice.roll(1..=20) {
        1..=3 => dice.choose(&[".*", "[*]", ".l.*", ".l[*]", ".*.*"]).to_string(),
        4..=7 => format!(".l{}", slice(dice)),
        8..=9 => format!(".l[{},{}]", dice.roll(3..=40), dice.roll(0..=2)),
        10..=11 => {
            format!("['{}',\"f1\",'{}']", dice.choose(&NAMES[2..]), dice.choose(&NAMES[..2]))
        }
        12 => format!("{}[?(@ =~ {})]", dice.choose(&["", ".l"]), dice.choose(PATTERNS)),
        _ => format!("{}[?({})]", dice.choose(&["", ".l"]), condition(dice)),
    };
    let steps = approach(dice) + &choice + *dice.choose(&["", "", "", "", ".n", ".s", ".l", "[0]"]);
    rooted(dice, &steps)
}

/// A path whose matches differ, and may lie inside each other.
fn many(dice: &mut Dice) -> String {
    let last = match dice.roll(1..=20) {
        1..=11 => return level(dice),
        12..=16 => dice.choose(&NAMES).to_string(),
        17 => dice.choose(&["*", "['s','n']", "o.n", "l[0]"]).to_string(),
        18 => format!("[{}]", index(dice)),
        19 => slice(dice),
        _ => format!("[?({})]", condition(dice)),
    };
    let steps = format!("{}..{last}", approach(dice));
    rooted(dice, &steps)
}

/// A path that may also match a value twice.
pub fn any(dice: &mut Dice) -> String {
    if dice.percent(90) {
        return many(dice);
    }
    let steps = *dice.choose(&["..o..n", "..*..l", "['n','s','n']", ".l[0,-1,0]", ".*[0,0]"]);
    rooted(dice, steps)
}

/// Draws until a path cannot match an array's first element. RedisJSON crashes if an array's only
/// element is a number, and is set to anything else.
pub fn settable(mut draw: impl FnMut() -> String) -> Command {
    loop {
        let path = draw();
        let last = path.rsplit(['.', '[']).next().unwrap_or_default();
        let is_name = NAMES.contains(&last) || last.starts_with(['f', '"', '\'']);
        let is_later = last.starts_with(|c| matches!(c, '1'..='9')) && !last.contains(',');
        if (is_name || is_later) && !path.ends_with(")]") {
            return vec![path.into()];
        }
    }
}

/// A path that is cut short, or has a byte too many.
pub fn damaged(dice: &mut Dice) -> Vec<u8> {
    let mut path = many(dice).into_bytes();
    let at = dice.roll(0..=path.len());
    match dice.percent(40) {
        true => path.truncate(at),
        false => path.insert(at, *dice.choose(b"$@.[](),:?*'\"\\ -0=!\xff")),
    }
    path
}
