//! The latest refusals, for ACL LOG.

use std::collections::VecDeque;

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_resp::Reply;

use crate::client::ClientView;

/// A refusal is counted with a like one that is among this many, and at most this old.
const GROUPED_ENTRIES: usize = 10;
const GROUPED_MS: u64 = 60_000;

/// The reason, the context, the object and the user.
pub type Subject = (&'static str, &'static str, Bytes, Bytes);

struct Entry {
    subject: Subject,
    count: u64,
    client: String,
    id: u64,
    created_ms: u64,
    updated_ms: u64,
}

#[derive(Default)]
pub struct Log {
    /// The next id, and the entries from the newest on.
    inner: Mutex<(u64, VecDeque<Entry>)>,
}

impl Log {
    pub fn add(&self, subject: Subject, client: Option<&ClientView>, now_ms: u64, most: usize) {
        let client = client.map(|client| client.line().trim_end().into()).unwrap_or_default();
        let (next_id, entries) = &mut *self.inner.lock();
        let is_like =
            |old: &Entry| old.subject == subject && now_ms.abs_diff(old.updated_ms) <= GROUPED_MS;
        let like = entries.iter().take(GROUPED_ENTRIES).position(is_like);
        let entry = match like.and_then(|index| entries.remove(index)) {
            Some(old) => Entry { count: old.count + 1, client, updated_ms: now_ms, ..old },
            None => {
                *next_id += 1;
                Entry {
                    subject,
                    count: 1,
                    client,
                    id: *next_id - 1,
                    created_ms: now_ms,
                    updated_ms: now_ms,
                }
            }
        };
        entries.push_front(entry);
        entries.truncate(most);
    }

    pub(crate) fn clear(&self) {
        self.inner.lock().1.clear();
    }

    pub(crate) fn latest(&self, count: usize, now_ms: u64) -> Reply {
        Reply::array(self.inner.lock().1.iter().take(count).map(|entry| {
            let (reason, context, object, user) = entry.subject.clone();
            Reply::map([
                ("count", Reply::from(entry.count)),
                ("reason", reason.into()),
                ("context", context.into()),
                ("object", object.into()),
                ("username", user.into()),
                (
                    "age-seconds",
                    Reply::Double(now_ms.saturating_sub(entry.updated_ms) as f64 / 1000.0),
                ),
                ("client-info", entry.client.clone().into()),
                ("entry-id", entry.id.into()),
                ("timestamp-created", entry.created_ms.into()),
                ("timestamp-last-updated", entry.updated_ms.into()),
            ])
        }))
    }
}
