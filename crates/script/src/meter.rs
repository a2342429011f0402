//! The account of a script's time and memory, which decides when it is halted.
//!
//! Lua's instruction hook ticks it, and so does every loop of ours whose length a script chooses.
//! Work is measured by the clock, because one instruction can copy a gigabyte.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::{Abort, Server};

/// How much of a loop in Rust runs between looks at the clock. A step is a few nanoseconds.
const STEPS_PER_TICK: usize = 4096;
/// A kill takes effect once a script has run this long. Many scripts run at a time, and it is not
/// meant for the quick ones.
pub const SLOW_TIME: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// The server answered with [`Abort`].
    Server,
    Killed,
    Time,
    Memory,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub time: Duration,
    /// For Lua's heap, and again for each buffer and reply that is built from it.
    pub memory_bytes: usize,
    /// A script that runs longer is logged.
    pub warn_after: Duration,
    /// Whether a script fails if it leaves something that a later one could miss.
    pub refuses_leftovers: bool,
}

struct Account {
    limits: Limits,
    killed: Option<Arc<AtomicBool>>,
    started: Instant,
    /// Lua has been running since then.
    resumed: Instant,
    /// Work that the server has yet to be charged for, and how much of it the server would accept.
    owed: u64,
    allowance: u64,
}

#[derive(Default)]
pub struct Meter {
    /// There is none between scripts.
    account: RefCell<Option<Account>>,
    halt: Cell<Option<Halt>>,
    steps: Cell<usize>,
    memory_bytes: Cell<usize>,
    held_bytes: Cell<usize>,
}

impl Meter {
    pub fn start(&self, limits: Limits, killed: Option<Arc<AtomicBool>>, allowance: u64) {
        let now = Instant::now();
        let account = Account { limits, killed, started: now, resumed: now, owed: 0, allowance };
        self.account.replace(Some(account));
        self.halt.set(None);
        self.memory_bytes.set(limits.memory_bytes);
        self.release();
    }

    /// Charges what is owed, and tells whether the script was halted.
    pub fn finish(&self, server: &mut dyn Server) -> Result<(), Halt> {
        let owed = self.account.take().map_or(0, |account| account.owed);
        let charged = server.charge(owed).map_err(|Abort| Halt::Server);
        self.halt.take().map_or(charged, Err)
    }

    pub fn is_halted(&self) -> bool {
        self.halt.get().is_some()
    }

    /// Returns the error with which to unwind the script. The first cause counts.
    pub fn halt(&self, cause: Halt) -> mlua::Error {
        self.halt.set(self.halt.get().or(Some(cause)));
        mlua::Error::runtime("the script was halted")
    }

    pub fn check(&self) -> mlua::Result<()> {
        self.halt.get().map_or(Ok(()), |cause| Err(self.halt(cause)))
    }

    pub fn tick(&self) -> mlua::Result<()> {
        self.check()?;
        let Some(account) = &mut *self.account.borrow_mut() else { return Ok(()) };
        let now = Instant::now();
        let micros = (now - account.resumed).as_micros() as u64;
        account.resumed += Duration::from_micros(micros);
        account.owed += micros;
        let elapsed = now - account.started;
        if elapsed > account.limits.warn_after {
            account.limits.warn_after = Duration::MAX;
            tracing::warn!("a script is still running after {} ms", elapsed.as_millis());
        }
        let killed = account.killed.as_ref().filter(|_| elapsed >= SLOW_TIME);
        if killed.is_some_and(|killed| killed.load(Ordering::Relaxed)) {
            Err(self.halt(Halt::Killed))
        } else if account.owed > account.allowance {
            Err(self.halt(Halt::Server))
        } else if elapsed > account.limits.time {
            Err(self.halt(Halt::Time))
        } else {
            Ok(())
        }
    }

    pub fn step(&self, steps: usize) -> mlua::Result<()> {
        let steps = self.steps.get().saturating_add(steps);
        self.steps.set(steps % STEPS_PER_TICK);
        if steps < STEPS_PER_TICK { Ok(()) } else { self.tick() }
    }

    /// Has the server do something, for which it keeps its own account.
    pub fn delegate<T>(
        &self,
        server: &mut dyn Server,
        work: impl FnOnce(&mut dyn Server) -> Result<T, Abort>,
    ) -> mlua::Result<T> {
        self.tick()?;
        let Some(account) = &mut *self.account.borrow_mut() else {
            return Err(self.halt(Halt::Server));
        };
        // Halted beforehand, so that a script cannot outlive a panic either.
        self.halt.set(Some(Halt::Server));
        let result = server.charge(std::mem::take(&mut account.owed)).and_then(|()| work(server));
        let value = result.map_err(|Abort| self.halt(Halt::Server))?;
        self.halt.set(None);
        (account.resumed, account.allowance) = (Instant::now(), server.allowance());
        Ok(value)
    }

    /// Checks that a buffer of this size is within the limit.
    pub fn fit(&self, bytes: usize) -> mlua::Result<()> {
        if bytes > self.memory_bytes.get() { Err(self.halt(Halt::Memory)) } else { Ok(()) }
    }

    /// Adds to a buffer, within the limits.
    pub fn append(&self, buffer: &mut Vec<u8>, bytes: &[u8]) -> mlua::Result<()> {
        self.fit(buffer.len() + bytes.len())?;
        buffer.extend_from_slice(bytes);
        self.step(1 + bytes.len())
    }

    /// Counts one of many pieces that are copied out of Lua, until [`Meter::release`].
    pub fn hold(&self, bytes: usize) -> mlua::Result<()> {
        self.held_bytes.set(self.held_bytes.get().saturating_add(bytes));
        self.fit(self.held_bytes.get())?;
        self.step(bytes)
    }

    pub fn release(&self) {
        self.held_bytes.set(0);
    }
}
