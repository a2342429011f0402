//! A tree whose root has a record of its own, so that a command that does not use the tree neither
//! reads nor rewrites any of it. The meta record holds only its length.

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Error, Result};

use crate::encoding::codec::Reader;
use crate::encoding::layout::{self, Id};
use crate::keyspace::check::{UsedRecords, ensure};
use crate::keyspace::txn::Txn;
use crate::types::tree::{Shape, Tree};

/// A tree numbers its pages from 1.
const HEADER_PAGE: u64 = 0;

pub struct DetachedTree {
    shape: Shape,
    owner: Id,
    /// An empty tree has no record.
    stored_len: u64,
    tree: Option<Tree>,
    changed: bool,
}

impl DetachedTree {
    pub fn new(number: u8, owner: Id, stored_len: u64) -> Self {
        let shape = Shape::SORTED.numbered(number.into());
        Self { shape, owner, stored_len, tree: None, changed: false }
    }

    pub fn len(&self) -> u64 {
        self.tree.as_ref().map_or(self.stored_len, Tree::len)
    }

    pub fn read(&mut self, txn: &mut Txn) -> Result<&Tree> {
        Ok(self.load(txn)?)
    }

    pub fn edit(&mut self, txn: &mut Txn) -> Result<&mut Tree> {
        self.changed = true;
        self.load(txn)
    }

    pub fn is_changed(&self) -> bool {
        self.changed
    }

    pub fn save(&self, txn: &mut Txn) -> Result<()> {
        let Some(tree) = self.tree.as_ref().filter(|_| self.changed) else { return Ok(()) };
        let mut header = Vec::new();
        tree.encode(&mut header);
        match tree.len() {
            0 => txn.records.delete(self.key(), header.len()),
            _ => txn.records.put(self.key(), header),
        }
    }

    pub fn audit(
        &mut self,
        txn: &mut Txn,
        used: &mut UsedRecords,
        visit: &mut dyn FnMut(&Bytes) -> Result<()>,
    ) -> Result<()> {
        if self.stored_len > 0 {
            used.add_record(&self.key());
        }
        self.load(txn)?.audit(txn, used, visit)?;
        ensure(self.len() == self.stored_len, "a tree's length differs from its key's")
    }

    fn load(&mut self, txn: &mut Txn) -> Result<&mut Tree> {
        let tree = match self.tree.take() {
            Some(tree) => tree,
            None if self.stored_len == 0 => Tree::new(self.shape, Some(self.owner)),
            None => {
                let header = txn.records.get(&self.key())?;
                let header = header.ok_or(Error::Corrupt("the root of a tree is missing"))?;
                Tree::decode(self.shape, Some(self.owner), &header, &mut Reader(&header))?
            }
        };
        Ok(self.tree.insert(tree))
    }

    fn key(&self) -> Key {
        layout::page(self.owner, self.shape.number, HEADER_PAGE)
    }
}
