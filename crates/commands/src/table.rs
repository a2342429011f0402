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
            categories: if command.categories.is_empty() {
                family.categories
            } else {
                command.categories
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

    pub fn run(&self, call: &mut Call) -> Result<Reply> {
        match self.command.handler {
            Handler::Read(run) | Handler::Write(run) => run(call, &mut self.args()),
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
