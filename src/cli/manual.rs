//! The help text, the shell completions and the man page, which all list the server's options too.

use std::io;

use clap::{Arg, CommandFactory, ValueHint};
use clap_complete::Shell;
use clap_mangen::Man;
use rutiledb::{Config, OptionInfo};

use super::commands::Cli;

const MAN_PAGE_END: &str = "\
.SH EXIT STATUS
0 on success and 1 on any failure, except as described for \\fBcompare\\fR.
.SH SIGNALS
SIGTERM and SIGINT stop the server once the commands under way have finished.
SIGHUP makes it read its certificates again.
.SH SEE ALSO
The manual, whose pages are named above, is in the folder \\fIdocs\\fR of Rutile's source.
The Debian package puts it into \\fI/usr/share/doc/rutile/docs\\fR.
";

pub(super) fn takes_options(subcommand: &clap::Command) -> bool {
    !matches!(subcommand.get_name(), "completions" | "man" | "help")
}

/// Adds the options only so that clap can describe them. It never gets to parse one.
pub(super) fn with_server_options(command: clap::Command) -> clap::Command {
    command.args(Config::options().into_iter().map(described))
}

fn described(OptionInfo { name, help, default, takes_list }: OptionInfo) -> Arg {
    let (value_name, hint) = match name {
        "dir" | "backup-dir" => ("FOLDER", ValueHint::DirPath),
        _ if name.ends_with("file") || name == "unixsocket" => ("FILE", ValueHint::FilePath),
        _ => ("VALUE", ValueHint::Other),
    };
    let arg = Arg::new(name).long(name).value_name(value_name).value_hint(hint);
    let arg = arg.help(without_links(help)).help_heading("Server options").next_line_help(true);
    let arg = if takes_list { arg.num_args(1..) } else { arg };
    if default.is_empty() { arg } else { arg.default_value(default) }
}

/// Turns Markdown's `[text](page.md#part)` into `text (page.md)`.
fn without_links(markdown: &str) -> String {
    let link = || {
        let (before, rest) = markdown.split_once("](")?;
        let ((start, text), (target, end)) = before.rsplit_once('[').zip(rest.split_once(')'))?;
        let page = target.split('#').next()?;
        Some(format!("{start}{text} ({page}){}", without_links(end)))
    };
    link().unwrap_or_else(|| markdown.into())
}

pub fn completions(shell: Shell) -> Vec<u8> {
    let mut root = with_server_options(Cli::command()).mut_subcommands(|subcommand| {
        if takes_options(&subcommand) { with_server_options(subcommand) } else { subcommand }
    });
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut root, "rutile", &mut script);
    script
}

/// One page, with a section for each subcommand.
pub fn man_page() -> io::Result<Vec<u8>> {
    let mut root = with_server_options(Cli::command()).disable_help_subcommand(true);
    root.build();
    let (man, mut page) = (Man::new(root.clone()).title("RUTILE"), Vec::new());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    // The generated synopsis would list every option.
    page.extend(b".SH SYNOPSIS\n\\fBrutile\\fR [\\fICONFIG_FILE\\fR] [\\fB\\-\\-name\\fR \\fIvalue\\fR]...\n");
    page.extend(b".br\n\\fBrutile\\fR \\fICOMMAND\\fR ...\n");
    man.render_description_section(&mut page)?;
    for subcommand in root.get_subcommands() {
        let (man, mut part) = (Man::new(subcommand.clone()), Vec::new());
        man.render_synopsis_section(&mut part)?;
        man.render_description_section(&mut part)?;
        man.render_options_section(&mut part)?;
        if subcommand.get_after_help().is_some() {
            man.render_extra_section(&mut part)?;
        }
        page.extend(format!(".SH RUTILE {}\n", subcommand.get_name().to_uppercase()).bytes());
        // These are paragraphs here, and not sections of a page of their own.
        for line in String::from_utf8_lossy(&part).lines() {
            page.extend(if line.starts_with(".SH") { ".PP" } else { line }.bytes());
            page.push(b'\n');
        }
    }
    man.render_options_section(&mut page)?;
    page.extend(MAN_PAGE_END.bytes());
    Ok(page)
}
