//! The time of day, as all clients of a cluster agree on it.
//!
//! PD's timestamps are a poor clock. They move in steps of 50 ms. A new leader starts up to five
//! seconds ahead, and stands still until real time has caught up. The local clock may be set wrongly.
//! So the time is the local monotonic clock plus an *offset*, which follows PD's clock only while
//! that is seen to run.
//!
//! The first timestamp of each step gives a *reading* of the offset. It is too low by however long
//! ago the step was taken, so the highest readings are the best. A jump gives a single reading that
//! is too high, however long the clock then stands still.
//!
//! | readings | mean that | so the offset |
//! |---|---|---|
//! | near the offset | all is well | drifts towards the second highest of them |
//! | one that is far off | PD has a new leader | stays |
//! | three far off that agree | PD's clock was set, or this machine was suspended | is set to them |
//!
//! This is a state machine: its caller brings the timestamps, and the moments at which they came.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The most by which a running clock's timestamps lag behind it: a step, taken late.
const MAX_LAG_MICROS: i64 = 200_000;

/// A clock that stands still creeps by single milliseconds when it runs out of timestamps.
const MIN_STEP_MICROS: i64 = 10_000;

/// Three changes of leader in quick succession. A clock that is further ahead is followed even
/// while it stands still, since clients that start meanwhile have nothing else to go by.
const MAX_JUMP: Duration = Duration::from_secs(15);

/// How long to watch a clock that has moved ahead, if it neither runs evenly nor stands still.
const MAX_WATCH: Duration = Duration::from_secs(1);

/// The offset drifts by at most one part in this many, which is 2 ms in a second.
const DRIFT_RATIO: i64 = 500;

/// Enough for the best ones to be within a few milliseconds, even if timestamps are asked for rarely.
const MAX_READINGS: usize = 64;

const READINGS_TO_SET: usize = 3;

/// All numbers are microseconds: PD's since the Unix epoch, and local ones since `origin`.
pub(super) struct Clock {
    origin: Instant,
    /// `None` until PD's clock has been seen to run.
    offset: Option<i64>,
    /// Where the offset is drifting, and the local time up to which it has.
    target: i64,
    drifted_until: i64,
    readings: VecDeque<i64>,
    /// The latest readings, if they were all far from the offset.
    outliers: VecDeque<i64>,
    /// PD's time at its latest step, and the local time at which that was first seen.
    step: (i64, i64),
    /// PD's latest time, and the local time at which it was last asked for.
    latest: (i64, i64),
    last_told: i64,
}

fn micros(duration: Duration) -> i64 {
    duration.as_micros() as i64
}

/// The second highest of `readings`.
fn best(readings: &VecDeque<i64>) -> Option<i64> {
    let rank = |[first, second]: [Option<i64>; 2], &reading: &i64| {
        [first.max(Some(reading)), second.max(first.min(Some(reading)))]
    };
    readings.iter().fold([None; 2], rank)[1]
}

impl Clock {
    pub fn new(origin: Instant) -> Self {
        Self {
            origin,
            offset: None,
            target: 0,
            drifted_until: 0,
            readings: VecDeque::new(),
            outliers: VecDeque::new(),
            step: (0, 0),
            latest: (0, 0),
            last_told: 0,
        }
    }

    fn local(&self, instant: Instant) -> i64 {
        micros(instant.saturating_duration_since(self.origin))
    }

    /// Takes in the milliseconds of a timestamp that PD issued between `asked` and `received`.
    pub fn observe(&mut self, physical_ms: u64, asked: Instant, received: Instant) {
        let (asked, received) = (self.local(asked), self.local(received));
        let time = physical_ms as i64 * 1000;
        self.latest = self.latest.max((time, asked));
        if time < self.step.0 + MIN_STEP_MICROS {
            return;
        }
        self.step = (time, received);
        self.drift(received);
        // A slow reply gives a low reading, but does not show that the offset is wrong.
        let (reading, highest_possible) = (time - received, time + MAX_LAG_MICROS - asked);
        match self.offset {
            Some(offset) if (reading - MAX_LAG_MICROS..=highest_possible).contains(&offset) => {
                self.outliers.clear();
                if self.readings.len() >= MAX_READINGS {
                    self.readings.pop_front();
                }
                self.readings.push_back(reading);
                self.target = best(&self.readings).unwrap_or(offset);
            }
            _ => self.take_outlier(reading),
        }
    }

    fn take_outlier(&mut self, reading: i64) {
        self.outliers.retain(|earlier| (earlier - reading).abs() <= MAX_LAG_MICROS);
        self.outliers.push_back(reading);
        if self.outliers.len() >= READINGS_TO_SET {
            let readings = std::mem::take(&mut self.outliers);
            self.set(best(&readings).unwrap_or(reading));
            self.readings = readings;
        } else if self.offset.is_some_and(|offset| offset < reading - micros(MAX_JUMP)) {
            self.set(reading - micros(MAX_JUMP));
        }
    }

    fn set(&mut self, offset: i64) {
        (self.offset, self.target) = (Some(offset), offset);
        self.readings.clear();
    }

    fn drift(&mut self, now: i64) {
        let most = (now - self.drifted_until).max(0) / DRIFT_RATIO;
        self.drifted_until += most * DRIFT_RATIO;
        if let Some(offset) = &mut self.offset {
            *offset += (self.target - *offset).clamp(-most, most);
        }
    }

    /// For how long it is worth asking for more timestamps before [telling](Self::tell) the time.
    /// It is zero unless PD's clock is ahead, and has yet to show whether it runs or stands still.
    pub fn doubt(&self) -> Duration {
        let Some(offset) = self.offset else { return MAX_JUMP };
        let is_ahead = self.outliers.back().is_some_and(|reading| *reading > offset);
        let stands_still = self.latest.1 - self.step.1 > MAX_LAG_MICROS;
        if is_ahead && !stands_still { MAX_WATCH } else { Duration::ZERO }
    }

    /// The time since the Unix epoch. It never goes back, and never runs away from a PD whose clock
    /// has stopped.
    pub fn tell(&mut self, now: Instant) -> Duration {
        let now = self.local(now);
        self.drift(now);
        let (time, asked) = self.latest;
        if self.offset.is_none() {
            self.set(time - now);
        }
        let offset = self.offset.unwrap_or_default().min(time + MAX_LAG_MICROS - asked);
        self.last_told = self.last_told.max(now + offset);
        Duration::from_micros(self.last_told as u64)
    }

    /// Roughly how long ago PD's clock showed `physical_ms`. Time in which it stood still counts.
    pub fn age(&self, physical_ms: u64, now: Instant) -> Duration {
        let age = self.step.0 - physical_ms as i64 * 1000 + self.local(now) - self.step.1;
        Duration::from_micros(age.max(0) as u64)
    }
}
