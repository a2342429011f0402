//! Messages between front ends that come and go, and over a peer connection that fails.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Result, ensure};

use super::{Test, serve};
use crate::support::client::Client;
use crate::support::free_port;
use crate::support::reply::Reply;
use crate::support::tikv::Cluster;
use crate::support::{PATIENCE, wait_for};

pub const TESTS: &[Test] = &[
    ("link::a_subscriber_hears_front_ends_that_come_and_go", front_ends_come_and_go),
    ("link::a_gap_closes_the_subscribers", a_gap_closes_the_subscribers),
    ("link::a_message_may_exceed_every_buffer", a_message_may_exceed_every_buffer),
];

fn front_ends_come_and_go() -> Result<()> {
    let cluster = Cluster::any()?;
    let (_first, mut subscriber) = serve(&cluster, &[])?;
    subscriber.run("PSUBSCRIBE n*")?;
    for n in 0..3 {
        let (passing, mut publisher) = serve(&cluster, &[])?;
        ensure!(publisher.run(&format!("PUBLISH news {n}"))? == Reply::Integer(1));
        drop(passing);
        ensure!(subscriber.read()?.items()?[3].integer()? == n);
    }
    Ok(())
}

/// Relays connections to `target`, and hands over a handle on each.
fn relay(target: SocketAddr) -> Result<(SocketAddr, Receiver<TcpStream>)> {
    let (listener, (sender, connections)) = (TcpListener::bind("127.0.0.1:0")?, mpsc::channel());
    let address = listener.local_addr()?;
    thread::spawn(move || -> Result<()> {
        loop {
            let (near, far) = (listener.accept()?.0, TcpStream::connect(target)?);
            sender.send(near.try_clone()?)?;
            for (mut from, mut to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
                thread::spawn(move || {
                    io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Both))
                });
            }
        }
    });
    Ok((address, connections))
}

fn a_gap_closes_the_subscribers() -> Result<()> {
    let (cluster, link) = (Cluster::any()?, SocketAddr::from(([127, 0, 0, 1], free_port()?)));
    let (address, connections) = relay(link)?;
    let options = ["--link-port", &link.port().to_string(), "--link-address", &address.to_string()];
    let (_one, mut publisher) = serve(&cluster, &options)?;
    let (other, mut subscriber) = serve(&cluster, &[])?;
    let mut bystander = Client::connect(other.address())?;
    subscriber.run("SUBSCRIBE news")?;
    ensure!(publisher.run("PUBLISH news before")? == Reply::Integer(1));
    subscriber.read()?;

    connections.recv_timeout(PATIENCE)?.shutdown(Shutdown::Both)?;
    ensure!(subscriber.read_or_close()?.is_none(), "the subscriber was not closed");
    wait_for("the count", || Ok((bystander.info("link_gap_disconnections")? == 1).then_some(())))?;

    bystander.run("SUBSCRIBE sport")?;
    ensure!(publisher.run("PUBLISH sport after")? == Reply::Integer(1));
    ensure!(bystander.read()?.items()?[2] == Reply::bulk("after"));
    Ok(())
}

fn a_message_may_exceed_every_buffer() -> Result<()> {
    let (cluster, options) = (Cluster::any()?, ["--client-output-buffer-limit", "pubsub 0 0 0"]);
    let ((_one, mut publisher), (_other, mut subscriber)) =
        (serve(&cluster, &[])?, serve(&cluster, &options)?);
    let payload = b"0123456".repeat(crate::support::scaled(6 << 20, 70 << 20));
    subscriber.run("SUBSCRIBE news")?;
    publisher.call(vec!["PUBLISH".into(), "news".into(), payload.clone()])?;
    ensure!(subscriber.read()?.items()?[2].bytes()? == payload, "the message was changed");
    Ok(())
}
