//! What commands know of the limit on the data's size: whether they are refused or must wait, and which
//! uses of keys they report. The server's evictor measures the size, and sets all of that here.
//!
//! Between two measurements a front end knows only its own *growth*, the sum of what its commits have
//! added and removed. So each bound here is a value of that sum, and checking one reads no record.

mod access_table;
mod policy;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use rutile_data::{Events, KeyId, WantedTouches};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use self::access_table::Rules;
pub use self::access_table::{AccessTable, Heat};
pub use self::policy::{FrequencyOptions, Order, POLICIES, Policy};
use crate::{Command, Session};

/// No write waits longer for the evictor, which may be stuck.
const MAX_WAIT: Duration = Duration::from_secs(1);
/// As in Redis, these commands look at a key without using it.
const INSPECTIONS: [&str; 8] =
    ["exists", "type", "ttl", "pttl", "expiretime", "pexpiretime", "watch", "memory|usage"];

/// The growth beyond which each thing happens. `i64::MAX` is never.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub wakes_evictor: i64,
    pub delays_writes: i64,
    pub refuses_writes: i64,
}

/// The access table, while the policy needs one.
struct Tracker {
    table: Arc<AccessTable>,
    rules: Rules,
}

#[derive(Default)]
pub struct DataLimit {
    /// While this is false, a command does no more than look at it.
    is_limited: AtomicBool,
    growth: AtomicI64,
    wakes_evictor: AtomicI64,
    delays_writes: AtomicI64,
    refuses_writes: AtomicI64,
    /// Whether there is a `tracker`, which is cheaper to ask.
    is_tracking: AtomicBool,
    tracker: ArcSwapOption<Tracker>,
    /// Notified when the growth has passed its bound, or the options may have changed.
    pub evictor_wanted: Notify,
    bounds_moved: Notify,
}

impl DataLimit {
    pub fn growth(&self) -> i64 {
        self.growth.load(SeqCst)
    }

    /// `None` lifts the limit.
    pub fn set_bounds(&self, bounds: Option<Bounds>) {
        if let Some(bounds) = bounds {
            self.wakes_evictor.store(bounds.wakes_evictor, SeqCst);
            self.delays_writes.store(bounds.delays_writes, SeqCst);
            self.refuses_writes.store(bounds.refuses_writes, SeqCst);
        }
        self.is_limited.store(bounds.is_some(), SeqCst);
        self.bounds_moved.notify_waiters();
    }

    fn is_beyond(&self, bound: &AtomicI64) -> bool {
        self.is_limited.load(SeqCst) && self.growth() > bound.load(SeqCst)
    }

    /// Whether commands that add data are to be refused.
    pub fn is_exceeded(&self) -> bool {
        self.is_beyond(&self.refuses_writes)
    }

    /// Completes once this front end's clients are not too far ahead of its evictor.
    pub(crate) async fn wait_for_room(&self) {
        let mut deadline = None;
        while self.is_beyond(&self.delays_writes) {
            let moved = self.bounds_moved.notified();
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + MAX_WAIT);
            if self.is_beyond(&self.delays_writes) && timeout_at(deadline, moved).await.is_err() {
                return;
            }
        }
    }

    /// Keeps an access table of this size if `order` needs one. It keeps its contents if it can.
    pub fn track(&self, order: Option<Order>, options: FrequencyOptions, bytes: u64, now_ms: u64) {
        let old = self.tracker.load().as_ref().map(|old| Arc::clone(&old.table));
        let tracker = order.filter(|order| order.needs_touches()).map(|order| Tracker {
            table: old
                .filter(|table| table.has_size(bytes))
                .unwrap_or_else(|| Arc::new(AccessTable::new(bytes, now_ms))),
            rules: (order, options),
        });
        self.is_tracking.store(tracker.is_some(), Relaxed);
        self.tracker.store(tracker.map(Arc::new));
    }

    /// The order for which uses of keys are being recorded.
    pub fn tracked_order(&self) -> Option<Order> {
        self.tracker.load().as_ref().map(|tracker| tracker.rules.0)
    }

    /// What this front end knows of a key's use.
    pub fn heat(&self, key: KeyId, now_ms: u64) -> Heat {
        let tracker = self.tracker.load();
        let heat = tracker.as_ref().and_then(|it| it.table.get(key, now_ms, it.rules.1));
        heat.unwrap_or(Heat::UNKNOWN)
    }

    /// How long a key has gone unused: at most since uses began to be recorded, and 0 if they are not.
    pub(crate) fn idle_ms(&self, key: KeyId, now_ms: u64) -> u64 {
        let Some(tracker) = &*self.tracker.load() else { return 0 };
        let heat = tracker.table.get(key, now_ms, tracker.rules.1);
        heat.map_or(now_ms.saturating_sub(tracker.table.since_ms), |heat| heat.idle_ms)
    }

    pub fn forget(&self, keys: &[KeyId]) {
        if let Some(tracker) = &*self.tracker.load() {
            keys.iter().for_each(|key| tracker.table.forget(*key));
        }
    }

    /// What counts as a touch while a client's command runs, or `None` if nothing ever does.
    pub(crate) fn wanted_touches(
        &self,
        command: &Command,
        session: &Session,
    ) -> Option<WantedTouches> {
        let order = self.is_tracking.load(Relaxed).then(|| self.tracked_order())??;
        let changes = order == Order::LeastRecentlyModified;
        let is_inspection =
            INSPECTIONS.contains(&command.name) || command.name.starts_with("object|");
        let is_use = command.name == "touch" || !(is_inspection || session.attributes.no_touch);
        Some(WantedTouches { creations: true, lookups: is_use && !changes, changes })
    }

    /// Hears what a batch has done, once that is final.
    pub fn on_events(&self, events: &Events, now_ms: impl FnOnce() -> u64) {
        if let touches @ [_, ..] = events.touches.as_slice()
            && let Some(tracker) = &*self.tracker.load()
        {
            let now_ms = now_ms();
            touches
                .iter()
                .for_each(|(key, touch)| tracker.table.record(*key, *touch, now_ms, tracker.rules));
        }
        let grown_bytes = events.stats.keys.grown_bytes;
        if grown_bytes != 0 && self.is_limited.load(Relaxed) {
            self.growth.fetch_add(grown_bytes, SeqCst);
            if self.is_beyond(&self.wakes_evictor) {
                self.evictor_wanted.notify_one();
            }
        }
    }
}
