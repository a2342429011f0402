//! Bloom filters, which give the same answers as RedisBloom's.
//!
//! A filter is a series of *layers*, each a plain Bloom filter. When the newest has reached its capacity,
//! a larger and stricter one is added. An item counts as present if any layer has all its bits set.
//!
//! | module | job |
//! |---|---|
//! | `shape` | the sizes of the layers, and an item's bits |
//! | `header` | the shape as bytes |
//! | `bits` | where the bits are stored |
//! | `transfer` | RDB files and DUMP payloads |

mod bits;
mod header;
mod registration;
mod shape;
#[cfg(test)]
mod tests;
mod transfer;

use std::ops::Range;

use bytes::Bytes;
use rutile_txn::Result;

use self::bits::Bits;
pub(crate) use self::registration::TYPE;
use self::shape::ItemHash;
pub use self::shape::{Layer, Parameters, Refusal, Shape};
use crate::encoding::codec::Reader;
use crate::encoding::meta::{Kind, RedisEncoding, Value};
use crate::keyspace::effects::Words;
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;

/// The most bits whose pages are fetched in one round trip.
const MAX_PREFETCHED_BITS: usize = 16 << 10;
/// Testing this many bits in the meta record counts as one unit of work.
const BITS_PER_WORK: u64 = 64;

/// Whether an item was new, or why it could not be added.
pub type Addition = std::result::Result<bool, Refusal>;

/// A key that holds a filter, or is about to. Changes count only once [`Bloom::save`] is called.
pub struct Bloom {
    entry: Entry,
    shape: Shape,
    bits: Bits,
    is_changed: bool,
    /// For the change log: the header of a filter that is new.
    first_header: Option<Bytes>,
    /// For the change log: the items that have been added.
    added: Vec<Bytes>,
}

impl Bloom {
    /// The entry's filter, or else the entry if its key is missing.
    pub fn of(txn: &Txn, entry: Entry) -> Result<std::result::Result<Self, Entry>> {
        let Some(value) = entry.value_of(Kind::BLOOM)? else { return Ok(Err(entry)) };
        let mut body = Reader(&value.body);
        let shape = Shape::decode(&mut body)?;
        let bits = Bits::open(txn, value.object, body.0, shape.bytes())?;
        Ok(Ok(Self::with(entry, shape, bits)))
    }

    /// A filter with no bit set, for a key that is missing.
    pub fn create(txn: &mut Txn, entry: Entry, shape: Shape) -> Result<Self> {
        let first_header = txn.is_logged().then(|| shape.to_header().into());
        let mut filter = Self::with(entry, shape, Bits::Inline(Vec::new()));
        filter.bits.grow(txn, filter.shape.bytes())?;
        Ok(Self { is_changed: true, first_header, ..filter })
    }

