//! The slot map, and the commands that Cluster clients send to every master.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use rutile_data::{SLOTS, slot_of};
use rutiledb::{Clock, Server};
use tempfile::TempDir;

use super::{CLUSTER, Shard, Test, TestOnEachStore, agreed_map, connect_all, field, text};
use crate::process::Rutile;
use crate::support::backend::{Backend, Deployment, Time, wait_for_links};
use crate::support::client::{Client, words};
use crate::support::free_port;
use crate::support::reply::Reply;
use crate::support::tikv::Cluster;

pub const ON_EACH_STORE: &[TestOnEachStore] = &[
    ("all_descriptions_agree", all_descriptions_agree),
    ("each_key_is_covered_once", each_key_is_covered_once),
    ("each_event_is_sent_once", each_event_is_sent_once),
    ("every_master_takes_the_same_command", every_master_takes_the_same_command),
];

pub const TESTS: &[Test] = &[
    ("a_killed_front_end_loses_its_slots", a_killed_front_end_loses_its_slots),
    ("a_scan_outlasts_a_join", a_scan_outlasts_a_join),
    ("a_stale_client_learns_of_a_join", a_stale_client_learns_of_a_join),
    ("a_plain_front_end_sees_everything", a_plain_front_end_sees_everything),
    ("a_large_database_is_counted_once", a_large_database_is_counted_once),
];

const KEYS: usize = 200;

/// A database, its slot map, and a client of each master in the map's order.
type Started = (Box<dyn Deployment>, Vec<Shard>, Vec<Client>);

fn start(backend: Backend) -> Result<Started> {
    let deployment = backend.start(Time::System, &CLUSTER.map(String::from))?;
    wait_for_links(&deployment.addresses())?;
    let map = agreed_map(&deployment.addresses())?;
    let masters = connect_all(&Vec::from_iter(map.iter().map(|shard| shard.address)))?;
    Ok((deployment, map, masters))
}

fn front_ends(cluster: &Cluster, count: usize) -> Result<Vec<Server>> {
    (0..count).map(|_| cluster.front_end(&Clock::system(), &CLUSTER)).collect()
}

fn addresses(servers: &[Server]) -> Vec<SocketAddr> {
    servers.iter().map(Server::address).collect()
}

fn keys() -> impl Iterator<Item = String> {
    (0..KEYS).map(|n| format!("key:{n}"))
}

fn keys_of(shard: &Shard) -> impl Iterator<Item = String> {
    keys().filter(|key| shard.slots.contains(&slot_of(key.as_bytes()).into()))
}

fn sorted(keys: impl Iterator<Item = String>) -> Reply {
    Reply::Array(keys.map(Reply::bulk).collect()).sorted()
}

/// One command, whose keys lie in all shares.
fn fill(client: &mut Client) -> Result<()> {
    client
        .run(&format!("MSET {}", Vec::from_iter(keys().map(|key| key + " 1")).join(" ")))
        .map(drop)
}

fn scan(cursor: &[u8]) -> Result<Vec<Vec<u8>>> {
    Ok(words(&format!("SCAN {} COUNT 7", str::from_utf8(cursor)?)))
}

fn all_descriptions_agree(backend: Backend) -> Result<()> {
    let (_deployment, map, masters) = start(backend)?;
    ensure!(map.iter().flat_map(|shard| shard.slots.clone()).eq(0..SLOTS.into()), "{map:?}");
    for (own, mut client) in map.iter().zip(masters) {
        ensure!(text(&client.run("CLUSTER MYID")?)? == own.id && own.id.len() == 40);
        let info = text(&client.run("CLUSTER INFO")?)?;
        ensure!(info.contains(&format!("cluster_known_nodes:{}\r\n", map.len())), "{info}");
        let (nodes, shards) = (text(&client.run("CLUSTER NODES")?)?, client.run("CLUSTER SHARDS")?);
        ensure!(nodes.lines().count() == map.len() && shards.items()?.len() == map.len());
        for ((shard, line), described) in map.iter().zip(nodes.lines()).zip(shards.items()?) {
            let (first, last) = shard.slots.clone().into_inner();
            let flags = if shard == own { " myself,master - " } else { " master - " };
            ensure!(line.starts_with(&format!("{} {}@", shard.id, shard.address)), "{line}");
            ensure!(line.contains(flags) && line.ends_with(&format!(" connected {first}-{last}")));
            ensure!(field(described, "slots")?.items()? == [first, last].map(Reply::Integer));
            let node = field(described, "nodes")?.items()?[0].clone();
            ensure!(field(&node, "port")?.integer()? == i64::from(shard.address.port()));
            ensure!(text(&field(&node, "id")?)? == shard.id);
            ensure!(client.run(&format!("CLUSTER REPLICAS {}", shard.id))?.items()?.is_empty());
        }
    }
    Ok(())
}

