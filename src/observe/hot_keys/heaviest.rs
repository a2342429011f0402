//! The heaviest keys of an endless stream, in bounded memory: Misra and Gries's summary, with weights.
//!
//! When the table is full, every key's credit is cut by the median, and those with none left go. So
//! a key that has more than about 1/1000 of all the weight is never lost.

use std::collections::HashMap;

use bytes::Bytes;

const MAX_KEYS: usize = 2048;
/// Longer names are cut, so that the table holds at most 2 MiB of them.
const MAX_NAME_BYTES: usize = 1024;

#[derive(Default)]
pub struct Heaviest(HashMap<Bytes, Tally>);

struct Tally {
    /// Its weight since it last entered the table, which is never more than its true weight.
    weight: u64,
    /// The same, less what has been cut from all keys meanwhile.
    credit: u64,
}

impl Heaviest {
    pub fn add(&mut self, name: &[u8], weight: u64) {
        let name = &name[..name.len().min(MAX_NAME_BYTES)];
        if let Some(tally) = self.0.get_mut(name) {
            tally.weight = tally.weight.saturating_add(weight);
            tally.credit = tally.credit.saturating_add(weight);
            return;
        }
        if self.0.len() == MAX_KEYS {
            self.drop_lighter_half();
        }
        // A slice would pin the whole buffer that the request arrived in.
        self.0.insert(Bytes::copy_from_slice(name), Tally { weight, credit: weight });
    }

    pub fn top(&self, count: usize) -> Vec<(Bytes, u64)> {
        top(self.0.iter().map(|(name, tally)| (name.clone(), tally.weight)), count)
    }

    fn drop_lighter_half(&mut self) {
        let mut credits: Vec<_> = self.0.values().map(|tally| tally.credit).collect();
        let median = *credits.select_nth_unstable(MAX_KEYS / 2).1;
        self.0.retain(|_, tally| {
            tally.credit = tally.credit.saturating_sub(median);
            tally.credit > 0
        });
    }
}

/// The `count` heaviest, in falling order.
pub fn top(weights: impl IntoIterator<Item = (Bytes, u64)>, count: usize) -> Vec<(Bytes, u64)> {
    let mut all = Vec::from_iter(weights);
    all.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    all.truncate(count);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hot_key_that_comes_late_is_found_among_many_heavier_requests() {
        let mut heaviest = Heaviest::default();
        for n in 0..100_000u32 {
            heaviest.add(&n.to_be_bytes(), 100);
            if n >= 50_000 {
                heaviest.add(b"hot", 1);
            }
            assert!(heaviest.0.len() <= MAX_KEYS);
        }
        let (name, weight) = heaviest.top(1).remove(0);
        assert_eq!(name, "hot");
        assert!((45_000..=50_000).contains(&weight), "{weight}");
    }

    #[test]
    fn long_names_are_cut() {
        let mut heaviest = Heaviest::default();
        heaviest.add(&[7; MAX_NAME_BYTES + 1], 1);
        assert_eq!(heaviest.top(9), [(vec![7; MAX_NAME_BYTES].into(), 1)]);
    }
}
