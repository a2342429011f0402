//! CONFIG, where it concerns options that belong to the database.
//!
//! Those are stored with the data, so a request that names one runs in a transaction. Other
//! requests do not, and so work while the store is unreachable.

use rutile_data::replication::ReplicationState;

use super::prelude::*;
use super::server::{ADMIN, config_set, options_matching};
use crate::config::store_wide::StoredOptions;
use rutile_commands::acl;
use rutile_data::glob;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

const COMMANDS: &[Command] = &[Command::new("config|unset", -3, Handler::Write(unset))
    .pipeline_barrier()
    .flags(ADMIN)
    .about(
        "parameter [parameter ...]",
        "Forgets what CONFIG SET stored for options of the database, and counts those that had a value.",
    )
    .differs("Redis does not have it.")];

/// `requirepass` sets the default user's password, and users are stored too.
const PASSWORD_OPTION: &str = "requirepass";

/// These options show the stored replication state, which REPLICAOF changes.
const MASTER_OPTIONS: [&str; 2] = ["replicaof", "slaveof"];

static GET: Command =
    Command::new("config|get", -3, Handler::Read(get)).flags(ADMIN).pipeline_barrier();
static SET: Command =
    Command::new("config|set", -4, Handler::Write(set)).flags(ADMIN).followed_by(&SET_THE_REST);
static SET_THE_REST: Command =
    Command::new("config|set", -4, Handler::Effect(config_set)).flags(ADMIN);

pub fn get_variant(words: &[Bytes], _: Context) -> Option<&'static Command> {
    let names = [StoredOptions::names(), MASTER_OPTIONS.into()].concat();
    let patterns = words.iter().skip(2).filter(|pattern| glob::is_affordable(pattern));
    patterns
        .map(|pattern| pattern.to_ascii_lowercase())
        .any(|pattern| names.iter().any(|name| glob::matches(&pattern, name.as_bytes())))
        .then_some(&GET)
}

pub fn set_variant(words: &[Bytes], _: Context) -> Option<&'static Command> {
    let names = [StoredOptions::names(), vec![PASSWORD_OPTION]].concat();
    let mut asked = words.iter().skip(2).step_by(2);
    asked
        .any(|asked| names.iter().any(|name| asked.eq_ignore_ascii_case(name.as_bytes())))
        .then_some(&SET)
}

fn get(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let mut options = call.context.state().options_with_stored(call.txn)?;
    let master = ReplicationState::current(call.txn)?
        .map(|replication| format!("{} {}", replication.master.host, replication.master.port));
    for (_, value) in options.iter_mut().filter(|(name, _)| MASTER_OPTIONS.contains(&&**name)) {
        *value = master.clone().unwrap_or_default();
    }
    options_matching(options, args.rest())
}

fn set(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let changes = args.pairs().map_err(|_| Error::SYNTAX)?;
    call.context.state().store_options(call.txn, changes)?;
    let is_password =
        |[name, _]: &&[Bytes; 2]| name.eq_ignore_ascii_case(PASSWORD_OPTION.as_bytes());
    if let Some([_, password]) = changes.iter().find(is_password) {
        acl::stored::set_default_password(call.txn, password)?;
        call.session.changed_users = true;
        call.session.removed_password |= password.is_empty();
    }
    Ok(Reply::OK)
}

fn unset(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let known = StoredOptions::names();
    let names = args.rest().iter().map(|asked| {
        let name = known.iter().find(|name| asked.eq_ignore_ascii_case(name.as_bytes()));
        name.copied()
            .ok_or_else(|| Error::quoting("'", asked, "' is not an option of the database"))
    });
    let names = names.collect::<Result<Vec<_>>>()?;
    Ok(StoredOptions::forget(call.txn, &names)?.into())
}
