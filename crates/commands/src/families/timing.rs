//! What the commands that set or report an expiry have in common.

use super::prelude::*;

/// How a command spells a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Timing {
    pub unit_ms: i64,
    /// Counted from now, rather than from the Unix epoch.
    pub relative: bool,
}

pub const SECONDS: Timing = Timing { unit_ms: 1000, relative: true };
pub const MILLISECONDS: Timing = Timing { unit_ms: 1, relative: true };
pub const UNIX_SECONDS: Timing = Timing { unit_ms: 1000, relative: false };
pub const UNIX_MILLISECONDS: Timing = Timing { unit_ms: 1, relative: false };

impl Timing {
    pub fn of_option(word: &[u8]) -> Option<Self> {
        match word {
            b"ex" => Some(SECONDS),
            b"px" => Some(MILLISECONDS),
            b"exat" => Some(UNIX_SECONDS),
            b"pxat" => Some(UNIX_MILLISECONDS),
            _ => None,
        }
    }

    /// `amount` as Unix milliseconds, unless that overflows.
    pub fn deadline(self, amount: i64, call: &Call) -> Option<i64> {
        amount.checked_mul(self.unit_ms)?.checked_add(self.origin(call))
    }

    /// `deadline` in this unit, after adding `rounding_ms` if the unit is the second.
    pub fn amount(self, deadline: u64, rounding_ms: i64, call: &Call) -> i64 {
        let ms = (deadline as i64 - self.origin(call)).max(0);
        ms.saturating_add(rounding_ms.min(self.unit_ms - 1)) / self.unit_ms
    }

    fn origin(self, call: &Call) -> i64 {
        if self.relative { call.now_ms() } else { 0 }
    }
}

/// When a new expiry may replace the current one. No expiry counts as later than any.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Unset,
    Set,
    Later,
    Earlier,
}

impl Condition {
    pub fn of_option(word: &[u8]) -> Option<Self> {
        match word {
            b"nx" => Some(Self::Unset),
            b"xx" => Some(Self::Set),
            b"gt" => Some(Self::Later),
            b"lt" => Some(Self::Earlier),
            _ => None,
        }
    }

    pub fn allows(self, current: Option<u64>, new: i64) -> bool {
        match self {
            Self::Unset => current.is_none(),
            Self::Set => current.is_some(),
            Self::Later => current.is_some_and(|current| new > current as i64),
            Self::Earlier => current.is_none_or(|current| new < current as i64),
        }
    }
}
