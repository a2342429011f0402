//! The reply to SYNC and PSYNC: an RDB file, after its length or between two marks.

use std::io::{self, Seek, Write};
use std::time::Duration;

use rutile_commands::SnapshotRequest;
use rutile_data::replication::ReplicationState;
use rutile_data::transfer::{self, Scope};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::export::Export;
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

pub async fn send(
    socket: &mut (impl AsyncWrite + Unpin),
    services: &Services,
    request: SnapshotRequest,
) -> io::Result<()> {
    let (services, state) = (services.clone(), &services.state);
    let counted = Counted::new(&state.transfers.snapshots);
    if counted.others >= MAX_SNAPSHOTS {
        return socket.write_all(b"-ERR too many snapshots are being sent\r\n").await;
    }
    let timeout_ms = state.config.read().replication.replica.timeout.as_millis() as u64;
    let is_down = services.executor.read(move |txn| {
        Ok(ReplicationState::current(txn)?
            .is_some_and(|replication| !replication.is_up(txn.now_ms(), timeout_ms)))
    });
    // A backup job would take an empty or outdated copy for a good one.
    if is_down.await == Ok(true) {
        let refusal = b"-NOMASTERLINK Can't SYNC while not connected with my master\r\n";
        return socket.write_all(refusal).await;
    }
    if request.is_psync {
        socket.write_all(format!("+FULLRESYNC {} 0\r\n", random_id()).as_bytes()).await?;
    }
    state.statistics.count(Count::FullSyncs, 1);
    let (pipe, mut pieces) = mpsc::channel(QUEUED_PIECES);
    let writing = tokio::task::spawn_blocking(move || write(&services, request, &mut Pipe(pipe)));
    let mut has_started = false;
    loop {
        let piece = match timeout(KEEPALIVE_INTERVAL, pieces.recv()).await {
            Ok(None) => break,
            Ok(Some(piece)) => {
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
    let Err(error) = writing.await? else { return Ok(()) };
    tracing::warn!("cannot send a snapshot: {error}");
    // Once the file has started, its missing end tells the client.
    if has_started {
        Ok(())
    } else {
        socket.write_all(format!("-ERR {error}\r\n").as_bytes()).await
    }
}

fn write(services: &Services, request: SnapshotRequest, pipe: &mut Pipe) -> transfer::Result<()> {
    let permit = || if request.takes_end_mark { services.permit() } else { services.permit_file() };
    let mut export = Export::begin(&*services.store, services.layout, &permit)?;
    export.compresses = services.state.config.read().snapshots.compresses;
    let scope = match request {
        SnapshotRequest { only_functions: true, .. } => Scope::Functions,
        SnapshotRequest { may_read_users: true, .. } => Scope::All,
        _ => Scope::AllButUsers,
    };
    if request.takes_end_mark {
        let mark = random_id();
        pipe.write_all(format!("$EOF:{mark}\r\n").as_bytes())?;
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

struct Pipe(mpsc::Sender<Vec<u8>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(MAX_PIECE_BYTES)];
        self.0.blocking_send(piece.into()).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
