//! The scripts and functions that are running on workers of their own, on this front end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_script::SLOW_TIME;

use crate::args::Args;

#[derive(Clone)]
pub struct Runner {
    pub started: Instant,
    /// The request, if it called a function.
    pub function_call: Option<Vec<Bytes>>,
    killed: Arc<AtomicBool>,
}

/// There is at most one runner for each thread.
#[derive(Default)]
pub struct Running {
    runners: Mutex<Vec<Runner>>,
    stopping: AtomicBool,
}

/// A script's entry in the list of running ones, which is removed when this is dropped.
pub struct Entered<'a> {
    running: &'a Running,
    pub killed: Arc<AtomicBool>,
}

impl Running {
    pub fn enter(&self, function_call: Option<&Args>) -> Entered<'_> {
        let function_call = function_call.map(|args| {
            std::iter::once(args.command.into()).chain(args.clone().rest().to_vec()).collect()
        });
        let killed = Arc::<AtomicBool>::default();
        let runner = Runner { started: Instant::now(), function_call, killed: Arc::clone(&killed) };
        self.runners.lock().push(runner);
        killed.fetch_or(self.is_stopping(), Ordering::Relaxed);
        Entered { running: self, killed }
    }

    /// Kills the slow functions, or the slow scripts. Returns whether there were any.
    pub fn kill(&self, functions: bool) -> bool {
        let runners = self.runners.lock();
        let slow = runners.iter().filter(|runner| {
            runner.function_call.is_some() == functions && runner.started.elapsed() >= SLOW_TIME
        });
        slow.map(|runner| runner.killed.store(true, Ordering::Relaxed)).count() > 0
    }

    /// The slow function that has run the longest.
    pub fn slowest_function(&self) -> Option<Runner> {
        let runners = self.runners.lock();
        let oldest = runners.iter().find(|runner| runner.function_call.is_some());
        oldest.filter(|runner| runner.started.elapsed() >= SLOW_TIME).cloned()
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::SeqCst)
    }

    pub fn stop(&self) {
        self.stopping.store(true, Ordering::SeqCst);
        self.runners.lock().iter().for_each(|runner| runner.killed.store(true, Ordering::Relaxed));
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        self.running.runners.lock().retain(|runner| !Arc::ptr_eq(&runner.killed, &self.killed));
    }
}
