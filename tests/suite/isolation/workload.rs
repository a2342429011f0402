//! Clients that make a history, with every kind of transaction that Redis has.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::history::{Key, Op, Outcome, Transaction, Value};
use super::leases::Leases;
use super::lists;
use crate::support::client::{Client, Command, words};
use crate::support::reply::Reply;
use crate::support::{in_parallel, wait_for};

const CLIENTS: usize = 12;
/// Keys are picked from a window that moves on as values are used, which keeps lists short.
const WINDOW_KEYS: u64 = 12;
const VALUES_PER_KEY: u64 = 40;
/// One append in this many swaps databases, unless a test chooses otherwise.
const SWAP_INTERVAL: u64 = 64;
const SCRIPT: &str = "local replies = {} for i, line in ipairs(ARGV) do local words = {} \
    for word in line:gmatch('%S+') do words[#words + 1] = word end \
    replies[i] = redis.call(unpack(words)) end return replies";

pub struct Workload {
    pub seed: u64,
    /// The most transactions that a client sends before it reads their replies.
    pub depth: usize,
    pub committed: AtomicU64,
    pub swap_interval: u64,
    /// The chance that an operation which has picked a list that is a whole database keeps it.
    pub database_chance: f64,
    pub leases: Leases,
    last_value: AtomicU64,
    is_over: AtomicBool,
}

pub type Addresses<'a> = &'a (dyn Fn() -> Vec<SocketAddr> + Sync);

impl Workload {
    pub fn new(seed: u64) -> Workload {
        Workload {
            seed,
            depth: 2,
            committed: 0.into(),
            swap_interval: SWAP_INTERVAL,
            database_chance: 1.0,
            leases: Leases::default(),
            last_value: 0.into(),
            is_over: false.into(),
        }
    }

    /// Runs clients for as long as `meanwhile` takes. They reconnect when their server goes.
    pub fn run(
        &self,
        addresses: Addresses,
        meanwhile: impl Fn() -> Result<()> + Sync,
    ) -> Result<Vec<Transaction>> {
        let histories = in_parallel(CLIENTS + 1, |n| {
            let result = match n {
                CLIENTS => meanwhile().map(|()| Vec::new()),
                _ => self.client(n, addresses),
            };
            self.is_over.store(true, SeqCst);
            result
        })?;
        Ok(histories.concat())
    }

    /// Waits until this many more transactions have committed.
    pub fn advance(&self, count: u64) -> Result<()> {
        let goal = self.committed.load(SeqCst) + count;
        while let seen = self.committed.load(SeqCst)
            && seen < goal
            && !self.is_over.load(SeqCst)
        {
            wait_for("a commit", || {
                Ok((self.committed.load(SeqCst) > seen || self.is_over.load(SeqCst)).then_some(()))
            })?;
        }
        Ok(())
    }

    fn client(&self, n: usize, addresses: Addresses) -> Result<Vec<Transaction>> {
        let (mut rng, mut history) =
            (SmallRng::seed_from_u64(self.seed << 8 | n as u64), Vec::new());
        while !self.is_over.load(SeqCst) {
            let all = addresses();
            let Ok(mut client) = Client::connect(all[n % all.len()]) else { continue };
            while !self.is_over.load(SeqCst) {
                if rng.random_bool(0.3) && !self.step_leases(&mut client, &mut rng)? {
                    break;
                }
                let round = match rng.random_range(0..4) {
                    0 => vec![self.watched(&mut client, &mut rng)?],
                    _ => self.pipeline(&mut client, &mut rng)?,
                };
                let count = |outcome| round.iter().filter(|it| it.outcome == outcome).count();
                self.committed.fetch_add(count(Outcome::Committed) as u64, SeqCst);
                let has_ended = count(Outcome::Unknown) > 0;
                history.extend(round);
                if has_ended {
                    break;
                }
            }
        }
        Ok(history)
    }

    fn ops(&self, rng: &mut SmallRng) -> Vec<Op> {
        let count = rng.random_range(1..=4);
        let op = |_| {
            let key =
                self.last_value.load(SeqCst) / VALUES_PER_KEY + rng.random_range(0..WINDOW_KEYS);
            let key =
                key + u64::from(lists::is_database(key) && !rng.random_bool(self.database_chance));
            match rng.random_bool(0.4) {
                true => Op::Append(key, self.last_value.fetch_add(1, SeqCst)),
                false => Op::Read(key, Vec::new()),
            }
        };
        let mut ops: Vec<_> = (0..count).map(op).collect();
        // Many transactions also read one shared list, which has left the window and seldom changes.
        let shared = self.last_value.load(SeqCst) / VALUES_PER_KEY / WINDOW_KEYS * WINDOW_KEYS;
        ops.extend(rng.random_bool(0.25).then(|| Op::Read(shared, Vec::new())));
        ops
    }

    /// Deep pipelines leave few turns for leases, and make every command slow. So they get more steps
    /// at a time, and longer lives. Returns false if the connection has ended.
    fn step_leases(&self, client: &mut Client, rng: &mut SmallRng) -> Result<bool> {
        let scale = 1 + self.depth as u64 / 20;
        (0..scale).try_fold(true, |is_open, _| Ok(is_open && self.leases.step(client, scale, rng)?))
    }

