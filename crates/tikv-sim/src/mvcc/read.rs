//! Reads at a timestamp.
//!
//! A lock that may yet commit at or below the timestamp fails the read of its key. Nothing compares
//! the timestamp with the safe point: a read that is too old gets whatever is left. Other
//! isolation levels than the default make a read ignore locks, or fail on anything newer.

use std::cmp::Ordering;

use bytes::Bytes;
use rutile_tikv_proto::key::{encode, first_from};
use rutile_tikv_proto::kvrpcpb::write_conflict::Reason;
use rutile_tikv_proto::kvrpcpb::{
    BatchGetRequest, BatchGetResponse, Context, GetRequest, GetResponse, IsolationLevel, KeyError,
    KvPair, RawScanRequest, RawScanResponse, ScanLockRequest, ScanLockResponse, ScanRequest,
    ScanResponse, WriteConflict,
};

use super::failure::{Failure, Result, abort, conflict, fatal, locked};
use super::record::{History, Intent, Lock, shared_info};
use super::txn::Txn;

/// TiKV allocates about a hundred bytes for each row of a scan's limit before it reads any.
const MAX_SCAN_LIMIT_ROWS: u32 = 1 << 24;

type Read = std::result::Result<Option<Bytes>, Box<KeyError>>;

struct Reader<'a> {
    ts: u64,
    isolation: IsolationLevel,
    resolved: &'a [u64],
    committed: &'a [u64],
}

impl<'a> Reader<'a> {
    fn new(txn: &mut Txn, context: Option<&'a Context>, ts: u64) -> Self {
        txn.observe(ts);
        let isolation = match context.map_or(IsolationLevel::Si, Context::isolation_level) {
            IsolationLevel::RcCheckTs if txn.skips_read_checks => IsolationLevel::Rc,
            isolation => isolation,
        };
        Self {
            ts,
            isolation,
            resolved: context.map_or(&[], |context| &context.resolved_locks),
            committed: context.map_or(&[], |context| &context.committed_locks),
        }
    }

    fn get(&self, txn: &Txn, key: &Bytes) -> Result<Option<Bytes>> {
        self.read(key, txn.lock(key)?, txn.history(key)).map_err(Failure::Key)
    }

    fn read(&self, key: &Bytes, lock: Option<&Lock>, history: &History) -> Read {
        if self.isolation == IsolationLevel::RcCheckTs {
            self.check_unchanged(key, lock, history)?;
        }
        let heeds_locks = self.isolation == IsolationLevel::Si;
        match lock.filter(|lock| heeds_locks && self.is_blocked_by(key, lock)) {
            None => Ok(history.value_at(self.ts).cloned()),
            Some(lock) if self.committed.contains(&lock.start_ts) => match &lock.intent {
                Intent::Put(value) => Ok(Some(value.clone())),
                _ => Ok(None),
            },
            Some(lock) => Err(Box::new(locked(lock.info(key)))),
        }
    }

    /// As in TiKV, even a newer record that changed nothing fails the check.
    fn check_unchanged(
        &self,
        key: &Bytes,
        lock: Option<&Lock>,
        history: &History,
    ) -> std::result::Result<(), Box<KeyError>> {
        let writer = lock.filter(|lock| {
            matches!(lock.intent, Intent::Put(_) | Intent::Delete)
                && !self.resolved.contains(&lock.start_ts)
        });
        let newer = history.newest_until(u64::MAX).filter(|record| record.commit_ts > self.ts);
        let details = match (writer, newer) {
            (None, None) => return Ok(()),
            (Some(lock), _) => WriteConflict {
                conflict_ts: lock.start_ts,
                key: key.clone(),
                primary: lock.primary.clone(),
                ..Default::default()
            },
            // TiKV names the record here, and not the key.
            (None, Some(record)) => WriteConflict {
                conflict_commit_ts: record.commit_ts,
                key: [&encode(key)[..], &(!record.commit_ts).to_be_bytes()].concat().into(),
                ..Default::default()
            },
        };
        let reason = Reason::RcCheckTs.into();
        Err(Box::new(conflict(WriteConflict { start_ts: self.ts, reason, ..details })))
    }

    fn is_blocked_by(&self, key: &Bytes, lock: &Lock) -> bool {
        // A primary that is still locked has not committed, so the latest value lies beneath it.
        let wants_latest = self.ts == u64::MAX && lock.primary == key && !lock.async_commit;
        matches!(lock.intent, Intent::Put(_) | Intent::Delete)
            && lock.start_ts <= self.ts
            && lock.min_commit_ts <= self.ts
            && !self.resolved.contains(&lock.start_ts)
            && !wants_latest
    }

    /// Merges two walks that go the same way, `order` being that of a key and its successor.
    fn scan<'e>(
        &self,
        request: &ScanRequest,
        locks: impl Iterator<Item = (&'e Bytes, &'e Lock)>,
        histories: impl Iterator<Item = (&'e Bytes, &'e History)>,
        order: Ordering,
    ) -> Vec<KvPair> {
        let (mut locks, mut histories) = (locks.peekable(), histories.peekable());
        let mut pairs = Vec::new();
        while pairs.len() < request.limit as usize {
            let key = match (locks.peek(), histories.peek()) {
                (Some(&(locked, _)), Some(&(key, _))) if locked.cmp(key) == order => locked,
                (_, Some(&(key, _))) | (Some(&(key, _)), None) => key,
                (None, None) => break,
            };
            let lock = locks.next_if(|(next, _)| *next == key).map(|(_, lock)| lock);
            let history = histories.next_if(|(next, _)| *next == key);
            let history = history.map_or(History::EMPTY, |(_, history)| history);
            let mut read = self.read(key, lock, history);
            if request.key_only {
                read = read.map(|value| value.map(|_| Bytes::new()));
            }
            pairs.extend(pair(key, read));
        }
        pairs
    }
}

