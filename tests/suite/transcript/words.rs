//! The words of a transcript's command line.
//!
//! A word is one or more pieces joined by `+`. Only a bare piece has its `{variables}` filled
//! in, and only a bare word can be syntax, so quoting makes any bytes literal.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use crate::support::client::Command;

pub type Variables = HashMap<String, Vec<u8>>;

#[derive(Clone)]
pub struct Word {
    literal: Vec<u8>,
    /// A bare piece runs to the end of the word, so there is at most one.
    bare: String,
    is_all_bare: bool,
}

impl Word {
    pub fn bare(&self) -> Option<&str> {
        self.is_all_bare.then_some(&self.bare)
    }

    pub fn is(&self, syntax: &str) -> bool {
        self.bare() == Some(syntax)
    }

    pub fn number(&self) -> Result<usize> {
        self.bare().and_then(|text| text.parse().ok()).context("expected a number")
    }

    pub fn expand(&self, variables: &Variables) -> Result<Vec<u8>> {
        let mut bytes = self.literal.clone();
        let mut rest = self.bare.as_str();
        while let Some((before, after)) = rest.split_once('{') {
            let (name, after) = after.split_once('}').context("a { is not closed")?;
            bytes.extend_from_slice(before.as_bytes());
            bytes.extend(value_of(name, variables)?);
            rest = after;
        }
        bytes.extend_from_slice(rest.as_bytes());
        Ok(bytes)
    }
}

/// `name`, or `name+offset` or `name-offset` if it holds a number.
fn value_of(expression: &str, variables: &Variables) -> Result<Vec<u8>> {
    let (name, offset) =
        expression.split_at(expression.find(['+', '-']).unwrap_or(expression.len()));
    let value = variables.get(name).with_context(|| format!("no variable {{{name}}}"))?;
    if offset.is_empty() {
        return Ok(value.clone());
    }
    Ok((str::from_utf8(value)?.parse::<i64>()? + offset.parse::<i64>()?).to_string().into())
}

/// Builds a command. `@each N` repeats the words after it, with `{i}` counting from 1 to N.
pub fn expand(words: &[Word], variables: &Variables) -> Result<Command> {
    let each = words.iter().position(|word| word.is("@each")).unwrap_or(words.len());
    let mut command =
        words[..each].iter().map(|word| word.expand(variables)).collect::<Result<Command>>()?;
    if let [_, count, repeated @ ..] = &words[each..] {
        let mut variables = variables.clone();
        for i in 1..=count.number()? {
            variables.insert("i".into(), i.to_string().into());
            command.extend(expand(repeated, &variables)?);
        }
    }
    Ok(command)
}

pub fn split(line: &str) -> Result<Vec<Word>> {
    let mut words = Vec::new();
    let mut rest = line.trim_start();
    while !rest.is_empty() {
        words.push(take_word(&mut rest)?);
        rest = rest.trim_start();
    }
    Ok(words)
}

fn take_word(rest: &mut &str) -> Result<Word> {
    let mut word = Word { literal: Vec::new(), bare: String::new(), is_all_bare: true };
    while let Some(piece) = take_literal(rest)? {
        word.is_all_bare = false;
        let times = if eat(rest, "*") { take_number(rest)? } else { 1 };
        word.literal.extend(piece.repeat(times));
        if !eat(rest, "+") {
            ensure!(rest.is_empty() || rest.starts_with(' '), "expected a space before {rest}");
            return Ok(word);
        }
    }
    word.bare = take_while(rest, |c| c != ' ').into();
    Ok(word)
}

fn take_literal(rest: &mut &str) -> Result<Option<Vec<u8>>> {
    let (piece, end) = if eat(rest, "\"") {
        (take_escaped(rest)?, "\"")
    } else if eat(rest, "'") {
        (take_while(rest, |c| c != '\'').into(), "'")
    } else if eat(rest, "@noise(") {
        (noise(take_number(rest)?), ")")
    } else {
        return Ok(None);
    };
    ensure!(eat(rest, end), "a closing {end} is missing");
    Ok(Some(piece))
}

fn take_escaped(rest: &mut &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        bytes.extend_from_slice(take_while(rest, |c| c != '"' && c != '\\').as_bytes());
        if !eat(rest, "\\") {
            return Ok(bytes);
        }
        let (byte, length) = match rest.as_bytes() {
            [b'n', ..] => (b'\n', 1),
            [b'r', ..] => (b'\r', 1),
            [b't', ..] => (b'\t', 1),
            [byte @ (b'"' | b'\\'), ..] => (*byte, 1),
            [b'x', high, low, ..] => (u8::from_str_radix(str::from_utf8(&[*high, *low])?, 16)?, 3),
            _ => bail!("unknown escape at \\{rest}"),
        };
        bytes.push(byte);
        *rest = &rest[length..];
    }
}

/// Bytes with no pattern, so that a misplaced chunk shows. Recorded digests depend on them, so
/// they come from a fixed formula rather than from a crate that may change its stream.
fn noise(length: usize) -> Vec<u8> {
    let mut state = length as u64;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    (0..length).map(next).collect()
}

fn eat(rest: &mut &str, prefix: &str) -> bool {
    rest.strip_prefix(prefix).map(|after| *rest = after).is_some()
}

fn take_while<'a>(rest: &mut &'a str, keep: impl Fn(char) -> bool) -> &'a str {
    let (taken, after) = rest.split_at(rest.find(|c| !keep(c)).unwrap_or(rest.len()));
    *rest = after;
    taken
}

fn take_number(rest: &mut &str) -> Result<usize> {
    take_while(rest, |c| c.is_ascii_digit()).parse().context("expected a number")
}
