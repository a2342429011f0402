//! The options for collecting old versions on TiKV.

use std::time::Duration;

pub use rutile_kv_tikv::gc::Settings as GcOptions;
use rutile_kv_tikv::gc::{MIN_LIFE_TIME, Mode};

use super::options::OptionSpec;
use super::values::{Choices, Parsed, choice, name_of};

const MODES: Choices<Mode> = &[("auto", Mode::Auto), ("yes", Mode::Yes), ("no", Mode::No)];

/// In seconds, the largest first.
const UNITS: Choices<u64> = &[("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)];
/// Anything longer is more likely a slip than a wish, and would fill the disks.
const MAX_LIFE_TIME: Duration = Duration::from_secs(365 * 86_400);

pub const OPTIONS: &[OptionSpec] = &[
    OptionSpec::new(
        "tikv-gc",
        "Whether Rutile has the TiKV cluster drop old versions: `auto` only while no other program uses the cluster, `yes` always, and `no` never. `no` also stops `auto` in other namespaces.",
        |config| name_of(config.tikv_gc.mode, MODES),
        |config, text| choice(text, MODES).map(|mode| config.tikv_gc.mode = mode),
    )
    .live(),
    OptionSpec::new(
        "tikv-gc-life-time",
        "How long the TiKV cluster keeps old versions, whoever collects them: seconds, or a time such as `90m`, `1h30m` or `7d`. From `10m` to `365d`.",
        |config| show(config.tikv_gc.life_time),
        |config, text| life_time(text).map(|time| config.tikv_gc.life_time = time),
    )
    .live(),
];

fn life_time(text: &str) -> Parsed<Duration> {
    let seconds = text.parse().ok().or_else(|| with_units(text));
    let seconds = seconds.ok_or("argument must be seconds, or a time such as 10m, 1h30m or 7d")?;
    let time = Duration::from_secs(seconds);
    (MIN_LIFE_TIME..=MAX_LIFE_TIME).contains(&time).then_some(time).ok_or_else(|| {
        let (least, most) = (show(MIN_LIFE_TIME), show(MAX_LIFE_TIME));
        format!("argument must be between {least} and {most} inclusive")
    })
}

/// The seconds in whole numbers with units, as in TiDB's `10m0s`.
fn with_units(text: &str) -> Option<u64> {
    text.split_inclusive(|c: char| !c.is_ascii_digit()).try_fold(0u64, |sum, part| {
        let (number, unit) = part.split_at_checked(part.len() - 1)?;
        let seconds = number.parse::<u64>().ok()?.saturating_mul(choice(unit, UNITS).ok()?);
        Some(sum.saturating_add(seconds))
    })
}

/// In the largest unit that divides it.
fn show(time: Duration) -> String {
    let fitting = UNITS.iter().filter(|(_, seconds)| time.as_secs().is_multiple_of(*seconds));
    fitting.take(1).map(|(unit, seconds)| format!("{}{unit}", time.as_secs() / seconds)).collect()
}
