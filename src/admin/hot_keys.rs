//! HOTKEYS. A session spans all front ends, and any of them can start it, stop it or report on it.

use rutile_data::{SLOTS, Slot};

use super::cluster::valid_slot;
use super::help;
use super::prelude::*;
use crate::cluster::requests::{self, Relayed};
use crate::observe::hot_keys::{Action, Plan, Report};

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

const ADMIN: Flags = Flags::ADMIN.union(Flags::NOSCRIPT);

const COMMANDS: &[Command] = &[
    Command::new("hotkeys", -2, Handler::Container).about("", "Finds the keys that take the most time and traffic."),
    Command::new("hotkeys|get", 2, Handler::Effect(get)).flags(ADMIN).tips(&[tip::VARIES, tip::SPECIAL_REQUEST, tip::SPECIAL_RESPONSE])
        .about("", "Lists the hottest keys of the latest session.")
        .differs("It adds up all front ends. Times leave out the commit, the size of replies is estimated, and names are cut at 1,024 bytes."),
    Command::local("hotkeys|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::new("hotkeys|reset", 2, Handler::Effect(reset)).flags(ADMIN).tips(&[tip::SPECIAL_REQUEST])
        .about("", "Forgets a session that has stopped."),
    Command::new("hotkeys|start", -2, Handler::Effect(start)).flags(ADMIN).tips(&[tip::SPECIAL_REQUEST])
        .about("[METRICS count [CPU] [NET]] [COUNT k] [DURATION seconds] [SAMPLE ratio] [SLOTS count slot [slot ...]]", "Starts a session that counts the time or the bytes of each key. METRICS is required.")
        .differs("The session spans all front ends, and SLOTS may name any slot."),
    Command::new("hotkeys|stop", 2, Handler::Effect(stop)).flags(ADMIN).tips(&[tip::SPECIAL_REQUEST])
        .about("", "Stops the session, and keeps its results."),
];

const DEFAULT_COUNT: u64 = 10;
const MAX_COUNT: u64 = 64;
const MAX_SECONDS: u64 = 1_000_000;

/// Has all front ends act, and merges their reports from just before that.
fn everywhere(context: Context, action: Action) -> Result<Option<Report>> {
    let state = context.state();
    let (mut reports, mut silent) = (Vec::from_iter(state.control_hot_keys(action)), 0);
    for answer in requests::gather(state, action.words()) {
        match answer.and_then(Report::decode) {
            Some(report) => reports.extend(report),
            None => silent += 1,
        }
    }
    Relayed { count: 0, silent }.whole()?;
    Ok(Report::merge(&reports))
}

fn is_active(context: Context) -> Result<bool> {
    Ok(everywhere(context, Action::Report)?.is_some_and(|report| report.is_active))
}

fn start(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    if is_active(context)? {
        return Err(Error::other("hotkey tracking session already in progress"));
    }
    everywhere(context, Action::Start(&plan(context, args)?)).map(|_| Reply::OK)
}

fn stop(_: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    let was_active = everywhere(context, Action::Stop)?.is_some_and(|report| report.is_active);
    Ok(was_active.then_some(Reply::OK).into())
}

fn reset(_: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    if is_active(context)? {
        return Err(Error::other("hotkey tracking session in progress, stop tracking first"));
    }
    everywhere(context, Action::Reset).map(|_| Reply::OK)
}

/// The next argument, if it is a number from 1 to `most`.
fn up_to(args: &mut Args, most: u64, refusal: &str) -> Result<u64> {
    let number = args.at_least(1, Error::other(refusal))?;
    (number <= most).then_some(number).ok_or_else(|| Error::other(refusal))
}

fn plan(context: Context, args: &mut Args) -> Result<Plan> {
    let start_ms = context.state().clock.now_ms();
    let mut plan = Plan {
        id: rand::random(),
        start_ms,
        count: DEFAULT_COUNT,
        sample_ratio: 1,
        ..Plan::default()
    };
    [plan.by_time, plan.by_bytes] = metrics(args)?;
    while let Some(option) = args.word() {
        match &*option {
            b"count" => plan.count = up_to(args, MAX_COUNT, "COUNT must be between 1 and 64")?,
            b"duration" => {
                let seconds = up_to(args, MAX_SECONDS, "DURATION must be between 1 and 1000000")?;
                plan.end_ms = Some(start_ms + seconds * 1000);
            }
            b"sample" => {
                plan.sample_ratio = up_to(args, i32::MAX as u64, "SAMPLE ratio must be positive")?;
            }
            b"slots" if !args.is_empty() && !context.state().is_cluster() => {
                return Err(Error::other("SLOTS parameter cannot be used in non-cluster mode"));
            }
            b"slots" if !args.is_empty() && !plan.slots.is_empty() => {
                return Err(Error::other("SLOTS parameter already specified"));
            }
            b"slots" => plan.slots = slots(args)?,
            _ => return Err(Error::SYNTAX),
        }
    }
    Ok(plan)
}

/// Whether CPU and NET are asked for. As in Redis, other names are passed over.
fn metrics(args: &mut Args) -> Result<[bool; 2]> {
    if args.len() < 2 || !args.accept("metrics") {
        return Err(Error::other("METRICS parameter is required"));
    }
    let count = up_to(args, 2, "METRICS count must be > 0 and <= 2")?;
    let names = args.several(count).ok_or_else(|| {
        Error::other("METRICS count does not match number of metric types provided")
    })?;
    let is_named = |metric: &str| match names
        .iter()
        .filter(|name| name.eq_ignore_ascii_case(metric.as_bytes()))
        .count()
    {
        2.. => Err(Error::other(format_args!("METRICS {metric} defined more than once!"))),
        times => Ok(times == 1),
    };
    match [is_named("CPU")?, is_named("NET")?] {
        [false, false] => Err(Error::other("METRICS no valid metrics passed. Supported: CPU|NET")),
        metrics => Ok(metrics),
    }
}

fn slots(args: &mut Args) -> Result<Vec<Slot>> {
    let count = up_to(args, SLOTS.into(), "SLOTS count must be between 1 and 16384")?;
    let numbers =
        args.several(count).ok_or(Error::fixed("ERR not enough slot numbers provided"))?;
    let slots: Option<Vec<_>> =
        numbers.iter().map(|text| valid_slot(rutile_resp::parse_int(text)?)).collect();
    let mut slots = slots.ok_or(Error::fixed("ERR Invalid or out of range slot"))?;
    slots.sort_unstable();
    let is_distinct = slots.is_sorted_by(|a, b| a < b);
    is_distinct.then_some(slots).ok_or(Error::fixed("ERR duplicate slot number"))
}

fn get(_: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    Ok(everywhere(context, Action::Report)?.map(|report| Reply::array([describe(&report)])).into())
}

fn describe(report: &Report) -> Reply {
    let Report { plan, all, selected, sampled, process_ms: [user_ms, system_ms], .. } = report;
    let has_slots = !plan.slots.is_empty();
    let has_sample = has_slots && plan.sample_ratio > 1;
    let list = |keys: &[(Bytes, u64)], unit: u64| {
        let pair =
            |(name, weight): &(Bytes, u64)| [name.clone().into(), weight.div_ceil(unit).into()];
        Reply::Array(keys.iter().flat_map(pair).collect())
    };
    let micros = |nanos: u64| Reply::from(nanos.div_ceil(1000));
    let fields = [
        (true, "tracking-active", report.is_active.into()),
        (true, "sample-ratio", plan.sample_ratio.into()),
        (true, "selected-slots", slot_ranges(&plan.slots)),
        (has_sample, "sampled-commands-selected-slots-us", micros(sampled.nanos)),
        (has_slots, "all-commands-selected-slots-us", micros(selected.nanos)),
        (true, "all-commands-all-slots-us", micros(all.nanos)),
        (has_sample, "net-bytes-sampled-commands-selected-slots", sampled.bytes.into()),
        (has_slots, "net-bytes-all-commands-selected-slots", selected.bytes.into()),
        (true, "net-bytes-all-commands-all-slots", all.bytes.into()),
        (true, "collection-start-time-unix-ms", plan.start_ms.into()),
        (true, "collection-duration-ms", report.duration_ms.into()),
        (plan.by_time, "total-cpu-time-user-ms", (*user_ms).into()),
        (plan.by_time, "total-cpu-time-sys-ms", (*system_ms).into()),
        (plan.by_bytes, "total-net-bytes", report.key_bytes.into()),
        (plan.by_time, "by-cpu-time-us", list(&report.by_time, 1000)),
        (plan.by_bytes, "by-net-bytes", list(&report.by_bytes, 1)),
    ];
    Reply::map(
        fields.into_iter().filter(|(is_shown, ..)| *is_shown).map(|(_, name, it)| (name, it)),
    )
}

/// Each run of slots as its first and its last, or as the one slot that it has.
fn slot_ranges(slots: &[Slot]) -> Reply {
    if slots.is_empty() {
        return Reply::array([Reply::array([0, i64::from(SLOTS) - 1])]);
    }
    Reply::array(slots.chunk_by(|a, b| a + 1 == *b).map(|run| {
        let ends = run.first().into_iter().chain(run[1..].last());
        Reply::array(ends.map(|slot| i64::from(*slot)))
    }))
}
