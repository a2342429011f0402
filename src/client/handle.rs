//! What other threads can see of a connection, and do to it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_commands::{ClientAttributes, Command, Session, numbered_commands};
use rutile_data::Message;
use rutile_resp::{Protocol, Reply};
use tokio::sync::mpsc;

use super::{ClientView, Traffic};
use crate::config::OutputLimit;
use crate::net::Wire;

/// About what the protocol adds to a message.
const FRAMING_BYTES: usize = 48;

/// A client with this much unsent gets no more invalidations of single keys. It is told to drop its
/// whole cache once it has caught up.
const MAX_INVALIDATION_BACKLOG: u64 = 16 << 20;

pub enum Push {
    /// A published message, with the pattern that it matched, if any.
    Message(Option<Bytes>, Message),
    /// A line of MONITOR's output.
    Line(Bytes),
    /// For a client-side cache. `None` stands for all keys.
    Invalidation { keys: Option<Vec<Bytes>>, is_redirected: bool },
    /// The client with this id, which was to get the invalidations, has gone.
    BrokenRedirect(u64),
}

/// What a connection is doing, apart from its session.
pub struct Activity {
    pub now_ms: u64,
    pub command: Option<&'static Command>,
    pub queued: Option<usize>,
    pub input_bytes: usize,
    pub output_bytes: usize,
    pub traffic: Traffic,
    pub is_blocked: bool,
    pub is_postponed: bool,
    /// It waits for the server, and so is not idle.
    pub is_busy: bool,
}

/// The connection's state for CLIENT LIST. Only the connection writes it, so it needs no lock.
#[derive(Default)]
struct SharedStatus {
    active_at_ms: AtomicU64,
    /// `command` and `queued` hold their value plus one, or 0 for none.
    command: AtomicUsize,
    queued: AtomicU64,
    db: AtomicU32,
    subscriptions: [AtomicU32; 3],
    watches: AtomicU64,
    input_bytes: AtomicU64,
    output_bytes: AtomicU64,
    traffic: [AtomicU64; 6],
    is_resp3: AtomicBool,
    is_blocked: AtomicBool,
    is_postponed: AtomicBool,
    is_busy: AtomicBool,
}

pub struct Client {
    pub id: u64,
    address: Arc<str>,
    local_address: Arc<str>,
    descriptor: i32,
    opened_at_ms: u64,
    pub attributes: Mutex<Arc<ClientAttributes>>,
    status: SharedStatus,
    pushes: Mutex<Vec<Push>>,
    push_bytes: AtomicU64,
    /// One push that replaces all the invalidations which were skipped because of the backlog.
    deferred: Mutex<Option<Push>>,
    has_deferred: AtomicBool,
    /// Since when its output has been at the soft limit.
    pub slow_since_ms: Mutex<Option<u64>>,
    is_killed: AtomicBool,
    /// Wakes the connection. Unlike a `Notify`, a channel is polled without a lock.
    wake_up: mpsc::Sender<()>,
}

impl Client {
    /// Also returns a receiver that is woken when a push is queued, or when the client is killed.
    pub fn new(id: u64, wire: &Wire, now_ms: u64) -> (Self, mpsc::Receiver<()>) {
        let (wake_up, receiver) = mpsc::channel(1);
        let client = Self {
            id,
            address: wire.address.clone(),
            local_address: wire.local_address.clone(),
            descriptor: wire.descriptor(),
            opened_at_ms: now_ms,
            attributes: Mutex::default(),
            status: SharedStatus { active_at_ms: now_ms.into(), ..SharedStatus::default() },
            pushes: Mutex::default(),
            push_bytes: AtomicU64::new(0),
            deferred: Mutex::default(),
            has_deferred: AtomicBool::new(false),
            slow_since_ms: Mutex::default(),
            is_killed: AtomicBool::new(false),
            wake_up,
        };
        (client, receiver)
    }

    pub fn publish_status(&self, session: &Session, activity: &Activity) {
        let status = &self.status;
        status.active_at_ms.store(activity.now_ms, Relaxed);
        status.command.store(
            activity.command.and_then(Command::number).map_or(0, |id| usize::from(id) + 1),
            Relaxed,
        );
        status.queued.store(activity.queued.map_or(0, |queued| queued as u64 + 1), Relaxed);
        status.db.store(session.db, Relaxed);
        for (status, count) in status.subscriptions.iter().zip(session.subscriptions.counts) {
            status.store(count, Relaxed);
        }
        status.watches.store(session.watch_count() as u64, Relaxed);
        status.input_bytes.store(activity.input_bytes as u64, Relaxed);
        status.output_bytes.store(activity.output_bytes as u64, Relaxed);
        status.is_resp3.store(session.protocol == Protocol::Resp3, Relaxed);
        status.is_blocked.store(activity.is_blocked, Relaxed);
        status.is_postponed.store(activity.is_postponed, Relaxed);
        for (status, count) in status.traffic.iter().zip(activity.traffic.to_array()) {
            status.store(count, Relaxed);
        }
        status.is_busy.store(activity.is_busy, Relaxed);
    }

