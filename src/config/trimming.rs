//! The values of the options for trimming sorted sets. Every refusal gives the range.

use std::fmt;
use std::ops::RangeInclusive;

use rutile_data::caps::Side;
use rutile_data::trimming::Threshold;

use super::values::{Parsed, integer};

#[derive(Clone, Debug)]
pub struct Trimming {
    /// 0 is off.
    pub threshold: u64,
    /// Kept as it was given, since both -1 and 1 mean the tail.
    pub direction: i8,
    pub headroom: u64,
    pub window: Option<Window>,
    pub interval_hours: u64,
    pub speed_factor: f64,
    pub round_keys: u64,
    pub reclaim_ratio: f64,
    pub reclaim_sets: u64,
}

impl Default for Trimming {
    fn default() -> Self {
        Self {
            threshold: 0,
            direction: 0,
            headroom: 1,
            window: None,
            interval_hours: 0,
            speed_factor: 0.1,
            round_keys: 10_000,
            reclaim_ratio: 1.0,
            reclaim_sets: 100_000_000,
        }
    }
}

impl Trimming {
    pub fn threshold(&self) -> Option<Threshold> {
        let side = if self.direction == 0 { Side::Head } else { Side::Tail };
        let threshold = Threshold { members: self.threshold, headroom: self.headroom, side };
        (self.threshold > 0).then_some(threshold)
    }
}

/// Hours of the day. The start is included and the end is not, and an earlier end is on the next day.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub start: i8,
    pub end: i8,
}

impl Window {
    pub fn parse(text: &str) -> Parsed<Option<Self>> {
        let hour = |text: &str, last: i8| {
            let is_plain = text.len() <= 2 && text.bytes().all(|byte| byte.is_ascii_digit());
            text.parse().ok().filter(|hour| is_plain && *hour <= last)
        };
        let hours =
            text.split_once('-').and_then(|(start, end)| hour(start, 23).zip(hour(end, 24)));
        match hours {
            Some((start, end)) if start != end => Ok(Some(Self { start, end })),
            _ if text.is_empty() => Ok(None),
            _ => Err("argument must be empty, or two different hours such as 02-04: \
                      a start from 00 to 23 and an end from 00 to 24"
                .into()),
        }
    }

    pub fn contains(self, hour: i8) -> bool {
        match self.start < self.end {
            true => (self.start..self.end).contains(&hour),
            false => !(self.end..self.start).contains(&hour),
        }
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:02}-{:02}", self.start, self.end)
    }
}

pub fn at_least(text: &str, least: u64) -> Parsed<u64> {
    integer(text, least..=i64::MAX as u64).map_err(|_| {
        format!("argument must be an integer between {least} and {} inclusive", i64::MAX)
    })
}

pub fn float_within(text: &str, range: RangeInclusive<f64>) -> Parsed<f64> {
    // `abs` takes the sign off a negative zero.
    text.parse().ok().filter(|value| range.contains(value)).map(f64::abs).ok_or_else(|| {
        format!("argument must be a number between {} and {} inclusive", range.start(), range.end())
    })
}
