//! One answer to a scrape. The server keeps its own counts, so a page is built from their current
//! values, and the `prometheus` library encodes it.

use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};
use rutile_commands::Histogram;

const PREFIX: &str = "rutile_";

/// Labels' names and values. A value may be any text.
type Labels<'a> = &'a [(&'a str, &'a str)];

/// What a sample can be. Prometheus stores them all as doubles.
pub trait Number {
    fn to_f64(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty),*) => {
        $(impl Number for $type {
            fn to_f64(self) -> f64 {
                self as f64
            }
        })*
    };
}

numbers!(u64, usize, i64);

impl Number for bool {
    fn to_f64(self) -> f64 {
        self.into()
    }
}

/// How a histogram is shown.
#[derive(Clone, Copy)]
pub struct Buckets<'a> {
    /// Rising, and in the unit of the recorded values.
    pub bounds: &'a [u64],
    /// This many of that unit make one of the metric's.
    pub per_unit: f64,
}

/// Names are given without their common prefix.
#[derive(Default)]
pub struct Page(Vec<MetricFamily>);

impl Page {
    pub fn gauge(&mut self, name: &str, help: &str, value: impl Number) {
        self.gauges(name, help).add(&[], value);
    }

    pub fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.counters(name, help).add(&[], value);
    }

    pub fn gauges(&mut self, name: &str, help: &str) -> Family<'_> {
        self.family(name, help, MetricType::GAUGE)
    }

    pub fn counters(&mut self, name: &str, help: &str) -> Family<'_> {
        self.family(name, help, MetricType::COUNTER)
    }

    pub fn histograms(&mut self, name: &str, help: &str) -> Family<'_> {
        self.family(name, help, MetricType::HISTOGRAM)
    }

    fn family(&mut self, name: &str, help: &str, kind: MetricType) -> Family<'_> {
        let mut family = MetricFamily::default();
        family.set_name(format!("{PREFIX}{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        let index = self.0.len();
        self.0.push(family);
        Family(&mut self.0[index])
    }

    pub fn encode(mut self) -> prometheus::Result<String> {
        // The encoder refuses a family without samples.
        self.0.retain(|family| !family.get_metric().is_empty());
        TextEncoder::new().encode_to_string(&self.0)
    }
}

/// The samples of one metric, which differ in their labels.
pub struct Family<'a>(&'a mut MetricFamily);

impl Family<'_> {
    pub fn add(&mut self, labels: Labels, value: impl Number) {
        let mut metric = labelled(labels);
        if self.0.get_field_type() == MetricType::COUNTER {
            let mut counter = proto::Counter::default();
            counter.set_value(value.to_f64());
            metric.set_counter(counter);
        } else {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value.to_f64());
            metric.set_gauge(gauge);
        }
        self.0.mut_metric().push(metric);
    }

    /// `sum` is that of the recorded values.
    pub fn add_histogram(&mut self, labels: Labels, values: &Histogram, sum: u64, shape: Buckets) {
        let buckets = values.cumulative(shape.bounds.iter().copied()).map(|(bound, count)| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound as f64 / shape.per_unit);
            bucket.set_cumulative_count(count);
            bucket
        });
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(values.count());
        histogram.set_sample_sum(sum as f64 / shape.per_unit);
        let mut metric = labelled(labels);
        metric.set_histogram(histogram);
        self.0.mut_metric().push(metric);
    }
}

fn labelled(labels: Labels) -> Metric {
    let pairs = labels.iter().map(|&(name, value)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pair
    });
    Metric::from_label(pairs.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(page: Page) -> Vec<String> {
        let text = page.encode().unwrap();
        text.lines().filter(|line| !line.starts_with('#')).map(String::from).collect()
    }

    #[test]
    fn a_label_cannot_end_its_line_or_its_quotes() {
        let mut page = Page::default();
        page.gauges("empty", "It has no samples.");
        page.gauges("keys", "Keys.").add(&[("name", "a\"} 1\nforged\\")], 2_u64);
        assert_eq!(samples(page), [r#"rutile_keys{name="a\"} 1\nforged\\"} 2"#]);
    }

    #[test]
    fn a_histogram_is_shown_in_the_metrics_unit() {
        let (mut page, mut values) = (Page::default(), Histogram::default());
        [900, 1_500, 2_000, 5_000].into_iter().for_each(|value| values.record(value, 1));
        let shape = Buckets { bounds: &[1_000, 2_000], per_unit: 1e9 };
        page.histograms("seconds", "Time.").add_histogram(&[], &values, 9_400, shape);
        let expected = [
            r#"rutile_seconds_bucket{le="0.000001"} 1"#,
            r#"rutile_seconds_bucket{le="0.000002"} 3"#,
            r#"rutile_seconds_bucket{le="+Inf"} 4"#,
            "rutile_seconds_sum 0.0000094",
            "rutile_seconds_count 4",
        ];
        assert_eq!(samples(page), expected);
    }
}
