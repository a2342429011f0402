//! When a scheduled pass may run, and when a new one is due.

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::config::trimming::{Trimming, Window};

const HOUR_MS: u64 = 3_600_000;

pub struct Schedule {
    window: Option<(Window, TimeZone)>,
    interval_ms: u64,
}

impl Schedule {
    pub fn of(options: &Trimming) -> Self {
        Self {
            window: options.window.map(|window| (window, TimeZone::system())),
            interval_ms: options.interval_hours.saturating_mul(HOUR_MS),
        }
    }

    /// Whether a pass that has begun may go on.
    pub fn is_open(&self, now_ms: u64) -> bool {
        match &self.window {
            Some((window, zone)) => window.contains(local(zone, now_ms).hour()),
            None => self.interval_ms > 0,
        }
    }

    /// Whether a pass is to begin, given when the last one ended.
    pub fn is_due(&self, now_ms: u64, last_end_ms: Option<u64>) -> bool {
        let has_waited = |end_ms| match &self.window {
            Some((window, zone)) if self.interval_ms == 0 => {
                last_opening(*window, zone, end_ms) < last_opening(*window, zone, now_ms)
            }
            _ => now_ms.saturating_sub(end_ms) >= self.interval_ms,
        };
        self.is_open(now_ms) && last_end_ms.is_none_or(has_waited)
    }
}

fn local(zone: &TimeZone, unix_ms: u64) -> DateTime {
    zone.to_datetime(Timestamp::from_millisecond(unix_ms as i64).unwrap_or(Timestamp::MAX))
}

/// The day on which the window had last opened at a given time.
fn last_opening(window: Window, zone: &TimeZone, unix_ms: u64) -> Date {
    local(zone, unix_ms).saturating_sub(SignedDuration::from_hours(window.start.into())).date()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_follows_the_zone_through_its_changes_of_offset() {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let schedule =
            Schedule { window: Some((Window { start: 2, end: 4 }, zone)), interval_ms: 0 };
        let starts = |from: &str| {
            let from = from.parse::<Timestamp>().unwrap().as_millisecond() as u64;
            let mut last = None;
            let mut is_due = |hour: &u64| {
                let due = schedule.is_due(from + hour * HOUR_MS, last);
                last = if due { Some(from + hour * HOUR_MS) } else { last };
                due
            };
            (0..70).filter(&mut is_due).collect::<Vec<_>>()
        };
        // The second day has no two o'clock in spring, and has it twice in autumn.
        assert_eq!(starts("2027-03-27T00:00Z"), [1, 25, 48]);
        assert_eq!(starts("2027-10-30T00:00Z"), [0, 24, 49]);
    }
}
