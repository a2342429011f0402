//! FUNCTION DUMP and FUNCTION RESTORE, whose payload is Redis's.

use rutile_rdb::payload::{self, Payload};

use super::function::{EVERYWHERE, at_most};
use super::prelude::*;
use crate::scripting::libraries::{self, Policy};

pub const FAMILY: Family =
    Family { group: "scripting", categories: Categories::SCRIPTING, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::new("function|dump", 2, Handler::Read(dump))
        .flags(Flags::NOSCRIPT)
        .about("", "Serializes all libraries for FUNCTION RESTORE."),
    Command::write("function|restore", -3, restore)
        .flags(GROWS.union(Flags::NOSCRIPT))
        .tips(EVERYWHERE)
        .about(
            "serialized-value [FLUSH | APPEND | REPLACE]",
            "Adds the libraries of a FUNCTION DUMP, or none.",
        ),
];

fn dump(call: &mut Call, _: &mut Args) -> Result<Reply> {
    Ok(Reply::Bulk(payload::of_libraries(libraries::sources(call.txn)?).into()))
}

fn restore(call: &mut Call, args: &mut Args) -> Result<Reply> {
    at_most(args, 2)?;
    let (payload, policy) = (args.bytes()?, args.word());
    let policy = match policy.as_deref() {
        None | Some(b"append") => Policy::Append,
        Some(b"replace") => Policy::Replace,
        Some(b"flush") => Policy::Flush,
        _ => {
            return Err(Error::other(
                "Wrong restore policy given, value should be either FLUSH, APPEND or REPLACE.",
            ));
        }
    };
    call.txn.charge(payload.len() as u64 / 256)?;
    let payload = Payload::open(payload);
    let payload = payload.ok_or(Error::BAD_PAYLOAD)?;
    let mut sources = Vec::new();
    let read = payload.libraries(|source| {
        sources.push(source);
        Ok::<_, rutile_rdb::Error>(())
    });
    read.map_err(|error| {
        Error::other(format_args!("failed loading the given functions payload: {error}"))
    })?;
    libraries::restore(call, sources, policy)?;
    Ok(Reply::OK)
}
