//! What a replica is sent, as one that the test plays sees it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};

use super::Master;
use crate::migration::contents::run_all;
use crate::migration::{await_info, expect, info};
use crate::process::Rutile;
use crate::safety::site::{Site, stop, wait_until};
use crate::support::PATIENCE;
use crate::support::backend::Backend;
use crate::support::client::{encode, words};
use crate::support::reply::Reply;

type Test = (&'static str, fn(&Master) -> Result<()>);

pub const TESTS: &[Test] = &[
    ("commands_are_sent_as_their_effects", effects),
    ("wait_and_min_replicas_count_acknowledgements", waiting),
    ("a_slow_replica_is_dropped", slow_replica),
    ("the_backlog_is_bounded_and_lapses", bounds),
    ("replicas_with_the_same_address_both_count", twins),
    ("a_new_import_needs_a_full_resync", importing),
];

struct Replica {
    socket: BufReader<TcpStream>,
    history: String,
    offset: u64,
    has_resumed: bool,
}

impl Replica {
    fn new(server: &Rutile) -> Result<Replica> {
        Replica::asking(server, "?", 0)
    }

    fn resume(self, server: &Rutile) -> Result<Replica> {
        drop(self.socket);
        Replica::asking(server, &self.history, self.offset)
    }

    fn asking(server: &Rutile, history: &str, offset: u64) -> Result<Replica> {
        let mut socket = BufReader::new(TcpStream::connect(server.address)?);
        socket.get_ref().set_read_timeout(Some(PATIENCE))?;
        write!(
            socket.get_mut(),
            "REPLCONF listening-port 9\r\nPSYNC {history} {}\r\n",
            offset + 1
        )?;
        let mut lines =
            socket.by_ref().lines().filter(|it| !matches!(it.as_deref(), Ok("" | "+OK")));
        let reply = lines.next().context("closed")??;
        let ["+FULLRESYNC", history, offset] = Vec::from_iter(reply.split(' '))[..] else {
            ensure!(reply == "+CONTINUE", "PSYNC gave {reply}");
            return Ok(Replica { socket, history: history.into(), offset, has_resumed: true });
        };
        let len = lines.next().context("closed")??.trim_start_matches('$').parse()?;
        socket.read_exact(&mut vec![0; len])?;
        Ok(Replica { socket, history: history.into(), offset: offset.parse()?, has_resumed: false })
    }

    fn read(&mut self) -> Result<String> {
        let reply = Reply::read(&mut self.socket)?;
        let command = reply.items()?.iter().map(|it| it.bytes().map(Vec::from));
        let command = command.collect::<Result<Vec<_>>>()?;
        self.offset += encode(std::slice::from_ref(&command)).len() as u64;
        Ok(String::from_utf8_lossy(&command.join(&b' ')).into_owned())
    }

    /// Checks the next commands, leaving out those that each commit or a pause may add.
    fn expect(&mut self, expected: &[&str]) -> Result<()> {
        for expected in expected {
            let mut sent = self.read()?;
            while ["SELECT 0", "PING", "REPLCONF GETACK *"].contains(&&*sent) && sent != *expected {
                sent = self.read()?;
            }
            ensure!(sent == *expected, "the replica was sent {sent}, not {expected}");
        }
        Ok(())
    }

    fn acknowledge(&mut self) -> Result<()> {
        Ok(self
            .socket
            .get_mut()
            .write_all(&encode(&[words(&format!("REPLCONF ACK {}", self.offset))]))?)
    }

    fn wait_for_close(&mut self) -> Result<()> {
        Ok(std::io::copy(&mut self.socket, &mut std::io::sink()).map(drop)?)
    }
}

fn effects(master: &Master) -> Result<()> {
    let (mut client, mut replica) = (master.client()?, Replica::new(master.first())?);
    client.run("ZCAP SET feed 1")?;
    let cases: &[(&str, &[&str])] = &[
        ("SET a 1 NX EXAT 8000000000", &["SET a 1 PXAT 8000000000000"]),
        ("SET a 2 NX", &[]),
        ("INCRBYFLOAT a 0.5", &["SET a 1.5 PXAT 8000000000000"]),
        ("EXPIRE a -1", &["DEL a"]),
        ("SADD s one", &["SADD s one"]),
        ("SPOP s", &["SREM s one"]),
        (
            "HSETEX h EXAT 8000000000 FIELDS 1 f v",
            &["MULTI", "HSET h f v", "HPEXPIREAT h 8000000000000 FIELDS 1 f", "EXEC"],
        ),
        ("HGETDEL h FIELDS 1 f", &["HDEL h f"]),
        ("XADD x 5-* f v", &["XADD x 5-0 f v"]),
        ("ZADD feed 1 a 2 b", &["MULTI", "ZADD feed 1 a 2 b", "ZREMRANGEBYRANK feed 0 0", "EXEC"]),
        (
            "EVAL redis.call('INCR','n')redis.call('GET','n')redis.call('INCR','n') 0",
            &["MULTI", "INCR n", "INCR n", "EXEC"],
        ),
        ("ZREMRANGEBYSCORE feed 0x1p0 +inf", &["ZREMRANGEBYRANK feed 0 0"]),
        ("MOVE n 1", &["MOVE n 1"]),
        ("FLUSHALL ASYNC", &["FLUSHALL"]),
    ];
    for (line, sent) in cases {
        client.run(line)?;
        replica.expect(sent).context(*line)?;
    }
    client.run("SET brief 1 PX 200")?;
    while replica.read()? != "DEL brief" {}

    let mut blocked = master.client()?;
    blocked.send(&[words("BRPOP queue 0")])?;
    await_info(&mut client, "blocked_clients", "1")?;
    client.run("LPUSH queue a b")?;
    replica.expect(&["LPUSH queue a b", "rpop queue 1"])?;

    client.run("CONFIG SET transaction-rollback yes")?;
    ensure!(client.transaction(&["SET undone 1", "INCR queue"].map(words))?.is_error());
    client.run("SET kept 1")?;
    replica.expect(&["SET kept 1"])
}

fn waiting(master: &Master) -> Result<()> {
    let mut client = master.client()?;
    client.run("CONFIG SET min-replicas-to-write 1")?;
    expect(&mut client, "SET a 1", "(error) NOREPLICAS")?;
    expect(&mut client, "EVAL return(redis.call('DEL','a')) 0", "(error) NOREPLICAS")?;
    expect(&mut client, "GET a", "(nil)")?;

    let mut replica = Replica::new(master.first())?;
    wait_until("a write to be taken", || Ok(!client.call(words("SET a 1"))?.is_error()))?;
    expect(&mut client, "WAIT 1 50", "(integer) 0")?;
    client.send(&[words("WAIT 1 0")])?;
    replica.expect(&["SET a 1", "REPLCONF GETACK *"])?;
    replica.acknowledge()?;
    ensure!(client.read()?.integer()? == 1);
    let line = format!("ip=127.0.0.1,port=9,state=online,offset={},", replica.offset);
    ensure!(info(&mut client, "slave0")?.starts_with(&line));
    let role = client.run("ROLE")?;
    let listed = ["127.0.0.1", "9", &replica.offset.to_string()].map(Reply::bulk);
    ensure!(role.items()?[2].items()? == [Reply::Array(listed.into())], "{role}");
    client.run("SET a 2")?;
    expect(&mut client, "WAIT 1 50", "(integer) 0")?;

    // It stays connected, and says no more.
    client.run("CONFIG SET min-replicas-max-lag 1")?;
    wait_until("a write to be refused", || Ok(client.call(words("SET a 1"))?.is_error()))?;
    expect(&mut master.first().connect()?, "CLIENT KILL TYPE replica", "(integer) 1")?;
    await_info(&mut client, "connected_slaves", "0")
}

fn twins(master: &Master) -> Result<()> {
    let mut client = master.client()?;
    let mut replicas = [Replica::new(master.first())?, Replica::new(master.first())?];
    client.run("SET a 1")?;
    for replica in &mut replicas {
        replica.expect(&["SET a 1"])?;
        replica.acknowledge()?;
    }
    expect(&mut client, "WAIT 2 50000", "(integer) 2")
}

/// A merge is sent key by key, unless it fills a database at once.
pub fn merging(backend: Backend) -> Result<()> {
    let source = Site::new(Backend::Embedded)?;
    let (server, mut client) = source.serve("")?;
    client.run("SET merged 1")?;
    stop(server)?;
    source.run("export keys.rdb")?;
    let site = Site::new(backend)?;
    for (db, is_sent) in [(0, true), (1, false)] {
        let (server, mut client) = site.serve("")?;
        client.run("SET own 1")?;
        let replica = Replica::new(&server)?;
        wait_until("the replica", || {
            Ok(info(&mut client, "slave0").is_ok_and(|it| !it.is_empty()))
        })?;
        stop(server)?;
        site.run(&format!("import {} --merge --map-db 0:{db}", source.path("keys.rdb").display()))?;
        let (server, _) = site.serve("")?;
        let mut replica = replica.resume(&server)?;
        match (is_sent, replica.has_resumed) {
            (true, _) => replica.expect(&["SET merged 1"])?,
            // The log is found to be broken once it has been ordered.
            (false, true) => replica.wait_for_close()?,
            (false, false) => {}
        }
        stop(server)?;
    }
    Ok(())
}

fn slow_replica(master: &Master) -> Result<()> {
    let mut client = master.first().connect()?;
    let limit = [
        words("CONFIG SET repl-backlog-size 1 client-output-buffer-limit"),
        vec!["replica 1mb 0 0".into()],
    ];
    run_all(&mut client, &[limit.concat()])?;
    let mut replica = Replica::new(master.first())?;
    let write = format!("SET a {}", "v".repeat(200_000));
    wait_until("the replica to be dropped", || {
        client.run(&write)?;
        Ok(client.info_in("stats", "client_output_buffer_limit_disconnections")? == 1)
    })?;
    replica.wait_for_close()?;
    wait_until("the log to be trimmed", || {
        Ok(client.info_in("replication", "repl_backlog_histlen")? < 2 << 20)
    })
}

fn bounds(master: &Master) -> Result<()> {
    let mut client = master.first().connect()?;
    client.run("CONFIG SET repl-backlog-size 1000")?;
    let Replica { history, offset, .. } = Replica::new(master.first())?;
    await_info(&mut client, "connected_slaves", "0")?;
    wait_until("the backlog to move on", || {
        client.run(&format!("SET a {}", "v".repeat(500)))?;
        Ok(client.info_in("replication", "repl_backlog_first_byte_offset")? > offset + 1)
    })?;
    client.run("CONFIG SET repl-backlog-ttl 1")?;
    ensure!(!Replica::asking(master.first(), &history, offset)?.has_resumed);
    ensure!(!Replica::asking(master.first(), &history, 1 << 40)?.has_resumed);
    ensure!(client.info_in("stats", "sync_partial_err")? == 2);
    await_info(&mut client, "repl_backlog_first_byte_offset", "0")?;
    client.run("SET a unlogged")?;
    await_info(&mut client, "master_repl_offset", "0")
}

/// The master takes its own master's snapshot, which is an import, and then passes its stream on.
fn importing(master: &Master) -> Result<()> {
    let site = Site::new(Backend::Embedded)?;
    let (source, mut writer) = site.serve("")?;
    let (mut client, mut replica) = (master.client()?, Replica::new(master.first())?);
    client.run(&format!("REPLICAOF 127.0.0.1 {}", source.address.port()))?;
    replica.wait_for_close()?;
    await_info(&mut client, "master_link_status", "up")?;
    let mut replica = replica.resume(master.first())?;
    ensure!(!replica.has_resumed);
    writer.run("SET passed on")?;
    replica.expect(&["SET passed on"])
}

pub fn resuming(backend: Backend) -> Result<()> {
    let mut master = Master::start(backend, "")?;
    let mut replica = Replica::new(master.first())?;
    master.client()?.run("SET a 1")?;
    replica.expect(&["SET a 1"])?;
    await_info(&mut master.client()?, "repl_backlog_active", "1")?;
    master.client()?.run("SET b 2")?;
    master.replace_first()?;
    master.client()?.run("SET c 3")?;
    let mut replica = replica.resume(master.servers.last().context("no server")?)?;
    ensure!(replica.has_resumed);
    replica.expect(&["SET b 2", "SET c 3"])?;
    // The killed front end's record of it has not lapsed yet, and must not count too.
    await_info(&mut master.client()?, "connected_slaves", "1")
}
