//! The options for replicating from a Redis master.

use std::net::IpAddr;
use std::time::Duration;

use rutile_commands::ReplicaOptions;

use super::options::{OptionSpec, plain, switch};
use super::values::{self, MAX_INTEGER, integer, port};

#[derive(Clone)]
pub struct Replication {
    pub master: Option<(String, u16)>,
    pub user: String,
    pub password: String,
    pub replica: ReplicaOptions,
    pub announced_ip: String,
    pub announced_port: u16,
    pub source_address: Option<IpAddr>,
    pub hides_user_data: bool,
}

impl std::fmt::Debug for Replication {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Replication").field("master", &self.master).finish_non_exhaustive()
    }
}

impl Default for Replication {
    fn default() -> Self {
        Self {
            master: None,
            user: String::new(),
            password: String::new(),
            replica: ReplicaOptions {
                serves_stale_data: true,
                priority: 100,
                is_announced: true,
                timeout: Duration::from_secs(60),
            },
            announced_ip: String::new(),
            announced_port: 0,
            source_address: None,
            hides_user_data: false,
        }
    }
}

pub const OPTIONS: &[OptionSpec] = &[
    OptionSpec::new(
        "replicaof",
        "The `host port` of a Redis to follow. It is ignored once the database has writes of its own, or has followed another or been cut over.",
        |config| config.replication.master.iter().map(|(host, port)| format!("{host} {port}")).collect(),
        |config, text| values::master(text).map(|master| config.replication.master = master),
    )
    .list(),
    plain!("masteruser", replication.user, values::text, "The user as whom to follow a Redis.").live(),
    plain!("masterauth", replication.password, values::text, "The password with which to follow a Redis.").live(),
    switch!("replica-serve-stale-data", replication.replica.serves_stale_data, "With `no`, clients get MASTERDOWN while the link to the master is down.").live(),
    plain!("replica-priority", replication.replica.priority, |text| integer(text, 0..=MAX_INTEGER), "A Sentinel promotes the replica with the lowest priority, and never one with 0.").live(),
    switch!("replica-announced", replication.replica.is_announced, "With `no`, a Sentinel does not name this server to its clients as a replica.").live(),
    plain!("replica-announce-ip", replication.announced_ip, values::text, "The address that the master is to list for this server, in place of the one that it connects from.").live(),
    plain!("replica-announce-port", replication.announced_port, port, "The same for the port. With 0 it is the one listened on.").live(),
    OptionSpec::new(
        "repl-timeout",
        "After this many seconds of silence, the connection to the master is made anew, or a replica is dropped.",
        |config| config.replication.replica.timeout.as_secs().to_string(),
        |config, text| integer(text, 1..=MAX_INTEGER).map(|n| config.replication.replica.timeout = Duration::from_secs(n)),
    )
    .live(),
    OptionSpec::new(
        "bind-source-addr",
        "The IP address from which to connect to a master, or to the target of MIGRATE.",
        |config| config.replication.source_address.iter().map(IpAddr::to_string).collect(),
        |config, text| {
            let address = (!text.is_empty()).then(|| text.parse()).transpose();
            address.map(|address| config.replication.source_address = address).map_err(|_| format!("{text:?} is not an IP address"))
        },
    )
    .live(),
    switch!("hide-user-data-from-log", replication.hides_user_data, "With `yes`, the log does not say why following has stopped, as the cause can name a key. `INFO replication` does.").live(),
];
