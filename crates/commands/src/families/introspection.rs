//! COMMAND, with which clients read the command table.

use super::help;
use super::prelude::*;
use crate::command::KeyUse;
use crate::{describe, glob, modules, table};

/// The most names that one request may give: several times as many as there are commands. Each name
/// can bring kilobytes of reply.
const MAX_NAMES: usize = 2000;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::CONNECTION, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::local("command", -1, info).flags(ANYTIME).tips(&[tip::UNORDERED])
        .about("", "Describes every command, as COMMAND INFO does."),
    Command::local("command|count", 2, |_, _, _| Ok(table::nodes().len().into())).flags(ANYTIME)
        .about("", "Counts the commands, without their subcommands."),
    Command::local("command|docs", -2, docs).flags(ANYTIME).tips(&[tip::UNORDERED])
        .about("[command-name [command-name ...]]", "Gives the summary and arguments of commands.")
        .differs("The texts and names are Rutile's. There is no version, history or complexity, and a value that is not a key has the type `string`."),
    Command::local("command|getkeys", -3, getkeys).flags(ANYTIME)
        .about("command [arg [arg ...]]", "Picks out the keys of a request."),
    Command::local("command|getkeysandflags", -3, getkeysandflags).flags(ANYTIME)
        .about("command [arg [arg ...]]", "Picks out the keys of a request, and what it does to each."),
    Command::local("command|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::local("command|info", -2, info).flags(ANYTIME).tips(&[tip::UNORDERED])
        .about("[command-name [command-name ...]]", "Gives the arity, flags and key positions of commands.")
        .differs("Key specifications have no `notes`."),
    Command::local("command|list", -2, list).flags(ANYTIME).tips(&[tip::UNORDERED])
        .about("[FILTERBY <MODULE module-name | ACLCAT category | PATTERN pattern>]", "Lists the names of commands and subcommands."),
];

/// The command called `name` or `container|name`.
fn find(name: &[u8]) -> Option<&'static Command> {
    let mut parts = name.splitn(2, |byte| *byte == b'|');
    let node = table::find(parts.next()?)?;
    parts.next().map_or(Some(&node.command), |name| node.subcommand(name))
}

/// The commands that the arguments name, or all of them if there are no arguments.
fn asked(args: &mut Args) -> Result<Vec<Option<&'static Command>>> {
    match args.rest() {
        [] => Ok(table::nodes().into_iter().map(|node| Some(&node.command)).collect()),
        names if names.len() <= MAX_NAMES => Ok(names.iter().map(|name| find(name)).collect()),
        _ => Err(Error::other(format_args!("at most {MAX_NAMES} commands can be named"))),
    }
}

fn info(_: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    Ok(Reply::array(
        asked(args)?.into_iter().map(|found| found.map_or(Reply::Null, describe::info)),
    ))
}

fn docs(_: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    Ok(Reply::map(asked(args)?.into_iter().flatten().map(describe::docs)))
}

fn list(_: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    let names = |selects: &dyn Fn(&Command) -> bool| {
        Ok(Reply::array(table::commands().filter(|c| selects(c)).map(|command| command.name)))
    };
    if !args.accept("filterby") {
        args.end()?;
        return names(&|_| true);
    }
    let [filter, value] = args.rest() else { return Err(Error::SYNTAX) };
    match &*Word::new(filter) {
        b"module" => names(&|command| modules::name_of(command).is_some_and(|name| value == name)),
        b"aclcat" => names(&|command| {
            let mut categories = command.all_categories().iter_names();
            categories.any(|(name, _)| value.eq_ignore_ascii_case(name.as_bytes()))
        }),
        b"pattern" => {
            let pattern = crate::args::pattern(value)?.to_ascii_lowercase();
            names(&|command| glob::matches(&pattern, command.name.as_bytes()))
        }
        _ => Err(Error::SYNTAX),
    }
}

/// The keys of the request that `words` make up.
fn keys_of(words: &[Bytes]) -> Result<impl Iterator<Item = (Bytes, KeyUse)>> {
    let command = table::resolve(words).map_err(|_| Error::other("Invalid command specified"))?;
    if !command.has_keys() {
        return Err(Error::other("The command has no key arguments"));
    }
    if !command.accepts_word_count(words.len()) {
        return Err(Error::other("Invalid number of arguments specified for command"));
    }
    let is_complete = command.keys.iter().all(|keys| keys.are_complete(words));
    if !is_complete && !command.flags.contains(Flags::NO_MANDATORY_KEYS) {
        return Err(Error::other("Invalid arguments specified for command"));
    }
    Ok(command.keys.iter().filter(move |_| is_complete).flat_map(|keys| {
        let usage = keys.usage_in(words);
        keys.find(words).map(move |key| (key.clone(), usage))
    }))
}

fn getkeys(_: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    Ok(Reply::array(keys_of(args.rest())?.map(|(key, _)| key)))
}

fn getkeysandflags(_: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    let described = |(key, usage): (Bytes, _)| Reply::array([key.into(), describe::key_use(usage)]);
    Ok(Reply::array(keys_of(args.rest())?.map(described)))
}
