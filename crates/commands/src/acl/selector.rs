//! One set of permissions: commands, keys and channels. A user has one or more.

use bytes::Bytes;
use rutile_data::Db;
use rutile_resp::parse_int;

use super::{Refusal, RuleError, absent};
use crate::command::{Categories, KeyUse};
use crate::{Command, glob, numbered_commands, table};

static EVERY_KEY: Bytes = Bytes::from_static(b"*");
const ALL_DATABASES: Refusal = Refusal::Database(Bytes::from_static(b"*"));

#[derive(Clone)]
struct KeyPattern {
    pattern: Bytes,
    reads: bool,
    writes: bool,
}

#[derive(Clone)]
pub struct Selector {
    /// What the rules start from: all commands, or none.
    from_all: bool,
    /// In lower case and in order, each with its sign. They are what is stored, so that a category
    /// covers the commands that a later release adds to it.
    rules: Vec<(bool, Bytes)>,
    /// By command id.
    allowed: Vec<bool>,
    /// Commands that are allowed with these first arguments only.
    first_arguments: Vec<(u16, Bytes)>,
    /// `None` allows all.
    keys: Option<Vec<KeyPattern>>,
    channels: Option<Vec<Bytes>>,
    /// As Valkey has them. `None` allows all.
    databases: Option<Vec<Db>>,
}

impl Selector {
    pub fn new(all_channels: bool) -> Self {
        Self {
            from_all: false,
            rules: Vec::new(),
            allowed: vec![false; numbered_commands().len()],
            first_arguments: Vec::new(),
            keys: Some(Vec::new()),
            channels: (!all_channels).then(Vec::new),
            databases: None,
        }
    }

    pub fn apply(&mut self, rule: &[u8]) -> Result<(), RuleError> {
        match (&rule.to_ascii_lowercase()[..], rule) {
            (b"allkeys" | b"~*", _) => self.keys = None,
            (b"resetkeys", _) => self.keys = Some(Vec::new()),
            (b"allchannels" | b"&*", _) => self.channels = None,
            (b"resetchannels", _) => self.channels = Some(Vec::new()),
            (b"alldbs", _) => self.databases = None,
            (b"resetdbs", _) => self.databases = Some(Vec::new()),
            ([b'd', b'b', b'=', list @ ..], _) => {
                let numbers = list.split(|byte| *byte == b',').map(database_named);
                self.databases = Some(numbers.collect::<Option<_>>().ok_or(RuleError::Syntax)?);
            }
            (b"allcommands" | b"+@all", _) => self.start_from(true),
            (b"nocommands" | b"-@all", _) => self.start_from(false),
            ([sign @ (b'+' | b'-'), name @ ..], _) => self.set_commands(*sign == b'+', name)?,
            (_, [b'~' | b'%', ..]) => self.add_keys(rule)?,
            (_, [b'&', pattern @ ..]) => {
                let channels = self.channels.as_mut().ok_or(RuleError::AfterAllChannels)?;
                let pattern = one_word(pattern)?;
                if !channels.contains(&pattern) {
                    channels.push(pattern);
                }
            }
            _ => return Err(RuleError::Syntax),
        }
        Ok(())
    }

    fn start_from(&mut self, all: bool) {
        self.from_all = all;
        self.allowed.fill(all);
        self.rules.clear();
        self.first_arguments.clear();
    }

    fn add_keys(&mut self, rule: &[u8]) -> Result<(), RuleError> {
        let keys = self.keys.as_mut().ok_or(RuleError::AfterAllKeys)?;
        let mut parts = rule.splitn(2, |byte| *byte == b'~');
        let access = parts.next().unwrap_or_default().to_ascii_uppercase();
        let access = access.strip_prefix(b"%").unwrap_or(b"RW");
        if access.is_empty() || access.iter().any(|letter| !b"RW".contains(letter)) {
            return Err(RuleError::Syntax);
        }
        let (reads, writes) = (access.contains(&b'R'), access.contains(&b'W'));
        let pattern = one_word(parts.next().unwrap_or_default())?;
        match keys.iter_mut().find(|known| known.pattern == pattern) {
            Some(known) => {
                (known.reads, known.writes) = (known.reads | reads, known.writes | writes)
            }
            None => keys.push(KeyPattern { pattern, reads, writes }),
        }
        self.keys
            .take_if(|keys| keys.iter().any(|own| own.reads && own.writes && own.pattern == "*"));
        Ok(())
    }

