//! The users in their system table, with their ids and the passwords that commands have retired.

use bytes::Bytes;
use rutile_data::{SystemTable, Txn};

use super::{DEFAULT_USER, User, Users, is_one_word};
use crate::{Error, Result};

/// Users are limited in number, since every front end holds all of them in memory.
const MAX_USERS: u64 = 10_000;
const MAX_NAME_BYTES: usize = 1024;
/// How many of its latest removed passwords are remembered for each user.
const MAX_RETIRED_PASSWORDS: usize = 32;
const DEFAULT_RULES: &[u8] = b"on nopass ~* &* +@all";

/// Rules that this release cannot read leave a user that can do nothing.
pub(super) fn decode(rules: &[u8]) -> User {
    User::parse(rules, false).unwrap_or_else(|_| User::new(false))
}

pub fn all(txn: &mut Txn) -> rutile_data::Result<Users> {
    let stored = SystemTable::USERS.open(txn)?.all(txn, true)?;
    let mut users: Users = stored.into_iter().map(|(name, rules)| (name, decode(&rules))).collect();
    users.entry(DEFAULT_USER).or_insert_with(|| decode(DEFAULT_RULES));
    for (name, id) in SystemTable::USER_IDS.open(txn)?.all(txn, true)? {
        users.entry(name).and_modify(|user| user.id = id);
    }
    Ok(users)
}

pub fn get(txn: &mut Txn, name: &[u8]) -> rutile_data::Result<Option<User>> {
    let stored = SystemTable::USERS.open(txn)?.get(txn, name)?;
    Ok(stored.as_deref().or((DEFAULT_USER == name).then_some(DEFAULT_RULES)).map(decode))
}

pub fn check_name(name: &[u8]) -> Result<()> {
    if name.len() > MAX_NAME_BYTES {
        return Err(Error::other("the user's name is too long"));
    }
    is_one_word(name)
        .then_some(())
        .ok_or(Error::fixed("ERR Usernames can't contain spaces or null characters"))
}

pub fn check_room(txn: &mut Txn) -> Result<()> {
    let has_room = SystemTable::USERS.open(txn)?.len() < MAX_USERS;
    has_room
        .then_some(())
        .ok_or_else(|| Error::other(format_args!("there are {MAX_USERS} users already")))
}

pub fn default_user(txn: &mut Txn) -> rutile_data::Result<User> {
    Ok(get(txn, &DEFAULT_USER)?.unwrap_or_else(|| User::new(false)))
}

/// Sets a field of a system table that front ends do not cache, or with `None` removes it.
pub(super) fn note(
    txn: &mut Txn,
    table: SystemTable,
    name: &Bytes,
    value: Option<Bytes>,
) -> rutile_data::Result<()> {
    let mut table = table.open(txn)?;
    match value {
        Some(value) => table.set(txn, name.clone(), value, None)?,
        None => table.remove(txn, name)?,
    };
    table.save(txn)
}

pub(super) fn put(txn: &mut Txn, name: &Bytes, user: &User) -> rutile_data::Result<()> {
    let mut table = SystemTable::USERS.revise(txn)?;
    let is_new = table.set(txn, name.clone(), user.describe(), None)?;
    table.save(txn)?;
    // The default user exists whether or not it is stored.
    if is_new && *name != DEFAULT_USER {
        let id = txn.random_below(u64::MAX).to_be_bytes();
        note(txn, SystemTable::USER_IDS, name, Some(Bytes::copy_from_slice(&id)))?;
    }
    Ok(())
}

/// Stores what a command has made of a user, and remembers the passwords that this removes.
pub fn change(txn: &mut Txn, name: &Bytes, user: &User) -> rutile_data::Result<()> {
    let mut past = PastPasswords::read(txn, name)?;
    past.retire(get(txn, name)?.unwrap_or_else(|| User::new(false)), &user.password_hashes);
    past.write(txn, name)?;
    put(txn, name, user)
}

