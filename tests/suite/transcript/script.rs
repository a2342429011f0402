//! A transcript, parsed. Every line keeps its text, so recording rewrites nothing but replies.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::filter::Filter;
use super::words::{self, Word};

/// Redis's clock cannot be moved, only waited for.
const LONGEST_WAIT_ON_REDIS: Duration = Duration::from_secs(2);

pub struct Script {
    pub steps: Vec<Step>,
    /// Whether Redis must load its modules to play it.
    pub needs_modules: bool,
}

pub struct Step {
    pub line_number: usize,
    pub text: String,
    pub kind: Kind,
    pub expected: Vec<String>,
    pub is_rutile_only: bool,
}

pub enum Kind {
    /// A comment, a blank line, or an end of a Rutile-only part.
    Remark,
    Clock(Duration),
    /// For the next start or restart.
    Options(Vec<String>),
    Restart,
    /// Clients that connect from here on all use the first front end.
    OneFrontEnd,
    /// Waits until the front ends hear each other.
    Linked,
    Exchange {
        client: String,
        action: Action,
        filters: Vec<Filter>,
    },
}

pub enum Action {
    Call(Vec<Word>),
    Until(Vec<Word>),
    Repeat(usize, Vec<Word>),
    Walk { scan: Vec<Word>, on_page: Vec<Word> },
    Send(Vec<Word>),
    Raw(Word),
    SendRaw(Word),
    Read,
    Quiet,
    Close,
}

impl Script {
    pub fn parse(text: &str) -> Result<Script> {
        let mut script = Script { steps: Vec::new(), needs_modules: false };
        let mut is_rutile_only = false;
        for (line, number) in text.lines().zip(1..) {
            script
                .add_line(line, number, &mut is_rutile_only)
                .with_context(|| format!("line {number}"))?;
        }
        ensure!(script.steps.iter().any(Step::is_exchange), "the transcript has no command");
        Ok(script)
    }

    fn add_line(&mut self, line: &str, line_number: usize, rutile_only: &mut bool) -> Result<()> {
        let kind = if line.is_empty() || line.starts_with('#') {
            Kind::Remark
        } else if line.starts_with('@') {
            directive(line, rutile_only)?
        } else if let Some((client, rest)) = prompt(line) {
            exchange(client, rest)?
        } else {
            let step = self.steps.last_mut().filter(|step| step.is_exchange());
            step.context("a reply that follows no command")?.expected.push(line.into());
            return Ok(());
        };
        let (text, is_rutile_only) = (line.into(), *rutile_only);
        self.steps.push(Step { line_number, text, kind, expected: Vec::new(), is_rutile_only });
        Ok(())
    }

    pub fn can_run_on_redis(&self) -> bool {
        let shared = || self.steps.iter().filter(|step| !step.is_rutile_only);
        shared().any(Step::is_exchange)
            && !shared()
                .any(|step| matches!(step.kind, Kind::Clock(by) if by > LONGEST_WAIT_ON_REDIS))
    }

    pub fn text(&self) -> String {
        let lines =
            self.steps.iter().flat_map(|step| [&step.text].into_iter().chain(&step.expected));
        lines.flat_map(|line| [line, "\n"]).collect()
    }
}

impl Step {
    fn is_exchange(&self) -> bool {
        matches!(self.kind, Kind::Exchange { .. })
    }
}

fn prompt(line: &str) -> Option<(&str, &str)> {
    line.split_once("> ").filter(|(name, _)| name.bytes().all(|byte| byte.is_ascii_lowercase()))
}

fn directive(line: &str, rutile_only: &mut bool) -> Result<Kind> {
    Ok(match line.split_once(' ').unwrap_or((line, "")) {
        ("@clock", amount) => Kind::Clock(duration(amount)?),
        ("@options", options) => {
            Kind::Options(options.split_whitespace().map(From::from).collect())
        }
        ("@one-front-end", "") => Kind::OneFrontEnd,
        ("@linked", "") => Kind::Linked,
        ("@restart", "") => Kind::Restart,
        ("@rutile-only", reason) if !*rutile_only => {
            ensure!(!reason.is_empty(), "@rutile-only needs a reason");
            *rutile_only = true;
            Kind::Remark
        }
        ("@end", "") if *rutile_only => {
            *rutile_only = false;
            Kind::Remark
        }
        _ => bail!("unknown or misplaced directive {line}"),
    })
}

fn duration(text: &str) -> Result<Duration> {
    const UNITS: [(&str, u64); 4] = [("ms", 1), ("s", 1000), ("h", 3_600_000), ("d", 86_400_000)];
    let in_unit = |(unit, ms): (&str, u64)| {
        let count: u64 = text.strip_prefix('+')?.strip_suffix(unit)?.parse().ok()?;
        Some(Duration::from_millis(count * ms))
    };
    UNITS.into_iter().find_map(in_unit).context("expected a time such as +500ms, +2s, +1h or +3d")
}

fn exchange(client: &str, line: &str) -> Result<Kind> {
    let words = words::split(line)?;
    let mut parts = words.split(|word| word.is("|"));
    let action = action(parts.next().unwrap_or_default())?;
    let filters = parts.map(Filter::parse).collect::<Result<_>>()?;
    Ok(Kind::Exchange { client: client.into(), action, filters })
}

fn action(words: &[Word]) -> Result<Action> {
    let (first, rest) = words.split_first().context("the command is missing")?;
    let Some(verb) = first.bare().filter(|word| word.starts_with('@')) else {
        return Ok(Action::Call(words.to_vec()));
    };
    Ok(match (verb, rest) {
        ("@until", [_, ..]) => Action::Until(rest.to_vec()),
        ("@repeat", [count, command @ ..]) => Action::Repeat(count.number()?, command.to_vec()),
        ("@walk", [_, ..]) => {
            let mut parts = rest.splitn(2, |word| word.is("@then")).map(<[Word]>::to_vec);
            let scan = parts.next().unwrap_or_default();
            Action::Walk { scan, on_page: parts.next().unwrap_or_default() }
        }
        ("@send", [_, ..]) => Action::Send(rest.to_vec()),
        ("@raw", [bytes]) => Action::Raw(bytes.clone()),
        ("@send-raw", [bytes]) => Action::SendRaw(bytes.clone()),
        ("@read", []) => Action::Read,
        ("@quiet", []) => Action::Quiet,
        ("@close", []) => Action::Close,
        _ => bail!("unknown action {verb}, or wrong arguments for it"),
    })
}
