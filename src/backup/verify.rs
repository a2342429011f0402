//! `rutile restore --verify`: reads every piece, and needs no store.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use rutile_rdb::FileReader;

use super::layout::{ChainId, Commit, SegmentId};
use super::piece::catch_fault;
use super::restore::{Source, conclude};
use super::survey::Survey;
use super::{shown, snapshot};
use crate::Config;
use crate::transfer::rebuild::commands_in;
use crate::transfer::tool::progress_bar;

/// Only this many of the latest flushes are reported.
const MAX_FLUSHES: usize = 20;

#[derive(Default)]
pub struct Findings {
    bytes: u64,
    snapshots: u64,
    commands: u64,
    /// The time and name of each FLUSHALL and FLUSHDB, since those are what a restore is mostly for.
    flushes: VecDeque<(u64, String)>,
}

/// Gives `report` a line for each thing that it finds, and fails if any piece is damaged or missing.
pub fn verify_backups(
    config: &Config,
    place: &str,
    stop: &'static AtomicBool,
    report: &dyn Fn(&str),
) -> Result<()> {
    let failure = || format!("cannot verify {place:?}");
    let (source, mut survey) = Source::open(place, config, stop).with_context(failure)?;
    let Findings { bytes, snapshots, commands, flushes } =
        read_all(&source, &mut survey).with_context(failure)?;
    report(&format!("read {}: {snapshots} snapshots, {commands} commands", HumanBytes(bytes)));
    for (time_ms, name) in flushes {
        let before = shown(time_ms.saturating_sub(1));
        report(&format!("{name} at {}. Just before it: --to {before}", shown(time_ms)));
    }
    conclude(&survey, report)
}

/// Moves each snapshot and segment that cannot be read from the survey's lists to its faults.
pub fn read_all(source: &Source, survey: &mut Survey) -> Result<Findings> {
    let (mut findings, bar) = (Findings::default(), progress_bar("{bytes}/{total_bytes} read")?);
    for chain in &survey.chains {
        findings.bytes += chain.snapshots.iter().map(|it| it.stored_bytes).sum::<u64>();
        findings.bytes += chain.segments.iter().map(|(_, bytes)| bytes).sum::<u64>();
    }
    bar.set_length(findings.bytes);
    let progress = |bytes| source.advance(&bar, bytes);
    for chain in &mut survey.chains {
        for snapshot in std::mem::take(&mut chain.snapshots) {
            let read = snapshot::read(&*source.target, chain.id, snapshot, &progress, |file| {
                let mut reader = FileReader::open(&mut *file)?;
                while reader.item()?.is_some() {}
                ensure!(file.fill_buf()?.is_empty(), "more follows the end of the RDB data");
                Ok(())
            });
            match catch_fault(read)? {
                Ok(()) => chain.snapshots.push(snapshot),
                Err(fault) => chain.faults.push(fault),
            }
        }
        findings.snapshots += chain.snapshots.len() as u64;
        let mut offset = 0;
        for (segment, bytes) in std::mem::take(&mut chain.segments) {
            match catch_fault(findings.read_segment(source, chain.id, segment, &mut offset))? {
                Ok(()) => chain.segments.push((segment, bytes)),
                Err(fault) => chain.faults.push(fault),
            }
            progress(bytes)?;
        }
    }
    Ok(findings)
}

impl Findings {
    /// `offset` is where the commits end that have been counted, as segments may overlap.
    fn read_segment(
        &mut self,
        source: &Source,
        chain: ChainId,
        segment: SegmentId,
        offset: &mut u64,
    ) -> Result<()> {
        for commit in Commit::read_all(&*source.target, chain, segment)? {
            if commit.end <= *offset {
                continue;
            }
            *offset = commit.end;
            for words in commands_in(&commit.commands) {
                let words = words.with_context(|| format!("in {}", chain.segment(segment)))?;
                let name = words.first().map_or(&[][..], |name| &name[..]);
                let is = |wanted: &str| name.eq_ignore_ascii_case(wanted.as_bytes());
                self.commands += u64::from(!is("select") && !is("ping"));
                if let Some(flush) = ["FLUSHALL", "FLUSHDB"].into_iter().find(|flush| is(flush)) {
                    self.flushes.push_back((commit.time_ms, flush.into()));
                    self.flushes.drain(..self.flushes.len().saturating_sub(MAX_FLUSHES));
                }
            }
        }
        Ok(())
    }
}
