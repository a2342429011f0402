//! A meeting point between a test and the calls it holds, so that neither has to sleep.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tokio::sync::watch;

/// How long a blocking wait lasts before it fails its test instead of hanging it.
const MAX_BLOCKING_WAIT: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
struct State {
    open: bool,
    reached: usize,
    passed: usize,
}

/// Holds calls until it is opened, and then stays open. Clones are the same gate.
#[derive(Clone, Debug, Default)]
pub struct Gate(watch::Sender<State>);

impl Gate {
    /// A closed gate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets held and future calls through.
    pub fn open(&self) {
        self.0.send_modify(|state| state.open = true);
    }

    /// Waits until a call has come to the gate.
    pub async fn reached(&self) {
        self.until(|state| state.reached > 0).await;
    }

    /// Opens the gate, and waits until a call has come and all that came have been served.
    pub async fn drain(&self) {
        self.open();
        self.until(|state| state.reached > 0 && state.passed == state.reached).await;
    }

    /// [`Self::reached`] for synchronous tests. Panics after a minute.
    pub fn blocking_reached(&self) {
        block_on(self.reached());
    }

    /// [`Self::drain`] for synchronous tests. Panics after a minute.
    pub fn blocking_drain(&self) {
        block_on(self.drain());
    }

    /// Runs `work` once the gate is open.
    pub(crate) async fn pass<T>(&self, work: impl Future<Output = T>) -> T {
        self.0.send_modify(|state| state.reached += 1);
        self.until(|state| state.open).await;
        let output = work.await;
        self.0.send_modify(|state| state.passed += 1);
        output
    }

    async fn until(&self, condition: impl FnMut(&State) -> bool) {
        // This fails only without a sender, and `self` is one.
        let _ = self.0.subscribe().wait_for(condition).await;
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn block_on(future: impl Future<Output = ()>) {
    let deadline = Instant::now() + MAX_BLOCKING_WAIT;
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut future = pin!(future);
    while future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
        let left = deadline.checked_duration_since(Instant::now());
        thread::park_timeout(left.expect("no call came through the gate"));
    }
}
