//! The commands in a shard's stream, some of which mean less here than they say.

use bytes::Bytes;
use rutile_commands::args::Word;
use rutile_commands::{Call, Invocation, Replay};
use rutile_data::shards::{Shard, SlotSet};
use rutile_data::{SLOTS, Slot, slot_of};
use rutile_resp::parse_int;

use crate::replication::apply::{Applied, Command, session_in};

pub enum ShardCommand {
    /// A command on the keys of one slot, or on none.
    Data(Invocation),
    /// A change to the functions, which other shards may have made already.
    Function(Invocation),
    /// Deletes the shard's keys.
    Flush,
    /// Deletes its keys in some slots.
    Trim(SlotSet),
}

impl ShardCommand {
    /// `None` for a command that changes no data.
    pub fn admit(mut words: Vec<Bytes>) -> Result<Option<Self>, String> {
        let word = |at: usize| Word::new(words.get(at).map_or(&[], |word| word));
        let (name, second) = (word(0), word(1));
        let command = match (&name[..], &second[..]) {
            // Masters tell their replicas how far a migration has got, Valkey's also with SETSLOT.
            (b"select", b"0") | (b"cluster", b"syncslots" | b"setslot") => return Ok(None),
            (b"select" | b"move" | b"swapdb", _) => {
                return Err("of a cluster, only database 0 can be followed".into());
            }
            (b"flushall" | b"flushdb", _) => Self::Flush,
            (b"trimslots", b"ranges") => Self::Trim(ranges(words.get(3..).unwrap_or_default())?),
            // After the pairs there may be SYNC or ASYNC.
            (b"sflush", _) => Self::Trim(ranges(&words[1..])?),
            (b"cluster", b"flushslot") if words.len() > 2 => {
                Self::Trim(ranges(&[words[2].clone(), words[2].clone()])?)
            }
            (b"function", _) => {
                let replace = Bytes::from_static(b"replace");
                match (&second[..], words.len()) {
                    (b"load", 3) => words.insert(2, replace),
                    (b"restore", 3) => words.push(replace),
                    (b"restore", 4) if words[3].eq_ignore_ascii_case(b"append") => {
                        words[3] = replace
                    }
                    _ => {}
                }
                Self::Function(Replay::admit(words)?)
            }
            (b"copy", _) => {
                // `DB 0` must not lead out of a hidden database.
                let is_db = |at: &usize| words[*at].eq_ignore_ascii_case(b"db");
                if let Some(at) = (3..words.len() - 1).find(is_db) {
                    if words[at + 1] != "0" {
                        return Err("of a cluster, only database 0 can be followed".into());
                    }
                    words.drain(at..at + 2);
                }
                Self::Data(Replay::admit(words)?)
            }
            _ => Self::Data(Replay::admit(words)?),
        };
        Ok(Some(command))
    }
}

/// From pairs of a first and a last slot.
fn ranges(words: &[Bytes]) -> Result<SlotSet, String> {
    let slot = |word| Slot::try_from(parse_int(word)?).ok().filter(|slot| *slot < SLOTS);
    let ranges = words.as_chunks().0.iter().map(|[first, last]: &[Bytes; 2]| {
        Some(slot(first)?..=slot(last)?).filter(|range| !range.is_empty())
    });
    ranges.collect::<Option<_>>().ok_or_else(|| "a range of slots is malformed".into())
}

impl Command for ShardCommand {
    type State = Shard;

    fn apply(&self, call: &mut Call, shard: &mut Shard) -> rutile_data::Result<Applied> {
        match self {
            Self::Data(invocation) => {
                let slot = invocation.keys().next().map(|key| slot_of(key));
                let db = slot.map_or(Ok(0), |slot| shard.place(call.txn, slot))?;
                let session = &mut session_in(db);
                Replay::run(&mut Call { txn: call.txn, session, context: call.context }, invocation)
            }
            // A shard that lags repeats changes that are past here. It catches up with those that follow.
            Self::Function(invocation) => Ok(Replay::run(call, invocation)?.or_else(|cause| {
                let is_past =
                    cause.ends_with("already exists") || cause.ends_with("Library not found");
                if is_past { Ok(()) } else { Err(cause) }
            })),
            Self::Flush => shard.flush(call.txn).map(Ok),
            Self::Trim(slots) => {
                shard.trim(slots);
                Ok(Ok(()))
            }
        }
    }
}
