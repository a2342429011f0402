//! What the store does about tables that it cannot read: it fails those reads, says so once for each
//! table, and goes on.

use rutile_kv::Error;

use crate::Shared;
use crate::tables::{Caching, Damage, EXTENSION};

/// Beyond this, more ranges in one table tell an operator nothing new.
const MAX_LISTED_RANGES: usize = 20;

impl Shared {
    pub fn report_read_failure(&self, damage: &Damage) -> Error {
        self.report_damage(damage);
        let Damage { table, cause, .. } = damage;
        Error::Failed(format!("the store cannot be read: `{table}.{EXTENSION}`: {cause}"))
    }

    /// The log leaves the range out, since it would show parts of users' keys.
    pub fn report_damage(&self, Damage { table, cause, is_lasting, .. }: &Damage) {
        if *is_lasting && self.damaged_tables.lock().insert(*table) {
            tracing::error!(
                "a part of {:?} cannot be read ({cause}). Commands that need it fail, and all \
                 others go on. `rutile check` names the records",
                self.folder.path_of(*table)
            );
        }
    }

    /// Reads every table, for as long as `goes_on` says so, and describes what is wrong.
    pub fn verify_tables(&self, goes_on: &mut dyn FnMut() -> bool) -> Vec<String> {
        let (point, mut problems) = (self.published.load_full(), Vec::new());
        let parts = || point.layers.runs.iter().flat_map(|run| &run.parts);
        let tables: std::collections::BTreeMap<_, _> =
            parts().map(|part| (part.table.info.id, &part.table)).collect();
        for (id, table) in tables.into_iter().take_while(|_| goes_on()) {
            if table.matches_checksum().unwrap_or(false) {
                continue;
            }
            let ranges = parts().filter(|part| part.table.info.id == id).flat_map(|part| {
                let first_from = |start: &[u8]| {
                    part.range(start, &part.end, Caching::Uncached).find_map(Result::err)
                };
                std::iter::successors(first_from(&part.start), move |last| {
                    (last.end < part.end).then(|| first_from(&last.end))?
                })
            });
            let before = problems.len();
            problems.extend(ranges.take(MAX_LISTED_RANGES).map(|damage| damage.to_string()));
            if problems.len() == before {
                problems
                    .push(format!("`{id}.{EXTENSION}` is damaged, but its records can be read"));
            }
        }
        problems
    }
}
