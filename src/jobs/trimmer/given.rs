//! The rules of the `zcap` lines, which a start puts into the database.

use anyhow::{Context, bail};
use rutile_commands::executor::Executor;
use rutile_data::SystemTable;
use rutile_data::caps::{self, Remark};

use crate::state::State;

pub async fn adopt_given_rules(state: &State, executor: &Executor) -> anyhow::Result<()> {
    let given = state.config.read().caps.clone();
    let adopting = async {
        let were_given = executor.read(|txn| Ok(!SystemTable::GIVEN_CAPS.open(txn)?.is_empty()));
        match given.is_empty() && !were_given.await? {
            true => Ok(Vec::new()),
            false => executor.write(Vec::new(), move |txn| caps::adopt(txn, &given)).await,
        }
    };
    let remarks = adopting.await.map_err(anyhow::Error::msg::<String>);
    for (rule, remark) in remarks.context("cannot store the `zcap` lines")? {
        let name =
            format!("the rule for \"{}\" in database {}", rule.pattern.escape_ascii(), rule.db);
        match remark {
            Remark::Refused(why) => bail!("cannot set {name}: {why}"),
            Remark::Differs => tracing::warn!(
                "a command has changed or removed {name}, which outranks its `zcap` line"
            ),
            Remark::NotGiven => {
                tracing::warn!("{name} has no `zcap` line any more, and holds until ZCAP DEL")
            }
        }
    }
    Ok(())
}
