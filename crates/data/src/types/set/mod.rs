//! Sets.
//!
//! A small set lives in its meta record, and a large one in a table. Apart from that, a set is
//! *compact* for as long as Redis would keep it in an intset or a listpack, and while it is, its
//! members come back in Redis's order: by value in an intset, and as they were added in a listpack.

mod algebra;
mod large;
mod registration;
mod small;
mod transfer;

use bytes::Bytes;
use rutile_resp::parse_int;
use rutile_txn::Result;

pub use self::algebra::{Combination, SetOperation};
use self::large::Large;
pub(crate) use self::registration::TYPE;
use self::small::Small;
use crate::encoding::catalog::Db;
use crate::encoding::meta::{Kind, RedisEncoding, Value};
use crate::keyspace::check::{self, UsedRecords};
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;
use crate::types::sample::Picks;

/// Redis's defaults for `set-max-intset-entries`, `set-max-listpack-entries` and
/// `set-max-listpack-value`.
const MAX_INTSET_MEMBERS: u64 = 512;
const MAX_LISTPACK_MEMBERS: u64 = 128;
const MAX_LISTPACK_MEMBER_BYTES: usize = 64;
/// Comparing this many members of a small set is a unit of work.
const MEMBERS_PER_WORK: u64 = 128;

enum Members {
    Small(Small),
    Large(Large),
}

/// A key that holds a set or is missing. Changes count only once [`Set::save`] is called.
pub struct Set {
    entry: Entry,
    expires_at: Option<u64>,
    encoding: RedisEncoding,
    members: Members,
    changed: bool,
}

