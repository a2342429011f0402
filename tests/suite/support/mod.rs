//! What every kind of test needs: a client, and servers to aim it at.

pub mod backend;
pub mod child;
pub mod client;
pub mod planted;
pub mod redis;
pub mod reply;
pub mod text;
pub mod tikv;

use std::env;
use std::net::TcpListener;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use libtest_mimic::Trial;

/// How long anything may take before it counts as hung. It is no claim about speed, so it is
/// generous enough for an unoptimised build on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// [`PATIENCE`], or five times that in a long run. In its histories a swap makes a thousand round trips in
/// each of its attempts, while parts of the cluster are down.
pub fn patience() -> Duration {
    static IS_LONG_RUN: LazyLock<bool> =
        LazyLock::new(|| env::var_os("TRANSACTIONS").is_some() || scaled(0, 1) == 1);
    if *IS_LONG_RUN { 5 * PATIENCE } else { PATIENCE }
}

/// A named test whose error is shown with all its causes.
pub fn trial(name: impl Into<String>, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || test().map_err(|error| format!("{error:#}").into()))
}

/// Whether `RECORD=1` asks for expected texts to be rewritten.
pub fn is_recording() -> bool {
    std::env::var_os("RECORD").is_some_and(|value| value == "1")
}

/// Polls until `probe` finds something. `what` completes the sentence "gave up waiting for".
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + patience();
    loop {
        if let Some(found) = probe()? {
            return Ok(found);
        }
        ensure!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Runs `work(0)` to `work(count - 1)`, each on a thread of its own, and collects the results.
pub fn in_parallel<T: Send>(
    count: usize,
    work: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|n| scope.spawn(move || work(n))).collect();
        threads.into_iter().map(|t| t.join().map_err(|_| anyhow!("a client panicked"))?).collect()
    })
}

/// The value of an environment variable, if it is set.
pub fn number_in(name: &str) -> Result<Option<u64>> {
    let value = env::var(name).ok().map(|text| text.parse());
    value.transpose().with_context(|| format!("{name} must be a number"))
}

/// `SEED` is the first seed and `SEEDS` how many to run.
pub fn seeds(default_count: u64) -> Result<Range<u64>> {
    let (first, count) = (number_in("SEED")?, number_in("SEEDS")?);
    let count = count.unwrap_or(if first.is_some() { 1 } else { default_count });
    let first = first.unwrap_or(1);
    Ok(first..first.saturating_add(count))
}

/// The number of write workers that `WORKERS` asks for. Without it, servers choose their own.
pub fn workers() -> Option<&'static str> {
    static WORKERS: LazyLock<Option<String>> = LazyLock::new(|| env::var("WORKERS").ok());
    WORKERS.as_deref().filter(|count| !count.is_empty())
}

/// A server's options, with `--workers` as `WORKERS` says unless the test has its own need.
pub fn with_workers<'a>(options: &[&'a str]) -> Vec<&'a str> {
    let mut options = options.to_vec();
    if let Some(count) = workers()
        && !options.contains(&"--workers")
    {
        options.extend(["--workers", count]);
    }
    options
}

/// The size of a test: `full` if `FULL=1` is set, and otherwise one that keeps the suite quick.
pub fn scaled(quick: usize, full: usize) -> usize {
    if env::var_os("FULL").is_some_and(|value| value == "1") { full } else { quick }
}

/// A port for a server to bind later. It lies below those that the system picks for port 0 and for
/// outgoing connections, so nothing takes it meanwhile.
pub fn free_port() -> Result<u16> {
    const PORTS: Range<u32> = 10_000..32_000;
    static NEXT: LazyLock<AtomicU32> =
        LazyLock::new(|| AtomicU32::new(rand::random::<u16>().into()));
    let next = |_| (PORTS.start + NEXT.fetch_add(1, Relaxed) % PORTS.len() as u32) as u16;
    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    PORTS.map(next).find(is_free).context("no port is free")
}
