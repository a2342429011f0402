//! Separates the server's options from the arguments that clap is to parse.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use clap::{Arg, Command};
use rutiledb::{Config, OptionValues};

#[derive(Default)]
pub struct Split {
    /// For clap: the subcommand, its flags and its operands.
    pub own: Vec<OsString>,
    /// The server's options, each followed by its values.
    pub options: Vec<OsString>,
}

/// As in Redis, an option's values are all the words up to the next option.
pub fn for_server(root: &Command, args: &[OsString]) -> Result<Split> {
    let has_file = args.first().is_some_and(|first| !starts_with(first, "-"));
    let (file, rest) = args.split_at(has_file.into());
    // `Config` judges any words between the file and the first option.
    let count = rest.iter().take_while(|arg| !starts_with(arg, "-")).count();
    let (words, rest) = rest.split_at(count);
    let Split { own, options } = split(root, rest, |_, _| true)?;
    Ok(Split { own: [file, &own].concat(), options: [words, &options].concat() })
}

/// Operands may stand after an option that takes one value. After a password they may not: it may
/// have a space and no quotes, and its second half would be named as a file that is missing. The URLs
/// of `compare` are known by their scheme, so they may stand anywhere.
pub fn for_subcommand(subcommand: &Command, args: &[OsString]) -> Result<Split> {
    if !super::manual::takes_options(subcommand) {
        return Ok(Split { own: args.to_vec(), options: Vec::new() });
    }
    let takes_urls = subcommand.get_name() == "compare";
    split(subcommand, args, |values, word| {
        values != OptionValues::One && !(takes_urls && word.to_string_lossy().contains("://"))
    })
}

/// `is_further_value` tells whether a word after an option's first value belongs to that option too.
fn split(
    command: &Command,
    args: &[OsString],
    is_further_value: impl Fn(OptionValues, &OsString) -> bool,
) -> Result<Split> {
    let own_flags: Vec<_> = command.get_arguments().filter_map(Arg::get_long).collect();
    let (mut split, mut unknown) = (Split::default(), Vec::new());
    let mut args = args.iter().cloned().peekable();
    while let Some(arg) = args.next() {
        let text = arg.to_string_lossy();
        if text == "--" {
            split.own.push(arg);
            split.own.extend(args);
            break;
        }
        let option = text.strip_prefix("--").map(|option| match option.split_once(['=', ' ']) {
            Some((name, _)) => (name, true),
            None => (option, false),
        });
        let Some((name, has_value)) = option.filter(|(name, _)| !own_flags.contains(name)) else {
            split.own.push(arg);
            continue;
        };
        let values = Config::option_values(name, &own_flags).unwrap_or_else(|error| {
            unknown.push(error.to_string());
            OptionValues::List
        });
        split.options.push(arg);
        if !has_value {
            // A password that starts with `--` must not be reported as an unknown option.
            let is_secret = values == OptionValues::Secret;
            split.options.extend(args.next_if(|next| is_secret || !starts_with(next, "--")));
        }
        let is_value = |next: &OsString| !starts_with(next, "--") && is_further_value(values, next);
        split.options.extend(std::iter::from_fn(|| args.next_if(is_value)));
    }
    ensure!(unknown.is_empty(), unknown.join("\n"));
    Ok(split)
}

fn starts_with(arg: &OsString, prefix: &str) -> bool {
    arg.as_encoded_bytes().starts_with(prefix.as_bytes())
}
