//! Hashes.

use rutile_data::{Hash, Picks};
use rutile_resp::{int_bytes, parse_int};
use smallvec::SmallVec;

use super::prelude::*;
use super::{sampling, scanning};
use crate::long_double::LongDouble;

pub const FAMILY: Family =
    Family { group: "hash", categories: Categories::HASH, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::write("hdel", -3, hdel)
        .keys(&[Keys::At(1, DELETE)])
        .flags(FAST)
        .about("key field [field ...]", "Removes fields, and the hash with its last one."),
    Command::read("hexists", 3, |call, args| Ok(value_len(call, args)?.is_some().into()))
        .keys(&[Keys::At(1, INSPECT)])
        .flags(FAST)
        .about("key field", "Tells whether a hash has a field."),
    Command::read("hget", 3, hget)
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key field", "Reads one field."),
    Command::read("hgetall", 2, |call, args| all(call, args, true).map(Reply::map))
        .keys(&[Keys::At(1, READ)])
        .tips(&[tip::UNORDERED])
        .about("key", "Reads every field and its value."),
    Command::write("hincrby", 4, hincrby)
        .keys(&[Keys::At(1, READ_UPDATE)])
        .flags(GROWS_FAST)
        .about(
            "key field increment",
            "Adds an integer to a field, counting a missing one as zero.",
        ),
    Command::write("hincrbyfloat", 4, hincrbyfloat)
        .keys(&[Keys::At(1, READ_UPDATE)])
        .flags(GROWS_FAST)
        .about(
            "key field increment",
            "Adds a decimal number to a field, counting a missing one as zero.",
        ),
    Command::read("hkeys", 2, hkeys)
        .keys(&[Keys::At(1, READ)])
        .tips(&[tip::UNORDERED])
        .about("key", "Lists the names of the fields."),
    Command::read("hlen", 2, |call, args| Ok(call.hash(args.bytes()?)?.len().into()))
        .keys(&[Keys::At(1, INSPECT)])
        .flags(FAST)
        .about("key", "Counts the fields."),
    Command::read("hmget", -3, hmget)
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key field [field ...]", "Reads several fields."),
    Command::write("hmset", -4, |call, args| hset(call, args).map(|_| Reply::OK))
        .keys(&[Keys::At(1, UPDATE)])
        .flags(GROWS_FAST)
        .about("key field value [field value ...]", "An old form of HSET that answers OK."),
    Command::read("hrandfield", -2, hrandfield)
        .keys(&[Keys::At(1, READ)])
        .tips(&[tip::VARIES])
        .about(
            "key [count [WITHVALUES]]",
            "Picks fields at random. With a negative count they may repeat.",
        )
        .differs("A count below -10,000,000 is refused."),
    Command::read("hscan", -3, hscan).keys(&[Keys::At(1, READ)]).tips(&[tip::VARIES]).about(
        "key cursor [MATCH pattern] [COUNT count] [NOVALUES]",
        "Walks a hash a page at a time.",
    ),
    Command::write("hset", -4, hset).keys(&[Keys::At(1, UPDATE)]).flags(GROWS_FAST).about(
        "key field value [field value ...]",
        "Stores fields, and counts those that are new.",
    ),
    Command::write("hsetnx", 4, hsetnx)
        .keys(&[Keys::At(1, INSERT)])
        .flags(GROWS_FAST)
        .about("key field value", "Stores a field unless it exists."),
    Command::read("hstrlen", 3, |call, args| Ok(value_len(call, args)?.unwrap_or(0).into()))
        .keys(&[Keys::At(1, INSPECT)])
        .flags(FAST)
        .about("key field", "Counts the bytes of a field's value."),
    Command::read("hvals", 2, hvals)
        .keys(&[Keys::At(1, READ)])
        .tips(&[tip::UNORDERED])
        .about("key", "Lists the values of the fields."),
];

fn hget(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(call.hash(args.bytes()?)?.get(call.txn, args.bytes()?)?.into())
}

fn hmget(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (hash, fields) = (call.hash(args.bytes()?)?, args.rest());
    hash.prefetch(call.txn, fields)?;
    let values = fields.iter().map(|field| Ok(hash.get(call.txn, field)?.into()));
    values.collect::<Result<_>>().map(Reply::Array)
}

fn value_len(call: &mut Call, args: &mut Args) -> Result<Option<u64>> {
    Ok(call.hash(args.bytes()?)?.field_len_and_expiry(call.txn, args.bytes()?)?.map(|(len, _)| len))
}

