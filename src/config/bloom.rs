//! The options for new Bloom filters. A refusal is worded as RedisBloom words it.

use std::ops::RangeInclusive;

use rutile_commands::{BloomDefaults, score};

use super::options::{OptionSpec, plain};
use super::values::Parsed;

pub const OPTIONS: &[OptionSpec] = &[
    plain!("bf-error-rate", bloom.error_rate, error_rate, "The false-positive rate of a new [Bloom filter](bloom-filters.md) whose command gives none. Any above 0.25 counts as that.").live(),
    plain!("bf-initial-size", bloom.capacity, |text| number("bf-initial-size", text, BloomDefaults::CAPACITIES), "The capacity of a new Bloom filter whose command gives none.").live(),
    plain!("bf-expansion-factor", bloom.expansion, |text| number("bf-expansion-factor", text, BloomDefaults::EXPANSIONS), "The expansion of a new Bloom filter whose command gives none. With 0, no new filter scales.").live(),
];

fn error_rate(text: &str) -> Parsed<f64> {
    let rate = score::parse(text.as_bytes()).ok_or("Invalid value for `bf-error-rate`")?;
    BloomDefaults::capped_error_rate(rate).ok_or_else(|| {
        format!("Value for `bf-error-rate` must be in the range {}", BloomDefaults::ERROR_RATES)
    })
}

fn number(name: &str, text: &str, range: RangeInclusive<u64>) -> Parsed<u64> {
    let number = rutile_resp::parse_int(text.as_bytes());
    let number = number.ok_or_else(|| format!("Invalid value for `{name}`"))?;
    let (least, most) = (*range.start(), *range.end());
    BloomDefaults::within(number, range)
        .ok_or_else(|| format!("Value for `{name}` must be in the range [{least}, {most}]"))
}
