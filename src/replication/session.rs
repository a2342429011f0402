//! One connection to the master: the handshake, a snapshot if the stream cannot go on from the
//! stored position, and then the stream.

use std::convert::Infallible;
use std::io::{self, BufRead, BufReader, Read, Take};
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use rutile_commands::Replay;
use rutile_data::replication::{Password, Phase, Position, ReplicationState};
use rutile_data::transfer::{Import, ImportOptions, TransferError};
use rutile_resp::Parser;

use super::apply::{Transaction, apply};
use super::fence::{Fence, held};
use super::wire::{Heartbeat, Wire};
use super::{Halt, Result, cluster};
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

pub type Master<'a> = BufReader<Wire<'a>>;

pub fn run(fence: &Fence, replication: &ReplicationState) -> Result<Infallible> {
    // The server that REPLICAOF named may have left the cluster since.
    if replication.cluster.as_ref().is_some_and(|cluster| !cluster.is_in_doubt) {
        return cluster::run(fence, replication, None);
    }
    let address = (&*replication.master.host, replication.master.port);
    let mut connection = connect(fence, replication, address)?;
    if let Some(view) = cluster::detect(&mut connection, address.0)? {
        drop(connection);
        return cluster::run(fence, replication, Some(view));
    }
    let master = &mut connection;
    introduce(master, fence.services)?;
    let mut position = replication.position.clone();
    if psync(master, fence, &mut position, replication.needs_full_sync)? {
        load(master, fence, &mut position)?;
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
    let admit = |words| Replay::admit(words).map(Some);
    stream(master, fence, offset, admit, |batch, committed| apply(fence, batch, committed))
}

/// Asks for the stream from `position` on, and sets that to where it will start. Returns whether a
/// snapshot comes first.
pub fn psync(
    master: &mut Master,
    fence: &Fence,
    position: &mut Position,
    needs_full_sync: bool,
) -> Result<bool> {
    // A master may make a snapshot, and close the connection, without an answer.
    fence.has_cost_snapshot.set(true);
    let resumes = !position.replication_id.is_empty() && !needs_full_sync;
    let reply = match resumes {
        true => {
            ask(master, &["PSYNC", &position.replication_id, &(position.offset + 1).to_string()])?
        }
        false => ask(master, &["PSYNC", "?", "-1"])?,
    };
    fence.has_cost_snapshot.set(reply.starts_with("+FULLRESYNC"));
    let odd = || Halt::Lost(format!("the master answered PSYNC with {reply:?}"));
    match reply.split(' ').collect::<Vec<_>>()[..] {
        ["+CONTINUE"] if resumes => Ok(false),
        // After a failover, the same history goes on under a new id.
        ["+CONTINUE", replication_id] if resumes && replication_id.len() == MARK_BYTES => {
            position.replication_id = replication_id.into();
            Ok(false)
        }
        ["+FULLRESYNC", replication_id, offset] if replication_id.len() == MARK_BYTES => {
            let offset = offset.parse().ok().filter(|offset| *offset <= i64::MAX as u64);
            *position = Position {
                replication_id: replication_id.into(),
                offset: offset.ok_or_else(odd)?,
                db: 0,
            };
            Ok(true)
        }
        _ => Err(odd()),
    }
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

/// Connects, and logs in.
pub fn connect<'a>(
    fence: &'a Fence,
    replication: &ReplicationState,
    address: (&str, u16),
) -> Result<Master<'a>> {
    let mut master = BufReader::with_capacity(READ_BYTES, Wire::connect(fence, address)?);
    log_in(&mut master, fence.services, replication).map(|()| master)
}

