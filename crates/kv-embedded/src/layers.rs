//! Where records are: in the active memtable, in one that a checkpoint is writing, or in the tables.

use std::io;
use std::sync::Arc;

use parking_lot::MutexGuard;

use crate::commit_state::CommitState;
use crate::files::{adopt_draft, write_draft};
use crate::memtable::Memtable;
use crate::tables::{Manifest, Run, manifest};
use crate::{Sequence, Shared};

/// A view keeps the layers of its own moment and no later ones, so a slow reader holds at most two
/// memtables, however much is written meanwhile.
pub struct Layers {
    pub active: Arc<Memtable>,
    pub frozen: Option<Arc<Memtable>>,
    /// Newest first.
    pub runs: Vec<Arc<Run>>,
}

impl Layers {
    /// Newest first.
    pub fn memtables(&self) -> impl Iterator<Item = &Memtable> {
        [&self.active].into_iter().chain(&self.frozen).map(|memtable| &**memtable)
    }
}

/// The data as of one commit.
pub struct ReadPoint {
    pub sequence: Sequence,
    pub layers: Arc<Layers>,
}

impl Shared {
    /// Lets readers see the commits up to `sequence`, through the current layers.
    pub fn publish(&self, state: &mut CommitState, sequence: Sequence) {
        let point = ReadPoint { sequence, layers: Arc::clone(&state.layers) };
        let replaced = self.published.swap(Arc::new(point));
        state.mark_published(sequence, &replaced);
    }

    pub fn replace_layers(&self, state: &mut MutexGuard<CommitState>, layers: Layers) {
        let replaced = std::mem::replace(&mut state.layers, Arc::new(layers));
        state.retired_layers.push(replaced);
        let sequence = state.last_published;
        self.publish(state, sequence);
        self.memtable_changed.notify_all();
    }

    /// Frees the layers that no view uses any more, and returns whether any are left. That can take
    /// milliseconds and delete files, which is why it is not left to the last reader.
    pub fn free_retired_layers(&self) -> bool {
        let mut state = self.state.lock();
        let unused = state.retired_layers.extract_if(.., |layers| Arc::strong_count(layers) == 1);
        let (unused, has_more) = (Vec::from_iter(unused), !state.retired_layers.is_empty());
        drop(state);
        drop(unused);
        has_more
    }

    /// Changes the manifest durably, and then what views read. After an error nothing has changed.
    pub fn change_manifest(&self, change: impl FnOnce(&mut Manifest)) -> io::Result<()> {
        let mut current = self.manifest.lock();
        if self.state.lock().has_failed {
            return Err(io::Error::other("the store has failed"));
        }
        let mut new = current.clone();
        change(&mut new);
        new.runs.retain(|run| !run.parts.is_empty());
        let (files, path) = (&*self.folder.files, self.folder.path.join(manifest::FILE));
        let draft = write_draft(files, &path, &new.encode())?;
        // From here a crash may leave either manifest, so the tables of both must stay.
        let listed = new.tables();
        listed.values().for_each(|table| table.set_obsolete(false));
        adopt_draft(files, &draft, &path)
            .inspect_err(|error| self.halt(&format!("the manifest cannot be replaced: {error}")))?;
        for (id, table) in current.tables() {
            table.set_obsolete(!listed.contains_key(&id));
        }
        self.note_size(&new);

        let mut state = self.state.lock();
        let active = Arc::clone(&state.layers.active);
        let frozen = state.layers.frozen.clone().filter(|_| new.sequence < active.start);
        self.replace_layers(&mut state, Layers { active, frozen, runs: new.runs.clone() });
        drop(state);
        *current = new;
        Ok(())
    }
}
