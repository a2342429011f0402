//! Who may connect, and what each user may do.
//!
//! Users are stored with the data. A front end checks against its own copy, [`Access`], so that a
//! check needs no transaction, and a change reaches clients that are logged in already.

mod absent;
mod given;
mod selector;
pub mod stored;
mod user;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::RwLock;
use rutile_data::{Db, Note, Noted, Stats};

pub use self::given::{ConfiguredUsers, Remark};
pub use self::selector::{Selector, category_named};
pub use self::user::{User, without_password};
use crate::command::Flags;
use crate::error::{MAX_ECHO_BYTES, excerpt};
use crate::{Command, Error, Result, Session};

pub const DEFAULT_USER: Bytes = Bytes::from_static(b"default");

/// Longer names are cut in ACL LOG.
const MAX_LOGGED_BYTES: usize = 1024;

pub type Users = BTreeMap<Bytes, User>;

#[derive(Debug, thiserror::Error)]
pub enum RuleError {
    #[error("Syntax error")]
    Syntax,
    #[error("Unknown command or category name in ACL")]
    Unknown,
    #[error("Allowing first-arg of a subcommand is not supported")]
    TooDeep,
    #[error(
        "Adding a pattern after the * pattern (or the 'allkeys' flag) is not valid and does not \
         have any effect. Try 'resetkeys' to start with an empty list of patterns"
    )]
    AfterAllKeys,
    #[error(
        "Adding a pattern after the * pattern (or the 'allchannels' flag) is not valid and does not \
         have any effect. Try 'resetchannels' to start with an empty list of channels"
    )]
    AfterAllChannels,
    #[error("The password you are trying to remove from the user does not exist")]
    NoSuchPassword,
    #[error(
        "The password hash must be exactly 64 characters and contain only lowercase hexadecimal \
         characters"
    )]
    BadHash,
}

/// What a user is not allowed.
pub enum Refusal {
    Command(&'static str),
    Database(Bytes),
    Key(Bytes),
    Channel(Bytes),
    /// A failed login, with the command as it was spelled.
    Login(Bytes),
}

impl Refusal {
    fn reason_and_object(&self) -> (&'static str, &[u8]) {
        match self {
            Self::Command(name) => ("command", name.as_bytes()),
            Self::Database(number) => ("database", number),
            Self::Key(name) => ("key", name),
            Self::Channel(name) => ("channel", name),
            Self::Login(command) => ("auth", command),
        }
    }

    /// Unless `in_full`, it does not name a key or channel.
    pub fn text(&self, user: &[u8], in_full: bool) -> Vec<u8> {
        let (reason, object) = self.reason_and_object();
        let verb: &[u8] = match self {
            Self::Command(_) => b"run",
            _ if in_full => b"access",
            _ => return format!("No permissions to access a {reason}").into(),
        };
        let object = excerpt(object, MAX_ECHO_BYTES);
        [
            b"User ",
            user,
            b" has no permissions to ",
            verb,
            b" the '",
            object,
            b"' ",
            reason.as_bytes(),
        ]
        .concat()
    }

    /// The error for a command that was allowed when MULTI queued it.
    fn text_in_exec(&self) -> String {
        let what = match self {
            Self::Command(_) => " to execute the command or subcommand",
            Self::Key(_) => " to touch the specified keys",
            Self::Channel(_) => " to access one of the channels used as arguments",
            Self::Database(_) | Self::Login(_) => "",
        };
        format!(
            "NOPERM ACLs rules changed between the moment the transaction was accumulated and the \
             EXEC call. This command is no longer allowed for the following reason: no permission{what}"
        )
    }

