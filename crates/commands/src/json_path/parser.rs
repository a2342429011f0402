//! Reads a path.
//!
//! An error names the furthest position at which a part of the syntax could have started, and those
//! parts. Redis's errors do, so each method notes what it tries, under Redis's names.

use bytes::Bytes;
use rutile_data::json::{Node, Number};
use smallvec::{SmallVec, smallvec};

use super::{Condition, Filter, Operator, Selector, Term};
use crate::Error;

/// How deep filters and parentheses may nest. Each level takes stack.
pub const MAX_NESTING: usize = 32;
/// How many names, indexes, other selectors and terms a path may have. It bounds the parsed path's memory.
pub const MAX_PARTS: usize = 1 << 16;

bitflags::bitflags! {
    /// In the order of [`EXPECTED_NAMES`].
    #[derive(Clone, Copy)]
    struct Expected: u16 {
        const END = 1;
        const NAME = 1 << 1;
        const STRINGS = 1 << 2;
        const STEP = 1 << 3;
        const INDEX = 1 << 4;
        const DECIMAL = 1 << 5;
        const SLICE = 1 << 6;
        const QUERY = 1 << 7;
        const OPERATOR = 1 << 8;
        const KEYWORD = 1 << 9;
        const CONDITION = 1 << 10;
        const CONJUNCTION = 1 << 11;
        const WILDCARD = 1 << 12;
        const DESCENDANTS = 1 << 13;
        const SELECTORS = 1 << 14;
    }
}

const EXPECTED_NAMES: [&str; 15] = [
    "EOI",
    "<string>",
    "'<string>[,<string>,...]'",
    "pos_number",
    "'<number>'",
    "decimal",
    "['start:end:steps']",
    "from_current, from_root",
    "ge, gt, le, lt, eq, ne, re",
    "boolean_true, boolean_false, null",
    "single_filter",
    "and, or",
    "'*'",
    "'..'",
    "root",
];

/// Of two that start alike, the longer comes first.
const OPERATORS: [(&str, Operator); 7] = [
    ("==", Operator::Equal),
    ("=~", Operator::Matches),
    ("!=", Operator::Unequal),
    ("<=", Operator::AtMost),
    ("<", Operator::Less),
    (">=", Operator::AtLeast),
    (">", Operator::Greater),
];

pub enum Refusal {
    Malformed(String),
    OverLimit(Error),
}

/// `text` starts with `$`.
pub(super) fn parse(text: &str) -> Result<Vec<Selector>, Refusal> {
    let expected = Expected::empty();
    let mut parser =
        Parser { text, at: 1, furthest: 0, expected, nesting: 0, parts: 0, limit: None };
    let selectors = parser.selectors();
    if let Some(error) = parser.limit {
        return Err(Refusal::OverLimit(error));
    }
    if parser.rest().is_empty() {
        return Ok(selectors);
    }
    parser.note(Expected::END);
    let name = |part: Expected| EXPECTED_NAMES[part.bits().trailing_zeros() as usize];
    let (at, names) =
        (parser.furthest, Vec::from_iter(parser.expected.iter().map(name)).join(", "));
    let place = format!("Error occurred at position {at}, Error at position {at}");
    Err(Refusal::Malformed(format!("{place}: expected one of the following: {names}")))
}

/// A method that returns `None` has found no such part.
struct Parser<'a> {
    text: &'a str,
    at: usize,
    furthest: usize,
    /// What could have started at `furthest`.
    expected: Expected,
    nesting: usize,
    parts: usize,
    /// The error for a limit that has been passed.
    limit: Option<Error>,
}

