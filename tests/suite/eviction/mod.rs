//! The limit on the data's size, and what is evicted at it. The order of errors is in the transcripts.

mod policies;
mod sizes;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;

use crate::safety::site::Site;
use crate::support::backend::{Backend, Deployment, Time, wait_for_links};
use crate::support::client::{Client, Command, words};
use crate::support::{trial, wait_for};

type Test = (&'static str, fn(&mut dyn Deployment) -> Result<()>);

const VALUE_BYTES: usize = 1000;

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("eviction::tikv::a_spread_database_stays_within_its_limit", policies::spread),
        trial("eviction::embedded::the_log_says_once_that_it_has_begun", is_logged_once),
    ];
    for &backend in Backend::RUTILE {
        for (name, test) in [policies::TESTS, sizes::TESTS].concat() {
            trials.push(trial(format!("eviction::{}::{name}", backend.name()), move || {
                let mut database = backend.start(Time::Manual, &[])?;
                wait_for_links(&database.addresses())?;
                test(&mut *database)?;
                database.stop_and_check()
            }));
        }
    }
    trials
}

fn is_logged_once() -> Result<()> {
    const LINE: &str = "its limit of 102400 bytes: evicting keys by allkeys-lru";
    let site = Site::new(Backend::Embedded)?;
    let (mut server, mut client) =
        site.serve("--max-data-size 100kb --maxmemory-policy allkeys-lru")?;
    fill(&mut client, "fits", 50, "")?;
    ensure!(!server.child.log()?.contains(LINE), "it is logged below the limit");
    for prefix in ["first", "second"] {
        fill(&mut client, prefix, 200, "")?;
        wait_until_within(&mut client, 100 << 10)?;
    }
    server.child.wait_for_log(LINE)?;
    ensure!(server.child.log()?.matches(LINE).count() == 1, "it is logged for every round");
    Ok(())
}

/// Runs `command` with `{}` replaced by each of `numbers`, and counts the replies that are 1.
fn for_each(client: &mut Client, command: &str, numbers: std::ops::Range<usize>) -> Result<usize> {
    let commands: Vec<Command> =
        numbers.map(|n| words(&command.replace("{}", &n.to_string()))).collect();
    let mut ones = 0;
    for batch in commands.chunks(20) {
        for reply in client.pipeline(batch)? {
            ensure!(!reply.is_error(), "{command:.40} gave {reply:?}");
            ones += usize::from(reply.integer().is_ok_and(|n| n == 1));
        }
    }
    Ok(ones)
}

/// Sets the keys `prefix:0` and so on. `options` are SET's.
fn fill(client: &mut Client, prefix: &str, count: usize, options: &str) -> Result<()> {
    let command = format!("SET {prefix}:{{}} {} {options}", "v".repeat(VALUE_BYTES));
    for_each(client, command.trim_end(), 0..count).map(drop)
}

fn count(client: &mut Client, prefix: &str, count: usize) -> Result<usize> {
    for_each(client, &format!("EXISTS {prefix}:{{}}"), 0..count)
}

fn size(client: &mut Client) -> Result<u64> {
    client.info_in("memory", "used_memory_dataset")
}

/// Whether a small write gets the error for data that is over its limit.
fn is_refused(client: &mut Client) -> Result<bool> {
    Ok(client.call(words("SET small v"))?.to_string().starts_with("(error) OOM"))
}

fn wait_until_within(client: &mut Client, limit: u64) -> Result<u64> {
    wait_for("the data to be within its limit", || {
        Ok(Some(size(client)?).filter(|size| *size <= limit))
    })
}

/// Sets options of the database, and returns once every front end obeys them.
fn configure(database: &dyn Deployment, options: &str) -> Result<()> {
    for n in 0..database.addresses().len() {
        database.connect(n)?.run(&format!("CONFIG SET {options}"))?;
    }
    Ok(())
}