    /// Records the refusal for ACL LOG.
    pub fn note(
        &self,
        session: &Session,
        user: &[u8],
        command: &Command,
        in_multi: bool,
        stats: &mut Stats,
    ) {
        let (reason, object) = self.reason_and_object();
        let context = match (session.in_script, in_multi) {
            (true, _) => "lua",
            (false, true) => "multi",
            (false, false) => "toplevel",
        };
        let [user, object] = [user, object]
            .map(|text| Bytes::copy_from_slice(&text[..text.len().min(MAX_LOGGED_BYTES)]));
        let command = command.number().filter(|_| !session.in_script && !session.in_exec);
        let what = Noted::Refusal { reason, context, user, object, command };
        stats.note(stats.notes().len(), Note { client: session.id, what });
    }
}

pub fn is_one_word(text: &[u8]) -> bool {
    !text.iter().any(|byte| byte.is_ascii_whitespace() || matches!(byte, 0 | 0x0b))
}

/// What the clients that are logged in as one user share.
pub struct Account {
    pub name: Bytes,
    /// Lets the commands of a user who may do everything skip the lock.
    is_unrestricted: AtomicBool,
    /// `None` once the user is deleted.
    user: RwLock<Option<User>>,
}

impl Account {
    fn set(&self, user: Option<User>) {
        let is_unrestricted = |user: &User| user.selectors.iter().any(Selector::is_unrestricted);
        self.is_unrestricted.store(user.as_ref().is_some_and(is_unrestricted), Relaxed);
        *self.user.write() = user;
    }

    fn is(&self, test: impl FnOnce(&User) -> bool) -> bool {
        self.user.read().as_ref().is_some_and(test)
    }

    pub fn is_unrestricted(&self) -> bool {
        self.is_unrestricted.load(Relaxed)
    }

    pub fn is_deleted(&self) -> bool {
        !self.is(|_| true)
    }

    pub fn allows_monitor(&self) -> bool {
        let Some(node) = crate::table::find(b"monitor") else { return false };
        self.is(|user| user.check(&node.command, &[], None).is_ok())
    }

    pub fn may_read(&self, key: &[u8]) -> bool {
        let allows = |selector: &Selector| selector.allows_key(key, crate::command::uses::READ);
        self.is_unrestricted() || self.is(|user| user.selectors.iter().any(allows))
    }

    pub fn allows_channel(&self, name: &[u8], is_pattern: bool) -> bool {
        self.is(|user| user.selectors.iter().any(|own| own.allows_channel(name, is_pattern)))
    }
}

/// A front end's copy of the users. It admits nobody until it is first updated.
#[derive(Default)]
pub struct Access {
    accounts: RwLock<BTreeMap<Bytes, Arc<Account>>>,
}

impl Access {
    /// With `keeps_password`, a default user that needs none keeps the passwords that it had here.
    pub fn update(&self, mut users: Users, keeps_password: bool) {
        let mut accounts = self.accounts.write();
        if let Some(user) = users.get_mut(&DEFAULT_USER)
            && user.needs_no_password
            && keeps_password
        {
            let before = accounts.get(&DEFAULT_USER).and_then(|own| own.user.read().clone());
            user.copy_passwords(&before.unwrap_or_else(|| User::new(false)));
        }
        // A user that was deleted and created again is another user.
        let stays = |name: &Bytes, account: &Account| {
            users.get(name).is_some_and(|new| account.is(|old| old.id == new.id))
        };
        accounts
            .extract_if(.., |name, account| !stays(name, account))
            .for_each(|(_, gone)| gone.set(None));
        for (name, user) in users {
            let new =
                || Account { name: name.clone(), is_unrestricted: false.into(), user: None.into() };
            accounts.entry(name.clone()).or_insert_with(|| new().into()).set(Some(user));
        }
    }

    pub fn account(&self, name: &[u8]) -> Option<Arc<Account>> {
        self.accounts.read().get(name).cloned()
    }

    fn default_user_is(&self, test: impl FnOnce(&User) -> bool) -> bool {
        self.account(&DEFAULT_USER).is_some_and(|account| account.is(test))
    }

