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
    pub committed: AtomicU64,
    pub swap_interval: u64,
    /// Whether some lists are whole databases.
    pub has_databases: bool,
    pub leases: Leases,
    last_value: AtomicU64,
    is_over: AtomicBool,
}

pub type Addresses<'a> = &'a (dyn Fn() -> Vec<SocketAddr> + Sync);

impl Workload {
    pub fn new(seed: u64) -> Workload {
        Workload {
            seed,
            committed: 0.into(),
            swap_interval: SWAP_INTERVAL,
            has_databases: true,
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
                if rng.random_bool(0.3) && !self.leases.step(&mut client, &mut rng)? {
                    break;
                }
                let (mut ops, began) = (self.ops(&mut rng), Instant::now());
                let outcome = attempt(&mut client, &mut ops, self.swap_interval, &mut rng)?;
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
            let key = key + u64::from(!self.has_databases && lists::is_database(key));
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
}

/// Runs the operations as one transaction, and fills in what they read.
fn attempt(
    client: &mut Client,
    ops: &mut [Op],
    swap_interval: u64,
    rng: &mut SmallRng,
) -> Result<Outcome> {
    let style = rng.random_range(0..4);
    if style == 0 {
        ops.sort_by_key(|op| matches!(op, Op::Append(..)));
    }
    let commands: Vec<_> = ops.iter().map(|op| lists::command(op, swap_interval)).collect();
    // A script cannot run a script, and WATCH cannot guard a database.
    let are_plain = |commands: &[Command]| commands.iter().all(|command| command[0] != b"EVAL");
    let keys =
        |ops: &[Op]| Command::from_iter(ops.iter().map(|op| format!("k{}", op.key()).into()));
    let reads = ops.iter().take_while(|op| matches!(op, Op::Read(..))).count();
    let reply = match style {
        0 if reads > 0 && are_plain(&commands[..reads]) => {
            watching(client, keys(&ops[..reads]), commands.split_at(reads))
        }
        1 if are_plain(&commands) => {
            // Scripts often use keys that they have not declared.
            let declared = keys(&ops[..rng.random_range(0..=ops.len())]);
            let head = vec!["EVAL".into(), SCRIPT.into(), declared.len().to_string().into()];
            client
                .call([head, declared, commands.iter().map(|it| it.join(&b' ')).collect()].concat())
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
            *read = lists::values(reply)?;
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
    let read = |key| {
        let reply = client.call(lists::command(&Op::Read(key, Vec::new()), SWAP_INTERVAL))?;
        Ok((key, lists::values(&reply)?))
    };
    keys.into_iter().map(read).collect()
}
