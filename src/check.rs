//! `rutile check`, which opens the store itself.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use rutile_data::{Txn, audit, keyspace};
use rutile_kv::Snapshot;
use rutile_kv_embedded::OpenMode;

use crate::Config;
use crate::backend::Backend;
use crate::transfer::tool::progress_bar;

/// Reads every record of one snapshot, and returns a line about them. The error lists what is wrong.
/// Setting `stop` makes it give up.
pub fn check(config: &Config, stop: &AtomicBool) -> Result<String> {
    let (backend, layout) = Backend::open_existing(config, OpenMode::ReadOnly, stop)?;
    if let Backend::Embedded(store) = &backend {
        let problems = store.verify_tables(&mut || !stop.load(Ordering::Relaxed));
        ensure!(
            problems.is_empty(),
            "the store cannot be read whole; `rutile export --salvage` saves the rest\n{}",
            problems.join("\n")
        );
    }
    let (store, bar) = (backend.store(), progress_bar("{human_pos}/{human_len} keys")?);
    let snapshot: Box<dyn Snapshot> = store.pinned_snapshot()?;
    let read = || {
        let mut txn = Txn::new(&*snapshot, layout, None)?;
        let counts = keyspace::counts(&mut txn).unwrap_or_default();
        bar.set_length(counts.iter().map(|(_, counts)| counts.keys.max(0) as u64).sum());
        audit::check(&mut txn, &mut |keys| {
            bar.set_position(keys);
            !stop.load(Ordering::Relaxed)
        })
    };
    let audit::Report { keys, records, garbage, problem_count, problems } =
        read().context("cannot finish the check")?;
    let unlisted = if problem_count > problems.len() as u64 { "\n..." } else { "" };
    ensure!(
        problem_count == 0,
        "problems found: {problem_count}\n{}{unlisted}",
        problems.join("\n")
    );
    Ok(format!(
        "no problems in {keys} keys and {records} records, of which {garbage} wait to be deleted"
    ))
}
