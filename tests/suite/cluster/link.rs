//! The connections between front ends.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::{Test, serve};
use crate::process::Rutile;
use crate::support::client::{Client, words};
use crate::support::reply::Reply;
use crate::support::tikv::Cluster;
use crate::support::{PATIENCE, wait_for};

pub const TESTS: &[Test] = &[
    ("link::a_push_is_announced", a_push_is_announced),
    ("link::without_it_a_client_is_still_served", without_it_a_client_is_still_served),
    ("link::a_stranger_is_turned_away", a_stranger_is_turned_away),
];

fn hand_over(pusher: &mut Client, popper: &mut Client, observer: &mut Client) -> Result<()> {
    popper.send(&[words("BLPOP inbox 0")])?;
    wait_for("the client to block", || Ok((observer.info("blocked_clients")? == 1).then_some(())))?;
    pusher.run("RPUSH inbox letter")?;
    ensure!(popper.read()? == Reply::Array(vec![Reply::bulk("inbox"), Reply::bulk("letter")]));
    Ok(())
}

fn a_push_is_announced() -> Result<()> {
    let cluster = Cluster::any()?;
    let ((_one, mut pusher), (other, mut popper)) = (serve(&cluster, &[])?, serve(&cluster, &[])?);
    let mut observer = Client::connect(other.address())?;
    wait_for("the link", || Ok((observer.info("incoming_links")? == 1).then_some(())))?;
    hand_over(&mut pusher, &mut popper, &mut observer)?;
    wait_for("the message", || Ok((observer.info("total_wake_ups_received")? == 1).then_some(())))
}

fn without_it_a_client_is_still_served() -> Result<()> {
    let (cluster, silent) = (Cluster::any()?, TcpListener::bind("127.0.0.1:0")?);
    let (_one, mut pusher) = serve(&cluster, &[])?;
    let (other, mut popper) =
        serve(&cluster, &["--link-address", &silent.local_addr()?.to_string()])?;
    let mut observer = Client::connect(other.address())?;
    hand_over(&mut pusher, &mut popper, &mut observer)?;
    ensure!(observer.info("total_wake_ups_received")? == 0);
    Ok(())
}

fn a_stranger_is_turned_away() -> Result<()> {
    let (cluster, folder) = (Cluster::any()?, TempDir::new()?);
    let mut server = Rutile::start(folder.path(), &cluster.options())?;
    let mut stream = TcpStream::connect(server.child.wait_for_log("reach this one at ")?)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"\x02\0\0\0\0")?;
    // All that comes back before the close is TLS's alert.
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer)?;
    ensure!(matches!(answer[..], [] | [21, _, _, 0, 2, _, _]), "it has answered {answer:?}");
    ensure!(server.connect()?.info("incoming_links")? == 0);
    Ok(())
}
