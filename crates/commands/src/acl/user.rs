//! A user: its passwords and selectors, as Redis's rules set and describe them.

use bytes::Bytes;
use rutile_data::Db;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::selector::Selector;
use super::{Refusal, RuleError};
use crate::{Command, Error, Result};

/// The most that describing one user may take. Every front end holds all users in memory.
const MAX_RULES_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct User {
    pub is_enabled: bool,
    pub needs_no_password: bool,
    /// This flag is only reported back. Payloads are always checked.
    pub skips_sanitizing: bool,
    /// SHA-256, in hexadecimal.
    pub password_hashes: Vec<String>,
    /// Never empty. The first is the one that plain rules change.
    pub selectors: Vec<Selector>,
    /// Whether a new selector starts with all channels.
    pub all_channels: bool,
    /// Tells it from an earlier user of the same name. It is not one of the rules.
    pub id: Bytes,
}

fn hash(password: &[u8]) -> String {
    format!("{:x}", Sha256::digest(password))
}

/// A rule with the hash in place of any password, which may hold spaces and must not be shown.
pub fn without_password(rule: &str) -> String {
    match rule.split_at_checked(1) {
        Some((">", password)) => format!("#{}", hash(password.as_bytes())),
        Some(("<", password)) => format!("!{}", hash(password.as_bytes())),
        _ => rule.into(),
    }
}

impl std::fmt::Debug for User {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("User").finish_non_exhaustive()
    }
}

impl User {
    /// A user that can do nothing.
    pub fn new(all_channels: bool) -> Self {
        Self {
            is_enabled: false,
            needs_no_password: false,
            skips_sanitizing: false,
            password_hashes: Vec::new(),
            selectors: vec![Selector::new(all_channels)],
            all_channels,
            id: Bytes::new(),
        }
    }

    /// Reads what [`User::describe`] wrote, or a line of a file.
    pub fn parse(rules: &[u8], all_channels: bool) -> Result<Self> {
        let words = rules.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        Self::new(all_channels).apply_all(words)
    }

