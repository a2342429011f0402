//! Loads Redis's append-only files.
//!
//! Their commands can select, flush and swap databases and run scripts, so they cannot be kept to an
//! import's stage. They run on a scratch store in `dir` instead, which is then imported as a snapshot.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use rutile_commands::{Call, Replay, Session};
use rutile_data::transfer::{Header, Import, ImportOptions, Progress, Scope};
use rutile_data::{Layout, Txn};
use rutile_kv::{Clock, Store};
use rutile_kv_embedded::{Embedded, Fsync, Options};
use rutile_resp::{MAX_BULK_BYTES, parse_int};
use tempfile::TempDir;

use super::export::Export;
use super::functions;
use super::load::{Load, permit};
use super::source::PART_ALONE;
use crate::backend::Backend;
use crate::folder;
use crate::state::State;

/// No further command joins a transaction after this much work, which also bounds what it writes.
pub const MAX_BATCH_WORK: u64 = 250_000;
/// The longest line that gives a length or a time.
const MAX_LINE_BYTES: u64 = 4 << 10;
/// The most that one command may take, as for any client.
const MAX_COMMAND_BYTES: usize = 1 << 30;

pub struct Scratch {
    pub state: State,
    pub store: Arc<Embedded>,
    pub layout: Layout,
    /// It comes last, so that the store is closed before its files go.
    _place: TempDir,
}

pub fn stage(
    load: &Load,
    import: &mut Import,
    files: &[PathBuf],
    has_manifest: bool,
) -> Result<()> {
    let scratch = Scratch::create(load, load.state.clock.clone())?;
    let config = load.state.config.read().clone();
    // A file that a failed copy has cut short looks like one that a crash has.
    let may_be_cut = config.snapshots.loads_truncated_aof
        && (!load.is_import || config.is_given("aof-load-truncated"));
    import.hold_during(|| {
        files.iter().enumerate().try_for_each(|(index, path)| {
            let part = Part {
                is_first: index == 0,
                is_alone: !has_manifest,
                may_be_cut: may_be_cut && index + 1 == files.len(),
            };
            scratch.read(load, path, part).with_context(|| format!("in {path:?}"))
        })
    })?;
    scratch.copy_out(load, import, &|_| {})
}

/// A file's place among the append-only files.
#[derive(Clone, Copy)]
struct Part {
    is_first: bool,
    is_alone: bool,
    may_be_cut: bool,
}

impl Scratch {
    pub fn create(load: &Load, clock: Clock) -> Result<Self> {
        let config = load.state.config.read().clone();
        folder::create(&config)?;
        let place = tempfile::Builder::new().prefix(folder::TEMP_PREFIX).tempdir_in(&config.dir);
        let place =
            place.with_context(|| format!("cannot make a scratch store in {:?}", config.dir))?;
        let options =
            Options { dir: place.path().into(), fsync: Fsync::No, ..config.embedded_options() };
        let store = Arc::new(Embedded::open(&options, clock.clone())?);
        let state = State::new(config, clock, &Backend::Embedded(store.clone()));
        Ok(Self { state, layout: Layout::open_or_initialize(&*store)?, store, _place: place })
    }

    /// Nothing else uses the store, so there is no conflict to retry.
    pub fn transact(&self, work: impl FnOnce(&mut Txn) -> Result<()>) -> Result<()> {
        ensure!(!self.store.is_full(), rutile_kv::DISK_IS_FULL);
        let transaction = self.store.begin(&[])?;
        let mut txn = Txn::new(&*transaction, self.layout, Some(0))?;
        work(&mut txn)?;
        if let Some(batch) = txn.finish()? {
            transaction.commit(batch)?;
        }
        Ok(())
    }

