//! A system clock that is set back, or that jumps ahead and returns. The embedded store follows it
//! as Redis does. On TiKV the time is PD's.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use rutiledb::{Clock, Config, Server};
use tempfile::TempDir;

use crate::support::backend::{MANUAL_CLOCK_START_MS, check};
use crate::support::client::{Client, words};
use crate::support::{text, trial, wait_for, with_workers};

const HOUR: Duration = Duration::from_secs(3600);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

type Test = (&'static str, fn(&mut Database) -> Result<()>);

const TESTS: &[Test] = &[
    ("a_brief_lock_ends_on_time", a_brief_lock_ends_on_time),
    ("a_time_that_is_ahead_again_is_kept", a_time_that_is_ahead_again_is_kept),
    ("what_was_seen_to_expire_stays_gone", what_was_seen_to_expire_stays_gone),
    ("keys_and_fields_are_swept", keys_and_fields_are_swept),
    ("a_watch_holds_and_still_notices_changes", a_watch_holds),
    ("stream_ids_keep_rising", stream_ids_keep_rising),
    ("a_blocked_client_times_out", a_blocked_client_times_out),
    ("trimming_keeps_its_interval", trimming_keeps_its_interval),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    let steps = [
        ("set_back", Step::Back),
        ("ahead_and_back", Step::AheadAndBack),
        ("set_back_and_restarted", Step::BackWhileStopped),
    ];
    for (step_name, step) in steps {
        for &(name, test) in TESTS {
            trials.push(trial(format!("safety::clock::{step_name}::{name}"), move || {
                let mut database = Database::start(step)?;
                test(&mut database)?;
                database.server = None;
                check(Config::from_args([Path::new("--dir"), database.folder.path()])?)
            }));
        }
    }
    trials
}

/// How the clock goes wrong, and is put right.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    /// It is an hour ahead from the start.
    Back,
    /// It jumps a year ahead while the server runs.
    AheadAndBack,
    /// It is a year ahead from the start, and the server is stopped to correct it.
    BackWhileStopped,
}

/// A server whose clock is ahead until [`Database::correct_clock`].
struct Database {
    /// Declared before `folder`, so that it stops before its files go.
    server: Option<Server>,
    client: Client,
    clock: Clock,
    step: Step,
    folder: TempDir,
}

fn serve(folder: &Path, clock: &Clock) -> Result<(Option<Server>, Client)> {
    let args = [Path::new("--port"), Path::new("0"), Path::new("--dir"), folder];
    let args = args.into_iter().chain(with_workers(&[]).into_iter().map(Path::new));
    let server = Server::start(Config::from_args(args)?, clock.clone())?;
    let client = Client::connect(server.address())?;
    Ok((Some(server), client))
}

impl Database {
    fn start(step: Step) -> Result<Database> {
        let (folder, clock) = (TempDir::new()?, Clock::manual(MANUAL_CLOCK_START_MS));
        let (server, client) = serve(folder.path(), &clock)?;
        let mut database = Database { server, client, clock, step, folder };
        if step == Step::AheadAndBack {
            database.client.run("SET earlier 1 EX 100")?;
            database.clock.advance(YEAR);
            database.wait_for("DBSIZE", "(integer) 0")?;
        }
        // The server has now seen the wrong time.
        database.expect("EXISTS earlier", "(integer) 0")?;
        Ok(database)
    }

    fn correct_clock(&mut self) -> Result<()> {
        if self.step == Step::BackWhileStopped {
            self.server = None;
        }
        self.clock.set_back(if self.step == Step::Back { HOUR } else { YEAR });
        if self.server.is_none() {
            (self.server, self.client) = serve(self.folder.path(), &self.clock)?;
        }
        Ok(())
    }

    fn connect(&self) -> Result<Client> {
        Client::connect(self.server.as_ref().context("the server has stopped")?.address())
    }

    fn reply(&mut self, line: &str) -> Result<String> {
        Ok(text::lines(&self.client.call(words(line))?).join("\n"))
    }

    fn expect(&mut self, line: &str, expected: &str) -> Result<()> {
        let reply = self.reply(line)?;
        ensure!(reply == expected, "{line} gave {reply}, not {expected}");
        Ok(())
    }

    fn wait_for(&mut self, line: &str, expected: &str) -> Result<()> {
        let what = format!("{line} to give {expected}");
        wait_for(&what, || Ok((self.reply(line)? == expected).then_some(())))
    }
}

fn a_brief_lock_ends_on_time(database: &mut Database) -> Result<()> {
    database.correct_clock()?;
    database.expect("SET lock mine NX PX 500", "OK")?;
    database.clock.advance(Duration::from_millis(500));
    database.expect("SET lock yours NX PX 500", "(nil)")?;
    database.clock.advance(Duration::from_millis(1));
    database.expect("SET lock yours NX PX 500", "OK")
}

