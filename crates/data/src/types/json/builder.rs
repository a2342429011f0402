//! Encodes a value as a parser meets its parts, with no tree in between.

use indexmap::IndexMap;
use rutile_kv::Key;

use super::node::{Collection, Node, View};
use super::number::{Number, Packing};
use crate::encoding::codec::{Put, Reader};

#[derive(Default)]
pub struct Builder(Vec<u8>);

/// An array or an object whose members are being added.
pub struct Open {
    start: usize,
    pub len: u64,
    pub packing: Packing,
}

impl Open {
    /// Counts an element that has been added to an array. `number` is its value, if it is one.
    pub fn count_element(&mut self, number: Option<Number>) {
        self.packing = self.packing.with(self.len, number);
        self.len += 1;
    }
}

impl Builder {
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    pub fn add(&mut self, scalar: View) {
        scalar.write(&mut self.0);
    }

    /// Starts a member of an object. Its value comes next.
    pub fn name(&mut self, object: &mut Open, name: &str) {
        object.len += 1;
        self.0.sized(name.as_bytes());
    }

    pub fn open(&self) -> Open {
        Open { start: self.0.len(), len: 0, packing: Packing::Mixed }
    }

    pub fn close_array(&mut self, array: Open) {
        self.close(Collection::Array(array.packing), array.start, array.len);
    }

    /// A name that is repeated keeps its first place and its last value.
    pub fn close_object(&mut self, Open { start, mut len, .. }: Open) {
        if len > 1 {
            let hasher = foldhash::fast::RandomState::default();
            let mut distinct = IndexMap::with_capacity_and_hasher(len as usize, hasher);
            let mut reader = Reader(&self.0[start..]);
            distinct
                .extend(std::iter::from_fn(|| Collection::Object.read_member(&mut reader).ok()));
            if (distinct.len() as u64) < len {
                len = distinct.len() as u64;
                let mut members = Vec::new();
                for (name, value) in distinct {
                    Collection::Object.write_member(name, value, &mut members);
                }
                self.0.truncate(start);
                self.0.append(&mut members);
            }
        }
        self.close(Collection::Object, start, len);
    }

    fn close(&mut self, collection: Collection, start: usize, len: u64) {
        let (mut header, end) = (Key::new(), self.0.len());
        collection.write_header(len, end - start, &mut header);
        self.0.raw(&header);
        self.0.copy_within(start..end, start + header.len());
        self.0[start..][..header.len()].copy_from_slice(&header);
    }

    /// Exactly one value must have been added.
    pub fn finish(self) -> Node {
        Node(self.0.into())
    }
}
