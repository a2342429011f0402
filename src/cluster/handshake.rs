//! TLS for the connections between front ends, which needs no certificate from the operator.
//!
//! The listener's secret, which is in the store, is the seed of an Ed25519 key. Both ends make the
//! same self-signed certificate from it, show that, and trust no other. So each proves that it has
//! read the store.

use std::sync::Arc;

use anyhow::Result;
use rcgen::{CertificateParams, KeyPair, PKCS_ED25519};
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, ServerConfig, version};
use tokio_rustls::{TlsAcceptor, TlsConnector, client};

use crate::net::certificates::roots;
use crate::net::tls::default_provider;

pub type Secret = [u8; 32];

const NAME: &str = "rutile-front-end";
/// What precedes the seed in a key's PKCS #8 form (RFC 8410).
const KEY_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

fn identity(secret: &Secret) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let key = PrivatePkcs8KeyDer::from([KEY_PREFIX, secret].concat());
    let pair = KeyPair::from_pkcs8_der_and_sign_algo(&key, &PKCS_ED25519)?;
    let certificate = CertificateParams::new([NAME.to_owned()])?.self_signed(&pair)?;
    Ok((vec![certificate.into()], key.into()))
}

pub fn acceptor(secret: &Secret) -> Result<TlsAcceptor> {
    let ((chain, key), provider) = (identity(secret)?, Arc::new(default_provider()));
    let verifier = WebPkiClientVerifier::builder_with_provider(roots(&chain)?, provider.clone());
    let config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&version::TLS13])?
        .with_client_cert_verifier(verifier.build()?)
        .with_single_cert(chain, key)?;
    Ok(Arc::new(config).into())
}

/// `secret` is that of the front end at the other end of `stream`.
pub async fn connect(stream: TcpStream, secret: &Secret) -> Result<client::TlsStream<TcpStream>> {
    let (chain, key) = identity(secret)?;
    let config = ClientConfig::builder_with_provider(Arc::new(default_provider()))
        .with_protocol_versions(&[&version::TLS13])?
        .with_root_certificates(roots(&chain)?)
        .with_client_auth_cert(chain, key)?;
    Ok(TlsConnector::from(Arc::new(config)).connect(NAME.try_into()?, stream).await?)
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    /// Whether the dialler, and the listener, have accepted the other.
    async fn meet(
        dialler: impl AsyncFnOnce(TcpStream) -> Result<client::TlsStream<TcpStream>>,
    ) -> (bool, bool) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let accepting = acceptor(&[1; 32]).unwrap().accept(listener.accept().await.unwrap().0);
        let (dialled, accepted) = tokio::join!(dialler(stream), accepting);
        (dialled.is_ok(), accepted.is_ok())
    }

    #[tokio::test]
    async fn both_ends_must_know_the_secret() {
        assert_eq!(meet(async |stream| connect(stream, &[1; 32]).await).await, (true, true));
        assert_eq!(meet(async |stream| connect(stream, &[2; 32]).await).await, (false, false));
        // Anyone can get the listener's certificate, by connecting.
        let knows_only_the_certificate = async |stream| {
            let (chain, key) = identity(&[2; 32])?;
            let config = ClientConfig::builder_with_provider(Arc::new(default_provider()))
                .with_protocol_versions(&[&version::TLS13])?
                .with_root_certificates(roots(&identity(&[1; 32])?.0)?)
                .with_client_auth_cert(chain, key)?;
            Ok(TlsConnector::from(Arc::new(config)).connect(NAME.try_into()?, stream).await?)
        };
        assert!(!meet(knows_only_the_certificate).await.1);
    }
}
