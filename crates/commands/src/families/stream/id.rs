//! The ways in which commands spell an entry's id.

use std::ops::RangeInclusive;

use rutile_data::stream::StreamId;
use rutile_resp::parse_int;

use crate::error::excerpt;
use crate::{Error, Result};

/// Redis's bound, which leading zeros and spaces can reach.
const MAX_ID_BYTES: usize = 127;
const INVALID: Error = Error::fixed("ERR Invalid stream ID specified as stream command argument");

/// The milliseconds, and the text of the sequence if there is one.
fn split(text: &[u8]) -> Result<(u64, Option<&[u8]>)> {
    if text.len() > MAX_ID_BYTES {
        return Err(INVALID);
    }
    let mut parts = excerpt(text, MAX_ID_BYTES).splitn(2, |byte| *byte == b'-');
    Ok((number(parts.next().unwrap_or_default())?, parts.next()))
}

/// As C's `strtoull` reads it, except that a plain negative number is refused.
fn number(text: &[u8]) -> Result<u64> {
    let unsigned = |digits| str::from_utf8(digits).ok()?.parse::<u64>().ok();
    let number = match (parse_int(text), text.trim_ascii_start()) {
        (Some(plain), _) => plain.try_into().ok(),
        (None, [b'-', digits @ ..]) if !digits.starts_with(b"+") => {
            unsigned(digits).map(u64::wrapping_neg)
        }
        (None, digits) => unsigned(digits),
    };
    number.ok_or(INVALID)
}

fn completed(text: &[u8], missing_sequence: u64) -> Result<StreamId> {
    let (ms, sequence) = split(text)?;
    Ok(StreamId { ms, sequence: sequence.map_or(Ok(missing_sequence), number)? })
}

/// `ms` or `ms-sequence`.
pub fn exact(text: &[u8]) -> Result<StreamId> {
    completed(text, 0)
}

pub fn all_exact(texts: &[bytes::Bytes]) -> Result<Vec<StreamId>> {
    texts.iter().map(|text| exact(text)).collect()
}

/// An id, `-` or `+`.
pub fn bound(text: &[u8], missing_sequence: u64) -> Result<StreamId> {
    match text {
        b"-" => Ok(StreamId::ZERO),
        b"+" => Ok(StreamId::MAX),
        _ => completed(text, missing_sequence),
    }
}

/// A bound, or `(` and an id that is left out.
pub fn start(text: &[u8]) -> Result<StreamId> {
    let Some(excluded) = text.strip_prefix(b"(") else { return bound(text, 0) };
    exact(excluded)?.next().ok_or(Error::fixed("ERR invalid start ID for the interval"))
}

pub fn interval(first: &[u8], last: &[u8]) -> Result<RangeInclusive<StreamId>> {
    let start = start(first)?;
    let Some(excluded) = last.strip_prefix(b"(") else { return Ok(start..=bound(last, u64::MAX)?) };
    let end = completed(excluded, u64::MAX)?.previous();
    Ok(start..=end.ok_or(Error::fixed("ERR invalid end ID for the interval"))?)
}

/// The id that XADD asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NewId {
    Automatic,
    InMillisecond(u64),
    Exact(StreamId),
}

impl NewId {
    pub fn parse(text: &[u8]) -> Result<Self> {
        if text == b"*" {
            return Ok(Self::Automatic);
        }
        match split(text)? {
            (ms, Some(b"*")) => Ok(Self::InMillisecond(ms)),
            _ => exact(text).map(Self::Exact),
        }
    }

    /// The id for a stream whose last is `last`. It may turn out not to be above that.
    pub fn after(self, last: StreamId, now_ms: u64) -> StreamId {
        match self {
            Self::Automatic => {
                StreamId { ms: now_ms, sequence: 0 }.max(last.next().unwrap_or(last))
            }
            Self::InMillisecond(ms) if ms == last.ms => {
                StreamId { ms, sequence: last.sequence.saturating_add(1) }
            }
            Self::InMillisecond(ms) => StreamId { ms, sequence: 0 },
            Self::Exact(id) => id,
        }
    }
}
