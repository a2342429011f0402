//! MEMORY STATS.

use super::prelude::*;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

const COMMANDS: &[Command] = &[Command::local("memory|stats", 2, stats)
    .tips(&[tip::VARIES, tip::ALL_SHARDS, tip::SPECIAL_RESPONSE])
    .about("", "Tells the memory of the process and of its clients' buffers.")
    .differs("It has only `total.allocated` and `clients.normal`.")];

fn stats(_: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    let clients = context.state().clients(None);
    let buffers: u64 = clients.iter().map(|client| client.input_bytes + client.output_bytes).sum();
    Ok(Reply::map([
        ("total.allocated", crate::observe::resident_bytes()),
        ("clients.normal", buffers),
    ]))
}
