//! A filter without its bits: how large each layer is, and which bits stand for an item.
//!
//! A filter that moves between Rutile and Redis must give the same answers, also after it has grown
//! further. So the arithmetic here is RedisBloom's, down to the rounding of its constants.

use crate::types::murmur::{murmur_32, murmur_64a};

/// The most bytes of bits in all layers together. A snapshot spells them all out, even those that are
/// zero and so take no room here.
pub const MAX_BYTES: u64 = 16 << 30;
/// Each layer halves the error rate, which a double cannot survive this often.
pub const MAX_LAYERS: usize = 1100;
/// More than the smallest error rate needs.
const MAX_HASHES: u32 = 1100;
/// The most items of one layer. It keeps their sum over all layers from overflowing.
const MAX_ITEMS: u64 = 1 << 50;

/// Each layer's error rate is this share of the one before, so that they add up to the filter's.
const TIGHTENING: f64 = 0.5;
#[allow(clippy::approx_constant, reason = "the number of hashes depends on these very digits")]
const LN_2: f64 = 0.693_147_180_559_945;
const LN_2_SQUARED: f64 = 0.480_453_013_918_201;
const WORD_BITS: u64 = 64;

bitflags::bitflags! {
    /// A new filter has `EXACT_SIZE` and `WIDE_HASH`. Those without come from early versions of RedisBloom.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Options: u32 {
        /// A new layer's size is not rounded up to a power of two.
        const EXACT_SIZE = 1;
        /// The capacity that a new layer is given is taken as the logarithm of its size.
        const CAPACITY_IS_LOG = 2;
        /// Items are hashed to 64 bits, and not to 32.
        const WIDE_HASH = 4;
        const NON_SCALING = 8;
    }
}

/// What a new filter is made from.
#[derive(Clone, Copy, Debug)]
pub struct Parameters {
    pub error_rate: f64,
    pub capacity: u64,
    /// By how much each further layer's capacity is multiplied.
    pub expansion: u32,
    pub is_scaling: bool,
}

/// Why a layer cannot be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The filter does not scale, and has reached its capacity.
    Full,
    /// The filter would exceed `MAX_BYTES`.
    TooLarge,
    /// The capacity or the error rate has come to zero.
    Impossible,
}

/// One plain Bloom filter, of the several that a scaling filter consists of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    pub capacity: u64,
    /// How many items have been added to it.
    pub items: u64,
    pub error_rate: f64,
    pub bits_per_item: f64,
    pub hashes: u32,
    pub bytes: u64,
    /// Unless this is zero, only the first `1 << log_bits` bits are used.
    pub log_bits: u8,
}

/// The two hashes from which all of an item's bits follow.
#[derive(Clone, Copy)]
pub struct ItemHash(u64, u64);

impl Layer {
    fn new(capacity: u64, error_rate: f64, options: Options) -> Result<Self, Refusal> {
        if capacity == 0 || error_rate <= 0.0 {
            return Err(Refusal::Impossible);
        }
        let bits_per_item = -error_rate.ln() / LN_2_SQUARED;
        let needed = capacity as f64 * bits_per_item;
        let power_of_two = |log: u64| match log {
            ..WORD_BITS => Ok((log as u8, 1u64 << log)),
            _ => Err(Refusal::TooLarge),
        };
        let (log_bits, bits, capacity) = if options.contains(Options::CAPACITY_IS_LOG) {
            let (log_bits, bits) = power_of_two(capacity)?;
            (log_bits, bits, (bits as f64 / bits_per_item) as u64)
        } else if options.contains(Options::EXACT_SIZE) {
            (0, (needed as u64).max(1), capacity)
        } else {
            let (log_bits, bits) = power_of_two(u64::from((needed as u64).max(1).ilog2()) + 1)?;
            let spare_items = (bits as f64 - needed).trunc() / bits_per_item;
            (log_bits, bits, capacity.saturating_add(spare_items as u64))
        };
        let (bytes, hashes) = (bits.div_ceil(WORD_BITS) * 8, hashes_for(bits_per_item) as u32);
        Ok(Self { capacity, items: 0, error_rate, bits_per_item, hashes, bytes, log_bits })
    }

    /// The bits that stand for an item, counted from the layer's first.
    pub fn bits_of(&self, ItemHash(first, step): ItemHash) -> impl Iterator<Item = u64> + use<> {
        let used_bits = if self.log_bits == 0 { self.bytes * 8 } else { 1 << self.log_bits };
        (0..u64::from(self.hashes))
            .map(move |index| first.wrapping_add(index.wrapping_mul(step)) % used_bits)
    }

