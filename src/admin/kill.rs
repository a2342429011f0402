//! SCRIPT KILL and FUNCTION KILL.

use super::prelude::*;
use super::relay;

pub const FAMILY: Family =
    Family { group: "scripting", categories: Categories::SCRIPTING, commands: COMMANDS };

const KILLS: &str = "It ends all that have run for 50 ms on any front end, also those that have written, and undoes them.";

const COMMANDS: &[Command] = &[
    Command::new("script|kill", 2, Handler::Effect(kill))
        .flags(Flags::NOSCRIPT.union(Flags::ALLOW_BUSY))
        .tips(&[tip::ALL_SHARDS, tip::ONE_SUCCEEDED])
        .about("", "Ends slow scripts.")
        .differs(KILLS),
    Command::new("function|kill", 2, Handler::Effect(kill))
        .flags(Flags::NOSCRIPT.union(Flags::ALLOW_BUSY))
        .tips(&[tip::ALL_SHARDS, tip::ONE_SUCCEEDED])
        .about("", "Ends slow functions.")
        .differs(KILLS),
];

pub fn kill_here(context: Context, functions: bool) -> bool {
    context.shared.scripting.kill(functions)
}

fn kill(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    match relay::everywhere(session, context, args)?.whole()? {
        0 => Err(Error::fixed("NOTBUSY No scripts in execution right now.")),
        _ => Ok(Reply::OK),
    }
}
