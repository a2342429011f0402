//! Pessimistic locks for a store that lives in one process. The caller does the waiting.

use std::sync::Arc;

use crate::Key;

struct LockRequest {
    owner: u64,
    /// In key order.
    keys: Arc<[Key]>,
    is_granted: bool,
}

/// A transaction gets all its locks at once, and after every earlier request that shares a key
/// with it. So there are no deadlocks, and no request starves.
#[derive(Default)]
pub struct LockTable {
    /// Oldest first.
    requests: Vec<LockRequest>,
}

impl LockTable {
    /// Queues a request for `keys`, which are in key order.
    pub fn request(&mut self, owner: u64, keys: Arc<[Key]>) {
        debug_assert!(keys.is_sorted());
        self.requests.push(LockRequest { owner, keys, is_granted: false });
    }

    /// Grants the request of `owner` if its turn has come, and returns whether it has.
    pub fn try_grant(&mut self, owner: u64) -> bool {
        let Some(index) = self.requests.iter().position(|request| request.owner == owner) else {
            return true;
        };
        let (earlier, rest) = self.requests.split_at_mut(index);
        let own = &mut rest[0];
        own.is_granted |=
            !earlier.iter().any(|other| other.owner != owner && overlap(&other.keys, &own.keys));
        own.is_granted
    }

    /// Locks `keys` ahead of all who wait. No other owner may have been granted any of them.
    pub fn seize(&mut self, owner: u64, keys: Arc<[Key]>) {
        debug_assert!(keys.is_sorted());
        self.requests.insert(0, LockRequest { owner, keys, is_granted: true });
    }

    /// Drops the locks and requests of `owner`, and returns whether there were any.
    pub fn release(&mut self, owner: u64) -> bool {
        let before = self.requests.len();
        self.requests.retain(|request| request.owner != owner);
        self.requests.len() < before
    }

    /// Whether anyone but `owner` has locked one of `keys`.
    pub fn is_any_locked<'a>(&self, owner: u64, mut keys: impl Iterator<Item = &'a Key>) -> bool {
        let others = || self.requests.iter().filter(|r| r.is_granted && r.owner != owner);
        others().next().is_some()
            && keys.any(|key| others().any(|other| other.keys.binary_search(key).is_ok()))
    }
}

fn overlap(a: &[Key], b: &[Key]) -> bool {
    let (few, many) = if a.len() < b.len() { (a, b) } else { (b, a) };
    few.iter().any(|key| many.binary_search(key).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_waits_for_earlier_ones_that_share_a_key() {
        let mut table = LockTable::default();
        for (owner, keys) in [(1, "a"), (2, "ab"), (3, "b"), (4, "c")] {
            table.request(owner, keys.bytes().map(|byte| Key::from_slice(&[byte])).collect());
        }
        assert_eq!([4, 3, 2, 1].map(|owner| table.try_grant(owner)), [true, false, false, true]);
        assert!(!table.is_any_locked(9, [Key::from_slice(b"b")].iter()));
        table.release(1);
        assert_eq!([3, 2].map(|owner| table.try_grant(owner)), [false, true]);
        assert!(table.is_any_locked(9, [Key::from_slice(b"b")].iter()));
        table.release(2);
        assert!(table.try_grant(3));
    }
}
