//! Tests of the real `rutile` program: what only a process can show, such as signals, crashes,
//! exit codes and memory.

mod connections;
mod crash;
mod ledger;
mod lifecycle;
mod limits;

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use libtest_mimic::Trial;

use crate::support::child::Child;
use crate::support::client::Client;

pub fn trials() -> Vec<Trial> {
    [crash::trials(), lifecycle::trials(), connections::trials(), limits::trials()]
        .into_iter()
        .flatten()
        .collect()
}

fn spawn(folder: &Path, options: &[&str]) -> Result<Child> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rutile"));
    Child::spawn(command.args(["--port", "0", "--dir"]).arg(folder).args(options))
}

pub struct Rutile {
    pub child: Child,
    pub address: SocketAddr,
}

impl Rutile {
    pub fn start(folder: &Path, options: &[&str]) -> Result<Rutile> {
        Rutile::of(spawn(folder, options)?)
    }

    fn of(mut child: Child) -> Result<Rutile> {
        let rest = child.wait_for_log("listening on 127.0.0.1:")?;
        let port = rest.split(|c: char| !c.is_ascii_digit()).next().and_then(|n| n.parse().ok());
        let port = port.with_context(|| format!("the log gives no port: {rest}"))?;
        Ok(Rutile { child, address: SocketAddr::from(([127, 0, 0, 1], port)) })
    }

    pub fn connect(&self) -> Result<Client> {
        Client::connect(self.address)
    }
}
