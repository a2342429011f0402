//! Every transaction finishes, and a slow or greedy one holds up only those that need its keys.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyhow::{Context, Result, anyhow, ensure};
use libtest_mimic::Trial;

use crate::support::backend::{Backend, Deployment, Time};
use crate::support::client::{Client, Command, words};
use crate::support::planted::{self, Bug, Gate};
use crate::support::reply::Reply;
use crate::support::{in_parallel, trial, wait_for};

type Test = fn(Backend) -> Result<()>;

const TESTS: &[(&str, Test)] = &[
    ("a_script_whose_keys_follow_the_clock_finishes", keys_that_follow_the_clock),
    ("a_locked_key_holds_up_no_other", a_locked_key_holds_up_no_other),
    ("a_reading_script_holds_up_no_writer", a_reading_script_holds_up_no_writer),
    ("requests_are_counted_by_route", requests_are_counted_by_route),
    ("a_script_is_not_charged_for_the_replies_of_others", replies_of_others),
    ("the_memory_of_all_commands_is_bounded", the_memory_of_all_commands_is_bounded),
];

/// Turns of an empty Lua loop that take about 0.2 s in a debug build.
const SLOW_TURNS: u64 = 40_000_000;

pub fn trials() -> Vec<Trial> {
    let name = "scheduling::embedded::a_stall_on_a_lent_thread_holds_up_no_reader";
    let mut trials = vec![trial(name, a_stall_on_a_lent_thread)];
    for &backend in Backend::RUTILE {
        for &(name, test) in TESTS {
            let name = format!("scheduling::{}::{name}", backend.name());
            trials.push(trial(name, move || test(backend)));
        }
    }
    trials
}

fn start(backend: Backend, time: Time, options: &str) -> Result<Box<dyn Deployment>> {
    let options = format!("--script-time-limit 0 {options}");
    backend.start(time, &Vec::from_iter(options.split_whitespace().map(String::from)))
}

/// `rest` is the number of keys, the keys and the arguments.
fn eval(script: &str, rest: &str) -> Command {
    [vec![Vec::from("EVAL"), Vec::from(script)], words(rest)].concat()
}

/// Repeats `step` on `count` threads, each with a client of the second front end, while `body` runs.
fn under_load(
    database: &dyn Deployment,
    count: usize,
    step: impl Fn(usize, &mut Client) -> Result<()> + Sync,
    body: impl Fn() -> Result<()> + Sync,
) -> Result<()> {
    let is_over = AtomicBool::new(false);
    in_parallel(count + 1, |n| {
        if n == count {
            let result = body();
            is_over.store(true, SeqCst);
            return result;
        }
        let mut client = database.connect(1)?;
        while !is_over.load(SeqCst) {
            step(n, &mut client)?;
        }
        Ok(())
    })
    .map(drop)
}

/// Sends EVAL or FCALL, and waits until the server has taken it up.
fn start_script(client: &mut Client, observer: &mut Client, command: Command) -> Result<()> {
    let id = client.run("CLIENT ID")?.integer()?;
    let name = str::from_utf8(&command[0])?.to_lowercase();
    client.send(&[command])?;
    observer.wait_for_client(id, &format!("cmd={name}"))
}

/// Repeats `kill` until the client's script has ended, and returns the script's reply.
fn stop(script: &mut Client, killer: &mut Client, kill: &str) -> Result<Reply> {
    wait_for("the script to end", || {
        killer.call(words(kill))?;
        Ok(script.has_input()?.then_some(()))
    })?;
    script.read()
}