    pub fn needs_no_password(&self) -> bool {
        self.default_user_is(|user| user.needs_no_password)
    }

    /// Whether this is one of the default user's passwords.
    pub fn is_default_password(&self, password: &[u8]) -> bool {
        self.default_user_is(|user| user.has_password(password))
    }

    /// Whether a client can do anything without AUTH.
    pub fn is_open(&self) -> bool {
        self.default_user_is(|user| user.needs_no_password && user.is_enabled)
    }
}

/// A session that has never been logged out is the server's own, and may do anything.
impl Session {
    pub fn reset_to_default_user(&mut self, access: &Access) {
        self.is_unauthenticated = !access.is_open();
        Arc::make_mut(&mut self.attributes).account = access.account(&DEFAULT_USER);
    }

    pub fn log_in(&mut self, access: &Access, name: &Bytes, password: &[u8]) -> Result<()> {
        let account =
            access.account(name).filter(|account| account.is(|user| user.accepts(password)));
        if account.is_none() {
            self.failed_login = Some(name.clone());
            return Err(Error::fixed(
                "WRONGPASS invalid username-password pair or user is disabled.",
            ));
        }
        self.is_unauthenticated = false;
        Arc::make_mut(&mut self.attributes).account = account;
        Ok(())
    }

    pub fn needs_auth(&self, access: &Access) -> bool {
        self.is_unauthenticated && !access.is_open()
    }

    fn restricted_account(&self) -> Option<&Account> {
        self.attributes.account.as_deref().filter(|account| !account.is_unrestricted())
    }

    pub fn refusal(&self, command: &'static Command, words: &[Bytes]) -> Option<Refusal> {
        self.refusal_in(Some(self.db), command, words)
    }

    fn refusal_in(
        &self,
        db: Option<Db>,
        command: &'static Command,
        words: &[Bytes],
    ) -> Option<Refusal> {
        let user = self.restricted_account()?.user.read();
        match &*user {
            _ if command.flags.contains(Flags::NO_AUTH) => None,
            Some(user) => user.check(command, words, db).err(),
            None => Some(Refusal::Command(command.name)),
        }
    }

    /// Fails with Redis's error, and leaves a note for ACL LOG, unless the user may run this.
    pub fn check(
        &self,
        command: &'static Command,
        words: &[Bytes],
        in_multi: bool,
        stats: &mut Stats,
    ) -> Result<()> {
        self.refuse(self.refusal(command, words), command, in_multi, stats)
    }

    /// The same for a request that is taken in, when a SELECT before it may have yet to run.
    pub fn check_ahead(
        &self,
        command: &'static Command,
        words: &[Bytes],
        in_multi: bool,
        stats: &mut Stats,
    ) -> Result<()> {
        self.refuse(self.refusal_in(None, command, words), command, in_multi, stats)
    }

    fn refuse(
        &self,
        refusal: Option<Refusal>,
        command: &Command,
        in_multi: bool,
        stats: &mut Stats,
    ) -> Result<()> {
        let Some(refusal) = refusal else { return Ok(()) };
        let user = self.attributes.user_name();
        refusal.note(self, &user, command, in_multi, stats);
        if self.in_exec && !self.in_script {
            return Err(Error::Reply(refusal.text_in_exec().into()));
        }
        let code: &[u8] = if self.in_script { b"ERR ACL failure in script: " } else { b"NOPERM " };
        Err(Error::Reply([code, &refusal.text(&user, false)].concat().into()))
    }

    /// Whether a command whose keys cannot be known in advance may read them.
    pub fn reads_all_keys(&self, command: &'static Command, words: &[Bytes]) -> bool {
        let suffices = |own: &Selector| {
            own.reads_all_keys() && own.check(command, words, Some(self.db)).is_ok()
        };
        self.restricted_account()
            .is_none_or(|account| account.is(|user| user.selectors.iter().any(suffices)))
    }
}
