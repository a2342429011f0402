//! Finds the keys that take the most time and traffic, for HOTKEYS.
//!
//! While a session is active every command leaves a note, as for MONITOR, and the notes are added up
//! here. At other times commands do nothing for it. Each front end counts its own commands, and the
//! one that is asked merges their reports.

mod heaviest;
mod report;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use parking_lot::Mutex;
use rutile_commands::numbered_commands;
use rutile_data::{Note, Noted, slot_of};

use self::heaviest::Heaviest;
pub use self::report::{Cost, Plan, Report};
use crate::cluster::frame::Frame;
use crate::cluster::requests::HOT_KEYS;
use crate::state::State;

/// Each front end reports this many keys for a metric. It is more than can be asked for, since a key
/// may be among the hottest only in the sum.
const REPORTED_KEYS: usize = 256;

/// What one front end has another do.
#[derive(Clone, Copy)]
pub enum Action<'a> {
    Report,
    Start(&'a Plan),
    /// Start, unless there is a session already.
    Join(&'a Plan),
    Stop,
    Reset,
}

impl Action<'_> {
    pub fn words(self) -> Vec<Bytes> {
        let (name, plan) = match self {
            Self::Report => ("report", None),
            Self::Start(plan) => ("start", Some(plan)),
            Self::Join(plan) => ("join", Some(plan)),
            Self::Stop => ("stop", None),
            Self::Reset => ("reset", None),
        };
        let mut encoded = Vec::new();
        plan.inspect(|plan| plan.encode(&mut encoded));
        vec![HOT_KEYS, name.into(), encoded.into()]
    }
}

#[derive(Default)]
pub struct HotKeys {
    /// Whether the session is active, which can thus be checked without a lock.
    is_active: AtomicBool,
    session: Mutex<Option<Session>>,
}

struct Session {
    /// All but its lists of keys.
    totals: Report,
    by_time: Heaviest,
    by_bytes: Heaviest,
    process_ms_at_start: [u64; 2],
}

impl HotKeys {
    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }
}

impl State {
    pub fn count_hot_keys(&self, notes: &[Note]) {
        if !notes.is_empty() && self.hot_keys.is_active() {
            self.with_session(|session| {
                if let Some(session) = session.as_mut().filter(|it| it.totals.is_active) {
                    notes.iter().for_each(|note| session.add(&note.what));
                }
            });
        }
    }

    /// Does this front end's part, and returns its report from just before that.
    pub fn control_hot_keys(&self, action: Action) -> Option<Report> {
        self.with_session(|session| {
            let before = session.as_mut().map(|session| session.report(self.clock.now_ms()));
            match (action, &mut *session) {
                (Action::Start(plan), _) | (Action::Join(plan), None) => {
                    *session = Some(Session::new(plan.clone()));
                }
                (Action::Stop, Some(session)) => session.totals.is_active = false,
                (Action::Reset, _) => *session = None,
                _ => {}
            }
            before
        })
    }

    /// Acts on another front end's [`Action::words`]. The answer is empty if they are not understood.
    pub fn answer_about_hot_keys(&self, action: &[u8], mut plan: Bytes) -> Vec<u8> {
        let plan = Plan::decode(&mut plan);
        let action = match (action, &plan) {
            (b"report", _) => Action::Report,
            (b"start", Some(plan)) => Action::Start(plan),
            (b"join", Some(plan)) => Action::Join(plan),
            (b"stop", _) => Action::Stop,
            (b"reset", _) => Action::Reset,
            _ => return Vec::new(),
        };
        Report::encode(self.control_hot_keys(action).as_ref())
    }

    /// What has a front end that has just connected take part in the active session.
    pub fn hot_keys_invitation(&self) -> Option<Frame> {
        let report = self.control_hot_keys(Action::Report).filter(|report| report.is_active)?;
        Some(Frame::Request { number: 0, words: Action::Join(&report.plan).words() })
    }

    /// Ends the session first if its time is up, and afterwards turns the notes on or off.
    fn with_session<T>(&self, work: impl FnOnce(&mut Option<Session>) -> T) -> T {
        let mut session = self.hot_keys.session.lock();
        if let Some(session) = &mut *session
            && let Some(end_ms) = session.totals.plan.end_ms
            && end_ms <= self.clock.now_ms()
        {
            session.update_times(end_ms);
            session.totals.is_active = false;
        }
        let result = work(&mut session);
        let is_active = session.as_ref().is_some_and(|session| session.totals.is_active);
        let was_active = self.hot_keys.is_active.swap(is_active, Relaxed);
        drop(session);
        if was_active != is_active {
            self.choose_notes();
        }
        result
    }
}

impl Session {
    fn new(plan: Plan) -> Self {
        Self {
            totals: Report { plan, is_active: true, ..Report::default() },
            by_time: Heaviest::default(),
            by_bytes: Heaviest::default(),
            process_ms_at_start: process_ms(),
        }
    }

    /// A command's cost is divided evenly among its keys. A script's goes to the keys that it names.
    fn add(&mut self, note: &Noted) {
        let Noted::Run { command, words, time, reply_bytes, in_script: false, .. } = note else {
            return;
        };
        let bytes = request_bytes(words) + reply_bytes;
        let cost = Cost { nanos: time.as_nanos() as u64, bytes };
        let Report { plan, all, selected, sampled, key_bytes, .. } = &mut self.totals;
        let keys = || numbered_commands()[usize::from(*command)].keys_in(words);
        let is_selected =
            |key: &&Bytes| plan.slots.is_empty() || plan.slots.binary_search(&slot_of(key)).is_ok();
        *all += cost;
        if !keys().any(|key| is_selected(&key)) {
            return;
        }
        *selected += cost;
        if rand::random_range(0..plan.sample_ratio) != 0 {
            return;
        }
        *sampled += cost;
        let count = keys().count() as u64;
        for key in keys().filter(is_selected) {
            if plan.by_time {
                self.by_time.add(key, cost.nanos / count);
            }
            if plan.by_bytes {
                self.by_bytes.add(key, cost.bytes / count);
                *key_bytes += cost.bytes / count;
            }
        }
    }

    fn update_times(&mut self, now_ms: u64) {
        if self.totals.is_active {
            let (now, start) = (process_ms(), self.process_ms_at_start);
            self.totals.process_ms = [0, 1].map(|kind| now[kind].saturating_sub(start[kind]));
            self.totals.duration_ms = now_ms.saturating_sub(self.totals.plan.start_ms);
        }
    }

    fn report(&mut self, now_ms: u64) -> Report {
        self.update_times(now_ms);
        let [by_time, by_bytes] = [&self.by_time, &self.by_bytes].map(|it| it.top(REPORTED_KEYS));
        Report { by_time, by_bytes, ..self.totals.clone() }
    }
}

/// The size of a request on the wire.
fn request_bytes(words: &[Bytes]) -> u64 {
    let header = |number: usize| u64::from(number.max(1).ilog10()) + "*0\r\n".len() as u64;
    let word = |word: &Bytes| header(word.len()) + (word.len() + "\r\n".len()) as u64;
    header(words.len()) + words.iter().map(word).sum::<u64>()
}

/// The process's CPU time so far, in user mode and in the kernel.
fn process_ms() -> [u64; 2] {
    getrusage(UsageWho::RUSAGE_SELF).map_or([0; 2], |usage| {
        [usage.user_time(), usage.system_time()].map(|time| time.num_milliseconds() as u64)
    })
}
