//! An account of a transaction's work, in units of about a microsecond, and the limits on it.

use crate::{Error, Result};

/// How much work may pass between two looks at the process's memory. It moves about 10 MiB.
const WORK_PER_LOOK: u64 = 10_000;

pub const TOO_MUCH_MEMORY: Error =
    Error::Stopped("the command needs more than 'command-memory-limit', and has changed nothing");

pub struct Meter {
    pub work: u64,
    budget_ends_at: u64,
    allowed_growth: u64,
    /// Resident bytes at the first look. Work that ends before that costs no look at all.
    first_seen: Option<u64>,
    /// The limits need no thought until this much work is done.
    next_look_at: u64,
}

impl Default for Meter {
    fn default() -> Self {
        Self {
            work: 0,
            budget_ends_at: u64::MAX,
            allowed_growth: u64::MAX,
            first_seen: None,
            next_look_at: u64::MAX,
        }
    }
}

impl Meter {
    pub fn budget_left(&self) -> Option<u64> {
        (self.budget_ends_at != u64::MAX).then(|| self.budget_ends_at.saturating_sub(self.work))
    }

    /// Replaces both limits.
    pub fn set_budget(&mut self, budget: Option<u64>) {
        let end = budget.map_or(u64::MAX, |budget| self.work.saturating_add(budget));
        *self = Self { work: self.work, budget_ends_at: end, next_look_at: end, ..Self::default() };
    }

    /// Replaces both limits. Measuring the process catches every way in which a command can gather
    /// data, at the price of counting what others allocate meanwhile.
    pub fn limit_growth(&mut self, bytes: u64) {
        self.set_budget(None);
        self.allowed_growth = bytes;
        self.next_look_at = self.work.saturating_add(WORK_PER_LOOK);
    }

    #[inline]
    pub fn charge(&mut self, work: u64) -> Result<()> {
        self.work = self.work.saturating_add(work);
        if self.work > self.next_look_at { self.look() } else { Ok(()) }
    }

    #[cold]
    fn look(&mut self) -> Result<()> {
        if self.work > self.budget_ends_at {
            return Err(Error::OverBudget);
        }
        let resident = resident_bytes();
        if resident.saturating_sub(*self.first_seen.get_or_insert(resident)) > self.allowed_growth {
            return Err(TOO_MUCH_MEMORY);
        }
        self.next_look_at = self.work.saturating_add(WORK_PER_LOOK);
        Ok(())
    }
}

/// The process's resident memory, or 0 where that cannot be told.
pub fn resident_bytes() -> u64 {
    memory_stats::memory_stats().map_or(0, |memory| memory.physical_mem as u64)
}
