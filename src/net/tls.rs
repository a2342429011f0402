//! TLS for clients.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ALL_VERSIONS, RootCertStore, ServerConfig, version};

use crate::config::{ClientCertificates, Tls};

pub fn acceptor(options: &Tls) -> Result<TlsAcceptor> {
    #[allow(deprecated, reason = "rustls favours a provider that is harder to build")]
    let provider = Arc::new(ring::default_provider());
    let allowed =
        ALL_VERSIONS.iter().filter(|own| !options.only_version_1_3 || ***own != version::TLS12);
    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&allowed.copied().collect::<Vec<_>>())?;
    let builder = match options.client_certificates {
        ClientCertificates::Ignored => builder.with_no_client_auth(),
        wanted => {
            let mut roots = RootCertStore::empty();
            let authorities = certificates("tls-ca-cert-file", &options.authority_file)
                .context("clients' certificates are checked unless `tls-auth-clients` is `no`")?;
            authorities.into_iter().try_for_each(|authority| roots.add(authority))?;
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
            let is_optional = wanted == ClientCertificates::Optional;
            builder.with_client_cert_verifier(
                if is_optional { verifier.allow_unauthenticated() } else { verifier }.build()?,
            )
        }
    };
    let chain = certificates("tls-cert-file", &options.certificate_file)?;
    let key = PrivateKeyDer::from_pem_file(&options.key_file)
        .with_context(|| unreadable("tls-key-file", &options.key_file))?;
    let config = builder
        .with_single_cert(chain, key)
        .context("`tls-key-file` does not go with `tls-cert-file`")?;
    Ok(Arc::new(config).into())
}

fn unreadable(option: &str, path: &str) -> String {
    format!("cannot read `{option}` {path:?}")
}

fn certificates(option: &str, path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let all =
        CertificateDer::pem_file_iter(path).and_then(|all| all.collect::<Result<Vec<_>, _>>());
    let all = all.with_context(|| unreadable(option, path))?;
    ensure!(!all.is_empty(), "`{option}` {path:?} holds no certificate in PEM form");
    Ok(all)
}
