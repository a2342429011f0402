//! The options about the process and its sockets.

use super::options::{OptionSpec, plain};
use super::values::{Choices, MAX_INTEGER, choice, integer, name_of, path};

#[derive(Clone, Debug)]
pub struct ProcessOptions {
    pub log_file: String,
    pub pid_file: String,
    /// With `None`, systemd is notified if it has given the process a socket for that.
    pub tells_systemd: Option<bool>,
    pub keepalive_seconds: u64,
    pub backlog: i32,
}

impl Default for ProcessOptions {
    fn default() -> Self {
        Self {
            log_file: String::new(),
            pid_file: String::new(),
            tells_systemd: Some(false),
            keepalive_seconds: 300,
            backlog: 1024,
        }
    }
}

const SUPERVISORS: Choices<Option<bool>> =
    &[("no", Some(false)), ("systemd", Some(true)), ("auto", None)];
/// Linux takes no more.
const MAX_KEEPALIVE_SECONDS: u64 = 32_767;

pub const OPTIONS: &[OptionSpec] = &[
    plain!("tcp-keepalive", process.keepalive_seconds, |text| integer(text, 0..=MAX_KEEPALIVE_SECONDS), "A new connection is probed when it has been silent for this many seconds, and closed if it is dead after as many again. 0 is off.").live(),
    plain!("tcp-backlog", process.backlog, |text| integer(text, 0..=MAX_INTEGER), "How many connections may wait to be accepted."),
    plain!("logfile", process.log_file, path, "A file to append the log to, in place of standard error. It may be rotated at any time."),
    plain!("pidfile", process.pid_file, path, "A file that holds the process's id while the server runs."),
    OptionSpec::new(
        "supervised",
        "With `systemd` or `auto`, the server tells systemd when it is ready, and when it is stopping.",
        |config| name_of(config.process.tells_systemd, SUPERVISORS),
        |config, text| choice(text, SUPERVISORS).map(|tells| config.process.tells_systemd = tells),
    ),
];
