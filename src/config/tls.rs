//! The options for TLS to clients, to a master and to the target of MIGRATE.

use super::options::{OptionSpec, plain, switch};
use super::values::{Choices, MAX_INTEGER, Parsed, choice, integer, name_of, path, port};
use crate::net::ciphers;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientCertificates {
    Required,
    Optional,
    Ignored,
}

#[derive(Clone, Debug)]
pub struct Tls {
    pub port: u16,
    pub certificate_file: String,
    pub key_file: String,
    pub authority_file: String,
    /// What to show to other servers, if not the same as to clients.
    pub outgoing_certificate_file: String,
    pub outgoing_key_file: String,
    pub client_certificates: ClientCertificates,
    pub for_master: bool,
    pub for_migrate: bool,
    /// As they are given. Empty ones allow all.
    pub protocols: String,
    pub ciphers: String,
    pub cipher_suites: String,
    pub prefers_own_ciphers: bool,
    pub caches_sessions: bool,
    pub max_cached_sessions: usize,
    pub reload_seconds: u64,
}

impl Default for Tls {
    fn default() -> Self {
        Self {
            port: 0,
            certificate_file: String::new(),
            key_file: String::new(),
            authority_file: String::new(),
            outgoing_certificate_file: String::new(),
            outgoing_key_file: String::new(),
            client_certificates: ClientCertificates::Required,
            for_master: false,
            for_migrate: false,
            protocols: String::new(),
            ciphers: String::new(),
            cipher_suites: String::new(),
            prefers_own_ciphers: false,
            caches_sessions: true,
            max_cached_sessions: 20_480,
            reload_seconds: 0,
        }
    }
}

impl Tls {
    pub fn session_cache_size(&self) -> usize {
        if self.max_cached_sessions == 0 {
            MAX_CACHED_SESSIONS as usize
        } else {
            self.max_cached_sessions
        }
    }

    /// `version` is as the option names it.
    pub fn allows(&self, version: &str) -> bool {
        self.protocols.is_empty()
            || self.protocols.split_whitespace().any(|word| word.eq_ignore_ascii_case(version))
    }
}

fn protocols(text: &str) -> Parsed<String> {
    const IS_OFFERED: Choices<bool> =
        &[("TLSv1", false), ("TLSv1.1", false), ("TLSv1.2", true), ("TLSv1.3", true)];
    let named: Vec<_> =
        text.split_whitespace().map(|word| choice(word, IS_OFFERED)).collect::<Parsed<_>>()?;
    match named.is_empty() || named.contains(&true) {
        true => Ok(text.trim().into()),
        false => Err("no version before TLSv1.2 is supported".into()),
    }
}

const CERTIFICATES: Choices<ClientCertificates> = &[
    ("yes", ClientCertificates::Required),
    ("no", ClientCertificates::Ignored),
    ("optional", ClientCertificates::Optional),
];
const MAX_CACHED_SESSIONS: u64 = 1 << 20;

pub const OPTIONS: &[OptionSpec] = &[
    plain!("tls-port", tls.port, port, "The port for clients that use TLS. 0 is none."),
    plain!("tls-cert-file", tls.certificate_file, path, "The PEM file of the server's certificate chain.").live(),
    plain!("tls-key-file", tls.key_file, path, "The PEM file of that certificate's key.").live(),
    plain!("tls-ca-cert-file", tls.authority_file, path, "The PEM file of the authorities that sign the certificates of clients and of other servers.").live(),
    OptionSpec::new(
        "tls-auth-clients",
        "Whether a client must show a certificate: `yes`, `no` or `optional`.",
        |config| name_of(config.tls.client_certificates, CERTIFICATES),
        |config, text| choice(text, CERTIFICATES).map(|wanted| config.tls.client_certificates = wanted),
    )
    .live(),
    switch!("tls-replication", tls.for_master, "With `yes`, a master is followed over TLS.").live(),
    switch!("tls-cluster", tls.for_migrate, "With `yes`, MIGRATE uses TLS. The link between front ends always does.").live(),
    plain!("tls-client-cert-file", tls.outgoing_certificate_file, path, "The certificate chain to show to other servers, in place of `tls-cert-file`.").live(),
    plain!("tls-client-key-file", tls.outgoing_key_file, path, "The PEM file of that certificate's key.").live(),
    plain!("tls-protocols", tls.protocols, protocols, "`TLSv1.2`, `TLSv1.3`, or by default both. An older one is never offered.").list().live(),
    plain!("tls-ciphers", tls.ciphers, |text: &str| ciphers::for_version_1_2(text).map(|_| text.into()), "The ciphers of TLS 1.2, in OpenSSL's notation. There are only ECDHE ones, with AES-GCM or ChaCha20.").live(),
    plain!("tls-ciphersuites", tls.cipher_suites, |text: &str| ciphers::for_version_1_3(text).map(|_| text.into()), "The cipher suites of TLS 1.3, with colons between them.").live(),
    switch!("tls-prefer-server-ciphers", tls.prefers_own_ciphers, "With `yes`, the order of those lists counts, and not the client's.").live(),
    switch!("tls-session-caching", tls.caches_sessions, "Whether clients may resume TLS sessions.").live(),
    plain!("tls-session-cache-size", tls.max_cached_sessions, |text| integer(text, 0..=MAX_CACHED_SESSIONS), "How many sessions are kept for that. 0 is the most, 1,048,576.").live(),
    plain!("tls-auto-reload-interval", tls.reload_seconds, |text| integer(text, 0..=MAX_INTEGER), "The seconds after which the certificates are read again. With 0, only SIGHUP and CONFIG SET do that.").live(),
];
