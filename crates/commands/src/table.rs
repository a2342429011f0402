//! The command table, and finding a request's command in it.

use std::sync::LazyLock;

use bytes::Bytes;
use foldhash::HashMap;
use rutile_resp::Reply;

use crate::args::{Args, Word};
use crate::command::{Command, Flags, Handler};
use crate::error::{MAX_ECHO_BYTES, excerpt};
use crate::families::FAMILIES;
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
        self.command.keys.iter().flat_map(|keys| keys.find(&self.words))
    }

    pub fn may_block(&self) -> bool {
        self.command.flags.contains(Flags::BLOCKING)
    }

    /// Whether it changes what only a master may, in a database that follows one.
    pub fn is_forbidden(&self, txn: &rutile_types::Txn) -> bool {
        self.command.flags.contains(Flags::WRITE) && txn.is_read_only()
    }

    pub fn run(&self, call: &mut Call) -> Result<Reply> {
        if self.is_forbidden(call.txn) {
            return Err(Error::READ_ONLY);
        }
        if self.command.commits() {
            return Err(Error::other("This Redis command is not allowed from script"));
        }
        match self.command.handler {
            Handler::Read(run) | Handler::Write(run) => {
                let result = run(call, &mut self.args());
                call.txn.raise_trims();
                result
            }
            _ => self.run_without_data(call.session, call.host),
        }
    }

    pub fn run_without_data(&self, session: &mut Session, host: &dyn Host) -> Result<Reply> {
        match self.command.handler {
            Handler::Local(run) | Handler::Effect(run) => run(session, host, &mut self.args()),
            _ => Err(Error::other(format_args!("'{}' cannot run here", self.command.name))),
        }
    }

    fn args(&self) -> Args<'_> {
        let name_words = 1 + usize::from(self.command.name.as_bytes().contains(&b'|'));
        Args::new(self.command.name, self.words.get(name_words..).unwrap_or_default())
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
            assert_eq!(arguments.iter().any(has_key), !command.keys.is_empty(), "keys of {name}");
            let least = name.split('|').count()
                + usize::from(matches!(command.handler, Handler::Container))
                + arguments.iter().map(least_words).sum::<usize>();
            assert_eq!(least, command.arity.unsigned_abs() as usize, "arity of {name}");
        }
    }
}
