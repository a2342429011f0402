//! Commands for watching one front end: SLOWLOG, LATENCY and MONITOR.

use std::sync::Arc;

use super::help;
use super::prelude::*;
use super::server::ADMIN;
use crate::observe::diagnostics::Spikes;
use rutile_commands::Histogram;
use rutile_commands::command::SessionFn;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

const REPORT: &[&str] = &[tip::VARIES, tip::ALL_NODES, tip::SPECIAL_RESPONSE];

const fn slowlog(name: &'static str, arity: i32, run: SessionFn) -> Command {
    Command::local(name, arity, run).flags(ANYTIME.union(Flags::ADMIN)).pipeline_barrier()
}

const fn latency(name: &'static str, arity: i32, run: SessionFn) -> Command {
    Command::new(name, arity, Handler::Effect(run)).flags(ADMIN).tips(REPORT)
}

const COMMANDS: &[Command] = &[
    Command::new("latency", -2, Handler::Container).about("", "Describes how long commands take."),
    latency("latency|doctor", 2, doctor).about("", "Sums up the spikes in words."),
    latency("latency|graph", 3, graph)
        .about("event", "Draws an event's spikes.")
        .differs("It draws a bar on each line."),
    Command::local("latency|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    latency("latency|histogram", -2, histogram)
        .about("[command [command ...]]", "Counts commands by their microseconds."),
    latency("latency|history", 3, history).about("event", "Lists an event's spikes."),
    latency("latency|latest", 2, latest)
        .about("", "Gives each event's latest and worst spike.")
        .differs("The events are `command`, `fast-command` and `commit`."),
    latency("latency|reset", -2, reset)
        .tips(&[tip::ALL_NODES, tip::SUM])
        .about("[event [event ...]]", "Forgets spikes."),
    Command::local("monitor", 1, monitor)
        .flags(ADMIN)
        .pipeline_barrier()
        .about("", "Sends each command that runs from now on.")
        .differs(
            "It shows one front end's commands, once they are durable, and none that was undone.",
        ),
    Command::new("slowlog", -2, Handler::Container).about("", "Describes slow commands."),
    slowlog("slowlog|get", -2, slowlog_get)
        .tips(&[tip::ALL_NODES, tip::VARIES])
        .about("[count]", "Lists the latest slow commands.")
        .differs("A command's time includes its reads, but not its group's commit. A blocking command is recorded when it starts to wait."),
    Command::local("slowlog|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    slowlog("slowlog|len", 2, |_, context, _| {
        Ok(context.state().diagnostics.slow_log.lock().len().into())
    })
    .tips(&[tip::ALL_NODES, tip::SUM, tip::VARIES])
    .about("", "Counts the slow log's entries."),
    slowlog("slowlog|reset", 2, slowlog_reset)
        .tips(&[tip::ALL_NODES, tip::ALL_SUCCEEDED])
        .about("", "Empties the slow log."),
];

fn monitor(session: &mut Session, _: Context, _: &mut Args) -> Result<Reply> {
    Arc::make_mut(&mut session.attributes).is_monitor = true;
    Ok(Reply::OK)
}

fn slowlog_get(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let count = match args.rest() {
        [] => 10,
        [count] => rutile_resp::parse_int(count)
            .filter(|count| *count >= -1)
            .ok_or(Error::fixed("ERR count should be greater than or equal to -1"))?,
        _ => return Err(Error::subcommand_arity(args.command)),
    };
    let log = context.state().diagnostics.slow_log.lock();
    Ok(Reply::array(log.iter().take(count.try_into().unwrap_or(usize::MAX)).map(|entry| {
        Reply::Array(vec![
            entry.id.into(),
            entry.at_seconds.into(),
            (entry.time.as_micros() as u64).into(),
            Reply::array(entry.words.clone()),
            entry.address.clone().into(),
            entry.name.clone().into(),
        ])
    })))
}

fn slowlog_reset(_: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    context.state().diagnostics.slow_log.lock().clear();
    Ok(Reply::OK)
}

