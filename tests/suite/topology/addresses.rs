//! The addresses and ports that clients are told.

use anyhow::{Result, ensure};
use rutiledb::{Clock, Config, Server};
use tempfile::TempDir;

use super::{CLUSTER, Test, agreed_map, field, slot_map, text};
use crate::support::client::{Client, words};
use crate::support::reply::Reply;
use crate::support::tikv::Cluster;
use crate::support::wait_for;

pub const TESTS: &[Test] = &[
    ("what_is_announced_reaches_the_others", what_is_announced_reaches_the_others),
    (
        "a_lone_server_names_the_address_that_was_used",
        a_lone_server_names_the_address_that_was_used,
    ),
    ("a_unix_socket_cannot_be_announced", a_unix_socket_cannot_be_announced),
];

fn what_is_announced_reaches_the_others() -> Result<()> {
    let cluster = Cluster::any()?;
    let start = || cluster.front_end(&Clock::system(), &CLUSTER);
    let (one, other) = (start()?, start()?);
    agreed_map(&[one.address(), other.address()])?;
    let (mut changed, mut asked) =
        (Client::connect(one.address())?, Client::connect(other.address())?);
    let id = changed.run("CLUSTER MYID")?;
    ensure!(changed.call(words("CONFIG SET cluster-announce-hostname a,b"))?.is_error());
    changed.run(
        "CONFIG SET cluster-announce-ip 127.0.0.9 cluster-announce-port 7 cluster-announce-tls-port 8 \
         cluster-announce-bus-port 9 cluster-announce-hostname one.test",
    )?;
    let line = format!("{} 127.0.0.9:7@9,one.test master ", text(&id)?);
    wait_for("the address", || {
        Ok(text(&asked.run("CLUSTER NODES")?)?.contains(&line).then_some(()))
    })?;
    let shard = asked.run("CLUSTER SHARDS")?.items()?[1].clone();
    ensure!(field(&field(&shard, "nodes")?.items()?[0], "tls-port")? == Reply::Integer(8));

    for (kind, host, other_names) in [
        ("ip", Reply::bulk("127.0.0.9"), "hostname one.test"),
        ("hostname", Reply::bulk("one.test"), "ip 127.0.0.9"),
        ("unknown-endpoint", Reply::Nil, "ip 127.0.0.9 hostname one.test"),
    ] {
        asked.run(&format!("CONFIG SET cluster-preferred-endpoint-type {kind}"))?;
        let other_names = Reply::Array(other_names.split(' ').map(Reply::bulk).collect());
        let node = asked.run("CLUSTER SLOTS")?.items()?[1].items()?[2].clone();
        ensure!(node.items()? == [host, Reply::Integer(7), id.clone(), other_names], "{node}");
    }
    Ok(())
}

fn embedded(folder: &TempDir, options: &[&str]) -> Result<Server> {
    let dir = folder.path().to_string_lossy();
    let args = [&["--port", "0", "--dir", &dir], &CLUSTER[..], options].concat();
    Server::start(Config::from_args(args)?, Clock::system())
}

fn a_lone_server_names_the_address_that_was_used() -> Result<()> {
    let folder = TempDir::new()?;
    let server = embedded(&folder, &["--bind", "127.0.0.1", "127.0.0.2"])?;
    let second = ([127, 0, 0, 2], server.address().port()).into();
    let mut client = Client::connect(second)?;
    ensure!(slot_map(&mut client)?[0].address == second);
    client.run("CONFIG SET cluster-announce-ip 127.0.0.9")?;
    ensure!(slot_map(&mut client)?[0].address.ip().to_string() == "127.0.0.9");
    Ok(())
}

fn a_unix_socket_cannot_be_announced() -> Result<()> {
    let refusal = embedded(&TempDir::new()?, &["--unixsocket", "socket"]).err();
    ensure!(refusal.is_some_and(|error| error.to_string().contains("need a `port`")));
    Ok(())
}
