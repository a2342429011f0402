//! One step of a merge: it reads neighbouring runs from a key on, until it has one table's worth.
//! That table goes into the oldest of them, and the range that it covers is cut out of all.
//!
//! The manifest changes after each step. So a merge needs room for one table, gives space back as it
//! goes, and can be dropped at any point.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use rutile_kv::Key;

use crate::tables::{self, Caching, Damage, Manifest, Part, Run, TableFolder, TableWriter};

/// A step that finds mostly dead records ends after reading this many tables' worth.
const MAX_READ_TABLES: u64 = 4;
/// How far ahead a step looks for a table that can stay as it is.
const PARTS_LOOKED_AT: usize = 4;
/// A table under this fraction of the usual size is merged with its neighbours.
const SMALL_FRACTION: u64 = 4;

#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error(transparent)]
    Read(#[from] Box<Damage>),
    #[error(transparent)]
    Write(#[from] io::Error),
}

pub struct Step<'a> {
    /// Neighbours, newest first. There is at least one.
    pub runs: &'a [Arc<Run>],
    pub start: &'a [u8],
    /// The step ends here at the latest.
    pub end: &'a [u8],
    /// No older run is left for a deletion to hide anything in.
    pub drops_deletions: bool,
    pub table_bytes: u64,
}

/// What a step has done, which is not in force until it is applied to the manifest.
pub struct Outcome {
    run_ids: Vec<u64>,
    start: Key,
    /// The oldest run is replaced up to here.
    rewritten_end: Key,
    /// The others have nothing left before here, and the next step starts here.
    pub end: Key,
    output: Option<Part>,
    /// How many records were read, by each part's table and first key.
    taken: HashMap<(u64, Key), u64>,
}

impl Step<'_> {
    pub fn run(&self, folder: &Arc<TableFolder>) -> Result<Outcome, StepError> {
        let untouched = self.untouched_range()?;
        let end = untouched.as_ref().map_or(self.end, |(start, _)| start);
        let counters = RefCell::new(Vec::new());
        let read = |part: &Part| -> tables::Entries<'static> {
            let count = Rc::new(Cell::new((0, 0)));
            counters.borrow_mut().push(((part.table.info.id, part.start.clone()), count.clone()));
            Box::new(part.range(self.start, end, Caching::Uncached).inspect(move |entry| {
                let (records, bytes) = count.get();
                let size = |(key, value): &tables::Entry| {
                    key.len() + value.as_ref().map_or(0, |value| value.len())
                };
                count.set((records + 1, bytes + entry.as_ref().map_or(0, size) as u64));
            }))
        };
        let read_bytes = || counters.borrow().iter().map(|(_, count)| count.get().1).sum::<u64>();

        let (mut writer, mut stopped_at) = (TableWriter::new(folder, false), None);
        for (index, entry) in tables::range(self.runs, (self.start, end), read).enumerate() {
            let (key, value) = entry?;
            let has_read_enough =
                || index % 256 == 255 && read_bytes() >= MAX_READ_TABLES * self.table_bytes;
            if writer.data_bytes() >= self.table_bytes || has_read_enough() {
                stopped_at = Some(Key::from_slice(&key));
                break;
            }
            if value.is_some() || !self.drops_deletions {
                writer.write((key, value))?;
            }
        }
        let (rewritten_end, end) = match (stopped_at, &untouched) {
            (Some(key), _) => (key.clone(), key),
            (None, Some(range)) => range.clone(),
            (None, None) => (self.end.into(), self.end.into()),
        };
        Ok(Outcome {
            run_ids: self.runs.iter().map(|run| run.id).collect(),
            start: self.start.into(),
            rewritten_end,
            end,
            output: writer.finish()?.map(Part::whole),
            taken: counters.take().into_iter().map(|(part, count)| (part, count.get().0)).collect(),
        })
    }

    /// The range of the next tables in the oldest run that this merge would only copy, if they are
    /// near. Data that nobody has changed is then not rewritten.
    fn untouched_range(&self) -> Result<Option<(Key, Key)>, Box<Damage>> {
        let Some((oldest, newer)) = self.runs.split_last() else { return Ok(None) };
        let may_stay = |part: &Part| {
            let info = &part.table.info;
            part.is_whole()
                && (*self.start <= part.start[..] && part.end[..] <= *self.end)
                && !(info.is_fresh || (info.deletions > 0 && self.drops_deletions))
                && info.data_bytes >= self.table_bytes / SMALL_FRACTION
        };
        let parts = oldest.overlapping(self.start, self.end);
        for (index, first) in parts.iter().enumerate().take(PARTS_LOOKED_AT) {
            if !may_stay(first) {
                continue;
            }
            let read = |part: &Part| part.range(&first.start, self.end, Caching::Cached);
            let change = tables::range(newer, (&first.start, self.end), read).next().transpose()?;
            let is_before =
                |part: &Part| change.as_ref().is_none_or(|(key, _)| part.end[..] <= key[..]);
            let staying =
                parts[index..].iter().take_while(|part| may_stay(part) && is_before(part));
            if let Some(last) = staying.last() {
                return Ok(Some((first.start.clone(), last.end.clone())));
            }
        }
        Ok(None)
    }
}

impl Outcome {
    pub fn apply(mut self, manifest: &mut Manifest) {
        let taken = |part: &Part| {
            self.taken.get(&(part.table.info.id, part.start.clone())).copied().unwrap_or(0)
        };
        for run in manifest.runs.iter_mut().filter(|run| self.run_ids.contains(&run.id)) {
            let (end, output) = match self.run_ids.last() == Some(&run.id) {
                true => (&self.rewritten_end, self.output.take()),
                false => (&self.end, None),
            };
            Arc::make_mut(run).replace((&self.start, end), output, taken);
        }
    }
}