    fn set_commands(&mut self, allow: bool, name: &[u8]) -> Result<(), RuleError> {
        let covers = |outer: &[u8], inner: &[u8]| {
            inner.strip_prefix(outer).is_some_and(|rest| matches!(rest, [] | [b'|', ..]))
        };
        let is_absent = absent::is_known(name);
        let category = name.strip_prefix(b"@").filter(|_| !is_absent).map(category_named);
        let category = category.map(|found| found.ok_or(RuleError::Unknown)).transpose()?;
        let is_named = |command: &&&Command| match category {
            Some(category) => command.all_categories().contains(category),
            None => covers(name, command.name.as_bytes()),
        };
        let named: Vec<u16> =
            numbered_commands().iter().filter(is_named).filter_map(|c| c.id).collect();
        if named.is_empty() && category.is_none() && !is_absent {
            self.allow_first_argument(allow, name)?;
        }
        named.iter().for_each(|id| self.allowed[usize::from(*id)] = allow);
        self.first_arguments.retain(|(id, _)| !named.contains(id));
        self.rules.retain(|(_, earlier)| !covers(name, earlier));
        self.rules.push((allow, one_word(name)?));
        Ok(())
    }

    /// As in `+select|0`.
    fn allow_first_argument(&mut self, allow: bool, name: &[u8]) -> Result<(), RuleError> {
        let words: Vec<&[u8]> = name.split(|byte| *byte == b'|').collect();
        let node = table::find(words[0]).filter(|_| allow).ok_or(RuleError::Unknown)?;
        match words[1..] {
            [[]] => Err(RuleError::Syntax),
            [argument] if node.subcommands.is_empty() => {
                let argument = one_word(argument)?;
                self.first_arguments.extend(node.command.id.map(|id| (id, argument)));
                Ok(())
            }
            [subcommand, _] if node.subcommand(subcommand).is_some() => Err(RuleError::TooDeep),
            _ => Err(RuleError::Unknown),
        }
    }

    pub fn is_unrestricted(&self) -> bool {
        self.from_all
            && self.rules.is_empty()
            && self.keys.is_none()
            && self.channels.is_none()
            && self.databases.is_none()
    }

    /// The first thing in a request that is not allowed. `db` is the selected database, if known.
    pub fn check(
        &self,
        command: &'static Command,
        words: &[Bytes],
        db: Option<Db>,
    ) -> Result<(), Refusal> {
        if !self.allows_command(command, words) {
            return Err(Refusal::Command(command.name));
        }
        if let Some(db) = db {
            self.check_databases(command, words, db)?;
        }
        self.check_trimming(command, words)?;
        for keys in command.keys.iter().filter(|_| command.has_keys()) {
            let usage = keys.usage_in(words);
            if let Some(key) = keys.find(words).find(|key| !self.allows_key(key, usage)) {
                return Err(Refusal::Key(key.clone()));
            }
        }
        let (count, is_pattern) = match command.name {
            "publish" | "spublish" => (1, false),
            "subscribe" | "ssubscribe" => (usize::MAX, false),
            "psubscribe" => (usize::MAX, true),
            _ => return Ok(()),
        };
        let mut channels = words.iter().skip(1).take(count);
        let refused = channels.find(|channel| !self.allows_channel(channel, is_pattern));
        refused.map_or(Ok(()), |channel| Err(Refusal::Channel(channel.clone())))
    }

    fn check_databases(&self, command: &Command, words: &[Bytes], db: Db) -> Result<(), Refusal> {
        let Some(allowed) = &self.databases else { return Ok(()) };
        let data = Categories::KEYSPACE | Categories::READ | Categories::WRITE;
        let uses_selected = command.has_keys() || command.all_categories().intersects(data);
        let (selected, named): (_, Vec<&Bytes>) = match command.name {
            "flushall" | "sync" | "psync" | "replicaof" | "slaveof" => return Err(ALL_DATABASES),
            "select" | "swapdb" => (None, words.iter().skip(1).collect()),
            "move" => (Some(db), words.iter().skip(2).collect()),
            "copy" => {
                let options = words.windows(2).skip(3);
                let targets = options.filter(|pair| pair[0].eq_ignore_ascii_case(b"db"));
                (Some(db), targets.map(|pair| &pair[1]).collect())
            }
            _ => (uses_selected.then_some(db), Vec::new()),
        };
        // A word that is no number gets its error from the command.
        let mut used = selected.into_iter().chain(named.iter().filter_map(|n| database_named(n)));
        let refused = used.find(|db| !allowed.contains(db));
        refused.map_or(Ok(()), |db| Err(Refusal::Database(db.to_string().into())))
    }