/// A failed pair has no key of its own: the key is in the error.
fn pair(key: &Bytes, read: Read) -> Option<KvPair> {
    match read {
        Ok(value) => Some(KvPair { error: None, key: key.clone(), value: value? }),
        Err(error) => Some(KvPair { error: Some(error), ..Default::default() }),
    }
}

pub fn get(txn: &mut Txn, request: &GetRequest) -> Result<GetResponse> {
    let reader = Reader::new(txn, request.context.as_ref(), request.version);
    let value = reader.get(txn, &request.key)?;
    let not_found = value.is_none();
    Ok(GetResponse { not_found, value: value.unwrap_or_default(), ..Default::default() })
}

pub fn batch_get(txn: &mut Txn, request: &BatchGetRequest) -> Result<BatchGetResponse> {
    let reader = Reader::new(txn, request.context.as_ref(), request.version);
    let mut pairs = Vec::new();
    for key in &request.keys {
        let read = match reader.get(txn, key) {
            Err(Failure::Key(error)) => Err(error),
            other => Ok(other?),
        };
        pairs.extend(pair(key, read));
    }
    Ok(BatchGetResponse { pairs, ..Default::default() })
}

pub fn scan(txn: &mut Txn, request: &ScanRequest) -> Result<ScanResponse> {
    if request.limit > MAX_SCAN_LIMIT_ROWS {
        return Err(fatal("a scan with so large a limit"));
    }
    let reader = Reader::new(txn, request.context.as_ref(), request.version);
    let (low, high) = match request.reverse {
        true => (&request.end_key, &request.start_key),
        false => (&request.start_key, &request.end_key),
    };
    // Only `end_key` can be open. An empty `start_key` is the smallest key, in either direction.
    let low_is_open = request.reverse && low.is_empty();
    let below = !low_is_open && *low < txn.span.start;
    let above = !txn.span.end.is_empty() && *high > txn.span.end;
    if below || above {
        return Err(abort("InvalidReqRange", request.version, low).into());
    }
    if request.reverse && high.is_empty() {
        return Ok(ScanResponse::default());
    }
    let span = txn.span.narrow(low, high);
    let (locks, histories) = (txn.engine.locks(&span), txn.engine.histories(&span));
    let pairs = match request.reverse {
        true => reader.scan(request, locks.rev(), histories.rev(), Ordering::Greater),
        false => reader.scan(request, locks, histories, Ordering::Less),
    };
    Ok(ScanResponse { pairs, ..Default::default() })
}

pub fn scan_lock(txn: &mut Txn, request: &ScanLockRequest) -> Result<ScanLockResponse> {
    txn.observe(request.max_version);
    let limit = if request.limit == 0 { usize::MAX } else { request.limit as usize };
    let span = txn.span.narrow(&request.start_key, &request.end_key);
    let old = txn.engine.locks(&span).filter(|(_, lock)| lock.start_ts <= request.max_version);
    let mut locks: Vec<_> = old.take(limit).map(|(key, lock)| lock.info(key)).collect();
    for (key, holders) in txn.engine.shared_locks(&span) {
        let old = holders.iter().filter(|holder| holder.start_ts <= request.max_version);
        locks.extend(Some(shared_info(key, old)).filter(|it| !it.shared_lock_infos.is_empty()));
    }
    locks.sort_by(|a, b| a.key.cmp(&b.key));
    // One of TiKV's two lock scans counts each holder towards the limit, and cuts a key's holders
    // short. That is the harder one for a client.
    let mut room = limit;
    locks.retain_mut(|lock| {
        let fits = room > 0;
        lock.shared_lock_infos.truncate(room);
        room = room.saturating_sub(lock.shared_lock_infos.len().max(1));
        fits
    });
    Ok(ScanLockResponse { locks, ..Default::default() })
}

/// Lists keys as they are stored, without values. Of a key's records only the newest is listed.
pub fn raw_scan(txn: &mut Txn, request: &RawScanRequest) -> Result<RawScanResponse> {
    if !txn.bounds.contains(&request.start_key) {
        // It does with `panic-when-unexpected-key-or-data`, and otherwise raises an alert.
        return Err(fatal("a raw scan that starts outside the region"));
    }
    let stored = txn.bounds.narrow(&request.start_key, &request.end_key);
    let span = txn.span.narrow(&first_from(&stored.start), &Bytes::new());
    let keys: Box<dyn Iterator<Item = Bytes>> = match request.cf.as_str() {
        "" | "default" => Box::new(txn.engine.raw_keys(&stored).cloned()),
        "write" => Box::new(txn.engine.histories(&span).map(|(key, history)| {
            let commit_ts = history.newest_until(u64::MAX).map_or(0, |record| record.commit_ts);
            [&encode(key)[..], &(!commit_ts).to_be_bytes()].concat().into()
        })),
        _ => return Err(abort("InvalidCf", 0, &request.start_key).into()),
    };
    let keys = keys.take_while(|key| stored.contains(key)).take(request.limit as usize);
    let kvs = keys.map(|key| KvPair { key, ..Default::default() }).collect();
    Ok(RawScanResponse { kvs, ..Default::default() })
}
