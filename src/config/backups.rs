//! The options for continuous backups.

use std::fmt;

use super::Config;
use super::options::{MAX_SIZE, OptionSpec, plain};
use super::values::{Choices, Parsed, choice, name_of, path, size};

#[derive(Clone, Debug)]
pub struct BackupOptions {
    /// A folder or an S3 URL. Backups are off while it is empty.
    pub target: String,
    pub interval: Span,
    pub snapshot_interval: Span,
    pub retention: Span,
    pub backlog_bytes: u64,
    pub s3: S3Options,
}

#[derive(Clone, Debug, Default)]
pub struct S3Options {
    pub endpoint: String,
    pub region: String,
    pub credentials: Credentials,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Credentials {
    #[default]
    Keys,
    /// The machine's, container's or pod's role, unless there are keys.
    Instance,
}

const CREDENTIALS: Choices<Credentials> =
    &[("keys", Credentials::Keys), ("instance", Credentials::Instance)];

/// A length of time, which is written with a unit.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub ms: u64,
}

const DAY_MS: u64 = 86_400_000;
const UNITS: Choices<u64> =
    &[("d", DAY_MS), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
const MIN_SPAN_MS: u64 = 10;
const MAX_SPAN_MS: u64 = 36_500 * DAY_MS;
/// The change log forgets a reader that is silent for an hour.
const MAX_INTERVAL_MS: u64 = 600_000;

impl Span {
    /// The unit is required, so that `7` cannot mean seconds to us and days to its author.
    fn parse(text: &str, max_ms: u64) -> Parsed<Self> {
        let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let (Ok(count), Ok(unit)) = (digits.parse::<u64>(), choice(&text[digits.len()..], UNITS))
        else {
            return Err("it takes a number and a unit, as in 500ms, 30s, 15m, 12h or 7d".into());
        };
        let ms = count.checked_mul(unit).filter(|ms| (MIN_SPAN_MS..=max_ms).contains(ms));
        let refusal = || format!("it must be between {MIN_SPAN_MS}ms and {}", Self { ms: max_ms });
        ms.map(|ms| Self { ms }).ok_or_else(refusal)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let largest = UNITS.iter().find(|(_, unit)| self.ms.is_multiple_of(*unit));
        let (name, unit) = largest.unwrap_or(&("ms", 1));
        write!(f, "{}{name}", self.ms / unit)
    }
}

impl Default for BackupOptions {
    fn default() -> Self {
        Self {
            target: String::new(),
            interval: Span { ms: 2000 },
            snapshot_interval: Span { ms: DAY_MS },
            retention: Span { ms: 7 * DAY_MS },
            backlog_bytes: 1 << 30,
            s3: S3Options::default(),
        }
    }
}

impl Config {
    /// Backups give way at this much free space, well before writes are refused.
    pub(crate) fn backup_min_free_bytes(&self) -> u64 {
        self.min_free_bytes.saturating_mul(2)
    }
}

fn is_plain(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Splits what follows `s3://`.
pub fn bucket_and_prefix(place: &str) -> Parsed<(&str, object_store::path::Path)> {
    let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
    let prefix = object_store::path::Path::parse(prefix).ok();
    let prefix = prefix.filter(|_| !bucket.is_empty() && is_plain(bucket));
    Ok((bucket, prefix.ok_or("an S3 URL is s3://bucket or s3://bucket/prefix")?))
}

fn region(text: &str) -> Parsed<String> {
    is_plain(text).then(|| text.into()).ok_or("it must be a name such as eu-west-1".into())
}

fn target(text: &str) -> Parsed<String> {
    match text.split_once("://") {
        None => path(text),
        Some(("s3", place)) => bucket_and_prefix(place).map(|_| text.into()),
        Some(_) => Err("it is neither a folder nor an s3:// URL".into()),
    }
}

/// CONFIG GET and the log show it, so it must hold no password.
fn endpoint(text: &str) -> Parsed<String> {
    let rest = text.strip_prefix("https://").or(text.strip_prefix("http://"));
    let is_url = rest.is_some_and(|rest| !rest.is_empty() && !rest.contains('@'))
        && reqwest::Url::parse(text).is_ok();
    match is_url || text.is_empty() {
        true => Ok(text.into()),
        false => Err("it must be an https:// or http:// URL, with no user or password".into()),
    }
}

pub const OPTIONS: &[OptionSpec] = &[
    plain!("backup-dir", backups.target, target, "A folder or `s3://bucket/prefix` for [continuous backups](backups.md). With none there are none."),
    plain!("backup-interval", backups.interval, |text| Span::parse(text, MAX_INTERVAL_MS), "How often new writes are added to the backup.").live(),
    plain!("backup-snapshot-interval", backups.snapshot_interval, |text| Span::parse(text, MAX_SPAN_MS), "How often the backup gets a new snapshot, if anything has changed.").live(),
    plain!("backup-retention", backups.retention, |text| Span::parse(text, MAX_SPAN_MS), "How far back a restore can go. What only older moments need is deleted."),
    plain!("backup-backlog-size", backups.backlog_bytes, |text| size(text, 1..=MAX_SIZE), "How much of the change log the store keeps while the backup is behind. Beyond that the backup starts afresh, with a snapshot.").live(),
    plain!("backup-s3-endpoint", backups.s3.endpoint, endpoint, "The URL of an S3 server other than Amazon's."),
    plain!("backup-s3-region", backups.s3.region, region, "The bucket's region. Without it, that is `AWS_REGION` or else `us-east-1`."),
    OptionSpec::new(
        "backup-s3-credentials",
        "With `keys`, S3 needs `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. With `instance` and no keys, the role of the machine, container or pod is used.",
        |config| name_of(config.backups.s3.credentials, CREDENTIALS),
        |config, text| choice(text, CREDENTIALS).map(|choice| config.backups.s3.credentials = choice),
    ),
];
