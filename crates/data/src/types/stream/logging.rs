//! A stream's changes in the change log. Whichever command has made them, they are logged with ids
//! and times spelled out, and with trims exact, since a replica's nodes need not be these.
//!
//! As in Redis, the times at which a consumer was seen and active are not logged.

use bytes::Bytes;
use rutile_resp::int_bytes;
use rutile_txn::Result;

use super::{Group, IdempotenceLimits, Pending, Stream, StreamId};
use crate::keyspace::effects::Words;
use crate::keyspace::txn::Txn;

/// A stream of up to this many entries is logged whole where no commands make exactly its change.
const MAX_RESENT_ENTRIES: u64 = 256;

pub(super) enum Change {
    Added(StreamId, Vec<Bytes>),
    Deleted(StreamId),
    /// The oldest entries have gone, and left this many.
    TrimmedTo(u64),
    /// A trim has taken an entry from behind one that had to stay.
    TrimmedOut(StreamId),
    GroupAdded(Group),
    GroupMoved(Group),
    GroupRemoved(Group),
    ConsumerAdded(Group, Bytes),
    ConsumerRemoved(Group, Bytes),
    Pending(Group, Pending),
    Acknowledged(Group, StreamId),
    ProducerLimits(IdempotenceLimits),
    Message {
        producer: Bytes,
        name: Bytes,
        id: StreamId,
    },
}

/// What has changed since a stream was opened, if the transaction is logged.
#[derive(Default)]
pub(super) struct Changes {
    list: Vec<Change>,
    has_set_counters: bool,
}

impl Changes {
    pub fn note(&mut self, txn: &Txn, change: impl FnOnce() -> Change) {
        if !txn.is_logged() {
            return;
        }
        match (self.list.last_mut(), change()) {
            (Some(Change::TrimmedTo(len)), Change::TrimmedTo(shorter)) => *len = shorter,
            (_, change) => self.list.push(change),
        }
    }

    pub fn note_counters(&mut self) {
        self.has_set_counters = true;
    }
}

fn text(id: StreamId) -> Bytes {
    id.to_string().into()
}

impl Stream {
    /// The commands that make the changes. `None` if there are no such commands.
    pub(super) fn describe(&mut self, txn: &mut Txn, key: &Bytes) -> Result<Option<Vec<Words>>> {
        let Changes { list, mut has_set_counters } = std::mem::take(&mut self.unlogged);
        let creates = matches!(list.first(), Some(Change::Added(..) | Change::GroupAdded(_)));
        if !self.entry.exists() && !creates || self.entries_changed && list.is_empty() {
            return Ok(None);
        }
        let command =
            |name: &'static str, rest: &[Bytes]| [&[name.into(), key.clone()], rest].concat();
        let xgroup = |name: &'static str, group: &Group, rest: &[Bytes]| {
            [&["XGROUP".into(), name.into(), key.clone(), group.name().clone()], rest].concat()
        };
        let progress = |group: &Group| {
            let read = group.entries_read.map_or("-1".into(), int_bytes);
            [text(group.last_delivered), "ENTRIESREAD".into(), read]
        };
        let mut commands = Vec::with_capacity(list.len());
        for change in list {
            commands.push(match change {
                Change::Added(id, fields) => [command("XADD", &[text(id)]), fields].concat(),
                Change::Deleted(id) => command("XDEL", &[text(id)]),
                Change::TrimmedTo(len) => command("XTRIM", &["MAXLEN".into(), int_bytes(len)]),
                // XSETID cannot take the highest deleted id back to zero.
                Change::TrimmedOut(_)
                    if self.counters.max_deleted_id == StreamId::ZERO
                        && self.len() <= MAX_RESENT_ENTRIES =>
                {
                    return Ok(None);
                }
                Change::TrimmedOut(id) => {
                    // Unlike the trim, XDEL moves the highest deleted id.
                    has_set_counters = true;
                    command("XDEL", &[text(id)])
                }
                Change::GroupAdded(group) => {
                    [xgroup("CREATE", &group, &progress(&group)), vec!["MKSTREAM".into()]].concat()
                }
                Change::GroupMoved(group) => xgroup("SETID", &group, &progress(&group)),
                Change::GroupRemoved(group) => xgroup("DESTROY", &group, &[]),
                Change::ConsumerAdded(group, name) => xgroup("CREATECONSUMER", &group, &[name]),
                Change::ConsumerRemoved(group, name) => xgroup("DELCONSUMER", &group, &[name]),
                Change::Acknowledged(group, id) => {
                    command("XACK", &[group.name().clone(), text(id)])
                }
                Change::Pending(group, pending) => {
                    let (name, id) = (group.name().clone(), text(pending.id));
                    let count =
                        ["RETRYCOUNT".into(), int_bytes(pending.deliveries), "FORCE".into()];
                    let start = if pending.is_released() {
                        command("XNACK", &[name, "FAIL".into(), "IDS".into(), "1".into(), id])
                    } else if self.contains(txn, pending.id)? {
                        let owner = self.consumer_name(txn, &group, pending.owner)?;
                        let at = int_bytes(pending.delivered_at);
                        command(
                            "XCLAIM",
                            &[name, owner, "0".into(), id, "JUSTID".into(), "TIME".into(), at],
                        )
                    } else {
                        // XCLAIM would drop a pending entry that has been deleted.
                        return Ok(None);
                    };
                    [&start[..], &count].concat()
                }
                Change::ProducerLimits(IdempotenceLimits { seconds, messages }) => command(
                    "XCFGSET",
                    &[
                        "IDMP-DURATION".into(),
                        int_bytes(seconds),
                        "IDMP-MAXSIZE".into(),
                        int_bytes(messages),
                    ],
                ),
                Change::Message { producer, name, id } => {
                    command("XIDMPRECORD", &[producer, name, text(id)])
                }
            });
        }
        if has_set_counters {
            let counters = self.counters;
            let (added, deleted) =
                (int_bytes(counters.entries_added), text(counters.max_deleted_id));
            let rest = [
                text(counters.last_id),
                "ENTRIESADDED".into(),
                added,
                "MAXDELETEDID".into(),
                deleted,
            ];
            commands.push(command("XSETID", &rest));
        }
        Ok(Some(commands))
    }
}
