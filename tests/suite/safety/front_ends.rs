//! What one front end is told holds on all, and the connections between them are private.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};

use super::site::{Site, admits, closed, contains, login, needs_password, option, wait_until};
use super::users::remove_password;
use super::{TIKV, Test};
use crate::migration::expect;
use crate::support::client::words;
use crate::support::free_port;

pub const TESTS: &[Test] = &[
    ("none_opens_another", TIKV, none_opens_another),
    ("kills_reach_all", TIKV, kills_reach_all),
    ("a_pause_reaches_all", TIKV, a_pause_reaches_all),
    (
        "one_that_cannot_read_a_change_closes_its_clients",
        TIKV,
        one_that_cannot_read_a_change_closes_its_clients,
    ),
    ("the_link_is_encrypted", TIKV, the_link_is_encrypted),
];

fn none_opens_another(site: &Site) -> Result<()> {
    let guarded = site.start("--requirepass secret")?;
    let other = site.start("--user reports on >pw +ping")?;
    wait_until("the new user", || admits(&guarded, "reports pw"))?;
    ensure!(needs_password(&other)? && needs_password(&guarded)?);
    remove_password(&mut login(&other, "secret")?)?;
    ensure!(!needs_password(&other)? && needs_password(&guarded)?);
    ensure!(option(&mut login(&guarded, "secret")?, "requirepass")? == "secret");
    Ok(())
}

fn kills_reach_all(site: &Site) -> Result<()> {
    let servers = site.start_all("--user bob on >pw +@all ~*")?;
    let mut admin = servers[0].connect()?;
    let mut bobs = [login(&servers[0], "bob pw")?, login(&servers[1], "bob pw")?];
    expect(&mut admin, "CLIENT KILL USER bob", "(integer) 2")?;
    bobs.iter_mut().try_for_each(closed)?;

    let library = "#!lua name=l\nredis.register_function('spin', function() while true do end end)";
    admin.call(vec!["FUNCTION".into(), "LOAD".into(), library.into()])?;
    let spin = vec!["EVAL".into(), "while true do end".into(), "0".into()];
    for (request, kill) in [(spin, "SCRIPT KILL"), (words("FCALL spin 0"), "FUNCTION KILL")] {
        let mut runner = servers[1].connect()?;
        runner.send(&[request])?;
        wait_until("it to be slow", || Ok(!admin.call(words(kill))?.is_error()))?;
        ensure!(runner.read()?.to_string().contains("killed by user"));
    }
    expect(&mut admin, "SCRIPT KILL", "(error) NOTBUSY")
}

fn a_pause_reaches_all(site: &Site) -> Result<()> {
    let mut servers = site.start_all("")?;
    let mut admin = servers[0].connect()?;
    admin.run("CLIENT PAUSE 600000 WRITE")?;
    // Also one that starts during the pause.
    servers.push(site.start("")?);
    let mut writers = Vec::new();
    for server in &servers[1..] {
        let (mut writer, mut observer) = (server.connect()?, server.connect()?);
        writer.send(&[words("INCR n")])?;
        wait_until("the write to be held", || {
            ensure!(observer.run("EXISTS n")?.integer()? == 0, "it has written");
            Ok(contains(observer.run("CLIENT LIST")?.bytes()?, "flags=b"))
        })?;
        writers.push(writer);
    }
    admin.run("CLIENT UNPAUSE")?;
    writers.iter_mut().try_for_each(|writer| writer.read()?.integer().map(drop))
}

fn one_that_cannot_read_a_change_closes_its_clients(_: &Site) -> Result<()> {
    let site = Site::simulated()?;
    let simulator = site.cluster.as_ref().context("no cluster")?.simulator()?;
    let servers = site.start_all("--user bob on >pw +@all &*")?;
    let mut subscriber = login(&servers[1], "bob pw")?;
    subscriber.run("SUBSCRIBE news")?;
    let name = format!("rutile-{}", servers[1].address.port());
    simulator.cut_off(&name);
    let mut admin = servers[0].connect()?;
    admin.run("ACL DELUSER bob")?;
    admin.run("PUBLISH news secret")?;
    closed(&mut subscriber)?;
    ensure!(!admits(&servers[1], "bob pw").unwrap_or(false));
    simulator.reconnect(&name);
    wait_until("it to serve again", || Ok(servers[1].connect()?.run("PING").is_ok()))
}

/// Passes connections on to a port, and keeps all that goes either way.
fn tap(target: u16) -> Result<(u16, Arc<Mutex<Vec<u8>>>)> {
    let (listener, seen) = (TcpListener::bind("127.0.0.1:0")?, Arc::<Mutex<Vec<u8>>>::default());
    let (port, kept) = (listener.local_addr()?.port(), seen.clone());
    let pump = move |mut from: TcpStream, mut to: TcpStream| {
        let kept = kept.clone();
        thread::spawn(move || -> io::Result<()> {
            let mut buffer = [0; 4096];
            while let count @ 1.. = from.read(&mut buffer)? {
                kept.lock().map_err(|_| io::ErrorKind::Other)?.extend(&buffer[..count]);
                to.write_all(&buffer[..count])?;
            }
            Ok(())
        });
    };
    thread::spawn(move || -> io::Result<()> {
        let (near, far) = (listener.accept()?.0, TcpStream::connect(("127.0.0.1", target))?);
        pump(near.try_clone()?, far.try_clone()?);
        pump(far, near);
        Ok(())
    });
    Ok((port, seen))
}

fn the_link_is_encrypted(site: &Site) -> Result<()> {
    let port = free_port()?;
    let (tapped, seen) = tap(port)?;
    let (_one, mut publisher) =
        site.serve(&format!("--link-port {port} --link-address 127.0.0.1:{tapped}"))?;
    let (_other, mut subscriber) = site.serve("")?;
    subscriber.run("SUBSCRIBE private-channel")?;
    expect(&mut publisher, "PUBLISH private-channel private-message", "(integer) 1")?;
    ensure!(subscriber.read()?.to_string().contains("private-message"));
    let seen = seen.lock().map_err(|_| anyhow!("the tap has panicked"))?;
    ensure!(!seen.is_empty() && !contains(&seen, "private-"), "the link is in the clear");
    Ok(())
}
