//! Documents in Redis's serialization, of which there are four versions.
//!
//! | version | the value is | written by |
//! |---|---|---|
//! | 0 | a tagged item for each part of the document | RedisJSON 1 |
//! | 2 | the text, then a count and, unless that is 0, the two names of an index | previews of RedisJSON 2 |
//! | 3 | the text | RedisJSON 2, and Redis 8 before it had CBOR |
//! | 4 | CBOR | Redis 8.8 |
//!
//! All are read. A document is written as text, which older servers load too, unless reading that
//! back would change one of its floats, or how an array is packed.

use std::sync::Arc;

use bytes::Bytes;
use rutile_rdb::{Head, Kind, ModulePart, Part};
use rutile_txn::{Error, Result};

use super::Document;
use super::builder::Builder;
use super::cbor::{self, CborWriter};
use super::node::{BYTES_PER_WORK, DAMAGED, MAX_DEPTH, Node, View};
use super::number::{Number, Packing};
use super::text::TextWriter;
use super::walk::Event;
use crate::keyspace::serialization::{Out, Piece, TransferResult};
use crate::keyspace::txn::Txn;

const TAGGED: u16 = 0;
const TEXT_WITH_INDEX: u16 = 2;
const TEXT: u16 = 3;
const CBOR: u16 = 4;

/// About how much of a document is written at a time.
const PIECE_BYTES: usize = 256 << 10;
/// Redis's limit on a string in a serialization does not apply to modules. This one bounds the memory that
/// reading takes, and lets the document's records fit into one transaction.
const MAX_SERIALIZED_BYTES: usize = 1 << 30;

const MALFORMED: Error = Error::Malformed("a JSON document is malformed");

/// The length goes first. To learn it without holding a large document, that is read twice.
pub fn dump(txn: &mut Txn, document: &Document, name: &[u8], out: &mut Out) -> TransferResult<()> {
    let (mut version, mut size) = (TEXT, Size::default());
    let packs = out.is_compressing();
    if !serialize(txn, document, TEXT, &mut |piece, is_last| size.add(piece, is_last, packs))? {
        (version, size) = (CBOR, Size::default());
        serialize(txn, document, CBOR, &mut |piece, is_last| size.add(piece, is_last, packs))?;
    }
    out.begin(name, Head::Module { kind: Kind::Json, version })?;
    if let Some(whole) = size.whole {
        out.module_string(&whole)?;
    } else {
        let is_packed = packs && size.packed_bytes < size.bytes;
        out.begin_module_string(size.bytes, is_packed.then_some(size.packed_bytes))?;
        serialize(txn, document, version, &mut |piece, _| {
            Ok(if is_packed { out.packed_chunk(piece) } else { out.chunk(piece) }?)
        })?;
    }
    Ok(out.end_module()?)
}

#[derive(Default)]
struct Size {
    bytes: u64,
    packed_bytes: u64,
    /// The serialization, if it has only one piece.
    whole: Option<Vec<u8>>,
}

impl Size {
    fn add(&mut self, piece: &[u8], is_last: bool, packs: bool) -> TransferResult<()> {
        if is_last && self.bytes == 0 {
            self.whole = Some(piece.to_vec());
        } else if packs {
            self.packed_bytes += Out::packed_len(piece);
        }
        self.bytes += piece.len() as u64;
        Ok(())
    }
}

/// Gives `sink` each piece, and whether it is the last. Returns whether the serialization is exact.
fn serialize(
    txn: &mut Txn,
    document: &Document,
    version: u16,
    sink: &mut dyn FnMut(&[u8], bool) -> TransferResult<()>,
) -> TransferResult<bool> {
    let (mut text, mut cbor) = (TextWriter::default(), CborWriter::default());
    let mut numbers = Numbers::default();
    document.walk(txn, document.root().ok_or(DAMAGED)?, &mut |event| {
        let out = if version == CBOR { &mut cbor.out } else { &mut text.out };
        if out.len() >= PIECE_BYTES {
            sink(out, false)?;
            out.clear();
        }
        if version == CBOR {
            return Ok(cbor.write(event)?);
        }
        numbers.check(event);
        text.write(event);
        TransferResult::Ok(())
    })?;
    sink(if version == CBOR { &cbor.out } else { &text.out }, true)?;
    Ok(!numbers.would_change)
}

/// Finds out whether a document's numbers survive being written as text and parsed again.
#[derive(Default)]
struct Numbers {
    would_change: bool,
    /// The array that is being read, while it has had only numbers.
    array: Option<NumberArray>,
    text: Vec<u8>,
}

struct NumberArray {
    stored: Packing,
    /// The packing that parsing would give the elements so far.
    parsed: Packing,
    len: u64,
}

impl Numbers {
    fn check(&mut self, event: Event) {
        match event {
            _ if self.would_change => {}
            Event::Array { packing, .. } => {
                self.array = Some(NumberArray { stored: packing, parsed: Packing::Mixed, len: 0 });
            }
            Event::Number(number) => {
                if let Number::Float(value) = number {
                    self.text.clear();
                    let packing = self.array.as_ref().map_or(Packing::Mixed, |array| array.stored);
                    number.write(packing, &mut self.text);
                    self.would_change = serde_json::from_slice(&self.text).ok() != Some(value);
                }
                if let Some(array) = &mut self.array {
                    array.parsed = array.parsed.with(array.len, Some(number));
                    array.len += 1;
                }
            }
            // Integers behave alike in any type that holds them.
            Event::EndArray => {
                self.would_change =
                    self.array.take().is_some_and(|NumberArray { stored, parsed, .. }| {
                        stored != parsed && stored.range().zip(parsed.range()).is_none()
                    });
            }
            _ => self.array = None,
        }
    }
}