impl Set {
    pub fn open(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Self> {
        Self::of(Entry::open(txn, db, name)?)
    }

    pub fn of(entry: Entry) -> Result<Self> {
        let Some(value) = entry.value_of(Kind::SET)? else {
            return Ok(Self { changed: false, ..Self::replacing(entry) });
        };
        let members = match value.object {
            None => Members::Small(Small::decode(&value.body)?),
            Some(object) => Members::Large(Large::decode(object, &value.body)?),
        };
        let (encoding, expires_at) = (value.encoding, value.expires_at);
        Ok(Self { entry, expires_at, encoding, members, changed: false })
    }

    /// An empty set that takes the place of the key's value and expiry when it is saved. Until
    /// then, other handles can go on reading the old value.
    fn replacing(entry: Entry) -> Self {
        let members = Members::Small(Small::default());
        Self { entry, expires_at: None, encoding: RedisEncoding::Intset, members, changed: true }
    }

    pub fn len(&self) -> u64 {
        match &self.members {
            Members::Small(small) => small.len,
            Members::Large(large) => large.table.len,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn contains(&self, txn: &mut Txn, member: &[u8]) -> Result<bool> {
        match &self.members {
            Members::Small(small) => {
                txn.charge(1 + small.len / MEMBERS_PER_WORK)?;
                Ok(small.contains(member))
            }
            Members::Large(large) => large.contains(txn, member),
        }
    }

    pub(crate) fn audit(&self, txn: &mut Txn, used: &mut UsedRecords) -> Result<()> {
        self.entry.audit_len(match &self.members {
            Members::Small(small) => check::count_distinct(small.all().iter().map(|it| &it[..]))?,
            Members::Large(large) => large.table.audit(txn, used, |_, _, _| Ok(()))?,
        })
    }

    /// Whether each of `members` is in the set, in one round trip.
    pub fn contains_each(&self, txn: &mut Txn, members: &[Bytes]) -> Result<Vec<bool>> {
        self.prefetch(txn, members)?;
        members.iter().map(|member| self.contains(txn, member)).collect()
    }

    /// Adds members as one SADD does, and returns how many are new.
    pub fn add(&mut self, txn: &mut Txn, members: &[Bytes]) -> Result<u64> {
        // Redis picks an encoding for the number of arguments, before it looks for repeats.
        if self.is_empty() && members.first().is_some_and(|first| parse_int(first).is_none()) {
            self.encoding = RedisEncoding::Listpack;
        }
        self.outgrow(members.len() as u64);
        self.extend(txn, members)
    }

    /// Returns how many of `members` were in the set.
    pub fn remove(&mut self, txn: &mut Txn, members: &[Bytes]) -> Result<u64> {
        self.prefetch(txn, members)?;
        let before = self.len();
        for member in members {
            self.changed |= match &mut self.members {
                Members::Small(small) => {
                    txn.charge(1 + small.len / MEMBERS_PER_WORK)?;
                    small.remove(member)
                }
                Members::Large(large) => large.remove(txn, member)?,
            };
        }
        Ok(before - self.len())
    }

    pub fn all(&self, txn: &mut Txn) -> Result<Vec<Bytes>> {
        Ok(self.scan(txn, 0, usize::MAX)?.0)
    }

    /// About `count` members from `cursor` on, and the next cursor, which is 0 after the last. A
    /// small or compact set is returned whole. No member is returned twice in one walk.
    pub fn scan(&self, txn: &mut Txn, cursor: u64, count: usize) -> Result<(Vec<Bytes>, u64)> {
        match &self.members {
            Members::Small(small) => Ok((small.all(), 0)),
            Members::Large(large) if self.is_compact() => Ok((large.all_in_order(txn)?, 0)),
            Members::Large(large) => {
                let (rows, next) = large.table.scan(txn, cursor, count)?;
                Ok((large.members_of(txn, &rows)?, next))
            }
        }
    }

    pub fn sample(&self, txn: &mut Txn, picks: Picks) -> Result<Vec<Bytes>> {
        if let Members::Large(large) = &self.members
            && let Some(rows) = picks.among_rows(txn, &large.table)?
        {
            return large.members_of(txn, &rows);
        }
        let all = self.all(txn)?;
        picks.among(txn, all)
    }

    /// Removes up to `count` random members, and returns them.
    pub fn pop(&mut self, txn: &mut Txn, count: u64) -> Result<Vec<Bytes>> {
        let count = count.min(self.len());
        if count == 0 {
            return Ok(Vec::new());
        }
        let mut popped = self.sample(txn, Picks::Distinct(count as usize))?;
        if count == self.len() {
            (self.members, self.changed) = (Members::Small(Small::default()), true);
            algebra::sort_as_result(&mut popped);
        } else {
            self.remove(txn, &popped)?;
        }
        Ok(popped)
    }

    /// Stores the changes, if there are any. A set with no members left is deleted.
    pub fn save(mut self, txn: &mut Txn) -> Result<()> {
        if !self.changed {
            return Ok(());
        }
        if self.is_empty() {
            return self.entry.delete(txn).map(drop);
        }
        if matches!(&self.members, Members::Large(large) if large.table.wants_rebuild()) {
            self.move_into(txn, Members::Small(Small::default()))?;
        }
        let (object, body) = match self.members {
            Members::Small(small) => (None, small.body),
            Members::Large(large) => large.encode(),
        };
        let Self { encoding, expires_at, .. } = self;
        self.entry.put(
            txn,
            Value { kind: Kind::SET, encoding, expires_at, fields_expire_at: None, object, body },
        )
    }

    fn is_compact(&self) -> bool {
        self.encoding != RedisEncoding::Hashtable
    }

    fn prefetch(&self, txn: &mut Txn, members: &[Bytes]) -> Result<()> {
        match &self.members {
            Members::Small(_) => Ok(()),
            Members::Large(large) => large.table.prefetch(txn, members.iter().map(|m| &m[..])),
        }
    }

    fn extend(&mut self, txn: &mut Txn, members: &[Bytes]) -> Result<u64> {
        self.prefetch(txn, members)?;
        let before = self.len();
        for member in members {
            // A member that does not fit the encoding cannot be in the set yet.
            if member.len() > MAX_LISTPACK_MEMBER_BYTES {
                self.encoding = RedisEncoding::Hashtable;
            } else if self.encoding == RedisEncoding::Intset && parse_int(member).is_none() {
                self.encoding = RedisEncoding::Listpack;
            }
            self.changed |= self.insert(txn, member)?;
            self.outgrow(self.len());
        }
        Ok(self.len() - before)
    }

    /// Leaves a compact encoding that cannot hold `len` members.
    fn outgrow(&mut self, len: u64) {
        let is_intset = self.encoding == RedisEncoding::Intset;
        if len > if is_intset { MAX_INTSET_MEMBERS } else { MAX_LISTPACK_MEMBERS } {
            self.encoding = RedisEncoding::Hashtable;
        }
    }

    /// Returns whether the member is new.
    fn insert(&mut self, txn: &mut Txn, member: &[u8]) -> Result<bool> {
        let small = match &mut self.members {
            Members::Small(small) => small,
            Members::Large(large) => {
                return large.insert(txn, member, self.encoding == RedisEncoding::Listpack);
            }
        };
        txn.charge(1 + small.len / MEMBERS_PER_WORK)?;
        if small.contains(member) {
            return Ok(false);
        }
        if small.has_room_for(member) {
            small.insert(member, self.encoding == RedisEncoding::Intset);
            return Ok(true);
        }
        let large = Large::create(txn)?;
        self.move_into(txn, Members::Large(large))?;
        self.insert(txn, member)
    }

    fn move_into(&mut self, txn: &mut Txn, empty: Members) -> Result<()> {
        let members = self.all(txn)?;
        self.members = empty;
        members.iter().try_for_each(|member| self.insert(txn, member).map(drop))
    }
}
