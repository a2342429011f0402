//! TLS to other servers, its ciphers, and new certificates without a restart.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustix::process::Signal;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::{
    CipherSuite, ClientConfig, ClientConnection, RootCertStore, SupportedProtocolVersion, version,
};

use super::site::{Site, wait_until};
use super::{EMBEDDED, Test};
use crate::migration::{await_info, expect, info};
use crate::process::operations::connect;
use crate::process::{Rutile, program};
use crate::support::backend::Deployment;
use crate::support::child::Child;
use crate::support::free_port;
use crate::support::redis::Redis;

pub const TESTS: &[Test] = &[
    ("certificates_are_read_again", EMBEDDED, certificates_are_read_again),
    ("ciphers_and_versions_are_those_chosen", EMBEDDED, ciphers_and_versions_are_those_chosen),
    ("migrate_uses_it", EMBEDDED, migrate_uses_it),
    ("openssls_plain_certificates_work", EMBEDDED, openssls_plain_certificates_work),
    ("a_redis_is_followed_over_it", EMBEDDED, a_redis_is_followed_over_it),
];

const FILES: &str = "--tls-cert-file cert --tls-key-file key --tls-ca-cert-file ca";

/// Writes a new authority, and a certificate from it. Returns the authority's own.
fn issue(site: &Site, prefix: &str) -> Result<CertificateDer<'static>> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "test authority");
    let (authority, key) =
        (CertifiedIssuer::self_signed(params, KeyPair::generate()?)?, KeyPair::generate()?);
    let certificate = CertificateParams::new(["localhost".into()])?.signed_by(&key, &authority)?;
    site.write(&format!("{prefix}ca"), authority.pem())?;
    site.write(&format!("{prefix}cert"), certificate.pem())?;
    site.write(&format!("{prefix}key"), key.serialize_pem())?;
    Ok(authority.der().clone())
}

fn shake_hands(
    port: u16,
    authority: &CertificateDer<'static>,
    version: &'static SupportedProtocolVersion,
) -> Result<Option<CipherSuite>> {
    let mut roots = RootCertStore::empty();
    roots.add(authority.clone())?;
    #[allow(deprecated, reason = "it is the server's provider")]
    let builder = ClientConfig::builder_with_provider(ring::default_provider().into());
    let config = builder
        .with_protocol_versions(&[version])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let mut connection = ClientConnection::new(Arc::new(config), "localhost".try_into()?)?;
    connection.complete_io(&mut connect(port)?)?;
    Ok(connection.negotiated_cipher_suite().map(|suite| suite.suite()))
}

/// A server with a plain port for the test, and one with TLS.
fn serve(site: &Site, options: &str) -> Result<(Rutile, u16)> {
    let (plain, secure) = (free_port()?, free_port()?);
    let line = format!("--port {plain} --tls-port {secure} {FILES} {options}");
    let child = Child::spawn(program().current_dir(site.path("")).args(line.split_whitespace()))?;
    Ok((Rutile::of(child)?, secure))
}

/// `tests/certificates/README.md` says how they were made.
fn openssls_plain_certificates_work(site: &Site) -> Result<()> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/certificates");
    let options = |own: &str, version: &str| {
        format!(
            "--tls-cert-file {folder}/{own}.crt --tls-key-file {folder}/test.key \
             --tls-ca-cert-file {folder}/authority.crt --tls-protocols {version} \
             --tls-cluster yes --dir {own}-{version}"
        )
    };
    for version in ["TLSv1.2", "TLSv1.3"] {
        let (target, port) =
            serve(site, &format!("{} --dir {version}", options("plain", version)))?;
        for (own, is_accepted) in [("plain", true), ("authority", true), ("foreign", false)] {
            let (_source, mut client) = site.serve(&options(own, version))?;
            client.run(&format!("SET {own} 1"))?;
            let moved = client.run(&format!("MIGRATE 127.0.0.1 {port} {own} 0 5000"));
            ensure!(moved.is_ok() == is_accepted, "{own} {version}: {moved:?}");
        }
        expect(&mut target.connect()?, "DBSIZE", "(integer) 2")?;
    }
    Ok(())
}

