//! Clients that use their sockets in awkward but legal ways.

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use tempfile::TempDir;

use super::Rutile;
use crate::support::client::{encode, words};
use crate::support::reply::Reply;
use crate::support::{scaled, trial, wait_for};

pub fn trials() -> Vec<Trial> {
    let test = |name: &str, test: fn(&Rutile) -> Result<()>| {
        trial(format!("process::{name}"), move || {
            let folder = TempDir::new()?;
            test(&Rutile::start(folder.path(), &[])?)
        })
    };
    vec![
        test("announced_lengths_reserve_no_memory", announced_lengths_reserve_no_memory)
            .with_ignored_flag(!cfg!(target_os = "linux")),
        test("long_pipeline_does_not_deadlock", long_pipeline_does_not_deadlock),
        test("half_closed_client_gets_its_replies", half_closed_client_gets_its_replies),
        test("commands_may_arrive_byte_by_byte", commands_may_arrive_byte_by_byte),
        test("client_that_never_reads_stalls_no_other", client_that_never_reads_stalls_no_other),
        test("client_that_never_reads_holds_bounded_memory", unread_replies_are_bounded)
            .with_ignored_flag(!cfg!(target_os = "linux")),
        test("thousands_of_slow_clients_stall_no_other", slow_clients_stall_no_other),
        test("expired_keys_go_unasked", expired_keys_go_unasked),
    ]
}

/// Writable memory, touched or not: resident size would miss a reservation.
fn reserved_mib(server: &Rutile) -> Result<u64> {
    server.mebibytes("VmData")
}

fn announced_lengths_reserve_no_memory(server: &Rutile) -> Result<()> {
    let announcements =
        ["*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$536870912\r\nab", "*2000000000\r\n$3\r\nDEL\r\n"];
    server.connect()?.run("SET warm up")?;
    let before = reserved_mib(server)?;
    let mut clients = Vec::new();
    for announcement in announcements.repeat(4) {
        let mut client = server.connect()?;
        // One write, so PONG shows that the server has read the announcement too.
        client.send_raw(format!("PING\r\n{announcement}").as_bytes())?;
        ensure!(client.read()?.is_status("PONG"), "no PONG");
        clients.push(client);
    }
    let growth = reserved_mib(server)?.saturating_sub(before);
    ensure!(growth < 400, "announcing 2 GiB and 8 billion arguments reserved {growth} MiB");
    for client in &mut clients {
        client.finish_sending()?;
        let reply = client.read_or_close()?;
        ensure!(reply.is_none(), "a legal length was answered with {reply:?}");
    }
    Ok(())
}

/// Both directions carry far more than the kernel buffers, so a server that stops reading while
/// it cannot write would wait for ever on this client, and the client on it.
fn long_pipeline_does_not_deadlock(server: &Rutile) -> Result<()> {
    let payload = |n: usize| format!("{n:08}").repeat(512);
    let mut commands = Vec::new();
    for n in 0..12_000 {
        commands.push(vec!["ECHO".into(), payload(n).into()]);
        commands.push(words("INCR sent"));
    }
    let replies = server.connect()?.pipeline(&commands)?;
    for (n, pair) in replies.chunks(2).enumerate() {
        let expected = [Reply::bulk(payload(n)), Reply::Integer(n as i64 + 1)];
        ensure!(pair == expected, "replies {n}: {} and {}", pair[0], pair[1]);
    }
    Ok(())
}

fn half_closed_client_gets_its_replies(server: &Rutile) -> Result<()> {
    const COMMANDS: usize = 2000;
    let mut client = server.connect()?;
    client.send(&vec![words("INCR n"); COMMANDS])?;
    client.send_raw(b"*2\r\n$4\r\nINCR\r\n$1\r\n")?;
    client.finish_sending()?;
    for n in 1..=COMMANDS {
        let reply = client.read().with_context(|| format!("reply {n}"))?;
        ensure!(reply == Reply::Integer(n as i64), "reply {n} is {reply}");
    }
    let after = client.read_or_close()?;
    ensure!(after.is_none(), "the unfinished command was answered with {after:?}");
    Ok(())
}

