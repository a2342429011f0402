//! A write load whose every legal outcome is known, for tests that stop the server under it.
//!
//! Each writer commits transactions 1, 2, 3 and so on. Transaction `n` leaves its mark in records
//! of every kind, so after a restart the writer's counter says exactly what all its other keys
//! must hold.

use std::sync::atomic::{AtomicI64, Ordering};
use std::thread;

use anyhow::{Result, anyhow, ensure};

use super::Rutile;
use crate::support::client::{Client, Command, words};
use crate::support::reply::Reply;
use crate::support::{in_parallel, wait_for};

const WRITERS: usize = 6;
const KEYS_PER_WRITER: i64 = 5;
const LOG_ENTRY_BYTES: usize = 200;

/// The last transaction that each writer knows to be committed.
#[derive(Default)]
pub struct Ledger([AtomicI64; WRITERS]);

/// From inline to several chunks long, and different in every chunk for each `n`.
fn blob(n: i64) -> String {
    format!("{n:09},").repeat([1, 500, 10, 2000][n as usize % 4])
}

fn log_entry(n: i64) -> String {
    format!("{n:0LOG_ENTRY_BYTES$}")
}

fn transaction(writer: usize, n: i64) -> [Command; 7] {
    [
        format!("INCR count:{writer}"),
        format!("SET blob:{writer} {}", blob(n)),
        format!("HSET hash:{writer} field:{n} {n}"),
        format!("APPEND log:{writer} {}", log_entry(n)),
        format!("DEL token:{writer}:{}", n - 1),
        format!("SET token:{writer}:{n} {n}"),
        "INCR total".into(),
    ]
    .map(|line| words(&line))
}

impl Ledger {
    /// Writes until every writer has committed `commits` more, then calls `stop` with the
    /// writers still at work, and returns once all their connections have ended.
    pub fn write_until(
        &self,
        server: &Rutile,
        commits: i64,
        stop: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let goals = self.0.each_ref().map(|last| last.load(Ordering::Relaxed) + commits);
        thread::scope(|scope| {
            let writers =
                scope.spawn(|| in_parallel(WRITERS, |w| self.write(w, server.connect()?)));
            let stopped = wait_for("the writers to commit", || {
                let reached = |w: usize| self.0[w].load(Ordering::Relaxed) >= goals[w];
                Ok(((0..WRITERS).all(reached) || writers.is_finished()).then_some(()))
            })
            .and_then(|()| stop())
            .and_then(|()| {
                wait_for("connections to end", || Ok(writers.is_finished().then_some(())))
            });
            if stopped.is_err() {
                // Or the writers would go on for ever.
                server.child.signal(rustix::process::Signal::KILL)?;
            }
            writers.join().map_err(|_| anyhow!("a writer panicked"))??;
            stopped
        })?;
        let is_short = |w: usize| self.0[w].load(Ordering::Relaxed) < goals[w];
        ensure!(!(0..WRITERS).any(is_short), "the server hung up early:\n{}", server.child.log()?);
        Ok(())
    }

    fn write(&self, writer: usize, mut client: Client) -> Result<()> {
        loop {
            let n = self.0[writer].load(Ordering::Relaxed) + 1;
            let Ok(reply) = client.transaction(&transaction(writer, n)) else { return Ok(()) };
            ensure!(
                reply.items()?.first() == Some(&Reply::Integer(n)),
                "transaction {n}:\n{reply}"
            );
            self.0[writer].store(n, Ordering::Relaxed);
        }
    }

    /// Checks that all acknowledged transactions are there, at most `in_doubt` more for each
    /// writer, and no part of any other.
    pub fn verify(&self, server: &Rutile, in_doubt: i64) -> Result<()> {
        let mut client = server.connect()?;
        let mut total = 0;
        for (writer, last) in self.0.iter().enumerate() {
            let n = client.run(&format!("GET count:{writer}"))?.integer()?;
            let acknowledged = last.swap(n, Ordering::Relaxed);
            ensure!(
                (acknowledged..=acknowledged + in_doubt).contains(&n),
                "writer {writer} had {acknowledged} transactions acknowledged, and {n} are there"
            );
            verify_writer(&mut client, writer, n)?;
            total += n;
        }
        expect(&mut client, "GET total", Reply::bulk(total.to_string()))?;
        expect(&mut client, "DBSIZE", Reply::Integer(WRITERS as i64 * KEYS_PER_WRITER + 1))
    }
}

fn verify_writer(client: &mut Client, writer: usize, n: i64) -> Result<()> {
    let log: String = (1..=n).map(log_entry).collect();
    expect(client, &format!("GET blob:{writer}"), Reply::bulk(blob(n)))?;
    expect(client, &format!("GET log:{writer}"), Reply::bulk(log))?;
    expect(client, &format!("HLEN hash:{writer}"), Reply::Integer(n))?;
    let values = (1..=n).map(|n| Reply::bulk(n.to_string())).collect();
    expect(client, &format!("HVALS hash:{writer}"), Reply::Array(values).sorted())?;
    let token = Reply::bulk(format!("token:{writer}:{n}"));
    expect(client, &format!("KEYS token:{writer}:*"), Reply::Array(vec![token]))
}

fn expect(client: &mut Client, line: &str, expected: Reply) -> Result<()> {
    let actual = client.run(line)?.sorted();
    ensure!(
        actual == expected,
        "a transaction is torn: {line} gave\n{actual}\nand not\n{expected}"
    );
    Ok(())
}
