//! A cache that obeys its invalidations never stays stale.

use std::collections::HashMap;
use std::net::TcpListener;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rutiledb::Clock;
use tempfile::TempDir;

use crate::migration::master::file_of;
use crate::process::{Rutile, program};
use crate::support::backend::{Backend, Deployment, Time, wait_for_links};
use crate::support::client::{Client, words};
use crate::support::reply::Reply;
use crate::support::tikv::Cluster;
use crate::support::{in_parallel, scaled, trial, wait_for};

type Test = fn(&dyn Deployment) -> Result<()>;

const TESTS: &[(&str, Test)] = &[
    ("a_blocked_read_is_answered_before_it_is_invalidated", a_blocked_read_is_answered_first),
    ("a_read_that_races_a_write_is_not_left_stale", a_read_that_races_a_write_is_not_left_stale),
    ("a_full_table_invalidates_what_it_forgets", a_full_table_invalidates_what_it_forgets),
    ("expiry_is_announced_without_a_reader", expiry_is_announced_without_a_reader),
    ("a_broadcast_names_only_readable_keys", a_broadcast_names_only_readable_keys),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("tracking::tikv::an_import_drops_the_cache", an_import_drops_the_cache),
        trial("tracking::tikv::a_killed_front_end_drops_the_cache", killed_front_end),
        trial("tracking::tikv::without_a_link_the_cache_keeps_being_dropped", missing_link),
    ];
    for &backend in Backend::RUTILE {
        for &(name, test) in TESTS {
            trials.push(trial(format!("tracking::{}::{name}", backend.name()), move || {
                let database = backend.start(Time::Manual, &[])?;
                wait_for_links(&database.addresses())?;
                test(&*database)
            }));
        }
    }
    trials
}

/// The simplest client-side cache. It keeps a reply until an invalidation follows it, so one that
/// overtakes its reply leaves a stale entry.
struct Cache {
    client: Client,
    entries: HashMap<String, Reply>,
    /// The keys that invalidations have named, in order.
    named: Vec<String>,
}

impl Cache {
    fn new(mut client: Client, tracking: &str) -> Result<Cache> {
        client.run("HELLO 3")?;
        let mut cache = Cache { client, entries: HashMap::new(), named: Vec::new() };
        cache.run(&format!("CLIENT TRACKING {tracking}"))?;
        Ok(cache)
    }

    /// Obeys the invalidations that come before the reply.
    fn run(&mut self, line: &str) -> Result<Reply> {
        self.client.send(&[words(line)])?;
        loop {
            let reply = self.client.read()?;
            let Reply::Push(push) = &reply else {
                ensure!(!reply.is_error(), "{line}: {reply}");
                return Ok(reply);
            };
            ensure!(push.len() == 2 && push[0] == Reply::bulk("invalidate"), "got {reply}");
            if push[1] == Reply::Null {
                self.entries.clear();
                continue;
            }
            for key in push[1].items()? {
                let key = str::from_utf8(key.bytes()?)?;
                self.entries.remove(key);
                self.named.push(key.to_owned());
            }
        }
    }

    /// Sends `command` with the key after it, unless the key is cached.
    fn fetch(&mut self, command: &str, key: &str) -> Result<()> {
        self.run("PING")?;
        if !self.entries.contains_key(key) {
            let reply = self.run(&format!("{command} {key}"))?;
            self.entries.insert(key.to_owned(), reply);
        }
        Ok(())
    }

    /// Fetches until the entry outlasts a PING. Call `wait_for_links` first, so that no invalidation is
    /// still on its way from another front end.
    fn hold(&mut self, command: &str, key: &str) -> Result<()> {
        wait_for("an entry to stay in the cache", || {
            self.fetch(command, key)?;
            self.run("PING")?;
            Ok(self.entries.contains_key(key).then_some(()))
        })
    }

    fn wait_until(&mut self, what: &str, holds: impl Fn(&Cache) -> bool) -> Result<()> {
        wait_for(what, || {
            self.run("PING")?;
            Ok(holds(self).then_some(()))
        })
    }

