//! Continuous backups and `rutile restore`, run as an operator would. Also compressed files.

mod compression;
mod failures;
mod restoring;
mod s3;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;

use self::s3::S3;
use crate::migration::contents::{self, Contents};
use crate::migration::info;
use crate::process::Rutile;
use crate::safety::site::{Site, wait_until, walk};
use crate::support::backend::Backend;
use crate::support::child::Child;
use crate::support::client::Client;
use crate::support::{redis, trial};

/// A name, the stores to run on, and the test.
type Test = (&'static str, &'static [Backend], fn(&Rig) -> Result<()>);

const EMBEDDED: &[Backend] = &[Backend::Embedded];
const TIKV: &[Backend] = &[Backend::Tikv];
const BOTH: &[Backend] = Backend::RUTILE;

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (name, backends, test) in [restoring::TESTS, failures::TESTS, compression::TESTS].concat() {
        for &backend in backends {
            let trial = trial(format!("backups::{}::{name}", backend.name()), move || {
                test(&Rig::new(backend, None)?)
            });
            trials.push(if name.contains("redis") { redis::required_by(trial) } else { trial });
        }
    }
    for &(name, backends, test) in s3::TESTS {
        for &backend in backends {
            let trial = trial(format!("backups::{}::s3::{name}", backend.name()), move || {
                test(&Rig::new(backend, Some(S3::start()?))?)
            });
            trials.push(
                trial.with_kind("needs SeaweedFS").with_ignored_flag(s3::program().is_none()),
            );
        }
    }
    trials
}

/// A database's site, and the target of its backups.
pub struct Rig {
    site: Site,
    s3: Option<S3>,
}

impl Rig {
    fn new(backend: Backend, s3: Option<S3>) -> Result<Rig> {
        Ok(Rig { site: Site::new(backend)?, s3 })
    }

    fn folder(&self) -> PathBuf {
        self.site.path("backups")
    }

    /// The target, and the options that it needs.
    fn target(&self) -> String {
        match &self.s3 {
            Some(s3) => s3.target(),
            None => self.folder().display().to_string(),
        }
    }

    /// Nothing in the caller's environment can send it to a real cloud, or through a proxy.
    fn command(&self, site: &Site, line: &str) -> Command {
        let mut command = site.command(line);
        command.env_clear().envs(self.s3.iter().flat_map(S3::environment));
        command
    }

    fn start(&self, options: &str) -> Result<Rutile> {
        let line = format!("--backup-dir {} --backup-interval 50ms {options}", self.target());
        Rutile::of(Child::spawn(&mut self.command(&self.site, &line))?)
    }

    /// Starts a server, and waits for its first snapshot.
    fn serve(&self, options: &str) -> Result<(Rutile, Client)> {
        let server = self.start(options)?;
        let mut client = server.connect()?;
        await_backup(&mut client)?;
        Ok((server, client))
    }

    /// Runs `rutile restore` for the database of `site`. Returns its success and all that it printed.
    fn tool(&self, site: &Site, options: &str) -> Result<(bool, String)> {
        let line = format!("restore {} {options}", self.target());
        let mut child = Child::spawn(&mut self.command(site, &line))?;
        Ok((child.wait_for_exit()?.success(), child.log()?))
    }

    fn succeeds(&self, options: &str) -> Result<String> {
        let (has_succeeded, output) = self.tool(&self.site, options)?;
        ensure!(has_succeeded, "restore {options}: {output}");
        Ok(output)
    }

    /// Runs it for a new database. It must fail, and name all of these causes.
    fn fails(&self, options: &str, causes: &[&str]) -> Result<String> {
        let (has_succeeded, output) = self.tool(&Site::new(Backend::Embedded)?, options)?;
        let is_explained = causes.iter().all(|cause| output.contains(cause));
        ensure!(
            !has_succeeded && is_explained,
            "restore {options} should fail for {causes:?}: {output}"
        );
        Ok(output)
    }

    /// Restores into a new database, and serves that.
    fn restored(&self, backend: Backend, options: &str) -> Result<Restored> {
        let site = Site::new(backend)?;
        let (has_succeeded, output) = self.tool(&site, options)?;
        ensure!(has_succeeded, "restore {options}: {output}");
        site.run("check")?;
        let (server, client) = site.serve("")?;
        Ok(Restored { client, _server: server, _site: site })
    }

    /// The files in the target's folder whose names end so, oldest first.
    fn pieces(&self, ending: &str) -> Result<Vec<PathBuf>> {
        let mut found = walk(&self.folder())?;
        found.retain(|path| path.to_string_lossy().ends_with(ending));
        found.sort();
        Ok(found)
    }
}

struct Restored {
    client: Client,
    _server: Rutile,
    _site: Site,
}

/// A duplicate XADD changes nothing but a statistic, and is not in the change log.
fn read(client: &mut Client) -> Result<Contents> {
    contents::read(client, &[contents::LOCAL, &["iids-duplicates"]].concat())
}

fn now_ms(client: &mut Client) -> Result<u64> {
    let reply = client.run("TIME")?;
    let [seconds, micros] = reply.items()? else { anyhow::bail!("TIME gave {reply}") };
    Ok((seconds.integer()? * 1000 + micros.integer()? / 1000) as u64)
}

/// A time for `--to` that lies after all writes so far and before all later ones, even by the clock of
/// another front end.
fn moment(client: &mut Client) -> Result<String> {
    const MARGIN_MS: u64 = 100;
    let moment = now_ms(client)? + MARGIN_MS;
    wait_until("the clock to move on", || Ok(now_ms(client)? > moment + MARGIN_MS))?;
    Ok(format!("{}.{:03}", moment / 1000, moment % 1000))
}

/// Waits until the backup holds all that has been written.
fn await_backup(client: &mut Client) -> Result<()> {
    let second = now_ms(client)? / 1000;
    wait_until("the backup", || Ok(client.info_in("persistence", "backup_last_time")? > second))
        .with_context(|| info(client, "backup_last_error").unwrap_or_default())
}

/// The word after the first `marker` in a tool's output.
fn word_after<'a>(output: &'a str, marker: &str) -> Result<&'a str> {
    let word = output.split_once(marker).and_then(|(_, rest)| rest.split_whitespace().next());
    word.with_context(|| format!("no {marker:?} in {output}"))
}
