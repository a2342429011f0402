//! What a run has sent, kept so that a failure can be shown as a transcript.

use crate::support::client::Command;
use crate::support::text;

const RECENT_COMMANDS: usize = 25;
const LONGEST_RECENT_LINE_CHARS: usize = 200;

enum Event {
    Sent(&'static str, Command),
    Restart,
}

#[derive(Default)]
pub struct History(Vec<Event>);

impl History {
    pub fn sent(&mut self, client: &'static str, command: &Command) {
        self.0.push(Event::Sent(client, command.clone()));
    }

    pub fn restarted(&mut self) {
        self.0.push(Event::Restart);
    }

    pub fn recent(&self) -> String {
        let recent = &self.0[self.0.len().saturating_sub(RECENT_COMMANDS)..];
        recent.iter().map(|event| shortened(&line(event)) + "\n").collect()
    }

    pub fn whole(&self) -> String {
        self.0.iter().map(|event| line(event) + "\n").collect()
    }
}

fn line(event: &Event) -> String {
    match event {
        Event::Sent(client, command) => format!("{client}> {}", text::command(command)),
        Event::Restart => "@restart".into(),
    }
}

pub fn shortened(line: &str) -> String {
    match line.split_at_checked(LONGEST_RECENT_LINE_CHARS) {
        Some((start, rest)) if !rest.is_empty() => format!("{start} ..."),
        _ => line.into(),
    }
}
