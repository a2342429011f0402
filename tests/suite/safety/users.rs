//! How options and commands share the say over users, and who may read them.

use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Result, ensure};

use super::site::{
    Site, admits, closed, contains, logged, login, needs_password, option, stop, walk,
};
use super::{BOTH, EMBEDDED, Test};
use crate::migration::expect;
use crate::process::Rutile;
use crate::process::operations::connect;
use crate::support::child::Child;
use crate::support::client::{Client, words};

pub const TESTS: &[Test] = &[
    ("a_given_password_is_always_needed", BOTH, a_given_password_is_always_needed),
    ("an_absent_option_does_nothing", BOTH, an_absent_option_does_nothing),
    ("a_rotated_password_never_comes_back", BOTH, a_rotated_password_never_comes_back),
    ("nor_does_one_from_older_options", EMBEDDED, nor_does_one_from_older_options),
    ("the_file_is_the_truth", BOTH, the_file_is_the_truth),
    ("a_revocation_closes_connections", BOTH, a_revocation_closes_connections),
    ("valkeys_databases_are_enforced", EMBEDDED, valkeys_databases_are_enforced),
    (
        "hashes_go_only_to_those_who_may_read_them",
        EMBEDDED,
        hashes_go_only_to_those_who_may_read_them,
    ),
    ("the_folder_is_private", EMBEDDED, the_folder_is_private),
];

pub fn remove_password(client: &mut Client) -> Result<()> {
    let reply =
        client.call(vec!["CONFIG".into(), "SET".into(), "requirepass".into(), "".into()])?;
    ensure!(reply.is_status("OK"), "{reply}");
    Ok(())
}

fn a_given_password_is_always_needed(site: &Site) -> Result<()> {
    let options = "--requirepass secret --user bob on >pw +ping";
    let server = site.start(options)?;
    let mut client = login(&server, "secret")?;
    client.run("ACL SETUSER bob nopass")?;
    remove_password(&mut client)?;
    ensure!(!needs_password(&server)? && option(&mut client, "requirepass")?.is_empty());
    stop(server)?;
    let server = site.start(options)?;
    ensure!(needs_password(&server)? && admits(&server, "secret")?);
    ensure!(admits(&server, "bob pw")? && !admits(&server, "bob any")?);
    stop(server)?;
    // What ACL SAVE writes for a default user without a password does not outrank the option.
    site.write("users.acl", "user default on nopass ~* &* +@all")?;
    let server = site.start("--requirepass secret --aclfile users.acl")?;
    login(&server, "secret")?.run("ACL LOAD")?;
    ensure!(needs_password(&server)?);
    Ok(())
}

fn an_absent_option_does_nothing(site: &Site) -> Result<()> {
    let options = "--requirepass old --user ann on >pw +ping --user bob on >pw +ping";
    let server = site.start(options)?;
    let mut client = login(&server, "old")?;
    client.run("CONFIG SET requirepass new")?;
    client.run("ACL DELUSER bob")?;
    stop(server)?;
    for (options, warning) in [
        ("", "keeps what earlier options gave it"),
        (options, "differs from the options"),
        ("--user eve on >pw", "keeps what earlier options gave it"),
        (options, "differs from the options"),
    ] {
        let server = site.start(options)?;
        ensure!(needs_password(&server)? && !admits(&server, "old")?, "with {options:?}");
        ensure!(admits(&server, "ann pw")? && !admits(&server, "bob pw")?, "with {options:?}");
        ensure!(option(&mut login(&server, "new")?, "requirepass")? == "(redacted)");
        logged(&server.child, warning)?;
        stop(server)?;
    }
    let server = site.start("--requirepass new")?;
    ensure!(option(&mut login(&server, "new")?, "requirepass")? == "new");
    ensure!(!server.child.log()?.contains("differs from"));
    Ok(())
}

fn a_rotated_password_never_comes_back(site: &Site) -> Result<()> {
    site.write("rutile.conf", "requirepass one")?;
    let server = site.start("rutile.conf --user bob on >pw1 +ping")?;
    let mut client = login(&server, "one")?;
    for line in [
        "CONFIG SET requirepass two",
        "CONFIG REWRITE",
        "CONFIG SET requirepass three",
        "ACL SETUSER bob resetpass >pw2",
    ] {
        client.run(line)?;
    }
    stop(server)?;
    // The file has `two`, another front end's still has `one`, and bob's line has been edited.
    for options in ["rutile.conf --user bob on >pw1 +ping +get ~*", "--requirepass one"] {
        let server = site.start(options)?;
        ensure!(admits(&server, "three")? && !admits(&server, "two")? && !admits(&server, "one")?);
        ensure!(!admits(&server, "bob pw1")?);
        login(&server, "bob pw2")?.run("GET k")?;
        stop(server)?;
    }
    // A new password in the options still resets a forgotten one.
    ensure!(admits(&site.start("--requirepass four")?, "four")?);
    Ok(())
}

