//! An account of a transaction's work, in units of about a microsecond, and the limits on it.

use std::sync::Arc;

use crate::memory::Account;
use crate::{Error, MemoryAccounts, MemoryLimits, Result};

/// How much work may pass between two checks of a command's memory. It moves about 1 MiB.
const WORK_PER_CHECK: u64 = 1000;

pub struct Meter {
    pub work: u64,
    budget_ends_at: u64,
    memory: Option<Account>,
    /// No limit can be reached until this much work is done.
    next_check_at: u64,
}

impl Default for Meter {
    fn default() -> Self {
        Self { work: 0, budget_ends_at: u64::MAX, memory: None, next_check_at: u64::MAX }
    }
}

impl Meter {
    pub fn budget_left(&self) -> Option<u64> {
        (self.budget_ends_at != u64::MAX).then(|| self.budget_ends_at.saturating_sub(self.work))
    }

    /// Limits further work, and lifts any limit on memory.
    pub fn set_budget(&mut self, budget: Option<u64>) {
        self.budget_ends_at = budget.map_or(u64::MAX, |budget| self.work.saturating_add(budget));
        self.next_check_at = self.budget_ends_at;
        self.memory = None;
    }

    /// Limits what this thread allocates from now on, and lifts any limit on work.
    pub fn limit_memory(&mut self, pool: &Arc<MemoryAccounts>, limits: MemoryLimits) {
        self.set_budget(None);
        self.memory = Some(Account::open(pool, limits));
        self.next_check_at = self.work.saturating_add(WORK_PER_CHECK);
    }

    /// Reads from the store, and charges the `bytes` of the result. What a store allocates for its
    /// caches is not the command's, and what its own threads allocate for the result is.
    pub(crate) fn fetch<T>(
        &mut self,
        read: impl FnOnce() -> rutile_kv::Result<T>,
        bytes: impl FnOnce(&T) -> usize,
    ) -> Result<T> {
        let Some(account) = &mut self.memory else { return Ok(read()?) };
        let before = rutile_alloc::thread_bytes();
        let result = read()?;
        account.baseline += rutile_alloc::thread_bytes() - before - bytes(&result) as isize;
        Ok(result)
    }

    #[inline]
    pub fn charge(&mut self, work: u64) -> Result<()> {
        self.work = self.work.saturating_add(work);
        if self.work > self.next_check_at { self.check() } else { Ok(()) }
    }

    #[cold]
    fn check(&mut self) -> Result<()> {
        self.memory.as_mut().ok_or(Error::OverBudget)?.check()?;
        self.next_check_at = self.work.saturating_add(WORK_PER_CHECK);
        Ok(())
    }
}
