//! Lua 5.1's patterns, matched by backtracking that ticks the meter and has a bounded depth.

use std::ops::Range;

use mlua::{Result, Value};

use crate::native::Call;
use crate::source::until_zero;

const MAX_CAPTURES: usize = 32;
/// Each capture and each repetition in a pattern takes a level.
const MAX_DEPTH: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Extent {
    Open,
    Until(usize),
    /// `()`, which captures where it is.
    Position,
}

pub struct Matcher<'a> {
    call: &'a Call<'a>,
    text: &'a [u8],
    pattern: &'a [u8],
    pub is_anchored: bool,
    /// Where each starts, and how far it goes.
    captures: Vec<(usize, Extent)>,
}

impl<'a> Matcher<'a> {
    /// Unless it `may_anchor`, a `^` at the start is an ordinary character.
    pub fn new(call: &'a Call<'a>, text: &'a [u8], pattern: &'a [u8], may_anchor: bool) -> Self {
        let is_anchored = may_anchor && pattern.starts_with(b"^");
        let pattern = &until_zero(pattern)[usize::from(is_anchored)..];
        Self { call, text, pattern, is_anchored, captures: Vec::new() }
    }

    /// The first match that starts at `from` or later.
    pub fn search(&mut self, from: usize) -> Result<Option<Range<usize>>> {
        let tries = if self.is_anchored { 1 } else { usize::MAX };
        for start in (from..=self.text.len()).take(tries) {
            self.captures.clear();
            if let Some(end) = self.matches(start, self.pattern, 0)? {
                return Ok(Some(start..end));
            }
        }
        Ok(None)
    }

    pub fn capture_count(&self) -> usize {
        self.captures.len()
    }

