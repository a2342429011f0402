//! The program's command line.
//!
//! clap parses the subcommands, their flags and their operands. The server's options keep Redis's
//! form, which clap cannot express, so `split` takes them out first and `Config` reads them.

mod commands;
pub mod manual;
pub mod secrets;
mod split;

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, bail};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, FromArgMatches};
use rutiledb::{Config, closest_name};

use self::commands::Cli;
pub use self::commands::{Command, Restore};
use self::split::Split;

pub struct Invocation {
    /// `None` runs the server.
    pub command: Option<Command>,
    /// The config file, if there is one, and then the server's options.
    config_args: Vec<OsString>,
}

impl Invocation {
    /// Reads the arguments after the program's name. A request for help or for the version comes back
    /// as a [`clap::Error`].
    pub fn parse(args: &[OsString]) -> Result<Self> {
        let mut root = Cli::command();
        root.build();
        let subcommand = args.first().and_then(|first| root.find_subcommand(first));
        match args {
            [help, name, ..] if help == "help" => refuse_mistyped_subcommand(&root, name.as_ref())?,
            [first, ..] => refuse_mistyped_subcommand(&root, first.as_ref())?,
            [] => {}
        }
        let Split { own, options } = match subcommand {
            Some(subcommand) => split::for_subcommand(subcommand, args)?,
            None => split::for_server(&root, args)?,
        };
        let own = std::iter::once("rutile".into()).chain(own);
        let matches = manual::with_server_options(Cli::command()).try_get_matches_from(own);
        let Cli { mut command, config, .. } =
            Cli::from_arg_matches(&matches.map_err(without_stray_word)?)?;
        let file = command.as_mut().map_or(config.file, Command::take_config_file);
        Ok(Self { command, config_args: file.into_iter().chain(options).collect() })
    }

    pub fn config(&self) -> Result<Config> {
        Ok(Config::from_args(&self.config_args)?)
    }
}

/// A first argument that is no subcommand is the config file. If there is no such file, it may be a slip.
fn refuse_mistyped_subcommand(root: &clap::Command, first: &Path) -> Result<()> {
    let is_word = |text: &&str| !text.starts_with('-') && !text.contains(['.', '/']);
    let is_known = first.is_file() || root.find_subcommand(first).is_some();
    let Some(word) = first.to_str().filter(is_word).filter(|_| !is_known) else { return Ok(()) };
    match closest_name(word, root.get_subcommands().map(clap::Command::get_name)) {
        Some(meant) => bail!("{word:?} is no subcommand or config file; did you mean `{meant}`?"),
        None if first.exists() => Ok(()),
        None => {
            bail!("{word:?} is no subcommand or config file; `rutile help` lists the subcommands")
        }
    }
}

/// clap quotes an operand that is one too many, but that may be a password whose option was left out.
fn without_stray_word(mut error: clap::Error) -> clap::Error {
    let is_flag = |arg: &ContextValue| arg.to_string().starts_with('-');
    if error.kind() == ErrorKind::UnknownArgument
        && !error.get(ContextKind::InvalidArg).is_some_and(is_flag)
    {
        error.insert(ContextKind::InvalidArg, ContextValue::String(secrets::HIDDEN.into()));
    }
    error
}
