//! MIGRATE, against writers of its key and against targets that fail.

use std::io::{BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};

use super::contents::run_all;
use super::{Place, Test, expect};
use crate::support::backend::Backend;
use crate::support::client::words;
use crate::support::in_parallel;
use crate::support::reply::Reply;

pub const TESTS: &[Test] = &[
    ("no_write_is_lost_to_a_move", no_write_is_lost_to_a_move),
    ("a_key_stays_unless_the_target_takes_it", a_key_stays_unless_the_target_takes_it),
    ("a_move_that_conflicts_sends_nothing_twice", a_move_that_conflicts_sends_nothing_twice),
];

const MOVES: usize = 30;

fn no_write_is_lost_to_a_move(backend: Backend) -> Result<()> {
    let (source, target) = (Place::new(backend)?, Place::new(Backend::Embedded)?);
    let (source, target, is_over) =
        (source.serve(&[])?, target.serve(&[])?, AtomicBool::new(false));
    let migrate = format!("MIGRATE 127.0.0.1 {} counter 0 60000", target.0[0].address().port());
    let move_often = || {
        let (mut from, mut to, mut moves, mut arrived) = (source.first()?, target.first()?, 0, 0);
        while moves < MOVES {
            if from.run(&migrate)?.is_status("OK") {
                (moves, arrived) = (moves + 1, arrived + to.run("GETDEL counter")?.integer()?);
            }
        }
        anyhow::Ok(-arrived)
    };
    let counts = in_parallel(3, |role| {
        if role == 0 {
            let moved = move_often();
            is_over.store(true, Ordering::SeqCst);
            return moved;
        }
        let (mut client, mut sent) = (if role == 1 { source.first()? } else { source.last()? }, 0);
        while !is_over.load(Ordering::SeqCst) {
            client.run("INCR counter")?;
            sent += 1;
        }
        Ok(sent)
    })?;
    let left = source.first()?.run("INCRBY counter 0")?.integer()?;
    ensure!(
        counts.iter().sum::<i64>() == left,
        "{counts:?} were moved and sent, and {left} are left"
    );
    Ok(())
}

fn a_key_stays_unless_the_target_takes_it(backend: Backend) -> Result<()> {
    let (source, target) = (Place::new(backend)?, Place::new(Backend::Embedded)?);
    let (source, target) = (source.serve(&[])?, target.serve(&[])?);
    let (mut from, mut to) = (source.last()?, target.first()?);
    from.run("MSET a 1 b 2")?;

    let silent = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let migrate = format!("MIGRATE 127.0.0.1 {} a 0 200", silent.local_addr()?.port());
    in_parallel(2, |role| match role {
        0 => expect(&mut source.last()?, &migrate, "(error) IOERR error or timeout reading"),
        _ => {
            // It agrees to SELECT, and never answers RESTORE.
            let (mut socket, _) = silent.accept()?;
            socket.write_all(b"+OK\r\n")?;
            let _ = socket.read_to_end(&mut Vec::new());
            Ok(())
        }
    })?;

    let migrate = |rest| format!("MIGRATE 127.0.0.1 {} {rest}", target.0[0].address().port());
    let refused = "(error) ERR Target instance replied with error:";
    expect(&mut from, &migrate("a 16 60000"), &format!("{refused} ERR DB index is out of range"))?;
    expect(&mut from, &migrate("a 0 60000 COPY"), "OK")?;
    expect(&mut from, "EXISTS a b", "(integer) 2")?;
    expect(&mut from, &migrate(" 0 60000 KEYS a missing b"), &format!("{refused} BUSYKEY"))?;
    expect(&mut from, "KEYS *", "1) \"a\"")?;
    from.run("SET a 3 EX 1000")?;
    expect(&mut from, &migrate("a 0 60000 REPLACE"), "OK")?;
    expect(&mut from, "DBSIZE", "(integer) 0")?;
    expect(&mut to, "MGET a b", "1) \"3\"\n2) \"2\"")?;
    ensure!((900..=1000).contains(&to.run("TTL a")?.integer()?));
    Ok(())
}

fn a_move_that_conflicts_sends_nothing_twice(backend: Backend) -> Result<()> {
    let place = Place::new(backend)?;
    let (source, target) = (place.serve(&[])?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
    let (mut mover, mut other) = (source.first()?, source.first()?);
    mover.run("SET a 1")?;
    let migrate = format!("MIGRATE 127.0.0.1 {} a 0 60000", target.local_addr()?.port());
    mover.send(&[words(&migrate)])?;
    let mut socket = BufReader::new(target.accept()?.0);
    Reply::read(&mut socket)?;
    socket.get_mut().write_all(b"+OK\r\n")?;
    ensure!(Reply::read(&mut socket)?.items()?[0] == Reply::bulk("RESTORE"));
    // A flush conflicts with every transaction under way.
    run_all(&mut other, &["SELECT 1", "SET b 1", "FLUSHDB"].map(words))?;
    let conflicts = other.info("total_commit_conflicts")?;
    socket.get_mut().write_all(b"+OK\r\n")?;

    // A second connection to the target would never be answered.
    ensure!(mover.read()?.is_status("OK"));
    ensure!(other.info("total_commit_conflicts")? > conflicts, "nothing ran again");
    expect(&mut mover, "EXISTS a", "(integer) 0")
}
