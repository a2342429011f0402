//! The part of a connection's state that commands see.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use rutile_resp::Protocol;
use rutile_types::{Db, Txn, Watch};

/// A plain value, cheap to clone: the executor keeps a copy to go back to if a commit fails.
#[derive(Clone, Default)]
pub struct Session {
    pub id: u64,
    pub db: Db,
    pub protocol: Protocol,
    pub(crate) labels: Arc<Labels>,
    pub snapshot: crate::SnapshotRequest,
    pub(crate) watches: Option<Arc<BTreeMap<(Db, Bytes), Watch>>>,
}

/// What a client says about itself.
#[derive(Clone, Default)]
pub struct Labels {
    pub name: Bytes,
    pub library_name: Bytes,
    pub library_version: Bytes,
}

impl Session {
    pub fn new(id: u64) -> Self {
        Self { id, ..Self::default() }
    }

    pub fn watches(&self) -> impl Iterator<Item = &Watch> {
        self.watches.iter().flat_map(|watches| watches.values())
    }

    /// Whether no watched key has changed.
    pub fn watches_hold(&self, txn: &mut Txn) -> rutile_types::Result<bool> {
        self.watches().try_fold(true, |held, watch| Ok(held && watch.holds(txn)?))
    }

    pub fn unwatch(&mut self) {
        self.watches = None;
    }
}
