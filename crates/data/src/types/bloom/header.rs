//! A filter's shape as bytes: in its meta record, and as the header of BF.SCANDUMP and BF.LOADCHUNK.

use bytes::{Buf, BufMut};
use rutile_txn::{Error, Result};

use super::shape::{Layer, Options, Shape};
use crate::encoding::codec::{Put, Reader};

const UNSOUND: Error = Error::Corrupt("a Bloom filter's layers are malformed");

impl Shape {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.number(self.options.bits().into());
        out.number(self.expansion.into());
        out.number(self.layers().len() as u64);
        for layer in self.layers() {
            out.number(layer.capacity);
            out.number(layer.items);
            out.raw(&layer.error_rate.to_be_bytes());
            out.raw(&layer.bits_per_item.to_be_bytes());
            out.number(layer.hashes.into());
            out.number(layer.bytes);
            out.byte(layer.log_bits);
        }
    }

    pub(super) fn decode(body: &mut Reader) -> Result<Self> {
        let options = Options::from_bits(body.small_number()?).ok_or(UNSOUND)?;
        let mut shape = Self::without_layers(options, body.small_number()?);
        for _ in 0..body.number()? {
            let layer = Layer {
                capacity: body.number()?,
                items: body.number()?,
                error_rate: f64::from_be_bytes(body.array()?),
                bits_per_item: f64::from_be_bytes(body.array()?),
                hashes: body.small_number()?,
                bytes: body.number()?,
                log_bits: body.byte()?,
            };
            shape.push(layer).ok_or(UNSOUND)?;
        }
        if shape.layers().is_empty() { Err(UNSOUND) } else { Ok(shape) }
    }

    /// The first chunk of BF.SCANDUMP.
    pub fn to_header(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u64_le(self.items());
        out.put_u32_le(self.layers().len() as u32);
        out.put_u32_le(self.options.bits());
        out.put_u32_le(self.expansion);
        for layer in self.layers() {
            out.put_u64_le(layer.bytes);
            out.put_u64_le(layer.bytes * 8);
            out.put_u64_le(layer.items);
            out.put_f64_le(layer.error_rate);
            out.put_f64_le(layer.bits_per_item);
            out.put_u32_le(layer.hashes);
            out.put_u64_le(layer.capacity);
            out.put_u8(layer.log_bits);
        }
        out
    }

    /// `None` if the header is malformed, or describes a filter beyond the limits.
    pub fn from_header(mut header: &[u8]) -> Option<Self> {
        let (items, layers) = (header.try_get_u64_le().ok()?, header.try_get_u32_le().ok()?);
        let options = Options::from_bits(header.try_get_u32_le().ok()?)?;
        let mut shape = Self::without_layers(options, header.try_get_u32_le().ok()?);
        for _ in 0..layers {
            let (bytes, bits) = (header.try_get_u64_le().ok()?, header.try_get_u64_le().ok()?);
            shape.push(Layer {
                bytes: Some(bytes).filter(|bytes| bytes.checked_mul(8) == Some(bits))?,
                items: header.try_get_u64_le().ok()?,
                error_rate: header.try_get_f64_le().ok()?,
                bits_per_item: header.try_get_f64_le().ok()?,
                hashes: header.try_get_u32_le().ok()?,
                capacity: header.try_get_u64_le().ok()?,
                log_bits: header.try_get_u8().ok()?,
            })?;
        }
        (layers > 0 && header.is_empty() && shape.items() == items).then_some(shape)
    }
}
