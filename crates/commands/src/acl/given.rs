//! How the users that a server's options define get into the database.
//!
//! The options apply where they have changed since they were last given, so a change made by a
//! command outlasts a restart. An option that is absent does nothing. No option brings back a
//! password that a command has removed, except to a user that would otherwise need none. `aclfile`
//! is the exception to all of that: the users are what it says.

use bytes::Bytes;
use rutile_data::{Result, SystemTable, Txn};

use super::stored::PastPasswords;
use super::{DEFAULT_USER, User, Users, stored};

/// The name under which `requirepass` is recorded among the configured users. No real user has a
/// space in its name.
const PASSWORD: Bytes = Bytes::from_static(b" requirepass");

/// The users in a server's options.
pub struct ConfiguredUsers {
    pub users: Users,
    /// `requirepass`, unless it is empty or the default user is among `users`.
    password: Option<Bytes>,
    is_from_file: bool,
}

/// What the operator should know of a user after a start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remark {
    Changed,
    Removed,
    /// It needed no password, and now has that of the options.
    PasswordRestored,
    /// It needed a password, and the options say `nopass`.
    PasswordRemoved,
    /// A command has changed or deleted it, and that holds.
    Differs,
    /// Earlier options defined it and these do not. It stays.
    NotGiven,
}

type Remarks = Vec<(Bytes, Remark)>;

impl ConfiguredUsers {
    pub fn new(mut users: Users, password: &str, is_from_file: bool) -> Self {
        let mut password = (!password.is_empty()).then(|| Bytes::from(password.to_owned()));
        if let Some(user) = users.get_mut(&DEFAULT_USER)
            && let Some(password) = password.take()
            && user.needs_no_password
        {
            user.set_password(&password);
        }
        Self { users, password, is_from_file }
    }

    /// Whether the default user is to need a password.
    pub fn has_password(&self) -> bool {
        self.password.is_some()
            || self.users.get(&DEFAULT_USER).is_some_and(|user| !user.needs_no_password)
    }

    /// Whether the options say explicitly that the default user needs no password.
    pub fn opens_default_user(&self) -> bool {
        self.users.get(&DEFAULT_USER).is_some_and(|user| user.needs_no_password)
    }

    pub fn adopt(&self, txn: &mut Txn) -> Result<Remarks> {
        let mut remarks = if self.is_from_file { self.adopt_file(txn)? } else { Vec::new() };
        for (name, user) in self.users.iter().filter(|_| !self.is_from_file) {
            remarks.extend(adopt_user(txn, name, name, user, user)?);
        }
        if let Some(password) = &self.password {
            let (mut definition, mut wanted) = (User::new(false), stored::default_user(txn)?);
            definition.set_password(password);
            wanted.set_password(password);
            remarks.extend(adopt_user(txn, &DEFAULT_USER, &PASSWORD, &definition, &wanted)?);
        }
        // The two ways to define the default user take each other's place.
        if self.password.is_some() {
            stored::note(txn, SystemTable::GIVEN_USERS, &DEFAULT_USER, None)?;
        } else if self.users.contains_key(&DEFAULT_USER) {
            stored::note(txn, SystemTable::GIVEN_USERS, &PASSWORD, None)?;
        }
        for (field, _) in SystemTable::GIVEN_USERS.open(txn)?.all(txn, false)? {
            let (is_given, name) = match field == PASSWORD {
                true => (self.password.is_some(), DEFAULT_USER),
                false => (self.users.contains_key(&field), field),
            };
            let is_in_force = |user: User| name != DEFAULT_USER || !user.needs_no_password;
            if !is_given && stored::get(txn, &name)?.is_some_and(is_in_force) {
                remarks.push((name, Remark::NotGiven));
            }
        }
        Ok(remarks)
    }

    /// A file that says nothing of the default user does not take its password away.
    fn adopt_file(&self, txn: &mut Txn) -> Result<Remarks> {
        let (before, mut remarks) = (stored::all(txn)?, Vec::new());
        for name in before.keys() {
            if *name != DEFAULT_USER && !self.users.contains_key(name) {
                stored::note(txn, SystemTable::GIVEN_USERS, name, None)?;
                stored::remove(txn, name)?;
                remarks.push((name.clone(), Remark::Removed));
            }
        }
        // `requirepass` stands in for the default user's line, so passwords added beside it go.
        if let Some((password, user)) = self.password.as_ref().zip(before.get(&DEFAULT_USER))
            && user.has_password(password)
            && user.password_hashes.len() > 1
        {
            stored::set_default_password(txn, password)?;
            remarks.push((DEFAULT_USER, Remark::Changed));
        }
        for (name, user) in &self.users {
            stored::note(txn, SystemTable::GIVEN_USERS, name, None)?;
            if before.get(name).map(User::describe) != Some(user.describe()) {
                stored::put(txn, name, user)?;
                remarks.push((name.clone(), Remark::Changed));
            }
        }
        Ok(remarks)
    }
}

/// Stores `wanted` if its `definition` is not the one that was last given under `field`.
fn adopt_user(
    txn: &mut Txn,
    name: &Bytes,
    field: &Bytes,
    definition: &User,
    wanted: &User,
) -> Result<Remarks> {
    let (before, mut remarks) = (stored::get(txn, name)?, Vec::new());
    let mut after = before.clone();
    let last_given = SystemTable::GIVEN_USERS.open(txn)?.get(txn, field)?;
    if last_given != Some(definition.describe()) {
        stored::note(txn, SystemTable::GIVEN_USERS, field, Some(definition.describe()))?;
        let (mut user, mut past) = (wanted.clone(), PastPasswords::read(txn, name)?);
        let in_force = before.as_ref().map_or(&[][..], |before| &before.password_hashes);
        // A password that the options gave and the user lacks was removed by a command, perhaps in
        // Rutile 0.1.
        last_given.iter().for_each(|rules| past.retire(stored::decode(rules), in_force));
        let has_dropped =
            user.password_hashes.extract_if(.., |own| past.retired.contains(own)).count() > 0;
        past.replaced.retain(|hash| !in_force.contains(hash));
        past.replaced.extend_from_slice(in_force);
        past.write(txn, name)?;
        if let Some(before) =
            before.as_ref().filter(|_| has_dropped && user.password_hashes.is_empty())
        {
            user.copy_passwords(before);
        }
        after = Some(user);
    }
    let needs_none = |user: &Option<User>| user.as_ref().map(|user| user.needs_no_password);
    let mut change = match (needs_none(&before), needs_none(&after)) {
        (Some(false), Some(true)) => Remark::PasswordRemoved,
        _ => Remark::Changed,
    };
    if let Some(user) = after.as_mut().filter(|user| user.needs_no_password)
        && !wanted.needs_no_password
    {
        user.copy_passwords(wanted);
        change = Remark::PasswordRestored;
    }
    let rules = after.as_ref().map(User::describe);
    if let Some(user) = after.filter(|_| rules != before.as_ref().map(User::describe)) {
        stored::put(txn, name, &user)?;
        remarks.push((name.clone(), change));
    }
    if rules != Some(wanted.describe()) {
        remarks.push((name.clone(), Remark::Differs));
    }
    Ok(remarks)
}