fn commands_may_arrive_byte_by_byte(server: &Rutile) -> Result<()> {
    let (mut client, mut observer) = (server.connect()?, server.connect()?);
    let id = client.run("CLIENT ID")?.integer()?;
    let mut sent = encode(&[words("CLIENT ID")]).len();
    for (bytes, expected) in [
        (encode(&[words("APPEND key a\r\nb")]), Reply::Integer(4)),
        (b"GET \"key\"\r\n".to_vec(), Reply::bulk("a\r\nb")),
    ] {
        for byte in bytes {
            observer.wait_for_client(id, &format!("tot-net-in={sent}"))?;
            ensure!(!client.has_input()?, "a reply to half a command");
            client.send_raw(&[byte])?;
            sent += 1;
        }
        let reply = client.read()?;
        ensure!(reply == expected, "got {reply}, not {expected}");
    }
    Ok(())
}

fn client_that_never_reads_stalls_no_other(server: &Rutile) -> Result<()> {
    let (mut deaf, mut other) = (server.connect()?, server.connect()?);
    other.run("SETRANGE large 1000000 x")?;
    deaf.send(&vec![words("GET large"); 40])?;
    deaf.read()?;
    for n in 1..=20 {
        let length = other.run("APPEND large x")?;
        ensure!(length == Reply::Integer(1_000_001 + n), "APPEND gave {length}");
    }
    // Nor does its leaving, with replies still unsent, harm the server.
    drop(deaf);
    other.run("DEL large").map(drop)
}

fn unread_replies_are_bounded(server: &Rutile) -> Result<()> {
    let (mut deaf, mut other) = (server.connect()?, server.connect()?);
    other.run("SETRANGE large 1000000 x")?;
    deaf.fix_receive_buffer()?;
    deaf.send(&vec![[words("GET large"), words("INCR served")]; 2000].concat())?;
    let mut served = || other.run("INCRBY served 0")?.integer();
    // It is served until 64 MiB are waiting, and then not until it reads.
    wait_for("the limit", || Ok((served()? >= 64).then_some(())))?;
    // Making a reply is quicker than taking one, so without the bound the server would pull ahead.
    for taken in 0..200 {
        let unread = served()? - taken;
        ensure!(unread < 100, "{unread} replies of 1 MB are waiting");
        (0..2).try_for_each(|_| deaf.read().map(drop))?;
    }
    let peak = server.mebibytes("VmHWM")?;
    ensure!(peak < 500, "it has needed {peak} MiB");
    Ok(())
}

fn slow_clients_stall_no_other(server: &Rutile) -> Result<()> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )?;
    let mut slow: Vec<_> =
        (0..scaled(1000, 5000)).map(|_| server.connect()).collect::<Result<_>>()?;
    let mut other = server.connect()?;
    for (byte, n) in b"INCR slow\n".iter().zip(1..) {
        ensure!(other.run("INCR quick")? == Reply::Integer(n), "a wrong count");
        slow.iter_mut().try_for_each(|client| client.send_raw(&[*byte]))?;
    }
    let mut numbers: Vec<_> =
        slow.iter_mut().map(|client| client.read()?.integer()).collect::<Result<_>>()?;
    numbers.sort_unstable();
    ensure!(numbers.into_iter().eq(1..=slow.len() as i64), "a number was given twice");
    Ok(())
}

/// On the system's clock, where the transcripts use a manual one.
fn expired_keys_go_unasked(server: &Rutile) -> Result<()> {
    let mut client = server.connect()?;
    let mut commands: Vec<_> = (0..500).map(|n| words(&format!("SET key:{n} v PX 50"))).collect();
    commands.extend(["HSET hash f v", "HPEXPIRE hash 50 FIELDS 1 f", "SET stays v"].map(words));
    client.pipeline(&commands)?;
    wait_for("DBSIZE to fall to 1", || Ok((client.run("DBSIZE")?.integer()? == 1).then_some(())))?;
    ensure!(client.run("EXISTS stays")? == Reply::Integer(1), "the wrong key is left");
    Ok(())
}
