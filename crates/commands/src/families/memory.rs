//! MEMORY. The data is on disk, so a key's usage is the room that it takes there.

use rutile_types::{Direction, End, Entry, Hash, Kind, List, Set, SortedSet};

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
    Command::local("memory|stats", 2, stats)
        .tips(REPORT_TIPS)
        .about("", "Tells the memory of the process and of its clients' buffers.")
        .differs("It has only `total.allocated` and `clients.normal`."),
    Command::read("memory|usage", -3, usage)
        .keys(&[Keys::At(2, INSPECT)])
        .about("key [SAMPLES count]", "Estimates the bytes that a key and its value take.")
        .differs("It estimates the stored size before compression, from at most 1,000 members."),
];

const ADVICE: &str = "The data is on disk. Memory follows cache-size, memtable-size and the \
                      buffers that CLIENT LIST shows.\n";
const DEFAULT_SAMPLES: u64 = 5;
const MAX_SAMPLES: u64 = 1000;
/// About what the key of a member's record, or its place in a page, adds.
const MEMBER_OVERHEAD_BYTES: u64 = 16;
/// For a member that is not sampled.
const USUAL_MEMBER_BYTES: u64 = 64;

fn stats(_: &mut Session, host: &dyn Host, _: &mut Args) -> Result<Reply> {
    let clients = host.clients(None);
    let buffers: u64 = clients.iter().map(|client| client.input_bytes + client.output_bytes).sum();
    Ok(Reply::map([("total.allocated", host.resident_bytes()), ("clients.normal", buffers)]))
}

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
    let Some((own_bytes, len)) = entry.footprint() else { return Ok(Reply::Null) };
    if len == 0 || entry.kind() == Some(Kind::String) {
        return Ok((own_bytes + len).into());
    }
    let sizes = member_sizes(call, entry, samples.min(len))?;
    let total: usize = sizes.iter().sum();
    let each = total.checked_div(sizes.len()).map_or(USUAL_MEMBER_BYTES, |each| each as u64);
    Ok(len.saturating_mul(each + MEMBER_OVERHEAD_BYTES).saturating_add(own_bytes).into())
}

/// The sizes of about the first `count` members.
fn member_sizes(call: &mut Call, entry: Entry, count: u64) -> Result<Vec<usize>> {
    let txn = &mut *call.txn;
    Ok(match entry.kind() {
        Some(Kind::List) => {
            List::of(entry)?.range(txn, 0..count, End::Left)?.iter().map(Bytes::len).collect()
        }
        Some(Kind::Set) => {
            Set::of(entry)?.scan(txn, 0, count as usize)?.0.iter().map(Bytes::len).collect()
        }
        Some(Kind::Hash) => {
            let (fields, _) = Hash::of(entry)?.scan(txn, 0, count as usize, true)?;
            fields.iter().map(|(name, value)| name.len() + value.len()).collect()
        }
        Some(Kind::SortedSet) => {
            // Each is stored twice: by name, and in order.
            let members = SortedSet::of(entry)?.range(txn, 0..count, Direction::Forward)?;
            members.iter().map(|one| 2 * (one.member.len() + size_of::<f64>())).collect()
        }
        _ => Vec::new(),
    })
}
