//! Setting options by name: from the command line, a file and CONFIG SET, and back into the file.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::Context;
use bytes::Bytes;
use rutile_commands::acl::without_password;

use super::options::{self, Setting};
use super::{Config, ConfigError, file, inert};

/// Other names that files use for an option.
const ALIASES: &[(&str, &str)] = &[("db-path", "dir"), ("slaveof", "replicaof")];

fn find(name: &str) -> Option<&'static Setting> {
    let name = name.to_ascii_lowercase();
    let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(&*name, |(_, name)| name);
    options::all().find(|option| option.name == name)
}

impl Config {
    /// Reads `[CONFIG_FILE] [--name value]...`, without the program's name. Later settings win.
    pub fn from_args(args: impl IntoIterator<Item: Into<OsString>>) -> Result<Self, ConfigError> {
        let text = |arg: OsString| {
            arg.into_string().map_err(|arg| ConfigError::Other(format!("{arg:?} is not UTF-8")))
        };
        let args = args.into_iter().map(|arg| text(arg.into())).collect::<Result<Vec<_>, _>>()?;
        let mut args = args.into_iter().peekable();
        let mut config = match args.next_if(|arg| !arg.starts_with("--")) {
            Some(path) => Self::from_file(Path::new(&path))
                .map_err(|error| ConfigError::Other(format!("{error:#}")))?,
            None => Self::default(),
        };
        while let Some(arg) = args.next() {
            let option = arg.strip_prefix("--").ok_or_else(|| ConfigError::Unknown(arg.clone()))?;
            let (name, joined) = option
                .split_once('=')
                .map_or((option, None), |(name, value)| (name, Some(value.into())));
            let values = joined
                .into_iter()
                .chain(std::iter::from_fn(|| args.next_if(|arg| !arg.starts_with("--"))));
            config.set_words(name, &values.collect::<Vec<_>>())?;
        }
        config.check_tikv()?;
        Ok(config)
    }

    fn from_file(path: &Path) -> anyhow::Result<Self> {
        let mut config = Self { file: Some(std::path::absolute(path)?), ..Self::default() };
        file::read(path, &mut |name, values| Ok(config.set_words(name, values)?))?;
        Ok(config)
    }

    pub(super) fn set_words(&mut self, name: &str, values: &[String]) -> Result<(), ConfigError> {
        let Some(option) = find(name) else {
            match self.set_inert(name, &values.join(" ")) {
                Err(ConfigError::Unknown(_)) if inert::is_passed_over(name) => {}
                result => drop(result?),
            }
            self.passed_over.insert(name.to_ascii_lowercase());
            return Ok(());
        };
        match values.len() {
            0 => Err(option.invalid("a value is missing")),
            2.. if !option.takes_list => {
                Err(option.invalid("it takes one value; quote one that has spaces"))
            }
            _ if option.name == "user" => {
                let words: Vec<_> = values.iter().map(|word| without_password(word)).collect();
                option.apply(self, &words.join(" "))
            }
            _ => option.apply(self, &values.join(" ")),
        }
    }

    /// Returns the option's usual name.
    fn set_inert(&mut self, name: &str, text: &str) -> Result<&'static str, ConfigError> {
        let (name, result) =
            self.inert.set(name, text).ok_or_else(|| ConfigError::Unknown(name.into()))?;
        result.map(|()| name).map_err(|reason| ConfigError::Invalid { name, reason })
    }

    pub(crate) fn values(&self) -> Vec<(String, String)> {
        let own = options::all().map(|option| (option.name.into(), (option.get)(self)));
        own.chain(self.inert.values()).collect()
    }

    /// A copy with CONFIG SET's changes, or the name at fault and why.
    pub(crate) fn changed<'a>(
        &self,
        changes: &'a [[Bytes; 2]],
    ) -> Result<Self, (&'a Bytes, ConfigError)> {
        let (mut config, mut seen) = (self.clone(), Vec::new());
        for [name, value] in changes {
            let mut change = || {
                let (name, value) = (String::from_utf8_lossy(name), String::from_utf8_lossy(value));
                let name = match find(&name) {
                    Some(option) if !option.live => {
                        return Err(option.invalid("can't set immutable config"));
                    }
                    Some(option) => option.apply(&mut config, &value).map(|()| option.name)?,
                    None => config.set_inert(&name, &value)?,
                };
                if seen.contains(&name) {
                    return Err(ConfigError::Invalid {
                        name,
                        reason: "duplicate parameter".into(),
                    });
                }
                seen.push(name);
                Ok(())
            };
            change().map_err(|error| (name, error))?;
        }
        Ok(config)
    }

    /// Writes the options that the file does not give as they are now.
    pub(crate) fn rewrite(&self) -> anyhow::Result<()> {
        let path = self.file.as_ref().context("The server is running without a config file")?;
        let rewrite = || {
            let mut written = Self::from_file(path)?;
            written.dir = std::path::absolute(&written.dir)?;
            let own = options::all().map(|option| (option.name, (option.get)(self)));
            let written: BTreeMap<String, String> = written.values().into_iter().collect();
            let changes = own
                .chain(self.inert.given())
                .filter(|(name, value)| written.get(*name) != Some(value));
            let changes =
                changes.map(|(name, value)| (name.into(), file::quoted(&value))).collect();
            file::rewrite(path, &changes, |name| {
                find(name).map_or_else(|| inert::canonical(name), |option| option.name.into())
            })
        };
        rewrite().context("Rewriting config file")
    }
}
