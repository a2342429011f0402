//! The values of the options for trimming sorted sets. Every refusal gives the range.

use std::fmt;
use std::ops::RangeInclusive;

use bytes::Bytes;
use rutile_commands::Error;
use rutile_commands::args::Args;
use rutile_commands::families::capped::parse_rule;
use rutile_data::caps::{Rule, Side};
use rutile_data::trimming::Threshold;

use super::values::{Parsed, integer};
use super::{Config, ConfigError};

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

impl Config {
    /// Takes the words of a `zcap` line. It replaces an earlier one for the same database and pattern.
    pub(super) fn add_cap(&mut self, words: &[String]) -> Parsed<()> {
        if words.is_empty() {
            return Ok(());
        }
        let words: Vec<Bytes> = words.iter().cloned().map(Bytes::from).collect();
        let mut db = 0;
        let parsed = parse_rule(&mut Args::new("zcap", &words), 0, |word, args| match word {
            b"db" => args.int_in(0..=i32::MAX.into()).map(|number| db = number as u32),
            _ => Err(Error::SYNTAX),
        });
        let rule = parsed.map_err(|error| match error {
            Error::Reply(text) => {
                String::from_utf8_lossy(&text).trim_start_matches("ERR ").to_owned()
            }
            _ => "it is not a rule".into(),
        })?;
        self.caps.retain(|old| (old.db, &old.pattern) != (db, &rule.pattern));
        self.caps.push(Rule { db, ..rule });
        Ok(())
    }

    pub(super) fn check_caps(&self) -> Result<(), ConfigError> {
        match self.caps.iter().find(|rule| rule.db >= self.databases) {
            Some(Rule { db, .. }) => Err(ConfigError::Other(format!(
                "a `zcap` line is for database {db}, but `databases` is {}",
                self.databases
            ))),
            None => Ok(()),
        }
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
