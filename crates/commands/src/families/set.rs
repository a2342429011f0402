//! Sets.

use rutile_data::SetOperation::{self, Difference, Intersection, Union};
use rutile_data::{Combination, Picks, Set};

use super::prelude::*;
use super::{sampling, scanning};

pub const FAMILY: Family = Family { group: "set", categories: Categories::SET, commands: COMMANDS };

const SOURCES: &[Keys] = &[Keys::all_from(1, READ)];
const DESTINATION_AND_SOURCES: &[Keys] = &[Keys::At(1, OVERWRITE), Keys::all_from(2, READ)];

const COMMANDS: &[Command] = &[
    Command::write("sadd", -3, sadd)
        .keys(&[Keys::At(1, INSERT)])
        .flags(GROWS_FAST)
        .about("key member [member ...]", "Adds members, and counts those that are new."),
    Command::read("scard", 2, |call, args| Ok(call.set(args.bytes()?)?.len().into()))
        .keys(&[Keys::At(1, INSPECT)])
        .flags(FAST)
        .about("key", "Counts the members."),
    Command::read("sdiff", -2, |call, args| combine(call, args, Difference))
        .keys(SOURCES)
        .tips(&[tip::UNORDERED])
        .about("key [key ...]", "Lists the members of the first set that are in no other."),
    Command::write("sdiffstore", -3, |call, args| store(call, args, Difference))
        .keys(DESTINATION_AND_SOURCES)
        .flags(GROWS)
        .about("destination key [key ...]", "Replaces a key with the result of SDIFF."),
    Command::read("sinter", -2, |call, args| combine(call, args, Intersection))
        .keys(SOURCES)
        .tips(&[tip::UNORDERED])
        .about("key [key ...]", "Lists the members that all the sets share."),
    Command::read("sintercard", -3, sintercard).keys(&[Keys::Counted(1, READ)]).about(
        "numkeys key [key ...] [LIMIT limit]",
        "Counts the members that all the sets share, and stops at the limit.",
    ),
    Command::write("sinterstore", -3, |call, args| store(call, args, Intersection))
        .keys(DESTINATION_AND_SOURCES)
        .flags(GROWS)
        .about("destination key [key ...]", "Replaces a key with the result of SINTER."),
    Command::read("sismember", 3, sismember)
        .keys(&[Keys::At(1, INSPECT)])
        .flags(FAST)
        .about("key member", "Tells whether a set has a member."),
    Command::read("smembers", 2, smembers)
        .keys(&[Keys::At(1, READ)])
        .tips(&[tip::UNORDERED])
        .about("key", "Lists every member."),
    Command::read("smismember", -3, smismember)
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key member [member ...]", "Tells for each member whether a set has it."),
    Command::write("smove", 4, smove)
        .keys(&[Keys::At(1, READ_DELETE), Keys::At(2, INSERT)])
        .flags(FAST)
        .about("source destination member", "Moves a member from one set to another."),
    Command::write("spop", -2, spop)
        .keys(&[Keys::At(1, READ_DELETE)])
        .flags(FAST)
        .tips(&[tip::VARIES])
        .about("key [count]", "Removes members at random, and returns them."),
    Command::read("srandmember", -2, srandmember)
        .keys(&[Keys::At(1, READ)])
        .tips(&[tip::VARIES])
        .about("key [count]", "Picks members at random. With a negative count they may repeat.")
        .differs("A count below -10,000,000 is refused."),
    Command::write("srem", -3, srem)
        .keys(&[Keys::At(1, DELETE)])
        .flags(FAST)
        .about("key member [member ...]", "Removes members, and the set with its last one."),
    Command::read("sscan", -3, sscan)
        .keys(&[Keys::At(1, READ)])
        .tips(&[tip::VARIES])
        .about("key cursor [MATCH pattern] [COUNT count]", "Walks a set a page at a time."),
    Command::read("sunion", -2, |call, args| combine(call, args, Union))
        .keys(SOURCES)
        .tips(&[tip::UNORDERED])
        .about("key [key ...]", "Lists the members that are in any of the sets."),
    Command::write("sunionstore", -3, |call, args| store(call, args, Union))
        .keys(DESTINATION_AND_SOURCES)
        .flags(GROWS)
        .about("destination key [key ...]", "Replaces a key with the result of SUNION."),
];

fn set_reply(members: Vec<Bytes>) -> Reply {
    Reply::Set(members.into_iter().map(Reply::from).collect())
}

fn sadd(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let mut set = call.set(key)?;
    let added = set.add(call.txn, args.rest())?;
    set.save(call.txn)?;
    if added > 0 {
        call.notify(EventClass::SET, "sadd", key);
    }
    Ok(added.into())
}

