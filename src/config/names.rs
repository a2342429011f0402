//! The options as the command line sees them: their names, how many values each takes, and what to
//! say of a name that is none of them.

use super::by_name::{ALIASES, find};
use super::{Config, ConfigError, inert, options};

/// The options whose values hold passwords, including those that Rutile refuses.
const SECRET_OPTIONS: [&str; 7] = [
    "requirepass",
    "masterauth",
    "primaryauth",
    "userpass",
    "user",
    "tls-key-file-pass",
    "tls-client-key-file-pass",
];

/// An option, for help texts and completions.
pub struct OptionInfo {
    pub name: &'static str,
    /// In Markdown.
    pub help: &'static str,
    pub default: String,
    pub takes_list: bool,
}

/// What follows an option's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptionValues {
    One,
    List,
    /// Words that may hold a password, and that no message may repeat.
    Secret,
}

impl Config {
    /// Every option that has an effect.
    pub fn options() -> Vec<OptionInfo> {
        let defaults = Self::default();
        let describe = |option: &options::OptionSpec| OptionInfo {
            name: option.name,
            help: option.help,
            default: (option.get)(&defaults),
            takes_list: option.takes_list,
        };
        options::all().map(describe).collect()
    }

    /// The error for an unknown name may also suggest one of `other_names`.
    pub fn option_values(name: &str, other_names: &[&str]) -> Result<OptionValues, ConfigError> {
        let canonical = inert::canonical(name);
        let is_inert = || inert::names().any(|own| own == canonical) || inert::is_passed_over(name);
        match find(name) {
            _ if is_secret(name) => Ok(OptionValues::Secret),
            Some(option) if option.takes_list => Ok(OptionValues::List),
            Some(_) => Ok(OptionValues::One),
            None if is_inert() => Ok(OptionValues::List),
            None => Err(ConfigError::Other(unknown(name, other_names))),
        }
    }
}

pub(super) fn is_secret(name: &str) -> bool {
    SECRET_OPTIONS.contains(&&*inert::canonical(name))
}

/// The message for an unknown option.
pub(super) fn unknown(name: &str, other_names: &[&str]) -> String {
    let known = other_names.iter().copied().chain(options::all().map(|option| option.name));
    let known = known.chain(ALIASES.iter().map(|(alias, _)| *alias)).chain(inert::names());
    let start = without_value(name);
    let shown = if start == name { name.into() } else { format!("{start}...") };
    match closest_name(start, known) {
        Some(meant) => format!("unknown option {shown:?}; did you mean `{meant}`?"),
        None => format!("unknown option {shown:?}; `rutile --help` lists the options"),
    }
}

/// Cuts off a value that is stuck to the name, as in `requirepass=a` or `requirepassa`.
fn without_value(name: &str) -> &str {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    let name = &name[..name.find(|c| !is_in_name(c)).unwrap_or(name.len())];
    let canonical = name.to_ascii_lowercase().replace('_', "-");
    // What follows `user` is a name, and no password.
    let secret = SECRET_OPTIONS.iter().find(|own| **own != "user" && canonical.starts_with(**own));
    secret.map_or(name, |secret| &name[..secret.len()])
}

/// The name that `typed` is most likely a slip for: one that differs in at most a third of its
/// letters, or else one that starts with it.
pub fn closest_name<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const MIN_PREFIX_BYTES: usize = 3;
    let typed = typed.trim_start_matches('-').to_ascii_lowercase();
    let ranked = names.into_iter().filter_map(|name| {
        let max_edits = (name.len() / 3).max(1);
        // Comparing lengths first keeps a very long line from taking very long.
        let is_comparable = name.len().abs_diff(typed.len()) <= max_edits;
        let edits = is_comparable.then(|| strsim::osa_distance(&typed, name));
        let is_prefix = typed.len() >= MIN_PREFIX_BYTES && name.starts_with(&typed);
        let rank = edits.filter(|edits| *edits <= max_edits).or(is_prefix.then_some(usize::MAX));
        Some((rank?, name))
    });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, name)| name)
}
