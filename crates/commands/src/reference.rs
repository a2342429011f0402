//! Writes `docs/commands.md` from the command table.

use crate::command::{Command, Handler};
use crate::table;

const HEAD: &str = "\
# Commands

<!-- Generated from the command table. Rewrite it with `RECORD=1 cargo test --test suite reference::`. -->

These commands behave as in Redis 8.8, except where a **Differs** note says otherwise. A command that is not listed
answers `ERR unknown command`, and a subcommand that is not listed answers `ERR unknown subcommand`.

In the syntax, `[a]` is optional, `<a | b>` is a choice, and `a [a ...]` is one or more.
";

/// The text of `docs/commands.md`.
pub fn reference() -> String {
    let mut groups = Vec::new();
    for family in table::families() {
        if !groups.contains(&family.group) {
            groups.push(family.group);
        }
    }
    let sections = groups.into_iter().map(|group| {
        let runs = |command: &Command| !matches!(command.handler, Handler::Container);
        let commands = table::commands().filter(|command| command.group == group && runs(command));
        let rows: String = commands.map(row).collect();
        format!("\n## {}\n\n| command | does |\n|---|---|\n{rows}", title(group))
    });
    format!("{HEAD}{}", sections.collect::<String>())
}

fn title(group: &str) -> String {
    if group == "json" {
        return "JSON".into();
    }
    let mut letters = group.chars().map(|letter| if letter == '-' { ' ' } else { letter });
    letters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(letters).collect()
}

fn row(command: &Command) -> String {
    let usage = format!("{} {}", command.name.replace('|', " ").to_uppercase(), command.syntax);
    let text = match command.difference {
        "" => command.summary.to_owned(),
        difference => format!("{} **Differs:** {difference}", command.summary),
    };
    format!("| `{}` | {} |\n", usage.trim_end().replace('|', "\\|"), text.replace('|', "\\|"))
}
