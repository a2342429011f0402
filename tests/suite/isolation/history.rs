//! What clients saw of transactions that append to lists and read them.
//!
//! Every appended value is unique, so a read shows the order of all appends to its key so far.

use std::time::Instant;

pub type Key = u64;
pub type Value = u64;

#[derive(Clone, Debug)]
pub enum Op {
    Append(Key, Value),
    /// The values count only if the transaction is known to have committed.
    Read(Key, Vec<Value>),
}

impl Op {
    pub fn key(&self) -> Key {
        let (Op::Append(key, _) | Op::Read(key, _)) = self;
        *key
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Committed,
    /// The server said that it did not commit.
    Aborted,
    /// The connection ended.
    Unknown,
}

#[derive(Clone, Debug)]
pub struct Transaction {
    pub ops: Vec<Op>,
    pub outcome: Outcome,
    pub began: Instant,
    pub ended: Instant,
}

impl Transaction {
    pub fn appends(&self) -> impl Iterator<Item = (Key, Value)> {
        self.ops.iter().filter_map(|op| match op {
            Op::Append(key, value) => Some((*key, *value)),
            Op::Read(..) => None,
        })
    }
}
