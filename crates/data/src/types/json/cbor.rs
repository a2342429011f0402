//! Documents in CBOR, which is how Redis 8.8 serializes them. A packed array is a typed array of
//! RFC 8746: a tag, and then its numbers as one string of bytes.

use ciborium_ll::{Decoder, Encoder, Header, simple};
use half::{bf16, f16};

use super::builder::Builder;
use super::node::{MAX_DEPTH, Node, View};
use super::number::{Number, Packing};
use super::walk::Event;

/// All are little-endian. The tag of `Bf16` is Redis's own.
const TAGS: [(Packing, u64); 12] = [
    (Packing::U8, 64),
    (Packing::U16, 69),
    (Packing::U32, 70),
    (Packing::U64, 71),
    (Packing::I8, 72),
    (Packing::I16, 77),
    (Packing::I32, 78),
    (Packing::I64, 79),
    (Packing::F16, 84),
    (Packing::F32, 85),
    (Packing::F64, 86),
    (Packing::Bf16, 0x10000),
];

#[derive(Default)]
pub struct CborWriter {
    /// The caller may take the bytes away at any time.
    pub out: Vec<u8>,
    packing: Packing,
}

impl CborWriter {
    pub fn write(&mut self, event: Event) -> std::io::Result<()> {
        let mut encoder = Encoder::from(&mut self.out);
        match event {
            Event::Null => encoder.push(Header::Simple(simple::NULL))?,
            Event::Bool(true) => encoder.push(Header::Simple(simple::TRUE))?,
            Event::Bool(false) => encoder.push(Header::Simple(simple::FALSE))?,
            Event::Number(number) if self.packing != Packing::Mixed => {
                let bits = to_bits(number, self.packing);
                self.out.extend_from_slice(&bits.to_le_bytes()[..self.packing.width()]);
            }
            Event::Number(number) => encoder.push(match number {
                Number::Integer(value @ ..0) => Header::Negative(!value as u64),
                Number::Integer(value) => Header::Positive(value as u64),
                Number::Unsigned(value) => Header::Positive(value),
                Number::Float(value) => Header::Float(value),
            })?,
            Event::String { bytes, offset, piece } => {
                if offset == 0 {
                    encoder.push(Header::Text(Some(bytes as usize)))?;
                }
                self.out.extend_from_slice(piece);
            }
            Event::Name(name) => {
                encoder.push(Header::Text(Some(name.len())))?;
                self.out.extend_from_slice(name);
            }
            Event::Array { len, packing } => {
                self.packing = packing;
                match TAGS.iter().find(|(packed, _)| *packed == packing) {
                    Some((_, tag)) => {
                        encoder.push(Header::Tag(*tag))?;
                        encoder.push(Header::Bytes(Some(len as usize * packing.width())))?;
                    }
                    None => encoder.push(Header::Array(Some(len as usize)))?,
                }
            }
            Event::Object { len } => encoder.push(Header::Map(Some(len as usize)))?,
            Event::EndArray | Event::EndObject => self.packing = Packing::Mixed,
        }
        Ok(())
    }
}

fn to_bits(number: Number, packing: Packing) -> u64 {
    match (number.as_integer(), packing) {
        (Some(integer), _) => integer as u64,
        (_, Packing::F16) => f16::from_f64(number.as_float()).to_bits().into(),
        (_, Packing::Bf16) => bf16::from_f64(number.as_float()).to_bits().into(),
        (_, Packing::F32) => (number.as_float() as f32).to_bits().into(),
        _ => number.as_float().to_bits(),
    }
}

fn of_bits(bits: u64, packing: Packing) -> Option<Number> {
    match (packing.range(), packing) {
        (Some((least, greatest)), _) if i128::from(bits) > greatest => {
            Number::of_integer(i128::from(bits) + 2 * least)
        }
        (Some(_), _) => Some(bits.into()),
        (_, Packing::F16) => Number::of_float(f16::from_bits(bits as u16).to_f64()),
        (_, Packing::Bf16) => Number::of_float(bf16::from_bits(bits as u16).to_f64()),
        (_, Packing::F32) => Number::of_float(f32::from_bits(bits as u32).into()),
        _ => Number::of_float(f64::from_bits(bits)),
    }
}

/// `None` unless the input is one value of the kinds that Redis writes.
pub fn read(input: &[u8]) -> Option<Node> {
    let mut reader = CborReader { input, builder: Builder::with_capacity(input.len()) };
    reader.value(0)?;
    reader.input.is_empty().then(|| reader.builder.finish())
}

struct CborReader<'a> {
    input: &'a [u8],
    builder: Builder,
}

impl<'a> CborReader<'a> {
    fn header(&mut self) -> Option<Header> {
        Decoder::from(&mut self.input).pull().ok()
    }

    fn text(&mut self, len: usize) -> Option<&'a str> {
        str::from_utf8(self.input.split_off(..len)?).ok()
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        let scalar = match self.header()? {
            Header::Simple(simple::NULL) => View::Null,
            Header::Simple(truth @ (simple::FALSE | simple::TRUE)) => {
                View::Bool(truth == simple::TRUE)
            }
            Header::Positive(value) => View::Number(value.into()),
            Header::Negative(value) => View::Number(Number::Integer(!i64::try_from(value).ok()?)),
            Header::Float(value) => View::Number(Number::of_float(value)?),
            Header::Text(Some(len)) => View::String(self.text(len)?.as_bytes()),
            header if depth < MAX_DEPTH => return self.container(header, depth),
            _ => return None,
        };
        self.builder.add(scalar);
        Some(())
    }

    fn container(&mut self, header: Header, depth: usize) -> Option<()> {
        let mut open = self.builder.open();
        match header {
            Header::Array(Some(len)) => {
                // Redis would pack it if it could. Leaving it as it was keeps a copy exact.
                (0..len).try_for_each(|_| self.value(depth + 1))?;
                open.len = len as u64;
                self.builder.close_array(open);
            }
            Header::Map(Some(len)) => {
                for _ in 0..len {
                    let Header::Text(Some(len)) = self.header()? else { return None };
                    let name = self.text(len)?;
                    self.builder.name(&mut open, name);
                    self.value(depth + 1)?;
                }
                self.builder.close_object(open);
            }
            Header::Tag(tag) => {
                let (packing, _) = *TAGS.iter().find(|(_, known)| *known == tag)?;
                let Header::Bytes(Some(bytes)) = self.header()? else { return None };
                let packed =
                    self.input.split_off(..bytes).filter(|_| bytes % packing.width() == 0)?;
                for number in packed.chunks(packing.width()) {
                    let bits = number.iter().rfold(0, |bits, byte| bits << 8 | u64::from(*byte));
                    self.builder.add(View::Number(of_bits(bits, packing)?));
                    open.packing = packing;
                    open.len += 1;
                }
                self.builder.close_array(open);
            }
            _ => return None,
        }
        Some(())
    }
}
