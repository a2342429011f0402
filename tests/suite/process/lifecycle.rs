//! Starting and stopping.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rustix::process::Signal;
use tempfile::TempDir;

use super::ledger::Ledger;
use super::{Rutile, spawn};
use crate::support::client::words;
use crate::support::reply::Reply;
use crate::support::{trial, wait_for};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("process::sigterm_drains", || drains(|server| server.child.signal(Signal::TERM))),
        trial("process::sigint_drains", || drains(|server| server.child.signal(Signal::INT))),
        trial("process::shutdown_drains", || drains(shut_down)),
        trial("process::stopping_ends_a_runaway_script", stopping_ends_a_runaway_script),
        trial("process::second_server_on_a_folder_is_refused", second_server_is_refused),
        trial("process::bad_options_are_refused_by_name", bad_options_are_refused_by_name),
        trial("process::log_says_where_the_data_is", log_says_where_the_data_is),
    ]
}

fn shut_down(server: &Rutile) -> Result<()> {
    let mut client = server.connect()?;
    client.send(&[words("SHUTDOWN")])?;
    let reply = client.read_or_close()?;
    ensure!(reply.is_none(), "SHUTDOWN should close with no reply, but gave {reply:?}");
    Ok(())
}

/// Draining means that whatever was applied was also answered, so nothing is left in doubt.
fn drains(stop: fn(&Rutile) -> Result<()>) -> Result<()> {
    let (folder, ledger) = (TempDir::new()?, Ledger::default());
    let mut server = Rutile::start(folder.path(), &[])?;
    // Neither an idle client nor half a command may hold up the exit.
    let (mut idle, mut halfway) = (server.connect()?, server.connect()?);
    idle.pipeline(&[words("MULTI"), words("SET never 1")])?;
    halfway.send_raw(b"*2\r\n$3\r\nGET\r\n$5\r\nha")?;

    ledger.write_until(&server, 10, || stop(&server))?;
    let status = server.child.wait_for_exit()?;
    ensure!(status.success(), "the server ended with {status}:\n{}", server.child.log()?);
    ledger.verify(&Rutile::start(folder.path(), &[])?, 0)
}

fn stopping_ends_a_runaway_script() -> Result<()> {
    let folder = TempDir::new()?;
    let mut server = Rutile::start(folder.path(), &["--script-time-limit", "0"])?;
    let (mut slow, mut other) = (server.connect()?, server.connect()?);
    let library = "#!lua name=slow
        redis.register_function('spin', function() redis.call('SET', 'k', 1) while true do end end)";
    slow.call(vec!["FUNCTION".into(), "LOAD".into(), library.into()])?;
    slow.send(&[words("FCALL spin 1 k")])?;
    wait_for("the function to be slow", || {
        Ok((other.run("FUNCTION STATS")?.pairs()?[0].1 != Reply::Nil).then_some(()))
    })?;

    shut_down(&server)?;
    let reply = slow.read()?;
    let cause = "ERR Script ended because the server is stopping. Its transaction was undone.";
    ensure!(reply == Reply::Error(cause.into()), "the script gave {reply:?}");
    ensure!(server.child.wait_for_exit()?.success(), "{}", server.child.log()?);
    let kept = Rutile::start(folder.path(), &[])?.connect()?.run("EXISTS k")?;
    ensure!(kept == Reply::Integer(0), "the script's write was kept");
    Ok(())
}

fn second_server_is_refused() -> Result<()> {
    let folder = TempDir::new()?;
    let first = Rutile::start(folder.path(), &[])?;
    first.connect()?.run("SET before 1")?;

    let mut second = spawn(folder.path(), &[])?;
    let (status, log) = (second.wait_for_exit()?, second.log()?);
    ensure!(!status.success() && log.contains("in use"), "it ended with {status}:\n{log}");

    first.connect()?.run("SET after 1")?;
    drop(first);
    let kept = Rutile::start(folder.path(), &[])?.connect()?.run("EXISTS before after")?;
    ensure!(kept == Reply::Integer(2), "the refused server harmed the first one's data");
    Ok(())
}

fn bad_options_are_refused_by_name() -> Result<()> {
    for (name, value) in [("no-such-option", "1"), ("appendfsync", "sometimes")] {
        let folder = TempDir::new()?;
        let mut child = spawn(folder.path(), &[&format!("--{name}"), value])?;
        let (status, log) = (child.wait_for_exit()?, child.log()?);
        ensure!(!status.success() && log.contains(name), "--{name} ended with {status}:\n{log}");
    }
    Ok(())
}

fn log_says_where_the_data_is() -> Result<()> {
    let parent = TempDir::new()?;
    let folder = parent.path().join("not-made-yet");
    Rutile::start(&folder, &[])?.child.wait_for_log("not-made-yet").map(drop)
}
