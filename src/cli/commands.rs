//! The subcommands with their flags and operands. The doc comments here are the help texts.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Args, Parser, Subcommand, ValueHint};
use clap_complete::Shell;
use rutile_data::transfer::ImportChoices;
use rutiledb::ImportRequest;

const TAKES_OPTIONS: &str =
    "It also takes the server's options, as `--name value`. `rutile --help` lists them.";

/// A Redis-compatible database on disk, with ACID transactions over any keys
///
/// Without a subcommand, it runs the server. The config file is read first and the options after it,
/// and a later setting wins.
#[derive(Parser)]
#[command(
    name = "rutile",
    version,
    override_usage = "rutile [CONFIG_FILE] [--name value]...\n       rutile <COMMAND> ...",
    args_conflicts_with_subcommands = true,
    disable_version_flag = true,
    max_term_width = 110
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub config: ConfigFile,
    /// Print the version
    #[arg(short = 'v', short_alias = 'V', long, action = ArgAction::Version)]
    version: (),
}

#[derive(Args)]
pub struct ConfigFile {
    /// A file of options, in Redis's syntax
    #[arg(value_name = "CONFIG_FILE", value_hint = ValueHint::FilePath)]
    pub file: Option<OsString>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Load Redis's RDB files or append-only files
    ///
    /// On the embedded store, stop the server first. Unless --merge or --replace is given, the
    /// database must be empty.
    #[command(after_help = TAKES_OPTIONS)]
    Import(Import),
    /// Write one snapshot of the database as an RDB file
    ///
    /// On the embedded store, stop the server first.
    #[command(after_help = TAKES_OPTIONS)]
    Export {
        /// The file to write
        #[arg(value_name = "FILE")]
        path: PathBuf,
        /// Save all that is sound in a damaged database, and list the rest
        #[arg(long)]
        salvage: bool,
        #[command(flatten)]
        config: ConfigFile,
    },
    /// Rebuild the database from a continuous backup, or inspect the backup
    ///
    /// To restore into the embedded store, stop the server first.
    #[command(after_help = TAKES_OPTIONS)]
    Restore(Restore),
    /// List the keys in which two running servers or clusters differ
    ///
    /// Exits with 0 if they are equal, 1 if any key differs, and 2 if they could not be compared.
    /// Where a URL has no password, the variable REDISCLI_AUTH gives it.
    #[command(
        after_help = "For TLS it takes the server's --tls-ca-cert-file, --tls-cert-file and --tls-key-file."
    )]
    Compare {
        #[arg(value_name = "URL", value_hint = ValueHint::Url)]
        #[arg(help = "redis://[[user]:password@]host[:port][/database], or rediss:// for TLS")]
        first: String,
        /// The other server
        #[arg(value_name = "OTHER_URL", value_hint = ValueHint::Url)]
        second: String,
        #[command(flatten)]
        config: ConfigFile,
    },
    /// Read all stored data, and list what is wrong with it
    ///
    /// Changes nothing, and exits with 1 if there is a problem. On the embedded store, stop the server first.
    #[command(after_help = TAKES_OPTIONS)]
    Check(ConfigFile),
    /// Check a config file and options without starting the server
    ///
    /// Also reads the included files, the users' file and the certificates. Touches no data and opens
    /// no socket. Exits with 1 if there is a problem.
    #[command(after_help = TAKES_OPTIONS)]
    CheckConfig(ConfigFile),
    /// Print a script that completes this program's arguments in a shell
    Completions {
        /// The shell that is to read the script
        shell: Shell,
    },
    /// Print the man page, in roff
    Man,
}

#[derive(Args)]
pub struct Import {
    /// An RDB file, the folder of append-only files, its manifest, or a single append-only file. The
    /// last of several is the config file, unless it looks like one of these
    #[arg(value_name = "FILE", required = true)]
    paths: Vec<PathBuf>,
    /// Replace all that the database holds
    #[arg(long, conflicts_with = "merge")]
    replace: bool,
    /// Add to the keys that the database holds
    #[arg(long)]
    merge: bool,
    /// Put the keys of database FROM into database TO. It can be repeated
    #[arg(long, value_name = "FROM:TO", value_parser = database_pair)]
    map_db: Vec<(u64, u32)>,
    /// Leave out a key that is a module's, or whose value contradicts itself
    #[arg(long)]
    skip_bad_keys: bool,
    /// Where a name occurs twice, keep the key that was there first
    #[arg(long)]
    skip_clashes: bool,
}

