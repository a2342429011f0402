//! Keeps this front end's copy of the users current, and stores those that its options define.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, anyhow};
use rutile_commands::acl::{ConfiguredUsers, Remark, stored};
use rutile_commands::executor::Executor;
use rutile_commands::{ClientAttributes, Error, Session, Topic};

use crate::cluster::requests::{self, IfDisconnected};
use crate::config::{UNKNOWN_PASSWORD, file};
use crate::state::State;

/// How often the copy is checked against the store.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// How long a front end that is told of a change may take to read it, before it closes its clients.
const CATCH_UP_TIME: Duration = Duration::from_secs(3);

const NO_FILE: &str = "This Redis instance is not configured to use an ACL file. Set `aclfile` \
    to use one; users are stored with the data in any case.";

/// What a front end knows about its copy of the users.
#[derive(Default)]
pub struct UserCacheState {
    /// The revision of the system tables when the copy was read from them.
    revision: tokio::sync::Mutex<Option<u64>>,
    /// The options give the default user a password, so it needs one here even if another front
    /// end removes it. Only a command through this one ends that.
    keeps_password: AtomicBool,
    /// The users are known to have changed, and the store does not answer.
    are_outdated: AtomicBool,
}

impl UserCacheState {
    pub fn are_outdated(&self) -> bool {
        self.are_outdated.load(SeqCst)
    }
}

impl State {
    /// The true value of `requirepass`, which the option's own is only while that is in force.
    pub fn password_in_force(&self, option: &str) -> String {
        if self.shared.access.needs_no_password() {
            String::new()
        } else if !option.is_empty() && self.shared.access.is_default_password(option.as_bytes()) {
            option.into()
        } else {
            UNKNOWN_PASSWORD.into()
        }
    }
}

impl State {
    /// Whether a new user starts with all channels.
    pub fn grants_all_channels(&self) -> bool {
        self.config.read().users.all_channels
    }

    /// The users in `aclfile`, and `requirepass`.
    pub fn read_users_file(&self) -> rutile_commands::Result<ConfiguredUsers> {
        let config = self.config.read().clone();
        if config.users.file.is_empty() {
            return Err(Error::other(NO_FILE));
        }
        config.given_users().map_err(|error| Error::other(format!("{error:#}").replace('\n', "; ")))
    }

    pub fn write_users_file(&self, text: &[u8]) -> rutile_commands::Result<()> {
        let path = {
            let config = self.config.read();
            (!config.users.file.is_empty()).then(|| config.input_path(&config.users.file))
        };
        let written = file::replace(&path.ok_or_else(|| Error::other(NO_FILE))?, text);
        written.map_err(|error| Error::other(format_args!("cannot write `aclfile`: {error:#}")))
    }
}

/// Stores what has changed in the options' users, and makes the first copy.
pub async fn start(
    state: &State,
    executor: &Executor,
    given: ConfiguredUsers,
) -> anyhow::Result<()> {
    state.users.keeps_password.store(given.has_password(), SeqCst);
    let remarks = executor.write(Vec::new(), move |txn| given.adopt(txn)).await;
    for (name, remark) in
        remarks.map_err(|error| anyhow!(error)).context("cannot store the users")?
    {
        let name = name.escape_ascii();
        match remark {
            Remark::Changed => tracing::info!("the options have changed the user \"{name}\""),
            Remark::Removed => tracing::warn!("deleted the user \"{name}\", which `aclfile` lacks"),
            Remark::PasswordRestored => tracing::warn!(
                "the user \"{name}\" needed no password, and has that of the options again"
            ),
            Remark::PasswordRemoved => tracing::warn!(
                "the user \"{name}\" needs no password any longer, on any front end whose options \
                 give it none, as these say `nopass`"
            ),
            Remark::Differs => tracing::warn!(
                "the user \"{name}\" differs from the options (`requirepass` or `user`), as a command \
                 has changed or deleted it. That holds: bring the options up to date"
            ),
            Remark::NotGiven => tracing::warn!(
                "the user \"{name}\" keeps what earlier options gave it, though these do not. \
                 ACL DELUSER or CONFIG SET requirepass removes that"
            ),
        }
    }
    refresh(state, executor, None)
        .await
        .map_err(|error| anyhow!(error))
        .context("cannot read the users")
}

pub async fn poll_for_changes(state: Arc<State>, executor: Arc<Executor>) {
    while state.sleep_unless_stopping(POLL_INTERVAL).await {
        // A failure has been logged by its worker, and the copy stays as it is.
        let _ = refresh(&state, &executor, None).await;
    }
}

/// Waits until a change that this session has made holds on every front end.
pub async fn propagate(state: &State, executor: &Executor, session: &mut Session) {
    if std::mem::take(&mut session.removed_password) {
        let mut revision = state.users.revision.lock().await;
        state.users.keeps_password.store(false, SeqCst);
        *revision = None;
    }
    let own = async {
        if let Err(error) = refresh(state, executor, Some(session.id)).await {
            tracing::warn!("a change to the users does not hold yet: {error}");
        }
    };
    let others = requests::ask_all(state, vec![requests::READ_USERS], IfDisconnected::Skip);
    // A front end that is not connected to this one finds the change when it next polls.
    if tokio::join!(own, others).1.contains(&None) {
        state.sleep_unless_stopping(2 * POLL_INTERVAL).await;
    }
}

/// Reads a change that another front end has made. If the store does not answer in time, no client
/// can be known to have its rights any longer, so all are closed.
pub async fn catch_up(state: Arc<State>, executor: Arc<Executor>) {
    let own = state.clone();
    let reading = tokio::spawn(async move { refresh(&own, &executor, None).await });
    if !matches!(tokio::time::timeout(CATCH_UP_TIME, reading).await, Ok(Ok(Ok(())))) {
        tracing::warn!("closing all clients, as the users have changed and cannot be read");
        state.users.are_outdated.store(true, SeqCst);
        state.clients(None).iter().for_each(|client| state.kill_client(client.id));
    }
}

/// Whether a client's user still exists, and allows all that it is listening to.
pub fn may_stay(state: &State, client: u64, attributes: &ClientAttributes) -> bool {
    let Some(account) = &attributes.account else { return true };
    let may_listen = |topic| {
        let names = state.subscriptions(client, topic);
        names.iter().all(|name| account.allows_channel(name, topic == Topic::Pattern))
    };
    !account.is_deleted()
        && (!attributes.is_monitor || account.allows_monitor())
        && (account.is_unrestricted() || Topic::ALL.into_iter().all(may_listen))
}

/// Closes the connections that the users no longer allow, but for that of `spared`.
async fn refresh(state: &State, executor: &Executor, spared: Option<u64>) -> Result<(), String> {
    // Held throughout, so that an older snapshot never replaces a newer one.
    let mut revision = state.users.revision.lock().await;
    let (known, were_outdated) = (*revision, state.users.are_outdated());
    let read = executor.read(move |txn| {
        let revision = Some(txn.system_revision());
        (revision != known).then(|| Ok((revision, stored::all(txn)?))).transpose()
    });
    if let Some((latest, users)) = read.await? {
        *revision = latest;
        state.shared.access.update(users, state.users.keeps_password.load(SeqCst));
        for client in state.clients(None).iter().filter(|client| Some(client.id) != spared) {
            if !may_stay(state, client.id, &client.attributes) {
                state.kill_client(client.id);
            }
        }
    }
    if were_outdated {
        state.users.are_outdated.store(false, SeqCst);
    }
    Ok(())
}