    /// A capture of the last match. Without any, the first is the whole match.
    pub fn capture(&self, index: usize, whole: &Range<usize>) -> Result<Capture<'a>> {
        match self.captures.get(index) {
            None if index == 0 => Ok(Capture::Text(&self.text[whole.clone()])),
            None => Err(self.call.error("invalid capture index")),
            Some((_, Extent::Open)) => Err(self.call.error("unfinished capture")),
            Some((start, Extent::Position)) => Ok(Capture::Position(start + 1)),
            Some((start, Extent::Until(end))) => Ok(Capture::Text(&self.text[*start..*end])),
        }
    }

    pub fn push_captures(
        &self,
        count: usize,
        whole: &Range<usize>,
        values: &mut Vec<Value>,
    ) -> Result<()> {
        for index in 0..count {
            values.push(match self.capture(index, whole)? {
                Capture::Text(text) => self.call.string(text)?,
                Capture::Position(position) => Value::Number(position as f64),
            });
        }
        Ok(())
    }

    /// Where a match of all of `pattern` that starts `at` ends.
    fn matches(
        &mut self,
        mut at: usize,
        mut pattern: &[u8],
        depth: usize,
    ) -> Result<Option<usize>> {
        if depth > MAX_DEPTH {
            return Err(self.call.error("pattern too complex"));
        }
        loop {
            self.call.meter().step(1)?;
            let (next, rest) = match pattern {
                [] => return Ok(Some(at)),
                [b'$'] => return Ok((at == self.text.len()).then_some(at)),
                [b'(', b')', rest @ ..] => return self.open(at, Extent::Position, rest, depth),
                [b'(', rest @ ..] => return self.open(at, Extent::Open, rest, depth),
                [b')', rest @ ..] => return self.close(at, rest, depth),
                [b'%', b'b', open, close, rest @ ..] => (self.balanced(at, *open, *close)?, rest),
                [b'%', b'b', ..] => return Err(self.call.error("unbalanced pattern")),
                [b'%', b'f', rest @ ..] => self.frontier(at, rest)?,
                [b'%', digit @ b'0'..=b'9', rest @ ..] => (self.repeated(at, *digit)?, rest),
                _ => match self.split_class(pattern)? {
                    (class, [kind @ (b'?' | b'*' | b'+' | b'-'), rest @ ..]) => {
                        return self.repetition(at, class, *kind, rest, depth);
                    }
                    (class, rest) => (self.accepts(class, at)?.then_some(at + 1), rest),
                },
            };
            let Some(next) = next else { return Ok(None) };
            (at, pattern) = (next, rest);
        }
    }

    fn repetition(
        &mut self,
        at: usize,
        class: &[u8],
        kind: u8,
        rest: &[u8],
        depth: usize,
    ) -> Result<Option<usize>> {
        let (most, mut end) = (if kind == b'?' { at + 1 } else { usize::MAX }, at);
        loop {
            if kind == b'-'
                && let found @ Some(_) = self.matches(end, rest, depth + 1)?
            {
                return Ok(found);
            }
            if end == most || !self.accepts(class, end)? {
                break;
            }
            end += 1;
        }
        if kind != b'-' {
            for end in (at + usize::from(kind == b'+')..=end).rev() {
                if let found @ Some(_) = self.matches(end, rest, depth + 1)? {
                    return Ok(found);
                }
            }
        }
        Ok(None)
    }

    fn open(
        &mut self,
        at: usize,
        kind: Extent,
        rest: &[u8],
        depth: usize,
    ) -> Result<Option<usize>> {
        if self.captures.len() == MAX_CAPTURES {
            return Err(self.call.error("too many captures"));
        }
        self.captures.push((at, kind));
        let found = self.matches(at, rest, depth + 1)?;
        if found.is_none() {
            self.captures.pop();
        }
        Ok(found)
    }

    fn close(&mut self, at: usize, rest: &[u8], depth: usize) -> Result<Option<usize>> {
        let index = self.captures.iter().rposition(|(_, extent)| *extent == Extent::Open);
        let index = index.ok_or_else(|| self.call.error("invalid pattern capture"))?;
        self.captures[index].1 = Extent::Until(at);
        let found = self.matches(at, rest, depth + 1)?;
        if found.is_none() {
            self.captures[index].1 = Extent::Open;
        }
        Ok(found)
    }

    fn balanced(&self, at: usize, open: u8, close: u8) -> Result<Option<usize>> {
        if self.text.get(at) != Some(&open) {
            return Ok(None);
        }
        let mut unclosed = 1usize;
        for (index, byte) in self.text.iter().enumerate().skip(at + 1) {
            self.call.meter().step(1)?;
            unclosed =
                if *byte == close { unclosed - 1 } else { unclosed + usize::from(*byte == open) };
            if unclosed == 0 {
                return Ok(Some(index + 1));
            }
        }
        Ok(None)
    }

    fn frontier<'p>(&self, at: usize, pattern: &'p [u8]) -> Result<(Option<usize>, &'p [u8])> {
        if !pattern.starts_with(b"[") {
            return Err(self.call.error("missing '[' after '%f' in pattern"));
        }
        let (set, rest) = self.split_class(pattern)?;
        let has = |index: usize| in_class(set, self.text.get(index).copied().unwrap_or(0));
        Ok(((!has(at.wrapping_sub(1)) && has(at)).then_some(at), rest))
    }

    /// Matches the text of an earlier capture.
    fn repeated(&self, at: usize, digit: u8) -> Result<Option<usize>> {
        match self.captures.get(usize::from(digit).wrapping_sub(b'1'.into())) {
            None | Some((_, Extent::Open)) => Err(self.call.error("invalid capture index")),
            Some((_, Extent::Position)) => Ok(None),
            Some((start, Extent::Until(end))) => {
                self.call.meter().step(end - start)?;
                let earlier = &self.text[*start..*end];
                Ok(self.text[at..].starts_with(earlier).then_some(at + earlier.len()))
            }
        }
    }

    /// Splits off the item at the start of the pattern, which stands for one character.
    fn split_class<'p>(&self, pattern: &'p [u8]) -> Result<(&'p [u8], &'p [u8])> {
        let len = match pattern {
            [b'%'] => return Err(self.call.error("malformed pattern (ends with '%')")),
            [b'%', ..] => 2,
            [b'[', inside @ ..] => {
                // The first character of a set belongs to it, even if it is a bracket.
                let mut rest = inside.strip_prefix(b"^").unwrap_or(inside);
                loop {
                    rest = match rest {
                        [] => return Err(self.call.error("malformed pattern (missing ']')")),
                        [b'%', _, rest @ ..] | [_, rest @ ..] => rest,
                    };
                    if rest.starts_with(b"]") {
                        break pattern.len() - rest.len() + 1;
                    }
                }
            }
            _ => 1,
        };
        self.call.meter().step(len)?;
        Ok(pattern.split_at(len))
    }

    fn accepts(&self, class: &[u8], at: usize) -> Result<bool> {
        self.call.meter().step(class.len())?;
        Ok(self.text.get(at).is_some_and(|byte| in_class(class, *byte)))
    }
}

pub enum Capture<'a> {
    Text(&'a [u8]),
    Position(usize),
}

fn in_class(class: &[u8], byte: u8) -> bool {
    match class {
        [b'.'] => true,
        [b'%', letter] => in_named_class(*letter, byte),
        [b'[', b'^', set @ .., b']'] => !in_set(set, byte),
        [b'[', set @ .., b']'] => in_set(set, byte),
        literal => literal == [byte],
    }
}

fn in_set(mut set: &[u8], byte: u8) -> bool {
    loop {
        let (found, rest) = match set {
            [] => return false,
            [b'%', letter, rest @ ..] => (in_named_class(*letter, byte), rest),
            [low, b'-', high, rest @ ..] => ((*low..=*high).contains(&byte), rest),
            [literal, rest @ ..] => (*literal == byte, rest),
        };
        if found {
            return true;
        }
        set = rest;
    }
}

/// An upper-case letter names the complement.
fn in_named_class(letter: u8, byte: u8) -> bool {
    let found = match letter.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => matches!(byte, b' ' | b'\t'..=b'\r'),
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return letter == byte,
    };
    found != letter.is_ascii_uppercase()
}