fn nor_does_one_from_older_options(site: &Site) -> Result<()> {
    // Until a command has a say, the options may go back.
    for password in ["one", "two", "one"] {
        let server = site.start(&format!("--requirepass {password}"))?;
        ensure!(admits(&server, password)?);
        stop(server)?;
    }
    let server = site.start("--requirepass two --user eve on >pw +ping")?;
    let mut client = login(&server, "two")?;
    client.run("ACL DELUSER eve")?;
    client.run("CONFIG SET requirepass three")?;
    stop(server)?;
    let server = site.start("--requirepass one --user eve on >pw +ping +get")?;
    ensure!(admits(&server, "three")? && !admits(&server, "one")? && !admits(&server, "eve pw")?);
    login(&server, "three")?.run("ACL SETUSER default >extra")?;
    stop(server)?;
    site.write("users.acl", "user bob on >pw")?;
    let server = site.start("--requirepass three --aclfile users.acl")?;
    ensure!(admits(&server, "three")? && !admits(&server, "extra")?);
    Ok(())
}

fn the_file_is_the_truth(site: &Site) -> Result<()> {
    site.write("data/users.acl", "user bob on >pw ~* +get\n")?;
    let options = "--dir data --aclfile users.acl";
    let (server, mut client) = site.serve(options)?;
    for line in ["ACL SETUSER bob +set", "ACL SETUSER eve on >pw", "CONFIG SET requirepass kept"] {
        client.run(line)?;
    }
    stop(server)?;
    let server = site.start(options)?;
    expect(&mut login(&server, "bob pw")?, "SET k v", "(error) NOPERM")?;
    ensure!(!admits(&server, "eve pw")? && needs_password(&server)?);
    login(&server, "kept")?.run("ACL SAVE")?;
    ensure!(contains(&site.read("data/users.acl")?, "user default on"));
    Ok(())
}

fn a_revocation_closes_connections(site: &Site) -> Result<()> {
    let servers = site.start_all("--user bob on >pw &* ~* +@all")?;
    let (mut admin, far) = (servers[0].connect()?, &servers[servers.len() - 1]);
    let mut bob = login(far, "bob pw")?;
    admin.transaction(&["ACL DELUSER bob", "ACL SETUSER bob on >other &* ~* +@all"].map(words))?;
    bob.send(&[words("SET k v")]).ok();
    closed(&mut bob)?;

    let mut monitor = login(far, "bob other")?;
    monitor.run("MONITOR")?;
    admin.run("ACL SETUSER bob -monitor")?;
    while monitor.read_or_close()?.is_some() {}

    let mut subscriber = login(far, "bob other")?;
    subscriber.pipeline(&["HELLO 3", "SUBSCRIBE news"].map(words))?;
    subscriber.run("ACL SETUSER bob resetchannels")?;
    admin.run("PUBLISH news secret")?;
    closed(&mut subscriber)
}

fn valkeys_databases_are_enforced(site: &Site) -> Result<()> {
    let lines = "user default on nopass sanitize-payload ~* &* alldbs +@all\n\
        user app on nopass ~* db=1,2 +@all -hgetdel -bgrewriteaof -@json (~x resetdbs +get)\n";
    site.write("users.acl", lines)?;
    let server = site.start("--aclfile users.acl")?;
    let mut app = login(&server, "app any")?;
    let lines = [
        "SET k 0",
        "SELECT 1",
        "SET k 1",
        "SELECT 3",
        "MOVE k 0",
        "COPY k c DB 0",
        "SWAPDB 1 0",
        "FLUSHALL",
        "MOVE k 2",
    ];
    let refused = Vec::from_iter(
        app.pipeline(&lines.map(words))?.iter().map(|reply| reply.to_string().contains("NOPERM")),
    );
    ensure!(refused == [true, false, false, true, true, true, true, true, false], "{refused:?}");
    Ok(())
}

fn hashes_go_only_to_those_who_may_read_them(site: &Site) -> Result<()> {
    let server = site.start("--user backup on >pw +sync +psync --user admin on >pw +sync +acl")?;
    server.connect()?.run("SET some-key 1")?;
    let hash = String::from_utf8(
        server.connect()?.run("ACL GETUSER admin")?.items()?[3].items()?[0].bytes()?.into(),
    )?;
    for (request, has_hashes) in [
        ("AUTH backup pw\r\nSYNC", false),
        ("AUTH backup pw\r\nPSYNC ? -1", false),
        ("AUTH admin pw\r\nSYNC", true),
    ] {
        let (mut socket, mut file) = (connect(server.address.port())?, Vec::new());
        std::io::Write::write_all(&mut socket, format!("{request}\r\n").as_bytes())?;
        socket.read_to_end(&mut file)?;
        ensure!(contains(&file, "some-key") && contains(&file, &hash) == has_hashes, "{request}");
    }
    Ok(())
}

fn the_folder_is_private(site: &Site) -> Result<()> {
    let mode = |path: &std::path::Path| {
        Ok::<_, std::io::Error>(fs::metadata(path)?.permissions().mode() & 0o777)
    };
    let inner = site.command(&format!("--pidfile {}", site.path("pid").display()));
    for _ in ["a new folder", "one that an earlier release has left open"] {
        let mut command = Command::new("sh");
        command.current_dir(site.path("")).args(["-c", "umask 022; exec \"$@\"", "sh"]);
        command.arg(inner.get_program()).args(inner.get_args()).args(["--dir", "data"]);
        let server = Rutile::of(Child::spawn(&mut command)?)?;
        server.connect()?.pipeline(&["SET k v", "SAVE"].map(words))?;
        let pid_mode = mode(&site.path("pid"));
        stop(server)?;
        for path in walk(&site.path("data"))? {
            ensure!(mode(&path)? & 0o077 == 0, "{path:?} has mode {:o}", mode(&path)?);
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        }
        ensure!(pid_mode? == 0o644, "other users' programs read the pid file");
    }
    Ok(())
}