/// The hashes of passwords that a user has had, oldest first.
#[derive(Default)]
pub(super) struct PastPasswords {
    /// Removed by a command, so no option brings them back.
    pub retired: Vec<String>,
    /// Replaced by the options, which may go back to them until a command changes the password.
    pub replaced: Vec<String>,
}

impl PastPasswords {
    pub fn read(txn: &mut Txn, name: &[u8]) -> rutile_data::Result<Self> {
        let stored = SystemTable::RETIRED_PASSWORDS.open(txn)?.get(txn, name)?.unwrap_or_default();
        let stored = String::from_utf8_lossy(&stored);
        let (retired, replaced) = stored.split_once(';').unwrap_or_default();
        let hashes = |text: &str| text.split_whitespace().map(String::from).collect();
        Ok(Self { retired: hashes(retired), replaced: hashes(replaced) })
    }

    pub fn write(&self, txn: &mut Txn, name: &Bytes) -> rutile_data::Result<()> {
        let latest =
            |all: &[String]| all[all.len().saturating_sub(MAX_RETIRED_PASSWORDS)..].join(" ");
        let text = format!("{};{}", latest(&self.retired), latest(&self.replaced));
        note(txn, SystemTable::RETIRED_PASSWORDS, name, (text != ";").then(|| text.into()))
    }

    /// Notes that only `kept` is left of the passwords of `old`.
    pub fn retire(&mut self, old: User, kept: &[String]) {
        if old.password_hashes.iter().any(|hash| !kept.contains(hash)) {
            self.retired.retain(|hash| !old.password_hashes.contains(hash));
            self.retired.append(&mut self.replaced);
            self.retired.extend(old.password_hashes);
        }
        self.retired.retain(|hash| !kept.contains(hash));
    }
}

/// Returns whether the user was stored.
pub fn remove(txn: &mut Txn, name: &Bytes) -> rutile_data::Result<bool> {
    note(txn, SystemTable::USER_IDS, name, None)?;
    // Only options can bring a user back, so nothing is kept of one that they have never defined.
    let mut past = PastPasswords::default();
    if SystemTable::GIVEN_USERS.open(txn)?.get(txn, name)?.is_some() {
        past = PastPasswords::read(txn, name)?;
        get(txn, name)?.into_iter().for_each(|old| past.retire(old, &[]));
    }
    past.write(txn, name)?;
    let mut table = SystemTable::USERS.revise(txn)?;
    let existed = table.remove(txn, name)?;
    table.save(txn).map(|()| existed)
}

pub fn set_default_password(txn: &mut Txn, password: &[u8]) -> rutile_data::Result<()> {
    let mut user = default_user(txn)?;
    user.set_password(password);
    change(txn, &DEFAULT_USER, &user)
}

/// Adds the user that `line` defines: its name, and then its rules. The error is for people.
pub fn define(
    users: &mut Users,
    line: &[u8],
    all_channels: bool,
) -> std::result::Result<(), String> {
    let line = line.trim_ascii();
    let (name, rules) =
        line.split_at(line.iter().position(u8::is_ascii_whitespace).unwrap_or(line.len()));
    let user = check_name(name).and_then(|()| User::parse(rules, all_channels));
    match user.map(|user| users.insert(Bytes::copy_from_slice(name), user)) {
        Ok(None) => Ok(()),
        Ok(Some(_)) => Err(format!("Duplicate user '{}' found", name.escape_ascii())),
        Err(Error::Reply(text)) => {
            Err(without_secret_rule(&String::from_utf8_lossy(&text["ERR ".len()..])))
        }
        Err(_) => Err("the rules cannot be read".into()),
    }
}

/// ACL SETUSER's error quotes the rule at fault. This one goes into a log, so it keeps only a rule about
/// commands, keys or channels. Any other may be a password, or a part of one.
fn without_secret_rule(error: &str) -> String {
    let quoted = error.split_once("modifier '").and_then(|(_, rest)| rest.rsplit_once("': "));
    match quoted {
        Some((rule, cause)) if !rule.starts_with(['+', '-', '~', '%', '&']) => {
            format!("Error in an ACL rule, which is hidden as it may hold a password: {cause}")
        }
        _ => error.into(),
    }
}
