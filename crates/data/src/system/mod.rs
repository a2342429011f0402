//! What a database stores beside its keys, for all of its front ends.

pub mod caps;
pub mod membership;
pub mod replication;
pub mod shards;
pub mod table;
pub mod trimming;