    fn with(entry: Entry, shape: Shape, bits: Bits) -> Self {
        Self { entry, shape, bits, is_changed: false, first_header: None, added: Vec::new() }
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Says of each item whether it may have been added.
    pub fn contains(&self, txn: &mut Txn, mut items: &[Bytes]) -> Result<Vec<bool>> {
        let mut answers = Vec::with_capacity(items.len());
        while !items.is_empty() {
            for (_, hash) in self.next_batch(txn, &mut items)? {
                answers.push(self.has(txn, hash)?);
            }
        }
        Ok(answers)
    }

    /// Adds items in turn. It stops after the first that finds the filter [full](Refusal::Full).
    pub fn add(&mut self, txn: &mut Txn, mut items: &[Bytes]) -> Result<Vec<Addition>> {
        let mut additions = Vec::with_capacity(items.len());
        while !items.is_empty() {
            for (item, hash) in self.next_batch(txn, &mut items)? {
                let addition = self.add_one(txn, hash)?;
                additions.push(addition);
                match addition {
                    Ok(true) if txn.is_logged() => self.added.push(item.clone()),
                    Err(Refusal::Full) => return Ok(additions),
                    _ => {}
                }
            }
        }
        Ok(additions)
    }

    /// Some of the bytes of the layers' bits. `range` must lie within the [shape's](Shape::bytes).
    pub fn read(&self, txn: &mut Txn, range: Range<u64>) -> Result<Vec<u8>> {
        let len = (range.end - range.start) as usize;
        Ok(self.bits.read(txn, range)?.unwrap_or_else(|| vec![0; len]))
    }

    /// Overwrites some of those bytes. The caller logs that, and does not also add items.
    pub fn write(&mut self, txn: &mut Txn, offset: u64, bytes: &[u8]) -> Result<()> {
        self.is_changed = true;
        self.bits.write(txn, offset, bytes)
    }

    /// Stores the changes, if there are any.
    ///
    /// A new filter is logged as its header, which a replica takes whatever its `bf-*` options say.
    pub fn save(mut self, txn: &mut Txn) -> Result<()> {
        if !self.is_changed {
            return Ok(());
        }
        let value = self.to_value(self.entry.expires_at());
        let (header, added) = (self.first_header, self.added);
        if header.is_none() && added.is_empty() {
            return self.entry.put(txn, value);
        }
        let describe = |key: &Bytes| -> Vec<Words> {
            let load = header.map(|it| vec!["BF.LOADCHUNK".into(), key.clone(), "1".into(), it]);
            let add = (!added.is_empty()).then(|| [vec!["BF.MADD".into(), key.clone()], added]);
            load.into_iter().chain(add.map(|words| words.concat())).collect()
        };
        self.entry.logged_as(txn, describe, |entry, txn| entry.put(txn, value))
    }

    fn to_value(&self, expires_at: Option<u64>) -> Value {
        let mut body = Vec::new();
        self.shape.encode(&mut body);
        let object = self.bits.encode(&mut body);
        Value {
            kind: Kind::BLOOM,
            encoding: RedisEncoding::Hashtable,
            expires_at,
            fields_expire_at: None,
            object,
            body: body.into(),
        }
    }

    /// Takes as many items as one round trip serves, hashes them, and fetches their pages.
    fn next_batch<'i>(
        &self,
        txn: &mut Txn,
        items: &mut &'i [Bytes],
    ) -> Result<Vec<(&'i Bytes, ItemHash)>> {
        let bits_per_item: u32 = self.shape.layers().iter().map(|layer| layer.hashes).sum();
        let len = (MAX_PREFETCHED_BITS / bits_per_item.max(1) as usize).clamp(1, items.len());
        let (batch, rest) = items.split_at(len);
        *items = rest;
        txn.records.charge_bytes(batch.iter().map(Bytes::len).sum())?;
        let batch = Vec::from_iter(batch.iter().map(|item| (item, self.shape.hash(item))));
        let bits = batch.iter().flat_map(|(_, hash)| self.bits_by_layer(*hash).flatten());
        self.bits.prefetch(txn, bits.take(MAX_PREFETCHED_BITS))?;
        Ok(batch)
    }

    /// An item's bits in each layer, the newest layer first.
    fn bits_by_layer(&self, hash: ItemHash) -> impl Iterator<Item: Iterator<Item = u64>> {
        let layers = self.shape.placed_layers();
        layers.map(move |(start, layer)| layer.bits_of(hash).map(move |bit| start * 8 + bit))
    }

    fn has(&self, txn: &mut Txn, hash: ItemHash) -> Result<bool> {
        let (mut is_found, mut tested) = (false, 0);
        'layers: for bits in self.bits_by_layer(hash) {
            for bit in bits {
                tested += 1;
                if !self.bits.is_set(txn, bit)? {
                    continue 'layers;
                }
            }
            is_found = true;
            break;
        }
        txn.charge(1 + tested / BITS_PER_WORK).map(|()| is_found)
    }

    fn add_one(&mut self, txn: &mut Txn, hash: ItemHash) -> Result<Addition> {
        if self.has(txn, hash)? {
            return Ok(Ok(false));
        }
        if let Err(refusal) = self.shape.make_room() {
            return Ok(Err(refusal));
        }
        self.bits.grow(txn, self.shape.bytes())?;
        if let Some((start, newest)) = self.shape.placed_layers().next() {
            txn.charge(u64::from(newest.hashes) / BITS_PER_WORK)?;
            newest.bits_of(hash).try_for_each(|bit| self.bits.set(txn, start * 8 + bit))?;
        }
        self.is_changed = true;
        Ok(self.shape.count_items(1).map(|()| true).ok_or(Refusal::TooLarge))
    }
}
