//! Bloom filters in RedisBloom's serialization.
//!
//! That is the number of items and of layers; from version 2 on the options; and from version 4 on the
//! expansion. Each layer is then its capacity, error rate, hashes, bits for an item, bits and `log_bits`;
//! its bytes as one string; and its number of items.

use std::ops::Range;
use std::sync::Arc;

use rutile_rdb::ModulePart::{self, Chunk, Double, End, EndOfString, Unsigned, Version};
use rutile_rdb::{Head, Part};
use rutile_txn::{Error, Result};

use super::Bloom;
use super::bits::Bits;
use super::shape::{Layer, Options, Shape};
use crate::keyspace::entry::Entry;
use crate::keyspace::serialization::{Out, Piece, TransferResult};
use crate::keyspace::txn::Txn;

const FIRST_VERSION_WITH_OPTIONS: u16 = 2;
const FIRST_VERSION_WITH_EXPANSION: u16 = 4;
const WRITTEN_VERSION: u16 = 4;
/// What a filter from before [`FIRST_VERSION_WITH_EXPANSION`] grows by.
const EARLY_EXPANSION: u64 = 2;
/// How many numbers come before a layer's bytes.
const LAYER_NUMBERS: usize = 6;
/// How much of a layer is dumped at a time.
const PIECE_BYTES: u64 = 1 << 20;

const MALFORMED: Error = Error::Malformed("a Bloom filter is malformed");
const UNSOUND: Error = Error::Malformed("a Bloom filter's layer is malformed or too large");

impl Bloom {
    pub(super) fn write_out(
        &self,
        txn: &mut Txn,
        name: &[u8],
        out: &mut Out,
    ) -> TransferResult<()> {
        let (shape, mut start) = (&self.shape, 0);
        out.begin(name, Head::Module { kind: rutile_rdb::Kind::Bloom, version: WRITTEN_VERSION })?;
        out.module_unsigned(shape.items())?;
        out.module_unsigned(shape.layers().len() as u64)?;
        out.module_unsigned(shape.options.bits().into())?;
        out.module_unsigned(shape.expansion.into())?;
        for layer in shape.layers() {
            out.module_unsigned(layer.capacity)?;
            out.module_double(layer.error_rate)?;
            out.module_unsigned(layer.hashes.into())?;
            out.module_double(layer.bits_per_item)?;
            out.module_unsigned(layer.bytes * 8)?;
            out.module_unsigned(layer.log_bits.into())?;
            self.write_bytes(txn, start..start + layer.bytes, out)?;
            out.module_unsigned(layer.items)?;
            start += layer.bytes;
        }
        Ok(out.end_module()?)
    }

    /// A large layer is compressed wherever that helps, even in a payload: one that is nearly empty
    /// takes little room here, and gigabytes otherwise.
    fn write_bytes(&self, txn: &mut Txn, range: Range<u64>, out: &mut Out) -> TransferResult<()> {
        let bytes = range.end - range.start;
        if bytes <= PIECE_BYTES {
            return Ok(out.module_string(&self.read(txn, range)?)?);
        }
        let starts = range.clone().step_by(PIECE_BYTES as usize);
        let pieces = starts.map(|start| start..range.end.min(start + PIECE_BYTES));
        let packed_zeros = Out::pack(&vec![0; PIECE_BYTES as usize]);
        let pack = |txn: &mut Txn, piece: Range<u64>| -> Result<Vec<u8>> {
            Ok(match (self.bits.read(txn, piece.clone())?, piece.end - piece.start) {
                (Some(bytes), _) => Out::pack(&bytes),
                (None, PIECE_BYTES) => packed_zeros.clone(),
                (None, len) => Out::pack(&vec![0; len as usize]),
            })
        };
        // The compressed length goes first. To learn it without holding the layer, it is read twice.
        let mut packed_bytes = 0;
        for piece in pieces.clone() {
            packed_bytes += pack(txn, piece)?.len() as u64;
        }
        let is_packed = packed_bytes < bytes;
        out.begin_module_string(bytes, is_packed.then_some(packed_bytes))?;
        for piece in pieces {
            out.chunk(&if is_packed { pack(txn, piece) } else { self.read(txn, piece) }?)?;
        }
        Ok(())
    }
}

/// Between pieces the key holds a sound filter with the layers that have begun, or is missing if none has.
pub(super) fn restore(txn: &mut Txn, entry: Entry, piece: Piece) -> Result<()> {
    let carried = piece.carried.as_ref().and_then(|carried| carried.downcast_ref::<Loader>());
    let mut loader = carried.cloned().unwrap_or_default();
    let mut filter = Bloom::of(txn, entry)?
        .unwrap_or_else(|entry| Bloom::with(entry, loader.empty_shape(), Bits::Inline(Vec::new())));
    for part in piece.parts {
        let Part::Module(part) = part else { return Err(MALFORMED) };
        loader.take(txn, &mut filter, part)?;
    }
    *piece.carried = Some(Arc::new(loader));
    if filter.shape.layers().is_empty() {
        return Ok(());
    }
    let value = filter.to_value(piece.expires_at);
    filter.entry.put(txn, value)
}

