//! Checks that a transcript can fail: every other transcript test rests on that.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;

use super::script::Script;
use super::words::{self, Variables};
use super::{check, pattern};
use crate::support::backend::Backend;
use crate::support::{text, trial};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("harness::wrong_transcripts_fail", wrong_transcripts_fail),
        trial("harness::patterns_match_no_more_than_they_say", patterns_are_tight),
        trial("harness::printed_commands_parse_back", printed_commands_parse_back),
    ]
}

fn wrong_transcripts_fail() -> Result<()> {
    let play = |text| check(&Script::parse(text)?, Backend::Embedded);
    play("> PING\nPONG")?;
    for wrong in [
        "> PING",
        "> PING\n\"PONG\"",
        "> PING\nPONG\nPONG",
        "> GET missing\n(nil array)",
        "> QUIT\nOK\n> @read\nPONG",
        "@rutile-only it is still checked\n> PING\nOK",
        "@nonsense\n> PING\nPONG",
        "# nothing to run",
    ] {
        ensure!(play(wrong).is_err(), "this passed:\n{wrong}");
    }
    Ok(())
}

fn patterns_are_tight() -> Result<()> {
    let variables = Variables::from([("id".into(), b"7".to_vec())]);
    let lines = |text: &str| text.lines().map(String::from).collect::<Vec<_>>();
    for (expected, right, wrong) in [
        ("n {{5..10}}", "n 10", "n 100"),
        ("n {{5..}}", "n 5", "n -5"),
        ("a{{*}}z", "a to z", "a to z!"),
        ("id={{id}}", "id=7", "id=77"),
        ("a\n...\nz", "a\nb\nc\nz", "a\nz\nb"),
    ] {
        let fits = |actual| pattern::matches(&lines(expected), &lines(actual), &variables);
        ensure!(fits(right) && !fits(wrong), "{expected:?} should fit {right:?}, not {wrong:?}");
    }
    Ok(())
}

/// A differential failure is printed this way, to be pasted into a transcript.
fn printed_commands_parse_back() -> Result<()> {
    let runs = [&b"a"[..], &[0; 5000], &[b'"'; 30], b"\\"].concat();
    let mut command = vec![(0..=255).collect(), runs];
    command.extend(["", "|", "@each", "{i}", "'", "a b", "+1", "*"].map(Vec::from));
    let line = text::command(&command);
    ensure!(words::expand(&words::split(&line)?, &Variables::new())? == command, "{line}");
    Ok(())
}