    fn read(&self, load: &Load, path: &Path, part: Part) -> Result<()> {
        let taken = Cell::new(0);
        let mut input = load.reader(Load::open(path)?, &taken)?;
        if let Ok(header) = Header::read(input.fill_buf()?) {
            ensure!(part.is_first, "only the first file may start as an RDB file");
            let terms = ImportOptions { replaces: true, is_from_master: true, ..load.terms() };
            let import = Import::load(&*self.store, self.layout, terms, &mut input)?;
            let is_base_alone = part.is_alone && header.is_aof_base && input.fill_buf()?.is_empty();
            ensure!(!is_base_alone, PART_ALONE);
            functions::finish(import, &self.state, true, |_| Ok(()))?;
        }
        let (mut replay, mut session) = (Replay::default(), Session::default());
        // Where the last whole command or transaction ends.
        let mut end = taken.get() - input.buffer().len() as u64;
        let mut is_cut = None;
        while is_cut.is_none() {
            self.transact(|txn| {
                while txn.work() < MAX_BATCH_WORK && is_cut.is_none() {
                    match next_command(&mut input) {
                        Ok(Some(words)) => {
                            let (txn, session) = (&mut *txn, &mut session);
                            self.state
                                .with_context(|context| {
                                    apply(&mut Call { txn, session, context }, &mut replay, words)
                                })
                                .with_context(|| format!("after offset {end}"))?;
                            if !replay.is_in_multi() {
                                end = taken.get() - input.buffer().len() as u64;
                            }
                        }
                        Ok(None) => is_cut = Some(replay.is_in_multi()),
                        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                            is_cut = Some(true)
                        }
                        Err(error) => bail!("after offset {end}: {error}"),
                    }
                }
                Ok(())
            })?;
        }
        if is_cut == Some(true) {
            ensure!(
                part.may_be_cut,
                "after offset {end}: the data ends early. If Redis crashed there and this is the last \
                 file, `--aof-load-truncated yes` loads all before that"
            );
            tracing::warn!(
                "{path:?} ends early: leaving out the unfinished write after offset {end}"
            );
        }
        Ok(())
    }

    pub fn copy_out(
        &self,
        load: &Load,
        import: &mut Import,
        report: &(dyn Fn(Progress) + Sync),
    ) -> Result<()> {
        // A snapshot holds only commits that are durable, and the last may still be on its way.
        self.store.wait_until_durable();
        let (reader, mut writer) = io::pipe()?;
        let (store, layout, stop) = (&*self.store, self.layout, load.stop);
        std::thread::scope(|scope| {
            let writing = scope.spawn(move || {
                let permit = || permit(stop);
                Export::begin(store, layout, &permit)?.write(
                    Scope::All,
                    &mut writer,
                    &mut |progress| report(progress),
                )
            });
            let staged = import.add(BufReader::new(reader));
            let written =
                writing.join().map_err(|_| anyhow!("reading the scratch store failed"))?;
            // Either side's failure makes the other fail too.
            match (staged, written) {
                (Ok(()), Ok(written)) => {
                    import.expired_keys += written.total_keys - written.keys;
                    Ok(())
                }
                (Err(rutile_data::transfer::TransferError::Input(_)) | Ok(_), Err(cause))
                | (Err(cause), _) => Err(cause.into()),
            }
        })
    }
}

pub fn apply(call: &mut Call, replay: &mut Replay, words: Vec<Bytes>) -> Result<()> {
    for command in replay.take(words).map_err(anyhow::Error::msg)?.unwrap_or_default() {
        Replay::run(call, &command)?.map_err(anyhow::Error::msg)?;
        call.txn.charge(1)?;
        call.txn.savepoint();
    }
    Ok(())
}

/// `None` at the end of the file. Lines that start with `#` hold times, and are skipped.
pub fn next_command(input: &mut impl BufRead) -> io::Result<Option<Vec<Bytes>>> {
    while input.fill_buf()?.starts_with(b"#") {
        line(input)?;
    }
    if input.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let (count, mut words, mut bytes) = (length(input, b'*')?, Vec::new(), 0);
    for _ in 0..count {
        let len = length(input, b'$')?;
        bytes += len + size_of::<Bytes>();
        if len > MAX_BULK_BYTES || bytes > MAX_COMMAND_BYTES {
            return Err(io::Error::other("a command is too long"));
        }
        let mut word = Vec::new();
        if input.take(len as u64 + 2).read_to_end(&mut word)? < len + 2 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if word.split_off(len) != b"\r\n" {
            return Err(damaged());
        }
        words.push(word.into());
    }
    if words.is_empty() { Err(damaged()) } else { Ok(Some(words)) }
}

/// Reads a line that is `sign` and a number.
fn length(input: &mut impl BufRead, sign: u8) -> io::Result<usize> {
    if input.fill_buf()?.first().is_some_and(|first| *first != sign) {
        return Err(damaged());
    }
    let line = line(input)?;
    parse_int(line[1..].trim_ascii_end()).and_then(|n| n.try_into().ok()).ok_or_else(damaged)
}

fn line(input: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    match input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64 {
        _ if line.ends_with(b"\n") => Ok(line),
        MAX_LINE_BYTES => Err(damaged()),
        _ => Err(ErrorKind::UnexpectedEof.into()),
    }
}

fn damaged() -> io::Error {
    io::Error::other("the data is damaged: it is not a command")
}
