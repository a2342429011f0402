//! Commands for keys of any type.

use rutile_data::{Db, Entry, Kind, keyspace};

use super::database::checked_db;
use super::prelude::*;
use super::{help, scanning};
use crate::limit::Order;

pub const FAMILY: Family =
    Family { group: "generic", categories: Categories::KEYSPACE, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::write("copy", -3, copy).keys(&[Keys::At(1, READ), Keys::At(2, OVERWRITE)]).flags(GROWS)
        .about("source destination [DB destination-db] [REPLACE]", "Copies a value and its expiry to another key."),
    Command::write("del", -2, del).keys(&[Keys::all_from(1, REMOVE)]).tips(&[tip::MULTI_SHARD, tip::SUM])
        .about("key [key ...]", "Deletes keys, in a time that does not depend on their size."),
    Command::read("exists", -2, exists).keys(&[Keys::all_from(1, INSPECT)]).flags(FAST).tips(&[tip::MULTI_SHARD, tip::SUM])
        .about("key [key ...]", "Counts how many of the keys exist."),
    Command::read("keys", 2, keys).categories(Categories::KEYSPACE.union(Categories::DANGEROUS)).tips(&[tip::ALL_SHARDS, tip::UNORDERED])
        .about("pattern", "Lists the keys that match a pattern, reading the whole database."),
    Command::write("move", 3, move_key).keys(&[Keys::At(1, READ_UPDATE)]).flags(FAST)
        .about("key db", "Moves a key to another database, unless it exists there."),
    Command::new("object", -2, Handler::Container).about("", "Describes how a key is held."),
    Command::read("object|encoding", 3, object_encoding).keys(&[Keys::At(2, INSPECT)]).tips(&[tip::VARIES])
        .about("key", "Names the encoding that Redis would use for the value.")
        .differs("The name follows Redis's default thresholds, and says nothing of how the value is stored."),
    Command::read("object|freq", 3, object_freq).keys(&[Keys::At(2, INSPECT)]).tips(&[tip::VARIES])
        .about("key", "Tells how often a key is used, on a logarithmic scale. It needs an LFU policy.")
        .differs("It counts the uses through this front end, since its start. See [eviction.md](eviction.md)."),
    Command::local("object|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::read("object|idletime", 3, object_idletime).keys(&[Keys::At(2, INSPECT)]).tips(&[tip::VARIES])
        .about("key", "Tells how long a key has gone unused.")
        .differs("It is 0 unless the policy is LRU or LRM, and counts the uses through this front end, since its start. See [eviction.md](eviction.md)."),
    Command::read("object|refcount", 3, |call, args| Ok(object(call, args)?.exists().then_some(1_i64).into())).keys(&[Keys::At(2, INSPECT)]).tips(&[tip::VARIES])
        .about("key", "Counts the references to a value.")
        .differs("Always 1, as no value is shared."),
    Command::read("randomkey", 1, |call, _| Ok(keyspace::random_key(call.txn, call.session.db)?.into())).tips(&[tip::ALL_SHARDS, tip::SPECIAL_RESPONSE, tip::VARIES])
        .about("", "Picks a key at random."),
    Command::write("rename", 3, |call, args| rename(call, args, true).map(|_| Reply::OK)).keys(&[Keys::At(1, READ_DELETE), Keys::At(2, OVERWRITE)])
        .about("key newkey", "Renames a key, replacing whatever has the new name."),
    Command::write("renamenx", 3, |call, args| rename(call, args, false).map(Reply::from)).keys(&[Keys::At(1, READ_DELETE), Keys::At(2, CREATE)]).flags(FAST)
        .about("key newkey", "Renames a key, unless the new name is taken."),
    Command::read("scan", -2, scan).tips(&[tip::VARIES, tip::SPECIAL_REQUEST, tip::SPECIAL_RESPONSE])
        .about("cursor [MATCH pattern] [COUNT count] [TYPE type]", "Walks the database a page at a time.")
        .differs("No key is returned twice, and a cursor stays valid after a restart."),
    Command::read("touch", -2, exists).keys(&[Keys::all_from(1, INSPECT)]).flags(FAST).tips(&[tip::MULTI_SHARD, tip::SUM])
        .about("key [key ...]", "Counts how many of the keys exist, and marks them as used."),
    Command::read("type", 2, key_type).keys(&[Keys::At(1, INSPECT)]).flags(FAST)
        .about("key", "Names the type of a key's value."),
    Command::write("unlink", -2, del).keys(&[Keys::all_from(1, REMOVE)]).flags(FAST).tips(&[tip::MULTI_SHARD, tip::SUM])
        .about("key [key ...]", "The same as DEL."),
];

/// KEYS reads this many records at a time, so that its memory follows its matches.
const KEYS_PAGE_LEN: usize = 1000;

const SAME_OBJECT: Error = Error::fixed("ERR source and destination objects are the same");

fn del(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let mut deleted = 0u64;
    for key in args.rest() {
        if call.entry(key)?.delete(call.txn)? {
            call.notify(EventClass::GENERIC, "del", key);
            deleted += 1;
        }
    }
    Ok(deleted.into())
}

fn exists(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let found = args.rest().iter().map(|key| Ok(i64::from(call.entry(key)?.exists())));
    found.sum::<Result<i64>>().map(Reply::from)
}

fn key_type(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(Reply::status(call.entry(args.bytes()?)?.kind().map_or("none", |kind| kind.name())))
}

/// The source and the target of a move or copy between different keys, if it is to go ahead. With
/// them comes the kind of value that the target had. `admit` may refuse the source before the target goes.
fn ends(
    call: &mut Call,
    key: &Bytes,
    to: (Db, &Bytes),
    replace: bool,
    admit: fn(&Entry) -> Result<()>,
) -> Result<Option<(Entry, Entry, Option<Kind>)>> {
    if (call.session.db, key) == to {
        return Err(SAME_OBJECT);
    }
    let source = call.entry(key)?;
    let mut target = call.reading(false, |call| Entry::open(call.txn, to.0, to.1))?;
    if !source.exists() || (target.exists() && !replace) {
        return Ok(None);
    }
    admit(&source)?;
    let old = target.kind();
    // The target is a new key, even where it takes the place of another.
    target.delete(call.txn)?;
    Ok(Some((source, target, old)))
}

fn relocate(
    call: &mut Call,
    key: &Bytes,
    to: (Db, &Bytes),
    replace: bool,
    [left, arrived]: [&'static str; 2],
) -> Result<bool> {
    let Some((mut source, mut target, old)) = ends(call, key, to, replace, |_| Ok(()))? else {
        return Ok(false);
    };
    source.move_to(call.txn, &mut target)?;
    call.notify(EventClass::GENERIC, left, key);
    call.txn.events.raise(EventClass::GENERIC, arrived, to.0, to.1);
    call.notify_overwritten_in(to.0, to.1, old, target.kind());
    Ok(true)
}

fn rename(call: &mut Call, args: &mut Args, replace: bool) -> Result<bool> {
    let (key, new_key) = (args.bytes()?, args.bytes()?);
    if !call.entry(key)?.exists() {
        return Err(Error::NO_SUCH_KEY);
    }
    let events = ["rename_from", "rename_to"];
    Ok(key != new_key && relocate(call, key, (call.session.db, new_key), replace, events)?)
}

fn move_key(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, db) = (args.bytes()?, checked_db(args.int32()?, call.context)?);
    relocate(call, key, (db, key), false, ["move_from", "move_to"]).map(Reply::from)
}

fn copy(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, new_key, mut db, mut replace) =
        (args.bytes()?, args.bytes()?, call.session.db, false);
    while let Some(word) = args.word() {
        match &*word {
            b"replace" => replace = true,
            b"db" => db = checked_db(args.int32()?, call.context)?,
            _ => return Err(Error::SYNTAX),
        }
    }
    let found =
        call.reading(true, |call| ends(call, key, (db, new_key), replace, check_copyable))?;
    let Some((source, mut target, old)) = found else {
        return Ok(false.into());
    };
    source.copy_to(call.txn, &mut target)?;
    call.txn.events.raise(EventClass::GENERIC, "copy_to", db, new_key);
    call.notify_overwritten_in(db, new_key, old, source.kind());
    Ok(true.into())
}

