//! What a transaction does to a key.

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::{self, Op};

use crate::route::Item;

/// One key's part in a commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mutation {
    /// Sets a key to a value, which may be empty.
    Put(Bytes, Bytes),
    /// Removes a key, if it exists.
    Delete(Bytes),
    /// Changes nothing, but fails the commit if the key has changed, also if it is missing.
    /// [`ReadCheck`](crate::ReadCheck) says how.
    Lock(Bytes),
}

impl Mutation {
    pub(super) fn to_wire(&self) -> kvrpcpb::Mutation {
        let (op, value) = match self {
            Self::Put(_, value) => (Op::Put, value.clone()),
            Self::Delete(_) => (Op::Del, Bytes::new()),
            Self::Lock(_) => (Op::Lock, Bytes::new()),
        };
        kvrpcpb::Mutation { op: op.into(), key: self.key().clone(), value }
    }
}

impl Item for Mutation {
    fn key(&self) -> &Bytes {
        let (Self::Put(key, _) | Self::Delete(key) | Self::Lock(key)) = self;
        key
    }

    fn weight(&self) -> usize {
        match self {
            Self::Put(key, value) => key.weight() + value.len(),
            Self::Delete(key) | Self::Lock(key) => key.weight(),
        }
    }
}

/// Sorts by key, and keeps for each key its last write, or else a lock.
pub(super) fn normalize(mut mutations: Vec<Mutation>) -> Vec<Mutation> {
    mutations.sort_by(|a, b| a.key().cmp(b.key()));
    mutations.dedup_by(|later, kept| {
        let same_key = later.key() == kept.key();
        if same_key && !matches!(later, Mutation::Lock(_)) {
            std::mem::swap(later, kept);
        }
        same_key
    });
    mutations
}
