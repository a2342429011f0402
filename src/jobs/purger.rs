//! The background job that has the store drop the largest garbage, once no snapshot can need it.

use std::sync::Arc;
use std::time::Duration;

use rutile_commands::executor::Executor;
use rutile_data::keyspace::purge::{ORDERS_PER_PAGE, PurgeOrder};

use crate::state::State;

const PAUSE: Duration = Duration::from_secs(5);
/// A store goes on with a purge that has timed out, and must not be sent many more copies meanwhile.
const ERROR_PAUSE: Duration = Duration::from_secs(60);

pub async fn run(state: Arc<State>, executor: Arc<Executor>) {
    let mut pause = PAUSE;
    while state.sleep_unless_stopping(std::mem::replace(&mut pause, PAUSE)).await {
        if !state.runs_jobs() {
            continue;
        }
        let outcome = tokio::select! {
            () = state.stopping() => return,
            outcome = purge_what_is_ripe(&executor) => outcome,
        };
        if let Err(error) = outcome {
            tracing::warn!("purging deleted data failed, and will be tried again: {error}");
            pause = ERROR_PAUSE;
        }
    }
}

/// While one store is down every purge fails, but the others free their space. So a failure does not
/// end the pass.
async fn purge_what_is_ripe(executor: &Executor) -> Result<(), String> {
    let (mut last, mut outcome) = (None::<PurgeOrder>, Ok(()));
    loop {
        let page = executor.read(move |txn| PurgeOrder::page(txn, last.as_ref())).await?;
        if page.is_empty() {
            return outcome;
        }
        last = page.get(ORDERS_PER_PAGE - 1).cloned();
        for order in executor.with_store(move |store| PurgeOrder::ripe(&page, store)).await? {
            match executor.with_store(|store| order.carry_out(store).map(|()| order)).await {
                Ok(order) => executor.write(Vec::new(), move |txn| order.close(txn)).await?,
                Err(error) => outcome = Err(error),
            }
        }
        if last.is_none() {
            return outcome;
        }
    }
}
