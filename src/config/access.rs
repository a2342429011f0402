//! The options about who may connect, how, and what is recorded of them.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rutile_commands::acl::{ConfiguredUsers, Users, stored};

use super::options::{OptionSpec, plain, switch};
use super::values::{
    Choices, MAX_INTEGER, Parsed, YES_NO, choice, integer, name_of, path, port, size, yes_no,
};
use super::{Config, file};

/// The most entries that a log may be told to keep.
const MAX_KEPT: u64 = 1_000_000;
/// Each percentile lengthens a line of INFO for every command.
const MAX_PERCENTILES: usize = 100;

#[derive(Clone, Default)]
pub struct UserOptions {
    pub password: String,
    pub file: String,
    pub all_channels: bool,
    /// Each a name and its rules.
    lines: Vec<String>,
}

impl std::fmt::Debug for UserOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("UserOptions").field("file", &self.file).finish_non_exhaustive()
    }
}

impl UserOptions {
    fn add_line(&mut self, line: &str) -> Parsed<()> {
        if line.is_empty() {
            return Ok(());
        }
        self.lines.push(line.into());
        stored::define(&mut Users::new(), line.as_bytes(), self.all_channels)
    }
}

impl Config {
    /// The users of the `user` lines or of `aclfile`, with `requirepass`.
    pub(crate) fn given_users(&self) -> anyhow::Result<ConfiguredUsers> {
        let (options, mut users) = (&self.users, Users::new());
        let mut define = |line: &[u8]| {
            stored::define(&mut users, line, options.all_channels).map_err(|error| anyhow!(error))
        };
        options.lines.iter().try_for_each(|line| define(line.as_bytes()))?;
        if !options.file.is_empty() {
            ensure!(
                options.lines.is_empty(),
                "define users with `user` or in `aclfile`, not in both"
            );
            file::each_line(&self.input_path(&options.file), |line| {
                let (word, rest) = line.split_at_checked(5).unwrap_or_default();
                let is_user = word.trim_ascii_end().eq_ignore_ascii_case(b"user");
                define(is_user.then_some(rest).context("a line must start with `user`")?)
            })?;
        }
        Ok(ConfiguredUsers::new(users, &options.password, !options.file.is_empty()))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct DiagnosticsOptions {
    slow_micros: i64,
    pub slow_kept: usize,
    /// An entry of the slow log keeps this many words, and this much of each.
    pub slow_words: usize,
    pub slow_word_bytes: usize,
    spike_ms: u64,
    pub tracks_latency: bool,
    pub refusals_kept: usize,
}

impl Default for DiagnosticsOptions {
    fn default() -> Self {
        Self {
            slow_micros: 10_000,
            slow_kept: 128,
            slow_words: 32,
            slow_word_bytes: 128,
            spike_ms: 0,
            tracks_latency: true,
            refusals_kept: 128,
        }
    }
}

impl DiagnosticsOptions {
    pub fn slow_from(self) -> Option<Duration> {
        self.slow_micros.try_into().ok().map(Duration::from_micros)
    }

    pub fn spike_from(self) -> Option<Duration> {
        (self.spike_ms > 0).then(|| Duration::from_millis(self.spike_ms))
    }
}

/// Who may send a command that is off by default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Nobody,
    /// Clients on this machine.
    Local,
    Everybody,
}

const PERMISSIONS: Choices<Permission> =
    &[("no", Permission::Nobody), ("yes", Permission::Everybody), ("local", Permission::Local)];
const CHANNELS: Choices<bool> = &[("resetchannels", false), ("allchannels", true)];

/// What CONFIG GET gives for a password of which only the hash is known.
pub const UNKNOWN_PASSWORD: &str = "(redacted)";

fn password(text: &str) -> Parsed<String> {
    match text {
        UNKNOWN_PASSWORD => Err("that stands for an unknown password, and cannot be one".into()),
        _ => Ok(text.into()),
    }
}

fn kept(text: &str) -> Parsed<usize> {
    integer(text, 0..=MAX_KEPT)
}

fn percentiles(text: &str) -> Parsed<Vec<f64>> {
    let percentile = |word: &str| match word.parse() {
        Ok(percent @ 0.0..=100.0) => Ok(percent),
        _ => Err("each percentile must be a number from 0 to 100".to_owned()),
    };
    match text.split_whitespace().count() {
        ..=MAX_PERCENTILES => text.split_whitespace().map(percentile).collect(),
        _ => Err(format!("it takes at most {MAX_PERCENTILES} percentiles")),
    }
}

pub const OPTIONS: &[OptionSpec] = &[
    plain!(
        "requirepass",
        users.password,
        password,
        "The default user's password. CONFIG SET stores its hash, for all front ends. See [users](operations.md#users)."
    )
    .live(),
    OptionSpec::new(
        "user",
        "A user's name and ACL rules. Give it once for each user.",
        |_| String::new(),
        |config, text| config.users.add_line(text),
    )
    .list(),
    plain!(
        "aclfile",
        users.file,
        path,
        "A file of `user` lines, in place of that option. A start and ACL LOAD make the users what it says, and ACL SAVE writes it."
    ),
    OptionSpec::new(
        "acl-pubsub-default",
        "The channels that a new user starts with: `resetchannels` or `allchannels`.",
        |config| name_of(config.users.all_channels, CHANNELS),
        |config, text| choice(text, CHANNELS).map(|all| config.users.all_channels = all),
    )
    .live(),
    plain!("acllog-max-len", diagnostics.refusals_kept, kept, "How many entries ACL LOG keeps.")
        .live(),
    OptionSpec::new(
        "enable-debug-command",
        "Who may send DEBUG: nobody with `no`, clients on this machine with `local`, or with `yes` any whose user may.",
        |config| name_of(config.debug_command, PERMISSIONS),
        |config, text| choice(text, PERMISSIONS).map(|who| config.debug_command = who),
    ),
    OptionSpec::new(
        "protected-mode",
        "With `yes`, only local clients may connect while the default user has no password.",
        |config| name_of(config.is_protected, YES_NO),
        |config, text| yes_no(text).map(|on| config.is_protected = on),
    )
    .live(),
    plain!("unixsocket", unix_socket, path, "The path of a Unix socket to listen on."),
    OptionSpec::new(
        "unixsocketperm",
        "That socket's permissions, in octal. With 0 they follow the umask.",
        |config| format!("{:o}", config.unix_socket_mode),
        |config, text| {
            let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o777);
            mode.map(|mode| config.unix_socket_mode = mode)
                .ok_or("argument must be an octal number between 0 and 777 inclusive".into())
        },
    ),
    plain!(
        "metrics-port",
        metrics_port,
        port,
        "The HTTP port for `/metrics`, `/healthz` and `/readyz`, on the addresses of `bind`. 0 is none."
    ),
    plain!(
        "slowlog-log-slower-than",
        diagnostics.slow_micros,
        |text: &str| if text == "-1" { Ok(-1) } else { integer(text, 0..=i64::MAX as u64) },
        "SLOWLOG records commands that take this many microseconds. -1 is off."
    )
    .live(),
    plain!("slowlog-max-len", diagnostics.slow_kept, kept, "How many entries SLOWLOG keeps.").live(),
    plain!(
        "slowlog-entry-max-argc",
        diagnostics.slow_words,
        |text| integer(text, 2..=MAX_INTEGER),
        "How many words of a command SLOWLOG keeps."
    )
    .live(),
    plain!(
        "slowlog-entry-max-string-len",
        diagnostics.slow_word_bytes,
        |text| size(text, 1..=i64::MAX as u64).map(|bytes| bytes as usize),
        "How many bytes of each word it keeps."
    )
    .live(),
    switch!(
        "latency-tracking",
        diagnostics.tracks_latency,
        "With `no`, commands are not added to the histograms of `INFO latencystats`, LATENCY HISTOGRAM and the metrics."
    )
    .live(),
    OptionSpec::new(
        "latency-tracking-info-percentiles",
        "The percentiles that `INFO latencystats` gives.",
        |config| Vec::from_iter(config.latency_percentiles.iter().map(f64::to_string)).join(" "),
        |config, text| percentiles(text).map(|all| config.latency_percentiles = all),
    )
    .list()
    .live(),
    plain!(
        "latency-monitor-threshold",
        diagnostics.spike_ms,
        |text| integer(text, 0..=i64::MAX as u64),
        "LATENCY records events that take this many milliseconds. 0 is off."
    )
    .live(),
];
