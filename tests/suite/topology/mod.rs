//! What Cluster and Sentinel clients are told, as front ends join, leave and die.

mod addresses;
mod cluster;
mod sentinel;

use std::net::SocketAddr;

use anyhow::{Context, Result};
use libtest_mimic::Trial;

use crate::support::backend::Backend;
use crate::support::client::Client;
use crate::support::reply::Reply;
use crate::support::{trial, wait_for};

type Test = (&'static str, fn() -> Result<()>);
type TestOnEachStore = (&'static str, fn(Backend) -> Result<()>);

const CLUSTER: [&str; 2] = ["--cluster-enabled", "yes"];

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (name, test) in [cluster::TESTS, sentinel::TESTS, addresses::TESTS].concat() {
        trials.push(trial(format!("topology::{name}"), test));
    }
    for (name, test) in [cluster::ON_EACH_STORE, sentinel::ON_EACH_STORE].concat() {
        for &backend in Backend::RUTILE {
            trials.push(trial(format!("topology::{}::{name}", backend.name()), move || {
                test(backend)
            }));
        }
    }
    trials
}

/// A line of CLUSTER SLOTS.
#[derive(Clone, Debug, PartialEq)]
struct Shard {
    slots: std::ops::RangeInclusive<i64>,
    address: SocketAddr,
    id: String,
}

fn text(reply: &Reply) -> Result<String> {
    Ok(String::from_utf8(reply.bytes()?.into())?)
}

fn field(map: &Reply, name: &str) -> Result<Reply> {
    let found = map.pairs()?.into_iter().find(|(own, _)| *own == Reply::bulk(name));
    found.map(|(_, value)| value).with_context(|| format!("{map} lacks {name}"))
}

fn slot_map(client: &mut Client) -> Result<Vec<Shard>> {
    let shard = |line: &Reply| {
        let (line, node) = (line.items()?, line.items()?[2].items()?);
        let address = SocketAddr::new(text(&node[0])?.parse()?, node[1].integer()?.try_into()?);
        Ok(Shard { slots: line[0].integer()?..=line[1].integer()?, address, id: text(&node[2])? })
    };
    client.run("CLUSTER SLOTS")?.items()?.iter().map(shard).collect()
}

/// Waits until these front ends give one map, which lists just them.
fn agreed_map(addresses: &[SocketAddr]) -> Result<Vec<Shard>> {
    let mut clients = connect_all(addresses)?;
    wait_for("the front ends to agree", || {
        let mut maps = clients.iter_mut().map(slot_map).collect::<Result<Vec<_>>>()?;
        maps.dedup();
        let lists_all = addresses.iter().all(|it| maps[0].iter().any(|shard| shard.address == *it));
        Ok((maps.len() == 1 && maps[0].len() == addresses.len() && lists_all)
            .then(|| maps.remove(0)))
    })
}

fn connect_all(addresses: &[SocketAddr]) -> Result<Vec<Client>> {
    addresses.iter().copied().map(Client::connect).collect()
}