impl<'a> Parser<'a> {
    /// Passes over spaces, which may stand between any two parts.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_start_matches(' ');
        self.at = self.text.len() - rest.len();
        rest
    }

    fn accept(&mut self, token: &str) -> bool {
        let is_there = self.rest().starts_with(token);
        self.at += if is_there { token.len() } else { 0 };
        is_there
    }

    fn require(&mut self, token: &str) -> Option<()> {
        self.accept(token).then_some(())
    }

    fn note(&mut self, expected: Expected) {
        self.rest();
        if self.at > self.furthest {
            (self.furthest, self.expected) = (self.at, expected);
        } else if self.at == self.furthest {
            self.expected |= expected;
        }
    }

    /// Runs `read`, and takes nothing if it fails.
    fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let start = self.at;
        let part = read(self);
        self.at = if part.is_some() { self.at } else { start };
        part
    }

    /// The same for a part that errors name.
    fn expect<T>(
        &mut self,
        name: Expected,
        read: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Option<T> {
        self.rest();
        let part = self.attempt(read);
        if part.is_none() {
            self.note(name);
        }
        part
    }

    fn counted<T>(&mut self, part: T) -> Option<T> {
        self.parts += 1;
        if self.parts > MAX_PARTS {
            self.limit = Some(Error::other(format_args!("a path may have {MAX_PARTS} parts")));
        }
        self.limit.is_none().then_some(part)
    }

    /// All that follows `$` or `@`. The first name or wildcard needs no dot.
    fn selectors(&mut self) -> Vec<Selector> {
        let mut selectors = Vec::new();
        let first = self.expect(Expected::SELECTORS, |parser| {
            let (start, before) = (parser.at, (parser.furthest, parser.expected));
            let first = parser
                .segment(&mut selectors)
                .or_else(|| parser.name_or_wildcard().map(|selector| selectors.push(selector)));
            if parser.furthest == start {
                (parser.furthest, parser.expected) = before;
            }
            first
        });
        while first.is_some() && self.segment(&mut selectors).is_some() {}
        selectors
    }

    fn segment(&mut self, selectors: &mut Vec<Selector>) -> Option<()> {
        self.attempt(|parser| {
            let descends = parser.expect(Expected::DESCENDANTS, |it| it.require("..")).is_some();
            let has_dot = descends || parser.accept(".");
            let plain = if has_dot { parser.name_or_wildcard() } else { None };
            let selector = plain.or_else(|| parser.bracket())?;
            selectors.extend(descends.then_some(Selector::Descendants));
            selectors.push(selector);
            Some(())
        })
    }

    fn name_or_wildcard(&mut self) -> Option<Selector> {
        let name = self.expect(Expected::NAME, |parser| {
            let is_plain =
                |byte: &u8| byte.is_ascii_alphanumeric() || b"#$%+-/:^_`~".contains(byte);
            let rest = parser.rest().as_bytes();
            let len = rest.iter().take_while(|byte| is_plain(byte)).count();
            parser.at += len;
            (len > 0).then(|| Selector::Names(smallvec![Bytes::copy_from_slice(&rest[..len])]))
        });
        let selector = name.or_else(|| self.wildcard())?;
        self.counted(selector)
    }

    fn wildcard(&mut self) -> Option<Selector> {
        self.expect(Expected::WILDCARD, |parser| parser.accept("*").then_some(Selector::All))
    }

    fn bracket(&mut self) -> Option<Selector> {
        self.require("[")?;
        let name = |parser: &mut Self| parser.string().map(|(name, _)| Bytes::from(name));
        let selector = (self.expect(Expected::SLICE, Self::slice))
            .or_else(|| self.list(Self::index).map(Selector::Indexes))
            .or_else(|| self.expect(Expected::STRINGS, |it| it.list(name)).map(Selector::Names))
            .or_else(|| self.wildcard())
            .or_else(|| self.require("?").and_then(|()| self.filter()).map(Selector::Filter))?;
        self.require("]")?;
        self.counted(selector)
    }

    fn list<A: smallvec::Array>(
        &mut self,
        item: impl Fn(&mut Self) -> Option<A::Item>,
    ) -> Option<SmallVec<A>> {
        let mut items = smallvec![self.attempt(&item)?];
        while let Some(next) =
            self.attempt(|parser| parser.require(",").and_then(|()| item(parser)))
        {
            items.push(self.counted(next)?);
        }
        Some(items)
    }

    fn slice(&mut self) -> Option<Selector> {
        let start = self.index().unwrap_or(0);
        self.require(":")?;
        let end = self.index().unwrap_or(i64::MAX);
        let step = self.require(":").and_then(|()| {
            self.expect(Expected::STEP, |parser| {
                parser.integer().filter(|digits| !digits.starts_with(['-', '0']))
            })
        });
        let step = step.map_or(1, |digits| digits.parse().unwrap_or(u64::MAX));
        Some(Selector::Slice { start, end, step })
    }

    fn index(&mut self) -> Option<i64> {
        let digits = self.expect(Expected::INDEX, Self::integer)?;
        Some(digits.parse().unwrap_or(if digits.starts_with('-') { i64::MIN } else { i64::MAX }))
    }

    /// A zero that leads is the whole number.
    fn integer(&mut self) -> Option<&'a str> {
        let rest = self.rest();
        let digits = rest.strip_prefix('-').unwrap_or(rest);
        let count = if digits.starts_with('0') { 1 } else { leading_digits(digits) };
        let len = Some(rest.len() - digits.len() + count).filter(|_| count > 0)?;
        self.at += len;
        Some(&rest[..len])
    }

    fn decimal(&mut self) -> Option<Number> {
        let start = self.at;
        self.integer()?;
        let decimals = self.text[self.at..].strip_prefix('.').map_or(0, leading_digits);
        self.at += decimals + usize::from(decimals > 0);
        let text = &self.text[start..self.at];
        let float = || Some(Number::Float(text.parse::<f64>().ok()?.clamp(f64::MIN, f64::MAX)));
        text.parse().ok().map(Number::Integer).or_else(float)
    }

    /// The text, and whether it has a quote or a backslash. As in Redis, spaces at its start are dropped.
    fn string(&mut self) -> Option<(String, bool)> {
        let quote = self.rest().chars().next().filter(|quote| matches!(quote, '"' | '\''))?;
        self.at += 1;
        let (mut characters, mut text) = (self.rest().chars(), String::new());
        loop {
            match characters.next()? {
                '\\' => text.push(characters.next().filter(|next| [quote, '\\'].contains(next))?),
                end if end == quote => break,
                character => text.push(character),
            }
        }
        self.at = self.text.len() - characters.as_str().len();
        let has_escapes = text.contains(['"', '\'', '\\']);
        Some((text, has_escapes))
    }

    fn filter(&mut self) -> Option<Filter> {
        if self.nesting == MAX_NESTING {
            let text = format_args!("a path may nest filters and parentheses {MAX_NESTING} deep");
            self.limit = Some(Error::other(text));
            return None;
        }
        self.nesting += 1;
        let filter = self.alternatives();
        self.nesting -= 1;
        filter
    }

    fn alternatives(&mut self) -> Option<Filter> {
        let (mut alternatives, mut conditions) = (Vec::new(), vec![self.condition()?]);
        loop {
            if self.accept("||") {
                alternatives.push(std::mem::take(&mut conditions));
            } else if self.expect(Expected::CONJUNCTION, |parser| parser.require("&&")).is_none() {
                alternatives.push(conditions);
                return Some(Filter(alternatives));
            }
            conditions.push(self.condition()?);
        }
    }

    fn condition(&mut self) -> Option<Condition> {
        let Some(left) = self.expect(Expected::CONDITION, Self::term) else {
            self.require("(")?;
            let group = self.filter()?;
            return self.require(")").and_then(|()| self.counted(Condition::Group(group)));
        };
        let operator = self.expect(Expected::OPERATOR, |parser| {
            OPERATORS.iter().find(|(token, _)| parser.accept(token))
        });
        let Some((_, operator)) = operator else { return Some(Condition::Exists(left)) };
        let right =
            self.expect(Expected::DECIMAL | Expected::QUERY | Expected::KEYWORD, Self::term)?;
        Some(Condition::Compares(left, *operator, right))
    }

    fn term(&mut self) -> Option<Term> {
        let plain = |value| Term::Literal { value, has_escapes: false };
        let term = if self.accept("@") {
            Term::Current(self.selectors())
        } else if self.accept("$") {
            Term::Root(self.selectors())
        } else if self.accept("null") {
            plain(Node::NULL)
        } else if self.accept("true") {
            plain(Node::of_bool(true))
        } else if self.accept("false") {
            plain(Node::of_bool(false))
        } else if let Some(number) = self.decimal() {
            plain(Node::of_number(number))
        } else {
            let (text, has_escapes) = self.string()?;
            Term::Literal { value: Node::of_string(&text), has_escapes }
        };
        self.counted(term)
    }
}

fn leading_digits(text: &str) -> usize {
    text.bytes().take_while(u8::is_ascii_digit).count()
}
