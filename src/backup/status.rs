//! What INFO and the metrics show of the backups.

use parking_lot::Mutex;
use rutile_data::backup::Progress;

use crate::observe::metrics::Page;

#[derive(Clone, Default)]
pub(super) struct Report {
    pub is_on: bool,
    /// This is the front end that writes the backups.
    pub is_writer: bool,
    pub is_taking_snapshot: bool,
    pub progress: Progress,
    pub log_failure: Option<String>,
    pub snapshot_failure: Option<String>,
}

impl Report {
    fn failure(&self) -> Option<&str> {
        self.log_failure.as_deref().or(self.snapshot_failure.as_deref())
    }

    /// How far back the latest moment that can be restored lies, or -1 if there is none.
    fn age_seconds(&self, now_ms: u64) -> i64 {
        match self.progress.restorable_ms {
            0 => -1,
            restorable_ms => (now_ms.saturating_sub(restorable_ms) / 1000) as i64,
        }
    }
}

#[derive(Default)]
pub struct Status(pub(super) Mutex<Report>);

impl Status {
    pub fn info(&self, now_ms: u64) -> Vec<(String, String)> {
        let report = self.0.lock().clone();
        if !report.is_on {
            return vec![("backup_status".into(), "off".into())];
        }
        let failure = report.failure();
        let Progress { restorable_ms, snapshot_ms } = report.progress;
        let status = match (&failure, report.is_writer, restorable_ms) {
            (Some(_), ..) => "err",
            (None, false, _) => "standby",
            (None, true, 0) => "starting",
            (None, true, _) => "ok",
        };
        let fields = [
            ("backup_status", status.into()),
            ("backup_age_seconds", report.age_seconds(now_ms).to_string()),
            ("backup_last_time", (restorable_ms / 1000).to_string()),
            ("backup_last_snapshot_time", (snapshot_ms / 1000).to_string()),
            ("backup_snapshot_in_progress", u8::from(report.is_taking_snapshot).to_string()),
            ("backup_failing", u8::from(failure.is_some()).to_string()),
            ("backup_last_error", failure.unwrap_or_default().replace(['\r', '\n'], " ")),
        ];
        fields.map(|(name, value)| (name.into(), value)).into()
    }

    pub fn add_metrics(&self, page: &mut Page, now_ms: u64) {
        let report = self.0.lock();
        if !report.is_on {
            return;
        }
        page.gauge(
            "backup_age_seconds",
            "The age of the latest moment that can be restored, or -1 if there is none.",
            report.age_seconds(now_ms),
        );
        page.gauge(
            "backup_timestamp_seconds",
            "The latest moment that can be restored, or 0.",
            report.progress.restorable_ms / 1000,
        );
        page.gauge(
            "backup_snapshot_timestamp_seconds",
            "When the newest snapshot in the backup was taken, or 0.",
            report.progress.snapshot_ms / 1000,
        );
        page.gauge(
            "backup_failing",
            "1 while this front end's attempts to back up fail.",
            report.failure().is_some(),
        );
    }
}
