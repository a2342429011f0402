//! Which certificates of clients and of other servers are accepted: those that Redis accepts.
//!
//! rustls checks the usual ones. It refuses two kinds that OpenSSL's commands make by default, and
//! those are checked here: an authority's own certificate, and one of X.509 version 1.

use std::sync::Arc;

use anyhow::Result;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use tokio_rustls::rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
};
use x509_parser::prelude::{X509Certificate, X509Version, parse_x509_certificate};

/// Accepts what comes from `tls-ca-cert-file`, whatever host it names. A Sentinel names masters by
/// their IP addresses, which few certificates have.
#[derive(Debug)]
pub struct Verifier {
    authorities: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
    clients: Arc<dyn ClientCertVerifier>,
    algorithms: WebPkiSupportedAlgorithms,
}

pub fn roots(authorities: &[CertificateDer<'static>]) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    authorities.iter().try_for_each(|authority| roots.add(authority.clone()))?;
    Ok(Arc::new(roots))
}

pub fn parse<'a>(certificate: &'a CertificateDer) -> Result<X509Certificate<'a>, Error> {
    let parsed = parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?;
    Ok(parsed.1)
}

fn if_version_1<'a>(certificate: &'a CertificateDer) -> Option<X509Certificate<'a>> {
    parse(certificate).ok().filter(|parsed| parsed.version == X509Version::V1)
}

impl Verifier {
    /// With `is_optional`, a client may come without a certificate.
    pub fn new(
        authorities: Vec<CertificateDer<'static>>,
        provider: Arc<CryptoProvider>,
        is_optional: bool,
    ) -> Result<Arc<Self>> {
        let algorithms = provider.signature_verification_algorithms;
        let roots = roots(&authorities)?;
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider);
        let clients =
            if is_optional { clients.allow_unauthenticated() } else { clients }.build()?;
        Ok(Arc::new(Self { authorities, roots, clients, algorithms }))
    }

    /// Checks a certificate of a kind that rustls refuses. `Ok(false)` leaves it to rustls.
    fn check_unusual(&self, certificate: &CertificateDer) -> Result<bool, Error> {
        let is_authority = self.authorities.iter().any(|authority| authority == certificate);
        if !is_authority && if_version_1(certificate).is_none() {
            return Ok(false);
        }
        let own = parse(certificate)?;
        let has_signed = |authority: X509Certificate| {
            authority.subject() == own.issuer()
                && authority.validity().is_valid()
                && own.verify_signature(Some(authority.public_key())).is_ok()
        };
        if !own.validity().is_valid() {
            Err(CertificateError::Expired.into())
        } else if is_authority || self.authorities.iter().flat_map(parse).any(has_signed) {
            Ok(true)
        } else {
            Err(CertificateError::UnknownIssuer.into())
        }
    }

    fn check_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(own) = if_version_1(certificate) else {
            return crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms);
        };
        let key = &own.public_key().subject_public_key.data;
        let of_scheme = self.algorithms.mapping.iter().filter(|(it, _)| *it == signed.scheme);
        let mut algorithms = of_scheme.flat_map(|(_, algorithms)| *algorithms);
        match algorithms.any(|it| it.verify_signature(key, message, signed.signature()).is_ok()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn check_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let own = parse(certificate)?;
        let key = own.public_key().raw.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.check_unusual(own)? {
            let (own, all) = (ParsedCertificate::try_from(own)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&own, &self.roots, intermediates, now, all)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        self.clients.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.clients.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match self.check_unusual(own)? {
            true => Ok(ClientCertVerified::assertion()),
            false => self.clients.verify_client_cert(own, intermediates, now),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
