//! What is stored under one key: a lock, and a history with at most one record per timestamp.

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::{LockInfo, Op};
use rutile_tikv_proto::timestamp::physical_ms;

/// What a lock turns into when its transaction commits.
#[derive(Clone, Default)]
pub enum Intent {
    Put(Bytes),
    Delete,
    Lock,
    /// Reserves the key until a prewrite says what to do with it.
    #[default]
    Pessimistic,
}

#[derive(Clone, Default)]
pub struct Lock {
    pub intent: Intent,
    pub primary: Bytes,
    pub start_ts: u64,
    pub ttl_ms: u64,
    pub for_update_ts: u64,
    pub min_commit_ts: u64,
    pub txn_size: u64,
    pub async_commit: bool,
    pub secondaries: Vec<Bytes>,
    /// Other transactions' rollback records that this lock's commit could land on.
    pub rollbacks: Vec<u64>,
    /// Other transactions may hold such a lock on the same key.
    pub is_shared: bool,
    /// Stands in for a type of lock that a later TiKV may add.
    pub reported_type: Option<i32>,
}

impl Lock {
    pub fn is_pessimistic(&self) -> bool {
        matches!(self.intent, Intent::Pessimistic)
    }

    pub fn is_expired(&self, current_ts: u64) -> bool {
        physical_ms(self.start_ts).saturating_add(self.ttl_ms) < physical_ms(current_ts)
    }

    /// The record that committing leaves. A pessimistic lock leaves none.
    pub fn committed(&self, commit_ts: u64) -> Option<Record> {
        let kind = match &self.intent {
            Intent::Put(value) => Kind::Put(value.clone()),
            Intent::Delete => Kind::Delete,
            Intent::Lock => Kind::Lock,
            Intent::Pessimistic => return None,
        };
        let covers_rollback = self.rollbacks.contains(&commit_ts);
        Some(Record { kind, start_ts: self.start_ts, commit_ts, covers_rollback })
    }

    pub fn info(&self, key: &Bytes) -> LockInfo {
        let op = match self.intent {
            Intent::Put(_) => Op::Put,
            Intent::Delete => Op::Del,
            Intent::Lock => Op::Lock,
            Intent::Pessimistic => Op::PessimisticLock,
        };
        LockInfo {
            primary_lock: self.primary.clone(),
            lock_version: self.start_ts,
            key: key.clone(),
            lock_ttl: self.ttl_ms,
            txn_size: self.txn_size,
            lock_type: self.reported_type.unwrap_or(op.into()),
            lock_for_update_ts: self.for_update_ts,
            use_async_commit: self.async_commit,
            min_commit_ts: self.min_commit_ts,
            secondaries: self.secondaries.clone(),
            shared_lock_infos: Vec::new(),
        }
    }
}

/// How TiKV reports the holders of a shared lock: inside a wrapper that belongs to no transaction.
pub fn shared_info<'a>(key: &Bytes, holders: impl IntoIterator<Item = &'a Lock>) -> LockInfo {
    LockInfo {
        key: key.clone(),
        lock_type: Op::SharedLock.into(),
        shared_lock_infos: holders.into_iter().map(|holder| holder.info(key)).collect(),
        ..Default::default()
    }
}

#[derive(Clone)]
pub enum Kind {
    Put(Bytes),
    Delete,
    Lock,
    /// Filed under its start timestamp. Unless protected, the key's next rollback may replace it.
    Rollback {
        protected: bool,
    },
}

#[derive(Clone)]
pub struct Record {
    pub kind: Kind,
    pub start_ts: u64,
    pub commit_ts: u64,
    /// Also stands for the rollback of the transaction that started at `commit_ts`. Timestamps
    /// collide like this because stores, not PD, choose those of async and one-phase commits.
    pub covers_rollback: bool,
}

impl Record {
    pub fn value(&self) -> Option<&Bytes> {
        match &self.kind {
            Kind::Put(value) => Some(value),
            _ => None,
        }
    }

    pub fn is_rollback(&self) -> bool {
        matches!(self.kind, Kind::Rollback { .. })
    }

    pub fn rolls_back(&self, start_ts: u64) -> bool {
        self.commit_ts == start_ts && (self.is_rollback() || self.covers_rollback)
    }
}

/// How a transaction ended, as far as one key knows.
#[derive(Clone, Copy)]
pub enum Fate {
    Committed(u64),
    RolledBack,
}

/// A key's records, in two lists so that a read never steps over those that change nothing. Both
/// are in order of commit timestamp.
#[derive(Default)]
pub struct History {
    changes: Vec<Record>,
    marks: Vec<Record>,
}

/// How many of `records` are at or before `ts`.
fn count_until(records: &[Record], ts: u64) -> usize {
    match records.last() {
        Some(last) if last.commit_ts > ts => records.partition_point(|each| each.commit_ts <= ts),
        _ => records.len(),
    }
}

fn last_until(records: &[Record], ts: u64) -> Option<&Record> {
    records[..count_until(records, ts)].last()
}

impl History {
    pub const EMPTY: &Self = &Self { changes: Vec::new(), marks: Vec::new() };

    pub fn len(&self) -> usize {
        self.changes.len() + self.marks.len()
    }

    pub fn value_bytes(&self) -> usize {
        self.changes.iter().filter_map(Record::value).map(Bytes::len).sum()
    }

    pub fn value_at(&self, ts: u64) -> Option<&Bytes> {
        last_until(&self.changes, ts)?.value()
    }

    /// The newest record of any kind at or before `ts`.
    pub fn newest_until(&self, ts: u64) -> Option<&Record> {
        match (last_until(&self.changes, ts), last_until(&self.marks, ts)) {
            (Some(change), Some(mark)) if mark.commit_ts > change.commit_ts => Some(mark),
            (change, mark) => change.or(mark),
        }
    }

    pub fn at(&self, commit_ts: u64) -> Option<&Record> {
        self.newest_until(commit_ts).filter(|record| record.commit_ts == commit_ts)
    }

    pub fn fate(&self, start_ts: u64) -> Option<Fate> {
        let commit = [&self.changes, &self.marks]
            .into_iter()
            .flat_map(|records| &records[count_until(records, start_ts)..])
            .find(|record| record.start_ts == start_ts);
        match commit {
            Some(record) => Some(Fate::Committed(record.commit_ts)),
            None => self.at(start_ts)?.rolls_back(start_ts).then_some(Fate::RolledBack),
        }
    }

    /// Adds a record, replacing any at the same timestamp.
    pub fn insert(&mut self, record: Record) {
        self.remove(record.commit_ts);
        let records = match record.kind {
            Kind::Put(_) | Kind::Delete => &mut self.changes,
            Kind::Lock | Kind::Rollback { .. } => &mut self.marks,
        };
        if records.is_empty() {
            // Most keys never get a second record.
            records.reserve_exact(1);
        }
        records.insert(count_until(records, record.commit_ts), record);
    }

    pub fn remove(&mut self, commit_ts: u64) {
        for records in [&mut self.changes, &mut self.marks] {
            let count = count_until(records, commit_ts);
            if count > 0 && records[count - 1].commit_ts == commit_ts {
                records.remove(count - 1);
            }
        }
    }

    /// Drops every record that no read at or after `safe_point` needs.
    pub fn collect(&mut self, safe_point: u64) {
        let still_visible = usize::from(self.value_at(safe_point).is_some());
        self.changes.drain(..count_until(&self.changes, safe_point) - still_visible);
        self.marks.drain(..count_until(&self.marks, safe_point));
    }
}