/// Each attempt reads other keys than the last, so locking those that it lost on is not enough.
fn keys_that_follow_the_clock(backend: Backend) -> Result<()> {
    const TICK: &str =
        "local now = redis.call('TIME') local tick = now[1] * 20 + math.floor(now[2] / 50000)";
    let database = start(backend, Time::System, "")?;
    let hit = eval(&format!("{TICK} return redis.call('INCR', 'hits:' .. tick)"), "0");
    let report = format!(
        "{TICK} redis.call('MGET', 'hits:' .. tick, 'hits:' .. tick + 1, 'hits:' .. tick + 2) \
         for i = 1, {SLOW_TURNS} do end return redis.call('INCR', 'reports')"
    );
    let hits = AtomicU64::new(0);
    under_load(
        &*database,
        2,
        |_, client| {
            client.call(hit.clone())?.integer()?;
            hits.fetch_add(1, SeqCst);
            Ok(())
        },
        || {
            let mut client = database.connect(0)?;
            for round in 1..=2 {
                let seen = hits.load(SeqCst);
                wait_for("more hits", || Ok((hits.load(SeqCst) > seen + 4).then_some(())))?;
                let reply = client.call(eval(&report, "0"))?;
                ensure!(reply == Reply::Integer(round), "report {round} gave {reply}");
            }
            Ok(())
        },
    )
}

/// The script can win against the rival only by locking its key. The rival's INCR that sees the
/// script's write has waited for that lock, and every bystander must be served meanwhile. One that
/// waits in the rival's group is not, which would happen in about half of the rounds.
fn a_locked_key_holds_up_no_other(backend: Backend) -> Result<()> {
    const BYSTANDERS: usize = 6;
    const ROUNDS: usize = 12;
    // More than could be under way already when the rival begins to wait.
    const ENOUGH_REPLIES: u64 = 3;
    // A busy machine may leave a thread unscheduled for a whole round.
    const MOST_STALLS: u64 = 2;
    let database = start(backend, Time::System, "")?;
    // A group may rightly wait 100 ms for a lock, or 200 ms for a read, before it breaks up. The
    // script must last well beyond that.
    let turns = 3 * SLOW_TURNS;
    let script = format!(
        "redis.call('INCRBY', KEYS[1], 1000) for i = 1, {turns} do end \
         return redis.call('INCR', KEYS[1])"
    );
    let served: [AtomicU64; BYSTANDERS] = Default::default();
    let replies = || served.each_ref().map(|count| count.load(SeqCst));
    let (stalls, last_value) = (AtomicU64::new(0), AtomicU64::new(0));
    under_load(
        &*database,
        BYSTANDERS + 1,
        |n, client| {
            if let Some(count) = served.get(n) {
                client.run(&format!("INCR unrelated:{n}"))?;
                count.fetch_add(1, SeqCst);
                return Ok(());
            }
            let before = replies();
            let value = u64::try_from(client.run("INCR hot")?.integer()?)?;
            let has_waited = value > last_value.load(SeqCst) + 1;
            let is_starved = |(old, new): (u64, u64)| new - old < ENOUGH_REPLIES;
            if has_waited && before.into_iter().zip(replies()).any(is_starved) {
                stalls.fetch_add(1, SeqCst);
            }
            last_value.store(value, SeqCst);
            Ok(())
        },
        || {
            let mut client = database.connect(0)?;
            let rival_passes = |value: u64| {
                wait_for("the rival", || Ok((last_value.load(SeqCst) > value).then_some(())))
            };
            rival_passes(0)?;
            for _ in 0..ROUNDS {
                rival_passes(u64::try_from(client.call(eval(&script, "1 hot"))?.integer()?)?)?;
            }
            Ok(())
        },
    )?;
    let stalls = stalls.into_inner();
    ensure!(stalls <= MOST_STALLS, "bystanders waited for the lock in {stalls} of {ROUNDS} rounds");
    Ok(())
}

/// Neither script says that it only reads, and neither ends until the writes are done.
fn a_reading_script_holds_up_no_writer(backend: Backend) -> Result<()> {
    const BODY: &str = "redis.call('GET', KEYS[1]) while true do end";
    let database = start(backend, Time::System, "--workers 1")?;
    let (mut slow, mut observer) = (database.connect(0)?, database.connect(0)?);
    let mut writers = [database.connect(0)?, database.connect(1)?];
    let library =
        format!("#!lua name=slow\nredis.register_function('spin', function(KEYS) {BODY} end)");
    observer.call([words("FUNCTION LOAD"), vec![library.into_bytes()]].concat())?.bytes()?;
    for (command, kill) in
        [(eval(BODY, "1 stock"), "SCRIPT KILL"), (words("FCALL spin 1 stock"), "FUNCTION KILL")]
    {
        start_script(&mut slow, &mut observer, command)?;
        for _ in 0..20 {
            for writer in &mut writers {
                writer.run("INCR stock")?;
            }
        }
        ensure!(!slow.has_input()?, "got {}", slow.read()?);
        let reply = stop(&mut slow, &mut observer, kill)?;
        ensure!(reply.to_string().contains("killed by user"), "got {reply}");
    }
    Ok(())
}

