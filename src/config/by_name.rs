//! Setting options by name: from the command line, a file and CONFIG SET, and back into the file.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, bail};
use bytes::Bytes;
use rutile_commands::acl::without_password;
use rutile_kv_embedded::Fsync;

use super::options::{self, OptionSpec};
use super::{Config, ConfigError, file, inert, names};

/// Other names that files use for an option.
pub(super) const ALIASES: &[(&str, &str)] = &[
    ("db-path", "dir"),
    ("primaryauth", "masterauth"),
    ("primaryuser", "masteruser"),
    ("commandlog-execution-slower-than", "slowlog-log-slower-than"),
    ("commandlog-slow-execution-max-len", "slowlog-max-len"),
];

pub(super) fn find(name: &str) -> Option<&'static OptionSpec> {
    let name = name.to_ascii_lowercase().replace("slave", "replica");
    let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(&*name, |(_, name)| name);
    options::all().find(|option| option.name == name)
}

/// The name and the values in one argument: `name`, `name=value`, or a line as in a file.
fn split_argument(text: &str) -> Result<(&str, Vec<String>), ConfigError> {
    let (name, rest) = text.split_at(text.find(['=', ' ']).unwrap_or(text.len()));
    if let Some(value) = rest.strip_prefix('=') {
        return Ok((name, vec![value.into()]));
    }
    let values = rutile_resp::split_line(rest.as_bytes()).and_then(|words| {
        words.into_iter().map(|word| String::from_utf8(word.to_vec()).ok()).collect()
    });
    let refusal = || ConfigError::Other(format!("bad quotes or bytes after --{name}"));
    Ok((name, values.ok_or_else(refusal)?))
}

impl Config {
    /// Reads `[CONFIG_FILE] [--name value]...`, without the program's name. Later settings win.
    pub fn from_args(args: impl IntoIterator<Item: Into<OsString>>) -> Result<Self, ConfigError> {
        // No message here repeats a value, which may be a password.
        let text = |arg: OsString| {
            arg.into_string().map_err(|_| ConfigError::Other("an argument is not UTF-8".into()))
        };
        let args = args.into_iter().map(|arg| text(arg.into())).collect::<Result<Vec<_>, _>>()?;
        let mut args = args.into_iter().peekable();
        let (mut config, mut problems) = (Self::default(), Vec::new());
        if let Some(path) = args.next_if(|arg| !arg.starts_with("--"))
            && let Err(error) = config.read_file(Path::new(&path))
        {
            problems.push(ConfigError::Other(format!("{error:#}")));
        }
        while let Some(arg) = args.next() {
            let option = match arg.strip_prefix("--") {
                Some(option) => option,
                // As in Redis, the first option after the file needs no dashes.
                None if Self::option_values(
                    arg.split([' ', '=']).next().unwrap_or_default(),
                    &[],
                )
                .is_ok() =>
                {
                    &arg
                }
                None => {
                    let problem = "only options, as `--name value`, may follow the config file";
                    problems.push(ConfigError::Other(problem.into()));
                    break;
                }
            };
            let (name, joined) = split_argument(option)?;
            let values = joined
                .into_iter()
                .chain(std::iter::from_fn(|| args.next_if(|arg| !arg.starts_with("--"))));
            let values: Vec<_> = values.collect();
            if values.is_empty() && names::is_secret(name) {
                problems.push(ConfigError::Other(format!(
                    "a value is missing after --{name}. Write one that starts with `--` as --{name}=VALUE"
                )));
                // The next argument may be the password, and would be named as an unknown option.
                break;
            }
            problems.extend(config.set_words(name, &values).err());
        }
        match problems.len() {
            0 => config.check_tikv().and_then(|()| config.check_caps()).map(|()| config),
            1 => Err(problems.remove(0)),
            _ => Err(ConfigError::Other(
                Vec::from_iter(problems.iter().map(ToString::to_string)).join("\n"),
            )),
        }
    }

