//! A cursor over a command's arguments.

use std::ops::{Deref, RangeInclusive};
use std::time::Duration;

use bytes::Bytes;
use rutile_resp::parse_int;

use crate::{Error, Result, glob};

/// Longer than any command or option.
const MAX_WORD_BYTES: usize = 32;

/// An argument in lower case, for matching keywords. One too long to be a keyword is empty.
pub struct Word {
    bytes: [u8; MAX_WORD_BYTES],
    len: usize,
}

impl Word {
    pub fn new(text: &[u8]) -> Self {
        let (mut bytes, len) =
            ([0; MAX_WORD_BYTES], if text.len() > MAX_WORD_BYTES { 0 } else { text.len() });
        bytes[..len].copy_from_slice(&text[..len]);
        bytes.make_ascii_lowercase();
        Self { bytes, len }
    }
}

impl Deref for Word {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// The arguments after the name. Reading one that is missing is a syntax error.
#[derive(Clone)]
pub struct Args<'a> {
    /// The command's name, for errors.
    pub command: &'static str,
    /// The name as the client spelled it, which a few errors repeat.
    pub spelling: &'a [u8],
    rest: &'a [Bytes],
}

impl<'a> Args<'a> {
    pub fn new(command: &'static str, rest: &'a [Bytes]) -> Self {
        Self { command, spelling: command.as_bytes(), rest }
    }

    pub fn spelled(self, spelling: &'a [u8]) -> Self {
        Self { spelling, ..self }
    }

    pub fn len(&self) -> usize {
        self.rest.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn optional(&mut self) -> Option<&'a Bytes> {
        self.rest.split_off_first()
    }

    pub fn bytes(&mut self) -> Result<&'a Bytes> {
        self.optional().ok_or(Error::SYNTAX)
    }

    pub fn word(&mut self) -> Option<Word> {
        self.optional().map(|text| Word::new(text))
    }

    /// Takes the next argument if it is this keyword.
    pub fn accept(&mut self, keyword: &str) -> bool {
        let found =
            self.rest.first().is_some_and(|next| next.eq_ignore_ascii_case(keyword.as_bytes()));
        self.rest = &self.rest[usize::from(found)..];
        found
    }

    pub fn int(&mut self) -> Result<i64> {
        int(self.bytes()?)
    }

    pub fn int_in(&mut self, range: RangeInclusive<i64>) -> Result<i64> {
        Some(self.int()?).filter(|value| range.contains(value)).ok_or_else(|| {
            let (least, most) = range.into_inner();
            Error::other(format_args!(
                "value is out of range, value must between {least} and {most}"
            ))
        })
    }

    /// A count, with one error for a number that is too low and for text that is no number.
    pub fn at_least(&mut self, least: u64, error: Error) -> Result<u64> {
        let count = parse_int(self.bytes()?).and_then(|count| u64::try_from(count).ok());
        count.filter(|count| *count >= least).ok_or(error)
    }

    /// The next `count` arguments, if there are that many.
    pub fn several(&mut self, count: u64) -> Option<&'a [Bytes]> {
        self.rest.split_off(..usize::try_from(count).ok()?)
    }

    pub fn int32(&mut self) -> Result<i64> {
        self.int_in(i32::MIN.into()..=i32::MAX.into())
    }

    pub fn rest(&mut self) -> &'a [Bytes] {
        std::mem::take(&mut self.rest)
    }

    /// The remaining arguments two at a time. An odd one out is an error of arity.
    pub fn pairs(&mut self) -> Result<&'a [[Bytes; 2]]> {
        match self.rest().as_chunks() {
            (pairs, []) => Ok(pairs),
            _ => Err(Error::arity(self.command)),
        }
    }

    /// Checks that nothing is left.
    pub fn end(&self) -> Result<()> {
        if self.is_empty() { Ok(()) } else { Err(Error::SYNTAX) }
    }
}

/// Refuses a glob pattern that could cost too much.
pub fn pattern(text: &Bytes) -> Result<&Bytes> {
    glob::is_affordable(text).then_some(text).ok_or_else(|| {
        Error::other(format_args!(
            "a pattern may have {} bytes, and {} between one '*' and the next",
            glob::MAX_PATTERN_BYTES,
            glob::MAX_RUN_BYTES
        ))
    })
}

pub fn int(text: &[u8]) -> Result<i64> {
    parse_int(text).ok_or(Error::NOT_INTEGER)
}

/// Parses a timeout in milliseconds.
pub fn timeout(text: &[u8], now_ms: i64) -> Result<Duration> {
    let ms =
        parse_int(text).ok_or(Error::fixed("ERR timeout is not an integer or out of range"))?;
    checked_timeout(ms.into(), now_ms)
}

/// As in Redis, a timeout must end at a time that fits into 63 bits.
pub fn checked_timeout(ms: i128, now_ms: i64) -> Result<Duration> {
    match ms {
        ..0 => Err(Error::other("timeout is negative")),
        ms if ms > i128::from(i64::MAX - now_ms) => Err(Error::other("timeout is out of range")),
        ms => Ok(Duration::from_millis(ms as u64)),
    }
}