    pub fn view(&self, now_ms: u64) -> ClientView {
        let status = &self.status;
        let since = |then_ms| Duration::from_millis(now_ms.saturating_sub(then_ms));
        ClientView {
            id: self.id,
            address: self.address.clone(),
            local_address: self.local_address.clone(),
            descriptor: self.descriptor,
            age: since(self.opened_at_ms),
            idle: since(status.active_at_ms.load(Relaxed)),
            attributes: self.attributes.lock().clone(),
            db: status.db.load(Relaxed),
            is_resp3: status.is_resp3.load(Relaxed),
            is_blocked: status.is_blocked.load(Relaxed),
            is_postponed: status.is_postponed.load(Relaxed),
            traffic: Traffic::from_array(
                status.traffic.each_ref().map(|count| count.load(Relaxed)),
            ),
            subscriptions: status.subscriptions.each_ref().map(|count| count.load(Relaxed)),
            queued: status.queued.load(Relaxed).checked_sub(1),
            watches: status.watches.load(Relaxed),
            input_bytes: status.input_bytes.load(Relaxed),
            output_bytes: status.output_bytes.load(Relaxed) + self.push_bytes.load(Relaxed),
            command: status.command.load(Relaxed).checked_sub(1).map(|id| numbered_commands()[id]),
        }
    }

    /// The address that it has connected to, unless that is a Unix socket.
    pub fn local_socket(&self) -> Option<SocketAddr> {
        self.local_address.parse().ok()
    }

    /// Whether it is on this machine.
    pub fn is_local(&self) -> bool {
        let is_loopback = |peer: SocketAddr| peer.ip().to_canonical().is_loopback();
        // What is no IP address is the path of a Unix socket.
        self.address.parse().ok().is_none_or(is_loopback)
    }

    pub fn is_busy(&self) -> bool {
        self.status.is_busy.load(Relaxed)
    }

    /// Returns whether the client was still alive.
    pub fn kill(&self) -> bool {
        let was_killed = self.is_killed.swap(true, SeqCst);
        self.wake();
        !was_killed
    }

    pub fn is_killed(&self) -> bool {
        self.is_killed.load(SeqCst)
    }

    pub fn wake(&self) {
        // This fails only if a wake-up is pending already, or the connection has ended.
        let _ = self.wake_up.try_send(());
    }

    /// Queues a push, and returns whether there was room for it. After a refusal the client must be
    /// killed, as it has missed a message.
    pub fn post(&self, item: Push, limit: OutputLimit) -> bool {
        let (mut pushes, bytes) = (self.pushes.lock(), item.bytes());
        let waiting = self.push_bytes.fetch_add(bytes, SeqCst) + bytes;
        if limit.is_hard_reached(waiting + self.status.output_bytes.load(Relaxed)) {
            return false;
        }
        pushes.push(item);
        self.wake();
        true
    }

    pub fn post_invalidation(&self, item: Push) {
        let backlog = self.push_bytes.load(SeqCst) + self.status.output_bytes.load(Relaxed);
        if backlog + item.bytes() <= MAX_INVALIDATION_BACKLOG {
            let mut pushes = self.pushes.lock();
            self.push_bytes.fetch_add(item.bytes(), SeqCst);
            pushes.push(item);
        } else {
            *self.deferred.lock() = Some(match item {
                Push::Invalidation { is_redirected, .. } => {
                    Push::Invalidation { keys: None, is_redirected }
                }
                other => other,
            });
            self.has_deferred.store(true, SeqCst);
        }
        self.wake();
    }

    /// Encodes the queued pushes at the end of `output`.
    pub fn take_pushes(&self, session: &Session, output: &mut Vec<u8>) {
        if self.has_deferred.load(SeqCst) && (output.len() as u64) < MAX_INVALIDATION_BACKLOG {
            self.has_deferred.store(false, SeqCst);
            self.deferred.lock().take().into_iter().for_each(|item| item.encode(session, output));
        }
        if self.push_bytes.load(SeqCst) == 0 {
            return;
        }
        let pushes = {
            let mut pushes = self.pushes.lock();
            self.status.output_bytes.fetch_add(self.push_bytes.swap(0, SeqCst), Relaxed);
            std::mem::take(&mut *pushes)
        };
        pushes.into_iter().for_each(|item| item.encode(session, output));
    }

    pub fn has_deferred_push(&self) -> bool {
        self.has_deferred.load(SeqCst)
    }
}

impl Push {
    /// About its size when it is sent.
    fn bytes(&self) -> u64 {
        let text = match self {
            Self::Message(pattern, Message { channel, payload, .. }) => {
                pattern.as_ref().map_or(0, Bytes::len) + channel.len() + payload.len()
            }
            Self::Line(line) => line.len(),
            Self::Invalidation { keys, .. } => {
                keys.iter().flatten().map(|key| size_of::<Bytes>() + key.len()).sum()
            }
            Self::BrokenRedirect(_) => 0,
        };
        (FRAMING_BYTES + text) as u64
    }

    fn encode(self, session: &Session, output: &mut Vec<u8>) {
        let has_pushes = session.protocol == Protocol::Resp3;
        let push = match self {
            Self::Line(line) => return Reply::Status(line).encode(session.protocol, output),
            Self::Message(Some(pattern), Message { channel, payload, .. }) => {
                vec!["pmessage".into(), pattern.into(), channel.into(), payload.into()]
            }
            Self::Message(None, Message { is_sharded, channel, payload, .. }) => {
                let kind = if is_sharded { "smessage" } else { "message" };
                vec![kind.into(), channel.into(), payload.into()]
            }
            Self::Invalidation { keys, is_redirected } => {
                let keys = keys.map_or(Reply::Null, Reply::array);
                if has_pushes {
                    vec!["invalidate".into(), keys]
                } else if is_redirected && session.is_in_subscriber_mode() {
                    vec!["message".into(), "__redis__:invalidate".into(), keys]
                } else {
                    return;
                }
            }
            Self::BrokenRedirect(id) if has_pushes => {
                vec!["tracking-redir-broken".into(), id.into()]
            }
            Self::BrokenRedirect(_) => return,
        };
        Reply::Pushes(vec![push]).encode(session.protocol, output);
    }
}
