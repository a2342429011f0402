//! A frame's body: the records that a commit writes, deletes or patches.
//!
//! A *patch* builds a value from pieces of the one before, so that a small change to a large page
//! takes little room. It refers only to a value that is in the log since the last checkpoint, so a
//! replay never needs the tables.

use bytes::{Buf, BufMut};
use rutile_kv::{MAX_KEY_BYTES, MAX_VALUE_BYTES};

use crate::Sequence;

const DELETE: u8 = 0;
const PUT: u8 = 1;
const PATCH: u8 = 2;
/// What a change takes beyond its key and value.
pub const CHANGE_OVERHEAD_BYTES: usize = 7;
/// A patch of a shorter value would save too little.
const MIN_PATCHED_BYTES: usize = 256;
/// Values are compared in blocks of this size.
const BLOCK_BYTES: usize = 32;

pub struct Body(Vec<u8>);

impl Body {
    pub fn with_capacity(change_bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(size_of::<u64>() + change_bytes);
        bytes.put_u64(0);
        Self(bytes)
    }

    /// `old` is a value that the log has for `key`, and the commit that wrote it.
    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>, old: Option<(Sequence, &[u8])>) {
        let out = &mut self.0;
        let kind_at = out.len();
        out.put_u8(if value.is_some() { PUT } else { DELETE });
        out.put_u16(key.len() as u16);
        out.put_slice(key);
        let Some(value) = value else { return };
        let length_at = out.len();
        out.put_u32(value.len() as u32);
        let start = out.len();
        if let Some((base, old)) = old.filter(|_| value.len() >= MIN_PATCHED_BYTES) {
            out.put_u64(base);
            write_patch(out, old, value);
            let patch_bytes = out.len() - start;
            if patch_bytes < value.len() {
                out[kind_at] = PATCH;
                out[length_at..start].copy_from_slice(&(patch_bytes as u32).to_be_bytes());
                return;
            }
            out.truncate(start);
        }
        out.put_slice(value);
    }

    pub fn finish(mut self, freed_bytes: u64) -> Vec<u8> {
        self.0[..size_of::<u64>()].copy_from_slice(&freed_bytes.to_be_bytes());
        self.0
    }
}

/// Finds the blocks that have stayed in their place, and a common end, which may have moved.
fn write_patch(out: &mut Vec<u8>, old: &[u8], new: &[u8]) {
    let ends = old.as_rchunks::<BLOCK_BYTES>().1.iter().rev().zip(new.as_rchunks().1.iter().rev());
    let end_bytes = BLOCK_BYTES * ends.take_while(|(old, new)| old == new).count();
    let (old, new) = (&old[..old.len() - end_bytes], &new[..new.len() - end_bytes]);
    let mut step = |from: usize, copied: usize, fresh: &[u8]| {
        [from, copied, fresh.len()].into_iter().for_each(|number| out.put_u32(number as u32));
        out.put_slice(fresh);
    };
    let (old_blocks, new_blocks) = (old.as_chunks::<BLOCK_BYTES>().0, new.as_chunks().0);
    let blocks_from = |at: usize| old_blocks.iter().zip(new_blocks).skip(at / BLOCK_BYTES);
    let mut at = 0;
    while at < new.len() {
        let copied = BLOCK_BYTES * blocks_from(at).take_while(|(old, new)| old == new).count();
        let changed = blocks_from(at + copied).position(|(old, new)| old == new);
        let end = changed.map_or(new.len(), |blocks| at + copied + blocks * BLOCK_BYTES);
        step(at, copied, &new[at + copied..end]);
        at = end;
    }
    step(old.len(), end_bytes, &[]);
}

pub enum Change<'a> {
    Delete,
    Put(&'a [u8]),
    /// Of the value that commit `base` wrote.
    Patch {
        base: Sequence,
        steps: &'a [u8],
    },
}

/// Each with its record's key.
pub type Changes<'a> = Vec<(&'a [u8], Change<'a>)>;

/// A commit's freed bytes and its changes, or `None` if the body is malformed.
pub fn decode(mut body: &[u8]) -> Option<(u64, Changes<'_>)> {
    let (freed_bytes, mut changes) = (body.try_get_u64().ok()?, Vec::new());
    while let Ok(kind) = body.try_get_u8() {
        let key_len = body.try_get_u16().ok()?.into();
        let key =
            body.split_off(..key_len).filter(|_| (1..=2 * MAX_KEY_BYTES).contains(&key_len))?;
        if kind == DELETE {
            changes.push((key, Change::Delete));
            continue;
        }
        let len = body.try_get_u32().ok()? as usize;
        let mut value = body.split_off(..len).filter(|value| !value.is_empty())?;
        changes.push(match kind {
            PUT => (key, Change::Put(value)),
            PATCH => (key, Change::Patch { base: value.try_get_u64().ok()?, steps: value }),
            _ => return None,
        });
    }
    Some((freed_bytes, changes))
}

/// Builds a patched value in `new`, or returns `None` if the steps do not fit `old`.
pub fn apply_patch(old: &[u8], mut steps: &[u8], new: &mut Vec<u8>) -> Option<()> {
    new.clear();
    while !steps.is_empty() && new.len() <= MAX_VALUE_BYTES {
        let mut number = || steps.try_get_u32().ok().map(|number| number as usize);
        let (from, copied, fresh) = (number()?, number()?, number()?);
        new.extend_from_slice(old.get(from..)?.get(..copied)?);
        new.extend_from_slice(steps.split_off(..fresh)?);
    }
    (1..=MAX_VALUE_BYTES).contains(&new.len()).then_some(())
}