fn srem(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let mut set = call.set(key)?;
    let removed = set.remove(call.txn, args.rest())?;
    if removed > 0 {
        call.notify_removal(EventClass::SET, "srem", key, set.is_empty());
    }
    set.save(call.txn)?;
    Ok(removed.into())
}

fn sismember(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(call.set(args.bytes()?)?.contains(call.txn, args.bytes()?)?.into())
}

fn smismember(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(Reply::array(call.set(args.bytes()?)?.contains_each(call.txn, args.rest())?))
}

fn smembers(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(set_reply(call.set(args.bytes()?)?.all(call.txn)?))
}

fn smove(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (from, to, member) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let mut source = call.set(from)?;
    // Redis does not check the destination's type when the source is missing.
    if source.is_empty() || from == to {
        return Ok(source.contains(call.txn, member)?.into());
    }
    let (mut destination, member) = (call.set(to)?, std::slice::from_ref(member));
    if source.remove(call.txn, member)? == 0 {
        return Ok(false.into());
    }
    let added = destination.add(call.txn, member)?;
    call.notify_removal(EventClass::SET, "srem", from, source.is_empty());
    source.save(call.txn)?;
    destination.save(call.txn)?;
    if added > 0 {
        call.notify(EventClass::SET, "sadd", to);
    }
    Ok(true.into())
}

fn spop(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let count = match args.len() {
        0 => None,
        1 => Some(args.at_least(0, Error::NOT_POSITIVE)?),
        _ => return Err(Error::SYNTAX),
    };
    let mut set = call.set(key)?;
    let mut popped = set.pop(call.txn, count.unwrap_or(1))?;
    if !popped.is_empty() {
        call.notify_removal(EventClass::SET, "spop", key, set.is_empty());
    }
    set.save(call.txn)?;
    call.log_as(|| [&["SREM".into(), key.clone()], &popped[..]].concat());
    Ok(if count.is_some() { set_reply(popped) } else { popped.pop().into() })
}

fn srandmember(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let count = match args.len() {
        0 => return Ok(call.set(key)?.sample(call.txn, Picks::Distinct(1))?.pop().into()),
        1 => args.int_in(-i64::MAX..=i64::MAX)?,
        _ => return Err(Error::SYNTAX),
    };
    let set = call.set(key)?;
    Ok(Reply::array(set.sample(call.txn, sampling::picks(count, set.len())?)?))
}

fn sscan(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, cursor) = (args.bytes()?, scanning::cursor(args)?);
    let set = call.set(key)?;
    if set.is_empty() {
        return Ok(scanning::reply(0, Vec::new()));
    }
    let options = scanning::Options::parse(args, scanning::Target::Set)?;
    let (members, next) = set.scan(call.txn, cursor, options.count)?;
    let mut items = Vec::new();
    for member in members {
        if options.selects(call, &member)? {
            items.push(member.into());
        }
    }
    Ok(scanning::reply(next, items))
}

/// Every key's type is checked, even after a missing one has settled the result.
fn open_all(call: &mut Call, keys: &[Bytes]) -> Result<Vec<Set>> {
    call.reading(true, |call| keys.iter().map(|key| call.set(key)).collect())
}

fn combine(call: &mut Call, args: &mut Args, operation: SetOperation) -> Result<Reply> {
    let sets = open_all(call, args.rest())?;
    Ok(set_reply(Combination::new(call.txn, operation, sets)?.members(call.txn)?))
}

fn store(call: &mut Call, args: &mut Args, operation: SetOperation) -> Result<Reply> {
    let (key, sets) = (args.bytes()?, open_all(call, args.rest())?);
    let destination = call.entry(key)?;
    let kinds = (destination.kind(), Kind::SET);
    let len = Combination::new(call.txn, operation, sets)?.store(call.txn, destination)?;
    call.notify_stored(EventClass::SET, args.command, key, kinds, len);
    Ok(len.into())
}

fn sintercard(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let count = args.at_least(1, Error::NO_KEYS)?;
    let keys = args.several(count);
    let keys =
        keys.ok_or(Error::fixed("ERR Number of keys can't be greater than number of args"))?;
    let mut limit = 0;
    while !args.is_empty() {
        if args.len() < 2 || !args.accept("limit") {
            return Err(Error::SYNTAX);
        }
        limit = args.at_least(0, Error::fixed("ERR LIMIT can't be negative"))?;
    }
    let (sets, limit) = (open_all(call, keys)?, if limit == 0 { u64::MAX } else { limit });
    Ok(Combination::count_common(call.txn, sets, limit)?.into())
}
