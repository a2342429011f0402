//! DEBUG's effects that a transcript cannot show.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::process::{Rutile, metrics};
use crate::support::client::words;
use crate::support::free_port;
use crate::support::{trial, wait_for};

const ENABLED: [&str; 2] = ["--enable-debug-command", "yes"];

pub fn trials() -> Vec<Trial> {
    vec![
        trial("debug::reload_saves_and_log_logs", reload_saves_and_log_logs),
        trial("debug::a_sleep_holds_up_clients_but_no_stop", a_sleep_holds_up_clients_but_no_stop),
    ]
}

fn reload_saves_and_log_logs() -> Result<()> {
    let folder = TempDir::new()?;
    let mut server = Rutile::start(folder.path(), &ENABLED)?;
    let mut client = server.connect()?;
    client.run("DEBUG POPULATE 10")?;
    client.run("DEBUG RELOAD")?;
    ensure!(folder.path().join("dump.rdb").exists());
    server.child.wait_for_log("saved 10 keys")?;
    client.run("DEBUG LOG marker")?;
    server.child.wait_for_log("DEBUG LOG: marker").map(drop)
}

fn a_sleep_holds_up_clients_but_no_stop() -> Result<()> {
    let (folder, port) = (TempDir::new()?, free_port()?);
    let metrics_port = ["--metrics-port", &port.to_string()];
    let mut server = Rutile::start(folder.path(), &[ENABLED, metrics_port].concat())?;
    let (mut sleeper, mut other) = (server.connect()?, server.connect()?);
    sleeper.send(&[words("DEBUG SLEEP 3600")])?;
    other.send(&[words("PING")])?;
    wait_for("a PING that is held up", || {
        // One that has come before the sleep is answered.
        if other.has_input()? {
            other.read()?;
            other.send(&[words("PING")])?;
        }
        // INFO would be held up too.
        Ok((metrics::sample(port, "rutile_blocked_clients")? == Some(1.0)).then_some(()))
    })?;
    server.child.signal(Signal::TERM)?;
    ensure!(server.child.wait_for_exit()?.success());
    Ok(())
}