#[derive(Debug)]
struct Routes {
    no_data: u64,
    in_place: u64,
    shared: u64,
    alone: u64,
    on_writers: u64,
}

/// What `rounds` of a pipeline add to the counts. INFO may count itself under `no_data`.
fn routes(client: &mut Client, rounds: usize, pipeline: &[Command]) -> Result<Routes> {
    const NAMES: [&str; 5] = ["no_data", "in_place", "shared", "alone", "on_writers"];
    let counts = |client: &mut Client| -> Result<Vec<u64>> {
        NAMES.iter().map(|name| client.info(&format!("requests_{name}"))).collect()
    };
    // INFO is a request too, so what reading the counts adds to them is taken off.
    let (first, before) = (counts(client)?, counts(client)?);
    for _ in 0..rounds {
        let replies = client.pipeline(pipeline)?;
        ensure!(!replies.iter().any(Reply::is_error), "got {replies:?}");
    }
    let after = counts(client)?;
    let [no_data, in_place, shared, alone, on_writers] =
        [0, 1, 2, 3, 4].map(|n: usize| after[n] - before[n] - (before[n] - first[n]));
    Ok(Routes { no_data, in_place, shared, alone, on_writers })
}

fn requests_are_counted_by_route(backend: Backend) -> Result<()> {
    let database = start(backend, Time::Manual, "")?;
    let client = &mut database.connect(0)?;
    let with_data = |it: &Routes| it.in_place + it.shared + it.alone;

    let it = routes(client, 20, &[words("PING")])?;
    ensure!(it.no_data >= 20 && with_data(&it) == 0 && it.on_writers == 0, "PING: {it:?}");
    let it = routes(client, 20, &[words("SET key 1")])?;
    ensure!(it.shared > 0 && with_data(&it) == 20 && it.on_writers == 20, "SET: {it:?}");
    let it = routes(client, 20, &[words("GET key")])?;
    ensure!(with_data(&it) == 20 && it.on_writers == 0, "GET: {it:?}");
    ensure!(backend == Backend::Tikv || it.in_place > 0, "GET: {it:?}");

    // The first EVAL of a script stores it, which is a write.
    let reading = eval("return redis.call('GET', KEYS[1])", "1 key");
    client.call(reading.clone())?;
    let it = routes(client, 20, &[reading])?;
    ensure!(with_data(&it) >= 20 && it.on_writers == 0, "a reading script: {it:?}");
    let it = routes(client, 20, &[eval("return redis.call('INCR', KEYS[1])", "1 key")])?;
    ensure!(it.on_writers > 0, "a writing script: {it:?}");
    let slow = format!("redis.call('INCR', KEYS[1]) for i = 1, {SLOW_TURNS} do end");
    let it = routes(client, 1, &[eval(&slow, "1 key")])?;
    ensure!(it.alone > 0, "a slow script: {it:?}");

    if backend == Backend::Embedded {
        let mixed = ["GET key", "GET key", "INCR key", "GET key", "GET key"].map(words);
        let it = routes(client, 20, &mixed)?;
        ensure!(with_data(&it) == 100 && it.on_writers == 20, "a mixed pipeline: {it:?}");
    }
    Ok(())
}

