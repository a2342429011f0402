//! Short ways to write common requests and to read their replies. Keys are named without the
//! client's prefix.

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::prewrite_request::PessimisticAction;
use rutile_tikv_proto::kvrpcpb::*;

use crate::raw::Raw;

pub const TTL_MS: u64 = 3000;

/// The one error of a reply.
pub fn sole(errors: Vec<KeyError>) -> KeyError {
    let [error] = errors.try_into().unwrap();
    error
}

impl Raw {
    pub fn key(&self, name: &str) -> Bytes {
        format!("{}{name}", self.prefix).into()
    }

    pub fn keys(&self, names: &[&str]) -> Vec<Bytes> {
        names.iter().map(|name| self.key(name)).collect()
    }

    fn name(&self, key: &[u8]) -> String {
        String::from_utf8(key[self.prefix.len()..].to_vec()).unwrap()
    }

    /// Edits are written `key=value`, `-key` to delete, `+key` to insert and `key` to lock. The
    /// first is the primary.
    pub fn prewrite(&self, start_ts: u64, edits: &[&str]) -> PrewriteRequest {
        let mutation = |edit: &&str| {
            let (op, name, value) = match (edit.split_once('='), edit.split_at(1)) {
                (Some((name, value)), _) => (Op::Put, name, value),
                (None, ("-", name)) => (Op::Del, name, ""),
                (None, ("+", name)) => (Op::Insert, name, "new"),
                (None, _) => (Op::Lock, *edit, ""),
            };
            Mutation { op: op.into(), key: self.key(name), value: value.to_owned().into() }
        };
        let mutations: Vec<_> = edits.iter().map(mutation).collect();
        PrewriteRequest {
            primary_lock: mutations[0].key.clone(),
            mutations,
            start_version: start_ts,
            lock_ttl: TTL_MS,
            ..Default::default()
        }
    }

    pub fn one_pc(&self, start_ts: u64, edits: &[&str]) -> PrewriteRequest {
        PrewriteRequest { try_one_pc: true, ..self.prewrite(start_ts, edits) }
    }

    /// A prewrite of keys that were locked at `start_ts`.
    pub fn pessimistic_prewrite(&self, start_ts: u64, edits: &[&str]) -> PrewriteRequest {
        let pessimistic_actions = vec![PessimisticAction::DoPessimisticCheck.into(); edits.len()];
        let request = self.prewrite(start_ts, edits);
        PrewriteRequest { pessimistic_actions, for_update_ts: start_ts, ..request }
    }

    /// A pessimistic lock that does not wait.
    pub fn lock(&self, start_ts: u64, name: &str) -> PessimisticLockRequest {
        let op = Op::PessimisticLock.into();
        PessimisticLockRequest {
            mutations: vec![Mutation { op, key: self.key(name), value: Bytes::new() }],
            primary_lock: self.key(name),
            start_version: start_ts,
            for_update_ts: start_ts,
            lock_ttl: TTL_MS,
            wait_timeout: -1,
            ..Default::default()
        }
    }

    pub fn get(&self, name: &str, version: u64) -> GetRequest {
        GetRequest { key: self.key(name), version, context: None }
    }

    pub fn scan(&self, start: &str, end: &str, version: u64) -> ScanRequest {
        let (start_key, end_key) = (self.key(start), self.key(end));
        ScanRequest { start_key, end_key, version, limit: 100, ..Default::default() }
    }

    /// A question that expires and pushes nothing.
    pub fn status(&self, name: &str, lock_ts: u64) -> CheckTxnStatusRequest {
        CheckTxnStatusRequest {
            primary_key: self.key(name),
            lock_ts,
            current_ts: lock_ts,
            verify_is_primary: true,
            ..Default::default()
        }
    }

    pub async fn must_prewrite(&self, request: PrewriteRequest) -> PrewriteResponse {
        let reply = self.send(request).await;
        assert_eq!((&reply.errors, &reply.region_error), (&Vec::new(), &None));
        reply
    }

    pub async fn must_lock(&self, request: PessimisticLockRequest) -> PessimisticLockResponse {
        let reply = self.send(request).await;
        assert_eq!(reply.errors, []);
        reply
    }

    /// Starts a transaction, prewrites, and returns its start timestamp.
    pub async fn begin(&self, edits: &[&str]) -> u64 {
        let start_ts = self.ts().await;
        self.must_prewrite(self.prewrite(start_ts, edits)).await;
        start_ts
    }

    pub async fn commit(&self, start_ts: u64, commit_ts: u64, names: &[&str]) -> Option<KeyError> {
        let (keys, start_version, commit_version) = (self.keys(names), start_ts, commit_ts);
        self.send(CommitRequest { keys, start_version, commit_version, context: None }).await.error
    }

    pub async fn rollback(&self, start_ts: u64, names: &[&str]) -> Option<KeyError> {
        let keys = self.keys(names);
        self.send(BatchRollbackRequest { keys, start_version: start_ts, context: None }).await.error
    }

    /// Runs a whole two-phase commit, and returns its commit timestamp.
    pub async fn write(&self, edits: &[&str]) -> u64 {
        let request = self.prewrite(self.ts().await, edits);
        let keys = request.mutations.iter().map(|mutation| mutation.key.clone()).collect();
        let start_version = request.start_version;
        self.must_prewrite(request).await;
        let commit_version = self.ts().await;
        let commit = CommitRequest { keys, start_version, commit_version, context: None };
        assert_eq!(self.send(commit).await.error, None);
        commit_version
    }

    /// The value, `(none)` or `(locked)`.
    pub async fn shown(&self, request: GetRequest) -> String {
        match self.send(request).await {
            GetResponse { error: Some(KeyError { locked: Some(_), .. }), .. } => "(locked)".into(),
            GetResponse { error: Some(error), .. } => panic!("{error:?}"),
            GetResponse { not_found: true, .. } => "(none)".into(),
            GetResponse { value, .. } => String::from_utf8(value.into()).unwrap(),
        }
    }

    pub async fn read_at(&self, name: &str, ts: u64) -> String {
        self.shown(self.get(name, ts)).await
    }

    pub async fn read(&self, name: &str) -> String {
        self.read_at(name, self.ts().await).await
    }

    /// Each pair as `key=value` or `key locked`.
    pub fn rows(&self, pairs: Vec<KvPair>) -> Vec<String> {
        let row = |pair: KvPair| match pair.error {
            Some(error) => format!("{} locked", self.name(&error.locked.unwrap().key)),
            None => format!("{}={}", self.name(&pair.key), String::from_utf8_lossy(&pair.value)),
        };
        pairs.into_iter().map(row).collect()
    }

    /// The locks on this client's keys.
    pub async fn locks(&self) -> Vec<LockInfo> {
        let (start_key, end_key, max_version) = (self.key(""), self.key("~"), self.ts().await);
        let request = ScanLockRequest { start_key, end_key, max_version, ..Default::default() };
        let reply = self.send(request).await;
        assert_eq!(reply.error, None);
        reply.locks
    }
}
