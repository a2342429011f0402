//! `rutile restore`, and its `--list`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{HumanBytes, ProgressBar};

use super::layout::Commit;
use super::piece::catch_fault;
use super::survey::{Plan, Survey};
use super::target::{self, Target};
use super::{shown, snapshot, verify};
use crate::Config;
use crate::transfer::rebuild::{self, Rebuild};
use crate::transfer::tool::progress_bar;

/// A target that a tool reads.
pub struct Source {
    pub target: Box<dyn Target>,
    pub stop: &'static AtomicBool,
}

impl Source {
    pub fn open(place: &str, config: &Config, stop: &'static AtomicBool) -> Result<(Self, Survey)> {
        let is_stopped = Arc::new(|| stop.load(Relaxed));
        let target = target::open(place, |path| PathBuf::from(path), config, is_stopped)?;
        let survey = Survey::take(&*target)?;
        Ok((Self { target, stop }, survey))
    }

    /// Moves the bar on, unless a signal has come.
    pub fn advance(&self, bar: &ProgressBar, bytes: u64) -> Result<()> {
        ensure!(!self.stop.load(Relaxed), "stopped by a signal");
        bar.inc(bytes);
        Ok(())
    }
}

/// The argument of `--to`, as Unix milliseconds. A time without a zone is refused, since a guess
/// could be hours off.
pub fn parse_moment(text: &str) -> Result<u64> {
    let seconds =
        text.parse::<f64>().ok().filter(|_| text.starts_with(|c: char| c.is_ascii_digit()));
    let ms = match seconds {
        Some(seconds) => Some((seconds * 1e6).round() as u64 / 1000),
        None => {
            text.parse::<jiff::Timestamp>().ok().and_then(|at| at.as_millisecond().try_into().ok())
        }
    };
    ms.with_context(|| {
        format!(
            "{text:?} is not a time. Write it with its zone, as in 2027-01-15T09:30:00.250Z or \
             2027-01-15T10:30+01:00, or in Unix seconds"
        )
    })
}

/// Rebuilds the database as it was at `moment`, or at the end of the backup, and returns a line about
/// it. That happens whole or not at all. A database that has keys is refused unless it `replaces` them.
pub fn restore(
    config: &Config,
    place: &str,
    moment: Option<u64>,
    replaces: bool,
    stop: &'static AtomicBool,
) -> Result<String> {
    let run = || {
        let (source, mut survey) = Source::open(place, config, stop)?;
        if let Some(plan) = survey.plan(moment) {
            survey.faults().for_each(|fault| tracing::warn!("{fault}, but is not needed"));
            if moment.is_some_and(|moment| survey.is_ambiguous(moment)) {
                tracing::warn!(
                    "the clock was set back, and has shown that moment twice. This is the later one; \
                     for the earlier, restore from a copy of the backups without {} and what follows it",
                    plan.chain.folder()
                );
            }
            match catch_fault(carry_out(config, &source, &plan, moment, replaces))? {
                Ok(summary) => return Ok(summary),
                Err(fault) => {
                    tracing::warn!("{fault}: reading all of the backup for what is whole")
                }
            }
        } else if survey.faults().next().is_none() {
            return Err(refusal(&survey, moment));
        }
        // An older snapshot may lead there too. If not, the moment that is named must really be whole.
        verify::read_all(&source, &mut survey)?;
        let plan = survey.plan(moment).ok_or_else(|| refusal(&survey, moment))?;
        carry_out(config, &source, &plan, moment, replaces)
    };
    run().with_context(|| format!("cannot restore from {place:?}"))
}

fn refusal(survey: &Survey, moment: Option<u64>) -> anyhow::Error {
    let mut lines = vec![match moment {
        Some(moment) => format!("the backup does not have the moment {}", shown(moment)),
        None if survey.faults().next().is_none() => "its first snapshot is not finished".into(),
        None => "the backup is not whole up to its end".into(),
    }];
    lines.extend(survey.faults().map(ToString::to_string));
    let (spans, limit) = (survey.spans(), moment.unwrap_or(u64::MAX));
    let earlier = spans.iter().map(|(_, last)| *last).filter(|last| *last < limit).max();
    let later = spans.iter().map(|(first, _)| *first).filter(|first| *first > limit).min();
    let which = if moment.is_some() { "earlier moment" } else { "moment" };
    lines.extend(earlier.map(|at| format!("the latest {which} that is whole: --to {}", shown(at))));
    lines.extend(
        later.map(|at| format!("the first later moment that is whole: --to {}", shown(at))),
    );
    anyhow!(lines.join("\n"))
}

