//! What a client needs to know before it connects.

use std::path::PathBuf;
use std::time::Duration;

const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// Settings for [`Client::connect`](crate::Client::connect).
#[derive(Clone, Debug)]
pub struct Config {
    /// PD members as `host:port`. One that answers is enough: it names the others.
    pub pd: Vec<String>,
    /// Mutual TLS to PD and to every store, or plain text if `None`.
    pub tls: Option<Tls>,
    /// Sent with every request, in the gRPC metadata key `rutile-client`.
    pub name: Option<String>,
    /// How long a server may stay silent before the request is sent again. A store that keeps
    /// missing it is given longer, since it may only be slow.
    pub request_timeout: Duration,
}

impl Config {
    /// Plain-text settings for the cluster with these PD members.
    pub fn new(pd: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            pd: pd.into_iter().map(Into::into).collect(),
            tls: None,
            name: None,
            request_timeout: DEFAULT_REQUEST_TIMEOUT,
        }
    }
}

/// The PEM files for mutual TLS. They are read again for each new connection.
#[derive(Clone, Debug)]
pub struct Tls {
    /// The authority that signed the servers' certificates.
    pub ca: PathBuf,
    /// This client's certificate chain.
    pub certificate: PathBuf,
    /// The private key of `certificate`.
    pub key: PathBuf,
}