/// Redis cannot copy a Bloom filter, so a Redis that is a replica could not follow.
fn check_copyable(source: &Entry) -> Result<()> {
    match source.kind() {
        Some(Kind::BLOOM) => Err(Error::other("not supported for this module key")),
        _ => Ok(()),
    }
}

/// Keys of the database, or with `cluster-enabled` of this front end's slots, and the next cursor.
fn page_of_keys(call: &mut Call, cursor: u64, count: usize) -> Result<(Vec<(Bytes, Kind)>, u64)> {
    Ok(match call.share() {
        Some(share) => share.scan(call.txn, call.session.db, cursor, count)?,
        None => keyspace::scan(call.txn, call.session.db, cursor, count)?,
    })
}

fn keys(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (pattern, mut found, mut cursor) = (crate::args::pattern(args.bytes()?)?, Vec::new(), 0);
    loop {
        let (page, next) = page_of_keys(call, cursor, KEYS_PAGE_LEN)?;
        for (name, _) in page {
            if scanning::matches(call, pattern, &name)? {
                found.push(name.into());
            }
        }
        if next == 0 {
            return Ok(Reply::Array(found));
        }
        cursor = next;
    }
}

fn scan(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let cursor = scanning::cursor(args)?;
    let options = scanning::Options::parse(args, scanning::Target::Keys)?;
    let (page, next) = page_of_keys(call, cursor, options.count)?;
    let mut found = Vec::new();
    for (name, kind) in page {
        let is_of_kind = options
            .kind
            .as_deref()
            .is_none_or(|it| it.eq_ignore_ascii_case(kind.name().as_bytes()));
        if is_of_kind && options.selects(call, &name)? {
            found.push(name.into());
        }
    }
    Ok(scanning::reply(next, found))
}

/// Looks up the key of an OBJECT subcommand, which raises no event for a miss.
fn object(call: &mut Call, args: &mut Args) -> Result<Entry> {
    call.reading(false, |call| call.entry(args.bytes()?))
}

fn object_encoding(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(object(call, args)?.encoding_name().into())
}

fn object_freq(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (entry, limit) = (object(call, args)?, &call.context.shared.limit);
    match limit.tracked_order() {
        _ if !entry.exists() => Ok(Reply::Null),
        Some(Order::LeastFrequentlyUsed) => {
            Ok(i64::from(limit.heat(entry.id(), call.txn.now_ms()).frequency).into())
        }
        _ => Err(not_tracked("not selected, access frequency")),
    }
}

fn object_idletime(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (entry, limit) = (object(call, args)?, &call.context.shared.limit);
    match limit.tracked_order() {
        _ if !entry.exists() => Ok(Reply::Null),
        Some(Order::LeastFrequentlyUsed) => Err(not_tracked("selected, idle time")),
        _ => Ok((limit.idle_ms(entry.id(), call.txn.now_ms()) / 1000).into()),
    }
}

fn not_tracked(what: &str) -> Error {
    Error::other(format_args!(
        "An LFU maxmemory policy is {what} not tracked. Please note that when switching between \
         policies at runtime LRU and LFU data will take some time to adjust."
    ))
}