pub fn log_in(
    master: &mut Master,
    services: &Services,
    replication: &ReplicationState,
) -> Result<()> {
    let options = &services.state.config.read().replication.clone();
    let (user, password) = match &replication.master.password {
        _ if !options.password.is_empty() => (&options.user, options.password.clone()),
        Password::None => (&replication.master.user, String::new()),
        Password::Clear(password) => (&replication.master.user, password.clone()),
        Password::Sealed(sealed) => {
            let lost = || {
                Halt::Lost("no running server knows the master's password: set `masterauth`".into())
            };
            (&replication.master.user, services.state.keyring.open(sealed).ok_or_else(lost)?)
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
    Ok(())
}

pub fn introduce(master: &mut Master, services: &Services) -> Result<()> {
    let config = services.state.config.read().clone();
    let options = &config.replication;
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

/// Has `read` take the snapshot that follows PSYNC. `set_total` is told its length, if that is known.
pub fn receive_snapshot<T>(
    master: &mut Master,
    set_total: impl FnOnce(u64) -> Result<()>,
    read: impl FnOnce(&mut Take<&mut Master>) -> Result<T>,
) -> Result<T> {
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

    let mut file = master.by_ref().take(len.unwrap_or(u64::MAX));
    let loaded = read(&mut file)?;
    let mut end = [0; MARK_BYTES];
    let ends_well = match mark {
        Some(mark) => file.read_exact(&mut end).map(|()| end == mark.as_bytes())?,
        None => file.limit() == 0,
    };
    if !ends_well {
        return Err(Halt::Stuck("the master's snapshot does not end where it was said to".into()));
    }
    Ok(loaded)
}

/// Stops the following, since a snapshot would discard too much.
pub fn keep_data(cause: &str) -> Halt {
    Halt::Stuck(format!(
        "keeping the data and not the master's, as {cause}. REPLICAOF NO ONE serves the data, \
         and REPLICAOF host port REPLACE discards it"
    ))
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
    let Services { state, store, layout, .. } = fence.services;
    let terms = ImportOptions {
        databases: state.config.read().databases,
        replaces: true,
        is_from_master: true,
    };
    let import = receive_snapshot(master, set_total, |file| {
        Ok(Import::load(&**store, *layout, terms, file)?)
    })?;
    let (keys, libraries) = (import.keys, import.libraries());
    position.db = import.stream_db;
    // The fencing token is checked once more in the commit, and until then nothing else changes the
    // data.
    let replication_id = position.replication_id.clone();
    let objection = fence.write(move |txn, replication| {
        replication.objection(txn, &replication_id, (keys, libraries))
    })?;
    if let Some(cause) = objection {
        return Err(keep_data(&cause));
    }
    functions::finish(import, state, true, |txn| match held(txn, fence.fencing_token)? {
        Some(mut replication) => {
            replication.cluster.take().map(|cluster| cluster.discard(txn)).transpose()?;
            Ok(ReplicationState {
                position: position.clone(),
                may_replace: false,
                needs_full_sync: false,
                ..replication
            }
            .save(txn)?)
        }
        None => Err(TransferError::Interrupted("the link has changed hands".into())),
    })?;
    state.invalidate(None);
    tracing::info!("loaded {keys} keys from the master");
    Ok(())
}

/// Reads the stream from the offset `applied` on. `apply` commits transactions, and reports each new
/// offset to its second argument.
pub fn stream<C>(
    master: &mut Master,
    fence: &Fence,
    mut applied: u64,
    admit: impl Fn(Vec<Bytes>) -> std::result::Result<Option<C>, String>,
    mut apply: impl FnMut(Vec<Transaction<C>>, &mut dyn FnMut(u64) -> io::Result<()>) -> Result<()>,
) -> Result<Infallible> {
    let started = Instant::now();
    let (mut parser, mut replay, mut input) =
        (Parser::default(), Replay::default(), BytesMut::new());
    let mut received = applied;
    // A master that sent its snapshot without a length starts the stream only after this.
    master.get_mut().acknowledge(applied)?;
    loop {
        let arrived = master.fill_buf();
        if started.elapsed() >= STEADY_TIME {
            fence.has_cost_snapshot.set(false);
        }
        let arrived = arrived?;
        if arrived.is_empty() {
            return Err(Halt::Lost("the master closed the connection".into()));
        }
        let count = arrived.len();
        input.extend_from_slice(arrived);
        master.consume(count);
        received += count as u64;

        let mut transactions = Vec::new();
        let refusal = loop {
            match parser
                .next(&mut input)
                .map(|words| words.map(|words| replay.take_with(words, &admit)))
            {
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
        apply(transactions, &mut |offset| {
            applied = offset;
            master.get_mut().acknowledge(offset)
        })?;
        if let Some(cause) = refusal {
            return Err(Halt::Stuck(format!("after offset {applied}: {cause}")));
        }
    }
}
