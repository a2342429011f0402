//! The master that front ends name as Sentinels.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use rutiledb::Clock;
use tempfile::TempDir;

use super::{Test, TestOnEachStore, connect_all, field, text};
use crate::process::Rutile;
use crate::support::backend::{Backend, Time, wait_for_links};
use crate::support::client::{Client, words};
use crate::support::reply::Reply;
use crate::support::tikv::Cluster;
use crate::support::wait_for;

pub const ON_EACH_STORE: &[TestOnEachStore] = &[("all_name_one_master", all_name_one_master)];
pub const TESTS: &[Test] = &[("a_killed_master_is_switched", a_killed_master_is_switched)];

const SENTINEL: [&str; 2] = ["--sentinel-master-name", "shop"];

fn address(ip: &Reply, port: &Reply) -> Result<SocketAddr> {
    Ok(SocketAddr::new(text(ip)?.parse()?, text(port)?.parse()?))
}

fn described_address(server: &Reply) -> Result<SocketAddr> {
    address(&field(server, "ip")?, &field(server, "port")?)
}

fn master(sentinel: &mut Client) -> Result<SocketAddr> {
    let reply = sentinel.run("SENTINEL GET-MASTER-ADDR-BY-NAME shop")?;
    address(&reply.items()?[0], &reply.items()?[1])
}

fn all_name_one_master(backend: Backend) -> Result<()> {
    let deployment = backend.start(Time::System, &SENTINEL.map(String::from))?;
    let all = deployment.addresses();
    for (own, mut sentinel) in all.iter().zip(connect_all(&all)?) {
        let others = Vec::from_iter(all.iter().copied().filter(|other| other != own));
        wait_for("the other Sentinels", || {
            let listed = sentinel.run("SENTINEL SENTINELS shop")?;
            let listed =
                listed.items()?.iter().map(described_address).collect::<Result<Vec<_>>>()?;
            Ok((listed == others).then_some(()))
        })?;
        ensure!(master(&mut sentinel)? == all[0]);
        let described = sentinel.run("SENTINEL MASTER shop")?;
        ensure!(described_address(&described)? == all[0]);
        ensure!(text(&field(&described, "flags")?)? == "master");
        ensure!(text(&field(&described, "num-other-sentinels")?)? == others.len().to_string());
        ensure!(sentinel.run("SENTINEL MASTERS")? == Reply::Array(vec![described]));
        ensure!(sentinel.run("SENTINEL REPLICAS shop")?.items()?.is_empty());
        ensure!(sentinel.run("SENTINEL GET-MASTER-ADDR-BY-NAME other")? == Reply::NilArray);
        let refusal = sentinel.call(words("SENTINEL MASTER other"))?;
        ensure!(refusal == Reply::Error("ERR No such master with that name".into()));
        ensure!(sentinel.run("ROLE")?.items()?[0] == Reply::bulk("master"));
    }
    Ok(())
}

fn a_killed_master_is_switched() -> Result<()> {
    let (cluster, folder) = (Cluster::any()?, TempDir::new()?);
    let mut first = Rutile::start(folder.path(), &[&cluster.options()[..], &SENTINEL].concat())?;
    // It has stood longer than the next two, but is no candidate.
    let unrelated = cluster.front_end(&Clock::system(), &["--sentinel-master-name", "other"])?;
    let start = || cluster.front_end(&Clock::system(), &SENTINEL);
    let (second, third) = (start()?, start()?);
    let survivors = [second.address(), third.address()];
    wait_for_links(&[&survivors[..], &[first.address, unrelated.address()]].concat())?;
    let mut subscribers = connect_all(&survivors)?;
    for subscriber in &mut subscribers {
        ensure!(master(subscriber)? == first.address);
        subscriber.run("SUBSCRIBE +switch-master")?;
    }
    first.kill()?;
    let switch =
        format!("shop 127.0.0.1 {} 127.0.0.1 {}", first.address.port(), survivors[0].port());
    for (subscriber, mut sentinel) in subscribers.iter_mut().zip(connect_all(&survivors)?) {
        ensure!(text(&subscriber.read()?.items()?[2])? == switch);
        ensure!(master(&mut sentinel)? == survivors[0]);
    }
    // Each has heard of it once, from its own front end.
    Client::connect(survivors[0])?.run("PUBLISH +switch-master end")?;
    for subscriber in &mut subscribers {
        ensure!(text(&subscriber.read()?.items()?[2])? == "end");
    }
    Ok(())
}
