//! The options about snapshots, and about Redis's files in `dir`.

use crate::transfer::Shutdown;

use super::options::{OptionSpec, plain, switch};
use super::values::{Parsed, YES_NO, choice, file_name, name_of, yes_no};

/// A save is due after this many seconds, if there have been this many changes.
#[derive(Clone, Copy, Debug)]
pub struct SaveRule {
    pub seconds: u64,
    pub changes: u64,
}

#[derive(Clone, Debug)]
pub struct SnapshotOptions {
    pub file_name: String,
    pub compresses: bool,
    pub save_rules: Vec<SaveRule>,
    pub on_sigint: Shutdown,
    pub on_sigterm: Shutdown,
    /// `None` unless it is given.
    pub append_only: Option<bool>,
    pub aof_name: String,
    pub aof_folder: String,
    pub loads_truncated_aof: bool,
}

impl Default for SnapshotOptions {
    fn default() -> Self {
        Self {
            file_name: "dump.rdb".into(),
            compresses: true,
            save_rules: Vec::new(),
            on_sigint: Shutdown::default(),
            on_sigterm: Shutdown::default(),
            append_only: None,
            aof_name: "appendonly.aof".into(),
            aof_folder: "appendonlydir".into(),
            loads_truncated_aof: true,
        }
    }
}

fn save_rules(text: &str) -> Parsed<Vec<SaveRule>> {
    let numbers: Result<Vec<u64>, _> = text.split_whitespace().map(str::parse).collect();
    match numbers.as_deref().map(<[u64]>::as_chunks) {
        Ok((pairs, [])) if pairs.iter().all(|[seconds, _]| *seconds > 0) => {
            Ok(pairs.iter().map(|&[seconds, changes]| SaveRule { seconds, changes }).collect())
        }
        _ => Err("Invalid save parameters".into()),
    }
}

/// `now` and `force` change nothing: no replica is waited for, and a signal always stops the server.
fn shutdown(text: &str) -> Parsed<Shutdown> {
    let words = [
        ("default", None),
        ("save", Some(true)),
        ("nosave", Some(false)),
        ("now", None),
        ("force", None),
    ];
    let said: Vec<_> =
        text.split_whitespace().map(|word| choice(word, &words)).collect::<Parsed<_>>()?;
    match (said.contains(&Some(true)), said.contains(&Some(false))) {
        (true, true) => Err("shutdown options SAVE and NOSAVE can't be used simultaneously".into()),
        (saves, skips) => {
            Ok(Shutdown { saves: (saves || skips).then_some(saves), is_forced: true })
        }
    }
}

fn shutdown_name(how: Shutdown) -> String {
    name_of(how.saves, &[("default", None), ("save", Some(true)), ("nosave", Some(false))])
}

pub const OPTIONS: &[OptionSpec] = &[
    plain!("dbfilename", snapshots.file_name, file_name, "The RDB file in `dir` that saves write, and that [a new store loads](migration.md#starting-on-rediss-folder)."),
    switch!("rdbcompression", snapshots.compresses, "Whether RDB files [compress their strings](backups.md#rdb-files) with LZF.").live(),
    OptionSpec::new(
        "save",
        "Pairs of `seconds changes`. [A snapshot is saved](backups.md#on-a-schedule) when both of a pair have been reached, and at a stop. With none there is no schedule.",
        |config| {
            let points = config.snapshots.save_rules.iter();
            Vec::from_iter(points.map(|point| format!("{} {}", point.seconds, point.changes))).join(" ")
        },
        |config, text| save_rules(text).map(|points| config.snapshots.save_rules = points),
    )
    .adding_up()
    .live(),
    OptionSpec::new(
        "shutdown-on-sigint",
        "Whether Ctrl-C saves a snapshot: `save`, `nosave`, or `default` to leave it to `save`.",
        |config| shutdown_name(config.snapshots.on_sigint),
        |config, text| shutdown(text).map(|how| config.snapshots.on_sigint = how),
    )
    .list()
    .live(),
    OptionSpec::new(
        "shutdown-on-sigterm",
        "The same for SIGTERM.",
        |config| shutdown_name(config.snapshots.on_sigterm),
        |config, text| shutdown(text).map(|how| config.snapshots.on_sigterm = how),
    )
    .list()
    .live(),
    OptionSpec::new(
        "appendonly",
        "Given as `yes`, it makes a new store load Redis's append-only files in place of `dbfilename`. Rutile logs every write whatever it says.",
        |config| name_of(config.snapshots.append_only.unwrap_or(true), YES_NO),
        |config, text| yes_no(text).map(|on| config.snapshots.append_only = Some(on)),
    )
    .live(),
    plain!("appendfilename", snapshots.aof_name, file_name, "What the names of Redis's append-only files start with."),
    plain!("appenddirname", snapshots.aof_folder, file_name, "The folder in `dir` that holds them."),
    switch!("aof-load-truncated", snapshots.loads_truncated_aof, "Whether append-only files that end within a command are loaded up to there. `rutile import` does so only if this is given.").live(),
];
