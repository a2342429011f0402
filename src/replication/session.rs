//! One connection to the master: the handshake, a snapshot if the stream cannot go on from the
//! stored position, and then the stream.

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use rutile_commands::Replay;
use rutile_data::replication::{Password, Phase, Position, ReplicationState};
use rutile_data::transfer::{Import, ImportOptions, TransferError};
use rutile_resp::Parser;

use super::apply::{Transaction, apply};
use super::fence::{Fence, held};
use super::wire::{Heartbeat, Wire};
use super::{Halt, Result};
use crate::state::Services;
use crate::transfer::{functions, peer};

/// What has arrived by the time the last commit is done, up to this much, shares the next.
const READ_BYTES: usize = 1 << 20;
/// The longest command, as for any client.
const MAX_COMMAND_BYTES: usize = 1 << 30;
/// The length of a replication id, and of the mark that ends a snapshot of unknown length.
const MARK_BYTES: usize = 40;
/// A stream that has lasted this long has been worth its snapshot.
const STEADY_TIME: Duration = Duration::from_secs(60);
/// Valkey sends a hash with expiring fields only to a replica that claims this version or a later one.
const VALKEY_VERSION: &str = "9.0.0";

type Master<'a> = BufReader<Wire<'a>>;

pub fn run(fence: &Fence, replication: &ReplicationState) -> Result<Infallible> {
    let master =
        &mut BufReader::with_capacity(READ_BYTES, Wire::connect(fence, &replication.master)?);
    introduce(master, fence.services, replication)?;
    let mut position = replication.position.clone();
    // A master may make a snapshot, and close the connection, without an answer.
    fence.has_cost_snapshot.set(true);
    let resumes = !position.replication_id.is_empty() && !replication.needs_full_sync;
    let reply = match resumes {
        true => {
            ask(master, &["PSYNC", &position.replication_id, &(position.offset + 1).to_string()])?
        }
        false => ask(master, &["PSYNC", "?", "-1"])?,
    };
    fence.has_cost_snapshot.set(reply.starts_with("+FULLRESYNC"));
    let odd = || Halt::Lost(format!("the master answered PSYNC with {reply:?}"));
    match reply.split(' ').collect::<Vec<_>>()[..] {
        ["+CONTINUE"] if resumes => {}
        // After a failover, the same history goes on under a new id.
        ["+CONTINUE", replication_id] if resumes && replication_id.len() == MARK_BYTES => {
            position.replication_id = replication_id.into();
        }
        ["+FULLRESYNC", replication_id, offset] if replication_id.len() == MARK_BYTES => {
            let offset = offset.parse().ok().filter(|offset| *offset <= i64::MAX as u64);
            position = Position {
                replication_id: replication_id.into(),
                offset: offset.ok_or_else(odd)?,
                db: 0,
            };
            load(master, fence, &mut position)?;
        }
        _ => return Err(odd()),
    }
    let offset = position.offset;
    fence.change(move |replication, now| {
        (replication.phase, replication.position, replication.heard_at) =
            (Phase::Streaming, position.clone(), now);
        replication.may_replace = false;
        replication.error.clear();
    })?;
    tracing::info!(
        "following {}:{} from offset {offset}",
        replication.master.host,
        replication.master.port
    );
    let started = Instant::now();
    let ended = stream(master, fence, offset);
    if started.elapsed() >= STEADY_TIME {
        fence.has_cost_snapshot.set(false);
    }
    ended
}

/// Sends a command and reads its reply. A master that is busy sends empty lines first.
fn ask(master: &mut Master, words: &[&str]) -> Result<String> {
    master.get_mut().send(words)?;
    next_line(master)
}

fn next_line(master: &mut Master) -> Result<String> {
    loop {
        let line = peer::line(master)?;
        if !line.is_empty() {
            return Ok(line);
        }
    }
}

fn introduce(
    master: &mut Master,
    services: &Services,
    replication: &ReplicationState,
) -> Result<()> {
    let config = services.state.config.read().clone();
    let options = &config.replication;
    let (user, password) = match &replication.master.password {
        _ if !options.password.is_empty() => (&options.user, options.password.clone()),
        Password::None => (&replication.master.user, String::new()),
        Password::Clear(password) => (&replication.master.user, password.clone()),
        Password::Sealed(sealed) => {
            let lost = || {
                Halt::Lost("no running server knows the master's password: set `masterauth`".into())
            };
            (
                &replication.master.user,
                services.state.replica.keyring.open(sealed).ok_or_else(lost)?,
            )
        }
    };
    if !password.is_empty() {
        let words = Vec::from_iter(["AUTH", user, &password].into_iter().filter(|w| !w.is_empty()));
        // Only the code is repeated, since a server that does not know AUTH quotes its arguments.
        if let Some(error) = ask(master, &words)?.strip_prefix('-') {
            let code = error.split(' ').next().unwrap_or_default();
            return Err(Halt::Lost(format!("the master refused `masterauth` with {code}")));
        }
    }
    // A master may refuse these. If that matters, it refuses PSYNC too.
    let tls_port = if config.tls.for_master { config.tls.port } else { 0 };
    let port = [options.announced_port, tls_port, config.port].into_iter().find(|port| *port != 0);
    ask(master, &["REPLCONF", "listening-port", &port.unwrap_or(0).to_string()])?;
    if !options.announced_ip.is_empty() {
        ask(master, &["REPLCONF", "ip-address", &options.announced_ip])?;
    }
    ask(master, &["REPLCONF", "version", VALKEY_VERSION])?;
    ask(master, &["REPLCONF", "capa", "eof", "capa", "psync2"]).map(drop)
}

