//! Real Redis 8.8, the reference, from the program that `REDIS_SERVER` names.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use tempfile::TempDir;

use super::backend::Deployment;
use super::child::Child;
use super::client::words;
use super::free_port;

pub fn program() -> Option<OsString> {
    env::var_os("REDIS_SERVER").filter(|program| !program.is_empty())
}

/// Marks a test as ignored when there is no Redis to run it with.
pub fn required_by(trial: Trial) -> Trial {
    assert!(trial.name().contains("redis"), "CI picks these tests by name: {}", trial.name());
    trial.with_ignored_flag(program().is_none())
}

/// The other versions of Redis, and Valkey, that `PEER_SERVERS` lists as `PATH` does.
pub fn peers() -> Vec<PathBuf> {
    env::var_os("PEER_SERVERS").map(|all| env::split_paths(&all).collect()).unwrap_or_default()
}

/// Marks a test as ignored when there are none of those.
pub fn peers_required_by(trial: Trial) -> Trial {
    required_by(trial).with_ignored_flag(peers().is_empty())
}

/// The first Valkey among the peers.
pub fn valkey() -> Option<PathBuf> {
    peers().into_iter().find(|peer| peer.ends_with("valkey-server"))
}

pub fn valkey_required_by(trial: Trial) -> Trial {
    required_by(trial).with_ignored_flag(valkey().is_none())
}

/// The options that load the files which `REDIS_MODULES` lists as `PATH` does: RedisJSON and RedisBloom.
pub fn module_options() -> Vec<String> {
    let all = env::var("REDIS_MODULES").unwrap_or_default();
    let files = all.split(':').filter(|file| !file.is_empty());
    files.flat_map(|file| ["--loadmodule", file]).map(String::from).collect()
}

/// Marks a test as ignored when there is no Redis with those modules.
pub fn modules_required_by(trial: Trial) -> Trial {
    required_by(trial).with_ignored_flag(program().is_none() || module_options().is_empty())
}

/// Refuses another version, whose replies would differ for reasons that are not Rutile's.
pub fn check_version() -> Result<()> {
    let Some(program) = program() else { return Ok(()) };
    let output = Command::new(&program)
        .arg("--version")
        .output()
        .with_context(|| format!("cannot run REDIS_SERVER, {program:?}"))?;
    let version = String::from_utf8_lossy(&output.stdout);
    ensure!(
        version.starts_with("Redis server v=8.8."),
        "REDIS_SERVER must name redis-server 8.8, but {program:?} says {:?}",
        version.lines().next().unwrap_or_default()
    );
    Ok(())
}

pub struct Redis {
    program: OsString,
    child: Child,
    address: SocketAddr,
    folder: TempDir,
}

impl Redis {
    pub fn start(options: &[String]) -> Result<Redis> {
        Redis::start_program(program().context("REDIS_SERVER is not set")?, options)
    }

    pub fn with_modules(options: &[&str]) -> Result<Redis> {
        let options = options.iter().map(|option| option.to_string());
        Redis::start(&Vec::from_iter(options.chain(module_options())))
    }

    pub fn start_program(program: impl Into<OsString>, options: &[String]) -> Result<Redis> {
        let (program, folder) = (program.into(), TempDir::new()?);
        let (child, address) = launch(&program, folder.path(), options)?;
        Ok(Redis { program, child, address, folder })
    }

    /// The lines of its log that tell of a crash, or of a command of its master's that has failed.
    pub fn complaints(&self) -> Vec<String> {
        let log = self.child.log().unwrap_or_default();
        let signs = ["CRITICAL", "ASSERTION", "==>", "crashed", "Guru"];
        log.lines()
            .filter(|it| signs.iter().any(|sign| it.contains(sign)))
            .map(Into::into)
            .collect()
    }
}

fn launch(program: &OsString, folder: &Path, options: &[String]) -> Result<(Child, SocketAddr)> {
    let address = SocketAddr::from(([127, 0, 0, 1], free_port()?));
    let mut child = Child::spawn(
        Command::new(program)
            .args(["--bind", "127.0.0.1", "--port", &address.port().to_string()])
            .args(["--save", "", "--dir"])
            .arg(folder)
            .args(options),
    )?;
    child.wait_for_log("Ready to accept connections")?;
    Ok((child, address))
}

impl Deployment for Redis {
    fn addresses(&self) -> Vec<SocketAddr> {
        vec![self.address]
    }

    fn now_ms(&self) -> u64 {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64)
    }

    fn advance_clock(&self, by: Duration) {
        thread::sleep(by);
    }

    fn restart(&mut self, options: &[String]) -> Result<()> {
        self.connect(0)?.send(&[words("SHUTDOWN SAVE")])?;
        ensure!(self.child.wait_for_exit()?.success(), "Redis failed:\n{}", self.child.log()?);
        (self.child, self.address) = launch(&self.program, self.folder.path(), options)?;
        Ok(())
    }
}
