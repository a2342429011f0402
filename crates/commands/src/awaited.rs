//! What a blocked client waits for, and whether a key has it. Looking changes nothing, so a poll
//! needs no write.

use bytes::Bytes;
use foldhash::HashMap;
use rutile_data::stream::{Stream, StreamId};
use rutile_data::{Db, Entry, Kind, Result, Txn};

#[derive(Debug)]
pub enum Awaited {
    /// A key of this type. One of another type does not end the wait.
    Elements(Kind),
    /// An entry after an id, which is given for each key.
    Entries {
        after: HashMap<Bytes, StreamId>,
        /// Replace the command's last words when it runs again, so that `$` is resolved only once.
        ids: Vec<Bytes>,
    },
    /// An entry that is new to a group, or the end of the group or its stream.
    Deliveries {
        group: Bytes,
        /// A pending entry that has been idle for this many milliseconds will do too.
        claims_after: Option<u64>,
    },
}

impl Awaited {
    /// Makes a blocked command's words those with which it is to run again.
    pub fn pin(&self, words: &mut Vec<Bytes>) {
        if let Self::Entries { ids, .. } = self {
            words.truncate(words.len().saturating_sub(ids.len()));
            words.extend_from_slice(ids);
        }
    }

    pub fn ends_with_its_key(&self) -> bool {
        matches!(self, Self::Deliveries { .. })
    }
}

/// One look at a key, which answers for all who wait for it until the key is changed.
pub struct KeyState {
    key: Bytes,
    kind: Option<Kind>,
    stream: Option<Stream>,
    /// Whether the wait is over for the readers of each group that has been asked about.
    groups: HashMap<(Bytes, Option<u64>), bool>,
}

impl KeyState {
    pub fn of(txn: &mut Txn, db: Db, key: &Bytes) -> Result<Self> {
        let entry = Entry::open(txn, db, key)?;
        let kind = entry.kind();
        let stream = if kind == Some(Kind::STREAM) { Stream::of(entry)? } else { None };
        Ok(Self { key: key.clone(), kind, stream, groups: HashMap::default() })
    }

    pub fn exists(&self) -> bool {
        self.kind.is_some()
    }

    /// Whether the command that waits for `awaited` would now get a reply.
    pub fn ends(&mut self, txn: &mut Txn, awaited: &Awaited) -> Result<bool> {
        match (awaited, &mut self.stream) {
            (Awaited::Elements(kind), _) => Ok(self.kind == Some(*kind)),
            (_, None) => Ok(awaited.ends_with_its_key()),
            (Awaited::Entries { after, .. }, Some(stream)) => {
                Ok(after.get(&self.key).is_some_and(|after| stream.top_id() > *after))
            }
            (Awaited::Deliveries { group: name, claims_after }, Some(stream)) => {
                let question = (name.clone(), *claims_after);
                if let Some(known) = self.groups.get(&question) {
                    return Ok(*known);
                }
                let is_over = match (stream.group(txn, name)?, *claims_after) {
                    (None, _) => true,
                    (Some(group), _) if stream.top_id() > group.last_delivered => true,
                    (Some(_), None) => false,
                    // Each run of the command adds to a queue that is not whole yet.
                    (Some(group), Some(least_ms)) => {
                        !group.is_queued()
                            || !stream.claimable(txn, &group, least_ms, 1)?.is_empty()
                    }
                };
                self.groups.insert(question, is_over);
                Ok(is_over)
            }
        }
    }
}
