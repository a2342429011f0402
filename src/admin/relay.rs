//! Commands that act on the clients and scripts of every front end.
//!
//! The front end that gets one runs its own part, and relays the words to the others.

use super::prelude::*;
use super::{client, debug, kill};
use crate::cluster::requests::{self, Relayed};

/// Runs one front end's part of a command, and returns how many clients or scripts it affected.
fn run_here(session: &mut Session, context: Context, args: &mut Args) -> Result<u64> {
    match args.command {
        "client|kill" => client::kill_here(session, context, args),
        "client|pause" => client::pause_here(context, args).map(|()| 0),
        "client|unpause" => {
            context.state().unpause_clients();
            Ok(0)
        }
        "debug" => debug::set_active_expire(context, args).map(|()| 0),
        name => Ok(kill::kill_here(context, name == "function|kill").into()),
    }
}

/// Runs a command here and on the other front ends. The count is that of all together.
pub(crate) fn everywhere(
    session: &mut Session,
    context: Context,
    args: &mut Args,
) -> Result<Relayed> {
    let words = [&[args.command.into()], args.clone().rest()].concat();
    let own = run_here(session, context, args)?;
    let others = requests::relay(context.state(), words);
    Ok(Relayed { count: own + others.count, ..others })
}

impl Relayed {
    /// The count, provided that every front end has answered.
    pub(crate) fn whole(self) -> Result<u64> {
        match self.silent {
            0 => Ok(self.count),
            silent => Err(Error::other(format_args!(
                "done here, but {silent} of the other front ends did not answer"
            ))),
        }
    }
}

/// Runs this front end's part of what another has relayed: a command's name, and its arguments.
pub fn obey(context: Context, words: &[Bytes]) -> Option<u64> {
    const RELAYED: [&str; 6] =
        ["client|kill", "client|pause", "client|unpause", "debug", "script|kill", "function|kill"];
    let (name, arguments) = words.split_first()?;
    let name = RELAYED.into_iter().find(|own| own.as_bytes() == name)?;
    // The sender has validated the arguments. A user that is unknown here has no clients here.
    Some(run_here(&mut Session::default(), context, &mut Args::new(name, arguments)).unwrap_or(0))
}
