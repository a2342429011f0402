//! Pauses between attempts. They grow, are jittered so that clients fall out of step, and end in an
//! error only at the deadline.

use std::time::{Duration, Instant};

use crate::error::{Error, Failure, Reach, Result, Strain};
use crate::stats::{Counter, Counters};

const FIRST_PAUSE: Duration = Duration::from_millis(1);

/// Short enough to notice the end of an election promptly.
const MAX_FAULT_PAUSE: Duration = Duration::from_millis(250);

/// The pauses for a busy server double from the first of these up to the second.
const FIRST_BUSY_PAUSE: Duration = Duration::from_millis(20);
const MAX_BUSY_PAUSE: Duration = Duration::from_secs(2);

/// A store with a full disk hands its regions to others, if they have room. These retries take
/// about a second, which is time enough for that.
const MAX_DISK_FULL_RETRIES: u32 = 6;

/// Adds little to the time for which a dead client's locks block others.
const MAX_LOCK_PAUSE: Duration = Duration::from_millis(100);

/// The most that repeated silence multiplies the request timeout by.
const MAX_TIMEOUT_FACTOR: u32 = 8;

pub(crate) struct Backoff<'a> {
    next: Duration,
    max: Duration,
    next_when_strained: Duration,
    disk_full_retries: u32,
    timeout_factor: u32,
    deadline: Instant,
    pauses: &'a Counter,
}

impl<'a> Backoff<'a> {
    /// The first retry is immediate: most failures bring the news that corrects them.
    pub fn for_faults(counters: &'a Counters, deadline: Instant) -> Self {
        Self::new(Duration::ZERO, MAX_FAULT_PAUSE, &counters.retries, deadline)
    }

    pub fn for_locks(counters: &'a Counters, deadline: Instant) -> Self {
        Self::new(FIRST_PAUSE, MAX_LOCK_PAUSE, &counters.lock_waits, deadline)
    }

    fn new(next: Duration, max: Duration, pauses: &'a Counter, deadline: Instant) -> Self {
        Self {
            next,
            max,
            next_when_strained: FIRST_BUSY_PAUSE,
            disk_full_retries: 0,
            timeout_factor: 1,
            deadline,
            pauses,
        }
    }

    /// The timeout for the next attempt.
    pub fn stretch(&self, timeout: Duration) -> Duration {
        timeout.saturating_mul(self.timeout_factor)
    }

    /// Sleeps, and fails with `cause` if that uses up the time.
    pub async fn pause(&mut self, cause: &str) -> Result<()> {
        let longest = self.next;
        self.next = (self.next * 2).clamp(FIRST_PAUSE, self.max);
        self.sleep(jitter(longest), cause).await
    }

    async fn sleep(&self, pause: Duration, cause: &str) -> Result<()> {
        self.pauses.add(1);
        if !pause.is_zero() {
            tokio::time::sleep_until(within(pause, self.deadline).into()).await;
        }
        if Instant::now() < self.deadline { Ok(()) } else { Err(Error::Unavailable(cause.into())) }
    }

    /// Returns when it is time to try again, or fails if that is pointless.
    pub async fn absorb<E: From<Error>>(&mut self, failure: Failure<E>) -> Result<(), E> {
        let setback = match failure {
            Failure::Stop(error) => return Err(error),
            Failure::Retry(setback) => setback,
        };
        tracing::debug!(cause = setback.cause, "retrying");
        if setback.reach == Reach::Unanswered {
            self.timeout_factor = MAX_TIMEOUT_FACTOR.min(self.timeout_factor * 2);
        }
        let suggested = match setback.strain {
            None => return Ok(self.pause(&setback.cause).await?),
            Some(Strain::Busy(suggested)) => suggested.min(MAX_BUSY_PAUSE),
            Some(Strain::DiskFull) if self.disk_full_retries < MAX_DISK_FULL_RETRIES => {
                self.disk_full_retries += 1;
                Duration::ZERO
            }
            // Not as unavailable, or the caller would go on trying and hold up those who delete.
            Some(Strain::DiskFull) => return Err(Error::Rejected(setback.cause).into()),
        };
        let pause = jitter(self.next_when_strained).max(suggested);
        self.next_when_strained = MAX_BUSY_PAUSE.min(self.next_when_strained * 2);
        Ok(self.sleep(pause, &setback.cause).await?)
    }
}

fn jitter(longest: Duration) -> Duration {
    longest.mul_f64(rand::random_range(0.5..1.0))
}

/// The earlier of `deadline` and `limit` from now.
pub(crate) fn within(limit: Duration, deadline: Instant) -> Instant {
    Instant::now().checked_add(limit).map_or(deadline, |end| end.min(deadline))
}
