//! Moving a real Redis Cluster in.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rutile_data::slot_of;

use super::comparing::differences;
use super::redis_cluster::{ClusterClient, Node, PASSWORD, three_shards};
use super::{Place, Running, Test, await_info, expect, info};
use crate::differential::random_commands;
use crate::support::backend::{self, Backend};
use crate::support::client::{Command, words};
use crate::support::{scaled, seeds, wait_for};

pub const TESTS: &[Test] = &[
    ("a_redis_cluster_moves_in_under_load_through_a_resharding", |backend| {
        seeds(1)?
            .try_for_each(|seed| move_in(backend, seed).with_context(|| format!("SEED={seed}")))
    }),
    ("a_redis_shard_is_flushed_reloaded_and_failed_over_alone", one_shard_at_a_time),
    ("redis_shards_join_and_leave", shards_join_and_leave),
    ("a_redis_shard_that_is_lost_keeps_its_keys", shard_is_lost),
];

/// Keys share this many hash tags, so that each slot that moves has several.
const TAGS: usize = 30;
const LIBRARY: &str =
    "#!lua name=shop\nredis.register_function('answer', function() return 42 end)";

fn populate(node: &Node) -> Result<()> {
    let mut client = ClusterClient::new(node)?;
    // An atomic migration sends a collection of this size as commands, and a small one as a payload.
    let many = Vec::from_iter((0..700).map(|n| format!("{n} m{n}"))).join(" ");
    for tag in 0..TAGS {
        for line in [
            format!("SET {{{tag}}}text {tag} PXAT 8000000000000"),
            format!("HSET {{{tag}}}hash a 1 b 2"),
            format!("HPEXPIREAT {{{tag}}}hash 8000000000123 FIELDS 1 a"),
            format!("ZADD {{{tag}}}zset {many}"),
            format!("SADD {{{tag}}}set a b c"),
            format!("ARINSERT {{{tag}}}array {many}"),
            format!("XADD {{{tag}}}stream 1-1 a 1"),
            format!("XGROUP CREATE {{{tag}}}stream workers 0"),
            format!("XREADGROUP GROUP workers ann STREAMS {{{tag}}}stream >"),
        ] {
            client.run(&line)?;
        }
    }
    (0..scaled(1000, 50_000)).try_for_each(|n| client.run(&format!("SET plain{n} {n}")).map(drop))
}

fn follow(place: &Place, node: &Node) -> Result<Running> {
    let running = place.serve(&[])?;
    let mut client = running.last()?;
    client.run(&format!("CONFIG SET masterauth {PASSWORD}"))?;
    client.run(&format!("REPLICAOF 127.0.0.1 {}", node.address().port()))?;
    await_info(&mut client, "master_link_status", "up")?;
    Ok(running)
}

/// Waits as the manual says to, and then compares.
fn await_equal(running: &Running, masters: &[&Node]) -> Result<()> {
    let mut client = running.last()?;
    let caught_up = wait_for("the shards' offsets", || {
        let total = masters.iter().map(|master| master.offset()).sum::<Result<u64>>()?;
        let wanted = [
            ("master_link_status", "up".into()),
            ("master_shards", masters.len().to_string()),
            ("slave_repl_offset", total.to_string()),
            ("master_slots_moving", "0".into()),
        ];
        ensure!(info(&mut client, "master_link_stopped")? == "0", "the following has stopped");
        for (field, value) in wanted {
            if info(&mut client, field)? != value {
                return Ok(None);
            }
        }
        Ok(Some(()))
    });
    caught_up.with_context(|| {
        format!("{:?}", client.run("INFO replication").map(|it| it.to_string()))
    })?;
    let (keys, lines) = differences(&masters[0].url(), &running.url()?)?;
    ensure!(keys > 100 && lines.is_empty(), "of {keys} keys, these differ: {lines:#?}");
    Ok(())
}

#[derive(Default)]
struct Load {
    rounds: AtomicUsize,
    stop: AtomicBool,
}