/// The parts of a value that have come so far. Runs are shared and never changed, since a piece is
/// restored again if its transaction has to be repeated.
#[derive(Clone, Default)]
struct Gathered {
    runs: Vec<Arc<[ModulePart]>>,
    bytes: usize,
}

/// A document is held until its end has come. Until then the key holds `null`.
pub fn restore(txn: &mut Txn, mut document: Document, piece: Piece) -> Result<()> {
    let earlier = piece.carried.take().filter(|_| document.root().is_some());
    let earlier = earlier.as_ref().and_then(|earlier| earlier.downcast_ref::<Gathered>());
    let mut gathered = earlier.cloned().unwrap_or_default();
    let own = |part: &Part| if let Part::Module(part) = part { Some(part.clone()) } else { None };
    gathered.runs.push(piece.parts.iter().filter_map(own).collect());
    gathered.bytes += piece.parts.iter().map(Part::weight).sum::<usize>();
    if gathered.bytes > MAX_SERIALIZED_BYTES {
        return Err(Error::Malformed("a JSON document is over 1 GiB"));
    }
    let root = if piece.parts.last() == Some(&Part::Module(ModulePart::End)) {
        txn.charge((gathered.bytes / BYTES_PER_WORK) as u64)?;
        Items(&mut gathered.runs.iter().flat_map(|run| run.iter())).document().ok_or(MALFORMED)?
    } else {
        *piece.carried = Some(Arc::new(gathered));
        Node::NULL
    };
    document.set(txn, &[], &root)?;
    document.save_expiring(txn, piece.expires_at)
}

/// The tags of version 0.
mod tag {
    pub const NULL: u64 = 1;
    pub const STRING: u64 = 2;
    pub const FLOAT: u64 = 4;
    pub const INTEGER: u64 = 8;
    pub const BOOL: u64 = 16;
    pub const OBJECT: u64 = 32;
    pub const ARRAY: u64 = 64;
    pub const NAME: u64 = 128;
}

/// Each method returns `None` if the value is malformed.
struct Items<'a, 'p>(&'a mut dyn Iterator<Item = &'p ModulePart>);

impl Items<'_, '_> {
    fn document(&mut self) -> Option<Node> {
        let ModulePart::Version(version) = *self.0.next()? else { return None };
        let root = match version {
            TAGGED => {
                let mut builder = Builder::default();
                self.tagged(&mut builder, 0)?;
                builder.finish()
            }
            TEXT_WITH_INDEX | TEXT => Node::parse(&self.text()?, None).ok()?,
            CBOR => cbor::read(&self.string()?)?,
            _ => return None,
        };
        if version == TEXT_WITH_INDEX && self.unsigned()? > 0 {
            let _index_and_field = (self.string()?, self.string()?);
        }
        (*self.0.next()? == ModulePart::End).then_some(root)
    }

    fn unsigned(&mut self) -> Option<u64> {
        match *self.0.next()? {
            ModulePart::Unsigned(number) => Some(number),
            ModulePart::Signed(number) => Some(number.cast_unsigned()),
            _ => None,
        }
    }

    fn string(&mut self) -> Option<Vec<u8>> {
        let mut chunks: Vec<Bytes> = Vec::new();
        loop {
            match self.0.next()? {
                ModulePart::Chunk(chunk) => chunks.push(chunk.clone()),
                ModulePart::EndOfString => return Some(chunks.concat()),
                _ => return None,
            }
        }
    }

    fn text(&mut self) -> Option<String> {
        String::from_utf8(self.string()?).ok()
    }

    /// Adds a value to the builder, and returns it if it is a number.
    fn tagged(&mut self, builder: &mut Builder, depth: usize) -> Option<Option<Number>> {
        let (mut open, mut number) = (builder.open(), None);
        match self.unsigned()? {
            tag::NULL => builder.add(View::Null),
            tag::STRING => builder.add(View::String(self.text()?.as_bytes())),
            tag::BOOL => builder.add(View::Bool(*self.string()?.first()? == b'1')),
            tag::INTEGER => number = Some(Number::Integer(self.unsigned()?.cast_signed())),
            tag::FLOAT => {
                let ModulePart::Double(value) = *self.0.next()? else { return None };
                number = Some(Number::of_float(value)?);
            }
            tag::ARRAY if depth < MAX_DEPTH => {
                for _ in 0..self.unsigned()? {
                    open.count_element(self.tagged(builder, depth + 1)?);
                }
                builder.close_array(open);
            }
            tag::OBJECT if depth < MAX_DEPTH => {
                for _ in 0..self.unsigned()? {
                    self.unsigned().filter(|tag| *tag == tag::NAME)?;
                    builder.name(&mut open, &self.text()?);
                    self.tagged(builder, depth + 1)?;
                }
                builder.close_object(open);
            }
            _ => return None,
        }
        number.into_iter().for_each(|number| builder.add(View::Number(number)));
        Some(number)
    }
}
