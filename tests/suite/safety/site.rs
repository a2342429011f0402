//! A working folder, and on TiKV a cluster, in which a test runs the program.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::process::{Rutile, program};
use crate::support::backend::Backend;
use crate::support::child::Child;
use crate::support::client::{Client, words};
use crate::support::tikv::Cluster;
use crate::support::{wait_for, with_workers};

pub struct Site {
    folder: TempDir,
    pub cluster: Option<Cluster>,
}

impl Site {
    pub fn new(backend: Backend) -> Result<Site> {
        let cluster = (backend == Backend::Tikv).then(Cluster::any).transpose()?;
        Ok(Site { folder: TempDir::new()?, cluster })
    }

    /// For a test that needs the simulator's controls, even if there is a real cluster.
    pub fn simulated() -> Result<Site> {
        Ok(Site { folder: TempDir::new()?, cluster: Some(Cluster::simulated(Default::default())?) })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = self.path(name);
        path.parent().map(fs::create_dir_all).transpose()?;
        Ok(fs::write(path, contents)?)
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        Ok(fs::read(self.path(name))?)
    }

    /// `line` is split at spaces, and `''` stands for an empty word.
    pub fn command(&self, line: &str) -> Command {
        let mut command = program();
        let args = line.split_whitespace().map(|word| if word == "''" { "" } else { word });
        command.current_dir(self.folder.path()).args(args).args(with_workers(&["--port", "0"]));
        command.args(self.cluster.iter().flat_map(Cluster::options));
        command
    }

    pub fn start(&self, line: &str) -> Result<Rutile> {
        Rutile::of(Child::spawn(&mut self.command(line))?)
    }

    /// Starts a server, and connects to it.
    pub fn serve(&self, line: &str) -> Result<(Rutile, Client)> {
        let server = self.start(line)?;
        let client = server.connect()?;
        Ok((server, client))
    }

    /// Two front ends on TiKV, of which the first runs the background jobs. Otherwise one server.
    pub fn start_all(&self, line: &str) -> Result<Vec<Rutile>> {
        (0..=self.cluster.iter().len()).map(|_| self.start(line)).collect()
    }

    /// Runs a tool that must succeed, and returns what it has printed.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut child = Child::spawn(&mut self.command(line))?;
        ensure!(child.wait_for_exit()?.success(), "{line}: {}", child.log()?);
        child.log()
    }

    /// Runs a server or a tool that must fail, and name all of these causes.
    pub fn refused(&self, line: &str, causes: &[&str]) -> Result<()> {
        let mut child = Child::spawn(&mut self.command(line))?;
        if child.wait_for_log("listening on ").is_ok() {
            bail!("{line}: the server has started");
        }
        ensure!(!child.wait_for_exit()?.success(), "{line} has succeeded: {}", child.log()?);
        causes.iter().try_for_each(|cause| logged(&child, cause))
    }
}

pub fn logged(child: &Child, text: &str) -> Result<()> {
    ensure!(child.log()?.contains(text), "no {text:?} in the log:\n{}", child.log()?);
    Ok(())
}

/// Stops it as a service manager would.
pub fn stop(mut server: Rutile) -> Result<()> {
    server.child.signal(Signal::TERM)?;
    ensure!(server.child.wait_for_exit()?.success(), "{}", server.child.log()?);
    Ok(())
}

/// A connection that has logged in with these words of AUTH.
pub fn login(server: &Rutile, credentials: &str) -> Result<Client> {
    let mut client = server.connect()?;
    client.run(&format!("AUTH {credentials}")).map(|_| client)
}

pub fn admits(server: &Rutile, credentials: &str) -> Result<bool> {
    Ok(!server.connect()?.call(words(&format!("AUTH {credentials}")))?.is_error())
}

pub fn needs_password(server: &Rutile) -> Result<bool> {
    Ok(server.connect()?.call(words("PING"))?.to_string().contains("NOAUTH"))
}

pub fn option(client: &mut Client, name: &str) -> Result<String> {
    let reply = client.run(&format!("CONFIG GET {name}"))?;
    let [_, value] = reply.items()? else { bail!("CONFIG GET {name} gave {reply}") };
    Ok(String::from_utf8(value.bytes()?.into())?)
}

/// Waits until the server has closed a connection that has nothing else to read.
pub fn closed(client: &mut Client) -> Result<()> {
    ensure!(client.read_or_close()?.is_none(), "the connection is still open");
    Ok(())
}

pub fn contains(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

/// The path itself, and all files and folders below it.
pub fn walk(path: &Path) -> Result<Vec<PathBuf>> {
    let mut found = vec![path.to_owned()];
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            found.extend(walk(&entry?.path())?);
        }
    }
    Ok(found)
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_for(what, || Ok(holds()?.then_some(())))
}