fn each_key_is_covered_once(backend: Backend) -> Result<()> {
    let (_deployment, map, mut masters) = start(backend)?;
    fill(&mut masters[0])?;
    masters[0].run("MSET {key:1}a 1 {key:1}b 1")?;
    let slot = slot_of(b"key:1");
    for client in &mut masters {
        ensure!(client.run(&format!("CLUSTER COUNTKEYSINSLOT {slot}"))?.integer()? == 3);
        let listed = client.run(&format!("CLUSTER GETKEYSINSLOT {slot} 9"))?.sorted();
        ensure!(listed == sorted(["key:1", "{key:1}a", "{key:1}b"].into_iter().map(String::from)));
        ensure!(client.run(&format!("CLUSTER GETKEYSINSLOT {slot} 2"))?.items()?.len() == 2);
    }
    let row = |slot: i64, count| {
        let metrics = Reply::Array(vec![Reply::bulk("key-count"), Reply::Integer(count)]);
        Reply::Array(vec![Reply::Integer(slot), metrics])
    };
    for (shard, client) in map.iter().zip(&mut masters) {
        let mut stats = |how: &str| client.run(&format!("CLUSTER SLOT-STATS {how}"));
        let names = keys().chain(["{key:1}a".into(), "{key:1}b".into()]);
        let used = Vec::from_iter(names.map(|key| i64::from(slot_of(key.as_bytes()))));
        let count = |slot: i64| used.iter().filter(|used| **used == slot).count() as i64;
        let mut rows = Vec::from_iter(shard.slots.clone().map(|slot| (slot, count(slot))));
        let reply =
            |rows: &[(i64, i64)]| Reply::Array(rows.iter().map(|it| row(it.0, it.1)).collect());
        ensure!(stats("SLOTSRANGE 0 16383")? == reply(&rows));
        ensure!(stats("SLOTSRANGE 0 0")? == reply(&rows[..usize::from(rows[0].0 == 0)]));
        rows.sort_by_key(|(slot, count)| (-count, *slot));
        ensure!(stats("ORDERBY key-count LIMIT 5")? == reply(&rows[..5]));
        rows.sort_by_key(|(slot, count)| (*count, *slot));
        ensure!(stats("ORDERBY key-count ASC")? == reply(&rows));
    }
    masters[0].run("DEL {key:1}a {key:1}b")?;
    let mut reported = 0;
    for (shard, client) in map.iter().zip(&mut masters) {
        let (own, count) = (sorted(keys_of(shard)), Reply::Integer(keys_of(shard).count() as i64));
        ensure!(client.run("KEYS *")?.sorted() == own);
        ensure!(client.walk(scan, |_, _| Ok(()))?.sorted() == own);
        ensure!(client.run("DBSIZE")? == count);
        ensure!(client.run("EVAL return(#redis.call('KEYS','*')) 0")? == count);
        ensure!(client.transaction(&[words("INCR key:1"), words("DBSIZE")])?.items()?[1] == count);
        let all = format!("EXISTS {}", Vec::from_iter(keys()).join(" "));
        ensure!(client.run(&all)?.integer()? == KEYS as i64);
        let info = text(&client.run("INFO keyspace")?)?;
        reported += info.split(['=', ',']).nth(1).context("no keys")?.parse::<usize>()?;
    }
    ensure!(reported == KEYS);
    Ok(())
}

