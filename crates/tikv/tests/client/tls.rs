//! Mutual TLS, against the simulator behind proxies that demand a client certificate.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rutile_tikv::{Client, CommitError, Config, Error, Tls};
use tempfile::TempDir;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::harness::*;
use crate::proxy::{Proxy, Renames};

/// An authority, with the files of one client and the settings of its servers.
struct Authority {
    client: Tls,
    server: TlsAcceptor,
    _files: TempDir,
}

impl Authority {
    fn new(server_name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test authority");
        let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let issue = |name: &str| {
            let key = KeyPair::generate().unwrap();
            let params = CertificateParams::new([name.into()]).unwrap();
            (params.signed_by(&key, &ca).unwrap(), key)
        };

        let files = TempDir::new().unwrap();
        let file = |name, text: String| {
            let path = files.path().join(name);
            std::fs::write(&path, text).unwrap();
            path
        };
        let (certificate, key) = issue("client");
        let client = Tls {
            ca: file("ca.pem", ca.pem()),
            certificate: file("client.pem", certificate.pem()),
            key: file("key.pem", key.serialize_pem()),
        };

        let mut roots = RootCertStore::empty();
        roots.add(ca.der().clone()).unwrap();
        let (certificate, key) = issue(server_name);
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        #[allow(deprecated, reason = "rustls favours a provider that is harder to build")]
        let ring = Arc::new(ring::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), ring.clone());
        let mut server = ServerConfig::builder_with_provider(ring)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier.build().unwrap())
            .with_single_cert(vec![certificate.der().clone()], key.into())
            .unwrap();
        server.alpn_protocols = vec![b"h2".to_vec()];
        Self { client, server: Arc::new(server).into(), _files: files }
    }

    /// Puts PD, which comes first, and every store behind a proxy.
    async fn guard(&self, cluster: &Cluster) -> Vec<Proxy> {
        let (renames, mut proxies) = (Renames::default(), Vec::new());
        for server in
            [vec![cluster.pd.clone()], cluster.raw().await.store_addresses().await].concat()
        {
            let proxy = Proxy::start(&server, Some(self.server.clone()), renames.clone()).await;
            renames.lock().insert(server, proxy.address.clone());
            proxies.push(proxy);
        }
        proxies
    }
}

fn config(pd: &str, tls: Option<Tls>) -> Config {
    Config { tls, ..Config::new([pd]) }
}

#[tokio::test]
async fn pd_and_the_stores_are_reached_over_mutual_tls() {
    let (cluster, authority) = (Cluster::simulated(SPLITS), Authority::new("127.0.0.1"));
    let proxies = authority.guard(&cluster).await;
    let config = config(&proxies[0].address, Some(authority.client.clone()));
    let client = Client::connect(&config, eventually()).await.unwrap();
    let keys = Protocol::Async.keys(&cluster);
    set(&client, &keys, 1).await;
    assert_eq!(numbers(&client, &keys).await, [1; 3]);
    assert!(proxies[1..].iter().any(|store| store.connections() > 0));
}

#[tokio::test]
async fn a_commit_that_could_not_even_connect_is_known_not_to_be_applied() {
    let (cluster, authority) = (Cluster::simulated(&[]), Authority::new("127.0.0.1"));
    let proxies = authority.guard(&cluster).await;
    proxies[1..].iter().for_each(Proxy::fail);
    let config = config(&proxies[0].address, Some(authority.client.clone()));
    let client = Client::connect(&config, eventually()).await.unwrap();
    let deadline = Instant::now() + Duration::from_secs(2);
    let result = client.commit(now(&client).await, puts(&["a".into()], 1), deadline).await;
    assert!(matches!(result, Err(CommitError::NotApplied(Error::Unavailable(_)))), "{result:?}");
    assert!(client.stats().store_requests > 0);
}

#[tokio::test]
async fn both_sides_must_prove_who_they_are() {
    let cluster = Cluster::simulated(&[]);
    let (ours, misnamed) = (Authority::new("127.0.0.1"), Authority::new("elsewhere.invalid"));
    let (proxies, impostors) = (ours.guard(&cluster).await, misnamed.guard(&cluster).await);
    let (pd, mine, theirs) = (&proxies[0].address, &ours.client, &misnamed.client);
    cluster.sim().reset_counts();
    let configs = [
        config(pd, None),
        config(pd, Some(Tls { ca: theirs.ca.clone(), ..mine.clone() })),
        config(pd, Some(Tls { ca: mine.ca.clone(), ..theirs.clone() })),
        config(&impostors[0].address, Some(theirs.clone())),
        config(&format!("http://{}", cluster.pd), Some(mine.clone())),
    ];
    let attempts = configs.iter().map(|config| Client::connect(config, briefly()));
    for result in futures_util::future::join_all(attempts).await {
        assert!(matches!(result, Err(Error::Unavailable(_))), "{result:?}");
    }
    assert_eq!(cluster.sim().counts().total(), 0);
}

#[tokio::test]
async fn a_bad_file_is_named() {
    let cluster = Cluster::simulated(&[]);
    let (ours, others) = (Authority::new("127.0.0.1"), Authority::new("127.0.0.1"));
    let (good, foreign_key) = (&ours.client, &others.client.key);
    let missing = good.ca.with_file_name("missing.pem");
    for (tls, culprit) in [
        (Tls { ca: missing.clone(), ..good.clone() }, &missing),
        (Tls { certificate: foreign_key.clone(), ..good.clone() }, foreign_key),
        (Tls { key: good.ca.clone(), ..good.clone() }, &good.ca),
        (Tls { key: foreign_key.clone(), ..good.clone() }, foreign_key),
    ] {
        let result = Client::connect(&config(&cluster.pd, Some(tls)), eventually()).await;
        assert!(
            matches!(&result, Err(Error::TlsFile { path, .. }) if path == culprit),
            "{result:?}"
        );
    }
}

#[tokio::test]
async fn renewed_files_serve_the_next_connection_and_broken_ones_do_not() {
    let cluster = Cluster::simulated(SPLITS);
    let (old, new) = (Authority::new("127.0.0.1"), Authority::new("127.0.0.1"));
    // PD and the second store have the old authority, and the first store has the new one.
    let (renames, mut proxies) = (Renames::default(), Vec::new());
    let servers = [vec![cluster.pd.clone()], cluster.raw().await.store_addresses().await].concat();
    for (server, authority) in servers.into_iter().zip([&old, &new, &old, &old]) {
        let proxy = Proxy::start(&server, Some(authority.server.clone()), renames.clone()).await;
        renames.lock().insert(server, proxy.address.clone());
        proxies.push(proxy);
    }
    assert_eq!(cluster.sim().move_leader("b"), Some(2));
    let config = config(&proxies[0].address, Some(old.client.clone()));
    let client = Client::connect(&config, eventually()).await.unwrap();

    std::fs::write(&old.client.key, "half written").unwrap();
    set(&client, &cluster.keys(&["b"]), 1).await;

    let files = |tls: &Tls| [tls.ca.clone(), tls.certificate.clone(), tls.key.clone()];
    for (from, to) in files(&new.client).into_iter().zip(files(&old.client)) {
        std::fs::copy(from, to).unwrap();
    }
    set(&client, &cluster.keys(&["a"]), 1).await;
}