    fn wait_until_empty(&mut self) -> Result<()> {
        self.wait_until("the cache to empty", |cache| cache.entries.is_empty())
    }
}

/// Only a key's last write can leave it stale, so the writer soon moves on to the next key. Each
/// invalidation starts a read that races the next write.
fn a_read_that_races_a_write_is_not_left_stale(database: &dyn Deployment) -> Result<()> {
    const READS: [&str; 3] = ["GET", "GET", "EVAL return(redis.call('GET',KEYS[1])) 1"];
    const WRITES_PER_KEY: usize = 3;
    let (keys, current) = (scaled(150, 5000), AtomicUsize::new(0));
    let write = || -> Result<()> {
        let mut writer = database.connect(1)?;
        for key in 0..keys {
            current.store(key, SeqCst);
            for _ in 0..WRITES_PER_KEY {
                writer.run(&format!("INCR k{key}"))?;
            }
        }
        Ok(())
    };
    let last = Reply::bulk(WRITES_PER_KEY.to_string());
    let named = in_parallel(READS.len() + 1, |n| {
        let Some(read) = READS.get(n) else {
            let written = write();
            current.store(keys, SeqCst);
            return written.map(|()| 0);
        };
        // The second reader shares the writer's front end.
        let mut cache = Cache::new(database.connect(n)?, "ON")?;
        while let key = current.load(SeqCst)
            && key < keys
        {
            cache.fetch(read, &format!("k{key}"))?;
        }
        cache.wait_until(&format!("reader {n} to lose its stale entries"), |cache| {
            cache.entries.values().all(|value| *value == last)
        })?;
        Ok(cache.named.len())
    })?;
    ensure!(named.iter().sum::<usize>() > 0, "no read met a write");
    Ok(())
}

fn a_full_table_invalidates_what_it_forgets(database: &dyn Deployment) -> Result<()> {
    let (mut observer, mut writer) = (database.connect(0)?, database.connect(1)?);
    observer.run("CONFIG SET tracking-table-max-keys 10")?;
    let mut cache = Cache::new(database.connect(0)?, "ON")?;
    for key in 0..200 {
        cache.fetch("GET", &format!("k{key}"))?;
    }
    wait_for("the table to shrink", || {
        Ok((observer.info_in("stats", "tracking_total_keys")? <= 10).then_some(()))
    })?;
    cache.wait_until("the cache to shrink", |cache| cache.entries.len() <= 10)?;
    ensure!(!cache.entries.is_empty(), "the table has forgotten everything");
    for key in cache.entries.keys() {
        writer.run(&format!("SET {key} 1"))?;
    }
    cache.wait_until_empty()
}

fn expiry_is_announced_without_a_reader(database: &dyn Deployment) -> Result<()> {
    let mut writer = database.connect(1)?;
    writer.run("SET session ann PX 500")?;
    writer.run("HSET cart apples 1 pears 2")?;
    writer.run("HPEXPIRE cart 500 FIELDS 1 apples")?;
    wait_for_links(&database.addresses())?;
    // Either front end may be the one that sweeps.
    let mut caches =
        [Cache::new(database.connect(0)?, "ON")?, Cache::new(database.connect(1)?, "ON")?];
    for cache in &mut caches {
        cache.hold("GET", "session")?;
        cache.hold("HGETALL", "cart")?;
    }
    database.advance_clock(Duration::from_millis(501));
    caches.iter_mut().try_for_each(Cache::wait_until_empty)
}

