//! Commands for whole databases. None of them scans, except DBSIZE for a share of the slots.

use rutile_data::keyspace::Share;
use rutile_data::{Db, keyspace};

use super::prelude::*;

pub const FAMILY: Family = Family {
    group: "server",
    categories: Categories::KEYSPACE.union(Categories::DANGEROUS),
    commands: COMMANDS,
};

const COMMANDS: &[Command] = &[
    Command::read("dbsize", 1, dbsize)
        .flags(FAST)
        .categories(Categories::KEYSPACE)
        .tips(&[tip::ALL_SHARDS, tip::SUM])
        .about("", "Counts the keys of the selected database."),
    Command::write("flushall", -1, |call, args| flush(call, args, None))
        .tips(&[tip::ALL_SHARDS, tip::ALL_SUCCEEDED])
        .about("[ASYNC | SYNC]", "Empties every database.")
        .differs("It answers at once in either mode, and the space is freed in the background."),
    Command::write("flushdb", -1, |call, args| flush(call, args, Some(call.session.db)))
        .tips(&[tip::ALL_SHARDS, tip::ALL_SUCCEEDED])
        .about("[ASYNC | SYNC]", "Empties the selected database.")
        .differs("It answers at once in either mode, and the space is freed in the background."),
    Command::write("swapdb", 3, swapdb)
        .flags(FAST)
        .about("index1 index2", "Exchanges the contents of two databases."),
];

pub fn checked_db(index: i64, context: Context) -> Result<Db> {
    Db::try_from(index).ok().filter(|db| *db < context.settings.databases).ok_or(Error::NO_SUCH_DB)
}

fn dbsize(call: &mut Call, _: &mut Args) -> Result<Reply> {
    Ok(call.share().unwrap_or(Share::WHOLE).count_keys(call.txn, call.session.db)?.into())
}

fn flush(call: &mut Call, args: &mut Args, only: Option<Db>) -> Result<Reply> {
    let _mode = args.accept("async") || args.accept("sync");
    args.end()?;
    keyspace::flush(call.txn, only)?;
    Ok(Reply::OK)
}

fn swapdb(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let first = args.int32().map_err(|_| Error::other("invalid first DB index"))?;
    let second = args.int32().map_err(|_| Error::other("invalid second DB index"))?;
    keyspace::swap(call.txn, checked_db(first, call.context)?, checked_db(second, call.context)?)?;
    Ok(Reply::OK)
}
