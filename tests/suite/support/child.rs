//! A server process that the suite started. Dropping it kills it, so a failed test leaves
//! nothing running.

use std::fs;
use std::process::{self, ExitStatus, Stdio};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::wait_for;

pub struct Child {
    process: process::Child,
    /// A file rather than a pipe, which would stall the server once full.
    log: NamedTempFile,
}

impl Child {
    pub fn spawn(command: &mut process::Command) -> Result<Child> {
        let log = NamedTempFile::new()?;
        let process = command
            .stdin(Stdio::null())
            .stdout(log.as_file().try_clone()?)
            .stderr(log.as_file().try_clone()?)
            .spawn()
            .with_context(|| format!("starting {:?}", command.get_program()))?;
        Ok(Child { process, log })
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn log(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.log.path())?).into_owned())
    }

    /// Waits for a whole log line that holds `marker`, and returns what follows it there.
    pub fn wait_for_log(&mut self, marker: &str) -> Result<String> {
        wait_for(&format!("\"{marker}\" in the log"), || {
            let exit = self.process.try_wait()?;
            let log = self.log()?;
            let rest = log.split_once(marker).and_then(|(_, rest)| rest.split_once('\n'));
            if let (None, Some(status)) = (rest, exit) {
                bail!("the server ended ({status}) before it logged \"{marker}\":\n{log}");
            }
            Ok(rest.map(|(line, _)| line.to_owned()))
        })
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }

    pub fn wait_for_exit(&mut self) -> Result<ExitStatus> {
        wait_for("the server to exit", || Ok(self.process.try_wait()?))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Both fail only if the process is already gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
