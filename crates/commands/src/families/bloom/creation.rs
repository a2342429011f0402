//! What a new filter is made from: the `bf-*` options, and the arguments of BF.RESERVE and BF.INSERT.

use std::ops::RangeInclusive;

use rutile_data::bloom::Parameters;
use rutile_resp::parse_int;

use crate::families::prelude::*;
use crate::score;

/// What a filter gets where its command is silent.
#[derive(Clone, Copy, Debug)]
pub struct BloomDefaults {
    pub error_rate: f64,
    pub capacity: u64,
    /// With 0, a filter does not scale.
    pub expansion: u64,
}

impl Default for BloomDefaults {
    fn default() -> Self {
        Self { error_rate: 0.01, capacity: 100, expansion: 2 }
    }
}

impl BloomDefaults {
    pub const CAPACITIES: RangeInclusive<u64> = 1..=1 << 30;
    pub const EXPANSIONS: RangeInclusive<u64> = 0..=32_768;
    /// How an error message gives the valid error rates.
    pub const ERROR_RATES: &str = "(0.000000, 1.000000)";

    /// The error rate that stands for `rate`, or `None` if that is not between 0 and 1.
    pub fn capped_error_rate(rate: f64) -> Option<f64> {
        const MAX_ERROR_RATE: f64 = 0.25;
        (rate > 0.0 && rate < 1.0).then_some(rate.min(MAX_ERROR_RATE))
    }

    /// The number, if it is in the range.
    pub fn within(number: i64, range: RangeInclusive<u64>) -> Option<u64> {
        u64::try_from(number).ok().filter(|number| range.contains(number))
    }

    pub(super) fn parameters(self) -> Parameters {
        let Self { error_rate, capacity, expansion } = self;
        Parameters { error_rate, capacity, expansion: expansion as u32, is_scaling: expansion > 0 }
    }
}

/// As in RedisBloom, a keyword counts wherever it stands, even as the key, and other words are ignored.
pub fn parse_reserve(mut args: Args, defaults: BloomDefaults) -> Result<Parameters> {
    let words @ [_, error_rate, capacity, options @ ..] = args.rest() else {
        return Err(Error::arity(args.command));
    };
    if options.len() > 3 {
        return Err(Error::arity(args.command));
    }
    let error_rate = score::parse(error_rate).ok_or(Error::fixed("ERR bad error rate"))?;
    let error_rate = BloomDefaults::capped_error_rate(error_rate).ok_or_else(|| {
        Error::other(format_args!("error rate must be in the range {}", BloomDefaults::ERROR_RATES))
    })?;
    let capacity = parse_int(capacity).ok_or(Error::fixed("ERR bad capacity"))?;
    let capacity = in_range("capacity", capacity, BloomDefaults::CAPACITIES)?;
    let mut parameters = Parameters { error_rate, capacity, ..defaults.parameters() };

    let find = |keyword: &[u8]| words.iter().position(|word| word.eq_ignore_ascii_case(keyword));
    parameters.is_scaling &= find(b"nonscaling").is_none();
    if let Some(at) = find(b"expansion") {
        let expansion = words.get(at + 1).ok_or(Error::fixed("ERR no expansion"))?;
        let expansion = parse_int(expansion).ok_or(Error::fixed("ERR bad expansion"))?;
        if expansion != 0 && !parameters.is_scaling {
            return Err(Error::fixed("Nonscaling filters cannot expand"));
        }
        parameters.expansion = in_range("expansion", expansion, BloomDefaults::EXPANSIONS)? as u32;
        parameters.is_scaling = expansion != 0;
    }
    Ok(parameters)
}

fn in_range(name: &str, number: i64, range: RangeInclusive<u64>) -> Result<u64> {
    let (least, most) = (*range.start(), *range.end());
    BloomDefaults::within(number, range)
        .ok_or_else(|| Error::other(format_args!("{name} must be in the range [{least}, {most}]")))
}

/// Reads the options, and leaves the items in `args`. `None` stands for NOCREATE.
///
/// As in RedisBloom, a keyword is known by as few letters as tell it from the others.
pub fn parse_insert(args: &mut Args, defaults: BloomDefaults) -> Result<Option<Parameters>> {
    let (mut parameters, mut may_create) = (defaults.parameters(), true);
    let next = |args: &mut Args| args.optional().cloned().ok_or_else(|| Error::arity(args.command));
    let number = |text: Bytes, range, error: &'static str| {
        let number = parse_int(&text).and_then(|number| BloomDefaults::within(number, range));
        number.ok_or(Error::fixed(error))
    };
    loop {
        let keyword = next(args)?;
        match &*Word::new(&keyword[..keyword.len().min(3)]) {
            [b'i', ..] => break,
            [b'e', b'r', ..] => {
                let rate = score::parse(&next(args)?).and_then(BloomDefaults::capped_error_rate);
                parameters.error_rate = rate.ok_or(Error::fixed("Bad error rate"))?;
            }
            [b'e', ..] => {
                let expansion = number(next(args)?, BloomDefaults::EXPANSIONS, "Bad expansion")?;
                parameters.expansion = expansion as u32;
            }
            [b'c', ..] => {
                parameters.capacity =
                    number(next(args)?, BloomDefaults::CAPACITIES, "Bad capacity")?;
            }
            [b'n', _, b'c'] => may_create = false,
            [b'n', ..] => parameters.is_scaling = false,
            _ => return Err(Error::fixed("Unknown argument received")),
        }
    }
    if args.is_empty() {
        return Err(Error::arity(args.command));
    }
    parameters.is_scaling &= parameters.expansion > 0;
    Ok(may_create.then_some(parameters))
}
