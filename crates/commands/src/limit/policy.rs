//! Redis's eviction policies, and the options that tune them.

use rutile_data::keyspace::eviction::Scope;

/// Which keys go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    LeastRecentlyUsed,
    LeastFrequentlyUsed,
    LeastRecentlyModified,
    SoonestToExpire,
    Random,
}

impl Order {
    /// Whether it needs the [access table](super::AccessTable).
    pub fn needs_touches(self) -> bool {
        !matches!(self, Self::SoonestToExpire | Self::Random)
    }
}

/// `None` is `noeviction`.
pub type Policy = Option<(Scope, Order)>;

/// In the order in which Redis lists them.
pub const POLICIES: &[(&str, Policy)] = &[
    ("volatile-lru", Some((Scope::Volatile, Order::LeastRecentlyUsed))),
    ("volatile-lfu", Some((Scope::Volatile, Order::LeastFrequentlyUsed))),
    ("volatile-random", Some((Scope::Volatile, Order::Random))),
    ("volatile-ttl", Some((Scope::Volatile, Order::SoonestToExpire))),
    ("volatile-lrm", Some((Scope::Volatile, Order::LeastRecentlyModified))),
    ("allkeys-lru", Some((Scope::AllKeys, Order::LeastRecentlyUsed))),
    ("allkeys-lfu", Some((Scope::AllKeys, Order::LeastFrequentlyUsed))),
    ("allkeys-random", Some((Scope::AllKeys, Order::Random))),
    ("allkeys-lrm", Some((Scope::AllKeys, Order::LeastRecentlyModified))),
    ("noeviction", None),
];

/// How a key's frequency rises and falls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrequencyOptions {
    /// The larger it is, the more uses each further step up takes.
    pub log_factor: u32,
    /// The frequency falls by one for each this many minutes without a use. With 0 it never does.
    pub decay_minutes: u32,
}

impl Default for FrequencyOptions {
    fn default() -> Self {
        Self { log_factor: 10, decay_minutes: 1 }
    }
}
