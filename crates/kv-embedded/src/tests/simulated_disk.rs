//! A disk that remembers what has been synced, and can show what a crash at any moment might leave.
//!
//! It writes through to a real folder, from which the store reads. A power cut keeps any subset of the
//! unsynced sectors and of the unsynced changes to names, so it loses, tears and reorders them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use parking_lot::{Mutex, MutexGuard};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

use super::{Image, restore};
use crate::files::{Files, RealFiles, WritableFile};

const SECTOR_BYTES: usize = 512;

#[derive(Clone)]
enum Write {
    At(usize, Vec<u8>),
    Clear,
}

#[derive(Clone, Default)]
struct Inode {
    synced: Vec<u8>,
    unsynced: Vec<Write>,
}

impl Inode {
    /// The contents, with those of the unsynced sectors that `keeps` chooses.
    fn contents(&self, keeps: &mut impl FnMut() -> bool) -> Vec<u8> {
        let mut contents = self.synced.clone();
        for write in &self.unsynced {
            let Write::At(start, bytes) = write else {
                contents.truncate(if keeps() { 0 } else { usize::MAX });
                continue;
            };
            let (mut at, end) = (*start, start + bytes.len());
            while at < end {
                let next = (at + 1).next_multiple_of(SECTOR_BYTES).min(end);
                if keeps() {
                    contents.resize(contents.len().max(next), 0);
                    contents[at..next].copy_from_slice(&bytes[at - start..next - start]);
                }
                at = next;
            }
        }
        contents
    }
}

/// Takes a name away, gives one to an inode, or does both at once.
#[derive(Clone)]
struct Naming {
    from: Option<PathBuf>,
    to: Option<(PathBuf, usize)>,
}

impl Naming {
    fn apply(&self, names: &mut BTreeMap<PathBuf, usize>) {
        self.from.as_ref().map(|from| names.remove(from));
        names.extend(self.to.clone());
    }

    fn folder(&self) -> &Path {
        self.from.as_ref().or(self.to.as_ref().map(|(to, _)| to)).unwrap().parent().unwrap()
    }
}

/// All that the disk and the operating system hold.
#[derive(Clone, Default)]
pub struct Contents {
    inodes: Vec<Inode>,
    synced_names: BTreeMap<PathBuf, usize>,
    unsynced_names: Vec<Naming>,
}

impl Contents {
    fn names(&self, keeps: &mut impl FnMut() -> bool) -> BTreeMap<PathBuf, usize> {
        let mut names = self.synced_names.clone();
        self.unsynced_names.iter().filter(|_| keeps()).for_each(|naming| naming.apply(&mut names));
        names
    }

    fn image(&self, keeps: &mut impl FnMut() -> bool) -> Image {
        let names = self.names(keeps).into_iter();
        names.map(|(name, inode)| (name, self.inodes[inode].contents(keeps))).collect()
    }

    pub fn after_power_cut(&self, rng: &mut SmallRng) -> Self {
        let kept = *[0.0, 0.5, 0.9, 0.99].choose(rng).unwrap();
        let mut contents = Self::default();
        for (name, synced) in self.image(&mut || rng.random_bool(kept)) {
            contents.synced_names.insert(name, contents.inodes.len());
            contents.inodes.push(Inode { synced, unsynced: Vec::new() });
        }
        contents
    }
}

/// A sync that the disk skips, which is as if the store had forgotten it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Planted {
    Segment,
    Manifest,
    Table,
    Folder,
}

#[derive(Clone, Copy, Default)]
pub struct Plan {
    /// The crash comes before the operation with this number.
    pub crash_at: u64,
    pub fail_at: Option<u64>,
    pub planted: Option<Planted>,
}

/// The moment of a crash. The store runs on, but nothing that it does after this counts.
pub struct Crash {
    pub contents: Contents,
    /// What [`State::promised`] was then.
    pub promised: [u64; 2],
}

pub struct State {
    contents: Contents,
    plan: Plan,
    operations: u64,
    pub has_failed: bool,
    pub crash: Option<Crash>,
    /// The test's commits that must outlast a kill, and those that must outlast a power cut.
    pub promised: [u64; 2],
}

impl State {
    pub fn crash(&mut self) -> &mut Crash {
        let promised = self.promised;
        self.crash.get_or_insert_with(|| Crash { contents: self.contents.clone(), promised })
    }

    fn operate(&mut self) -> io::Result<()> {
        self.operations += 1;
        if self.operations == self.plan.crash_at {
            self.crash();
        }
        let fails = self.plan.fail_at == Some(self.operations);
        self.has_failed |= fails;
        if fails { Err(io::Error::other("a planned failure")) } else { Ok(()) }
    }
}