/// How far a filter has been read.
#[derive(Clone, Default)]
struct Loader {
    next: Expected,
    /// The numbers that have come so far of the header, or of those before a layer's bytes.
    numbers: Vec<ModulePart>,
    /// What the header has announced.
    items: u64,
    layers: u64,
    options: u32,
    expansion: u32,
}

#[derive(Clone, Copy, Default)]
enum Expected {
    #[default]
    Version,
    Header {
        version: u16,
    },
    LayerOrEnd,
    Bytes {
        offset: u64,
    },
    LayerItems,
}

impl Loader {
    fn empty_shape(&self) -> Shape {
        Shape::without_layers(Options::from_bits_truncate(self.options), self.expansion)
    }

    fn take(&mut self, txn: &mut Txn, filter: &mut Bloom, part: &ModulePart) -> Result<()> {
        let shape = &mut filter.shape;
        self.next = match (self.next, part) {
            (_, Version(0)) => {
                return Err(Error::Malformed("a Bloom filter's encoding is too old"));
            }
            // It may follow a value that was given up half way.
            (_, Version(version)) => {
                *self = Self::default();
                Expected::Header { version: *version }
            }
            (Expected::Header { version }, Unsigned(_)) => {
                self.numbers.push(part.clone());
                if !self.finish_header(version)? {
                    return Ok(());
                }
                *shape = self.empty_shape();
                Expected::LayerOrEnd
            }
            (Expected::LayerOrEnd, Unsigned(_) | Double(_)) => {
                self.numbers.push(part.clone());
                if self.numbers.len() < LAYER_NUMBERS {
                    return Ok(());
                }
                let offset = shape.bytes();
                let layer = layer_of(&std::mem::take(&mut self.numbers));
                layer.and_then(|layer| shape.push(layer)).ok_or(UNSOUND)?;
                filter.bits.grow(txn, shape.bytes())?;
                Expected::Bytes { offset }
            }
            (Expected::Bytes { offset }, Chunk(chunk))
                if offset + chunk.len() as u64 <= shape.bytes() =>
            {
                filter.bits.write(txn, offset, chunk)?;
                Expected::Bytes { offset: offset + chunk.len() as u64 }
            }
            (Expected::Bytes { offset }, EndOfString) if offset == shape.bytes() => {
                Expected::LayerItems
            }
            (Expected::LayerItems, Unsigned(items)) => {
                shape.count_items(*items).ok_or(UNSOUND)?;
                Expected::LayerOrEnd
            }
            (Expected::LayerOrEnd, End) if self.numbers.is_empty() && self.announced(shape) => {
                Expected::Version
            }
            _ => return Err(MALFORMED),
        };
        Ok(())
    }

    /// Takes the header from `numbers` if it is complete, and returns whether it was.
    fn finish_header(&mut self, version: u16) -> Result<bool> {
        let (items, layers, options, expansion) = match (version, &self.numbers[..]) {
            (..FIRST_VERSION_WITH_OPTIONS, &[Unsigned(items), Unsigned(layers)]) => {
                (items, layers, 0, EARLY_EXPANSION)
            }
            (
                ..FIRST_VERSION_WITH_EXPANSION,
                &[Unsigned(items), Unsigned(layers), Unsigned(options)],
            ) => (items, layers, options, EARLY_EXPANSION),
            (_, &[Unsigned(items), Unsigned(layers), Unsigned(options), Unsigned(expansion)]) => {
                (items, layers, options, expansion)
            }
            _ => return Ok(false),
        };
        let options = options.try_into().ok().and_then(Options::from_bits).ok_or(MALFORMED)?;
        let (options, expansion) = (options.bits(), expansion.try_into().map_err(|_| MALFORMED)?);
        *self = Self { items, layers, options, expansion, ..Self::default() };
        Ok(true)
    }

    /// Whether `shape` is the whole filter that the header has announced.
    fn announced(&self, shape: &Shape) -> bool {
        self.layers > 0 && self.layers == shape.layers().len() as u64 && self.items == shape.items()
    }
}

fn layer_of(numbers: &[ModulePart]) -> Option<Layer> {
    let &[
        Unsigned(capacity),
        Double(error_rate),
        Unsigned(hashes),
        Double(bits_per_item),
        Unsigned(bits),
        Unsigned(log_bits),
    ] = numbers
    else {
        return None;
    };
    let (hashes, log_bits) = (hashes.try_into().ok()?, log_bits.try_into().ok()?);
    let bytes = bits.is_multiple_of(8).then_some(bits / 8)?;
    Some(Layer { capacity, items: 0, error_rate, bits_per_item, hashes, bytes, log_bits })
}
