//! The one kind of histogram that the server keeps: an HdrHistogram that is accurate to 1%.

/// Each doubling of the largest value takes 1 KiB.
const SIGNIFICANT_DIGITS: u8 = 2;
/// Larger values count as this, which bounds a histogram at 36 KiB. In nanoseconds it is an hour.
const MAX_VALUE: u64 = 3_600_000_000_000;

#[derive(Clone)]
pub struct Histogram(hdrhistogram::Histogram<u64>);

impl Default for Histogram {
    fn default() -> Self {
        Self(hdrhistogram::Histogram::new(SIGNIFICANT_DIGITS).expect("up to 5 digits are allowed"))
    }
}

impl Histogram {
    pub fn record(&mut self, value: u64, times: u64) {
        // The histogram grows as needed, so this fails only for a value far above the maximum.
        let _ = self.0.record_n(value.min(MAX_VALUE), times);
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// The least value that `percent` of all values do not exceed.
    pub fn percentile(&self, percent: f64) -> u64 {
        self.0.value_at_percentile(percent)
    }

    /// The largest value that the histogram cannot tell from this one.
    pub fn round_up(&self, value: u64) -> u64 {
        self.0.highest_equivalent(value)
    }

    /// Each of the rising `bounds`, with the number of values that do not exceed it.
    pub fn cumulative(
        &self,
        bounds: impl IntoIterator<Item = u64>,
    ) -> impl Iterator<Item = (u64, u64)> {
        let (mut uncounted, mut total) = (0, 0);
        bounds.into_iter().map(move |bound| {
            if uncounted <= bound.min(self.0.max()) {
                total += self.0.count_between(uncounted, bound);
                uncounted = self.0.next_non_equivalent(bound);
            }
            (bound, total)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_within_a_hundredth_at_every_scale() {
        for unit in [1, 7, 1_000, 33_333, 100_000_000] {
            let mut histogram = Histogram::default();
            (1..=10_000).for_each(|n| histogram.record(n * unit, 1));
            for (percent, rank) in [(25.0, 2_500), (50.0, 5_000), (99.0, 9_900), (100.0, 10_000)] {
                let (found, truth) = (histogram.percentile(percent), rank * unit);
                assert!((truth..=truth + truth / 100).contains(&found), "{found} for {truth}");
            }
        }
    }

    #[test]
    fn each_value_is_counted_once_under_the_first_bound_that_holds_it() {
        let mut histogram = Histogram::default();
        for (value, times) in [(0, 1), (1_000, 2), (1_020, 4), (70_000, 8)] {
            histogram.record(value, times);
        }
        let bounds = [0, 1_000, 1_001, 2_000, 69_000, 1 << 20, 1 << 30];
        let counts = Vec::from_iter(histogram.cumulative(bounds).map(|(_, count)| count));
        assert_eq!(counts, [1, 3, 3, 7, 7, 15, 15]);
    }

    #[test]
    fn no_value_makes_it_large() {
        let mut histogram = Histogram::default();
        histogram.record(u64::MAX, 1);
        assert_eq!(histogram.percentile(100.0), histogram.round_up(MAX_VALUE));
        assert!(histogram.0.distinct_values() * size_of::<u64>() <= 36 << 10);
    }
}
