//! The command table, and finding a request's command in it.

use std::sync::LazyLock;

use bytes::Bytes;
use foldhash::HashMap;
use rutile_data::{Events, Origin};
use rutile_resp::Reply;

use crate::admission::replica_refusal;
use crate::args::{Args, Word};
use crate::command::{Command, Family, Flags, Handler};
use crate::error::{MAX_ECHO_BYTES, excerpt};
use crate::families::FAMILIES;
use crate::observe::Observation;
use crate::{Call, Context, Error, Result, Session, propagation};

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

/// Commands that the server defines, since they need more of it than a [`Context`] offers. It adds
/// them to the table with `inventory::submit!`.
pub struct ServerCommands(pub &'static [Family]);

inventory::collect!(ServerCommands);

pub fn families() -> impl Iterator<Item = &'static Family> {
    FAMILIES.iter().chain(inventory::iter::<ServerCommands>().flat_map(|added| added.0))
}

static TABLE: LazyLock<HashMap<&'static [u8], Node>> = LazyLock::new(|| {
    let commands = families().flat_map(|family| {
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
    let joint = if arguments.is_empty() { "'" } else { "', with args beginning with: " };
    Error::Reply([b"ERR unknown command '", name, joint.as_bytes(), &listed].concat().into())
}

/// A known command with an acceptable number of arguments.
#[derive(Clone)]
pub struct Invocation {
    pub command: &'static Command,
    pub words: Vec<Bytes>,
}

impl Invocation {
    pub fn keys(&self) -> impl Iterator<Item = &Bytes> {
        self.command.keys_in(&self.words)
    }

    pub fn may_block(&self) -> bool {
        self.command.flags.contains(Flags::BLOCKING)
    }

    /// Unlike any other command, a script may have changed something by the time it fails.
    pub fn runs_script(&self) -> bool {
        self.command.flags.contains(Flags::NO_MANDATORY_KEYS)
    }

    pub fn run(&self, call: &mut Call) -> Result<Reply> {
        if let Some(text) = replica_refusal(self.command, call.txn, call.context.settings)? {
            return Err(Error::Reply(text));
        }
        let (Handler::Read(run) | Handler::Write(run)) = self.command.handler else {
            return self.run_without_data(call.session, call.context, &mut call.txn.events);
        };
        let observation = Observation::start(self, call.session, &mut call.txn.events.stats)?;
        call.txn.events.client = call.session.id;
        let touches = call.context.shared.limit.wanted_touches(self.command, call.session);
        touches.inspect(|wanted| call.txn.events.touches.want(*wanted));
        let result = match call.txn.is_logged() {
            true => propagation::run_logged(self, call, |call| run(call, &mut self.args())),
            false => run(call, &mut self.args()),
        };
        touches.inspect(|_| call.txn.events.touches.want(Default::default()));
        call.session.note_reads(self, &mut call.txn.events);
        if result.is_ok() && self.command.changes_keys() && !call.txn.is_verbatim() {
            call.txn.set_origin(Origin::Own)?;
        }
        call.txn.raise_deferred_events();
        observation.end(self, call.session, call.context, &mut call.txn.events.stats, &result);
        call.txn.events.check_size()?;
        result
    }

    pub fn run_without_data(
        &self,
        session: &mut Session,
        context: Context,
        events: &mut Events,
    ) -> Result<Reply> {
        let observation = Observation::start(self, session, &mut events.stats)?;
        let result = match self.command.handler {
            Handler::Local(run) | Handler::Effect(run) => run(session, context, &mut self.args()),
            Handler::Publish(run) => run(events, context, &mut self.args()),
            _ => Err(Error::other(format_args!("'{}' cannot run here", self.command.name))),
        };
        observation.end(self, session, context, &mut events.stats, &result);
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