    fn is_sound(&self) -> bool {
        (1..=MAX_BYTES).contains(&self.bytes)
            && u32::from(self.log_bits) <= (self.bytes * 8).ilog2()
            && self.error_rate > 0.0
            && self.error_rate < 1.0
            && self.hashes <= MAX_HASHES
            && f64::from(self.hashes) == hashes_for(self.bits_per_item)
            && self.capacity.max(self.items) <= MAX_ITEMS
    }
}

fn hashes_for(bits_per_item: f64) -> f64 {
    (LN_2 * bits_per_item).ceil()
}

/// Only the newest layer takes items. The bits of all layers are numbered as one run, oldest first.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub options: Options,
    pub expansion: u32,
    layers: Vec<Layer>,
    bytes: u64,
}

impl Shape {
    pub fn new(parameters: Parameters) -> Result<Self, Refusal> {
        let Parameters { error_rate, capacity, expansion, is_scaling } = parameters;
        let mut options = Options::EXACT_SIZE | Options::WIDE_HASH;
        options.set(Options::NON_SCALING, !is_scaling);
        let error_rate = if is_scaling { error_rate * TIGHTENING } else { error_rate };
        let mut shape = Self::without_layers(options, expansion);
        shape.push(Layer::new(capacity, error_rate, options)?).ok_or(Refusal::TooLarge)?;
        Ok(shape)
    }

    pub(super) fn without_layers(options: Options, expansion: u32) -> Self {
        Self { options, expansion, layers: Vec::new(), bytes: 0 }
    }

    /// Adds a layer, unless it contradicts itself or breaks a limit. No layer gets in by another way.
    pub(super) fn push(&mut self, layer: Layer) -> Option<()> {
        let fits = || self.layers.len() < MAX_LAYERS && self.bytes + layer.bytes <= MAX_BYTES;
        (layer.is_sound() && fits()).then(|| {
            self.bytes += layer.bytes;
            self.layers.push(layer);
        })
    }

    /// Makes sure that the newest layer has room for an item, by adding a layer if need be.
    pub(super) fn make_room(&mut self) -> Result<(), Refusal> {
        let newest = self.layers.last().ok_or(Refusal::Impossible)?;
        if newest.items < newest.capacity {
            return Ok(());
        }
        if !self.is_scaling() {
            return Err(Refusal::Full);
        }
        let capacity = newest.capacity.saturating_mul(self.expansion.into());
        let layer = Layer::new(capacity, newest.error_rate * TIGHTENING, self.options)?;
        self.push(layer).ok_or(Refusal::TooLarge)
    }

    /// Counts items as added to the newest layer. `None` if that makes too many.
    pub(super) fn count_items(&mut self, added: u64) -> Option<()> {
        let newest = self.layers.last_mut()?;
        newest.items = newest.items.checked_add(added).filter(|items| *items <= MAX_ITEMS)?;
        Some(())
    }

    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// Each layer with the offset of its first byte, the newest first.
    pub(super) fn placed_layers(&self) -> impl Iterator<Item = (u64, &Layer)> {
        self.layers.iter().rev().scan(self.bytes, |start, layer| {
            *start -= layer.bytes;
            Some((*start, layer))
        })
    }

    /// How many bytes there are from `offset` to the end of its layer. `None` beyond the last layer.
    pub fn rest_of_layer(&self, offset: u64) -> Option<u64> {
        let (start, layer) = self.placed_layers().find(|(start, _)| *start <= offset)?;
        (start + layer.bytes).checked_sub(offset).filter(|rest| *rest > 0)
    }

    /// The bytes of all layers' bits.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn items(&self) -> u64 {
        self.layers.iter().map(|layer| layer.items).sum()
    }

    pub fn capacity(&self) -> u64 {
        self.layers.iter().map(|layer| layer.capacity).sum()
    }

    pub fn is_scaling(&self) -> bool {
        !self.options.contains(Options::NON_SCALING)
    }

    pub fn hash_bits(&self) -> u32 {
        if self.options.contains(Options::WIDE_HASH) { u64::BITS } else { u32::BITS }
    }

    /// The first hash is the seed of the second.
    pub(super) fn hash(&self, item: &[u8]) -> ItemHash {
        const WIDE_SEED: u64 = 0xc6a4_a793_5bd1_e995;
        const NARROW_SEED: u32 = 0x9747_b28c;
        if self.options.contains(Options::WIDE_HASH) {
            let first = murmur_64a(item, WIDE_SEED);
            ItemHash(first, murmur_64a(item, first))
        } else {
            let first = murmur_32(item, NARROW_SEED);
            ItemHash(first.into(), murmur_32(item, first).into())
        }
    }
}
