//! The modules of Redis whose commands are built in, as libraries look for them.

use rutile_resp::Reply;

use crate::command::Command;
use crate::table;

/// The release of each module that Rutile follows, 8.8.0, as Redis numbers it.
pub const VERSION: i64 = 80_800;

/// Each module's name, and what its commands start with.
const MODULES: [(&str, &str); 2] = [("ReJSON", "json."), ("bf", "bf.")];

/// The names of the modules that have commands in the table.
pub fn names() -> impl Iterator<Item = &'static str> {
    let has_commands = |name: &&str| {
        let mut commands = table::families().flat_map(|family| family.commands);
        commands.any(|command| name_of(command) == Some(name))
    };
    MODULES.into_iter().map(|(name, _)| name).filter(has_commands)
}

/// The module that a command comes from in Redis, if any.
pub fn name_of(command: &Command) -> Option<&'static str> {
    MODULES.into_iter().find(|(_, prefix)| command.name.starts_with(prefix)).map(|(name, _)| name)
}

/// The reply of MODULE LIST, which HELLO includes.
pub fn list() -> Reply {
    Reply::array(names().map(|name| {
        Reply::map([
            ("name", Reply::from(name)),
            ("ver", VERSION.into()),
            ("path", "".into()),
            ("args", Reply::Array(Vec::new())),
        ])
    }))
}