impl Load {
    fn write(&self, node: &Node, seed: u64) -> Result<()> {
        let mut client = ClusterClient::new(node)?;
        // A flush would leave little to compare, and each node has functions of its own.
        let mut commands = random_commands(seed)?.filter(|command: &Command| {
            let name = command[0].to_ascii_lowercase();
            !name.starts_with(b"flush") && name != b"function"
        });
        while !self.stop.load(SeqCst) {
            let tag = self.rounds.fetch_add(1, SeqCst) % TAGS;
            // Lost or applied twice, these would show.
            let counted = [format!("INCR {{{tag}}}count"), format!("RPUSH {{{tag}}}log x")];
            for command in commands.by_ref().take(5).chain(counted.map(|line| words(&line))) {
                client.call(&command)?;
            }
            thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    fn await_more(&self) -> Result<()> {
        let goal = self.rounds.load(SeqCst) + scaled(2 * TAGS, 2000);
        wait_for("more writes", || Ok((self.rounds.load(SeqCst) >= goal).then_some(())))
    }
}

fn move_in(backend: Backend, seed: u64) -> Result<()> {
    let (nodes, place, load) = (three_shards()?, Place::new(backend)?, Load::default());
    let [a, b, c] = &nodes[..] else { unreachable!() };
    populate(a)?;
    let replica_place = Place::new(Backend::Embedded)?;
    let replica = replica_place.serve(&[])?;
    let reshard = || {
        load.await_more()?;
        let running = follow(&place, b)?;
        let mut client = running.last()?;
        // Keys that are kept aside must not reach the follower's own replicas.
        let mut replica = replica.last()?;
        replica.run(&format!(
            "REPLICAOF {}",
            running.url()?.replace("redis://", "").replace(':', " ")
        ))?;
        await_info(&mut replica, "master_link_status", "up")?;
        let tagged = (0..TAGS).map(|tag| slot_of(tag.to_string().as_bytes()));
        let mut tagged = tagged.filter(|slot| *slot <= 5460);
        a.migrate(tagged.next().context("no tag is in the first shard")?, b, || {
            await_info(&mut client, "master_slots_moving", "1")?;
            expect(&mut client, "REPLICAOF NO ONE", "(error) ERR cannot cut over yet")
        })?;
        tagged.try_for_each(|slot| a.migrate(slot, c, || Ok(())))?;
        load.await_more()?;
        a.import(6000, 10922)?;
        // What happens now reaches Rutile late, and with the streams in any order.
        drop(running);
        b.import(10923, 14000)?;
        c.busy_slots(14001..16384, 20)?
            .into_iter()
            .try_for_each(|slot| c.migrate(slot, b, || Ok(())))?;
        let running = place.serve(&[])?;
        load.await_more().map(|()| running)
    };
    let running = thread::scope(|scope| {
        let writer = scope.spawn(|| load.write(a, seed));
        let running = reshard();
        load.stop.store(true, SeqCst);
        writer.join().map_err(|_| anyhow!("the writer panicked"))?.and(running)
    })?;
    await_equal(&running, &[a, b, c])?;
    let address = running.url()?.replace("redis://", "").replace(':', " ");
    replica.last()?.run(&format!("REPLICAOF {address}"))?;
    wait_for("the replica", || {
        Ok(differences(&replica.url()?, &running.url()?)?.1.is_empty().then_some(()))
    })?;
    for node in &nodes {
        ensure!(
            info(&mut node.client()?, "sync_full")? == "1",
            "a shard did not go on from its offset"
        );
    }
    let mut client = running.last()?;
    expect(&mut client, "SET mine 1", "(error) READONLY")?;
    client.run("REPLICAOF NO ONE")?;
    client.run("SET mine 1")?;
    let lines = differences(&running.url()?, &c.url())?.1;
    ensure!(lines == ["db 0 \"mine\": only in the first"], "{lines:?}");
    drop(running);
    backend::check(place.config(&[])?)
}

fn one_shard_at_a_time(backend: Backend) -> Result<()> {
    let (mut nodes, place) = (three_shards()?, Place::new(backend)?);
    let replica = nodes[0].add_replica(&nodes)?;
    populate(&nodes[0])?;
    let running = follow(&place, &nodes[0])?;
    let mut client = running.last()?;
    for node in &nodes {
        node.client()?.call(vec!["FUNCTION".into(), "LOAD".into(), LIBRARY.into()])?;
    }
    // The slot of `c` is the second shard's.
    nodes[1].client()?.transaction(&["SET c 1", "FLUSHALL", "INCR {c}after"].map(words))?;
    await_equal(&running, &Vec::from_iter(&nodes))?;
    expect(&mut client, "MGET c {c}after", "1) (nil)\n2) \"1\"")?;
    expect(&mut client, "FUNCTION LIST LIBRARYNAME shop", "1)")?;

    // The node that REPLICAOF named is lost, and its replica goes on with the same history.
    nodes[0].client()?.pipeline(&["SET b 1", "WAIT 2 50000"].map(words))?;
    drop(std::mem::replace(&mut nodes[0], replica));
    nodes[0].run("CLUSTER FAILOVER TAKEOVER")?;
    nodes[0].run("INCR b")?;
    nodes[0].await_text("INFO stats", "sync_partial_ok:1")?;
    expect_soon(&running, "GET b", "\"2\"")?;

    // The third shard loses some keys unseen, and then nearly all.
    let diverge = |node: &Node, lines: &[&str]| {
        let first = ["CLIENT KILL TYPE replica", "DEBUG CHANGE-REPL-ID"];
        node.client()?.transaction(&Vec::from_iter(first.iter().chain(lines).map(|it| words(it))))
    };
    nodes[2].run("SET {a}gone 1")?;
    expect_soon(&running, "GET {a}gone", "\"1\"")?;
    let before = client.run("DBSIZE")?;
    diverge(&nodes[2], &["DEL {a}gone", "SET {a}new 1"])?;
    expect_soon(&running, "MGET {a}gone {a}new", "1) (nil)\n2) \"1\"")?;
    await_info(&mut client, "master_slots_moving", "0")?;
    ensure!(client.run("DBSIZE")? == before, "the full sync of one shard has changed others");

    diverge(&nodes[2], &["FLUSHALL"])?;
    await_info(&mut client, "master_link_stopped", "1")?;
    ensure!(info(&mut client, "master_link_error")?.contains("a new history and 0 keys"));
    client.run("REPLICAOF NO ONE")?;
    ensure!(client.run("DBSIZE")? == before, "the only copy of a shard was discarded");
    drop(running);
    backend::check(place.config(&[])?)
}

fn expect_soon(running: &Running, line: &str, reply: &str) -> Result<()> {
    let mut client = running.last()?;
    let waited = wait_for(line, || Ok(expect(&mut client, line, reply).ok()));
    waited.with_context(|| info(&mut client, "master_link_error").unwrap_or_default())
}

fn shards_join_and_leave(backend: Backend) -> Result<()> {
    let (nodes, place) = (three_shards()?, Place::new(backend)?);
    let [a, b, c] = &nodes[..] else { unreachable!() };
    populate(a)?;
    let running = follow(&place, a)?;
    let new = &Node::start(Some(a))?;
    new.await_text("CLUSTER INFO", "cluster_state:ok")?;
    nodes.iter().try_for_each(|node| node.await_text("CLUSTER NODES", &new.id))?;
    await_equal(&running, &[a, b, c, new])?;
    // A master that loses its last slot turns into a replica, and its stream ends without a word.
    new.import(0, 5460)?;
    a.await_text("INFO replication", "role:slave")?;
    ClusterClient::new(new)?.run("SET b 1")?;
    await_equal(&running, &[new, b, c])?;
    running.last()?.run("REPLICAOF NO ONE")?;
    drop(running);
    backend::check(place.config(&[])?)
}

fn shard_is_lost(backend: Backend) -> Result<()> {
    let (mut nodes, place) = (three_shards()?, Place::new(backend)?);
    populate(&nodes[0])?;
    let running = follow(&place, &nodes[0])?;
    await_equal(&running, &Vec::from_iter(&nodes))?;
    let mut client = running.last()?;
    let before = client.run("DBSIZE")?;
    let lost = nodes.pop().context("no node")?.id;
    nodes.iter().try_for_each(|node| node.run(&format!("CLUSTER FORGET {lost}")).map(drop))?;
    nodes[1].run("CLUSTER ADDSLOTSRANGE 10923 16383")?;
    nodes.iter().try_for_each(|node| node.await_text("CLUSTER INFO", "cluster_state:ok"))?;
    await_info(&mut client, "master_link_stopped", "1")?;
    ensure!(info(&mut client, "master_link_error")?.contains("new masters of its slots have 0"));
    let keys = format!("keys={},", before.integer()?);
    ensure!(info(&mut client, "db0")?.starts_with(&keys), "the only copy of a shard was discarded");
    client.run(&format!("REPLICAOF 127.0.0.1 {} REPLACE", nodes[0].address().port()))?;
    await_info(&mut client, "master_link_status", "up")?;
    await_equal(&running, &Vec::from_iter(&nodes))
}
