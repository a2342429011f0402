//! The part of `rutile import`'s command line that is not the server's options.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rutile_data::transfer::ImportChoices;

/// How Redis's files start: an RDB file, commands, a time among commands, and a manifest.
const DATA_STARTS: [&[u8]; 5] = [b"REDIS", b"VALKEY", b"*", b"#TS:", b"file "];
const DATA_EXTENSIONS: [&str; 5] = ["rdb", "aof", "manifest", "gz", "zst"];

#[derive(Default)]
pub struct ImportRequest {
    pub paths: Vec<PathBuf>,
    /// The files take the place of all that the database holds.
    pub replaces: bool,
    pub choices: ImportChoices,
}

impl ImportRequest {
    /// Leaves the config file and the server's options in `args`.
    pub fn take_from(args: &mut Vec<OsString>) -> Result<Self> {
        let mut flag = |name: &str| args.extract_if(.., |arg| arg == name).count() > 0;
        let replaces = flag("--replace");
        let mut choices = ImportChoices {
            merges: flag("--merge"),
            skips_bad_keys: flag("--skip-bad-keys"),
            skips_clashes: flag("--skip-clashes"),
            ..ImportChoices::default()
        };
        ensure!(!(replaces && choices.merges), "`--replace` and `--merge` exclude each other");
        while let Some(pair) = take_value(args, "--map-db") {
            let numbers = pair.split_once(':');
            let numbers = numbers.and_then(|(from, to)| from.parse().ok().zip(to.parse().ok()));
            let (from, to) = numbers
                .with_context(|| format!("`--map-db` takes FROM:TO, as in 0:3, not {pair:?}"))?;
            let is_new = choices.database_map.insert(from, to).is_none();
            ensure!(is_new, "`--map-db` maps database {from} twice");
        }
        let is_option = |arg: &OsString| arg.as_encoded_bytes().starts_with(b"-");
        let mut count = args.iter().position(is_option).unwrap_or(args.len());
        ensure!(count > 0, "`rutile import` needs a file's name first");
        if count > 1 && !holds_data(args[count - 1].as_ref()) {
            count -= 1;
        }
        Ok(Self { paths: args.drain(..count).map(PathBuf::from).collect(), replaces, choices })
    }
}

/// Removes the first `name value` or `name=value`. A missing value is empty.
fn take_value(args: &mut Vec<OsString>, name: &str) -> Option<String> {
    let is_it =
        |arg: &OsString| arg.to_str().is_some_and(|arg| arg.split('=').next() == Some(name));
    let at = args.iter().position(is_it)?;
    let value = match args.remove(at).to_string_lossy().split_once('=') {
        Some((_, value)) => value.into(),
        None if at < args.len() => args.remove(at),
        None => OsString::new(),
    };
    Some(value.to_string_lossy().into_owned())
}

/// Tells one more file to import from the config file that may follow them.
fn holds_data(path: &Path) -> bool {
    let mut start = Vec::new();
    // What is read from a pipe cannot be read again.
    if path.is_file() {
        // If it cannot be read, the attempt to use it says so.
        let _ = File::open(path).and_then(|file| file.take(8).read_to_end(&mut start));
    }
    path.is_dir()
        || DATA_STARTS.iter().any(|data| start.starts_with(data))
        || DATA_EXTENSIONS.iter().any(|data| path.extension().is_some_and(|own| own == *data))
}
