//! The expiry of keys.

use super::prelude::*;
use super::timing::{Condition, MILLISECONDS, SECONDS, Timing, UNIX_MILLISECONDS, UNIX_SECONDS};
use crate::args::int;

pub const FAMILY: Family =
    Family { group: "generic", categories: Categories::KEYSPACE, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::write("expire", -3, |call, args| expire(call, args, SECONDS))
        .keys(&[Keys::At(1, UPDATE)])
        .flags(FAST)
        .about("key seconds [NX | XX | GT | LT]", "Makes a key expire after some seconds."),
    Command::write("expireat", -3, |call, args| expire(call, args, UNIX_SECONDS))
        .keys(&[Keys::At(1, UPDATE)])
        .flags(FAST)
        .about(
            "key unix-time-seconds [NX | XX | GT | LT]",
            "Makes a key expire at a Unix time in seconds.",
        ),
    Command::write("pexpire", -3, |call, args| expire(call, args, MILLISECONDS))
        .keys(&[Keys::At(1, UPDATE)])
        .flags(FAST)
        .about(
            "key milliseconds [NX | XX | GT | LT]",
            "Makes a key expire after some milliseconds.",
        ),
    Command::write("pexpireat", -3, |call, args| expire(call, args, UNIX_MILLISECONDS))
        .keys(&[Keys::At(1, UPDATE)])
        .flags(FAST)
        .about(
            "key unix-time-milliseconds [NX | XX | GT | LT]",
            "Makes a key expire at a Unix time in milliseconds.",
        ),
    Command::read("ttl", 2, |call, args| ttl(call, args, SECONDS))
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .tips(&[tip::VARIES])
        .about("key", "Tells how many seconds a key has left."),
    Command::read("pttl", 2, |call, args| ttl(call, args, MILLISECONDS))
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .tips(&[tip::VARIES])
        .about("key", "Tells how many milliseconds a key has left."),
    Command::read("expiretime", 2, |call, args| ttl(call, args, UNIX_SECONDS))
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key", "Tells when a key expires, in Unix seconds."),
    Command::read("pexpiretime", 2, |call, args| ttl(call, args, UNIX_MILLISECONDS))
        .keys(&[Keys::At(1, READ)])
        .flags(FAST)
        .about("key", "Tells when a key expires, in Unix milliseconds."),
    Command::write("persist", 2, persist)
        .keys(&[Keys::At(1, UPDATE)])
        .flags(FAST)
        .about("key", "Stops a key from expiring."),
];

fn conditions(args: &mut Args) -> Result<Vec<Condition>> {
    let parse = |text: &Bytes| {
        Condition::of_option(&Word::new(text))
            .ok_or_else(|| Error::quoting("Unsupported option ", text, ""))
    };
    let all = args.rest().iter().map(parse).collect::<Result<Vec<_>>>()?;
    if all.contains(&Condition::Unset) && all.iter().any(|other| *other != Condition::Unset) {
        return Err(Error::other(
            "NX and XX, GT or LT options at the same time are not compatible",
        ));
    }
    if all.contains(&Condition::Later) && all.contains(&Condition::Earlier) {
        return Err(Error::other("GT and LT options at the same time are not compatible"));
    }
    Ok(all)
}

fn expire(call: &mut Call, args: &mut Args, timing: Timing) -> Result<Reply> {
    let (key, amount, conditions) = (args.bytes()?, args.bytes()?, conditions(args)?);
    let deadline =
        timing.deadline(int(amount)?, call).ok_or_else(|| Error::expire_time(args.command))?;
    let mut entry = call.entry(key)?;
    if !entry.exists()
        || !conditions.iter().all(|condition| condition.allows(entry.expires_at(), deadline))
    {
        return Ok(false.into());
    }
    if deadline <= call.txn.expiry_horizon() as i64 {
        entry.delete(call.txn)?;
        call.notify(EventClass::GENERIC, "del", key);
    } else {
        entry.set_expiry(call.txn, Some(deadline as u64))?;
        call.notify(EventClass::GENERIC, "expire", key);
    }
    Ok(true.into())
}

fn ttl(call: &mut Call, args: &mut Args, timing: Timing) -> Result<Reply> {
    let entry = call.entry(args.bytes()?)?;
    Ok(Reply::Integer(match entry.expires_at() {
        Some(deadline) => timing.amount(deadline, 500, call),
        None if entry.exists() => -1,
        None => -2,
    }))
}

fn persist(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let mut entry = call.entry(key)?;
    let expires = entry.expires_at().is_some();
    if expires {
        entry.set_expiry(call.txn, None)?;
        call.notify(EventClass::GENERIC, "persist", key);
    }
    Ok(expires.into())
}
