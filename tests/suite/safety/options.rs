//! An option works, or is refused with the cause.

use std::fs;
use std::os::unix::net::UnixDatagram;

use anyhow::{Context, Result, ensure};

use super::site::{Site, closed, contains, logged, option, stop};
use super::{BOTH, EMBEDDED, Test};
use crate::migration::expect;
use crate::process::Rutile;
use crate::support::PATIENCE;
use crate::support::child::Child;
use crate::support::client::words;

pub const TESTS: &[Test] = &[
    ("the_log_level_changes_at_once", EMBEDDED, the_log_level_changes_at_once),
    ("a_stock_file_keeps_every_write", EMBEDDED, a_stock_file_keeps_every_write),
    ("no_start_hides_data", BOTH, no_start_hides_data),
    ("all_bad_lines_are_named", EMBEDDED, all_bad_lines_are_named),
    ("newer_stock_files_start", EMBEDDED, newer_stock_files_start),
    ("relative_paths_are_in_dir", EMBEDDED, relative_paths_are_in_dir),
    ("limits_hold", EMBEDDED, limits_hold),
    ("sockets_are_probed", EMBEDDED, sockets_are_probed),
    ("a_service_manager_is_told", EMBEDDED, a_service_manager_is_told),
];

fn a_stock_file_keeps_every_write(site: &Site) -> Result<()> {
    site.write("stock.conf", "appendfsync everysec\nappendonly no\n")?;
    site.write("outer.conf", "include stock.conf\n")?;
    site.write("chosen.conf", "include stock.conf\nappendonly yes\n")?;
    site.write("own.conf", "appendfsync everysec\n")?;
    for (options, expected) in [
        ("stock.conf", "always"),
        ("outer.conf", "always"),
        ("chosen.conf", "everysec"),
        ("own.conf", "everysec"),
        ("stock.conf --appendfsync no", "no"),
    ] {
        let (server, mut client) = site.serve(options)?;
        ensure!(option(&mut client, "appendfsync")? == expected, "{options}");
        ensure!(
            server.child.log()?.contains("passing over") == (expected == "always"),
            "{options}"
        );
    }
    // CONFIG REWRITE neither brings the line to life, nor loses a choice.
    for (change, expected) in [("appendonly yes", "always"), ("appendfsync no", "no")] {
        site.write("stock.conf", "appendfsync everysec\nappendonly no\n")?;
        site.start("stock.conf")?
            .connect()?
            .pipeline(&[words(&format!("CONFIG SET {change}")), words("CONFIG REWRITE")])?;
        ensure!(
            option(&mut site.start("stock.conf")?.connect()?, "appendfsync")? == expected,
            "{change}"
        );
    }
    Ok(())
}

fn no_start_hides_data(site: &Site) -> Result<()> {
    let (server, mut client) = site.serve("")?;
    client.pipeline(&["SELECT 9", "SET k v"].map(words))?;
    stop(server)?;
    site.refused("--databases 9", &["`databases` is 9", "database 9 has 1 keys"])?;
    stop(site.start("--databases 10")?)?;
    for empty in ["''", ","] {
        site.refused(&format!("--pd {empty}"), &["`pd`", "empty"])?;
    }
    Ok(())
}

fn all_bad_lines_are_named(site: &Site) -> Result<()> {
    site.write("more.conf", "socket-mark-id 1\n")?;
    let lines = "prot 1\nport 1\nreplica-read-only no\ninclude more.conf\nproto-max-bulk-len 1gb\n\
        tls-ciphers RC4-SHA\nsupervised upstart\nlocale-collate de_DE\nsave 5\n";
    site.write("rutile.conf", lines)?;
    let causes = [
        "line 1: unknown",
        "line 3",
        "more.conf\", line 1",
        "line 5",
        "line 6",
        "line 7",
        "line 8",
        "line 9",
        "`timeout`",
    ];
    site.refused("rutile.conf --timeout x", &causes)?;
    site.write("users.acl", "user a +nosuch\nuser b on\nuser c bad\n")?;
    site.refused("--aclfile users.acl", &["line 1", "line 3"])
}

fn newer_stock_files_start(site: &Site) -> Result<()> {
    let lines = "array-slice-size 4096\narray-sparse-kmax 10\nrdb-version-check strict\n\
        dual-channel-replication-enabled no\ncommandlog-execution-slower-than 5\nprimaryauth pw\n";
    site.write("rutile.conf", lines)?;
    let (server, mut client) = site.serve("rutile.conf")?;
    logged(&server.child, "no effect here: array-slice-size")?;
    ensure!(option(&mut client, "slowlog-log-slower-than")? == "5");
    ensure!(option(&mut client, "masterauth")? == "pw");
    Ok(())
}