    fn commands(&self, ops: &[Op]) -> Vec<Command> {
        ops.iter().map(|op| lists::command(op, self.swap_interval)).collect()
    }

    /// A transaction that reads under WATCH, as far as its operations allow.
    fn watched(&self, client: &mut Client, rng: &mut SmallRng) -> Result<Transaction> {
        let mut ops = self.ops(rng);
        ops.sort_by_key(|op| matches!(op, Op::Append(..)));
        let (commands, began) = (self.commands(&ops), Instant::now());
        let reads = ops.iter().take_while(|op| matches!(op, Op::Read(..))).count();
        // WATCH cannot guard a database.
        let reply = match reads > 0 && are_plain(&commands[..reads]) {
            true => watching(client, keys(&ops[..reads]), commands.split_at(reads)),
            false => client.transaction(&commands),
        };
        conclude(ops, began, reply)
    }

    /// Transactions that are sent together: scripts, MULTIs and lone commands.
    fn pipeline(&self, client: &mut Client, rng: &mut SmallRng) -> Result<Vec<Transaction>> {
        let (mut planned, mut all_commands) = (Vec::new(), Vec::new());
        for _ in 0..rng.random_range(1..=self.depth) {
            let ops = self.ops(rng);
            let commands = self.commands(&ops);
            // A script cannot run a script.
            let (sent, is_bare) = if rng.random_range(0..3) == 0 && are_plain(&commands) {
                // Scripts often use keys that they have not declared.
                let declared = keys(&ops[..rng.random_range(0..=ops.len())]);
                let head = vec!["EVAL".into(), SCRIPT.into(), declared.len().to_string().into()];
                let lines = commands.iter().map(|it| it.join(&b' ')).collect();
                (vec![[head, declared, lines].concat()], false)
            } else if ops.len() > 1 {
                ([vec![words("MULTI")], commands, vec![words("EXEC")]].concat(), false)
            } else {
                (commands, true)
            };
            planned.push((ops, sent.len(), is_bare));
            all_commands.extend(sent);
        }
        let began = Instant::now();
        // If this fails, so does reading the replies that are missing.
        let _ = client.send(&all_commands);
        let conclude_one = |(ops, count, is_bare)| {
            let reply = (1..count).try_for_each(|_| client.read().map(drop));
            let reply = reply.and_then(|()| client.read());
            let wrap =
                |it: Reply| if is_bare && !it.is_error() { Reply::Array(vec![it]) } else { it };
            conclude(ops, began, reply.map(wrap))
        };
        planned.into_iter().map(conclude_one).collect()
    }
}

fn are_plain(commands: &[Command]) -> bool {
    commands.iter().all(|command| command[0] != b"EVAL")
}

fn keys(ops: &[Op]) -> Command {
    ops.iter().map(|op| format!("k{}", op.key()).into()).collect()
}

/// Fills in what a transaction has read, from a reply with an item for each operation.
fn conclude(mut ops: Vec<Op>, began: Instant, reply: Result<Reply>) -> Result<Transaction> {
    let outcome = match reply {
        Err(error) if error.to_string().starts_with("no reply") => return Err(error),
        Err(_) => Outcome::Unknown,
        Ok(Reply::NilArray) => Outcome::Aborted,
        Ok(Reply::Error(text)) if text.starts_with(b"ERR TiKV") => Outcome::Aborted,
        Ok(Reply::Array(replies)) if replies.len() == ops.len() => {
            for (op, reply) in ops.iter_mut().zip(&replies) {
                ensure!(!reply.is_error(), "{op:?} gave {reply}");
                if let Op::Read(_, read) = op {
                    *read = lists::values(reply)?;
                }
            }
            Outcome::Committed
        }
        Ok(other) => bail!("{ops:?} gave {other}"),
    };
    Ok(Transaction { ops, outcome, began, ended: Instant::now() })
}

/// Reads under WATCH, then appends in MULTI.
fn watching(
    client: &mut Client,
    keys: Command,
    (reads, appends): (&[Command], &[Command]),
) -> Result<Reply> {
    let replies = client.pipeline(&[&[[words("WATCH"), keys].concat()], reads].concat())?;
    if let Some(error) = replies.iter().find(|reply| reply.is_error()) {
        return client.call(words("UNWATCH")).map(|_| error.clone());
    }
    Ok(match client.transaction(appends)? {
        Reply::Array(appended) => Reply::Array([&replies[1..], &appended].concat()),
        other => other,
    })
}

/// Every list that the history touches, once it is over.
pub fn finals(address: SocketAddr, history: &[Transaction]) -> Result<HashMap<Key, Vec<Value>>> {
    let keys: BTreeSet<Key> = history.iter().flat_map(|it| &it.ops).map(Op::key).collect();
    let mut client = Client::connect(address)?;
    let read = |key| {
        let reply = client.call(lists::command(&Op::Read(key, Vec::new()), SWAP_INTERVAL))?;
        Ok((key, lists::values(&reply)?))
    };
    keys.into_iter().map(read).collect()
}
