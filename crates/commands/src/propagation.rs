//! How a command gets into the change log.
//!
//! Hashes, streams, Bloom filters, expiry times, caps and whole databases log their own changes. Any other change is
//! logged as the key's whole new state, which is always right. That costs the key's size, so commands
//! that change a part of a key are logged as they were sent if they are listed here, or else say what
//! they have done through [`Call::log_as`].

use bytes::Bytes;
use rutile_resp::Reply;

use crate::args::Word;
use crate::command::Categories;
use crate::{Call, Error, Invocation, Result};

pub fn run_logged(
    invocation: &Invocation,
    call: &mut Call,
    run: impl FnOnce(&mut Call) -> Result<Reply>,
) -> Result<Reply> {
    // The command must not be taken for the cause of what was changed before it.
    call.txn.log_changed_keys()?;
    let result = run(call);
    match &result {
        Err(Error::Txn(_)) => {}
        Ok(_) if is_repeatable(invocation) => call.txn.log_as(call.session.db, &invocation.words),
        _ => call.txn.log_changed_keys()?,
    }
    result
}

/// Whether the same words do the same on any replica that has the keys' types, whatever its clock, its
/// options and its encodings.
fn is_repeatable(Invocation { command, words }: &Invocation) -> bool {
    match command.name {
        "set" => words.len() == 3,
        "bitop" => matches!(&*Word::new(&words[1]), b"and" | b"or" | b"xor" | b"not"),
        "append" | "decr" | "decrby" | "incr" | "incrby" | "mset" | "setrange" => true,
        "bitfield" | "setbit" | "pfadd" | "pfcount" => true,
        "bf.loadchunk" => true,
        "copy" | "del" | "move" | "rename" | "renamenx" | "unlink" => true,
        "linsert" | "lpush" | "lpushx" | "lrem" | "lset" | "ltrim" | "rpush" | "rpushx" => true,
        "sadd" | "sdiffstore" | "sinterstore" | "smove" | "srem" | "sunionstore" => true,
        "zrem" => true,
        _ if command.categories.contains(Categories::JSON) => true,
        "zincrby" => is_decimal(&words[2]),
        "zadd" => after_options(words).iter().step_by(2).all(is_decimal),
        "geoadd" => {
            after_options(words).chunks(3).flat_map(|place| place.iter().take(2)).all(is_decimal)
        }
        "ardel" | "ardelrange" | "arinsert" | "armset" | "arring" | "arseek" | "arset" => true,
        _ => false,
    }
}

/// Redis also reads numbers in hexadecimal, and Valkey does not.
fn is_decimal(number: &Bytes) -> bool {
    str::from_utf8(number).is_ok_and(|text| text.parse::<f64>().is_ok())
}

/// What follows the key and the options of ZADD or GEOADD.
fn after_options(words: &[Bytes]) -> &[Bytes] {
    let is_option = |word: &&Bytes| {
        matches!(&*Word::new(word), b"nx" | b"xx" | b"gt" | b"lt" | b"ch" | b"incr")
    };
    &words[2 + words[2..].iter().take_while(is_option).count()..]
}

impl Call<'_, '_> {
    /// Logs all that the command has changed so far as the command in `words`.
    pub(crate) fn log_as<W: AsRef<[Bytes]>>(&mut self, words: impl FnOnce() -> W) {
        if self.txn.has_unlogged_changes() {
            self.txn.log_as(self.session.db, words().as_ref());
        }
    }
}
