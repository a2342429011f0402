//! EVAL and SCRIPT.

use rutile_script::{Digest, Script};

use super::help;
use super::prelude::*;
use crate::scripting::bridge::{self, RunOptions};
use crate::scripting::scripts;

pub const FAMILY: Family =
    Family { group: "scripting", categories: Categories::SCRIPTING, commands: COMMANDS };

pub(super) const RUNS: Flags =
    Flags::NOSCRIPT.union(Flags::STALE).union(Flags::SKIP_MONITOR).union(Flags::NO_MANDATORY_KEYS);
pub(super) const ANY_KEYS: &[Keys] = &[Keys::Counted(2, READ_UPDATE)];
pub(super) const READ_KEYS: &[Keys] = &[Keys::Counted(2, READ)];
const BY_TEXT: &str = "script numkeys [key [key ...]] [arg [arg ...]]";
const BY_DIGEST: &str = "sha1 numkeys [key [key ...]] [arg [arg ...]]";

const COMMANDS: &[Command] = &[
    Command::new("eval", -3, Handler::Write(|call, args| eval(call, args, false))).keys(ANY_KEYS).flags(RUNS)
        .about(BY_TEXT, "Runs a Lua script as one transaction.")
        .differs("Other clients are never told BUSY, and there are limits on time and memory. See [scripting.md](scripting.md)."),
    Command::read("eval_ro", -3, |call, args| eval(call, args, true)).keys(READ_KEYS).flags(RUNS)
        .about(BY_TEXT, "EVAL for a script that only reads."),
    Command::new("evalsha", -3, Handler::Write(|call, args| evalsha(call, args, false))).keys(ANY_KEYS).flags(RUNS)
        .about(BY_DIGEST, "Runs a stored script."),
    Command::read("evalsha_ro", -3, |call, args| evalsha(call, args, true)).keys(READ_KEYS).flags(RUNS)
        .about(BY_DIGEST, "EVALSHA for a script that only reads."),
    Command::new("script", -2, Handler::Container).about("", "Manages stored scripts."),
    Command::local("script|debug", 3, debug).flags(Flags::NOSCRIPT)
        .about("<YES | SYNC | NO>", "Chooses whether scripts run in a debugger.")
        .differs("There is no debugger, so only NO is accepted."),
    Command::new("script|exists", -3, Handler::Read(exists)).flags(Flags::NOSCRIPT)
        .tips(&[tip::ALL_SHARDS, tip::ALL_TRUE])
        .about("sha1 [sha1 ...]", "Tells which of the scripts are stored."),
    Command::new("script|flush", -2, Handler::Write(flush)).flags(Flags::NOSCRIPT)
        .tips(&[tip::ALL_NODES, tip::ALL_SUCCEEDED])
        .about("[ASYNC | SYNC]", "Removes all stored scripts."),
    Command::local("script|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::new("script|load", 3, Handler::Write(load)).flags(Flags::NOSCRIPT.union(Flags::STALE))
        .tips(&[tip::ALL_NODES, tip::ALL_SUCCEEDED])
        .about("script", "Stores a script, and gives its SHA-1.")
        .differs("Stored scripts outlast a restart."),
    Command::new("script|show", 3, Handler::Read(show)).flags(Flags::NOSCRIPT.union(Flags::STALE))
        .about("sha1", "Gives the text of a stored script.")
        .differs("It is Valkey's."),
];

const NO_SCRIPT: Error = Error::fixed("NOSCRIPT No matching script. Please use EVAL.");

/// Splits what follows the number of keys into keys and arguments.
pub(super) fn input<'a>(keys: i64, args: &mut Args<'a>) -> Result<(&'a [Bytes], &'a [Bytes])> {
    let keys = u64::try_from(keys).map_err(|_| Error::other("Number of keys can't be negative"))?;
    let too_many = || Error::other("Number of keys can't be greater than number of args");
    Ok((args.several(keys).ok_or_else(too_many)?, args.rest()))
}

fn eval(call: &mut Call, args: &mut Args, read_only: bool) -> Result<Reply> {
    let (text, input) = (args.bytes()?, input(args.int()?, args)?);
    let script = scripts::find_or_add(call, text)?;
    run(call, &script, input, read_only)
}

fn evalsha(call: &mut Call, args: &mut Args, read_only: bool) -> Result<Reply> {
    let digest = Digest::parse(args.bytes()?).ok_or(NO_SCRIPT)?;
    let input = input(args.int()?, args)?;
    let script = scripts::find(call, digest)?.ok_or(NO_SCRIPT)?;
    run(call, &script, input, read_only)
}

fn run(
    call: &mut Call,
    script: &Script,
    input: (&[Bytes], &[Bytes]),
    read_only: bool,
) -> Result<Reply> {
    let options = RunOptions { flags: script.flags, read_only, function_call: None };
    bridge::execute(call, options, |run| run.eval(script, input))
}

fn load(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(Reply::Bulk(scripts::load(call, args.bytes()?)?.into()))
}

fn show(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let text = scripts::text(call.txn, args.bytes()?)?;
    text.map(Reply::Bulk).ok_or(Error::fixed("NOSCRIPT No matching script."))
}

fn exists(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(Reply::array(scripts::exist(call.txn, args.rest())?))
}

fn flush(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let _ = args.accept("async") || args.accept("sync");
    args.end().map_err(|_| Error::other("SCRIPT FLUSH only support SYNC|ASYNC option"))?;
    scripts::flush(call.txn)?;
    Ok(Reply::OK)
}

fn debug(_: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    match args.word().as_deref() {
        Some(b"no") => Ok(Reply::OK),
        Some(b"yes" | b"sync") => Err(Error::other("Rutile has no script debugger")),
        _ => Err(Error::other("Use SCRIPT DEBUG YES/SYNC/NO")),
    }
}
