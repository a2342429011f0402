//! Finds the files that hold a Redis's data: an RDB file, or all of its append-only files.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rutile_data::transfer::Header;

use super::compression::decompressed;
use crate::Config;
use crate::config::file;

const MANIFEST_ENDING: &str = ".manifest";
pub const PART_ALONE: &str = "it is only one of Redis's append-only files, and the others hold more of \
    the data. Name their folder, or the manifest in it";

#[derive(Debug)]
pub enum Source {
    Rdb(PathBuf),
    /// In the order in which they are to be read. Each may start as an RDB file.
    Aof {
        files: Vec<PathBuf>,
        has_manifest: bool,
    },
}

impl Source {
    /// What a path on the command line stands for.
    pub fn named(path: &Path, config: &Config) -> Result<Self> {
        let kind = fs::metadata(path).with_context(|| format!("cannot read {path:?}"))?.file_type();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if kind.is_dir() {
            let inner = path.join(&config.snapshots.aof_folder);
            return Self::listed_in(&manifest_in(if inner.is_dir() { &inner } else { path })?);
        }
        // What is read from a pipe cannot be read again.
        if !kind.is_file() {
            return Ok(Self::Rdb(path.into()));
        }
        let name = name.trim_end_matches(".gz").trim_end_matches(".zst");
        ensure!(
            ![".base.rdb", ".base.aof", ".incr.aof"].iter().any(|end| name.ends_with(end)),
            PART_ALONE
        );
        let mut start = BufReader::new(decompressed(File::open(path)?)?);
        let bytes = start.fill_buf()?;
        if name.ends_with(MANIFEST_ENDING) || bytes.starts_with(b"file ") {
            return Self::listed_in(path);
        }
        let has_commands = matches!(bytes, [b'*' | b'#', ..])
            || Header::read(start).is_ok_and(|header| header.is_aof_preamble || header.is_aof_base);
        Ok(if has_commands { Self::single(path) } else { Self::Rdb(path.into()) })
    }

    /// The append-only files that Redis has under these options, if there are any.
    pub fn append_only_files(config: &Config) -> Option<Result<Self>> {
        let (name, folder) =
            (&config.snapshots.aof_name, config.dir.join(&config.snapshots.aof_folder));
        let (manifest, single) =
            (folder.join(format!("{name}{MANIFEST_ENDING}")), config.dir.join(name));
        let has_files = fs::read_dir(&folder).is_ok_and(|mut files| files.next().is_some());
        if manifest.exists() {
            Some(Self::listed_in(&manifest))
        } else if single.exists() {
            Some(Ok(Self::single(&single)))
        } else {
            has_files.then(|| bail!("{folder:?} has files, but {manifest:?} is missing"))
        }
    }

    fn single(path: &Path) -> Self {
        Self::Aof { files: vec![path.into()], has_manifest: false }
    }

    /// Each line of a manifest has names and values in turn, as in `file a.aof seq 1 type i`.
    fn listed_in(manifest: &Path) -> Result<Self> {
        let (mut base, mut later) = (None, Vec::new());
        file::each_line(manifest, |line| {
            let words = rutile_resp::split_line(line).context("unbalanced quotes")?;
            let field = |wanted: &str| {
                let pair = words
                    .as_chunks()
                    .0
                    .iter()
                    .find(|[name, _]| name.eq_ignore_ascii_case(wanted.as_bytes()));
                let [_, value] = pair.with_context(|| format!("it has no `{wanted}`"))?;
                anyhow::Ok(str::from_utf8(value)?)
            };
            let name = field("file")?;
            ensure!(!name.contains('/'), "a file's name is a path");
            let path = manifest.with_file_name(name);
            match field("type")? {
                // A later base file has taken the place of those of this type.
                "h" => return Ok(()),
                "b" => ensure!(base.replace(path.clone()).is_none(), "it names a second base file"),
                "i" => later.push(path.clone()),
                other => bail!("the type {other:?} is unknown"),
            }
            ensure!(path.is_file(), "{path:?} is missing");
            Ok(())
        })?;
        let files: Vec<_> = base.into_iter().chain(later).collect();
        ensure!(!files.is_empty(), "{manifest:?} names no file");
        Ok(Self::Aof { files, has_manifest: true })
    }

    pub fn files(&self) -> &[PathBuf] {
        match self {
            Self::Rdb(path) => std::slice::from_ref(path),
            Self::Aof { files, .. } => files,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.files()
            .iter()
            .filter_map(|path| fs::metadata(path).ok())
            .map(|found| found.len())
            .sum()
    }
}

fn manifest_in(folder: &Path) -> Result<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        let text = name.to_string_lossy();
        // Redis writes a manifest under this prefix, and then renames it.
        if text.ends_with(MANIFEST_ENDING) && !text.starts_with("temp-") {
            found.push(folder.join(name));
        }
    }
    ensure!(found.len() < 2, "the folder has several manifests: name one of them");
    found.pop().context("the folder has no manifest of append-only files: name a file in it")
}
