//! Union, intersection and difference, worked out a page at a time.
//!
//! One input is walked, and each page of it is checked against the others with one batched read
//! for each. Only a reply is ever held whole.

use bytes::Bytes;
use foldhash::HashSet;
use rutile_resp::parse_int;
use rutile_txn::Result;

use super::{MAX_INTSET_MEMBERS, Set};
use crate::encoding::meta::RedisEncoding;
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;

/// Members read at a time. A walk that may stop early starts with fewer.
const MAX_PAGE_LEN: usize = 1000;
const MIN_PAGE_LEN: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SetOperation {
    Union,
    Intersection,
    /// The members of the first set that are in no other.
    Difference,
}

/// An operation on some sets, to be listed, counted or stored.
pub struct Combination {
    operation: SetOperation,
    /// The sets still to be walked, the next one last.
    walked: Vec<Set>,
    cursor: u64,
    probed: Vec<Set>,
    /// The members of the short sets to be subtracted. Pooling them makes a difference from many
    /// sets cost their sum and not their product.
    excluded: HashSet<Bytes>,
}

impl Combination {
    pub fn new(txn: &mut Txn, operation: SetOperation, mut sets: Vec<Set>) -> Result<Self> {
        match operation {
            SetOperation::Union => sets.reverse(),
            SetOperation::Intersection => sets.sort_by_key(Set::len),
            SetOperation::Difference => {}
        }
        let others = match operation {
            SetOperation::Union => Vec::new(),
            _ => sets.split_off(sets.len().min(1)),
        };
        let max_pooled = sets.first().map_or(0, Set::len).min(MAX_PAGE_LEN as u64);
        let (mut probed, mut excluded) = (Vec::new(), HashSet::default());
        for set in others {
            if operation == SetOperation::Difference && set.len() <= max_pooled {
                txn.charge(set.len() / 8)?;
                excluded.extend(set.all(txn)?);
            } else {
                probed.push(set);
            }
        }
        Ok(Self { operation, walked: sets, cursor: 0, probed, excluded })
    }

    pub fn members(mut self, txn: &mut Txn) -> Result<Vec<Bytes>> {
        let (mut members, mut seen) = (Vec::new(), HashSet::default());
        while let Some(mut page) = self.next_page(txn, MAX_PAGE_LEN)? {
            if self.operation == SetOperation::Union {
                page.retain(|member| seen.insert(member.clone()));
            }
            members.append(&mut page);
        }
        if self.operation != SetOperation::Intersection {
            sort_as_result(&mut members);
        }
        Ok(members)
    }

    /// Counts an intersection, and stops reading at `limit`.
    pub fn count_common(txn: &mut Txn, sets: Vec<Set>, limit: u64) -> Result<u64> {
        let mut common = Self::new(txn, SetOperation::Intersection, sets)?;
        let mut page_len = limit.clamp(MIN_PAGE_LEN as u64, MAX_PAGE_LEN as u64) as usize;
        let mut count = 0;
        while count < limit
            && let Some(page) = common.next_page(txn, page_len)?
        {
            count += page.len() as u64;
            page_len = (page_len * 2).min(MAX_PAGE_LEN);
        }
        Ok(count.min(limit))
    }

    /// Replaces a key, which may be one of the inputs, and returns the number of members.
    pub fn store(mut self, txn: &mut Txn, destination: Entry) -> Result<u64> {
        let mut result = Set::replacing(destination);
        while let Some(page) = self.next_page(txn, MAX_PAGE_LEN)? {
            // Redis keeps an intersection in the order of its smallest input, unless it turns out
            // to hold only integers.
            if self.operation == SetOperation::Intersection
                && result.is_empty()
                && page.iter().any(|member| parse_int(member).is_none())
            {
                result.encoding = RedisEncoding::Listpack;
            }
            result.extend(txn, &page)?;
        }
        let len = result.len();
        result.save(txn)?;
        Ok(len)
    }

    /// The next members, perhaps none. A union repeats those that its inputs share.
    fn next_page(&mut self, txn: &mut Txn, len: usize) -> Result<Option<Vec<Bytes>>> {
        let Some(set) = self.walked.last() else { return Ok(None) };
        let (mut page, next) = set.scan(txn, self.cursor, len)?;
        self.cursor = next;
        if next == 0 {
            self.walked.pop();
        }
        txn.charge(page.len() as u64 / 8)?;
        page.retain(|member| !self.excluded.contains(member));
        let wanted = self.operation == SetOperation::Intersection;
        for other in &self.probed {
            if page.is_empty() {
                break;
            }
            let mut found = other.contains_each(txn, &page)?.into_iter();
            page.retain(|_| found.next() == Some(wanted));
        }
        Ok(Some(page))
    }
}

/// Gives members the order that they have after being added to a new set, as Redis builds its
/// replies: the set is an intset, and so sorted, until it meets a member that is no integer.
pub(super) fn sort_as_result(members: &mut [Bytes]) {
    if members.len() as u64 <= MAX_INTSET_MEMBERS {
        let integers = members.iter().take_while(|member| parse_int(member).is_some()).count();
        members[..integers].sort_by_cached_key(|member| parse_int(member));
    }
}
