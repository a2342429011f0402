//! Backups to an S3 server of the test's own: SeaweedFS, on loopback.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tempfile::TempDir;

use super::{BOTH, EMBEDDED, Rig, Test, await_backup, failures, read, restoring};
use crate::migration::contents;
use crate::process::operations::{connect, exchange};
use crate::safety::site::{stop, wait_until};
use crate::support::backend::Backend;
use crate::support::child::Child;
use crate::support::free_port;

pub const TESTS: &[Test] = &[
    ("a_restore_to_just_before_a_flush_is_exact_after_kills", BOTH, restoring::before_a_flush),
    ("old_pieces_are_deleted", EMBEDDED, failures::retention),
    ("a_frozen_server_holds_up_neither_writes_nor_a_stop", EMBEDDED, frozen),
];

const KEYS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "tester"), ("AWS_SECRET_ACCESS_KEY", "not-a-secret")];
/// Another test may take a free port before the server does.
const PORT_ATTEMPTS: usize = 3;

/// The `weed` that `SEAWEEDFS` names.
pub fn program() -> Option<OsString> {
    std::env::var_os("SEAWEEDFS").filter(|path| !path.is_empty())
}

pub struct S3 {
    child: Child,
    port: u16,
    _folder: TempDir,
}

impl S3 {
    pub fn start() -> Result<S3> {
        (1..PORT_ATTEMPTS).fold(S3::launch(), |outcome, _| outcome.or_else(|_| S3::launch()))
    }

    fn launch() -> Result<S3> {
        let (folder, filer_port, port) = (TempDir::new()?, free_port()?, free_port()?);
        let mut command = Command::new(program().context("SEAWEEDFS is not set")?);
        command.env_clear().envs(KEYS).current_dir(folder.path());
        command.args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-filer", "-s3"]);
        command.args(["-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"]);
        command.args(["-volume.max=32", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=0"]);
        command.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        let ports = [
            ("master", free_port()?),
            ("volume", free_port()?),
            ("filer", filer_port),
            ("s3", port),
        ];
        for (part, port) in ports {
            command.args([
                format!("-{part}.port={port}"),
                format!("-{part}.port.grpc={}", free_port()?),
            ]);
        }
        let mut child = Child::spawn(&mut command)?;
        child.wait_for_log("Start Seaweed S3 API Server")?;
        let request = "POST /buckets/backups/ HTTP/1.0\r\nContent-Length: 0\r\n\r\n";
        wait_until("the bucket", || {
            let reply = connect(filer_port).and_then(|stream| exchange(stream, request));
            Ok(reply.is_ok_and(|reply| reply.contains("201 Created")))
        })?;
        Ok(S3 { child, port, _folder: folder })
    }

    pub fn target(&self) -> String {
        format!("s3://backups/some/prefix --backup-s3-endpoint http://127.0.0.1:{}", self.port)
    }

    pub fn environment(&self) -> [(&'static str, &'static str); 2] {
        KEYS
    }
}

fn frozen(rig: &Rig) -> Result<()> {
    let s3 = rig.s3.as_ref().context("no S3 server")?;
    let (server, mut client) = rig.serve("")?;
    s3.child.signal(Signal::STOP)?;
    contents::populate(&mut client)?;
    wait_until("the backup to age", || {
        Ok(client.info_in("persistence", "backup_age_seconds")? > 0)
    })?;
    stop(server)?;

    s3.child.signal(Signal::CONT)?;
    let (_server, mut client) = rig.serve("")?;
    await_backup(&mut client)?;
    let listing = rig.succeeds("--list")?;
    ensure!(listing.matches("can restore").count() == 1, "there is a gap: {listing}");
    let mut restored = rig.restored(Backend::Embedded, "")?;
    contents::compare(&read(&mut client)?, &read(&mut restored.client)?)
}
