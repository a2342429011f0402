//! What only TiKV can show: front ends that share a cluster, its faults, and its round trips.
//!
//! A test that needs the simulator's controls always uses the simulator. The others run on the
//! cluster that `PD` names, if it is set.

mod conditions;
mod costs;
mod faults;
mod link;
mod messages;
mod sharing;
mod slots;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rutile_kv::conformance;
use rutile_kv_tikv::ReadCheck;
use rutiledb::{Clock, Server};

use crate::support::client::{Client, words};
use crate::support::tikv::Cluster;
use crate::support::{text, trial};

type Test = (&'static str, fn() -> Result<()>);

pub fn trials() -> Vec<Trial> {
    let tests = [
        faults::TESTS,
        conditions::TESTS,
        sharing::TESTS,
        link::TESTS,
        messages::TESTS,
        costs::TESTS,
        slots::TESTS,
    ]
    .concat();
    let mut trials: Vec<_> =
        tests.into_iter().map(|(name, test)| trial(format!("tikv::{name}"), test)).collect();
    for (suffix, read_check) in [("", ReadCheck::Adaptive), ("_validating", ReadCheck::Validate)] {
        for (name, check) in conformance::CHECKS {
            trials.push(trial(format!("tikv::conformance{suffix}::{name}"), move || {
                let cluster = Cluster::any()?;
                check(&cluster.store(read_check)?);
                Ok(())
            }));
        }
    }
    trials
}

/// A front end on the system's clock, and a client of it.
fn serve(cluster: &Cluster, options: &[&str]) -> Result<(Server, Client)> {
    let server = cluster.front_end(&Clock::system(), options)?;
    let client = Client::connect(server.address())?;
    Ok((server, client))
}

/// Checks how a reply starts, as a transcript would show it.
fn expect(client: &mut Client, line: &str, start: &str) -> Result<()> {
    let reply = text::lines(&client.call(words(line))?).join("\n");
    ensure!(reply.starts_with(start), "{line} gave {reply}, not {start}");
    Ok(())
}
