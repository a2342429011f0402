//! No default loses data, opens a door or gives a wrong answer.
//!
//! Most of these tests run the program as an operator would, so `RUTILE_BIN` can aim them at another
//! build.

mod caps;
mod clock;
mod following;
mod front_ends;
mod gc;
mod options;
mod peers;
mod redis_files;
mod saves;
pub mod site;
mod tls;
mod users;

use anyhow::Result;
use libtest_mimic::Trial;

use self::site::Site;
use crate::support::backend::Backend;
use crate::support::{redis, trial};

/// A name, the stores to run on, and the test. One that has `redis` in its name needs Redis, and
/// one that has `peers` also the other versions.
type Test = (&'static str, &'static [Backend], fn(&Site) -> Result<()>);

const EMBEDDED: &[Backend] = &[Backend::Embedded];
const TIKV: &[Backend] = &[Backend::Tikv];
const BOTH: &[Backend] = Backend::RUTILE;

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::from_iter(gc::trials().into_iter().chain(clock::trials()));
    for (topic, tests) in [
        ("peers", peers::TESTS),
        ("files", redis_files::TESTS),
        ("saves", saves::TESTS),
        ("following", following::TESTS),
        ("users", users::TESTS),
        ("front_ends", front_ends::TESTS),
        ("caps", caps::TESTS),
        ("options", options::TESTS),
        ("tls", tls::TESTS),
    ] {
        for &(name, backends, test) in tests {
            for &backend in backends {
                let name = format!("safety::{}::{topic}::{name}", backend.name());
                let trial = trial(&name, move || test(&Site::new(backend)?));
                trials.push(match (name.contains("peers"), name.contains("redis")) {
                    (true, _) => redis::peers_required_by(trial),
                    (_, true) => redis::required_by(trial),
                    _ => trial,
                });
            }
        }
    }
    trials
}
