//! Single keys in Redis's serialization.

use rutile_data::Touch;
use rutile_data::transfer::{self, TransferError};
use rutile_rdb::payload::Payload;

use super::prelude::*;
use crate::args::int;

pub const FAMILY: Family = Family {
    group: "generic",
    categories: Categories::KEYSPACE.union(Categories::DANGEROUS),
    commands: COMMANDS,
};

const RESTORE_SYNTAX: &str =
    "key ttl serialized-value [REPLACE] [ABSTTL] [IDLETIME seconds] [FREQ frequency]";

const COMMANDS: &[Command] = &[
    Command::read("dump", 2, dump).keys(&[Keys::At(1, READ)]).categories(Categories::KEYSPACE).tips(&[tip::VARIES])
        .about("key", "Serializes a value.")
        .differs("The bytes differ, as only Bloom filters are packed or compressed, and they state the oldest version of the format that holds the value. They are at most 1 GiB."),
    Command::write("restore", -4, restore).keys(&[Keys::At(1, OVERWRITE)]).flags(GROWS)
        .about(RESTORE_SYNTAX, "Creates a key from the result of DUMP.")
        .differs("It also takes payloads of Valkey. One with a repeated member fails its whole MULTI or script."),
    Command::write("restore-asking", -4, restore).keys(&[Keys::At(1, OVERWRITE)]).flags(GROWS.union(Flags::ASKING))
        .about(RESTORE_SYNTAX, "RESTORE, as the MIGRATE of a node of Redis Cluster sends it."),
];

impl From<TransferError> for Error {
    fn from(fault: TransferError) -> Self {
        match fault {
            TransferError::Txn(error) => error.into(),
            other => Self::other(other),
        }
    }
}

fn dump(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let entry = call.entry(args.bytes()?)?;
    let payload = entry.exists().then(|| transfer::dump(call.txn, entry)).transpose()?;
    Ok(payload.map(Bytes::from).into())
}

fn restore(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, ttl, payload) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let (mut replace, mut is_absolute, mut touch) = (false, false, Touch::Created);
    while let Some(word) = args.word() {
        match &*word {
            b"replace" => replace = true,
            b"absttl" => is_absolute = true,
            b"idletime" if !matches!(touch, Touch::Frequency(_)) => {
                touch = match args.int()? {
                    ..0 => return Err(Error::other("Invalid IDLETIME value, must be >= 0")),
                    seconds => Touch::IdleFor(seconds.try_into().unwrap_or(u32::MAX)),
                };
            }
            b"freq" if !matches!(touch, Touch::IdleFor(_)) => {
                let invalid = |_| Error::other("Invalid FREQ value, must be >= 0 and <= 255");
                touch = Touch::Frequency(args.int()?.try_into().map_err(invalid)?);
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    let mut entry = call.entry(key)?;
    if entry.exists() && !replace {
        return Err(Error::fixed("BUSYKEY Target key name already exists."));
    }
    let expires_at = match int(ttl)? {
        ..0 => return Err(Error::other("Invalid TTL value, must be >= 0")),
        0 => None,
        time if is_absolute => Some(time as u64),
        ttl => Some(ttl.checked_add(call.now_ms()).ok_or(Error::expire_time("restore"))? as u64),
    };
    call.txn.charge(payload.len() as u64 / 1024)?;
    let payload = Payload::open(payload).ok_or(Error::BAD_PAYLOAD)?;
    if !transfer::is_sound(call.txn, payload)? {
        return Err(Error::other("Bad data format"));
    }
    let old = entry.kind();
    let existed = entry.delete(call.txn)?;
    if expires_at.is_some_and(|at| at <= call.txn.expiry_horizon()) {
        if existed {
            call.notify(EventClass::GENERIC, "del", key);
        }
        return Ok(Reply::OK);
    }
    transfer::restore(call.txn, call.session.db, key, payload)?;
    call.notify(EventClass::GENERIC, "restore", key);
    // Even with no expiry, this is where expired fields go and a cap applies.
    let mut restored = call.entry(key)?;
    if restored.exists() {
        call.notify_overwritten(key, old, restored.kind());
    }
    restored.set_expiry(call.txn, expires_at)?;
    restored.touch(call.txn, touch);
    Ok(Reply::OK)
}
