//! Checks that keys which a transaction has only read are unchanged at its commit timestamp,
//! without writing to them.
//!
//! It runs between the two phases, when all writes are prewritten and the commit timestamp has been
//! taken. Each region then gets two reads, one after the other:
//!
//! 1. A read at the commit timestamp, whose result is ignored. From then on the store gives every
//!    one-phase and async commit a later timestamp, and so does any later leader of the region.
//! 2. A read at the read timestamp, in the mode that fails on any newer record and on any
//!    prewritten change.
//!
//! A writer that prewrote a key before the second read fails the check. One that prewrites later
//! gets a later commit timestamp: from the store because of the first read, or from PD because it
//! asks after this transaction did. So what was read still holds at the commit timestamp.
//!
//! That rules out write skew, since of two transactions that each read what the other writes, the
//! one that checks last finds the other's prewrite. Nobody waits, so both may fail, but they cannot
//! deadlock. One-phase and async commit are ruled out, as they would commit before the check.

use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::{BatchGetRequest, Context, GetRequest, IsolationLevel};

use super::Cluster;
use super::snapshot::READ_BATCHES;
use crate::Timestamp;
use crate::error::{CommitError, Error, Failure, refuse};
use crate::route::Route;

fn context(isolation: IsolationLevel) -> Option<Context> {
    Some(Context { isolation_level: isolation.into(), ..Default::default() })
}

impl Cluster {
    /// Fails with a conflict unless the sorted `keys` are the same at both timestamps, for good.
    pub(super) async fn validate(
        &self,
        keys: &[Bytes],
        read_ts: Timestamp,
        commit_ts: Timestamp,
        deadline: Instant,
    ) -> Result<(), CommitError> {
        let check = |route: Route, batch: Range<usize>| async move {
            let keys = &keys[batch];
            let key = keys[0].clone();
            let fence =
                GetRequest { context: context(IsolationLevel::Rc), key, version: commit_ts };
            refuse(self.router.send(&route, fence).await.map_err(Failure::widen)?.error)?;

            let context = context(IsolationLevel::RcCheckTs);
            let request = BatchGetRequest { context, keys: keys.to_vec(), version: read_ts };
            let reply = self.router.send(&route, request).await.map_err(Failure::widen)?;
            let error =
                reply.error.or_else(|| reply.pairs.into_iter().find_map(|it| Some(*it.error?)));
            match error {
                None => Ok(()),
                // The error names the key in one of several forms.
                Some(error) if error.conflict.is_some() => {
                    Err(Failure::Stop(CommitError::Conflict { key: None }))
                }
                Some(error) => Err(Error::from(error).into()),
            }
        };
        self.router.scatter(keys, READ_BATCHES, deadline, check).await?;
        self.counters.validated_keys.add(keys.len());
        Ok(())
    }
}