/// Replaces all data with the master's snapshot, and stores `position` in the same commit.
fn load(master: &mut Master, fence: &Fence, position: &mut Position) -> Result<()> {
    let set_total = |total| {
        fence.change(move |replication, now| {
            (replication.phase, replication.heard_at) = (Phase::Syncing, now);
            (replication.read_bytes, replication.total_bytes) = (0, total);
            replication.error.clear();
        })
    };
    set_total(0)?;
    let head = next_line(master)?;
    let mark = head.strip_prefix("$EOF:").filter(|mark| mark.len() == MARK_BYTES);
    let len = head.strip_prefix('$').and_then(|len| len.parse::<u64>().ok());
    if mark.is_none() && len.is_none() {
        return Err(Halt::Lost(format!("the master sent {head:?} in place of a snapshot")));
    }
    len.map(set_total).transpose()?;
    tracing::info!("loading the master's snapshot");
    let buffered = master.buffer().len() as u64;
    (master.get_mut().heartbeat, master.get_mut().received) = (Heartbeat::Loading, buffered);

    let Services { state, store, layout, .. } = fence.services;
    let terms = ImportOptions {
        databases: state.config.read().databases,
        replaces: true,
        is_from_master: true,
    };
    let mut file = master.by_ref().take(len.unwrap_or(u64::MAX));
    let import = Import::load(&**store, *layout, terms, &mut file)?;
    let mut end = [0; MARK_BYTES];
    let ends_well = match mark {
        Some(mark) => file.read_exact(&mut end).map(|()| end == mark.as_bytes())?,
        None => file.limit() == 0,
    };
    if !ends_well {
        return Err(Halt::Stuck("the master's snapshot does not end where it was said to".into()));
    }
    let (keys, libraries) = (import.keys, import.libraries());
    position.db = import.stream_db;
    // The fencing token is checked once more in the commit, and until then nothing else changes the
    // data.
    let replication_id = position.replication_id.clone();
    let objection = fence.write(move |txn, replication| {
        replication.objection(txn, &replication_id, (keys, libraries))
    })?;
    if let Some(cause) = objection {
        return Err(Halt::Stuck(format!(
            "keeping the data and not the master's, as {cause}. REPLICAOF NO ONE serves the data, \
             and REPLICAOF host port REPLACE discards it"
        )));
    }
    functions::finish(import, state, true, |txn| match held(txn, fence.fencing_token)? {
        Some(replication) => Ok(ReplicationState {
            position: position.clone(),
            may_replace: false,
            needs_full_sync: false,
            ..replication
        }
        .save(txn)?),
        None => Err(TransferError::Interrupted("the link has changed hands".into())),
    })?;
    state.invalidate(None);
    tracing::info!("loaded {keys} keys from the master");
    Ok(())
}

fn stream(master: &mut Master, fence: &Fence, mut applied: u64) -> Result<Infallible> {
    let (mut parser, mut replay, mut input) =
        (Parser::default(), Replay::default(), BytesMut::new());
    let mut received = applied;
    // A master that sent its snapshot without a length starts the stream only after this.
    master.get_mut().acknowledge(applied)?;
    loop {
        let arrived = master.fill_buf()?;
        if arrived.is_empty() {
            return Err(Halt::Lost("the master closed the connection".into()));
        }
        let count = arrived.len();
        input.extend_from_slice(arrived);
        master.consume(count);
        received += count as u64;

        let mut transactions = Vec::new();
        let refusal = loop {
            match parser.next(&mut input).map(|words| words.map(|words| replay.take(words))) {
                Ok(Some(Ok(commands))) => {
                    let end = received - input.len() as u64;
                    transactions.extend(commands.map(|commands| Transaction { commands, end }));
                }
                Ok(Some(Err(cause))) => break Some(cause),
                Ok(None) if input.len() + parser.held_bytes() <= MAX_COMMAND_BYTES => break None,
                Ok(None) => break Some(format!("a command exceeds {MAX_COMMAND_BYTES} bytes")),
                Err(error) => break Some(format!("the stream is malformed: {error}")),
            }
        };
        apply(fence, transactions, |offset| {
            applied = offset;
            master.get_mut().acknowledge(offset)
        })?;
        if let Some(cause) = refusal {
            return Err(Halt::Stuck(format!("after offset {applied}: {cause}")));
        }
    }
}
