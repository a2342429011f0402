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
    /// The number of subscriptions of each kind, indexed by topic.
    pub subscriptions: [u32; 3],
    /// The commands that MULTI has queued.
    pub queued: Option<u64>,
    pub watches: u64,
    pub input_bytes: u64,
    pub output_bytes: u64,
    pub command: Option<&'static Command>,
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