    fn read_file(&mut self, path: &Path) -> anyhow::Result<()> {
        self.file = Some(std::path::absolute(path)?);
        let fsync = self.fsync;
        file::read(path, &mut |name, values| match self.set_words(name, values) {
            Err(ConfigError::Unknown(_)) => bail!(names::unknown(name, &["include"])),
            outcome => Ok(outcome?),
        })?;
        // Every stock file has `appendfsync everysec`, which to Redis means nothing without its log.
        if self.snapshots.append_only == Some(false) && self.fsync != fsync {
            self.fsync = fsync;
            self.given.remove("appendfsync");
            self.has_passed_over_fsync = true;
        }
        Ok(())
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
        self.given.insert(option.name);
        let text = values.join(" ");
        match values.len() {
            _ if option.adds_up && text.is_empty() => option.apply(self, ""),
            _ if option.adds_up => option.apply(self, &format!("{} {text}", (option.get)(self))),
            // An empty value, as from a script's unset variable, must not select the embedded
            // store, which is another database.
            1.. if option.name == "pd" && text.trim_matches([' ', ',']).is_empty() => {
                Err(option.invalid("it is empty; leave it out to use the embedded store"))
            }
            0 => Err(option.invalid("a value is missing")),
            // Joining the words would break up a pattern that has spaces.
            2.. if option.name == "zcap" => self.add_cap(values).map_err(|why| option.invalid(why)),
            2.. if !option.takes_list => {
                Err(option.invalid("it takes one value; quote one that has spaces"))
            }
            _ if option.name == "user" => {
                let words: Vec<_> = values.iter().map(|word| without_password(word)).collect();
                option.apply(self, &words.join(" "))
            }
            _ => option.apply(self, &text),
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
        let older = options::all()
            .filter_map(|option| Some((older_name(option.name)?, (option.get)(self))));
        own.chain(older).chain(self.inert.values()).collect()
    }

    pub(super) fn value_of(&self, name: &str) -> String {
        find(name).map(|option| (option.get)(self)).unwrap_or_default()
    }

    /// A copy with CONFIG SET's changes, or the name at fault and why.
    pub(crate) fn with_changes<'a>(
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
                config.memory.may_bound_data |= name == "maxmemory";
                seen.push(name);
                Ok(())
            };
            change().map_err(|error| (name, error))?;
        }
        Ok(config)
    }

    /// Writes the options that the file does not give as they are now. `requirepass` is among them
    /// only `with_password`.
    pub(crate) fn rewrite(&self, with_password: bool) -> anyhow::Result<()> {
        let path = self.file.as_ref().context("The server is running without a config file")?;
        let rewrite = || {
            let mut written = Self::default();
            written.read_file(path)?;
            written.dir = std::path::absolute(&written.dir)?;
            let own = options::all().map(|option| (option.name, (option.get)(self)));
            let written: BTreeMap<String, String> = written.values().into_iter().collect();
            let changes = own
                .chain(self.inert.given())
                .filter(|(name, value)| written.get(*name) != Some(value))
                .filter(|(name, _)| with_password || *name != "requirepass");
            let mut changes: BTreeMap<_, _> =
                changes.map(|(name, value)| (name.into(), Some(file::quoted(&value)))).collect();
            // Beside `appendonly no`, the next start would pass the chosen `appendfsync` over. To
            // Redis, no line means the same as that one.
            if self.fsync != Fsync::Always && self.snapshots.append_only == Some(false) {
                changes.insert("appendonly".to_owned(), None);
            } else if self.has_passed_over_fsync && changes.contains_key("appendonly") {
                changes.insert(
                    "appendfsync".into(),
                    Some(file::quoted(&self.value_of("appendfsync"))),
                );
            }
            file::rewrite(path, &changes, |name| {
                find(name).map_or_else(|| inert::canonical(name), |option| option.name.into())
            })
        };
        rewrite().context("Rewriting config file")
    }
}

/// The name from before Redis 5, for an option that had one.
fn older_name(name: &str) -> Option<String> {
    let has_one = ["replica", "min-replicas", "repl-ping"].iter().any(|it| name.starts_with(it));
    has_one.then(|| name.replacen("replica", "slave", 1))
}
