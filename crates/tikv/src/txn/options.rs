//! What a caller may ask of a commit, beyond its mutations.

/// Settings for one commit.
#[derive(Clone, Copy, Debug, Default)]
pub struct CommitOptions {
    /// Lets it through on stores whose disks are nearly full. It is for commits that make room, and
    /// for the few small ones without which no room could be made.
    pub may_use_reserve: bool,
    /// How its [`Mutation::Lock`](crate::Mutation::Lock)s are checked.
    pub read_check: ReadCheck,
}

/// How a commit makes sure that the keys which it has only read are unchanged. Each way keeps
/// transactions strictly serializable, in the order of their commit timestamps, and they can be mixed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReadCheck {
    /// Locks them along with the writes. That adds no round trip, but two transactions that read
    /// the same key conflict.
    #[default]
    Lock,
    /// Looks at them between the two phases, and leaves no trace on them. Readers of a key then do
    /// not conflict, but the commit takes five round trips where it could have taken two, and readers
    /// of what it writes wait for it. Another commit that locks such a key counts as a change.
    Validate,
    /// Validates the keys on which this client's locks have lately met other transactions, and
    /// locks the rest. A large commit locks them all.
    Adaptive,
}