/// The payloads that a subscriber gets before the message `end`.
fn messages(subscriber: &mut Client) -> Result<Reply> {
    let mut payloads = Vec::new();
    loop {
        match text(&subscriber.read()?.items()?[2])? {
            payload if payload == "end" => return Ok(sorted(payloads.into_iter())),
            payload => payloads.push(payload),
        }
    }
}

/// Sets all keys, and then sends an ordinary message, which reaches every subscriber.
fn raise_events(writer: &mut Client) -> Result<()> {
    writer.run("CONFIG SET notify-keyspace-events E$")?;
    fill(writer)?;
    writer.run("PUBLISH __keyevent@0__:set end").map(drop)
}

fn each_event_is_sent_once(backend: Backend) -> Result<()> {
    let (deployment, map, mut masters) = start(backend)?;
    for subscriber in &mut masters {
        subscriber.run("SUBSCRIBE __keyevent@0__:set")?;
    }
    for mut writer in connect_all(&deployment.addresses())? {
        ensure!(writer.run("PUBSUB NUMSUB __keyevent@0__:set")?.items()?[1] == Reply::Integer(1));
        raise_events(&mut writer)?;
        for (shard, subscriber) in map.iter().zip(&mut masters) {
            ensure!(messages(subscriber)? == sorted(keys_of(shard)));
        }
    }
    Ok(())
}

fn every_master_takes_the_same_command(backend: Backend) -> Result<()> {
    let (_deployment, _, mut masters) = start(backend)?;
    let load = |result: u8| {
        let code =
            format!("#!lua name=lib\nredis.register_function('f', function() return {result} end)");
        [words("FUNCTION LOAD"), vec![code.into()]].concat()
    };
    let mut on_all = |command: Vec<Vec<u8>>| {
        let mut replies = Vec::new();
        for client in &mut masters {
            replies.push(client.call(command.clone())?);
        }
        replies.dedup();
        ensure!(replies.len() == 1, "the masters' replies differ: {replies:?}");
        Ok(replies.remove(0))
    };
    ensure!(on_all(load(1))? == Reply::bulk("lib"));
    ensure!(on_all(load(2))?.to_string().contains("already exists"));
    let dump = on_all(words("FUNCTION DUMP"))?;
    ensure!(on_all(words("FUNCTION DELETE lib"))?.is_status("OK"));
    ensure!(
        on_all([words("FUNCTION RESTORE"), vec![dump.bytes()?.into()]].concat())?.is_status("OK")
    );
    ensure!(on_all(words("FCALL f 0"))? == Reply::Integer(1));
    ensure!(!on_all(words("SCRIPT LOAD return(1)"))?.is_error());
    for line in ["MSET a 1 b 2", "FLUSHALL", "SCRIPT FLUSH", "FUNCTION FLUSH", "READONLY", "ASKING"]
    {
        ensure!(on_all(words(line))?.is_status("OK"), "{line}");
    }
    ensure!(on_all(words("DBSIZE"))? == Reply::Integer(0));
    Ok(())
}

fn a_killed_front_end_loses_its_slots() -> Result<()> {
    let (cluster, folder) = (Cluster::any()?, TempDir::new()?);
    let port = free_port()?.to_string();
    let options = [&cluster.options()[..], &CLUSTER, &["--port", &port]].concat();
    let (servers, mut victim) = (front_ends(&cluster, 2)?, Rutile::start(folder.path(), &options)?);
    let all = [addresses(&servers), vec![victim.address]].concat();
    wait_for_links(&all)?;
    let before = agreed_map(&all)?;
    victim.kill()?;
    let map = agreed_map(&addresses(&servers))?;
    ensure!(map.iter().flat_map(|shard| shard.slots.clone()).eq(0..SLOTS.into()), "{map:?}");

    let _restarted = Rutile::start(folder.path(), &options)?;
    ensure!(agreed_map(&all)? == before, "its id or its slots have changed");
    Ok(())
}

