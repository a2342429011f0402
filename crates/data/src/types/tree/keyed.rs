//! A sorted tree as a map. Each element is a key and then a value, and no key that the tree has
//! ever held is the start of another. So no separator reaches into a value, which is free to change.

use bytes::Bytes;
use rutile_txn::Result;

use super::Tree;
use super::path::Path;
use crate::keyspace::txn::Txn;

impl Tree {
    pub fn has_key(&self, txn: &mut Txn, key: &[u8]) -> Result<bool> {
        Ok(self.path_to_key(txn, key)?.1)
    }

    pub fn value_of(&self, txn: &mut Txn, key: &[u8]) -> Result<Option<Bytes>> {
        let (path, true) = self.path_to_key(txn, key)? else { return Ok(None) };
        let element = self.element(&path.leaf, path.cell_index)?.read(txn, &path.leaf)?;
        Ok(Some(element.slice(key.len()..)))
    }

    /// Adds a key or replaces its value.
    pub fn put_key(&mut self, txn: &mut Txn, key: &[u8], value: &[u8]) -> Result<()> {
        let (path, found) = self.path_to_key(txn, key)?;
        let cell = self.new_element(txn, &[key, value].concat())?;
        self.edit_leaf(txn, path, found.into(), &[cell])
    }

    /// Returns whether the key was there.
    pub fn remove_key(&mut self, txn: &mut Txn, key: &[u8]) -> Result<bool> {
        let (path, true) = self.path_to_key(txn, key)? else { return Ok(false) };
        self.edit_leaf(txn, path, 1, &[]).map(|()| true)
    }

    /// As much of the element at `index` as its leaf holds, which is enough for a short key.
    pub fn head(&self, txn: &mut Txn, index: u64) -> Result<Option<Bytes>> {
        if index >= self.len {
            return Ok(None);
        }
        let Path { leaf, cell_index, .. } = self.path_to_index(txn, index)?;
        Ok(Some(leaf.bytes().slice_ref(self.element(&leaf, cell_index)?.head)))
    }

    /// The path to where `key` is or would go, and whether it is there.
    fn path_to_key(&self, txn: &mut Txn, key: &[u8]) -> Result<(Path, bool)> {
        let (path, _) = self.path_to(txn, key)?;
        // Where a separator was cut short, a key sorts before the leaf that starts with it.
        if path.cell_index == path.leaf.cells && key.len() >= self.shape.head_bytes {
            let next = self.path_to_index(txn, path.index()?)?;
            if self.leads_to(txn, &next, key)? {
                return Ok((next, true));
            }
        }
        let found = self.leads_to(txn, &path, key)?;
        Ok((path, found))
    }

    fn leads_to(&self, txn: &mut Txn, path: &Path, key: &[u8]) -> Result<bool> {
        if path.cell_index == path.leaf.cells {
            return Ok(false);
        }
        let element = self.element(&path.leaf, path.cell_index)?;
        match element.blob {
            Some(blob) if key.starts_with(element.head) && blob.len >= key.len() as u64 => {
                Ok(blob.read(txn, 0..key.len())? == key)
            }
            _ => Ok(element.head.starts_with(key)),
        }
    }
}
