//! Builds a key from the parts of its value, a piece at a time.

use bytes::Bytes;
use rutile_rdb::{Kind, Part};

use super::REPEATED;
use crate::stream::{Reading, Stream};
use crate::{Db, Encoding, End, Entry, Error, Hash, List, Result, Set, SortedSet, Str, Txn};

#[derive(Clone)]
pub struct Target {
    pub db: Db,
    pub name: Bytes,
    pub kind: Kind,
    pub expires_at: Option<u64>,
}

/// What one piece leaves for the next, which may be in another transaction.
#[derive(Clone, Default)]
pub struct Filler {
    stream: Reading,
}

impl Filler {
    /// The transaction must be verbatim, and `parts` not empty.
    pub fn add(
        &mut self,
        txn: &mut Txn,
        target: &Target,
        is_first: bool,
        parts: &[Part],
    ) -> Result<()> {
        let entry = Entry::open(txn, target.db, &target.name)?;
        if is_first && entry.exists() {
            return Err(Error::Malformed("the key is repeated"));
        }
        match target.kind {
            Kind::String => return add_chunks(txn, Str::of(entry)?, target.expires_at, parts),
            Kind::List => {
                let mut list = List::of(entry)?;
                list.push(txn, End::Right, &members(parts))?;
                list.save(txn)?;
            }
            Kind::Set => {
                let mut set = Set::of(entry)?;
                if set.add(txn, &members(parts))? != parts.len() as u64 {
                    return Err(REPEATED);
                }
                set.save(txn)?;
            }
            Kind::Hash => Hash::of(entry)?.read_in(txn, parts)?,
            Kind::SortedSet => SortedSet::of(entry)?.read_in(txn, parts)?,
            Kind::Stream => Stream::read_in(txn, entry, &mut self.stream, parts)?,
        }
        if is_first && target.expires_at.is_some() {
            Entry::open(txn, target.db, &target.name)?.set_expiry(txn, target.expires_at)?;
        }
        Ok(())
    }
}

fn members(parts: &[Part]) -> Vec<Bytes> {
    let member =
        |part: &Part| if let Part::Member(bytes) = part { Some(bytes.clone()) } else { None };
    parts.iter().filter_map(member).collect()
}

fn add_chunks(
    txn: &mut Txn,
    mut string: Str,
    expires_at: Option<u64>,
    parts: &[Part],
) -> Result<()> {
    for part in parts {
        let Part::Chunk(chunk) = part else { continue };
        if string.entry.exists() {
            string.write(txn, string.len(), chunk)?;
            continue;
        }
        let encoding = Encoding::of_string(chunk);
        Str::replace(txn, &mut string.entry, chunk.clone(), encoding, expires_at)?;
    }
    Ok(())
}
