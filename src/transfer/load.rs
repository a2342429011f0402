//! Loads Redis's files into a store, whole or not at all.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rutile_data::transfer::{self, Header, Import, ImportChoices, ImportOptions};
use rutile_data::{Layout, Txn};
use rutile_kv::Store;

use super::compression::decompressed;
use super::source::{PART_ALONE, Source};
use super::{aof, functions, snapshot_file};
use crate::state::State;

const READ_BYTES: usize = 1 << 20;

pub struct Load<'a> {
    pub state: &'a State,
    pub store: &'a dyn Store,
    pub layout: Layout,
    /// Whether to replace existing keys. Otherwise a database that has keys is refused.
    pub replaces: bool,
    /// The user has named the files, and so a part of the append-only files is refused even where
    /// Redis would load it.
    pub is_import: bool,
    /// Setting it makes the load give up.
    pub stop: &'a AtomicBool,
    /// It is told how many further bytes of the files have been read.
    pub report: &'a dyn Fn(u64),
}

pub struct Loaded {
    pub keys: u64,
    pub expired_keys: u64,
}

impl<'a> Load<'a> {
    /// Returns once the data is durable. `also` runs in the transaction that switches to it.
    pub fn run(
        &self,
        source: &Source,
        also: impl FnMut(&mut Txn) -> transfer::Result<()>,
    ) -> Result<Loaded> {
        let mut import = self.begin(ImportChoices::default(), &|_| {})?;
        let fingerprint = self.stage(&mut import, source)?;
        self.finish(import, fingerprint, also)
    }

    /// `on_skip` is told of each key that is left out by choice.
    pub(super) fn begin<'i>(
        &self,
        choices: ImportChoices,
        on_skip: &'i dyn Fn(&str),
    ) -> transfer::Result<Import<'i>>
    where
        'a: 'i,
    {
        Import::begin(self.store, self.layout, self.terms(), choices, on_skip)
    }

    /// Loads a source where no client sees it yet. Returns the fingerprint of an RDB file.
    pub(super) fn stage(&self, import: &mut Import, source: &Source) -> Result<Option<Bytes>> {
        match source {
            Source::Rdb(path) => {
                let file = Self::open(path)?;
                let is_file = file.metadata()?.is_file();
                let fingerprint = is_file.then(|| snapshot_file::fingerprint(&file)).transpose()?;
                self.stage_file(import, file).map(|()| fingerprint)
            }
            Source::Aof { files, has_manifest } => {
                aof::stage(self, import, files, *has_manifest).map(|()| None)
            }
        }
    }

    /// A save may afterwards replace the file that has `fingerprint`.
    pub(super) fn finish(
        &self,
        mut import: Import,
        fingerprint: Option<Bytes>,
        mut also: impl FnMut(&mut Txn) -> transfer::Result<()>,
    ) -> Result<Loaded> {
        for name in self.state.config.read().disarming_options() {
            if import.leave_out_option(name) {
                tracing::warn!("leaving out the saved `{name}`, in favour of this server's own");
            }
        }
        let expired_keys = import.expired_keys;
        let keys = functions::finish(import, self.state, self.replaces, |txn| {
            fingerprint.clone().map(|own| snapshot_file::note_as_loaded(txn, own)).transpose()?;
            also(txn)
        })?;
        let loaded = Loaded { keys, expired_keys };
        self.state.counters.loaded_keys.store(loaded.keys, Relaxed);
        self.state.counters.loaded_expired_keys.store(loaded.expired_keys, Relaxed);
        Ok(loaded)
    }

    fn stage_file(&self, import: &mut Import, file: File) -> Result<()> {
        let offset = Cell::new(0);
        let mut input = self.reader(file, &offset)?;
        let is_base = Header::read(input.fill_buf()?).is_ok_and(|header| header.is_aof_base);
        ensure!(!(is_base && self.is_import), PART_ALONE);
        import.add(&mut input)?;
        let end = offset.get() - input.buffer().len() as u64;
        ensure!(
            input.fill_buf()?.is_empty(),
            "at offset {end}: more follows the end of the RDB data"
        );
        Ok(())
    }

    pub(super) fn terms(&self) -> ImportOptions {
        let databases = self.state.config.read().databases;
        ImportOptions { databases, replaces: self.replaces, is_from_master: false }
    }

    /// `offset` counts the bytes that have been taken from the file, after any decompression.
    pub(super) fn reader<'r>(
        &'r self,
        file: File,
        offset: &'r Cell<u64>,
    ) -> io::Result<BufReader<impl Read + use<'r, 'a>>> {
        let file = decompressed(Reported(file, self.report))?;
        Ok(BufReader::with_capacity(READ_BYTES, Watched { file, offset, load: self }))
    }

    pub(super) fn open(path: &Path) -> Result<File> {
        File::open(path).with_context(|| format!("cannot read {path:?}"))
    }
}

pub fn permit(stop: &AtomicBool) -> io::Result<()> {
    if stop.load(Ordering::Relaxed) { Err(io::Error::other("stopped by a signal")) } else { Ok(()) }
}

struct Watched<'r, 'a> {
    file: Box<dyn Read + 'r>,
    offset: &'r Cell<u64>,
    load: &'r Load<'a>,
}

impl Read for Watched<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        permit(self.load.stop)?;
        let count = self.file.read(buffer)?;
        self.offset.set(self.offset.get() + count as u64);
        Ok(count)
    }
}

/// Reports progress in the file's own bytes.
struct Reported<'a>(File, &'a dyn Fn(u64));

impl Read for Reported<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| (self.1)(*count as u64))
    }
}
