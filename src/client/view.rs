//! A copy of what a connection is doing.

use std::sync::Arc;
use std::time::Duration;

use rutile_commands::{ClientAttributes, Command};
use rutile_data::Db;

/// A connection as CLIENT LIST shows it.
pub struct ClientView {
    pub id: u64,
    pub address: Arc<str>,
    pub local_address: Arc<str>,
    pub descriptor: i32,
    pub age: Duration,
    pub idle: Duration,
    pub attributes: Arc<ClientAttributes>,
    pub db: Db,
    pub is_resp3: bool,
    pub is_blocked: bool,
    /// What blocks it is a pause or WAIT, and so it is in no wait queue.
    pub is_postponed: bool,
    /// The number of subscriptions of each kind, indexed by topic.
    pub subscriptions: [u32; 3],
    /// The commands that MULTI has queued.
    pub queued: Option<u64>,
    pub watches: u64,
    pub input_bytes: u64,
    pub output_bytes: u64,
    pub command: Option<&'static Command>,
    pub traffic: Traffic,
}

/// What has passed through a connection since it opened.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub reads: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// Commands, and the number of times that some were parsed together.
    pub parsed: u64,
    pub pipelines: u64,
    /// Those of the commands that are neither waiting nor running.
    pub finished: u64,
}

impl Traffic {
    pub(super) fn to_array(self) -> [u64; 6] {
        [
            self.reads,
            self.bytes_read,
            self.bytes_written,
            self.parsed,
            self.pipelines,
            self.finished,
        ]
    }

    pub(super) fn from_array(counts: [u64; 6]) -> Self {
        let [reads, bytes_read, bytes_written, parsed, pipelines, finished] = counts;
        Self { reads, bytes_read, bytes_written, parsed, pipelines, finished }
    }
}

impl ClientView {
    pub fn is_subscribed(&self) -> bool {
        self.subscriptions != [0; 3]
    }

    /// Whether the client is a subscriber or a monitor, and so gets output without sending
    /// requests.
    pub fn is_subscriber_or_monitor(&self) -> bool {
        self.is_subscribed() || self.attributes.is_monitor
    }
}