#[derive(Args)]
pub struct Restore {
    /// The backup's folder, or its s3://bucket/prefix
    #[arg(value_name = "BACKUP", value_hint = ValueHint::DirPath)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub source: String,
    /// The moment to restore, as 2027-01-15T09:30:00.250Z or in Unix seconds. By default it is the latest
    #[arg(long, value_name = "TIME", value_parser = rutiledb::parse_moment)]
    pub to: Option<u64>,
    /// Replace all that the database holds
    #[arg(long)]
    pub replace: bool,
    /// Only list the moments that can be restored
    #[arg(long, conflicts_with_all = ["verify", "to", "replace"])]
    pub list: bool,
    /// Only read the whole backup, and name what is damaged or missing
    #[arg(long, conflicts_with_all = ["to", "replace"])]
    pub verify: bool,
    #[command(flatten)]
    config: ConfigFile,
}

impl Command {
    /// Removes the config file from the operands.
    pub(super) fn take_config_file(&mut self) -> Option<OsString> {
        match self {
            Self::Import(Import { paths, .. }) => {
                let is_last_of_several = paths.len() > 1;
                paths.pop_if(|last| is_last_of_several && !holds_data(last)).map(Into::into)
            }
            // The config file may also stand before the URLs, or between them.
            Self::Compare { first, second, config } => {
                let mut file = config.file.take()?;
                if let Some(last) = file.to_str().filter(|last| last.contains("://")) {
                    let mut words = [first.clone(), second.clone(), last.to_owned()];
                    words.sort_by_key(|word| !word.contains("://"));
                    let [one, other, path] = words;
                    (*first, *second, file) = (one, other, path.into());
                }
                Some(file)
            }
            Self::Export { config, .. }
            | Self::Restore(Restore { config, .. })
            | Self::Check(config)
            | Self::CheckConfig(config) => config.file.take(),
            Self::Completions { .. } | Self::Man => None,
        }
    }
}

impl Import {
    pub fn request(&self) -> Result<ImportRequest> {
        let mut choices = ImportChoices {
            merges: self.merge,
            skips_bad_keys: self.skip_bad_keys,
            skips_clashes: self.skip_clashes,
            ..ImportChoices::default()
        };
        for &(from, to) in &self.map_db {
            let is_new = choices.database_map.insert(from, to).is_none();
            ensure!(is_new, "`--map-db` maps database {from} twice");
        }
        Ok(ImportRequest { paths: self.paths.clone(), replaces: self.replace, choices })
    }
}

fn database_pair(text: &str) -> Result<(u64, u32), &'static str> {
    let pair = text.split_once(':').and_then(|(from, to)| from.parse().ok().zip(to.parse().ok()));
    pair.ok_or("it takes two numbers, as in 0:3")
}

/// Tells one more file to import from the config file that may follow them.
fn holds_data(path: &Path) -> bool {
    /// How Redis's files start: an RDB file, commands, a time among commands, and a manifest.
    const DATA_STARTS: [&[u8]; 5] = [b"REDIS", b"VALKEY", b"*", b"#TS:", b"file "];
    const DATA_EXTENSIONS: [&str; 5] = ["rdb", "aof", "manifest", "gz", "zst"];
    let mut start = Vec::new();
    // What is read from a pipe cannot be read again.
    if path.is_file() {
        // If it cannot be read, the attempt to use it says so.
        let _ = File::open(path).and_then(|file| file.take(8).read_to_end(&mut start));
    }
    path.is_dir()
        || DATA_STARTS.iter().any(|data| start.starts_with(data))
        || DATA_EXTENSIONS.iter().any(|data| path.extension().is_some_and(|own| own == *data))
}
