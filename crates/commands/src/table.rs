//! The command table, and finding a request's command in it.

use std::sync::LazyLock;

use bytes::Bytes;
use foldhash::HashMap;
use rutile_resp::Reply;
use rutile_types::{Events, Origin, Txn};

use crate::args::{Args, Word};
use crate::command::{Command, Flags, Handler};
use crate::error::{MAX_ECHO_BYTES, READ_ONLY, excerpt};
use crate::families::FAMILIES;
use crate::families::following::staleness;
use crate::observe::Observation;
use crate::{Call, Error, Host, Result, Session};

/// A command, and its subcommands if it has any.
pub struct Node {
    pub command: Command,
    pub subcommands: Vec<Command>,
}

impl Node {
    pub fn subcommand(&self, name: &[u8]) -> Option<&Command> {
        let own_name = |command: &Command| &command.name.as_bytes()[self.command.name.len() + 1..];
        self.subcommands.iter().find(|command| own_name(command).eq_ignore_ascii_case(name))
    }
}

static TABLE: LazyLock<HashMap<&'static [u8], Node>> = LazyLock::new(|| {
    let commands = FAMILIES.iter().flat_map(|family| {
        family.commands.iter().map(|command| Command {
            group: family.group,
            categories: match command.handler {
                // Redis grants access to subcommands, and leaves their container uncategorised.
                Handler::Container => command.categories,
                _ if command.categories.is_empty() => family.categories,
                _ => command.categories,
            },
            ..*command
        })
    });
    let commands = commands.zip(0..).map(|(command, id)| Command { id: Some(id), ..command });
    let (subcommands, commands): (Vec<_>, Vec<_>) = commands.partition(|c| c.name.contains('|'));
    let node = |command: Command| {
        let own = subcommands.iter().filter(|sub| sub.name.split('|').next() == Some(command.name));
        (command.name.as_bytes(), Node { command, subcommands: own.copied().collect() })
    };
    commands.into_iter().map(node).collect()
});

pub fn find(name: &[u8]) -> Option<&'static Node> {
    TABLE.get(&*Word::new(name))
}

/// Every node, in order of name.
pub fn nodes() -> Vec<&'static Node> {
    let mut nodes: Vec<_> = TABLE.values().collect();
    nodes.sort_by_key(|node| node.command.name);
    nodes
}

/// Every command in order of name, each followed by its subcommands.
pub fn commands() -> impl Iterator<Item = &'static Command> {
    nodes().into_iter().flat_map(|node| std::iter::once(&node.command).chain(&node.subcommands))
}

/// Every command, at the index that is its number.
pub fn numbered_commands() -> &'static [&'static Command] {
    static NUMBERED: LazyLock<Vec<&Command>> = LazyLock::new(|| {
        let mut all: Vec<_> = commands().collect();
        all.sort_by_key(|command| command.id);
        all
    });
    &NUMBERED
}

impl Command {
    /// Its place in [`numbered_commands`]. A variant has that of the entry with its name.
    pub fn number(&self) -> Option<u16> {
        self.id.or_else(|| numbered_commands().iter().find(|entry| entry.name == self.name)?.id)
    }
}

/// The command that `words` name, whatever their number.
pub fn resolve(words: &[Bytes]) -> Result<&'static Command> {
    let (name, arguments) = words.split_first().ok_or(Error::SYNTAX)?;
    let node = find(name).ok_or_else(|| unknown(name, arguments))?;
    let Some(second) = arguments.first().filter(|_| !node.subcommands.is_empty()) else {
        return Ok(&node.command);
    };
    node.subcommand(second).ok_or_else(|| {
        let advice = format!("'. Try {} HELP.", node.command.name.to_uppercase());
        Error::quoting("unknown subcommand '", second, &advice)
    })
}

fn unknown(name: &[u8], arguments: &[Bytes]) -> Error {
    let mut listed = Vec::new();
    for argument in arguments {
        let Some(room @ 1..) = MAX_ECHO_BYTES.checked_sub(listed.len()) else { break };
        listed.extend([b"'", excerpt(argument, room), b"' "].concat());
    }
    let name = excerpt(name, MAX_ECHO_BYTES);
    Error::Reply(
        [b"ERR unknown command '", name, b"', with args beginning with: ", &listed].concat().into(),
    )
}

/// A known command with an acceptable number of arguments.
#[derive(Clone)]
pub struct Invocation {
    pub command: &'static Command,
    pub words: Vec<Bytes>,
}

impl Invocation {
    pub fn keys(&self) -> impl Iterator<Item = &Bytes> {
        let runs = if self.command.has_keys() { self.command.keys } else { &[] };
        runs.iter().flat_map(|keys| keys.find(&self.words))
    }

    pub fn may_block(&self) -> bool {
        self.command.flags.contains(Flags::BLOCKING)
    }