fn a_scan_outlasts_a_join() -> Result<()> {
    let cluster = Cluster::any()?;
    let mut servers = front_ends(&cluster, 2)?;
    let shard = agreed_map(&addresses(&servers))?.remove(0);
    let mut client = Client::connect(shard.address)?;
    fill(&mut client)?;
    let found = client.walk(scan, |_, _| {
        servers.extend(front_ends(&cluster, 3 - servers.len())?);
        agreed_map(&addresses(&servers)).map(drop)
    })?;
    ensure!(found.sorted() == sorted(keys_of(&shard)));
    Ok(())
}

fn a_stale_client_learns_of_a_join() -> Result<()> {
    let cluster = Cluster::any()?;
    let mut servers = front_ends(&cluster, 2)?;
    let old_map = agreed_map(&addresses(&servers))?;
    let old_addresses = Vec::from_iter(old_map.iter().map(|shard| shard.address));
    let (mut routing, mut plain) = (connect_all(&old_addresses)?, connect_all(&old_addresses)?);
    // A connection notes the map when the server first attends to it.
    routing.iter_mut().chain(&mut plain).try_for_each(|client| client.run("PING").map(drop))?;
    servers.extend(front_ends(&cluster, 1)?);
    let newcomer = servers[2].address();
    let map = agreed_map(&addresses(&servers))?;
    let its_slots = &map.iter().find(|shard| shard.address == newcomer).context("no share")?.slots;

    let mut redirects = 0;
    for (shard, client) in old_map.iter().zip(&mut routing) {
        for key in keys_of(shard) {
            let (reply, slot) =
                (client.call(words(&format!("GET {key}")))?, slot_of(key.as_bytes()));
            if reply.is_error() {
                ensure!(
                    reply == Reply::Error(format!("MOVED {slot} {newcomer}").into()),
                    "{reply}"
                );
                ensure!(its_slots.contains(&slot.into()));
                redirects += 1;
            }
        }
    }
    ensure!(redirects > 0);
    for client in &mut plain {
        keys().try_for_each(|key| client.run(&format!("GET {key}")).map(drop))?;
    }
    for (shard, client) in old_map.iter().zip(&mut routing) {
        client.run("CONFIG SET cluster-redirect-stale-clients no")?;
        keys_of(shard).try_for_each(|key| client.run(&format!("GET {key}")).map(drop))?;
    }
    Ok(())
}

fn a_plain_front_end_sees_everything() -> Result<()> {
    let cluster = Cluster::any()?;
    let (servers, plain) = (front_ends(&cluster, 2)?, cluster.front_end(&Clock::system(), &[])?);
    wait_for_links(&[addresses(&servers), vec![plain.address()]].concat())?;
    let map = agreed_map(&addresses(&servers))?;
    let mut subscribers = connect_all(&[map[0].address, plain.address()])?;
    for subscriber in &mut subscribers {
        subscriber.run("SUBSCRIBE __keyevent@0__:set")?;
    }
    for mut writer in connect_all(&[map[1].address, plain.address()])? {
        raise_events(&mut writer)?;
        ensure!(messages(&mut subscribers[0])? == sorted(keys_of(&map[0])));
        ensure!(messages(&mut subscribers[1])? == sorted(keys()));
    }
    ensure!(Client::connect(plain.address())?.run("KEYS *")?.sorted() == sorted(keys()));
    Ok(())
}

fn a_large_database_is_counted_once() -> Result<()> {
    let cluster = Cluster::any()?;
    let options = [&CLUSTER[..], &["--enable-debug-command", "yes"]].concat();
    let start = || cluster.front_end(&Clock::system(), &options);
    let servers = [start()?, start()?];
    agreed_map(&addresses(&servers))?;
    let mut masters = connect_all(&addresses(&servers))?;
    cluster.spread(&mut masters[0], &[0])?;
    // With the key that made it spread, this is one more than is counted key by key.
    let total = 2 * i64::from(SLOTS) + 1;
    masters[0].run(&format!("DEBUG POPULATE {}", total - 1))?;
    let mut sum = || masters.iter_mut().map(|it| it.run("DBSIZE")?.integer()).sum::<Result<i64>>();
    ensure!(sum()? == total);
    Client::connect(servers[1].address())?.run("DEL key:0")?;
    ensure!(sum()? == total - 1);
    Ok(())
}
