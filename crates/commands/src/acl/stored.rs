//! Users on their shelf, and how those of a front end's own files get there.

use std::collections::BTreeMap;

use bytes::Bytes;
use rutile_types::{Shelf, Txn};

use super::{DEFAULT_USER, User, Users, is_one_word};
use crate::{Error, Result};

/// Stands for `requirepass` among the given users. No user has a space in its name.
const PASSWORD: Bytes = Bytes::from_static(b" requirepass");
/// Every front end holds all of them in memory.
const MAX_USERS: u64 = 10_000;
const MAX_NAME_BYTES: usize = 1024;
const DEFAULT_RULES: &[u8] = b"on nopass ~* &* +@all";

/// Rules that this release cannot read leave a user that can do nothing.
fn decode(rules: &[u8]) -> User {
    User::parse(rules, false).unwrap_or_else(|_| User::new(false))
}

pub fn all(txn: &mut Txn) -> rutile_types::Result<Users> {
    let stored = Shelf::USERS.open(txn)?.all(txn, true)?;
    let mut users: Users = stored.into_iter().map(|(name, rules)| (name, decode(&rules))).collect();
    users.entry(DEFAULT_USER).or_insert_with(|| decode(DEFAULT_RULES));
    Ok(users)
}

pub(crate) fn get(txn: &mut Txn, name: &[u8]) -> rutile_types::Result<Option<User>> {
    let stored = Shelf::USERS.open(txn)?.get(txn, name)?;
    Ok(stored.as_deref().or((DEFAULT_USER == name).then_some(DEFAULT_RULES)).map(decode))
}

pub(crate) fn check_name(name: &[u8]) -> Result<()> {
    if name.len() > MAX_NAME_BYTES {
        return Err(Error::other("the user's name is too long"));
    }
    is_one_word(name)
        .then_some(())
        .ok_or(Error::fixed("ERR Usernames can't contain spaces or null characters"))
}

pub(crate) fn check_room(txn: &mut Txn) -> Result<()> {
    let has_room = Shelf::USERS.open(txn)?.len() < MAX_USERS;
    has_room
        .then_some(())
        .ok_or_else(|| Error::other(format_args!("there are {MAX_USERS} users already")))
}

pub(crate) fn put(txn: &mut Txn, name: &Bytes, user: &User) -> rutile_types::Result<()> {
    let mut shelf = Shelf::USERS.revise(txn)?;
    shelf.set(txn, name.clone(), user.describe(), None)?;
    shelf.save(txn)
}

/// Returns whether the user was stored. The default user goes back to having no password.
pub(crate) fn remove(txn: &mut Txn, name: &[u8]) -> rutile_types::Result<bool> {
    let mut shelf = Shelf::USERS.revise(txn)?;
    let existed = shelf.remove(txn, name)?;
    shelf.save(txn).map(|()| existed)
}

/// Leaves the users as a first start with these options would.
pub(crate) fn replace_all(
    txn: &mut Txn,
    users: &Users,
    password: &[u8],
) -> rutile_types::Result<()> {
    Shelf::USERS.clear(txn)?;
    Shelf::GIVEN_USERS.clear(txn)?;
    adopt(txn, users, password).map(drop)
}

pub(crate) fn set_default_password(txn: &mut Txn, password: &[u8]) -> rutile_types::Result<()> {
    let mut user = get(txn, &DEFAULT_USER)?.unwrap_or_else(|| User::new(false));
    user.set_password(password);
    put(txn, &DEFAULT_USER, &user)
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
        Ok(Some(_)) => Err(format!("the user \"{}\" is defined twice", name.escape_ascii())),
        Err(Error::Reply(text)) => Err(String::from_utf8_lossy(&text["ERR ".len()..]).into()),
        Err(_) => Err("the rules cannot be read".into()),
    }
}

/// Stores what has changed in the options since a front end last started, and returns the names
/// of the users that this changes.
pub fn adopt(txn: &mut Txn, users: &Users, password: &[u8]) -> rutile_types::Result<Vec<Bytes>> {
    let mut given: BTreeMap<Bytes, Bytes> =
        users.iter().map(|(name, user)| (name.clone(), user.describe())).collect();
    if !password.is_empty() && !users.contains_key(&DEFAULT_USER) {
        let mut holder = User::new(false);
        holder.set_password(password);
        given.insert(PASSWORD, holder.describe());
    }
    let mut shelf = Shelf::GIVEN_USERS.open(txn)?;
    let before: BTreeMap<Bytes, Bytes> = shelf.all(txn, true)?.into_iter().collect();
    // Removals come first, as `requirepass` and a default user can take each other's place.
    let removed = before.keys().filter(|name| !given.contains_key(*name));
    let altered = given.keys().filter(|name| given.get(*name) != before.get(*name));
    let mut changed = Vec::new();
    for name in removed.chain(altered) {
        match users.get(name) {
            _ if *name == PASSWORD => set_default_password(txn, password)?,
            Some(user) => put(txn, name, user)?,
            None => drop(remove(txn, name)?),
        }
        match given.get(name) {
            Some(rules) => shelf.set(txn, name.clone(), rules.clone(), None)?,
            None => shelf.remove(txn, name)?,
        };
        changed.push(if *name == PASSWORD { DEFAULT_USER } else { name.clone() });
    }
    shelf.save(txn).map(|()| changed)
}
