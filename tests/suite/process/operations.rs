//! What an operator sets up: config files, users, TLS and Unix sockets.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::{Rutile, spawn};
use crate::support::child::Child;
use crate::support::client::words;
use crate::support::free_port;
use crate::support::{PATIENCE, trial};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("process::operations::a_file_is_read_and_rewritten", a_file_is_read_and_rewritten),
        trial("process::operations::a_bad_file_is_refused_with_its_line", a_bad_file_is_refused),
        trial("process::operations::users_follow_their_options", users_follow_their_options),
        trial(
            "process::operations::a_users_file_is_saved_and_loaded",
            a_users_file_is_saved_and_loaded,
        ),
        trial("process::operations::tls_checks_clients", tls_checks_clients),
        trial("process::operations::a_unix_socket_outlives_a_kill", a_unix_socket_outlives_a_kill),
    ]
}

/// Starts with `rutile.conf` in the folder.
fn with_file(folder: &Path) -> Result<Child> {
    Child::spawn(Command::new(env!("CARGO_BIN_EXE_rutile")).current_dir(folder).args([
        "rutile.conf",
        "--port",
        "0",
    ]))
}

pub fn exchange(mut stream: impl Read + Write, request: &str) -> Result<String> {
    stream.write_all(request.as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    Ok(reply)
}

pub fn connect(port: u16) -> Result<TcpStream> {
    let stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

fn a_file_is_read_and_rewritten() -> Result<()> {
    let folder = TempDir::new()?;
    let path = folder.path().join("rutile.conf");
    let text = b"# caf\xe9\r\nbind 127.0.0.1 -::1\r\nDaemonize YES\r\nsave 900 1\r\nsave 60 10\r\ntimeout 5\r\n\
        include more*.conf\r\nmaxclients 50\r\nMaxClients 60\r\ncluster-node-timeout 15000\r\n";
    fs::write(&path, text)?;
    let pika = "thread-num : 4\nrequirepass :\ntimeout : 70\ndb-path : ./my data\nzset-auto-del-cron: 02-04";
    fs::write(folder.path().join("more.conf"), pika)?;
    let server = Rutile::of(with_file(folder.path())?)?;
    let log = server.child.log()?;
    ensure!(log.contains("no effect here: cluster-node-timeout, daemonize, thread-num\n"), "{log}");
    ensure!(folder.path().join("my data").is_dir());

    let (mut client, password) = (server.connect()?, ": a\"\r\nport 1 #é");
    client.run("CONFIG SET maxclients 70 timeout 80 hash-max-ziplist-value 1kb")?;
    client.call([words("CONFIG SET requirepass"), vec![password.into()]].concat())?;
    client.run("CONFIG REWRITE")?;
    let rewritten = fs::read(&path)?;
    ensure!(rewritten.starts_with(b"# caf\xe9\r\nbind 127.0.0.1 -::1\r\nDaemonize YES\r\n"));
    client.run("CONFIG REWRITE")?;
    ensure!(fs::read(&path)? == rewritten, "a second rewrite changed the file");
    drop(server);

    let server = Rutile::of(with_file(folder.path())?)?;
    let mut client = server.connect()?;
    ensure!(!client.call(vec!["AUTH".into(), password.into()])?.is_error());
    for (name, value) in [
        ("maxclients", "70"),
        ("timeout", "80"),
        ("hash-max-listpack-value", "1024"),
        ("zset-auto-del-cron", "02-04"),
        ("requirepass", password),
    ] {
        let reply = client.run(&format!("CONFIG GET {name}"))?;
        ensure!(reply.items()?[1].bytes()? == value.as_bytes(), "{reply}");
    }
    ensure!(!server.child.log()?.contains("port 1 #"), "the log shows the password");
    Ok(())
}

fn a_bad_file_is_refused() -> Result<()> {
    for (text, cause) in [
        (&b"\nreplica-read-only no"[..], "line 2: bad value for `replica-read-only`"),
        (b"loadmodule /x.so", "line 1: bad value for `loadmodule`"),
        (b"loadmodule /a/rejson.so\nloadmodule redisbloom.so INITIAL_SIZE 5", "line 2: bad value"),
        (b"replica-read-only no", "a follower takes no writes"),
        (b"#\rprot 1\r", "line 2: unknown option \"prot\""),
        (b"include rutile.conf", "include each other"),
        (b"include missing.conf", "cannot read \"missing.conf\""),
        (b"\xff\xfep\0o\0", "UTF-16"),
        (b"user a on +nosuch", "line 1: bad value for `user`"),
        (b"tls-port 1\ntls-auth-clients no", "`tls-cert-file`"),
    ] {
        let folder = TempDir::new()?;
        fs::write(folder.path().join("rutile.conf"), text)?;
        let mut child = with_file(folder.path())?;
        ensure!(!child.wait_for_exit()?.success());
        ensure!(child.log()?.contains(cause), "expected {cause:?} in {}", child.log()?);
    }
    Ok(())
}

fn users_follow_their_options() -> Result<()> {
    let folder = TempDir::new()?;
    let first = ["--requirepass", "one", "--user", "a on >pw +ping"];
    // Each start's options, the logins that work and that do not, and then a change.
    for (options, good, bad, change) in [
        (&first[..], &["a pw", "one"][..], &["two"][..], "ACL SETUSER a >more"),
        (&first, &["a more", "one"], &[], "CONFIG SET requirepass forgotten"),
        (&first, &["forgotten"], &["one"], "ACL SETUSER b on >pw"),
        (&["--requirepass", "two"], &["a pw", "b pw", "two"], &["forgotten"], "PING"),
        (&[], &["a pw", "b pw", "two"], &["default any"], "PING"),
    ] {
        let server = Rutile::start(folder.path(), options)?;
        let mut client = server.connect()?;
        for login in bad {
            ensure!(
                client.call(words(&format!("AUTH {login}")))?.is_error(),
                "{options:?} let in {login}"
            );
        }
        good.iter().try_for_each(|login| client.run(&format!("AUTH {login}")).map(drop))?;
        client.run(change)?;
    }
    let server = Rutile::start(folder.path(), &first)?;
    let mut stranger = server.connect()?;
    stranger.send_raw(&[b"*2\r\n$4\r\nAUTH\r\n$9000000\r\n", &[b'x'; 200_000][..]].concat())?;
    ensure!(stranger.read()?.to_string().contains("unauthenticated"));
    Ok(())
}

fn a_users_file_is_saved_and_loaded() -> Result<()> {
    let folder = TempDir::new()?;
    let path = folder.path().join("users.acl");
    fs::write(&path, "# People\r\nUSER a on >pw +ping (~k +get)\r\n")?;
    let server =
        Rutile::start(&folder.path().join("data"), &["--aclfile", &path.to_string_lossy()])?;
    let mut client = server.connect()?;
    client.run("ACL SETUSER b on nopass")?;
    client.run("ACL SAVE")?;
    let saved = client.run("ACL LIST")?;
    client.run("ACL SETUSER c")?;
    client.run("ACL LOAD")?;
    ensure!(saved.items()?.len() == 3 && client.run("ACL LIST")? == saved);

    fs::write(&path, "user d\nuser d")?;
    ensure!(client.call(words("ACL LOAD"))?.to_string().contains("line 2"));
    ensure!(client.run("ACL LIST")? == saved);

    // A user that was saved, and is then taken out of the file, is gone at the next start.
    drop(server);
    fs::write(&path, "")?;
    let server =
        Rutile::start(&folder.path().join("data"), &["--aclfile", &path.to_string_lossy()])?;
    ensure!(server.connect()?.run("ACL USERS")?.items()?.len() == 1);
    Ok(())
}

fn tls_checks_clients() -> Result<()> {
    let folder = TempDir::new()?;
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let certificate = CertificateParams::new(["localhost".into()])?.signed_by(&key, &authority)?;
    for (name, text) in
        [("ca", authority.pem()), ("cert", certificate.pem()), ("key", key.serialize_pem())]
    {
        fs::write(folder.path().join(name), text)?;
    }
    let talk = |port, shows_certificate: bool| {
        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone())?;
        #[allow(deprecated, reason = "it is the server's provider")]
        let builder = ClientConfig::builder_with_provider(ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots);
        let config = match shows_certificate {
            true => builder.with_client_auth_cert(
                vec![certificate.der().clone()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )?,
            false => builder.with_no_client_auth(),
        };
        let connection = ClientConnection::new(Arc::new(config), "localhost".try_into()?)?;
        // The reply is larger than any buffer on its way.
        exchange(
            StreamOwned::new(connection, connect(port)?),
            "SETRANGE k 9000000 x\r\nGET k\r\nQUIT\r\n",
        )
    };
    for (wanted, admits_anyone) in [("yes", false), ("optional", true), ("no", true)] {
        let port = free_port()?;
        let files = "tls-ca-cert-file ca\ntls-cert-file cert\ntls-key-file key";
        fs::write(
            folder.path().join("rutile.conf"),
            format!("tls-port {port}\ntls-auth-clients {wanted}\n{files}"),
        )?;
        let mut child = with_file(folder.path())?;
        ensure!(child.wait_for_log("listening on 127.0.0.1:")? == format!("{port} with TLS"));
        let reply = talk(port, true)?;
        ensure!(reply.len() > 9_000_000 && reply.ends_with("x\r\n+OK\r\n"));
        ensure!(talk(port, false).is_ok() == admits_anyone, "with tls-auth-clients {wanted}");
        ensure!(!exchange(connect(port)?, "PING\r\n").is_ok_and(|reply| reply.contains("PONG")));
    }
    Ok(())
}

fn a_unix_socket_outlives_a_kill() -> Result<()> {
    let folder = TempDir::new()?;
    let path = folder.path().join("socket");
    let options = ["--unixsocket", &path.to_string_lossy(), "--unixsocketperm", "600"];
    for count in 1..=2 {
        let mut child = spawn(&folder.path().join("data"), &options)?;
        child.wait_for_log("listening on \"")?;
        ensure!(fs::metadata(&path)?.permissions().mode() & 0o777 == 0o600);
        // A second server must not take the socket of one that runs.
        ensure!(!spawn(&folder.path().join("other"), &options)?.wait_for_exit()?.success());
        ensure!(
            exchange(UnixStream::connect(&path)?, "INCR n\r\nQUIT\r\n")?
                == format!(":{count}\r\n+OK\r\n")
        );
    }
    Ok(())
}