fn a_time_that_is_ahead_again_is_kept(database: &mut Database) -> Result<()> {
    database.expect("SET older 1 EX 10", "OK")?;
    let older_end = database.clock.now_ms() + 10_000;
    database.correct_clock()?;
    let now = database.clock.now_ms();
    database.expect(&format!("SET key 1 PXAT {}", now + 1_800_000), "OK")?;
    database.expect("PTTL key", "(integer) 1800000")?;
    // An expiry is a point in time, so the time that is left grows.
    database.expect("PTTL older", &format!("(integer) {}", older_end - now))
}

fn what_was_seen_to_expire_stays_gone(database: &mut Database) -> Result<()> {
    database.expect("SET lock 1 PX 500", "OK")?;
    database.clock.advance(Duration::from_millis(501));
    database.expect("GET lock", "(nil)")?;
    database.correct_clock()?;
    database.expect("GET lock", "(nil)")
}

/// DBSIZE counts what is stored, so only the sweeper can bring it down.
fn keys_and_fields_are_swept(database: &mut Database) -> Result<()> {
    // The first round moves the sweeper's cursors up to the wrong time.
    database.client.run("SET lasting 1 EX 100")?;
    for _ in 0..2 {
        for line in ["SET key 1 PX 500", "HSET hash field 1", "HPEXPIRE hash 500 FIELDS 1 field"] {
            database.client.run(line)?;
        }
        database.clock.advance(Duration::from_secs(2));
        database.wait_for("DBSIZE", "(integer) 1")?;
        database.correct_clock()?;
    }
    Ok(())
}

fn a_watch_holds(database: &mut Database) -> Result<()> {
    // After a restart, the new watches find the placeholders of the old.
    let watch = |database: &Database, key: &str| {
        let mut client = database.connect()?;
        client.run(&format!("WATCH {key}")).map(|_| client)
    };
    let mut watchers = [watch(database, "calm")?, watch(database, "touched")?];
    database.correct_clock()?;
    if database.step == Step::BackWhileStopped {
        watchers = [watch(database, "calm")?, watch(database, "touched")?];
    }
    database.client.run("SET brief 1 PX 1")?;
    database.clock.advance(Duration::from_millis(2));
    database.wait_for("DBSIZE", "(integer) 0")?;
    database.client.pipeline(&["SET touched 1", "DEL touched"].map(words))?;
    let [calm, touched] = watchers.map(|mut client| client.transaction(&[words("PING")]));
    ensure!(calm?.items().is_ok(), "a watch broke although its key did not change");
    ensure!(touched?.items().is_err(), "a watch missed a change");
    Ok(())
}

fn stream_ids_keep_rising(database: &mut Database) -> Result<()> {
    let before = database.clock.now_ms();
    database.expect("XADD old * f v", &format!("\"{before}-0\""))?;
    database.client.run("XGROUP CREATE old group 0")?;
    database.client.run("XREADGROUP GROUP group reader STREAMS old >")?;
    database.correct_clock()?;
    database.expect("XADD old * f v", &format!("\"{before}-1\""))?;
    database.expect("XADD new * f v", &format!("\"{}-0\"", database.clock.now_ms()))?;
    let pending = database.client.run("XPENDING old group - + 1")?;
    ensure!(pending.items()?[0].items()?[2].integer()? == 0, "{pending} has been idle");
    Ok(())
}

/// Timeouts are measured on a clock that cannot be set.
fn a_blocked_client_times_out(database: &mut Database) -> Result<()> {
    if database.step == Step::BackWhileStopped {
        database.correct_clock()?;
    }
    let (mut brief, mut patient) = (database.connect()?, database.connect()?);
    patient.send(&[words("BLPOP list 600")])?;
    wait_for("it to block", || Ok((database.client.info("blocked_clients")? == 1).then_some(())))?;
    brief.send(&[words("BLPOP other 0.2")])?;
    database.clock.set_back(HOUR);
    ensure!(brief.read()?.items().is_err(), "an element came from nowhere");
    database.clock.advance(2 * HOUR);
    database.client.run("RPUSH list element")?;
    patient.read()?.items().map(drop)
}

fn trimming_keeps_its_interval(database: &mut Database) -> Result<()> {
    let fill = "ZADD feed 1 a 2 b 3 c 4 d 5 e 6 f";
    database.client.run(fill)?;
    database.client.run("CONFIG SET zset-auto-del-threshold 5 zset-auto-del-interval 2")?;
    let passes_now = |database: &mut Database| {
        let ended = format!("last_finish_time:{}\r", database.clock.now_ms() / 1000);
        wait_for("a pass", || {
            let info = database.client.run("INFO zset")?;
            Ok(str::from_utf8(info.bytes()?)?.contains(&ended).then_some(()))
        })
    };
    passes_now(database)?;
    database.correct_clock()?;
    // The job looks at the schedule before it runs a manual pass.
    database.client.run("ZSETAUTODEL 0 0")?;
    passes_now(database)?;
    database.client.run(fill)?;
    database.clock.advance(2 * HOUR);
    passes_now(database)?;
    database.expect("ZCARD feed", "(integer) 5")
}