    /// Unlike any other command, a script may have changed something by the time it fails.
    pub fn runs_script(&self) -> bool {
        self.command.flags.contains(Flags::NO_MANDATORY_KEYS)
    }

    /// Why it cannot run in a database that follows a master, if that is so.
    pub fn replica_refusal(
        &self,
        txn: &mut Txn,
        host: &dyn Host,
    ) -> rutile_types::Result<Option<Bytes>> {
        let Command { flags, handler, .. } = self.command;
        if !txn.is_read_only() {
            Ok(None)
        } else if self.command.changes_keys() {
            Ok(Some(Bytes::from_static(READ_ONLY.as_bytes())))
        } else if flags.intersects(Flags::STALE | Flags::ADMIN)
            || !matches!(handler, Handler::Read(_) | Handler::Write(_))
        {
            Ok(None)
        } else {
            Ok(staleness(txn, host)?.map(Bytes::from))
        }
    }

    pub fn run(&self, call: &mut Call) -> Result<Reply> {
        if let Some(text) = self.replica_refusal(call.txn, call.host)? {
            return Err(Error::Reply(text));
        }
        if self.command.commits() {
            return Err(Error::other("This Redis command is not allowed from script"));
        }
        let (Handler::Read(run) | Handler::Write(run)) = self.command.handler else {
            return self.run_without_data(call.session, call.host, &mut call.txn.events);
        };
        let observation = Observation::start(self, call.session, &mut call.txn.events.tally)?;
        let result = run(call, &mut self.args());
        if result.is_ok() && self.command.changes_keys() && !call.txn.is_verbatim() {
            call.txn.set_origin(Origin::Own)?;
        }
        call.txn.raise_trims();
        observation.end(self, call.session, call.host, &mut call.txn.events.tally, &result);
        call.txn.events.check_size()?;
        result
    }

    pub fn run_without_data(
        &self,
        session: &mut Session,
        host: &dyn Host,
        events: &mut Events,
    ) -> Result<Reply> {
        let observation = Observation::start(self, session, &mut events.tally)?;
        let result = match self.command.handler {
            Handler::Local(run) | Handler::Effect(run) => run(session, host, &mut self.args()),
            Handler::Publish(run) => run(events, host, &mut self.args()),
            _ => Err(Error::other(format_args!("'{}' cannot run here", self.command.name))),
        };
        observation.end(self, session, host, &mut events.tally, &result);
        events.check_size()?;
        result
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        let words = self.words.iter().map(|word| size_of::<Bytes>() + word.len());
        size_of::<Self>() + words.sum::<usize>()
    }

    fn args(&self) -> Args<'_> {
        let name_words = 1 + usize::from(self.command.name.as_bytes().contains(&b'|'));
        Args::new(self.command.name, self.words.get(name_words..).unwrap_or_default())
            .spelled(self.words.get(name_words - 1).map_or(&[][..], |name| &name[..]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syntax::{self, Argument, Kind};

    fn entries() -> impl Iterator<Item = &'static Command> {
        FAMILIES.iter().flat_map(|family| family.commands)
    }

    fn least_words(argument: &Argument) -> usize {
        let own = match &argument.kind {
            _ if argument.optional => return 0,
            Kind::Keyword => 0,
            Kind::Key | Kind::Value => 1,
            Kind::OneOf(choices) => choices.iter().map(least_words).min().unwrap(),
            Kind::Block(parts) => parts.iter().map(least_words).sum(),
        };
        own + usize::from(argument.token.is_some())
    }

    fn has_key(argument: &Argument) -> bool {
        argument.kind == Kind::Key || argument.children().iter().any(has_key)
    }

    #[test]
    fn each_entry_has_a_name_of_its_own_and_is_found_by_it() {
        let mut seen = std::collections::HashSet::new();
        for Command { name, .. } in entries() {
            assert!(seen.insert(name), "{name} is in the table twice");
            let words: Vec<Bytes> = name.split('|').map(Bytes::from).collect();
            assert_eq!(resolve(&words).ok().map(|found| found.name), Some(*name));
        }
    }

    #[test]
    fn each_syntax_parses_and_agrees_with_the_arity_and_the_keys() {
        for command in entries() {
            let name = command.name;
            assert!(command.summary.ends_with('.'), "{name} needs a summary");
            let arguments = syntax::parse(command.syntax);
            let arguments =
                arguments.unwrap_or_else(|| panic!("the syntax of {name} is malformed"));
            assert_eq!(arguments.iter().any(has_key), command.has_keys(), "keys of {name}");
            let least = name.split('|').count()
                + usize::from(matches!(command.handler, Handler::Container))
                + arguments.iter().map(least_words).sum::<usize>();
            assert_eq!(least, command.arity.unsigned_abs() as usize, "arity of {name}");
        }
    }
}
