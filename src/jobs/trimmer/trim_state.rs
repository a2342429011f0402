//! What one transaction knows of trimming: the options, the stored status, and which pass has its
//! turn. Every step works this out afresh, so a change holds from the moment it is committed.

use std::sync::Arc;

use rutile_data::trimming::{self, Finished, Pass, Status, Threshold};
use rutile_data::{Result, Txn};

use super::schedule::Schedule;
use crate::config::store_wide::StoreWideOptions;
use crate::observe::InfoSection;
use crate::observe::metrics::Page;
use crate::state::State;

/// The pass whose turn it is.
#[derive(Clone, Copy, PartialEq)]
pub struct Task {
    pub pass: Pass,
    pub is_manual: bool,
    pub speed_factor: f64,
}

pub struct TrimState {
    options: Arc<StoreWideOptions>,
    status: Status,
    schedule: Schedule,
    has_limits_to_enforce: bool,
    now_ms: u64,
}

impl TrimState {
    pub fn read(state: &State, txn: &mut Txn) -> Result<Self> {
        let options = state.stored_options.current(txn)?;
        Ok(Self {
            status: Status::read(txn)?,
            schedule: Schedule::of(&options.trimming),
            has_limits_to_enforce: trimming::has_something_to_enforce(
                txn,
                options.trimming.threshold(),
            )?,
            now_ms: txn.now_ms(),
            options,
        })
    }

    pub fn threshold(&self) -> Option<Threshold> {
        self.options.trimming.threshold()
    }

    pub fn round_keys(&self) -> u64 {
        self.options.trimming.round_keys
    }

    /// A scheduled pass waits while a manual one runs.
    pub fn task(&self) -> Option<Task> {
        let task = match (self.status.manual, self.status.scheduled) {
            (Some((pass, speed_factor)), _) => Task { pass, is_manual: true, speed_factor },
            (None, Some(pass)) if self.schedule.is_open(self.now_ms) => {
                Task { pass, is_manual: false, speed_factor: self.options.trimming.speed_factor }
            }
            _ => return None,
        };
        self.has_limits_to_enforce.then_some(task)
    }

    /// Begins a scheduled pass that is due, or drops a manual one with nothing left to enforce.
    /// Returns whether there is a change to save.
    pub fn catch_up(&mut self) -> bool {
        if !self.has_limits_to_enforce {
            return self.status.stop_manual();
        }
        // An end in the future is from before the clock was set back, and would put the next pass
        // off by as much.
        let is_redated = self.status.scheduled_end_ms > Some(self.now_ms);
        if is_redated {
            self.status.scheduled_end_ms = Some(self.now_ms);
        }
        let begins = self.status.scheduled.is_none()
            && self.schedule.is_due(self.now_ms, self.status.scheduled_end_ms);
        if begins {
            self.status.scheduled = Some(Pass::starting(self.now_ms, 0));
        }
        begins || is_redated
    }

    pub fn record(&mut self, task: Task) {
        match task.is_manual {
            true => self.status.manual = Some((task.pass, task.speed_factor)),
            false => self.status.scheduled = Some(task.pass),
        }
    }

    pub fn finish(&mut self, Task { pass, is_manual, .. }: Task, may_reclaim: bool) -> Finished {
        let options = &self.options.trimming;
        let share = pass.trimmed as f64 / pass.mark.examined.max(1) as f64;
        let reclaimed = may_reclaim
            && pass.first_cursor == 0
            && share >= options.reclaim_ratio
            && pass.trimmed >= options.reclaim_sets;
        let finished = Finished { pass, at_ms: self.now_ms, reclaimed };
        (self.status.last, self.status.stopped_cursor) = (Some(finished), None);
        if is_manual {
            self.status.manual = None;
        } else {
            (self.status.scheduled, self.status.scheduled_end_ms) = (None, Some(self.now_ms));
        }
        finished
    }

    pub fn save(&self, txn: &mut Txn) -> Result<()> {
        self.status.write(txn)
    }

    /// How long the current pass has run, or 0 if there is none.
    fn seconds_spent(&self) -> u64 {
        self.task().map_or(0, |task| self.now_ms.saturating_sub(task.pass.started_ms) / 1000)
    }

    pub fn add_metrics(&self, page: &mut Page) {
        let removed = self.task().map_or(0, |task| task.pass.removed);
        let Finished { pass: last, at_ms, .. } = self.status.last.unwrap_or_default();
        for (name, help, value) in [
            ("trim_pass_seconds", "How long the current pass has run.", self.seconds_spent()),
            ("trim_pass_removed_members", "Members that the current pass has removed.", removed),
            ("trim_last_pass_timestamp_seconds", "When the last whole pass ended.", at_ms / 1000),
            ("trim_last_pass_examined_sets", "Sorted sets that it examined.", last.mark.examined),
            ("trim_last_pass_trimmed_sets", "Sorted sets that it trimmed.", last.trimmed),
            ("trim_last_pass_removed_members", "Members that it removed.", last.removed),
        ] {
            page.gauge(name, help, value);
        }
    }

    pub fn info(&self) -> InfoSection {
        let (task, last) = (self.task(), self.status.last.unwrap_or_default());
        let kind =
            task.map_or("NO_TASK", |t| if t.is_manual { "MANUAL_TASK" } else { "CRON_TASK" });
        let current = task.map(|task| task.pass).unwrap_or_default();
        let seconds_between = |start_ms: u64, end_ms: u64| end_ms.saturating_sub(start_ms) / 1000;
        let waiting = self.status.scheduled.map(|pass| pass.mark.cursor);
        let cursor = task.map(|_| current.mark.cursor).or(self.status.stopped_cursor).or(waiting);
        let fields: [(&str, &dyn ToString); _] = [
            ("last_finish_time", &(last.at_ms / 1000)),
            ("last_spend_time", &seconds_between(last.pass.started_ms, last.at_ms)),
            ("last_all_keys_num", &last.pass.mark.examined),
            ("last_del_keys_num", &last.pass.trimmed),
            ("last_del_members_num", &last.pass.removed),
            ("last_compact_zset_db", if last.reclaimed { &"yes" } else { &"no" }),
            ("current_task_type", &kind),
            ("current_task_start_time", &(current.started_ms / 1000)),
            ("current_task_spend_time", &self.seconds_spent()),
            ("current_cursor", &cursor.unwrap_or(0)),
            ("current_all_keys_num", &current.mark.examined),
            ("current_del_keys_num", &current.trimmed),
            ("current_del_members_num", &current.removed),
        ];
        let fields = fields.map(|(name, value)| (name.to_owned(), value.to_string()));
        InfoSection { title: "Zset", fields: fields.into() }
    }
}