fn certificates_are_read_again(site: &Site) -> Result<()> {
    let first = issue(site, "")?;
    let (mut server, port) = serve(site, "--tls-auth-clients no")?;
    let (mut client, shows) =
        (server.connect()?, |authority| shake_hands(port, authority, &version::TLS13).is_ok());
    let second = issue(site, "")?;
    ensure!(shows(&first) && !shows(&second));
    client.run("CONFIG SET tls-cert-file cert tls-key-file key")?;
    ensure!(shows(&second));

    let third = issue(site, "")?;
    server.child.signal(Signal::HUP)?;
    server.child.wait_for_log("SIGHUP")?;
    ensure!(shows(&third));

    // Files that do not go together change nothing.
    issue(site, "other-")?;
    expect(&mut client, "CONFIG SET tls-key-file other-key", "(error) ERR CONFIG SET failed")?;
    site.write("cert", "half a copy")?;
    server.child.signal(Signal::HUP)?;
    server.child.wait_for_log("keeping the old certificates")?;
    ensure!(shows(&third));

    issue(site, "")?;
    client.run("CONFIG SET tls-auto-reload-interval 1")?;
    let fourth = issue(site, "")?;
    wait_until("a reload", || Ok(shows(&fourth)))
}

fn ciphers_and_versions_are_those_chosen(site: &Site) -> Result<()> {
    let authority = issue(site, "")?;
    let options = "--tls-auth-clients no --tls-ciphers ECDHE+CHACHA20:!aNULL --tls-ciphersuites TLS_AES_128_GCM_SHA256";
    let (server, port) = serve(site, options)?;
    let [older, newer] =
        [&version::TLS12, &version::TLS13].map(|version| shake_hands(port, &authority, version));
    ensure!(older? == Some(CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256));
    ensure!(newer? == Some(CipherSuite::TLS13_AES_128_GCM_SHA256));
    server.connect()?.run("CONFIG SET tls-protocols TLSv1.2")?;
    ensure!(shake_hands(port, &authority, &version::TLS13).is_err());
    Ok(())
}

fn migrate_uses_it(site: &Site) -> Result<()> {
    issue(site, "")?;
    issue(site, "other-")?;
    let (target, port) = serve(site, "--dir target")?;
    let (_source, mut client) = site.serve(&format!("--tls-cluster yes {FILES}"))?;
    client.run("SETRANGE large 3000000 x")?;
    client.run("SET kept 1")?;
    expect(&mut client, &format!("MIGRATE 127.0.0.1 {port} large 0 60000"), "OK")?;
    expect(&mut target.connect()?, "STRLEN large", "(integer) 3000001")?;
    client.run("CONFIG SET tls-ca-cert-file other-ca")?;
    expect(&mut client, &format!("MIGRATE 127.0.0.1 {port} kept 0 60000"), "(error) IOERR")?;
    expect(&mut client, "EXISTS kept", "(integer) 1")
}

fn a_redis_is_followed_over_it(site: &Site) -> Result<()> {
    issue(site, "")?;
    issue(site, "other-")?;
    let (folder, port) = (site.path("").display().to_string(), free_port()?);
    let options = format!("--tls-port {port} --repl-diskless-sync-delay 0 --dir {folder} {FILES}");
    let redis = Redis::start(&Vec::from_iter(options.split(' ').map(String::from)))?;
    let mut master = redis.connect(0)?;
    master.run("SETRANGE large 3000000 x")?;
    let (_server, mut client) =
        site.serve(&format!("--tls-replication yes {FILES} --tls-ca-cert-file other-ca"))?;
    client.run(&format!("REPLICAOF 127.0.0.1 {port}"))?;
    wait_until("the refusal", || {
        Ok(info(&mut client, "master_link_error")?.contains("TLS handshake"))
    })?;
    client.run("CONFIG SET tls-ca-cert-file ca")?;
    await_info(&mut client, "master_link_status", "up")?;
    master.run("APPEND large y")?;
    expect(&mut master, "WAIT 1 60000", "(integer) 1")?;
    expect(&mut client, "STRLEN large", "(integer) 3000002")
}
