//! MIGRATE.

use std::time::Duration;

use rutile_commands::args::int;
use rutile_commands::command::KeyUse;

use super::prelude::*;
use crate::transfer::Migration;

pub const FAMILY: Family = Family {
    group: "generic",
    categories: Categories::KEYSPACE.union(Categories::DANGEROUS),
    commands: COMMANDS,
};

const MIGRATED: &[Keys] =
    &[Keys::MigrateOne(READ_DELETE), Keys::MigrateMany(READ_DELETE.union(KeyUse::INCOMPLETE))];

const COMMANDS: &[Command] = &[
    Command::new("migrate", -6, Handler::Effect(migrate)).keys(MIGRATED).flags(Flags::WRITE).tips(&[tip::VARIES])
        .about("host port key destination-db timeout [COPY] [REPLACE] [AUTH password | AUTH2 username password] [KEYS key [key ...]]", "Moves keys to another server.")
        .differs("It is refused in MULTI and in scripts. Only writers of its keys wait for it, and its connection is not kept for the next."),
];

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);

fn migrate(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let (address, port, key) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let (target_db, timeout) = (args.bytes()?, args.bytes()?);
    let (mut keys, mut credentials) = (std::slice::from_ref(key), &[][..]);
    let (mut copies, mut replaces) = (false, false);
    while let Some(word) = args.word() {
        match &*word {
            b"copy" => copies = true,
            b"replace" => replaces = true,
            b"auth" => credentials = args.several(1).ok_or(Error::SYNTAX)?,
            b"auth2" => credentials = args.several(2).ok_or(Error::SYNTAX)?,
            b"keys" if key.is_empty() => keys = args.rest(),
            b"keys" => {
                return Err(Error::other(
                    "When using MIGRATE KEYS option, the key argument must be set to the empty string",
                ));
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    let timeout = u64::try_from(int(timeout)?).ok().filter(|ms| *ms > 0);
    context.services()?.migrate(Migration {
        db: session.db,
        keys: keys.to_vec(),
        host: String::from_utf8_lossy(address).into_owned(),
        // As in Redis, a port that makes no sense is one that cannot be reached.
        port: int(port).ok().and_then(|port| port.try_into().ok()).unwrap_or(0),
        target_db: int(target_db)?,
        timeout: timeout.map_or(DEFAULT_TIMEOUT, Duration::from_millis),
        credentials: credentials.to_vec(),
        copies,
        replaces,
    })
}
