//! What commands need from the server that runs them.

use std::time::Duration;

use bytes::Bytes;
use rutile_resp::Reply;
use rutile_types::Txn;
use rutile_types::trimming::Threshold;

use crate::Result;

/// The version that clients are told, and go by when they choose features.
pub const REDIS_VERSION: &str = "7.4.0";

pub struct InfoSection {
    pub title: &'static str,
    pub fields: Vec<(String, String)>,
}

pub trait Host: crate::Transfers + Send + Sync {
    /// Time since the Unix epoch, by this server's clock.
    fn now(&self) -> Duration;

    fn databases(&self) -> u32;

    /// Whether an EXEC in which a command fails is undone.
    fn rolls_back(&self) -> bool;

    /// Whether commands that add data are to be refused.
    fn is_full(&self) -> bool;

    /// INFO's sections, but for the one on the keyspace.
    fn info(&self) -> Vec<InfoSection>;

    /// Every option and its value, leaving aside what the database has stored.
    fn options(&self) -> Vec<(&'static str, String)>;

    /// Sets all of the options, or none. Those of the database are left to `store_options`.
    fn set_options(&self, changes: &[[Bytes; 2]]) -> Result<()>;

    /// The options that belong to the database, and are stored with its data.
    fn database_option_names(&self) -> Vec<&'static str>;

    /// Every option and the value that is in force.
    fn options_with_stored(&self, txn: &mut Txn) -> Result<Vec<(&'static str, String)>>;

    /// Checks all of the changes, and stores those to options of the database.
    fn store_options(&self, txn: &mut Txn, changes: &[[Bytes; 2]]) -> Result<()>;

    /// Removes stored values, and returns how many there were.
    fn forget_options(&self, txn: &mut Txn, names: &[&str]) -> Result<u64>;

    /// The limit to which a pass trims the sorted sets that no rule governs.
    fn trim_threshold(&self, txn: &mut Txn) -> Result<Option<Threshold>>;

    /// INFO's section on those passes.
    fn trimming_info(&self, txn: &mut Txn) -> Result<InfoSection>;

    /// Ends a blocked client's wait with `reply`, and returns whether it was waiting.
    fn unblock(&self, client: u64, reply: &Reply) -> bool;

    /// Starts a clean stop, and returns at once.
    fn shut_down(&self);
}