    /// Applies rules. A selector may be spread over several.
    pub fn with<'r>(self, rules: impl IntoIterator<Item = &'r [u8]>) -> Result<Self> {
        let user = self.apply_all(rules)?;
        // A selector's pattern that ends in a parenthesis, for one, would read back as something else.
        let stored = user.describe();
        let reads_back = Self::parse(&stored, false).is_ok_and(|read| read.describe() == stored);
        reads_back
            .then_some(user)
            .ok_or(Error::fixed("ERR these rules cannot be written as one line"))
    }

    fn apply_all<'r>(mut self, rules: impl IntoIterator<Item = &'r [u8]>) -> Result<Self> {
        let (mut rules, mut bytes) = (rules.into_iter(), self.describe().len());
        while let Some(first) = rules.next() {
            let mut rule = first.to_vec();
            while rule.starts_with(b"(") && !rule.ends_with(b")") {
                let unmatched = "Unmatched parenthesis in acl selector starting at '";
                let next = rules.next().ok_or_else(|| Error::quoting(unmatched, first, "'."))?;
                rule.extend([b" ", next].concat());
            }
            bytes += rule.len() + 1;
            if bytes > MAX_RULES_BYTES {
                return Err(Error::other(format_args!(
                    "a user's rules exceed {MAX_RULES_BYTES} bytes"
                )));
            }
            self.apply(&rule).map_err(|error| {
                Error::quoting("Error in ACL SETUSER modifier '", &rule, &format!("': {error}"))
            })?;
        }
        Ok(self)
    }

    fn apply(&mut self, rule: &[u8]) -> std::result::Result<(), RuleError> {
        match (&rule.to_ascii_lowercase()[..], rule) {
            (b"", _) => {}
            (word @ (b"on" | b"off"), _) => self.is_enabled = word == b"on",
            (b"sanitize-payload", _) => self.skips_sanitizing = false,
            (b"skip-sanitize-payload", _) => self.skips_sanitizing = true,
            (word @ (b"nopass" | b"resetpass"), _) => {
                self.needs_no_password = word == b"nopass";
                self.password_hashes.clear();
            }
            (b"reset", _) => *self = Self::new(self.all_channels),
            (b"clearselectors", _) => self.selectors.truncate(1),
            (_, [b'>', password @ ..]) => self.add_hash(hash(password)),
            (_, [b'#', text @ ..]) => self.add_hash(checked_hash(text)?),
            (_, [b'<', password @ ..]) => self.remove_hash(&hash(password))?,
            (_, [b'!', text @ ..]) => self.remove_hash(&checked_hash(text)?)?,
            (_, [b'(', rules @ .., b')']) => {
                let mut selector = Selector::new(self.all_channels);
                let mut rules = rules.split(|byte| *byte == b' ').filter(|rule| !rule.is_empty());
                rules.try_for_each(|rule| selector.apply(rule))?;
                self.selectors.push(selector);
            }
            _ => self.selectors[0].apply(rule)?,
        }
        Ok(())
    }

    fn add_hash(&mut self, hash: String) {
        self.needs_no_password = false;
        if !self.password_hashes.contains(&hash) {
            self.password_hashes.push(hash);
        }
    }

    fn remove_hash(&mut self, hash: &str) -> std::result::Result<(), RuleError> {
        let index = self.password_hashes.iter().position(|own| own == hash);
        self.password_hashes.remove(index.ok_or(RuleError::NoSuchPassword)?);
        Ok(())
    }

    /// As `requirepass` does. An empty password means that none is needed.
    pub fn set_password(&mut self, password: &[u8]) {
        self.needs_no_password = password.is_empty();
        self.password_hashes = Vec::from_iter((!password.is_empty()).then(|| hash(password)));
    }

    /// Takes the other user's passwords, or its lack of any.
    pub fn copy_passwords(&mut self, other: &Self) {
        self.needs_no_password = other.needs_no_password;
        self.password_hashes.clone_from(&other.password_hashes);
    }

    pub fn accepts(&self, password: &[u8]) -> bool {
        self.is_enabled && (self.needs_no_password || self.has_password(password))
    }

    pub fn has_password(&self, password: &[u8]) -> bool {
        let given = hash(password);
        let is_given = |own: &String| bool::from(own.as_bytes().ct_eq(given.as_bytes()));
        self.password_hashes.iter().any(is_given)
    }

    /// A request needs one selector that allows all of it. Otherwise the refusal is that of the
    /// selector that got furthest.
    pub fn check(
        &self,
        command: &'static Command,
        words: &[Bytes],
        db: Option<Db>,
    ) -> std::result::Result<(), Refusal> {
        let progress = |refusal: &Refusal| match refusal {
            Refusal::Database(_) => (1, None),
            Refusal::Key(name) => (2, words.iter().position(|word| word == name)),
            Refusal::Channel(name) => (3, words.iter().position(|word| word == name)),
            _ => (0, None),
        };
        let mut furthest = Refusal::Command(command.name);
        for selector in &self.selectors {
            let Err(refusal) = selector.check(command, words, db) else { return Ok(()) };
            furthest = std::cmp::max_by_key(refusal, furthest, progress);
        }
        Err(furthest)
    }

    pub fn flags(&self) -> Vec<&'static str> {
        let flags = [
            Some(if self.is_enabled { "on" } else { "off" }),
            self.needs_no_password.then_some("nopass"),
            Some(if self.skips_sanitizing { "skip-sanitize-payload" } else { "sanitize-payload" }),
        ];
        flags.into_iter().flatten().collect()
    }

    /// The ACL rules that would recreate this user, with hashes for passwords.
    pub fn describe(&self) -> Bytes {
        let flags = self.flags().into_iter().map(Vec::from);
        let hashes = self.password_hashes.iter().map(|hash| format!("#{hash}").into_bytes());
        let selectors = self.selectors.iter().enumerate().map(|(index, selector)| match index {
            0 => selector.describe(),
            _ => [b"(", &selector.describe()[..], b")"].concat(),
        });
        flags.chain(hashes).chain(selectors).collect::<Vec<_>>().join(&b' ').into()
    }
}

fn checked_hash(text: &[u8]) -> std::result::Result<String, RuleError> {
    let is_hash =
        text.len() == 64 && text.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    is_hash.then(|| String::from_utf8_lossy(text).into_owned()).ok_or(RuleError::BadHash)
}
