//! What a database stores beside its keys, for all of its front ends.

pub mod backup;
pub mod caps;
pub(crate) mod logged_keys;
pub(crate) mod logged_settings;
pub mod membership;
pub mod replication;
pub mod shards;
pub mod table;
pub mod trimming;