#[derive(Clone)]
pub struct SimulatedDisk {
    state: Arc<Mutex<State>>,
    pub dir: Arc<TempDir>,
}

impl SimulatedDisk {
    pub fn mount(contents: Contents, promised: [u64; 2], plan: Plan) -> Self {
        let dir = Arc::new(restore(&contents.image(&mut || true)));
        let state =
            State { contents, plan, operations: 0, has_failed: false, crash: None, promised };
        Self { state: Arc::new(Mutex::new(state)), dir }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    fn name(&self, path: &Path) -> PathBuf {
        path.strip_prefix(self.dir.path()).unwrap().into()
    }
}

impl Files for SimulatedDisk {
    fn open(&self, path: &Path) -> io::Result<Arc<dyn WritableFile>> {
        let (mut state, name) = (self.state(), self.name(path));
        state.operate()?;
        let contents = &mut state.contents;
        let inode = contents.names(&mut || true).get(&name).copied().unwrap_or_else(|| {
            let to = Some((name.clone(), contents.inodes.len()));
            contents.unsynced_names.push(Naming { from: None, to });
            contents.inodes.push(Inode::default());
            contents.inodes.len() - 1
        });
        let skips_sync = match state.plan.planted {
            Some(Planted::Segment) => name.extension().is_some_and(|extension| extension == "log"),
            Some(Planted::Manifest) => name.ends_with("manifest.new"),
            _ => false,
        };
        let real = RealFiles.open(path)?;
        Ok(Arc::new(SimulatedFile { disk: self.clone(), inode, real, skips_sync }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.state();
        state.operate()?;
        fs::rename(from, to)?;
        let (from, to) = (self.name(from), self.name(to));
        let inode = state.contents.names(&mut || true)[&from];
        state.contents.unsynced_names.push(Naming { from: Some(from), to: Some((to, inode)) });
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.state();
        state.operate()?;
        state.contents.unsynced_names.push(Naming { from: Some(self.name(path)), to: None });
        fs::remove_file(path)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        let (mut state, folder) = (self.state(), self.name(path));
        state.operate()?;
        if state.plan.planted != Some(Planted::Folder) {
            let Contents { synced_names, unsynced_names, .. } = &mut state.contents;
            let inside = unsynced_names.extract_if(.., |naming| naming.folder() == folder);
            inside.for_each(|naming| naming.apply(synced_names));
        }
        Ok(())
    }

    fn table_was_written(&self, path: &Path) -> io::Result<()> {
        let (mut state, bytes) = (self.state(), fs::read(path)?);
        state.operate()?;
        let inode = match state.plan.planted {
            Some(Planted::Table) => {
                Inode { synced: Vec::new(), unsynced: vec![Write::At(0, bytes)] }
            }
            _ => Inode { synced: bytes, unsynced: Vec::new() },
        };
        let Contents { inodes, synced_names, unsynced_names } = &mut state.contents;
        // The name may have been that of a table which the last start removed.
        unsynced_names.retain(|naming| naming.from != Some(self.name(path)));
        synced_names.insert(self.name(path), inodes.len());
        inodes.push(inode);
        Ok(())
    }

    fn free_disk_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(u64::MAX)
    }

    fn halt(&self, _: &str) {}
}

struct SimulatedFile {
    disk: SimulatedDisk,
    inode: usize,
    real: Arc<dyn WritableFile>,
    skips_sync: bool,
}

impl WritableFile for SimulatedFile {
    /// One that fails has written half.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut state = self.disk.state();
        let outcome = state.operate();
        let bytes = if outcome.is_ok() { bytes } else { &bytes[..bytes.len() / 2] };
        // The mark is too short to tear.
        if outcome.is_ok() || bytes.len() > 8 {
            let write = Write::At(offset as usize, bytes.into());
            state.contents.inodes[self.inode].unsynced.push(write);
            self.real.write_at(bytes, offset)?;
        }
        outcome
    }

    fn clear(&self) -> io::Result<()> {
        let mut state = self.disk.state();
        state.operate()?;
        state.contents.inodes[self.inode].unsynced.push(Write::Clear);
        self.real.clear()
    }

    /// One that fails writes only some sectors, and forgets the others, as Linux does.
    fn sync(&self) -> io::Result<()> {
        let mut state = self.disk.state();
        let (outcome, mut rng) = (state.operate(), SmallRng::seed_from_u64(state.operations));
        if !self.skips_sync {
            let inode = &mut state.contents.inodes[self.inode];
            inode.synced = inode.contents(&mut || outcome.is_ok() || rng.random());
            inode.unsynced.clear();
        }
        outcome
    }
}
