//! The commands that append to the workload's lists and read them.
//!
//! Besides Redis's lists and strings, a whole database can be a list: each value is a key, numbered
//! by the DBSIZE that its writer saw. Such writers share no key, so only their reads of the whole
//! database can order them. Some appends also flush or swap databases, and put every list back where
//! it was. That changes nothing, unless a transaction straddles it or uses a stale catalog.

use anyhow::Result;

use super::history::{Key, Op, Value};
use crate::support::client::{Command, words};
use crate::support::reply::Reply;

/// The option that gives the lists enough databases.
pub const OPTIONS: [&str; 2] = ["--databases", "10000"];
/// One list in this many is a database.
const KEYS_PER_DATABASE: u64 = 8;
const DATABASES_FOR_LISTS: u64 = 9998;
/// Padding takes lists and strings out of their keys' records within their lifetime.
const VALUE_BYTES: usize = 128;
/// One append to a database in this many flushes it first.
const FLUSH_INTERVAL: u64 = 5;

/// The arguments are the database, the list, the value, and whether to flush.
const APPEND_TO_DATABASE: &str = "redis.call('SELECT', ARGV[1]) \
    if ARGV[4] == 'true' then \
        local names = redis.call('KEYS', '*') redis.call('FLUSHDB') \
        for _, name in ipairs(names) do redis.call('SET', name, 1) end \
    end \
    return redis.call('SET', ARGV[2] .. ':' .. redis.call('DBSIZE') .. ':' .. ARGV[3], 1)";
/// Two values with one number are read as a duplicate, and a wrong DBSIZE as a value of nobody's.
const READ_DATABASE: &str = "redis.call('SELECT', ARGV[1]) \
    local cursor, count, found, values = '0', 0, {}, {} \
    repeat \
        local page = redis.call('SCAN', cursor, 'COUNT', 30) cursor = page[1] \
        for _, name in ipairs(page[2]) do \
            local list, number, value = name:match('(%d+):(%d+):(%d+)') count = count + 1 \
            if list == ARGV[2] then found[#found + 1] = {tonumber(number), value} end \
        end \
    until cursor == '0' \
    if count ~= redis.call('DBSIZE') then return {string.rep('9', 19)} end \
    table.sort(found, function(a, b) return a[1] < b[1] end) \
    for i, it in ipairs(found) do \
        if i > 1 and it[1] == found[i - 1][1] then values[#values + 1] = it[2] end \
        values[#values + 1] = it[2] \
    end \
    return values";
/// Database 0 gets the other keyspace, and all its lists back. The arguments are an append.
const SWAP_AND_APPEND: &str = "\
    for _, name in ipairs(redis.call('KEYS', '[kl]*')) do redis.call('MOVE', name, 1) end \
    redis.call('SWAPDB', 0, 1) return redis.call(unpack(ARGV))";

pub fn is_database(key: Key) -> bool {
    key % KEYS_PER_DATABASE == KEYS_PER_DATABASE - 1
}

/// Whether an append swaps the databases. That moves every list, so it gets rarer as they get more.
fn swaps(key: Key, value: Value, least_interval: u64) -> bool {
    value % least_interval.max(key.next_power_of_two()) == least_interval / 2
}

/// The command for an operation. About one append in `swap_interval` swaps databases 0 and 1.
pub fn command(op: &Op, swap_interval: u64) -> Command {
    let eval =
        |script: &str, rest: &str| [vec!["EVAL".into(), script.into()], words(rest)].concat();
    let db = 2 + op.key() / KEYS_PER_DATABASE % DATABASES_FOR_LISTS;
    match *op {
        Op::Append(key, value) if is_database(key) => {
            let flushes = value.is_multiple_of(FLUSH_INTERVAL);
            eval(APPEND_TO_DATABASE, &format!("0 {db} {key} {value:0VALUE_BYTES$} {flushes}"))
        }
        Op::Read(key, _) if is_database(key) => eval(READ_DATABASE, &format!("0 {db} {key}")),
        Op::Append(key, value) if swaps(key, value, swap_interval) => {
            eval(SWAP_AND_APPEND, &format!("0 {}", plain_line(op)))
        }
        _ => words(&plain_line(op)),
    }
}

/// Even keys are lists, and odd ones are strings.
fn plain_line(op: &Op) -> String {
    match (op, op.key().is_multiple_of(2)) {
        (Op::Append(key, value), true) => format!("RPUSH k{key} {value:0VALUE_BYTES$}"),
        (Op::Append(key, value), false) => format!("APPEND k{key} {value:0VALUE_BYTES$}"),
        (Op::Read(key, _), true) => format!("LRANGE k{key} 0 -1"),
        (Op::Read(key, _), false) => format!("GET k{key}"),
    }
}

/// The values in the reply to a read.
pub fn values(reply: &Reply) -> Result<Vec<Value>> {
    let bytes = match reply {
        Reply::Nil => Vec::new(),
        Reply::Array(items) => items.iter().map(Reply::bytes).collect::<Result<Vec<_>>>()?.concat(),
        other => other.bytes()?.to_vec(),
    };
    bytes.chunks(VALUE_BYTES).map(|digits| Ok(str::from_utf8(digits)?.parse()?)).collect()
}