fn relative_paths_are_in_dir(site: &Site) -> Result<()> {
    site.write("data/users.acl", "user bob on >pw")?;
    site.write("data/more.conf", "aclfile users.acl\nunixsocket socket\n")?;
    site.write("rutile.conf", "dir data\ninclude more.conf\n")?;
    let mut child = Child::spawn(&mut site.command("rutile.conf"))?;
    child.wait_for_log("listening on \"")?;
    let socket = std::os::unix::net::UnixStream::connect(site.path("data/socket"))?;
    ensure!(
        crate::process::operations::exchange(socket, "AUTH bob pw\r\nQUIT\r\n")?
            == "+OK\r\n+OK\r\n"
    );
    site.run("check rutile.conf --dir new --logfile log").ok();
    ensure!(site.path("new/log").exists());
    Ok(())
}

fn limits_hold(site: &Site) -> Result<()> {
    let (server, mut client) = site.serve("--proto-max-bulk-len 1mb")?;
    client.run("SETRANGE k 1048575 x")?;
    expect(&mut client, "APPEND k x", "(error) ERR string exceeds maximum allowed size")?;
    expect(&mut client, "SETBIT k 8388608 1", "(error) ERR bit offset")?;
    expect(&mut client, "BITFIELD k SET u8 8388608 1", "(error) ERR bit offset")?;
    client.send_raw(b"*2\r\n$4\r\nECHO\r\n$1048577\r\n")?;
    ensure!(client.read()?.to_string().contains("invalid bulk length"));

    let (mut admin, mut hog) = (server.connect()?, server.connect()?);
    admin.run("CONFIG SET proto-max-bulk-len 8mb maxmemory-clients 1mb")?;
    // The server may close the connection before all of it is sent.
    hog.send_raw(&[&b"*2\r\n$4\r\nECHO\r\n$4000000\r\n"[..], &vec![b'x'; 2 << 20]].concat()).ok();
    closed(&mut hog)?;
    logged(&server.child, "maxmemory-clients")?;
    expect(&mut admin, "PING", "PONG")
}

fn the_log_level_changes_at_once(site: &Site) -> Result<()> {
    let (server, mut client) = site.serve("")?;
    // Each stored value that differs from the server's own is logged as a warning.
    client.run("CONFIG SET loglevel nothing")?;
    client.run("CONFIG SET maxmemory-samples 7")?;
    client.run("CONFIG SET loglevel warning")?;
    client.run("CONFIG SET lfu-log-factor 7")?;
    logged(&server.child, "lfu-log-factor")?;
    ensure!(!server.child.log()?.contains("maxmemory-samples"));
    Ok(())
}

/// The kernel's table shows when each socket's timer is due, in hundredths of a second.
fn sockets_are_probed(site: &Site) -> Result<()> {
    let (server, mut admin) = site.serve("")?;
    admin.run("CONFIG SET tcp-keepalive 10")?;
    let mut client = server.connect()?;
    let line = String::from_utf8(client.run("CLIENT INFO")?.bytes()?.into())?;
    let address = line.split(' ').find_map(|word| word.strip_prefix("addr=127.0.0.1:"));
    let ends = [server.address.port(), address.context("no address")?.parse()?];
    let ends = format!("0100007F:{:04X} 0100007F:{:04X}", ends[0], ends[1]);
    let due = crate::support::wait_for("the keepalive timer", || {
        let table = fs::read_to_string("/proc/net/tcp")?;
        let timer = table
            .lines()
            .find(|row| row.contains(&ends))
            .and_then(|row| row.split_whitespace().nth(5));
        Ok(timer
            .and_then(|timer| timer.strip_prefix("02:"))
            .map(|due| u64::from_str_radix(due, 16))
            .transpose()?)
    })?;
    ensure!(due <= 1000, "the first probe is due in {due} hundredths of a second");
    Ok(())
}

fn a_service_manager_is_told(site: &Site) -> Result<()> {
    let manager = UnixDatagram::bind(site.path("notify"))?;
    manager.set_read_timeout(Some(PATIENCE))?;
    let mut command = site.command("--supervised auto --pidfile pid");
    let server = Rutile::of(Child::spawn(command.env("NOTIFY_SOCKET", site.path("notify")))?)?;
    ensure!(site.read("pid")? == format!("{}\n", server.child.id()).as_bytes());
    stop(server)?;
    for state in ["READY=1", "STOPPING=1"] {
        let mut message = [0; 64];
        manager.recv(&mut message)?;
        ensure!(contains(&message, state));
    }
    ensure!(!site.path("pid").exists());
    // Stock files name a folder that the server's user may lack.
    logged(&site.start("--pidfile /no/such/folder/pid")?.child, "cannot write `pidfile`")
}
