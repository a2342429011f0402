//! The patterns of SORT's BY and GET, which name a string or a hash field for each element.

use bytes::Bytes;
use rutile_data::{Hash, Kind, Str};

use crate::error::excerpt;
use crate::{Call, Result};

/// Lookups that share a round trip.
const BATCH_LEN: usize = 1000;

pub enum Pattern<'a> {
    /// `#`.
    Itself,
    /// A pattern without `*`, which finds nothing.
    Constant,
    Key {
        before: &'a [u8],
        after: &'a [u8],
        /// What follows `->`.
        field: Option<&'a [u8]>,
    },
}

impl<'a> Pattern<'a> {
    pub fn parse(text: &'a [u8]) -> Self {
        // Redis looks for the markers only up to the first zero byte.
        let visible = excerpt(text, text.len());
        let Some(star) = visible.iter().position(|byte| *byte == b'*') else {
            return if visible == b"#" { Self::Itself } else { Self::Constant };
        };
        let (before, rest) = (&text[..star], &text[star + 1..]);
        match visible[star + 1..].windows(3).position(|next| next.starts_with(b"->")) {
            Some(at) => Self::Key { before, after: &rest[..at], field: Some(&rest[at + 2..]) },
            None => Self::Key { before, after: rest, field: None },
        }
    }

    /// What the pattern names for each element. A key of the wrong type counts as missing.
    pub fn look_up(&self, call: &mut Call, elements: &[Bytes]) -> Result<Vec<Option<Bytes>>> {
        call.txn.charge(elements.len() as u64 / 8)?;
        let (before, after, field) = match *self {
            Self::Itself => return Ok(elements.iter().cloned().map(Some).collect()),
            Self::Constant => return Ok(vec![None; elements.len()]),
            Self::Key { before, after, field } => (before, after, field),
        };
        let mut values = Vec::with_capacity(elements.len());
        for batch in elements.chunks(BATCH_LEN) {
            call.txn.charge(((before.len() + after.len()) * batch.len()) as u64 >> 10)?;
            let keys: Vec<Bytes> =
                batch.iter().map(|element| [before, element, after].concat().into()).collect();
            call.txn.prefetch(call.session.db, keys.iter().map(|key| &key[..]))?;
            values.extend(match field {
                Some(field) => fields(call, &keys, field)?,
                None => keys.iter().map(|key| string(call, key)).collect::<Result<_>>()?,
            });
        }
        Ok(values)
    }
}

fn string(call: &mut Call, key: &Bytes) -> Result<Option<Bytes>> {
    let entry = call.reading(true, |call| call.entry(key))?;
    if entry.kind() != Some(Kind::STRING) {
        return Ok(None);
    }
    Ok(Str::of(entry)?.get(call.txn)?)
}

fn fields(call: &mut Call, keys: &[Bytes], field: &[u8]) -> Result<Vec<Option<Bytes>>> {
    let mut hashes = Vec::with_capacity(keys.len());
    for key in keys {
        let entry = call.reading(true, |call| call.entry(key))?;
        hashes.push((entry.kind() == Some(Kind::HASH)).then(|| Hash::of(entry)).transpose()?);
    }
    Hash::prefetch_across(call.txn, hashes.iter().flatten(), field)?;
    let values =
        hashes.iter().map(|hash| hash.as_ref().map_or(Ok(None), |h| h.get(call.txn, field)));
    Ok(values.collect::<rutile_data::Result<_>>()?)
}
