//! What commands need from the server that runs them.

use std::time::Duration;

use bytes::Bytes;
use rutile_resp::Reply;
use rutile_types::stream::NodeLimits;

use crate::Result;

/// The version that clients are told, and go by when they choose features.
pub const REDIS_VERSION: &str = "7.4.0";

pub struct InfoSection {
    pub title: &'static str,
    pub fields: Vec<(String, String)>,
}

pub trait Host: Send + Sync {
    /// Time since the Unix epoch, by this server's clock.
    fn now(&self) -> Duration;

    fn databases(&self) -> u32;

    /// Whether an EXEC in which a command fails is undone.
    fn rolls_back(&self) -> bool;

    /// The size of the nodes in which approximate trimming removes a stream's entries.
    fn stream_nodes(&self) -> NodeLimits;

    /// Whether commands that add data are to be refused.
    fn is_full(&self) -> bool;

    /// INFO's sections, but for the one on the keyspace.
    fn info(&self) -> Vec<InfoSection>;

    /// Every option and its value.
    fn options(&self) -> Vec<(&'static str, String)>;

    /// Sets all of the options, or none.
    fn set_options(&self, changes: &[[Bytes; 2]]) -> Result<()>;

    /// Ends a blocked client's wait with `reply`, and returns whether it was waiting.
    fn unblock(&self, client: u64, reply: &Reply) -> bool;

    /// Starts a clean stop, and returns at once.
    fn shut_down(&self);
}