fn all(call: &mut Call, args: &mut Args, with_values: bool) -> Result<Vec<(Bytes, Bytes)>> {
    Ok(call.hash(args.bytes()?)?.all(call.txn, with_values)?)
}

fn hkeys(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(Reply::array(all(call, args, false)?.into_iter().map(|(name, _)| name)))
}

fn hvals(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(Reply::array(all(call, args, true)?.into_iter().map(|(_, value)| value)))
}

fn hset(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, pairs) = (args.bytes()?, args.pairs()?);
    let mut hash = call.hash(key)?;
    hash.prefetch(call.txn, pairs.iter().map(|[field, _]| field))?;
    let mut added = 0;
    for [field, value] in pairs {
        added += i64::from(hash.set(call.txn, field.clone(), value.clone(), None)?);
    }
    hash.save(call.txn)?;
    call.notify_fields("hset", key, pairs.iter().map(|[field, _]| field));
    Ok(added.into())
}

fn hsetnx(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let exists = value_len(call, &mut args.clone())?.is_some();
    if exists { Ok(false.into()) } else { hset(call, args) }
}

fn hdel(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, fields) = (args.bytes()?, args.rest());
    let mut hash = call.hash(key)?;
    hash.prefetch(call.txn, fields)?;
    let mut removed = SmallVec::<[&Bytes; 8]>::new();
    for field in fields {
        removed.extend(hash.remove(call.txn, field)?.then_some(field));
    }
    hash.save(call.txn)?;
    call.notify_fields_removed(key, removed.iter().copied(), hash.is_empty());
    Ok(removed.len().into())
}

/// Stores a field's new value and keeps its expiry.
fn update(call: &mut Call, mut hash: Hash, field: &Bytes, value: Bytes) -> Result<()> {
    let expires_at =
        hash.field_len_and_expiry(call.txn, field)?.and_then(|(_, expires_at)| expires_at);
    hash.set(call.txn, field.clone(), value, expires_at)?;
    Ok(hash.save(call.txn)?)
}

fn hincrby(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, field, increment) = (args.bytes()?, args.bytes()?, args.int()?);
    let hash = call.hash(key)?;
    let old = hash.get(call.txn, field)?.map_or(Some(0), |value| parse_int(&value));
    let old = old.ok_or(Error::fixed("ERR hash value is not an integer"))?;
    let new = old.checked_add(increment).ok_or(Error::OVERFLOW)?;
    update(call, hash, field, int_bytes(new))?;
    call.notify_fields("hincrby", key, [field]);
    Ok(new.into())
}

fn hincrbyfloat(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, field) = (args.bytes()?, args.bytes()?);
    let increment = LongDouble::parse(args.bytes()?).ok_or(Error::NOT_FLOAT)?;
    if !increment.is_finite() {
        return Err(Error::other("value is NaN or Infinity"));
    }
    let hash = call.hash(key)?;
    let old = hash
        .get(call.txn, field)?
        .map_or(Some(LongDouble::ZERO), |value| LongDouble::parse(&value));
    let old = old.ok_or(Error::fixed("ERR hash value is not a float"))?;
    let new = old.sum_text(increment).ok_or(Error::NOT_FINITE)?;
    update(call, hash, field, new.clone())?;
    call.notify_fields("hincrbyfloat", key, [field]);
    Ok(new.into())
}

fn hrandfield(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    if args.is_empty() {
        let picked = call.hash(key)?.sample(call.txn, Picks::Distinct(1), false)?;
        return Ok(picked.into_iter().next().map(|(name, _)| name).into());
    }
    let (count, with_values) = sampling::count_and_flag(args, "withvalues")?;
    let mut hash = call.hash(key)?;
    let picked =
        hash.sample(call.txn, sampling::picks(count, hash.len())?, with_values)?.into_iter();
    Ok(match with_values {
        true => Reply::Pairs(picked.map(|(name, value)| (name.into(), value.into())).collect()),
        false => Reply::array(picked.map(|(name, _)| name)),
    })
}

fn hscan(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, cursor) = (args.bytes()?, scanning::cursor(args)?);
    let hash = call.hash(key)?;
    if hash.is_empty() {
        return Ok(scanning::reply(0, Vec::new()));
    }
    let options = scanning::Options::parse(args, scanning::Target::Hash)?;
    let (fields, next) = hash.scan(call.txn, cursor, options.count, options.with_values)?;
    let mut items = Vec::new();
    for (name, value) in fields {
        if options.selects(call, &name)? {
            items.push(name.into());
            items.extend(options.with_values.then(|| value.into()));
        }
    }
    Ok(scanning::reply(next, items))
}
