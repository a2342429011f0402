//! What commands need from the server that runs them.

use std::time::Duration;

use bytes::Bytes;
use rutile_resp::Reply;

use crate::Result;

pub use rutile_script::REDIS_VERSION;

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

    fn scripting(&self) -> &crate::scripting::Scripting;

    fn script_limits(&self) -> crate::scripting::Limits;

    /// Starts a clean stop, and returns at once.
    fn shut_down(&self);
}
