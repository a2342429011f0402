//! Rutile's black-box tests. They reach the server only over TCP; `docs/testing.md` is the manual.
//!
//! The list of tests is built at run time, so that each transcript is a test of its own and so
//! that a test which needs Redis is reported as ignored, not passed, where there is none.

mod backups;
mod blocking;
mod bloom;
mod capped;
mod cluster;
mod cold_keys;
mod command_info;
mod concurrency;
mod debug;
mod differential;
mod durability;
mod eviction;
mod fuzzing;
mod hot_keys;
mod house_rules;
mod isolation;
mod migration;
mod process;
mod pubsub;
mod reference;
mod replicas;
mod safety;
mod scheduling;
mod support;
mod topology;
mod tracking;
mod transcript;
mod upgrade;

use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::Arguments;

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    support::redis::check_version()?;
    // The long tests go first, so that the short ones fill the gaps at the end.
    let mut trials = cluster::trials();
    trials.extend(isolation::trials()?);
    trials.extend(durability::trials());
    trials.extend(migration::trials());
    trials.extend(replicas::trials());
    trials.extend(backups::trials());
    trials.extend(process::trials());
    trials.extend(safety::trials());
    trials.extend(differential::trials()?);
    trials.extend(scheduling::trials());
    trials.extend(tracking::trials());
    trials.extend(concurrency::trials());
    trials.extend(cold_keys::trials());
    trials.extend(blocking::trials());
    trials.extend(pubsub::trials());
    trials.extend(topology::trials());
    trials.extend(hot_keys::trials());
    trials.extend(debug::trials());
    trials.extend(bloom::trials());
    trials.extend(capped::trials());
    trials.extend(eviction::trials());
    trials.extend(upgrade::trials());
    trials.extend(fuzzing::trials());
    trials.extend(transcript::trials()?);
    trials.extend(command_info::trials());
    trials.extend(reference::trials());
    trials.extend(house_rules::trials());
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}
