//! The data commands, a family to a file. Each file's table entries stand above its handlers.

mod array;
mod bitfield;
mod bitmap;
mod blocking;
pub mod bloom;
pub mod capped;
mod comparison;
pub mod database;
mod dump;
mod expiry;
mod function;
mod function_dump;
mod geo;
mod geo_search;
mod hash;
mod hash_expiry;
mod hash_variants;
mod hyperloglog;
mod increx;
mod introspection;
mod json;
mod keys;
mod lcs;
mod list;
mod list_pop;
mod memory;
mod sampling;
mod scanning;
mod script;
mod set;
mod sort;
mod sorted_set;
mod sorted_set_algebra;
mod sorted_set_pop;
mod sorted_set_range;
mod stream;
mod string;
mod timing;
mod transaction;

use rutile_resp::Reply;

use crate::args::Args;
use crate::command::Family;
use crate::{Context, Result, Session, table};

pub const FAMILIES: &[Family] = &[
    string::FAMILY,
    bitmap::FAMILY,
    hyperloglog::FAMILY,
    bloom::FAMILY,
    list::FAMILY,
    list_pop::FAMILY,
    blocking::LISTS,
    array::FAMILY,
    set::FAMILY,
    hash::FAMILY,
    hash_expiry::FAMILY,
    hash_variants::FAMILY,
    json::FAMILY,
    sorted_set::FAMILY,
    sorted_set_algebra::FAMILY,
    sorted_set_pop::FAMILY,
    sorted_set_range::FAMILY,
    blocking::SORTED_SETS,
    capped::FAMILY,
    geo::FAMILY,
    stream::entries::FAMILY,
    stream::deletion::FAMILY,
    stream::idempotence::FAMILY,
    stream::read::FAMILY,
    stream::group::FAMILY,
    stream::pending::FAMILY,
    stream::claim::FAMILY,
    stream::info::FAMILY,
    keys::FAMILY,
    sort::FAMILY,
    dump::FAMILY,
    expiry::FAMILY,
    database::FAMILY,
    transaction::FAMILY,
    script::FAMILY,
    function::FAMILY,
    function_dump::FAMILY,
    memory::FAMILY,
    introspection::FAMILY,
];

/// What every family's file needs.
pub mod prelude {
    pub use bytes::Bytes;
    pub use rutile_data::{EventClass, Kind};
    pub use rutile_resp::Reply;

    pub use crate::args::{Args, Word};
    pub use crate::command::uses::*;
    pub use crate::command::{Categories, Command, Family, Flags, Handler, tip};
    pub use crate::keys::Keys;
    pub use crate::{Call, Context, Error, Result, Session};
}

/// The HELP subcommand of any container, written from the table.
pub fn help(_: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    let container = args.command.trim_end_matches("|help");
    let subcommands = table::find(container.as_bytes()).map_or(&[][..], |node| &node.subcommands);
    let mut lines =
        vec![format!("{} <subcommand> [<arg> ...]. Subcommands are:", container.to_uppercase())];
    for command in subcommands {
        let name = command.name[container.len() + 1..].to_uppercase();
        lines.push(format!("{name} {}", command.syntax).trim_end().to_owned());
        lines.push(format!("    {}", command.summary));
    }
    Ok(Reply::array(lines.into_iter().map(|line| Reply::Status(line.into()))))
}
