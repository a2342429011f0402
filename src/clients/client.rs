//! What other threads can see of a connection, and do to it.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_commands::{ClientView, Command, Labels, Session, numbered_commands};
use rutile_resp::{Protocol, Reply};
use rutile_types::Message;
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use crate::config::OutputLimit;

/// About what the protocol adds to a message.
const FRAMING_BYTES: usize = 48;

/// What a connection is doing, apart from its session.
pub struct Activity {
    pub now_ms: u64,
    pub command: Option<&'static Command>,
    pub queued: Option<usize>,
    pub input_bytes: usize,
    pub output_bytes: usize,
    pub is_blocked: bool,
    /// It waits for the server, and so is not idle.
    pub is_busy: bool,
}

/// Written only by the connection, after every step, and so without a lock.
#[derive(Default)]
struct Shown {
    active_at_ms: AtomicU64,
    /// This and the next are one more than the value, and 0 for none.
    command: AtomicUsize,
    queued: AtomicU64,
    db: AtomicU32,
    subscriptions: [AtomicU32; 3],
    watches: AtomicU64,
    input_bytes: AtomicU64,
    output_bytes: AtomicU64,
    is_resp3: AtomicBool,
    is_blocked: AtomicBool,
    is_busy: AtomicBool,
}

pub struct Client {
    pub id: u64,
    address: SocketAddr,
    local_address: SocketAddr,
    descriptor: i32,
    opened_at_ms: u64,
    pub labels: Mutex<Arc<Labels>>,
    shown: Shown,
    /// Messages, each with the pattern that it matched, if any.
    mail: Mutex<Vec<(Option<Bytes>, Message)>>,
    mail_bytes: AtomicU64,
    /// Since when its output has been at the soft limit.
    pub slow_since_ms: Mutex<Option<u64>>,
    is_killed: AtomicBool,
    /// Wakes the connection. Unlike a `Notify`, a channel is polled without a lock.
    bell: mpsc::Sender<()>,
}

impl Client {
    /// Also returns the bell that rings when there is mail, or when the client is killed.
    pub fn new(
        id: u64,
        stream: &TcpStream,
        now_ms: u64,
    ) -> std::io::Result<(Self, mpsc::Receiver<()>)> {
        let (bell, ringing) = mpsc::channel(1);
        let client = Self {
            id,
            address: stream.peer_addr()?,
            local_address: stream.local_addr()?,
            descriptor: stream.as_raw_fd(),
            opened_at_ms: now_ms,
            labels: Mutex::default(),
            shown: Shown { active_at_ms: now_ms.into(), ..Shown::default() },
            mail: Mutex::default(),
            mail_bytes: AtomicU64::new(0),
            slow_since_ms: Mutex::default(),
            is_killed: AtomicBool::new(false),
            bell,
        };
        Ok((client, ringing))
    }

    pub fn show(&self, session: &Session, activity: &Activity) {
        let shown = &self.shown;
        shown.active_at_ms.store(activity.now_ms, Relaxed);
        shown.command.store(
            activity.command.and_then(Command::number).map_or(0, |id| usize::from(id) + 1),
            Relaxed,
        );
        shown.queued.store(activity.queued.map_or(0, |queued| queued as u64 + 1), Relaxed);
        shown.db.store(session.db, Relaxed);
        for (shown, count) in shown.subscriptions.iter().zip(session.subscriptions.counts) {
            shown.store(count, Relaxed);
        }
        shown.watches.store(session.watch_count() as u64, Relaxed);
        shown.input_bytes.store(activity.input_bytes as u64, Relaxed);
        shown.output_bytes.store(activity.output_bytes as u64, Relaxed);
        shown.is_resp3.store(session.protocol == Protocol::Resp3, Relaxed);
        shown.is_blocked.store(activity.is_blocked, Relaxed);
        shown.is_busy.store(activity.is_busy, Relaxed);
    }

    pub fn view(&self, now_ms: u64) -> ClientView {
        let shown = &self.shown;
        let since = |then_ms| Duration::from_millis(now_ms.saturating_sub(then_ms));
        ClientView {
            id: self.id,
            address: self.address,
            local_address: self.local_address,
            descriptor: self.descriptor,
            age: since(self.opened_at_ms),
            idle: since(shown.active_at_ms.load(Relaxed)),
            labels: self.labels.lock().clone(),
            db: shown.db.load(Relaxed),
            is_resp3: shown.is_resp3.load(Relaxed),
            is_blocked: shown.is_blocked.load(Relaxed),
            subscriptions: shown.subscriptions.each_ref().map(|count| count.load(Relaxed)),
            queued: shown.queued.load(Relaxed).checked_sub(1),
            watches: shown.watches.load(Relaxed),
            input_bytes: shown.input_bytes.load(Relaxed),
            output_bytes: shown.output_bytes.load(Relaxed) + self.mail_bytes.load(Relaxed),
            command: shown.command.load(Relaxed).checked_sub(1).map(|id| numbered_commands()[id]),
        }
    }

    pub fn is_busy(&self) -> bool {
        self.shown.is_busy.load(Relaxed)
    }

    /// Returns whether it was alive.
    pub fn kill(&self) -> bool {
        let was_killed = self.is_killed.swap(true, SeqCst);
        self.ring();
        !was_killed
    }

    pub fn is_killed(&self) -> bool {
        self.is_killed.load(SeqCst)
    }

    fn ring(&self) {
        // This fails only if the bell is ringing already, or the connection has ended.
        let _ = self.bell.try_send(());
    }

    /// Adds a message to the mail, and returns whether there was room for it. After a refusal the
    /// client must be killed, as it has missed a message.
    pub fn post(&self, pattern: Option<&Bytes>, message: &Message, limit: OutputLimit) -> bool {
        let text = pattern.map_or(0, Bytes::len) + message.channel.len() + message.payload.len();
        let (mut mail, bytes) = (self.mail.lock(), (FRAMING_BYTES + text) as u64);
        let waiting = self.mail_bytes.fetch_add(bytes, SeqCst) + bytes;
        if limit.is_hard_reached(waiting + self.shown.output_bytes.load(Relaxed)) {
            return false;
        }
        mail.push((pattern.cloned(), message.clone()));
        self.ring();
        true
    }

    /// Moves the mail to the end of `output`.
    pub fn take_mail(&self, protocol: Protocol, output: &mut Vec<u8>) {
        if self.mail_bytes.load(SeqCst) == 0 {
            return;
        }
        let mail = {
            let mut mail = self.mail.lock();
            self.shown.output_bytes.fetch_add(self.mail_bytes.swap(0, SeqCst), Relaxed);
            std::mem::take(&mut *mail)
        };
        for (pattern, Message { is_sharded, channel, payload }) in mail {
            let push = match pattern {
                Some(pattern) => {
                    vec!["pmessage".into(), pattern.into(), channel.into(), payload.into()]
                }
                None if is_sharded => vec!["smessage".into(), channel.into(), payload.into()],
                None => vec!["message".into(), channel.into(), payload.into()],
            };
            Reply::Pushes(vec![push]).encode(protocol, output);
        }
    }
}
