//! The options that bound the data's size and the process's memory.

use rutile_commands::limit::{FrequencyOptions, POLICIES, Policy};

use super::Config;
use super::options::{MAX_SIZE, OptionSpec, plain};
use super::values::{MAX_INTEGER, Parsed, choice, integer, name_of, size};

/// However low `maxmemory` is, it shrinks no cache or table below this.
const MIN_SHARE_BYTES: u64 = 1 << 20;

/// What all front ends share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EvictionOptions {
    /// 0 is no limit.
    max_data_bytes: u64,
    pub policy: Policy,
    pub samples: u64,
    pub frequency: FrequencyOptions,
}

impl Default for EvictionOptions {
    fn default() -> Self {
        Self { max_data_bytes: 0, policy: None, samples: 5, frequency: FrequencyOptions::default() }
    }
}

impl EvictionOptions {
    /// The bound on the data's size, or 0. Under `noeviction`, `maxmemory` is none: in a file from Redis
    /// it says how much memory the machine has, and the data may well outgrow that.
    pub fn limit(&self, memory: MemoryOptions) -> u64 {
        match self.max_data_bytes {
            0 if self.policy.is_some() && memory.may_bound_data => memory.max_bytes,
            given => given,
        }
    }

    pub fn policy_name(&self) -> String {
        name_of(self.policy, POLICIES)
    }
}

/// What is each front end's own.
#[derive(Clone, Copy, Debug)]
pub struct MemoryOptions {
    /// 0 is no limit.
    pub max_bytes: u64,
    /// Whether this process has been given an eviction policy, or `maxmemory` by CONFIG SET. A policy
    /// that is merely stored may have been meant for another `maxmemory`, which was not.
    pub(super) may_bound_data: bool,
    access_table_bytes: u64,
    for_clients: ClientMemory,
}

#[derive(Clone, Copy, Debug)]
enum ClientMemory {
    Bytes(u64),
    /// Of `maxmemory`.
    Percent(u64),
}

impl Default for MemoryOptions {
    fn default() -> Self {
        Self {
            max_bytes: 0,
            may_bound_data: false,
            access_table_bytes: 32 << 20,
            for_clients: ClientMemory::Bytes(0),
        }
    }
}

impl MemoryOptions {
    /// `wanted`, unless that is more than one in `parts` of `maxmemory`.
    fn share(self, wanted: u64, parts: u64) -> u64 {
        match self.max_bytes {
            0 => wanted,
            max => wanted.min((max / parts).max(MIN_SHARE_BYTES)),
        }
    }

    pub fn access_table_bytes(self) -> u64 {
        self.share(self.access_table_bytes, 16)
    }

    /// The bound on all connections' buffers, or 0.
    pub fn client_bytes(self) -> u64 {
        match self.for_clients {
            ClientMemory::Bytes(bytes) => bytes,
            ClientMemory::Percent(percent) => self.max_bytes / 100 * percent,
        }
    }
}

impl Config {
    /// `cache-size` and `memtable-size`, as far as `maxmemory` allows. Two memtables can be full at once.
    pub(crate) fn store_memory(&self) -> (u64, u64) {
        (self.memory.share(self.cache_bytes, 3), self.memory.share(self.memtable_bytes, 8))
    }
}

/// Whether the evictor has to hear of a change to this option.
pub fn concerns_evictor(name: &[u8]) -> bool {
    OPTIONS.iter().any(|option| {
        option.name != "maxmemory-clients" && name.eq_ignore_ascii_case(option.name.as_bytes())
    })
}

fn client_memory(text: &str) -> Parsed<ClientMemory> {
    match text.strip_suffix('%') {
        Some(percent) => integer(percent, 0..=100)
            .map(ClientMemory::Percent)
            .map_err(|_| "percentage argument must be less or equal to 100".into()),
        None => size(text, 0..=MAX_SIZE).map(ClientMemory::Bytes),
    }
}

fn non_negative(text: &str) -> Parsed<u32> {
    integer(text, 0..=MAX_INTEGER)
}

pub const OPTIONS: &[OptionSpec] = &[
    plain!("max-data-size", store_wide.eviction.max_data_bytes, |text| size(text, 0..=MAX_SIZE), "The [size of the data](eviction.md) beyond which `maxmemory-policy` applies. With 0 there is no limit but `maxmemory` under an eviction policy.").store_wide(),
    OptionSpec::new(
        "maxmemory-policy",
        "Which keys are [evicted](eviction.md#policies) at the limit. With `noeviction` none is, and commands that add data are refused.",
        |config| config.store_wide.eviction.policy_name(),
        |config, text| {
            let policy = choice(text, POLICIES)?;
            (config.store_wide.eviction.policy, config.memory.may_bound_data) = (policy, policy.is_some());
            Ok(())
        },
    )
    .store_wide(),
    plain!("maxmemory-samples", store_wide.eviction.samples, |text| integer(text, 1..=64), "How many keys are looked at for each that is evicted.").store_wide(),
    plain!("lfu-log-factor", store_wide.eviction.frequency.log_factor, non_negative, "The larger it is, the more uses it takes to raise a key's frequency.").store_wide(),
    plain!("lfu-decay-time", store_wide.eviction.frequency.decay_minutes, non_negative, "A key's frequency falls by one for each this many minutes without a use. With 0 it never does.").store_wide(),
    plain!("maxmemory", memory.max_bytes, |text| size(text, 0..=u64::MAX), "[Shrinks the caches](eviction.md#memory) to fit a process of this size. With an eviction policy and no `max-data-size`, it also bounds the data. With 0 it does neither.").live(),
    plain!("access-table-size", memory.access_table_bytes, |text| size(text, 4 << 10..=64 << 30), "The memory in which an LRU, LFU or LRM policy remembers the use of keys, at 8 bytes each. A change forgets them.").live(),
    OptionSpec::new(
        "maxmemory-clients",
        "While all connections' buffers together exceed this size, or this percentage of `maxmemory`, the largest is closed. With 0 there is no limit.",
        |config| match config.memory.for_clients {
            ClientMemory::Bytes(bytes) => bytes.to_string(),
            ClientMemory::Percent(percent) => format!("{percent}%"),
        },
        |config, text| client_memory(text).map(|limit| config.memory.for_clients = limit),
    )
    .live(),
];