    /// A command that turns trimming on names no key, and yet removes members from all keys that
    /// match a pattern.
    fn check_trimming(&self, command: &'static Command, words: &[Bytes]) -> Result<(), Refusal> {
        let names_trimming = |step| {
            let mut names = words.iter().skip(2).step_by(step);
            names.any(|name| name.to_ascii_lowercase().starts_with(b"zset-auto-del-"))
        };
        let pattern = match (command.name, words.get(2)) {
            ("zcap|set" | "zcap|del" | "zcap|try", Some(pattern)) => pattern,
            ("zsetautodel", _) => &EVERY_KEY,
            ("config|set", _) if names_trimming(2) => &EVERY_KEY,
            ("config|unset", _) if names_trimming(1) => &EVERY_KEY,
            _ => return Ok(()),
        };
        if !command.name.starts_with("zcap") {
            // The options do what ZSETAUTODEL does, on a schedule and in all databases.
            let pass = table::find(b"zsetautodel").map(|node| &node.command);
            if let Some(pass) = pass.filter(|pass| !self.allows_command(pass, &[])) {
                return Err(Refusal::Command(pass.name));
            }
            if self.databases.is_some() {
                return Err(ALL_DATABASES);
            }
        }
        let covers = |keys: &KeyPattern| keys.writes && glob::covers(&keys.pattern, pattern);
        match self.keys.as_ref().is_none_or(|keys| keys.iter().any(covers)) {
            true => Ok(()),
            false => Err(Refusal::Key(pattern.clone())),
        }
    }

    fn allows_command(&self, command: &Command, words: &[Bytes]) -> bool {
        let is_first =
            |argument: &[u8]| words.get(1).is_some_and(|word| word.eq_ignore_ascii_case(argument));
        let Some(own) = command.number() else { return false };
        self.allowed[usize::from(own)]
            || self.first_arguments.iter().any(|(id, argument)| *id == own && is_first(argument))
    }

    pub fn allows_key(&self, key: &[u8], usage: KeyUse) -> bool {
        let reads = usage.contains(KeyUse::ACCESS);
        let writes = usage.intersects(KeyUse::INSERT | KeyUse::UPDATE | KeyUse::DELETE);
        self.keys.as_ref().is_none_or(|keys| {
            let mut able = keys.iter().filter(|keys| keys.reads >= reads && keys.writes >= writes);
            able.any(|keys| glob::matches(&keys.pattern, key))
        })
    }

    pub fn reads_all_keys(&self) -> bool {
        self.keys.as_ref().is_none_or(|keys| keys.iter().any(|k| k.reads && k.pattern == "*"))
    }

    /// A pattern is allowed only if it is listed as it is.
    pub fn allows_channel(&self, name: &[u8], is_pattern: bool) -> bool {
        let allows = |own: &Bytes| if is_pattern { own == name } else { glob::matches(own, name) };
        self.channels.as_ref().is_none_or(|channels| channels.iter().any(allows))
    }

    pub fn command_rules(&self) -> Vec<Vec<u8>> {
        let signed = |allow, name: &[u8]| [if allow { b"+" } else { b"-" }, name].concat();
        let rules = self.rules.iter().map(|(allow, name)| signed(*allow, name));
        [signed(self.from_all, b"@all")].into_iter().chain(rules).collect()
    }

    pub fn key_rules(&self) -> Vec<Vec<u8>> {
        let rule = |keys: &KeyPattern| {
            let access: &[u8] = match (keys.reads, keys.writes) {
                (true, false) => b"%R~",
                (false, true) => b"%W~",
                _ => b"~",
            };
            [access, &keys.pattern].concat()
        };
        self.keys.as_ref().map_or(vec![b"~*".into()], |keys| keys.iter().map(rule).collect())
    }

    pub fn channel_rules(&self) -> Vec<Vec<u8>> {
        let rule = |pattern: &Bytes| [b"&", &pattern[..]].concat();
        self.channels.as_ref().map_or(vec![b"&*".into()], |all| all.iter().map(rule).collect())
    }

    /// `None` if all databases are allowed.
    pub fn database_rule(&self) -> Option<String> {
        let numbers: Vec<_> = self.databases.as_ref()?.iter().map(Db::to_string).collect();
        Some(if numbers.is_empty() {
            "resetdbs".into()
        } else {
            format!("db={}", numbers.join(","))
        })
    }

    /// The ACL rules that would recreate this selector.
    pub fn describe(&self) -> Vec<u8> {
        let reset = Vec::from_iter(self.channels.as_ref().map(|_| b"resetchannels".to_vec()));
        let databases = Vec::from_iter(self.database_rule().map(String::into_bytes));
        [self.key_rules(), reset, self.channel_rules(), databases, self.command_rules()]
            .concat()
            .join(&b' ')
    }
}

pub fn category_named(name: &[u8]) -> Option<Categories> {
    Categories::from_name(&str::from_utf8(name).ok()?.to_ascii_uppercase())
}

fn database_named(text: &[u8]) -> Option<Db> {
    parse_int(text)?.try_into().ok()
}

/// Rules are stored with spaces between them.
fn one_word(text: &[u8]) -> Result<Bytes, RuleError> {
    super::is_one_word(text).then(|| Bytes::copy_from_slice(text)).ok_or(RuleError::Syntax)
}
