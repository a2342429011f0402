//! What INFO and the metrics show of the backups.

use parking_lot::Mutex;
use rutile_data::backup::Progress;

/// The fields of INFO that are metrics too: the field, the metric's name and its description.
pub const METRICS: &[(&str, &str, &str)] = &[
    (
        "backup_age_seconds",
        "backup_age_seconds",
        "How far the latest moment that can be restored lies back, or -1 if there is none.",
    ),
    ("backup_last_time", "backup_timestamp_seconds", "That moment, or 0."),
    (
        "backup_last_snapshot_time",
        "backup_snapshot_timestamp_seconds",
        "When the newest snapshot in the backup was taken, or 0.",
    ),
    ("backup_failing", "backup_failing", "1 while this front end's attempts to back up fail."),
];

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

#[derive(Default)]
pub struct Status(pub(super) Mutex<Report>);

impl Status {
    pub fn info(&self, now_ms: u64) -> Vec<(String, String)> {
        let report = self.0.lock().clone();
        if !report.is_on {
            return vec![("backup_status".into(), "off".into())];
        }
        let failure = report.log_failure.or(report.snapshot_failure);
        let Progress { restorable_ms, snapshot_ms } = report.progress;
        let status = match (&failure, report.is_writer, restorable_ms) {
            (Some(_), ..) => "err",
            (None, false, _) => "standby",
            (None, true, 0) => "starting",
            (None, true, _) => "ok",
        };
        let age = match restorable_ms {
            0 => "-1".into(),
            _ => (now_ms.saturating_sub(restorable_ms) / 1000).to_string(),
        };
        let fields = [
            ("backup_status", status.into()),
            ("backup_age_seconds", age),
            ("backup_last_time", (restorable_ms / 1000).to_string()),
            ("backup_last_snapshot_time", (snapshot_ms / 1000).to_string()),
            ("backup_snapshot_in_progress", u8::from(report.is_taking_snapshot).to_string()),
            ("backup_failing", u8::from(failure.is_some()).to_string()),
            ("backup_last_error", failure.unwrap_or_default().replace(['\r', '\n'], " ")),
        ];
        fields.map(|(name, value)| (name.into(), value)).into()
    }
}
