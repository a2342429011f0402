//! The commands that act on the server and its connections, a family to a file.
//!
//! They join the table of `rutile_commands`, whose [`Context`] carries the server to them.

mod acl;
mod client;
mod cluster;
mod connection;
mod database_options;
mod debug;
mod hot_keys;
mod kill;
mod latency;
mod memory;
mod migrate;
mod options;
mod passes;
mod pubsub;
pub mod relay;
mod replication;
mod sentinel;
mod server;
mod snapshot;
mod standalone;
mod tracking;

use rutile_commands::families::help;
use rutile_commands::table::ServerCommands;
use rutile_commands::{Context, Error, Result};

use crate::state::{Services, State};

inventory::submit!(ServerCommands(&[
    passes::FAMILY,
    migrate::FAMILY,
    pubsub::FAMILY,
    kill::FAMILY,
    connection::FAMILY,
    client::FAMILY,
    tracking::FAMILY,
    server::FAMILY,
    memory::FAMILY,
    standalone::FAMILY,
    cluster::FAMILY,
    sentinel::FAMILY,
    database_options::FAMILY,
    acl::FAMILY,
    latency::FAMILY,
    hot_keys::FAMILY,
    debug::FAMILY,
    snapshot::FAMILY,
    replication::FAMILY,
]));

/// What every family's file needs.
mod prelude {
    pub use rutile_commands::families::prelude::*;

    pub use super::OnServer;
}

pub trait OnServer<'a> {
    fn state(self) -> &'a State;

    /// Only commands that run after the commit get the services, since a command inside a
    /// transaction must not start another.
    fn services(self) -> Result<&'a Services>;
}

impl<'a> OnServer<'a> for Context<'a> {
    fn state(self) -> &'a State {
        let state = self.server.downcast_ref().or_else(|| Some(&*self.services().ok()?.state));
        state.expect("the server gives commands its state or its services")
    }

    fn services(self) -> Result<&'a Services> {
        self.server.downcast_ref().ok_or(Error::fixed("ERR the command cannot run here"))
    }
}

#[cfg(test)]
mod tests {
    use super::prelude::*;
    use rutile_commands::syntax::{self, Argument, Kind};
    use rutile_commands::table::{families, resolve};

    fn entries() -> impl Iterator<Item = &'static Command> {
        families().flat_map(|family| family.commands)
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
            // As in their modules, these two declare one word too few, and their handlers check that.
            let declared = least - usize::from(["bf.debug", "json.arrappend"].contains(&name));
            assert_eq!(declared, command.arity.unsigned_abs() as usize, "arity of {name}");
        }
    }
}
