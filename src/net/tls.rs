//! TLS for clients and to other servers, from files that can be read again while the server runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::{NoServerSessionStorage, ServerSessionMemoryCache};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ClientConfig, ServerConfig, SupportedProtocolVersion, version};

use super::certificates::{self, Verifier};
use super::ciphers;
use crate::Config;
use crate::config::ClientCertificates;
use crate::state::State;

/// How often `tls-auto-reload-interval` is looked at.
const RELOAD_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What new connections use. Each is there if the options call for it.
#[derive(Clone, Default)]
pub struct Contexts {
    pub incoming: Option<Arc<ServerConfig>>,
    pub outgoing: Option<Arc<ClientConfig>>,
}

impl Contexts {
    pub fn load(config: &Config) -> Result<Self> {
        let connects = config.tls.for_master || config.tls.for_migrate;
        Ok(Self {
            incoming: (config.tls.port != 0).then(|| incoming(config)).transpose()?,
            outgoing: connects.then(|| outgoing(config)).transpose()?,
        })
    }
}

impl State {
    /// Reads the certificates again. If that fails, those in use stay.
    pub fn reload_certificates(&self) -> bool {
        // The options stay locked, so that this cannot undo a CONFIG SET.
        let config = self.config.read();
        let loaded = Contexts::load(&config).map(|contexts| *self.tls.write() = contexts);
        loaded
            .inspect_err(|error| tracing::error!("keeping the old certificates: {error:#}"))
            .is_ok()
    }
}

pub async fn reload_regularly(state: Arc<State>) {
    let mut last = Instant::now();
    while state.sleep_unless_stopping(RELOAD_CHECK_INTERVAL).await {
        let seconds = state.config.read().tls.reload_seconds;
        if seconds > 0 && last.elapsed().as_secs() >= seconds {
            state.reload_certificates();
            last = Instant::now();
        }
    }
}

pub fn default_provider() -> CryptoProvider {
    #[allow(deprecated, reason = "rustls favours a provider that is harder to build")]
    ring::default_provider()
}

fn provider(config: &Config) -> Result<Arc<CryptoProvider>> {
    let newer = ciphers::for_version_1_3(&config.tls.cipher_suites).map_err(anyhow::Error::msg)?;
    let older = ciphers::for_version_1_2(&config.tls.ciphers).map_err(anyhow::Error::msg)?;
    Ok(Arc::new(CryptoProvider { cipher_suites: [newer, older].concat(), ..default_provider() }))
}

fn versions(config: &Config) -> Vec<&'static SupportedProtocolVersion> {
    let all = [("TLSv1.3", &version::TLS13), ("TLSv1.2", &version::TLS12)];
    all.into_iter().filter(|(name, _)| config.tls.allows(name)).map(|(_, own)| own).collect()
}

fn incoming(config: &Config) -> Result<Arc<ServerConfig>> {
    let (options, provider) = (&config.tls, provider(config)?);
    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions(config))?;
    let builder = match options.client_certificates {
        ClientCertificates::Ignored => builder.with_no_client_auth(),
        wanted => {
            let authorities = certificates(config, "tls-ca-cert-file", &options.authority_file)
                .context("clients' certificates are checked unless `tls-auth-clients` is `no`")?;
            let is_optional = wanted == ClientCertificates::Optional;
            builder.with_client_cert_verifier(Verifier::new(authorities, provider, is_optional)?)
        }
    };
    let files = (&*options.certificate_file, &*options.key_file);
    let mut server = builder.with_cert_resolver(identity(config, "tls", files)?);
    server.ignore_client_order = options.prefers_own_ciphers;
    server.session_storage = match options.caches_sessions {
        true => ServerSessionMemoryCache::new(options.session_cache_size()),
        false => Arc::new(NoServerSessionStorage {}),
    };
    Ok(Arc::new(server))
}

pub fn outgoing(config: &Config) -> Result<Arc<ClientConfig>> {
    let (options, provider) = (&config.tls, provider(config)?);
    let authorities = certificates(config, "tls-ca-cert-file", &options.authority_file)
        .context("`tls-replication` and `tls-cluster` check the other server's certificate")?;
    let verifier = Verifier::new(authorities, provider.clone(), false)?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&versions(config))?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    let (prefix, chain_file, key_file) = match &*options.outgoing_certificate_file {
        "" => ("tls", &options.certificate_file, &options.key_file),
        _ => ("tls-client", &options.outgoing_certificate_file, &options.outgoing_key_file),
    };
    if chain_file.is_empty() {
        return Ok(Arc::new(builder.with_no_client_auth()));
    }
    let identity = identity(config, prefix, (chain_file, key_file))?;
    Ok(Arc::new(builder.with_client_cert_resolver(identity)))
}

/// The certificate and key that this server shows, from the options whose names start with `prefix`.
fn identity(
    config: &Config,
    prefix: &str,
    (chain_file, key_file): (&str, &str),
) -> Result<Arc<SingleCertAndKey>> {
    let (chain_option, key_option) = (format!("{prefix}-cert-file"), format!("{prefix}-key-file"));
    let chain = certificates(config, &chain_option, chain_file)?;
    let key = default_provider().key_provider.load_private_key(key(config, &key_option, key_file)?);
    let key = key.with_context(|| {
        format!("`{key_option}` must be RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519")
    })?;
    let own =
        certificates::parse(&chain[0]).with_context(|| unreadable(&chain_option, chain_file))?;
    let is_pair = key.public_key().is_none_or(|public| *public == *own.public_key().raw);
    ensure!(is_pair, "`{key_option}` does not go with `{chain_option}`");
    Ok(Arc::new(CertifiedKey::new(chain, key).into()))
}

fn unreadable(option: &str, path: &str) -> String {
    format!("cannot read `{option}` {path:?}")
}

fn certificates(config: &Config, option: &str, path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(config.input_path(path))
        .and_then(|all| all.collect::<Result<Vec<_>, _>>());
    let all = all.with_context(|| unreadable(option, path))?;
    ensure!(!all.is_empty(), "`{option}` {path:?} holds no certificate in PEM form");
    Ok(all)
}

fn key(config: &Config, option: &str, path: &str) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_file(config.input_path(path)).with_context(|| unreadable(option, path))
}
