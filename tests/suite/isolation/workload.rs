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
use crate::support::client::{Client, Command, words};
use crate::support::reply::Reply;
use crate::support::{in_parallel, wait_for};

const CLIENTS: usize = 12;
/// Keys are picked from a window that moves on as values are used, which keeps lists short.
const WINDOW_KEYS: u64 = 12;
const VALUES_PER_KEY: u64 = 40;
/// Padding takes lists and strings out of their keys' records within their lifetime.
const VALUE_BYTES: usize = 128;
const SCRIPT: &str = "local replies = {} for i, line in ipairs(ARGV) do local words = {} \
    for word in line:gmatch('%S+') do words[#words + 1] = word end \
    replies[i] = redis.call(unpack(words)) end return replies";

pub struct Workload {
    pub seed: u64,
    pub committed: AtomicU64,
    last_value: AtomicU64,
    is_over: AtomicBool,
}

pub type Addresses<'a> = &'a (dyn Fn() -> Vec<SocketAddr> + Sync);

impl Workload {
    pub fn new(seed: u64) -> Workload {
        Workload { seed, committed: 0.into(), last_value: 0.into(), is_over: false.into() }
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
                let (mut ops, began) = (self.ops(&mut rng), Instant::now());
                let outcome = attempt(&mut client, &mut ops, &mut rng)?;
                history.push(Transaction { ops, outcome, began, ended: Instant::now() });
                self.committed.fetch_add((outcome == Outcome::Committed).into(), SeqCst);
                if outcome == Outcome::Unknown {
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
            match rng.random_bool(0.4) {
                true => Op::Append(key, self.last_value.fetch_add(1, SeqCst)),
                false => Op::Read(key, Vec::new()),
            }
        };
        (0..count).map(op).collect()
    }
}

/// Even keys are lists, and odd ones are strings.
fn line(op: &Op) -> String {
    match (op, op.key().is_multiple_of(2)) {
        (Op::Append(key, value), true) => format!("RPUSH k{key} {value:0VALUE_BYTES$}"),
        (Op::Append(key, value), false) => format!("APPEND k{key} {value:0VALUE_BYTES$}"),
        (Op::Read(key, _), true) => format!("LRANGE k{key} 0 -1"),
        (Op::Read(key, _), false) => format!("GET k{key}"),
    }
}

fn values(reply: &Reply) -> Result<Vec<Value>> {
    let bytes = match reply {
        Reply::Nil => Vec::new(),
        Reply::Array(items) => items.iter().map(Reply::bytes).collect::<Result<Vec<_>>>()?.concat(),
        other => other.bytes()?.to_vec(),
    };
    bytes.chunks(VALUE_BYTES).map(|digits| Ok(str::from_utf8(digits)?.parse()?)).collect()
}

/// Runs the operations as one transaction, and fills in what they read.
fn attempt(client: &mut Client, ops: &mut [Op], rng: &mut SmallRng) -> Result<Outcome> {
    let style = rng.random_range(0..4);
    if style == 0 {
        ops.sort_by_key(|op| matches!(op, Op::Append(..)));
    }
    let lines: Vec<_> = ops.iter().map(line).collect();
    let commands: Vec<_> = lines.iter().map(|line| words(line)).collect();
    let keys =
        |ops: &[Op]| Command::from_iter(ops.iter().map(|op| format!("k{}", op.key()).into()));
    let reads = ops.iter().take_while(|op| matches!(op, Op::Read(..))).count();
    let reply = match style {
        0 if reads > 0 => watching(client, keys(&ops[..reads]), commands.split_at(reads)),
        1 => {
            // Scripts often use keys that they have not declared.
            let declared = keys(&ops[..rng.random_range(0..=ops.len())]);
            let head = vec!["EVAL".into(), SCRIPT.into(), declared.len().to_string().into()];
            client.call([head, declared, lines.into_iter().map(Vec::from).collect()].concat())
        }
        _ if ops.len() > 1 => client.transaction(&commands),
        _ => client
            .call(commands.concat())
            .map(|it| if it.is_error() { it } else { Reply::Array(vec![it]) }),
    };
    let replies = match reply {
        Err(error) if error.to_string().starts_with("no reply") => return Err(error),
        Err(_) => return Ok(Outcome::Unknown),
        Ok(Reply::NilArray) => return Ok(Outcome::Aborted),
        Ok(Reply::Error(text)) if text.starts_with(b"ERR TiKV") => return Ok(Outcome::Aborted),
        Ok(Reply::Array(replies)) if replies.len() == ops.len() => replies,
        Ok(other) => bail!("{ops:?} gave {other}"),
    };
    for (op, reply) in ops.iter_mut().zip(&replies) {
        ensure!(!reply.is_error(), "{op:?} gave {reply}");
        if let Op::Read(_, read) = op {
            *read = values(reply)?;
        }
    }
    Ok(Outcome::Committed)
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
    let read = |key| Ok((key, values(&client.run(&line(&Op::Read(key, Vec::new())))?)?));
    keys.into_iter().map(read).collect()
}