fn carry_out(
    config: &Config,
    source: &Source,
    plan: &Plan,
    moment: Option<u64>,
    replaces: bool,
) -> Result<String> {
    let at = moment.unwrap_or(plan.until_ms);
    let fill = |rebuild: &mut Rebuild| {
        let bar = progress_bar("{bytes}/{total_bytes} read")?;
        let log_bytes: u64 = plan.segments.iter().map(|(_, bytes)| bytes).sum();
        bar.set_length(plan.snapshot.stored_bytes + log_bytes);
        let progress = |bytes| source.advance(&bar, bytes);
        snapshot::read(&*source.target, plan.chain, plan.snapshot, &progress, |file| {
            rebuild.load_snapshot(file)
        })?;
        let (mut offset, mut settings) = (plan.snapshot.id.offset, None);
        for &(segment, bytes) in &plan.segments {
            let mut commits = Commit::read_all(&*source.target, plan.chain, segment)?;
            commits.retain(|it| it.end > offset && moment.is_none_or(|at| it.time_ms <= at));
            let until_ms = commits.last().map_or(0, |last| last.time_ms);
            rebuild
                .apply(commits.iter().map(|commit| &commit.commands[..]), until_ms)
                .with_context(|| format!("in {}", plan.chain.segment(segment)))?;
            settings = commits.into_iter().filter_map(|it| it.settings).next_back().or(settings);
            offset = segment.to;
            progress(bytes)?;
        }
        settings.map_or(Ok(()), |settings| rebuild.set_settings(&settings))
    };
    let loaded = rebuild::run(config, replaces, source.stop, fill)?;
    Ok(format!(
        "restored {} keys as of {}, and left out {} that have expired by now",
        loaded.keys,
        shown(at),
        loaded.expired_keys
    ))
}

/// Gives `report` a line for each snapshot and for each run of moments that can be restored. It reads
/// little more than the files' names, and fails if any is missing.
pub fn list_backups(
    config: &Config,
    place: &str,
    stop: &'static AtomicBool,
    report: &dyn Fn(&str),
) -> Result<()> {
    let (_, survey) =
        Source::open(place, config, stop).with_context(|| format!("cannot list {place:?}"))?;
    for chain in &survey.chains {
        for snapshot in &chain.snapshots {
            let (time, size) = (shown(snapshot.id.time_ms), HumanBytes(snapshot.stored_bytes));
            report(&format!("snapshot at {time}: {} keys, {size}", snapshot.manifest.keys));
        }
        if chain.awaits_first_snapshot() {
            report(&format!("unfinished snapshot from {}", shown(chain.id.started_ms)));
        }
        let size = HumanBytes(chain.segments.iter().map(|(_, bytes)| bytes).sum());
        report(&format!("log: {} segments, {size}", chain.segments.len()));
    }
    conclude(&survey, report)
}

/// Reports what can be restored, and fails if that is nothing or if any piece is at fault.
pub fn conclude(survey: &Survey, report: &dyn Fn(&str)) -> Result<()> {
    let spans = survey.spans();
    for (first, last) in &spans {
        report(&format!("can restore from {} to {}", shown(*first), shown(*last)));
    }
    survey.faults().for_each(|fault| report(&fault.to_string()));
    match spans.iter().map(|(_, last)| *last).max() {
        None => bail!("no moment can be restored"),
        Some(latest) if survey.faults().next().is_some() => {
            bail!("the backup is damaged. The latest moment that is whole: --to {}", shown(latest))
        }
        Some(_) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_needs_a_zone_or_is_in_unix_seconds() {
        for text in ["2027-01-15T08:00:00.25Z", "2027-01-15 09:00:00.250+01:00", "1800000000.2509"]
        {
            assert_eq!(parse_moment(text).unwrap(), 1_800_000_000_250, "{text}");
        }
        assert_eq!(shown(1_800_000_000_250), "2027-01-15T08:00:00.250Z");
        for text in ["2027-01-15T08:00:00", "2027-01-15", "-5", "inf", "", "1960-01-01T00:00Z"] {
            assert!(parse_moment(text).is_err(), "{text}");
        }
    }
}
