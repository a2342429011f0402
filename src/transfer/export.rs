//! Writes one snapshot of the store as an RDB file, while clients go on.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use rutile_data::keyspace::ChangeReading;
use rutile_data::transfer::{self, Dialect, FileFormat, LostKey, Progress, Result, Scope};
use rutile_data::{Error, Layout, Txn};
use rutile_kv::{Snapshot, Store};

use super::functions;
use crate::folder::TEMP_PREFIX;

const BUFFER_BYTES: usize = 256 << 10;

pub struct Export<'a> {
    snapshot: Box<dyn Snapshot + 'a>,
    layout: Layout,
    /// The change log goes on from it, and may yet prolong what has expired.
    keeps_expired: bool,
    pub dialect: Dialect,
    /// Asked before each write and flush. An error from it ends the export.
    permit: &'a dyn Fn() -> io::Result<()>,
    /// If it is set, a key that cannot be read is given to it and left out.
    pub on_loss: Option<&'a dyn Fn(LostKey)>,
    /// Whether long strings are compressed. It is on at first.
    pub compresses: bool,
}

impl<'a> Export<'a> {
    /// Takes the snapshot.
    pub fn begin(
        store: &'a dyn Store,
        layout: Layout,
        permit: &'a dyn Fn() -> io::Result<()>,
    ) -> Result<Self> {
        let snapshot = store.pinned_snapshot().map_err(Error::from)?;
        Ok(Self {
            snapshot,
            layout,
            keeps_expired: false,
            dialect: Dialect::Redis,
            permit,
            on_loss: None,
            compresses: true,
        })
    }

    /// For a snapshot from which a reader of the change log starts.
    pub fn of_log(
        snapshot: Box<dyn Snapshot + 'a>,
        layout: Layout,
        permit: &'a dyn Fn() -> io::Result<()>,
    ) -> Self {
        Self {
            snapshot,
            layout,
            keeps_expired: true,
            dialect: Dialect::Redis,
            permit,
            on_loss: None,
            compresses: true,
        }
    }

    fn txn(&self) -> Result<Txn<'_>> {
        Ok(Txn::new(&*self.snapshot, self.layout, None)?)
    }

    pub fn activity(&self) -> Result<ChangeReading> {
        Ok(ChangeReading::read(&mut self.txn()?)?)
    }

    pub fn write(
        &self,
        scope: Scope,
        out: &mut dyn Write,
        report: &mut dyn FnMut(Progress),
    ) -> Result<Progress> {
        let mut txn = self.txn()?;
        let libraries = functions::sources(&mut txn)?;
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, CheckedWriter(out, self.permit));
        let mut on_loss = self.on_loss;
        let on_loss = on_loss.as_mut().map(|on_loss| on_loss as &mut dyn FnMut(LostKey));
        let format = FileFormat { dialect: self.dialect, compresses: self.compresses };
        let export = |txn: &mut Txn| {
            transfer::export(txn, scope, format, &libraries, &mut out, report, on_loss)
        };
        if self.keeps_expired { txn.verbatim(export) } else { export(&mut txn) }
    }

    /// `path` keeps what it held until the new file is whole and on disk.
    pub fn write_file(&self, path: &Path, report: &mut dyn FnMut(Progress)) -> Result<Progress> {
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().filter(|_| path.is_file() || !path.exists());
        let folder = folder.ok_or_else(|| io::Error::other("it is not a regular file"))?;
        let mut file =
            tempfile::Builder::new().prefix(TEMP_PREFIX).suffix(".rdb").tempfile_in(folder)?;
        let progress = self.write(Scope::All, file.as_file_mut(), report)?;
        crate::folder::persist(file, &path)?;
        Ok(progress)
    }
}

struct CheckedWriter<'a>(&'a mut dyn Write, &'a dyn Fn() -> io::Result<()>);

impl Write for CheckedWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.1)().and_then(|()| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        (self.1)().and_then(|()| self.0.flush())
    }
}
