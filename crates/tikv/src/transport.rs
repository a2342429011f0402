//! gRPC channels, and what their failures say about a request.
//!
//! Channels connect on first use. Whoever sees one fail forgets it, so a connection that has gone
//! silent is replaced without keep-alive pings. Each new channel reads the TLS files, so that renewed
//! certificates are in use by the time that they are needed.

use std::error::Error as _;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustls_pki_types::pem::{self, PemObject};
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use rutile_tikv_proto::CLIENT_NAME_HEADER;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, ConnectError, Request, Response, Status};

use crate::config::{Config, Tls};
use crate::error::{Error, Failure, Reach, Result, Strain};

/// Flow-control windows that let a whole batch travel without waiting for credit.
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;

#[derive(Clone)]
pub(crate) struct Transport {
    tls: Option<Arc<Credentials>>,
    name: Option<AsciiMetadataValue>,
    pub request_timeout: Duration,
}

struct Credentials {
    files: Tls,
    last_good: Mutex<ClientTlsConfig>,
}

impl Credentials {
    fn load(files: &Tls) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { last_good: load_tls(files)?.into(), files: files.clone() }))
    }

    /// Files that are being replaced may not fit together for a moment.
    fn reload(&self) -> ClientTlsConfig {
        match load_tls(&self.files) {
            Ok(tls) => *self.last_good.lock() = tls,
            Err(error) => tracing::warn!("keeping the earlier certificates for TiKV: {error}"),
        }
        self.last_good.lock().clone()
    }
}

impl Transport {
    pub fn new(config: &Config) -> Result<Self> {
        if config.request_timeout.is_zero() {
            return Err(Error::Config("the request timeout is zero".into()));
        }
        let name = config.name.as_deref().map(str::parse).transpose();
        Ok(Self {
            name: name.map_err(|_| Error::Config("the client name is not printable".into()))?,
            tls: config.tls.as_ref().map(Credentials::load).transpose()?,
            request_timeout: config.request_timeout,
        })
    }

    /// A scheme in `address` is ignored, so that no server can talk this client out of TLS.
    pub fn channel(&self, address: &str) -> Result<Channel> {
        let invalid = |error: tonic::transport::Error| {
            Error::Config(format!("cannot connect to {address}: {}", root_cause(&error)))
        };
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let mut endpoint = Endpoint::from_shared(format!("{scheme}://{}", host_port(address)))
            .map_err(invalid)?
            .connect_timeout(self.request_timeout)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        if let Some(tls) = &self.tls {
            // A certificate names an IPv6 address without the brackets of a URL.
            let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
            let tls = tls.reload().domain_name(host);
            endpoint = endpoint.tls_config(tls).map_err(invalid)?;
        }
        Ok(endpoint.connect_lazy())
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(name) = &self.name {
            request.metadata_mut().insert(CLIENT_NAME_HEADER, name.clone());
        }
        request
    }
}

pub(crate) fn host_port(address: &str) -> &str {
    address.split_once("://").map_or(address, |(_, rest)| rest)
}

/// Waits for the reply of `server`, which names it in errors.
pub(crate) async fn reply<T>(
    server: &str,
    until: Instant,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Failure> {
    match tokio::time::timeout_at(until.into(), call).await {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status)) => Err(classify(server, &status)),
        Err(_) => Err(silence(server)),
    }
}

pub(crate) fn silence(server: &str) -> Failure {
    Failure::retry(Reach::Unanswered, format!("{server}: no reply in time"))
}

pub(crate) fn classify(server: &str, status: &Status) -> Failure {
    let cause = match status.source() {
        Some(source) => format!("{server}: {}", root_cause(source)),
        None => format!("{server}: {:?}: {}", status.code(), status.message()),
    };
    let mut sources = std::iter::successors(status.source(), |&error| error.source());
    match status.code() {
        // A store of another cluster has the address, perhaps only until PD knows the new one.
        Code::InvalidArgument if status.message().contains("cluster id") => {
            Failure::retry(Reach::Sent, cause)
        }
        // With a source, the code is tonic's word for a connection that was closed.
        Code::ResourceExhausted if status.source().is_none() => {
            Failure::strained(Strain::Busy(Duration::ZERO), cause)
        }
        Code::InvalidArgument
        | Code::OutOfRange
        | Code::PermissionDenied
        | Code::Unauthenticated
        | Code::Unimplemented => Failure::rejected(cause),
        _ if sources.any(|error| error.is::<ConnectError>()) => {
            Failure::retry(Reach::Unsent, cause)
        }
        _ => Failure::retry(Reach::Sent, cause),
    }
}

/// The outer layers of a transport error say only that it is one.
fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

fn load_tls(files: &Tls) -> Result<ClientTlsConfig> {
    let ca = read_pem::<CertificateDer>(&files.ca, "certificate")?;
    let certificate = read_pem::<CertificateDer>(&files.certificate, "certificate")?;
    let key = read_pem::<PrivateKeyDer>(&files.key, "private key")?;
    let tls = ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(ca))
        .identity(Identity::from_pem(certificate, key));
    // Nothing is dialled: this only has rustls compare the key with the certificate.
    match Endpoint::from_static("https://localhost").tls_config(tls.clone()) {
        Ok(_) => Ok(tls),
        Err(error) => Err(Error::TlsFile {
            path: files.key.clone(),
            cause: format!("with {}: {}", files.certificate.display(), root_cause(&error)),
        }),
    }
}

fn read_pem<T: PemObject>(path: &Path, kind: &str) -> Result<Vec<u8>> {
    let unusable = |cause| Error::TlsFile { path: path.into(), cause };
    let text = std::fs::read(path).map_err(|error| unusable(error.to_string()))?;
    match T::from_pem_slice(&text) {
        Ok(_) => Ok(text),
        Err(pem::Error::NoItemsFound) => Err(unusable(format!("it holds no {kind} in PEM form"))),
        Err(error) => Err(unusable(error.to_string())),
    }
}
