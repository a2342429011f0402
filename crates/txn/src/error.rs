pub type Result<T> = std::result::Result<T, Error>;

/// After any error but `WrongType` the transaction may hold half an operation, and must be rolled
/// back to its last savepoint.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the key holds another type")]
    WrongType,
    /// A read-only transaction met something to write, such as an expired key.
    #[error("the transaction is read-only")]
    NeedsWrite,
    /// The work has outgrown its budget, and should run where it holds nobody up.
    #[error("the work budget is spent")]
    OverBudget,
    #[error("the transaction writes more than {} bytes", crate::MAX_TRANSACTION_BYTES)]
    TooLarge,
    /// A serialized value contradicts itself, which showed only as it was stored.
    #[error("Bad data format: {0}")]
    Malformed(&'static str),
    /// A script has been killed, or a script or a value has met a limit. The text is the client's error.
    #[error("{0}")]
    Stopped(&'static str),
    /// A script has run to its end, but its result must not stand. The text is the client's error.
    #[error("{0}")]
    ScriptFailed(String),
    /// A later release has written something that this one does not know. The text names it.
    #[error("{0}")]
    Unsupported(String),
    #[error("stored data is damaged: {0}")]
    Corrupt(&'static str),
    #[error(transparent)]
    Store(#[from] rutile_kv::Error),
}
