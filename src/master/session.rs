//! One replica's connection, from PSYNC on: a snapshot unless it can go on from its offset, and then
//! the stream one way and acknowledgements the other.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::BytesMut;
use rutile_commands::{Session, SnapshotRequest};
use rutile_data::change_log::{Position, ReplicaStatus};
use rutile_resp::{Parser, parse_int};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Progress, Replica, retention};
use crate::client::Registration;
use crate::net::Wire;
use crate::observe::statistics::Count;
use crate::state::{Services, random_id};
use crate::transfer::snapshot;

/// The most of the stream that is in memory for one replica.
const PIECE_BYTES: usize = 1 << 20;
/// A replica sends only acknowledgements, which are far shorter.
const MAX_INPUT_BYTES: usize = 4096;
/// Each is a reader of the change log, of which all front ends together may have 256.
const MAX_REPLICAS: usize = 64;

/// Serves the replica until either side gives up.
pub async fn serve(
    wire: Wire,
    services: &Services,
    registration: &mut Registration<'_>,
    session: &Session,
) {
    let (state, master) = (&services.state, &services.state.master);
    let status = ReplicaStatus {
        ip: match (&session.attributes.announced_ip[..], wire.address.parse::<SocketAddr>()) {
            ([], Ok(peer)) => peer.ip().to_canonical().to_string(),
            ([], Err(_unix_socket)) => "localhost".into(),
            (announced, _) => String::from_utf8_lossy(announced).into_owned(),
        },
        port: session.snapshot.listening_port,
        ..ReplicaStatus::default()
    };
    let progress = Progress { status, ..Progress::default() };
    let address = progress.address();
    let (name, client) = (format!("replica {}", random_id()), registration.client.clone());
    let replica = Arc::new(Replica { name, client, progress: progress.into() });
    {
        let mut replicas = master.replicas.lock();
        replicas.push(replica.clone());
        master.has_replicas.store(true, SeqCst);
    }
    let killed = async {
        while !replica.client.is_killed() {
            registration.wake_up.recv().await;
        }
    };
    let link = Link { wire, services, replica: &replica, request: session.snapshot };
    tokio::select! {
        Err(cause) = link.run(&address) => tracing::warn!("lost the replica {address}: {cause:#}"),
        () = killed => {}
        () = state.stopping() => {}
    }
    replica.progress.lock().has_left = true;
    master.has_news.notify_one();
}

struct Link<'a> {
    wire: Wire,
    services: &'a Services,
    replica: &'a Arc<Replica>,
    request: SnapshotRequest,
}

impl Link<'_> {
    async fn run(&self, address: &str) -> Result<Infallible> {
        let (mut wire, master) = (self.wire.clone(), &self.services.state.master);
        if master.replicas.lock().len() > MAX_REPLICAS {
            self.write(b"-ERR this front end has too many replicas\r\n").await?;
            bail!("a front end may have at most {MAX_REPLICAS} replicas");
        }
        let mut acknowledgements = Acknowledgements::default();
        if let Some(at) = self.resume().await? {
            tracing::info!("the replica {address} goes on from offset {}", at.offset);
            let id =
                if self.request.takes_psync2 { format!(" {}", at.history) } else { String::new() };
            self.write(format!("+CONTINUE{id}\r\n").as_bytes()).await?;
        } else {
            tracing::info!("sending a snapshot to the replica {address}");
            let replica = Some(self.replica.clone());
            let is_sent = snapshot::send(&mut wire, self.services, self.request, replica).await?;
            wire.flush().await?;
            ensure!(is_sent, "it could not be sent a snapshot");
            // The replica knows the file's end mark only while nothing follows it.
            if self.request.takes_end_mark {
                let offset = acknowledgements.next(&mut wire, self.patience()).await?;
                self.note_acknowledged(offset);
            }
        }
        {
            let mut progress = self.replica.progress.lock();
            (progress.status.is_online, progress.is_heard) = (true, true);
        }
        master.has_news.notify_one();
        let listen = async {
            loop {
                // A client of SYNC is from before there were acknowledgements.
                let patience = if self.request.is_psync { self.patience() } else { Duration::MAX };
                self.note_acknowledged(acknowledgements.next(&mut wire, patience).await?);
            }
        };
        tokio::select! {
            ended = listen => ended,
            ended = self.stream() => ended,
        }
    }

    fn patience(&self) -> Duration {
        self.services.state.config.read().replication.replica.timeout
    }

    /// The position that PSYNC has asked for, if the log still holds it.
    async fn resume(&self) -> Result<Option<Position>> {
        let Some(at) = self.request.resumes_at else { return Ok(None) };
        let (services, name) = (self.services.clone(), self.replica.name.clone());
        let keeping = move || services.change_log().keep(&name, at, retention(&services.state));
        let resumed = spawn_blocking(keeping).await??.ok();
        let outcome =
            if resumed.is_some() { Count::PartialSyncs } else { Count::RefusedPartialSyncs };
        self.services.state.statistics.count(outcome, 1);
        self.replica.progress.lock().sent = resumed;
        Ok(resumed)
    }

    fn note_acknowledged(&self, offset: u64) {
        let mut progress = self.replica.progress.lock();
        progress.status.acknowledged = progress.status.acknowledged.max(Some(offset));
        progress.is_heard = true;
        self.services.state.master.has_news.notify_one();
    }

    async fn stream(&self) -> Result<Infallible> {
        let mut views = self.services.state.master.view.subscribe();
        let mut sent = self.replica.progress.lock().sent.context("it has no position")?;
        loop {
            views.wait_for(|view| view.log.end > sent.offset).await?;
            let services = self.services.clone();
            let reading = move || services.change_log().read_stream(sent, PIECE_BYTES);
            let piece = spawn_blocking(reading).await???;
            self.write(&piece).await?;
            sent.offset += piece.len() as u64;
            self.replica.progress.lock().sent = Some(sent);
        }
    }

    async fn write(&self, mut bytes: &[u8]) -> Result<()> {
        const STALLED: &str = "it has taken nothing for `repl-timeout`";
        let mut wire = self.wire.clone();
        while !bytes.is_empty() {
            let written = timeout(self.patience(), wire.write(bytes)).await.context(STALLED)??;
            ensure!(written > 0, "it has closed the connection");
            self.services.state.statistics.count(Count::ReplicationBytesWritten, written);
            bytes = &bytes[written..];
        }
        Ok(timeout(self.patience(), wire.flush()).await.context(STALLED)??)
    }
}

/// What a replica sends.
#[derive(Default)]
struct Acknowledgements {
    parser: Parser,
    input: BytesMut,
}

impl Acknowledgements {
    /// The offset in the next REPLCONF ACK. While a replica loads, it sends empty lines instead.
    async fn next(&mut self, wire: &mut Wire, patience: Duration) -> Result<u64> {
        loop {
            while let Some(words) = self.parser.next(&mut self.input)? {
                if let [command, option, offset, ..] = &words[..]
                    && command.eq_ignore_ascii_case(b"replconf")
                    && option.eq_ignore_ascii_case(b"ack")
                    && let Some(offset @ 0..) = parse_int(offset)
                {
                    return Ok(offset as u64);
                }
            }
            let held = self.input.len() + self.parser.held_bytes();
            ensure!(held <= MAX_INPUT_BYTES, "it has sent what is no acknowledgement");
            self.input.reserve(MAX_INPUT_BYTES);
            let read = timeout(patience, wire.read_buf(&mut self.input)).await;
            let read = read.context("it has been silent for `repl-timeout`")??;
            ensure!(read > 0, "it has closed the connection");
        }
    }
}
