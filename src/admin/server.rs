//! Commands about the server.

use super::prelude::*;
use super::{database_options, help};
use crate::config::limits;
use crate::jobs::evictor::total_bytes;
use crate::jobs::trimmer::TrimState;
use crate::observe::InfoSection;
use crate::transfer::Shutdown;
use rutile_commands::modules;
use rutile_data::glob;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

pub const ADMIN: Flags = ANYTIME.union(Flags::ADMIN).union(Flags::NOSCRIPT);

const COMMANDS: &[Command] = &[
    Command::new("config", -2, Handler::Container).about("", "Reads and changes options."),
    Command::new("config|get", -3, Handler::Effect(config_get))
        .with_variant(database_options::get_variant)
        .flags(ADMIN)
        .about("parameter [parameter ...]", "Reads the options that match any of the patterns.")
        .differs("The options are those of [configuration.md](configuration.md). `requirepass` is `(redacted)` when this front end knows only the hash of the password in force."),
    Command::local("config|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::new("config|resetstat", 2, Handler::Effect(config_resetstat))
        .flags(ADMIN)
        .tips(&[tip::ALL_NODES, tip::ALL_SUCCEEDED])
        .about("", "Sets this front end's statistics in INFO to zero."),
    Command::new("config|rewrite", 2, Handler::Effect(|_, context, _| context.state().rewrite_options().map(|()| Reply::OK)))
        .flags(ADMIN)
        .tips(&[tip::ALL_NODES, tip::ALL_SUCCEEDED])
        .about("", "Writes this front end's options to its config file.")
        .differs("It leaves out users and stored values, which are kept with the data."),
    Command::new("config|set", -4, Handler::Effect(config_set))
        .with_variant(database_options::set_variant)
        .flags(ADMIN)
        .tips(&[tip::ALL_NODES, tip::ALL_SUCCEEDED])
        .about("parameter value [parameter value ...]", "Changes all of the options, or none."),
    Command::new("info", -1, Handler::Read(info)).pipeline_barrier()
        .flags(ANYTIME)
        .categories(Categories::DANGEROUS)
        .tips(&[tip::VARIES, tip::ALL_SHARDS, tip::SPECIAL_RESPONSE])
        .about("[section [section ...]]", "Describes the server and its data.")
        .differs("It lacks [the fields that have no true value here](operations.md#info), and `avg_ttl` is always 0. Statistics are those of one front end. `rdb_changes_since_last_save` counts commands that changed something."),
    Command::new("module", -2, Handler::Container).about("", "Tells tools which of the modules of Redis are built in."),
    Command::local("module|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::local("module|list", 2, |_, _, _| Ok(modules::list()))
        .flags(Flags::ADMIN.union(Flags::NOSCRIPT))
        .tips(&[tip::UNORDERED])
        .about("", "Lists the modules whose commands are built in.")
        .differs("They are `ReJSON` and `bf`, with empty paths. Of the latter there are only the BF commands."),
    Command::new("shutdown", -1, Handler::Effect(shutdown))
        .flags(ADMIN.union(Flags::NO_MULTI).union(Flags::ALLOW_BUSY))
        .about(
            "[NOSAVE | SAVE] [NOW] [FORCE] [ABORT]",
            "Finishes the commands under way, and stops the server.",
        )
        .differs("Only SAVE fails when the snapshot cannot be written, as the data is on disk already."),
    Command::local("time", 1, time)
        .flags(ANYTIME.union(FAST))
        .tips(&[tip::VARIES])
        .about("", "Tells the server's time, in Unix seconds and microseconds."),
];

fn time(_: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    let now = context.state().clock.now();
    Ok(Reply::array([now.as_secs().to_string(), now.subsec_micros().to_string()]))
}

fn info(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let asked: Vec<Word> = args.rest().iter().map(|section| Word::new(section)).collect();
    let is_asked =
        |title: &str| asked.iter().any(|word| word.eq_ignore_ascii_case(title.as_bytes()));
    let everything = asked.is_empty() || ["default", "all", "everything"].into_iter().any(is_asked);

    let mut sections = crate::observe::info::sections(call.context.state());
    if !["all", "everything"].into_iter().any(is_asked) {
        let is_usual = |title| !matches!(title, "Commandstats" | "Latencystats");
        sections.retain(|section| is_usual(section.title) || is_asked(section.title));
    }
    if everything || is_asked("zset") {
        sections.push(TrimState::read(call.context.state(), call.txn)?.info());
    }
    if (everything || is_asked("replication"))
        && let Some(section) = sections.iter_mut().find(|section| section.title == "Replication")
    {
        let following = super::replication::info(call)?;
        *section = crate::master::report::info(call.context.state(), call.txn, following)?;
    }
    if let Some(memory) = sections.iter_mut().find(|section| section.title == "Memory")
        && (everything || is_asked("memory"))
    {
        let counts = rutile_commands::scripting::counts(call.txn)?;
        memory.fields.extend(counts.map(|(name, count)| (name.into(), count.to_string())));
        let data_bytes = total_bytes(&call.context.state().key_counts.get(call.txn)?);
        memory.fields.push(("used_memory_dataset".into(), data_bytes.to_string()));
    }
    if everything || is_asked("keyspace") {
        let fields =
            call.context.state().key_counts.get(call.txn)?.into_iter().map(|(db, counts)| {
                let counts = call.share().map_or(counts, |share| share.apportion(counts));
                (
                    format!("db{db}"),
                    format!(
                        "keys={},expires={},avg_ttl=0,subexpiry={}",
                        counts.keys, counts.expiring, counts.with_expiring_fields
                    ),
                )
            });
        sections.push(InfoSection { title: "Keyspace", fields: fields.collect() });
    }
    sections.iter_mut().for_each(InfoSection::add_absent_fields);
    let texts =
        sections.iter().filter(|section| everything || is_asked(section.title)).map(|section| {
            let lines = section
                .fields
                .iter()
                .map(|(name, value)| format!("{name}:{}\r\n", value.replace(['\r', '\n'], " ")));
            format!("# {}\r\n{}", section.title, lines.collect::<String>())
        });
    Ok(Reply::Verbatim(texts.collect::<Vec<_>>().join("\r\n").into()))
}

fn config_get(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    options_matching(context.state().options(), args.rest())
}

pub fn options_matching(options: Vec<(String, String)>, patterns: &[Bytes]) -> Result<Reply> {
    patterns.iter().try_for_each(|pattern| rutile_commands::args::pattern(pattern).map(drop))?;
    let found = options.into_iter().filter_map(|(name, value)| {
        let asked = patterns
            .iter()
            .find(|pattern| glob::matches(&pattern.to_ascii_lowercase(), name.as_bytes()))?;
        // An option asked for by name comes back spelled as it was asked.
        let is_by_name = asked.eq_ignore_ascii_case(name.as_bytes());
        Some((if is_by_name { asked.clone() } else { Bytes::from(name) }, value))
    });
    Ok(Reply::map(found))
}

pub fn config_set(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let changes = args.pairs().map_err(|_| Error::SYNTAX)?;
    context.state().set_options(changes)?;
    if changes.iter().any(|[name, _]| limits::concerns_evictor(name)) {
        context.services()?.apply_limits();
    }
    Ok(Reply::OK)
}

fn config_resetstat(_: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    context.state().reset_statistics();
    Ok(Reply::OK)
}

fn shutdown(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let words: Vec<Word> = args.rest().iter().map(|option| Word::new(option)).collect();
    let count = |option: &str| words.iter().filter(|word| ***word == *option.as_bytes()).count();
    let [save, nosave, now, force, abort] = ["save", "nosave", "now", "force", "abort"].map(count);
    if save + nosave + now + force + abort < words.len()
        || save.min(nosave) > 0
        || (1..words.len()).contains(&abort)
    {
        return Err(Error::SYNTAX);
    }
    if abort > 0 {
        return Err(Error::other("No shutdown in progress."));
    }
    let saves = (save + nosave > 0).then_some(save > 0);
    context.services()?.shut_down(Shutdown { saves, is_forced: force > 0 })?;
    Err(Error::HangUp)
}
