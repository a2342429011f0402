//! When, and how often, keys were last used, in a fixed amount of memory.
//!
//! A key's hash chooses a bucket of eight entries, which fills one cache line. A new key takes the place
//! of the bucket's coldest. So with more keys than entries the table holds the hottest, and a key that it
//! lacks is colder than any of those.
//!
//! ```text
//! part of the key's hash   time of its last use   frequency
//! 16 bits                  40 bits                8 bits
//! ```
//!
//! There are no locks. Of two threads that change an entry at once, one may go uncounted.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rutile_data::{KeyId, Touch};

use super::{FrequencyOptions, Order};

const BUCKET_ENTRIES: usize = 8;
/// Times are milliseconds modulo this, which is about 35 years.
const TIME_RANGE: u64 = 1 << 40;
/// As in Redis, a new key starts above 0, so that it outlasts those whose frequency has decayed.
const NEW_FREQUENCY: u8 = 5;
const MS_PER_MINUTE: u64 = 60_000;

#[derive(Default)]
#[repr(align(64))]
struct Bucket([AtomicU64; BUCKET_ENTRIES]);

/// What is known of a key's use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heat {
    pub idle_ms: u64,
    /// Redis's logarithmic counter, after decay.
    pub frequency: u8,
}

impl Heat {
    /// Of a key that is colder than all known ones.
    pub const UNKNOWN: Self = Self { idle_ms: TIME_RANGE, frequency: 0 };

    /// Adds what another front end knows of the same key.
    pub fn merge(self, other: Self) -> Self {
        Self {
            idle_ms: self.idle_ms.min(other.idle_ms),
            frequency: self.frequency.max(other.frequency),
        }
    }

    /// The key with the lowest rank is the first to go.
    pub fn rank(self, order: Order) -> u64 {
        let recency = TIME_RANGE.saturating_sub(self.idle_ms);
        match order {
            Order::LeastFrequentlyUsed => u64::from(self.frequency) * 2 * TIME_RANGE + recency,
            _ => recency,
        }
    }
}

pub struct AccessTable {
    buckets: Box<[Bucket]>,
    /// When it began to hear of uses.
    pub since_ms: u64,
}

/// The order and the options under which a table is kept.
pub type Rules = (Order, FrequencyOptions);

/// It is never 0, which marks a free entry.
fn tag_of(key: KeyId) -> u64 {
    (key.0 & 0xffff).max(1)
}

fn heat_of(entry: u64, now_ms: u64, options: FrequencyOptions) -> Heat {
    let idle_ms = now_ms.wrapping_sub(entry >> 8) % TIME_RANGE;
    // A time ahead of the present is from another thread's clock, or from before the clock was set back.
    let idle_ms = if idle_ms > TIME_RANGE / 2 { 0 } else { idle_ms };
    let decay = (idle_ms / MS_PER_MINUTE).checked_div(options.decay_minutes.into()).unwrap_or(0);
    Heat { idle_ms, frequency: (entry & 0xff).saturating_sub(decay) as u8 }
}

fn after_use(frequency: u8, options: FrequencyOptions) -> u8 {
    let odds = u64::from(frequency.saturating_sub(NEW_FREQUENCY)) * u64::from(options.log_factor);
    frequency.saturating_add((rand::random_range(0..=odds) == 0).into())
}

impl AccessTable {
    pub fn new(bytes: u64, now_ms: u64) -> Self {
        Self {
            buckets: (0..Self::buckets_in(bytes)).map(|_| Bucket::default()).collect(),
            since_ms: now_ms,
        }
    }

    fn buckets_in(bytes: u64) -> usize {
        (bytes as usize / size_of::<Bucket>()).max(1)
    }

    pub fn has_size(&self, bytes: u64) -> bool {
        self.buckets.len() == Self::buckets_in(bytes)
    }

    fn bucket(&self, key: KeyId) -> &[AtomicU64] {
        &self.buckets[((u128::from(key.0) * self.buckets.len() as u128) >> u64::BITS) as usize].0
    }

    fn find(&self, key: KeyId) -> Option<&AtomicU64> {
        self.bucket(key).iter().find(|entry| entry.load(Relaxed) >> 48 == tag_of(key))
    }

    pub fn get(&self, key: KeyId, now_ms: u64, options: FrequencyOptions) -> Option<Heat> {
        self.find(key).map(|entry| heat_of(entry.load(Relaxed), now_ms, options))
    }

    pub fn forget(&self, key: KeyId) {
        self.find(key).inspect(|entry| entry.store(0, Relaxed));
    }

    pub fn record(&self, key: KeyId, touch: Touch, now_ms: u64, (order, options): Rules) {
        let heat = |entry: &AtomicU64| heat_of(entry.load(Relaxed), now_ms, options);
        let own = self.find(key);
        let frequency = own.map_or(NEW_FREQUENCY, |entry| heat(entry).frequency);
        let (idle_ms, frequency) = match touch {
            Touch::Used if order == Order::LeastFrequentlyUsed => {
                (0, after_use(frequency, options))
            }
            Touch::Used => (0, frequency),
            Touch::Created => (0, NEW_FREQUENCY),
            Touch::Frequency(frequency) => (0, frequency),
            Touch::IdleFor(_) if order == Order::LeastFrequentlyUsed => (0, frequency),
            Touch::IdleFor(seconds) => ((u64::from(seconds) * 1000).min(TIME_RANGE / 4), frequency),
        };
        let rank = |entry: &&AtomicU64| (entry.load(Relaxed) != 0).then(|| heat(entry).rank(order));
        if let Some(entry) = own.or_else(|| self.bucket(key).iter().min_by_key(rank)) {
            let time = now_ms.wrapping_sub(idle_ms) % TIME_RANGE;
            entry.store(tag_of(key) << 48 | time << 8 | u64::from(frequency), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = 1_800_000_000_000;
    const OPTIONS: FrequencyOptions = FrequencyOptions { log_factor: 10, decay_minutes: 1 };

    #[test]
    fn a_full_table_drops_its_coldest_key() {
        for (order, coldest) in [(Order::LeastRecentlyUsed, 1), (Order::LeastFrequentlyUsed, 2)] {
            let table = AccessTable::new(size_of::<Bucket>() as u64, NOW);
            // Key 1 is the oldest, and the only one that has been used.
            table.record(KeyId(1), Touch::Used, NOW, (order, OPTIONS));
            (2..=9).for_each(|n| table.record(KeyId(n), Touch::Created, NOW + n, (order, OPTIONS)));
            let lacking = (1..=9).filter(|n| table.get(KeyId(*n), NOW + 10, OPTIONS).is_none());
            assert_eq!(Vec::from_iter(lacking), [coldest]);
        }
    }

    #[test]
    fn a_frequency_grows_with_the_root_of_the_uses_and_falls_with_time() {
        let (table, key) = (AccessTable::new(4096, NOW), KeyId(7));
        let rules = (Order::LeastFrequentlyUsed, OPTIONS);
        (0..100_000).for_each(|_| table.record(key, Touch::Used, NOW, rules));
        let after =
            |minutes| table.get(key, NOW + minutes * MS_PER_MINUTE, OPTIONS).unwrap().frequency;
        // The mean is 147, and the standard deviation 7.
        assert!((100..195).contains(&after(0)), "{}", after(0));
        assert_eq!((after(30), after(300)), (after(0) - 30, 0));
        assert_eq!(table.get(key, NOW - 5, OPTIONS).unwrap().idle_ms, 0);
    }
}
