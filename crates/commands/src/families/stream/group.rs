//! XGROUP, which makes and removes consumer groups and their consumers.

use rutile_data::stream::Stream;

use super::{group_of, id, misused, open, open_or_create};
use crate::families::help;
use crate::families::prelude::*;

pub const FAMILY: Family = super::family(COMMANDS);

const COMMANDS: &[Command] = &[
    Command::new("xgroup", -2, Handler::Container).about("", "Manages a stream's consumer groups."),
    Command::write("xgroup|create", -5, create).keys(&[Keys::At(2, INSERT)]).flags(GROWS)
        .about("key group <id | $> [MKSTREAM] [ENTRIESREAD entries-read]", "Makes a group that reads the entries after an id."),
    Command::write("xgroup|createconsumer", 5, create_consumer).keys(&[Keys::At(2, INSERT)]).flags(GROWS)
        .about("key group consumer", "Adds a consumer to a group, and tells whether it is new."),
    Command::write("xgroup|delconsumer", 5, delete_consumer).keys(&[Keys::At(2, DELETE)])
        .about("key group consumer", "Removes a consumer, and counts the pending entries that go with it."),
    Command::write("xgroup|destroy", 4, destroy).keys(&[Keys::At(2, DELETE)])
        .about("key group", "Removes a group with its consumers and pending entries."),
    Command::local("xgroup|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::write("xgroup|setid", -5, set_id).keys(&[Keys::At(2, UPDATE)])
        .about("key group <id | $> [ENTRIESREAD entries-read]", "Sets the id after which a group reads on.")
        .differs("Consumers that are waiting get the entries that this uncovers at once, not with the next XADD."),
];

const NO_KEY: Error = Error::fixed(
    "ERR The XGROUP subcommand requires the key to exist. Note that for CREATE you may want to use \
     the MKSTREAM option to create an empty stream automatically.",
);
/// Redis looks at the key before it counts the options.
const MAX_CREATE_OPTION_WORDS: usize = 3;
const MAX_SET_ID_OPTION_WORDS: usize = 2;

fn existing(call: &mut Call, key: &Bytes) -> Result<Stream> {
    open(call, key)?.ok_or(NO_KEY)
}

/// Whether MKSTREAM is given, and ENTRIESREAD.
fn options(mut args: Args, may_create: bool) -> Result<(bool, Option<u64>)> {
    let (mut creates, mut entries_read) = (false, None);
    while let Some(word) = args.word() {
        match &*word {
            b"mkstream" if may_create => creates = true,
            b"entriesread" if !args.is_empty() => match args.int()? {
                ..-1 => return Err(Error::other("value for ENTRIESREAD must be positive or -1")),
                count => entries_read = count.try_into().ok(),
            },
            _ => return Err(misused(&args)),
        }
    }
    Ok((creates, entries_read))
}

/// A group cannot have read more entries than were ever added.
fn plausible(entries_read: Option<u64>, stream: &Stream) -> Option<u64> {
    entries_read.map(|count| count.min(stream.counters().entries_added))
}

fn create(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, name, start) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let (creates, entries_read) = options(args.clone(), true)?;
    let mut stream = if creates { open_or_create(call, key)? } else { existing(call, key)? };
    if args.len() > MAX_CREATE_OPTION_WORDS {
        return Err(misused(args));
    }
    let start = if start == "$" { stream.counters().last_id } else { id::exact(start)? };
    let group = stream.add_group(call.txn, name, start, plausible(entries_read, &stream))?;
    group.ok_or(Error::fixed("BUSYGROUP Consumer Group name already exists"))?;
    stream.save(call.txn)?;
    call.notify(EventClass::STREAM, "xgroup-create", key);
    Ok(Reply::OK)
}

fn set_id(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, name, start) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let (_, entries_read) = options(args.clone(), false)?;
    let mut stream = existing(call, key)?;
    let mut group = group_of(call, &mut stream, key, name)?;
    if args.len() > MAX_SET_ID_OPTION_WORDS {
        return Err(misused(args));
    }
    let start = if start == "$" { stream.counters().last_id } else { id::bound(start, 0)? };
    (group.last_delivered, group.entries_read) = (start, plausible(entries_read, &stream));
    stream.put_group(call.txn, &group)?;
    stream.wake_readers();
    stream.save(call.txn)?;
    call.notify(EventClass::STREAM, "xgroup-setid", key);
    Ok(Reply::OK)
}

fn destroy(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, name) = (args.bytes()?, args.bytes()?);
    let mut stream = existing(call, key)?;
    let Some(group) = stream.group(call.txn, name)? else { return Ok(false.into()) };
    stream.remove_group(call.txn, &group)?;
    stream.save(call.txn)?;
    call.notify(EventClass::STREAM, "xgroup-destroy", key);
    Ok(true.into())
}

fn create_consumer(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let mut stream = existing(call, key)?;
    let group = group_of(call, &mut stream, key, args.bytes()?)?;
    let (_, is_new) = stream.add_consumer(call.txn, &group, args.bytes()?)?;
    stream.save(call.txn)?;
    if is_new {
        call.notify(EventClass::STREAM, "xgroup-createconsumer", key);
    }
    Ok(is_new.into())
}

fn delete_consumer(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let mut stream = existing(call, key)?;
    let group = group_of(call, &mut stream, key, args.bytes()?)?;
    let Some(consumer) = stream.consumer(call.txn, &group, args.bytes()?)? else {
        return Ok(Reply::Integer(0));
    };
    let pending = stream.remove_consumer(call.txn, &group, &consumer)?;
    stream.save(call.txn)?;
    call.notify(EventClass::STREAM, "xgroup-delconsumer", key);
    Ok(pending.into())
}
