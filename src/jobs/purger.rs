//! The background job that has the store drop the largest garbage, once no snapshot can need it.

use std::sync::Arc;
use std::time::Duration;

use rutile_commands::executor::Executor;
use rutile_data::keyspace::purge::{ORDERS_PER_PAGE, PurgeOrder};

use crate::state::State;

const PAUSE: Duration = Duration::from_secs(5);

pub async fn run(state: Arc<State>, executor: Arc<Executor>) {
    while state.sleep_unless_stopping(PAUSE).await {
        if !state.runs_jobs() {
            continue;
        }
        tokio::select! {
            () = state.stopping() => return,
            outcome = purge_what_is_ripe(&executor) => if let Err(error) = outcome {
                tracing::warn!("freeing the space of deleted data failed, and will be tried again: {error}");
            }
        }
    }
}

async fn purge_what_is_ripe(executor: &Executor) -> Result<(), String> {
    let mut last: Option<PurgeOrder> = None;
    loop {
        let page = executor.read(move |txn| PurgeOrder::page(txn, last.as_ref())).await?;
        if page.is_empty() {
            return Ok(());
        }
        last = page.get(ORDERS_PER_PAGE - 1).cloned();
        for order in executor.with_store(move |store| PurgeOrder::ripe(&page, store)).await? {
            let order = executor.with_store(|store| order.carry_out(store).map(|()| order)).await?;
            executor.write(Vec::new(), move |txn| order.close(txn)).await?;
        }
        if last.is_none() {
            return Ok(());
        }
    }
}
