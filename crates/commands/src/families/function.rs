//! FCALL and FUNCTION.

use rutile_script::Declaration;

use super::help;
use super::prelude::*;
use super::script::{ANY_KEYS, READ_KEYS, RUNS, input};
use crate::glob;
use crate::scripting::bridge::{self, RunOptions};
use crate::scripting::libraries::{self, Stored};

pub const FAMILY: Family =
    Family { group: "scripting", categories: Categories::SCRIPTING, commands: COMMANDS };

const CALL: &str = "function numkeys [key [key ...]] [arg [arg ...]]";
pub(super) const EVERYWHERE: &[&str] = &[tip::ALL_SHARDS, tip::ALL_SUCCEEDED];
const WHILE_BUSY: Flags = Flags::NOSCRIPT.union(Flags::ALLOW_BUSY);

const COMMANDS: &[Command] = &[
    Command::new("fcall", -3, Handler::Write(|call, args| fcall(call, args, false)))
        .keys(ANY_KEYS)
        .flags(RUNS)
        .about(CALL, "Runs a function as one transaction.")
        .differs("As EVAL. A call that changes its library's variables fails if a later call could read the change."),
    Command::read("fcall_ro", -3, |call, args| fcall(call, args, true))
        .keys(READ_KEYS)
        .flags(RUNS)
        .about(CALL, "FCALL for a function with the flag `no-writes`."),
    Command::new("function", -2, Handler::Container).about("", "Manages libraries of functions."),
    Command::write("function|delete", 3, delete)
        .flags(Flags::NOSCRIPT)
        .tips(EVERYWHERE)
        .about("library-name", "Removes a library and its functions."),
    Command::write("function|flush", -2, flush)
        .flags(Flags::NOSCRIPT)
        .tips(EVERYWHERE)
        .about("[ASYNC | SYNC]", "Removes all libraries."),
    Command::local("function|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::new("function|list", -2, Handler::Read(list))
        .flags(Flags::NOSCRIPT)
        .tips(&[tip::UNORDERED])
        .about(
            "[LIBRARYNAME library-name-pattern] [WITHCODE]",
            "Describes libraries and their functions.",
        ),
    Command::write("function|load", -3, load)
        .flags(GROWS.union(Flags::NOSCRIPT))
        .tips(EVERYWHERE)
        .about("[REPLACE] function-code", "Adds a library, and gives its name."),
    Command::new("function|stats", 2, Handler::Read(stats))
        .flags(WHILE_BUSY)
        .tips(&[tip::VARIES, tip::ALL_SHARDS, tip::SPECIAL_RESPONSE])
        .about("", "Counts libraries and functions, and shows a function that is running.")
        .differs("It shows the one that has run the longest on this front end, from 50 ms on."),
];

const ENGINE: &str = "LUA";

fn fcall(call: &mut Call, args: &mut Args, read_only: bool) -> Result<Reply> {
    let function_call = Some(args.clone());
    let function = libraries::find(call, args.bytes()?)?;
    let function = function.ok_or(Error::fixed("ERR Function not found"))?;
    let keys = args.int().map_err(|_| Error::other("Bad number of keys provided"))?;
    let (input, Stored { library, declarations }) = (input(keys, args)?, &*function.stored);
    let Declaration { name, flags, .. } = &declarations[function.index];
    let options = RunOptions { flags: Some(*flags), read_only, function_call };
    bridge::execute(call, options, |run| run.call(library, function.index, name, input))
}

fn load(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (source, options) = args.rest().split_last().ok_or(Error::SYNTAX)?;
    if let Some(unknown) = options.iter().find(|option| !option.eq_ignore_ascii_case(b"replace")) {
        return Err(Error::quoting("Unknown option given: ", unknown, ""));
    }
    Ok(libraries::load(call, source, !options.is_empty())?.into())
}

fn delete(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let existed = libraries::delete(call.txn, args.bytes()?)?;
    if existed || call.may_be_repeated() {
        Ok(Reply::OK)
    } else {
        Err(Error::other("Library not found"))
    }
}

pub(super) fn at_most(args: &Args, count: usize) -> Result<()> {
    if args.len() <= count {
        return Ok(());
    }
    let name = args.command.trim_start_matches("function|");
    Err(Error::subcommand_syntax("FUNCTION", name.as_bytes()))
}

fn flush(call: &mut Call, args: &mut Args) -> Result<Reply> {
    at_most(args, 1)?;
    if !matches!(args.word().as_deref(), None | Some(b"async" | b"sync")) {
        return Err(Error::other("FUNCTION FLUSH only supports SYNC|ASYNC option"));
    }
    libraries::flush(call.txn)?;
    Ok(Reply::OK)
}

fn list(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (mut with_code, mut pattern) = (false, None);
    while let Some(option) = args.optional() {
        match &*Word::new(option) {
            b"withcode" if !with_code => with_code = true,
            b"libraryname" if pattern.is_none() => {
                let missing = Error::fixed("ERR library name argument was not given");
                pattern = Some(
                    crate::args::pattern(args.optional().ok_or(missing)?)?.to_ascii_lowercase(),
                );
            }
            _ => return Err(Error::quoting("Unknown argument ", option, "")),
        }
    }
    let mut all = libraries::all(call.txn)?;
    if let Some(pattern) = pattern {
        all.retain(|stored| glob::matches(&pattern, &stored.library.name.to_ascii_lowercase()));
    }
    Ok(Reply::array(all.into_iter().map(|Stored { library, declarations }| {
        let fields = [
            ("library_name", library.name.into()),
            ("engine", ENGINE.into()),
            ("functions", Reply::array(declarations.into_iter().map(describe))),
        ];
        Reply::map(
            fields.into_iter().chain(with_code.then(|| ("library_code", library.text.into()))),
        )
    })))
}

fn describe(Declaration { name, description, flags }: Declaration) -> Reply {
    let flags = Reply::Set(flags.words().map(|word| Reply::Status(word.into())).collect());
    Reply::map([("name", name.into()), ("description", description.into()), ("flags", flags)])
}

fn stats(call: &mut Call, _: &mut Args) -> Result<Reply> {
    let running = call.context.shared.scripting.running.slowest_function().map(|runner| {
        let request = runner.function_call.unwrap_or_default();
        Reply::map([
            ("name", request.get(1).cloned().into()),
            ("command", Reply::array(request)),
            ("duration_ms", (runner.started.elapsed().as_millis() as u64).into()),
        ])
    });
    let (libraries, functions) = libraries::counts(call.txn)?;
    let counts = Reply::map([("libraries_count", libraries), ("functions_count", functions)]);
    Ok(Reply::map([
        ("running_script", running.into()),
        ("engines", Reply::map([(ENGINE, counts)])),
    ]))
}
