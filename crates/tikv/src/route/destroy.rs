//! Removes a range of keys from every store's disk, past transactions and Raft.

use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use rutile_tikv_proto::kvrpcpb::UnsafeDestroyRangeRequest;
use rutile_tikv_proto::metapb::Store;

use super::Router;
use crate::backoff::Backoff;
use crate::error::{Error, Result};

/// TiFlash is listed among the stores, and lacks this call.
fn is_tikv(store: &Store) -> bool {
    !store.labels.iter().any(|label| label.key == "engine" && label.value.starts_with("tiflash"))
}

impl Router {
    /// Fails if any store does, but only after trying the others.
    pub async fn destroy(&self, range: Range<Bytes>, deadline: Instant) -> Result<()> {
        // A store crashes on an empty bound.
        if range.start.is_empty() || range.is_empty() {
            return Err(Error::Rejected("a range to destroy needs two bounds, in order".into()));
        }
        let request = &UnsafeDestroyRangeRequest {
            context: None,
            start_key: range.start,
            end_key: range.end,
        };
        let destroy = |id| async move {
            let mut backoff = Backoff::for_faults(&self.counters, deadline);
            loop {
                // The store answers when it has finished, which may take long.
                match self.exchange(id, request.clone(), Duration::MAX, deadline).await {
                    Ok(reply) if reply.error.is_empty() => return Ok(()),
                    Ok(reply) => backoff.pause(&format!("store {id}: {}", reply.error)).await?,
                    Err(failure) => backoff.absorb(failure).await?,
                }
            }
        };
        let stores = self.pd.stores(deadline).await?;
        let ids = stores.iter().filter(|store| is_tikv(store)).map(|store| store.id);
        join_all(ids.map(destroy)).await.into_iter().collect()
    }
}
