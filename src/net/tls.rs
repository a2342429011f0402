//! TLS for clients and to other servers, from files that can be read again while the server runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use tokio_rustls::rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::{
    NoServerSessionStorage, ParsedCertificate, ServerSessionMemoryCache, WebPkiClientVerifier,
};
use tokio_rustls::rustls::{
    self, ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
    SupportedProtocolVersion, version,
};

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
    while state.pause(RELOAD_CHECK_INTERVAL).await {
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
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots(&authorities)?, provider);
            let is_optional = wanted == ClientCertificates::Optional;
            builder.with_client_cert_verifier(
                if is_optional { verifier.allow_unauthenticated() } else { verifier }.build()?,
            )
        }
    };
    let chain = certificates(config, "tls-cert-file", &options.certificate_file)?;
    let mut server = builder
        .with_single_cert(chain, key(config, "tls-key-file", &options.key_file)?)
        .context("`tls-key-file` does not go with `tls-cert-file`")?;
    server.ignore_client_order = options.prefers_own_ciphers;
    server.session_storage = match options.caches_sessions {
        true => ServerSessionMemoryCache::new(options.session_cache_size()),
        false => Arc::new(NoServerSessionStorage {}),
    };
    Ok(Arc::new(server))
}

fn outgoing(config: &Config) -> Result<Arc<ClientConfig>> {
    let (options, provider) = (&config.tls, provider(config)?);
    let authorities = certificates(config, "tls-ca-cert-file", &options.authority_file)
        .context("`tls-replication` and `tls-cluster` check the other server's certificate")?;
    let verifier = SignedByAuthority {
        roots: roots(&authorities)?,
        authorities,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&versions(config))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let (prefix, chain_file, key_file) = match &*options.client_certificate_file {
        "" => ("tls", &options.certificate_file, &options.key_file),
        _ => ("tls-client", &options.client_certificate_file, &options.client_key_file),
    };
    if chain_file.is_empty() {
        return Ok(Arc::new(builder.with_no_client_auth()));
    }
    let (chain_option, key_option) = (format!("{prefix}-cert-file"), format!("{prefix}-key-file"));
    let chain = certificates(config, &chain_option, chain_file)?;
    let client = builder.with_client_auth_cert(chain, key(config, &key_option, key_file)?);
    Ok(Arc::new(
        client.with_context(|| format!("`{key_option}` does not go with `{chain_option}`"))?,
    ))
}

pub fn roots(authorities: &[CertificateDer<'static>]) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    authorities.iter().try_for_each(|authority| roots.add(authority.clone()))?;
    Ok(Arc::new(roots))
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

/// Accepts what Redis does of another server: a certificate from `tls-ca-cert-file`, whatever
/// host it names. A Sentinel names masters by their IP addresses, which few certificates have.
#[derive(Debug)]
struct SignedByAuthority {
    authorities: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for SignedByAuthority {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        // A self-signed certificate is its own authority.
        if !self.authorities.iter().any(|authority| authority == own) {
            let (own, algorithms) = (ParsedCertificate::try_from(own)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(
                &own,
                &self.roots,
                intermediates,
                now,
                algorithms,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
