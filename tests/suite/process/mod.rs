//! Tests of the real `rutile` program: what only a process can show, such as signals, crashes,
//! exit codes and memory.

mod command_line;
mod connections;
pub mod ledger;
mod lifecycle;
mod limits;
pub mod metrics;
pub mod operations;

use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use rustix::process::Signal;

use crate::support::child::Child;
use crate::support::client::Client;
use crate::support::with_workers;

pub fn trials() -> Vec<Trial> {
    [
        command_line::trials(),
        lifecycle::trials(),
        connections::trials(),
        limits::trials(),
        metrics::trials(),
        operations::trials(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// The `rutile` of this build, or the one that `RUTILE_BIN` names.
pub fn program() -> Command {
    Command::new(std::env::var_os("RUTILE_BIN").unwrap_or(env!("CARGO_BIN_EXE_rutile").into()))
}

/// Runs `rutile check`, which must find nothing wrong.
pub fn check(folder: &Path, options: &[&str]) -> Result<()> {
    let mut command = program();
    let output = command.args(["check", "--dir"]).arg(folder).args(options).output()?;
    let has_passed = output.status.success() && output.stdout.starts_with(b"no problems in ");
    ensure!(has_passed, "`rutile check` says: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

pub fn spawn(folder: &Path, options: &[&str]) -> Result<Child> {
    let mut command = program();
    Child::spawn(command.args(["--port", "0", "--dir"]).arg(folder).args(with_workers(options)))
}

pub struct Rutile {
    pub child: Child,
    pub address: SocketAddr,
}

impl Rutile {
    pub fn start(folder: &Path, options: &[&str]) -> Result<Rutile> {
        Rutile::of(spawn(folder, options)?)
    }

    pub fn of(mut child: Child) -> Result<Rutile> {
        let rest = child.wait_for_log("listening on 127.0.0.1:")?;
        let port = rest.split(|c: char| !c.is_ascii_digit()).next().and_then(|n| n.parse().ok());
        let port = port.with_context(|| format!("the log gives no port: {rest}"))?;
        Ok(Rutile { child, address: SocketAddr::from(([127, 0, 0, 1], port)) })
    }

    /// Fails if it had ended by itself.
    pub fn kill(&mut self) -> Result<()> {
        self.child.signal(Signal::KILL)?;
        let status = self.child.wait_for_exit()?;
        let was_killed = status.signal() == Some(Signal::KILL.as_raw());
        ensure!(was_killed, "the server had ended with {status}:\n{}", self.child.log()?);
        Ok(())
    }

    /// A size in the process's status, such as `VmHWM`.
    pub fn mebibytes(&self, field: &str) -> Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Ok(line.context("no such field")?.trim_end_matches("kB").trim().parse::<u64>()? / 1024)
    }

    pub fn connect(&self) -> Result<Client> {
        Client::connect(self.address)
    }
}
