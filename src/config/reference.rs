//! Writes `docs/configuration.md` from the table of options.

use super::{Config, inert, options};

const HEAD: &str = r#"# Configuration

<!-- Generated from the table of options. Rewrite it with `RECORD=1 cargo test --test suite reference::`. -->

```sh
rutile [CONFIG_FILE] [--name value]...
```

The file is read first and the command line after it, and a later setting wins. `--name=value` works too. An unknown
option or a bad value stops the server from starting, and the message names every bad line.
[`rutile check-config`](command-line.md#checking-a-config-file) does the same without starting.

The file has one option on each line, in Redis's syntax. A line that starts with `#` is a comment, and a value with spaces
is quoted. `include PATH` reads other files, and takes wildcards. Pika's `name : value` lines work too, and its `db-path`
is `dir`. [dist/rutile.conf](../dist/rutile.conf) is an example.

The files of Redis up to 8.8, of Valkey up to 9.1 and of Pika can be used as they are, apart from
[the options that are refused](#options-that-are-refused). Their `appendfsync everysec` is
passed over where the file, with those that it includes, has `appendonly no`: there it means nothing to Redis either.

As in Redis, a relative `logfile`, `pidfile` or `unixsocket` is in `dir` if that is given. A relative `aclfile`, `include`
or `tls-` file is looked for in `dir`, and then in the current folder.

```text
port 7000
dir "/var/lib/rutile data"
cache-size 1gb
```

A size is a number of bytes, or a number with a unit in either case: `k`, `m` and `g` are powers of 1000, and `kb`, `mb`
and `gb` are powers of 1024.

CONFIG GET reads every option. CONFIG SET changes those marked `yes` on one server until it stops, except `requirepass`,
which changes the stored default user. CONFIG REWRITE writes this server's options to the file, those from the command line
included, and keeps its comments and other lines.

## Options of the database

CONFIG SET keeps the options marked `stored` with the data. Such a value survives a restart, and holds on every front end
as soon as CONFIG SET has answered.

- A stored value outranks the command line, the file and the default. A server logs a warning when the two differ, at its
  start and when it takes the CONFIG SET.
- A value that came with an import does not outrank a given `zset-auto-del-threshold 0`, `zset-auto-del-interval 0` or
  `zset-auto-del-cron ""`. No import brings a `maxmemory-policy`.
- `CONFIG UNSET name [name ...]` removes stored values, and each server goes back to its own.
- While none is stored each front end uses its own value, so give all of them the same.
- A CONFIG command that names or matches such an option or `replicaof`, or sets `requirepass`, is a transaction, and needs the store. Any
  other works while TiKV is unreachable.
- Inside MULTI a stored option changes with the transaction, and any other after it. So a CONFIG GET there that matches a
  stored option shows the others as they were before EXEC.

## Options

| name | default | CONFIG SET | meaning |
|---|---|---|---|
"#;

const WITHOUT_EFFECT: &str = "
## Options without effect

These options of Redis's and Valkey's can be given, read and set, and change nothing. A file may also hold Redis's other `cluster-`
options, its retired and hidden ones, and Pika's own. The log names those that were given, once.

| reason | options |
|---|---|
";

const REFUSED: &str = "
## Options that are refused

Ignoring these would matter, so any other value stops the server from starting.

| name | only value | why |
|---|---|---|
";

impl Config {
    /// The text of `docs/configuration.md`.
    #[doc(hidden)]
    pub fn reference() -> String {
        let defaults = Self::default();
        let rows = options::all().map(|option| {
            let default = (option.get)(&defaults);
            let default = if default.is_empty() { "\"\"" } else { &default };
            let live = match (option.is_store_wide, option.live) {
                (true, _) => "stored",
                (false, true) => "yes",
                (false, false) => "no",
            };
            let help = option.help.replace('|', "\\|");
            format!("| `{}` | `{default}` | {live} | {help} |\n", option.name)
        });
        let inert = inert::WITHOUT_EFFECT.iter().map(|(reason, group)| {
            let names: Vec<_> =
                inert::defaults(group).map(|(name, _)| format!("`{name}`")).collect();
            format!("| {reason} | {} |\n", names.join(", "))
        });
        let refused = inert::REFUSED
            .iter()
            .map(|(name, only, advice)| format!("| `{name}` | `{only:?}` | {advice} |\n"));
        let [rows, inert, refused]: [String; 3] =
            [rows.collect(), inert.collect(), refused.collect()];
        format!("{HEAD}{rows}{WITHOUT_EFFECT}{inert}{REFUSED}{refused}")
    }
}
