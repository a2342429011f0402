//! Rebuilds a database from a snapshot and the change log after it.
//!
//! As with append-only files, the commands run on a scratch store in `dir`, which is then imported. So
//! the real database changes in one commit, or not at all.

use std::io::{self, BufRead};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use rutile_commands::{Call, Replay, Session};
use rutile_data::transfer::{Import, ImportChoices, ImportOptions, Progress};
use rutile_data::{Txn, change_log};
use rutile_kv::Clock;

use super::aof::{self, MAX_BATCH_WORK, Scratch};
use super::functions;
use super::load::{Load, Loaded, permit};
use super::tool::progress_bar;
use crate::Config;
use crate::backend::Backend;
use crate::state::State;

pub struct Rebuild<'a> {
    load: &'a Load<'a>,
    scratch: &'a Scratch,
    /// The scratch store's. It starts at 0, so that the snapshot keeps the keys that have expired, which
    /// the log may yet prolong. Then it follows the log.
    clock: Clock,
}

/// Has `fill` build the data, and then puts that in the place of the database's.
pub fn run(
    config: &Config,
    replaces: bool,
    stop: &AtomicBool,
    fill: impl FnOnce(&mut Rebuild) -> Result<()>,
) -> Result<Loaded> {
    let (backend, layout) = Backend::open_unless(config, &Clock::system(), stop)?;
    let (state, store) = (State::new(config.clone(), Clock::system(), &backend), backend.store());
    let load = Load {
        state: &state,
        store: &*store,
        layout,
        replaces,
        is_import: true,
        stop,
        report: &|_| {},
    };
    // A database that will refuse the data does so before all the work.
    let mut import = load.begin(ImportChoices::default(), &|_| {})?;
    let clock = Clock::manual(0);
    let scratch = Scratch::create(&load, clock.clone())?;
    import.hold_during(|| fill(&mut Rebuild { load: &load, scratch: &scratch, clock }))?;

    let bar = progress_bar("{human_pos}/{human_len} keys stored")?;
    scratch.copy_out(&load, &mut import, &|Progress { keys, total_keys }| {
        bar.set_length(total_keys);
        bar.set_position(keys);
    })?;
    import.take_settings_as_complete();
    load.finish(import, None, |_| Ok(()))
}

impl Rebuild<'_> {
    pub fn load_snapshot(&mut self, file: &mut dyn BufRead) -> Result<()> {
        let Scratch { state, store, layout, .. } = self.scratch;
        let terms = ImportOptions { replaces: true, ..self.load.terms() };
        let import = Import::load(&**store, *layout, terms, file)?;
        Ok(functions::finish(import, state, true, |_| Ok(())).map(drop)?)
    }

    /// Applies the commands of commits, none of which ran later than `until_ms`.
    pub fn apply<'c>(
        &mut self,
        commits: impl Iterator<Item = &'c [u8]>,
        until_ms: u64,
    ) -> Result<()> {
        // XCLAIM would cut a delivery time back to a clock that is behind.
        self.clock.advance(Duration::from_millis(until_ms.saturating_sub(self.clock.now_ms())));
        let mut commands = commits.flat_map(commands_in).peekable();
        let (mut replay, mut session) = (Replay::default(), Session::default());
        while commands.peek().is_some() {
            self.transact(|txn| {
                while txn.work() < MAX_BATCH_WORK
                    && let Some(words) = commands.next()
                {
                    let (words, session) = (words?, &mut session);
                    self.scratch.state.with_context(|context| {
                        aof::apply(&mut Call { txn, session, context }, &mut replay, words)
                    })?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Takes the users, caps and options of a commit.
    pub fn set_settings(&mut self, settings: &Bytes) -> Result<()> {
        self.transact(|txn| Ok(change_log::restore_settings(txn, settings)?))
    }

    fn transact(&self, work: impl FnOnce(&mut Txn) -> Result<()>) -> Result<()> {
        permit(self.load.stop)?;
        self.scratch.transact(work)
    }
}

/// The commands of a commit, without MULTI and EXEC. Nobody sees the scratch store, so a transaction
/// of any size may be applied a part at a time.
pub fn commands_in(mut commit: &[u8]) -> impl Iterator<Item = io::Result<Vec<Bytes>>> {
    let is_bracket =
        |name: &[u8]| name.eq_ignore_ascii_case(b"multi") || name.eq_ignore_ascii_case(b"exec");
    std::iter::from_fn(move || aof::next_command(&mut commit).transpose())
        .filter(move |words| !matches!(words.as_deref(), Ok([name]) if is_bracket(name)))
}
