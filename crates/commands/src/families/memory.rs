//! MEMORY. The data is on disk, so a key's usage is the room that it takes there.

use super::help;
use super::prelude::*;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

const REPORT_TIPS: &[&str] = &[tip::VARIES, tip::ALL_SHARDS, tip::SPECIAL_RESPONSE];

const COMMANDS: &[Command] = &[
    Command::new("memory", -2, Handler::Container).about("", "Describes the room that data takes."),
    Command::local("memory|doctor", 2, |_, _, _| Ok(Reply::Verbatim(ADVICE.into())))
        .tips(REPORT_TIPS)
        .about("", "Says what the server's memory depends on."),
    Command::local("memory|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::local("memory|malloc-stats", 2, |_, _, _| {
        Ok(Reply::Verbatim("Stats not supported for the current allocator".into()))
    })
    .tips(REPORT_TIPS)
    .about("", "Says that the allocator gives no statistics."),
    Command::local("memory|purge", 2, |_, _, _| Ok(Reply::OK))
        .tips(&[tip::ALL_SHARDS, tip::ALL_SUCCEEDED])
        .about("", "Does nothing, as the allocator returns free memory by itself."),
    Command::read("memory|usage", -3, usage)
        .keys(&[Keys::At(2, INSPECT)])
        .about("key [SAMPLES count]", "Estimates the bytes that a key and its value take.")
        .differs("It estimates the stored size before compression, from at most 1,000 members."),
];

const ADVICE: &str = "The data is on disk. Memory follows cache-size, memtable-size and the \
                      buffers that CLIENT LIST shows.\n";
const DEFAULT_SAMPLES: u64 = 5;
const MAX_SAMPLES: u64 = 1000;

fn usage(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, mut samples) = (args.bytes()?, DEFAULT_SAMPLES);
    while args.accept("samples") {
        samples = match args.int()? {
            ..0 => return Err(Error::SYNTAX),
            0 => MAX_SAMPLES,
            count => MAX_SAMPLES.min(count as u64),
        };
    }
    args.end()?;
    let entry = call.reading(false, |call| call.entry(key))?;
    Ok(entry.stored_bytes(call.txn, samples)?.into())
}
