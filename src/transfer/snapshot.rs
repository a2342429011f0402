//! The reply to SYNC and PSYNC: an RDB file, after its length or between two marks.

use std::io::{self, Seek, Write};
use std::sync::Arc;
use std::time::Duration;

use rutile_commands::SnapshotRequest;
use rutile_data::replication::ReplicationState;
use rutile_data::transfer::{self, Dialect, Scope};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::export::Export;
use crate::master::Replica;
use crate::observe::statistics::Count;
use crate::state::{Counted, Services, random_id};

/// The most snapshots sent at once. Each keeps old versions alive, and takes up to about 100 MB.
const MAX_SNAPSHOTS: u64 = 4;
const QUEUED_PIECES: usize = 4;
const MAX_PIECE_BYTES: usize = 256 << 10;
/// A client that takes nothing for this long is dropped, and lets go of the snapshot.
const STALL_TIME: Duration = Duration::from_secs(60);
/// Until the file starts, empty lines keep the client from timing out.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// For a `replica`, it is the snapshot from which that starts to read the change log. Returns whether all
/// of it has been sent.
pub async fn send(
    socket: &mut (impl AsyncWrite + Unpin),
    services: &Services,
    request: SnapshotRequest,
    replica: Option<Arc<Replica>>,
) -> io::Result<bool> {
    let (services, state) = (services.clone(), &services.state);
    let counted = Counted::new(&state.transfers.snapshots);
    if counted.others >= MAX_SNAPSHOTS {
        return socket
            .write_all(b"-ERR too many snapshots are being sent\r\n")
            .await
            .map(|()| false);
    }
    let timeout_ms = state.config.read().replication.replica.timeout.as_millis() as u64;
    let is_down = services.executor.read(move |txn| {
        Ok(ReplicationState::current(txn)?
            .is_some_and(|replication| !replication.is_up(txn.now_ms(), timeout_ms)))
    });
    // A backup job would take an empty or outdated copy for a good one.
    if is_down.await == Ok(true) {
        let refusal = b"-NOMASTERLINK Can't SYNC while not connected with my master\r\n";
        return socket.write_all(refusal).await.map(|()| false);
    }
    state.statistics.count(Count::FullSyncs, 1);
    let (sender, mut pieces) = mpsc::channel(QUEUED_PIECES);
    let writing = tokio::task::spawn_blocking(move || {
        write(&services, request, replica.as_deref(), &mut Pipe { sender, head: Vec::new() })
    });
    let mut has_started = false;
    loop {
        let piece = match timeout(KEEPALIVE_INTERVAL, pieces.recv()).await {
            Ok(None) => break,
            Ok(Some(Piece::Reply(line))) => line.into_bytes(),
            Ok(Some(Piece::File(piece))) => {
                has_started = true;
                piece
            }
            Err(_) if has_started => continue,
            Err(_) => b"\n".into(),
        };
        timeout(STALL_TIME, async { socket.write_all(&piece).await.and(socket.flush().await) })
            .await??;
        state.statistics.count(Count::ReplicationBytesWritten, piece.len());
    }
    let Err(error) = writing.await? else { return Ok(true) };
    tracing::warn!("cannot send a snapshot: {error}");
    // Once the file has started, its missing end tells the client.
    if !has_started {
        socket.write_all(format!("-ERR {error}\r\n").as_bytes()).await?;
    }
    Ok(false)
}

fn write(
    services: &Services,
    request: SnapshotRequest,
    replica: Option<&Replica>,
    pipe: &mut Pipe,
) -> transfer::Result<()> {
    let permit = || if request.takes_end_mark { services.permit() } else { services.permit_file() };
    let (mut export, history, offset) = match replica {
        None => (Export::begin(&*services.store, services.layout, &permit)?, random_id(), 0),
        Some(replica) => {
            let (snapshot, at) = replica.start(services)?;
            (Export::of_log(snapshot, services.layout, &permit), at.history.to_string(), at.offset)
        }
    };
    if request.is_psync {
        pipe.send(Piece::Reply(format!("+FULLRESYNC {history} {offset}\r\n")))?;
    }
    export.compresses = services.state.config.read().snapshots.compresses;
    if request.reads_valkey_files {
        export.dialect = Dialect::Valkey;
    }
    let scope = match request {
        SnapshotRequest { only_functions: true, .. } => Scope::Functions,
        SnapshotRequest { may_read_users: true, .. } => Scope::All,
        _ => Scope::AllButUsers,
    };
    if request.takes_end_mark {
        let mark = random_id();
        pipe.head = format!("$EOF:{mark}\r\n").into_bytes();
        export.write(scope, pipe, &mut |_| {})?;
        return Ok(pipe.write_all(mark.as_bytes())?);
    }
    let config = services.state.config.read().clone();
    crate::folder::create(&config)?;
    let mut file = tempfile::tempfile_in(config.dir)?;
    export.write(scope, &mut file, &mut |_| {})?;
    drop(export);
    pipe.write_all(format!("${}\r\n", file.stream_position()?).as_bytes())?;
    file.rewind()?;
    io::copy(&mut io::BufReader::with_capacity(MAX_PIECE_BYTES, file), pipe)?;
    Ok(())
}

enum Piece {
    Reply(String),
    File(Vec<u8>),
}

struct Pipe {
    sender: mpsc::Sender<Piece>,
    /// It is held back until the file's first bytes, which may take long, so that keepalives go on.
    head: Vec<u8>,
}

impl Pipe {
    fn send(&self, piece: Piece) -> io::Result<()> {
        self.sender.blocking_send(piece).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(MAX_PIECE_BYTES)];
        let head = std::mem::take(&mut self.head);
        self.send(Piece::File([&head, piece].concat()))?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.sender.is_closed() { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(()) }
    }
}