fn of_event<T>(context: Context, event: &[u8], read: impl FnOnce(&Spikes) -> T) -> Option<T> {
    context.state().diagnostics.spikes.lock().get(str::from_utf8(event).ok()?).map(read)
}

fn latest(_: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    Ok(Reply::array(context.state().diagnostics.spikes.lock().iter().filter_map(
        |(event, spikes)| {
            let (second, ms) = *spikes.samples.back()?;
            Some(Reply::Array(vec![
                (*event).into(),
                second.into(),
                ms.into(),
                spikes.worst_ms.into(),
            ]))
        },
    )))
}

fn history(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let samples =
        of_event(context, args.bytes()?, |spikes| spikes.samples.clone()).unwrap_or_default();
    Ok(Reply::array(samples.into_iter().map(|(second, ms)| Reply::array([second, ms]))))
}

fn reset(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let (events, mut all) = (args.rest(), context.state().diagnostics.spikes.lock());
    let is_named = |event: &str| events.is_empty() || events.iter().any(|named| named == event);
    Ok(all.extract_if(.., |event, _| is_named(event)).count().into())
}

fn graph(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    const WIDTH: u64 = 50;
    let (event, now) = (args.bytes()?, context.state().clock.now().as_secs());
    let text = of_event(context, event, |spikes| {
        let bar = |(second, ms): &(u64, u64)| {
            let bar = "#".repeat((ms * WIDTH).div_ceil(spikes.worst_ms.max(1)) as usize);
            format!("{:>7} s ago {ms:>7} ms {bar}\n", now.saturating_sub(*second))
        };
        let all_ms = || spikes.samples.iter().map(|(_, ms)| *ms);
        let (high, low) = (all_ms().max().unwrap_or(0), all_ms().min().unwrap_or(0));
        let (event, worst) = (event.escape_ascii(), spikes.worst_ms);
        format!("{event} - high {high} ms, low {low} ms (all time high {worst} ms)\n")
            + &spikes.samples.iter().map(bar).collect::<String>()
    });
    let text =
        text.ok_or_else(|| Error::quoting("No samples available for event '", event, "'"))?;
    Ok(Reply::Verbatim(text.into()))
}

fn doctor(_: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    let line = |(event, Spikes { samples, worst_ms }): (&&str, &Spikes)| {
        let mean = samples.iter().map(|(_, ms)| ms).sum::<u64>() / samples.len().max(1) as u64;
        let advice = if *event == "commit" {
            "Look at the disk, or at TiKV."
        } else {
            "SLOWLOG GET names them."
        };
        format!(
            "{event}: {} spikes, {mean} ms on average and {worst_ms} ms at worst. {advice}\n",
            samples.len()
        )
    };
    let text: String = context.state().diagnostics.spikes.lock().iter().map(line).collect();
    let none = "No spikes are recorded. Only those of at least `latency-monitor-threshold` are, and none while it is 0.\n";
    Ok(Reply::Verbatim(if text.is_empty() { none.into() } else { text.into() }))
}

fn histogram(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let asked = args.rest();
    let is_asked = |name: &str| {
        let mut forms = [name].into_iter().chain(name.split('|').next());
        asked.is_empty()
            || forms.any(|form| asked.iter().any(|word| word.eq_ignore_ascii_case(form.as_bytes())))
    };
    let histograms = context.state().statistics.latencies().filter(|(name, _)| is_asked(name));
    Ok(Reply::map(histograms.map(|(name, nanoseconds)| {
        let calls = Reply::from(nanoseconds.count());
        (name, Reply::map([("calls", calls), ("histogram_usec", buckets(&nanoseconds))]))
    })))
}

/// Microseconds, each with the number of calls that took no longer. As in Redis, the bounds double from
/// 1,024 nanoseconds on, and those that add no call are left out.
fn buckets(nanoseconds: &Histogram) -> Reply {
    let bounds = (10..u64::BITS).map(|power| nanoseconds.round_up(1 << power));
    let mut counted = 0;
    let used = nanoseconds
        .cumulative(bounds)
        .filter(|(_, total)| *total > std::mem::replace(&mut counted, *total));
    Reply::map(used.map(|(bound, total)| (bound / 1000, total)))
}
