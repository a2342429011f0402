//! Writes `docs/configuration.md` from the table of options.

use super::Config;
use super::options::OPTIONS;

const HEAD: &str = r#"# Configuration

<!-- Generated from the table of options. Rewrite it with `RECORD=1 cargo test --test suite reference::`. -->

```sh
rutile [CONFIG_FILE] [--name value]...
```

The file is read first and the command line after it, and a later setting wins. `--name=value` works too. An unknown
option or a bad value stops the server from starting, and the message names it.

The file has one option on each line. A line that starts with `#` is a comment, and a value with spaces is quoted.

```text
port 7000
dir "/var/lib/rutile data"
cache-size 1gb
```

A size is a number of bytes, or a number with a unit in either case: `k`, `m` and `g` are powers of 1000, and `kb`, `mb`
and `gb` are powers of 1024.

CONFIG GET reads every option. CONFIG SET changes those marked below until the server stops, and does not write the file.
A fixed option is there for clients that read it, and accepts only its one value.

## Options

| name | default | CONFIG SET | meaning |
|---|---|---|---|
"#;

impl Config {
    /// The text of `docs/configuration.md`.
    #[doc(hidden)]
    pub fn reference() -> String {
        let defaults = Self::default();
        let rows = OPTIONS.iter().map(|option| {
            let default = (option.get)(&defaults);
            let default = if default.is_empty() { "\"\"" } else { &default };
            let live = if option.live { "yes" } else { "no" };
            let help = option.help.replace('|', "\\|");
            format!("| `{}` | `{default}` | {live} | {help} |\n", option.name)
        });
        format!("{HEAD}{}", rows.collect::<String>())
    }
}
