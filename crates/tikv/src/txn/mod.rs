//! Transactions, by TiKV's variant of Percolator.
//!
//! A transaction is named by its start timestamp. It *prewrites* a lock and a value on each key,
//! and every lock points to one key, the *primary*. Its fate is always recorded in the cluster, so
//! anyone who meets a lock can learn it and finish the work of a client that died:
//!
//! | protocol | committed once | used when |
//! |---|---|---|
//! | one phase | the only prewrite is applied | all fits one request to one region |
//! | async commit | every key is prewritten | the primary's lock can list the other keys |
//! | two phases | the primary is committed | otherwise, or a store declines the others, or reads are validated |

mod commit;
mod gc;
mod heartbeat;
mod mutation;
mod options;
mod own;
mod pessimistic;
mod prewrite;
mod resolve;
mod scan;
mod shared;
mod snapshot;
mod status;
mod survey;
mod validate;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::pd::{Oracle, Pd};
use crate::route::{Limits, Router};
use crate::stats::Counters;
use crate::tasks::Tasks;
use crate::transport::Transport;
use crate::{Config, Timestamp};

pub(crate) use commit::commit_optimistic;
pub use gc::{Round, Walk};
pub use mutation::Mutation;
pub use options::{CommitOptions, ReadCheck};
pub use pessimistic::PessimisticTxn;
pub use snapshot::Snapshot;

/// For requests that name keys only. Committing a key copies a value of up to 255 bytes.
const KEY_BATCHES: Limits = Limits {
    batch_items: 2048,
    batch_bytes: 2 << 20,
    overhead_bytes: 320,
    full_batches_in_flight: 16,
};

/// How long locks are worked on after the caller has its answer. Longer than an election.
const CLEANUP_TIME: Duration = Duration::from_secs(30);
const CLEANUP_TIME_PER_KEY: Duration = Duration::from_millis(1);

/// Everything that a client's transactions share.
pub(crate) struct Cluster {
    pub pd: Arc<Pd>,
    pub oracle: Oracle,
    pub counters: Arc<Counters>,
    pub tasks: Tasks,
    pub router: Arc<Router>,
    outcomes: status::OutcomeCache,
    own: own::OwnCommits,
    shared_keys: shared::SharedKeys,
}

/// How a transaction ended. It never changes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Committed(Timestamp),
    RolledBack,
}

impl Outcome {
    fn is_visible_at(self, read_ts: Timestamp) -> bool {
        matches!(self, Self::Committed(commit_ts) if commit_ts <= read_ts)
    }
}

impl Cluster {
    pub async fn connect(config: &Config, deadline: Instant) -> Result<Self> {
        let transport = Transport::new(config)?;
        let counters = Arc::new(Counters::default());
        let pd = Pd::connect(&config.pd, transport.clone(), counters.clone(), deadline).await?;
        let pd = Arc::new(pd);
        Ok(Self {
            oracle: Oracle::start(pd.clone()),
            router: Router::new(pd.clone(), transport, counters.clone()),
            tasks: Tasks::new(),
            outcomes: status::OutcomeCache::default(),
            own: own::OwnCommits::default(),
            shared_keys: shared::SharedKeys::default(),
            pd,
            counters,
        })
    }
}

fn cleanup_deadline(keys: usize) -> Instant {
    Instant::now() + CLEANUP_TIME + CLEANUP_TIME_PER_KEY.mul_f64(keys as f64)
}
