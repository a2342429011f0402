//! Keeps this front end's copy of the users current, and stores those that its options define.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use rutile_commands::acl::{Access, Users, stored};
use rutile_commands::{Clients, Error, Gate, PubSub, Topic};
use rutile_executor::Executor;

use crate::config::file;
use crate::state::State;

/// How often the copy is checked against the store.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

const NO_FILE: &str = "This Redis instance is not configured to use an ACL file. Set `aclfile` \
    to use one; users are stored with the data in any case.";

impl Gate for State {
    fn access(&self) -> &Access {
        &self.access
    }

    fn grants_all_channels(&self) -> bool {
        self.config.read().users.all_channels
    }

    fn read_users_file(&self) -> rutile_commands::Result<(Users, String)> {
        let options = self.config.read().users.clone();
        let users = (!options.file.is_empty())
            .then(|| options.all())
            .ok_or_else(|| Error::other(NO_FILE))?;
        let users = users.map_err(|error| Error::other(format_args!("{error:#}")))?;
        Ok((users, options.password))
    }

    fn write_users_file(&self, text: &[u8]) -> rutile_commands::Result<()> {
        let path = Some(self.config.read().users.file.clone()).filter(|path| !path.is_empty());
        let written = file::replace(Path::new(&path.ok_or_else(|| Error::other(NO_FILE))?), text);
        written.map_err(|error| Error::other(format_args!("cannot write `aclfile`: {error:#}")))
    }
}

/// Stores what has changed in the options' users since the last start, and makes the first copy.
pub async fn start(state: &State, executor: &Executor) -> anyhow::Result<()> {
    let options = state.config.read().users.clone();
    let (users, password) = (options.all()?, options.password);
    // A front end that defines no users joins those that the others have defined.
    if !state.on_tikv || !users.is_empty() || !password.is_empty() {
        let adopted =
            executor.write(Vec::new(), move |txn| stored::adopt(txn, &users, password.as_bytes()));
        for name in
            adopted.await.map_err(|error| anyhow!(error)).context("cannot store the users")?
        {
            tracing::info!("the options have changed the user \"{}\"", name.escape_ascii());
        }
    }
    refresh(state, executor, None)
        .await
        .map_err(|error| anyhow!(error))
        .context("cannot read the users")
}

pub async fn follow(state: Arc<State>, executor: Arc<Executor>) {
    while state.pause(POLL_INTERVAL).await {
        // A failure has been logged by its lane, and the copy stays as it is.
        let _ = refresh(&state, &executor, None).await;
    }
}

/// Waits until a change that `client` has made holds here, and the other front ends have had time
/// to read it.
pub async fn spread(state: &State, executor: &Executor, client: u64) {
    if let Err(error) = refresh(state, executor, Some(client)).await {
        tracing::warn!("a change to the users does not hold yet: {error}");
    }
    if state.has_other_front_ends() {
        state.pause(2 * POLL_INTERVAL).await;
    }
}

/// Closes the connections that the users no longer allow, but for that of `spared`.
async fn refresh(state: &State, executor: &Executor, spared: Option<u64>) -> Result<(), String> {
    // Held throughout, so that an older snapshot never replaces a newer one.
    let mut revision = state.users_revision.lock().await;
    let known = *revision;
    let read = executor.read(move |txn| {
        let revision = Some(txn.shelf_revision());
        (revision != known).then(|| Ok((revision, stored::all(txn)?))).transpose()
    });
    let Some((latest, users)) = read.await? else { return Ok(()) };
    *revision = latest;
    state.access.update(users);
    for client in state.clients(None).iter().filter(|client| Some(client.id) != spared) {
        let Some(account) = &client.labels.account else { continue };
        let may_listen = |topic| {
            let names = state.subscriptions(client.id, topic);
            names.iter().all(|name| account.allows_channel(name, topic == Topic::Pattern))
        };
        if account.is_deleted() || !Topic::ALL.into_iter().all(may_listen) {
            state.kill(client.id);
        }
    }
    Ok(())
}