fn a_broadcast_names_only_readable_keys(database: &dyn Deployment) -> Result<()> {
    const KEYS: [&str; 3] = ["secret", "inbox:1", "open:1"];
    let mut client = database.connect(0)?;
    client.run("ACL SETUSER guest on >word +@all ~open:* %W~inbox:*")?;
    client.run("AUTH guest word")?;
    let guest = Cache::new(client, "ON BCAST")?;
    let owner = Cache::new(database.connect(0)?, "ON BCAST")?;
    let mut writer = database.connect(1)?;
    for key in KEYS {
        writer.run(&format!("SET {key} 1"))?;
    }
    for (mut cache, readable) in [(guest, &KEYS[2..]), (owner, &KEYS[..])] {
        cache.wait_until("the last key", |cache| cache.named.iter().any(|key| key == "open:1"))?;
        cache.named.sort_by_key(|key| KEYS.iter().position(|known| *known == key.as_str()));
        ensure!(cache.named == readable, "told of {:?}, not of {readable:?}", cache.named);
    }
    Ok(())
}

/// It may have committed a write that it had no time to announce.
fn killed_front_end() -> Result<()> {
    let (cluster, folder) = (Cluster::any()?, TempDir::new()?);
    let start = || Rutile::start(folder.path(), &cluster.options());
    let (survivor, mut victim) = (start()?, start()?);
    wait_for_links(&[survivor.address, victim.address])?;
    let mut cache = Cache::new(survivor.connect()?, "ON")?;
    cache.hold("GET", "price")?;
    victim.kill()?;
    cache.wait_until_empty()
}

/// The reader's front end gives an address at which nothing answers, so it hears of no write.
fn missing_link() -> Result<()> {
    let (cluster, silent) = (Cluster::any()?, TcpListener::bind("127.0.0.1:0")?);
    let (clock, address) = (Clock::system(), silent.local_addr()?.to_string());
    let one = cluster.front_end(&clock, &[])?;
    let other = cluster.front_end(&clock, &["--link-address", address.as_str()])?;
    let mut writer = Client::connect(one.address())?;
    let mut cache = Cache::new(Client::connect(other.address())?, "ON")?;
    for _ in 0..3 {
        cache.fetch("GET", "price")?;
        writer.run("INCR price")?;
        cache.wait_until_empty()?;
    }
    Ok(())
}

/// One write serves the reader and the next makes its reply stale, both in one commit.
fn a_blocked_read_is_answered_first(database: &dyn Deployment) -> Result<()> {
    let (mut reader, mut writer) = (database.connect(0)?, database.connect(0)?);
    reader.run("HELLO 3")?;
    reader.run("CLIENT TRACKING ON")?;
    for round in 0..20 {
        reader.send(&[words(&format!("XREAD BLOCK 0 STREAMS log{round} 0"))])?;
        wait_for("a blocked reader", || Ok((writer.info("blocked_clients")? == 1).then_some(())))?;
        writer.pipeline(&[1, 2].map(|id| words(&format!("XADD log{round} {id} a b"))))?;
        // A key may be invalidated more than once, so those of earlier rounds can still come.
        let key = format!("\"log{round}\"");
        let mut next = || {
            wait_for("news of the key", || {
                Ok(Some(reader.read()?).filter(|reply| reply.to_string().contains(&key)))
            })
        };
        let (first, second) = (next()?, next()?);
        let is_push = |reply: &Reply| matches!(reply, Reply::Push(_));
        ensure!(!is_push(&first) && is_push(&second), "{first} came before {second}");
    }
    Ok(())
}

fn an_import_drops_the_cache() -> Result<()> {
    let (cluster, folder) = (Cluster::any()?, TempDir::new()?);
    let server = Rutile::start(folder.path(), &cluster.options())?;
    let mut cache = Cache::new(server.connect()?, "ON")?;
    // A flush just before it must not hide it.
    cache.run("FLUSHALL")?;
    cache.fetch("GET", "new")?;
    let file = folder.path().join("other.rdb");
    std::fs::write(&file, file_of(&[("new", None)])?)?;
    let mut import = program();
    let output = import.arg("import").arg(&file).args(cluster.options()).output()?;
    ensure!(output.status.success(), "{output:?}");
    wait_for("the cache to be dropped", || {
        cache.run("PING")?;
        Ok(cache.entries.is_empty().then_some(()))
    })
}
