//! The commands that describe a filter.

use rutile_data::bloom::{Layer, Shape};
use rutile_resp::Protocol;

use super::{existing, open};
use crate::families::prelude::*;
use crate::score;

/// What RedisBloom needs beside the bits, for a filter and for each of its layers.
const FILTER_OVERHEAD_BYTES: u64 = 32;
const LAYER_OVERHEAD_BYTES: u64 = 64;

pub fn card(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(open(call, args.bytes()?)?.map_or(0, |filter| filter.shape().items()).into())
}

pub fn info(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, wanted) = (args.bytes()?, args.word());
    args.end().map_err(|_| Error::arity(args.command))?;
    let fields = fields(existing(call, key)?.shape());
    let labelled = |(_, label, value)| (Reply::status(label), value);
    let Some(wanted) = wanted else { return Ok(Reply::map(fields.map(labelled))) };
    let field = fields.into_iter().find(|(keyword, ..)| keyword.as_bytes() == &*wanted);
    let (label, value) = labelled(field.ok_or(Error::fixed("Invalid information value"))?);
    Ok(match call.session.protocol {
        Protocol::Resp2 => Reply::Array(vec![value]),
        Protocol::Resp3 => Reply::Map(vec![(label, value)]),
    })
}

/// Each field's keyword, label and value.
fn fields(shape: &Shape) -> [(&'static str, &'static str, Reply); 5] {
    let layers = shape.layers().len() as u64;
    let size = FILTER_OVERHEAD_BYTES + layers * LAYER_OVERHEAD_BYTES + shape.bytes();
    let expansion = shape.is_scaling().then_some(u64::from(shape.expansion));
    [
        ("capacity", "Capacity", shape.capacity().into()),
        ("size", "Size", size.into()),
        ("filters", "Number of filters", layers.into()),
        ("items", "Number of items inserted", shape.items().into()),
        ("expansion", "Expansion rate", expansion.into()),
    ]
}

pub fn debug(call: &mut Call, args: &mut Args) -> Result<Reply> {
    /// As many as C's `%g` gives.
    const RATE_DIGITS: i32 = 6;
    let [key] = args.rest() else { return Err(Error::arity(args.command)) };
    let filter = existing(call, key)?;
    let shape = filter.shape();
    let layers = shape.layers().iter().map(|Layer { bytes, hashes, capacity, items, error_rate, .. }| {
        let (bits, width) = (bytes * 8, shape.hash_bits());
        let rate = score::general_text(*error_rate, RATE_DIGITS);
        format!(
            "bytes:{bytes} bits:{bits} hashes:{hashes} hashwidth:{width} capacity:{capacity} size:{items} ratio:{}",
            rate.escape_ascii()
        )
    });
    Ok(Reply::array([format!("size:{}", shape.items())].into_iter().chain(layers)))
}