/// Unread replies of four times the limit pile up while the script runs.
fn replies_of_others(backend: Backend) -> Result<()> {
    const SCRIPT: &str = "for round = 1, 100 do redis.call('INCR', KEYS[1]) \
        for i = 1, ARGV[1] / 100 do end end return 'done'";
    let database = start(backend, Time::System, "--command-memory-limit 16mb")?;
    let (mut innocent, mut turns) = (database.connect(0)?, SLOW_TURNS);
    innocent.run("SETRANGE large 1048575 x")?;
    wait_for("the script to outlast the replies", || {
        let mut others = (0..16).map(|_| database.connect(0)).collect::<Result<Vec<_>>>()?;
        start_script(&mut innocent, &mut others[0], eval(SCRIPT, &format!("1 rounds {turns}")))?;
        turns *= 2;
        for other in &mut others {
            other.send(&[words("MGET large large large large")])?;
            wait_for("MGET's reply", || Ok(other.has_input()?.then_some(())))?;
        }
        let has_outlasted = !innocent.has_input()?;
        let reply = innocent.read()?;
        ensure!(reply == Reply::bulk("done"), "the script gave {reply}");
        for other in &mut others {
            ensure!(other.read()?.items()?.len() == 4);
        }
        Ok(has_outlasted.then_some(()))
    })
}

/// Six scripts each write 8 MiB and never end. Each is within its own limit, and at most four fit
/// in the total.
fn the_memory_of_all_commands_is_bounded(backend: Backend) -> Result<()> {
    const SCRIPT: &str = "local value = ('x'):rep(2 ^ 20) \
        for _, key in ipairs(KEYS) do redis.call('SET', key, value) end \
        while true do redis.call('PING') end";
    let options = "--workers 8 --command-memory-limit 32mb --command-memory-total 36mb";
    let database = start(backend, Time::System, options)?;
    let (mut running, mut observer) = (Vec::new(), database.connect(0)?);
    for n in 0..6 {
        let keys = Vec::from_iter((0..8).map(|key| format!("k{n}:{key}")));
        let mut client = database.connect(0)?;
        client.send(&[eval(SCRIPT, &format!("8 {}", keys.join(" ")))])?;
        running.push(client);
    }
    let is_refusal = |reply: &Reply| reply.to_string().contains("command-memory-total");
    wait_for("two scripts to be refused", || {
        for n in (0..running.len()).rev() {
            if running[n].has_input()? {
                let reply = running.remove(n).read()?;
                ensure!(is_refusal(&reply), "got {reply}");
            }
        }
        Ok((running.len() <= 4).then_some(()))
    })?;
    let mut killed = 0;
    for client in &mut running {
        let reply = stop(client, &mut observer, "SCRIPT KILL")?;
        let was_killed = reply.to_string().contains("killed by user");
        ensure!(was_killed || is_refusal(&reply), "got {reply}");
        killed += usize::from(was_killed);
    }
    ensure!(killed > 0, "all were refused, though some fit");
    ensure!(observer.run("DBSIZE")? == Reply::Integer(0), "a stopped script left a write");
    // This fits only if their memory has been given back.
    let reply = observer.call(eval(
        "local value = ('x'):rep(2 ^ 20) for i = 1, 8 do redis.call('SET', 'k' .. i, value) end",
        "0",
    ))?;
    ensure!(reply == Reply::Nil, "afterwards, a script gave {reply}");
    Ok(())
}

/// Whether a thread is lent depends on timing, so this goes on until enough stalls have met one.
fn a_stall_on_a_lent_thread() -> Result<()> {
    let (folder, gate) = (tempfile::TempDir::new()?, Arc::new(Gate::default()));
    let options = ["--appendfsync", "no", "--dir", folder.path().to_str().context("not UTF-8")?];
    let server = planted::start_gated(Bug::StalledSync, gate.clone(), &options)?;
    let connect = || Client::connect(server.address());
    let (mut writer, mut reader, mut stalls) = (connect()?, connect()?, 0);
    wait_for("enough stalls on a lent thread", || {
        (0..20).try_for_each(|_| writer.run("SET other 1").map(drop))?;
        let closed = gate.lock.lock().map_err(|_| anyhow!("a writer panicked"))?;
        writer.send(&[words("SET stalled 1")])?;
        let take_name = || Ok(gate.thread.lock().map_err(|_| anyhow!("a writer panicked"))?.take());
        stalls += usize::from(wait_for("the commit", take_name)? == "sockets");
        ensure!(reader.run("GET other")? == Reply::bulk("1"));
        ensure!(connect()?.run("STRLEN other")? == Reply::Integer(1));
        drop(closed);
        writer.read()?;
        Ok((stalls == 20).then_some(()))
    })
}
