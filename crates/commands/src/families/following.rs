//! Following a Redis. These commands only read and change the stored link, so they act on every
//! front end at once; the one that runs the background jobs does the following.

use rutile_types::following::{Link, Master, Phase};

use super::prelude::*;
use super::snapshot::ADMIN;
use crate::InfoSection;
use crate::args::int;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

const fn replicaof_named(name: &'static str, summary: &'static str) -> Command {
    Command::new(name, 3, Handler::Write(replicaof))
        .flags(ADMIN.union(Flags::STALE))
        .about("host port", summary)
}

const COMMANDS: &[Command] = &[
    replicaof_named("replicaof", "Follows a Redis, or with `NO ONE` cuts over.").differs(
        "It holds for all front ends, and after a restart. See [migration.md](migration.md).",
    ),
    Command::new("role", 1, Handler::Read(role))
        .flags(ANYTIME.union(Flags::NOSCRIPT).union(FAST))
        .categories(Categories::ADMIN.union(Categories::DANGEROUS))
        .about("", "Tells whether the database follows a Redis, and how far it has got.")
        .differs("The state is `none` once a command could not be applied."),
    replicaof_named("slaveof", "The same as REPLICAOF."),
];

/// The longest name in DNS.
const MAX_HOST_BYTES: usize = 253;

fn replicaof(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (host, port) = (args.bytes()?, args.bytes()?);
    if host.eq_ignore_ascii_case(b"no") && port.eq_ignore_ascii_case(b"one") {
        Link::end(call.txn)?;
        return Ok(Reply::OK);
    }
    let port = int(port).ok().and_then(|port| u16::try_from(port).ok());
    let port = port.ok_or(Error::fixed("ERR Invalid master port"))?;
    if !(1..=MAX_HOST_BYTES).contains(&host.len()) || !host.iter().all(u8::is_ascii_graphic) {
        return Err(Error::other("Invalid master host"));
    }
    let options = call.host.options();
    let option = |wanted| {
        let found = options.iter().find(|(name, _)| *name == wanted);
        found.map(|(_, value)| value.clone()).unwrap_or_default()
    };
    let host = String::from_utf8_lossy(host).into_owned();
    let master = Master { host, port, user: option("masteruser"), password: option("masterauth") };
    Ok(match Link::start(call.txn, master)? {
        true => Reply::OK,
        false => Reply::status("OK Already connected to specified master"),
    })
}

fn role(call: &mut Call, _: &mut Args) -> Result<Reply> {
    let Some(link) = Link::current(call.txn)? else {
        return Ok(Reply::Array(vec![
            "master".into(),
            Reply::Integer(0),
            Reply::Array(Vec::new()),
        ]));
    };
    let (state, offset) = match link.phase {
        _ if link.is_up(call.txn.now_ms()) => ("connected", link.position.offset as i64),
        Phase::Syncing => ("sync", -1),
        Phase::Stopped => ("none", -1),
        _ => ("connect", -1),
    };
    let (host, port) = (link.master.host.into(), i64::from(link.master.port).into());
    Ok(Reply::Array(vec!["slave".into(), host, port, state.into(), offset.into()]))
}

/// INFO's section, if the database follows a master.
pub fn info(call: &mut Call) -> Result<Option<InfoSection>> {
    let Some(link) = Link::current(call.txn)? else { return Ok(None) };
    let (now, offset) = (call.txn.now_ms(), link.position.offset);
    let (is_up, is_syncing) = (link.is_up(now), link.phase == Phase::Syncing);
    let silence = (now.saturating_sub(link.heard_at) / 1000) as i64;
    let mut fields = Vec::new();
    let mut add = |name: &str, value: &dyn ToString| fields.push((name.into(), value.to_string()));
    add("role", &"slave");
    add("master_host", &link.master.host);
    add("master_port", &link.master.port);
    add("master_link_status", &if is_up { "up" } else { "down" });
    add("master_last_io_seconds_ago", &if is_up { silence } else { -1 });
    add("master_sync_in_progress", &u8::from(is_syncing));
    add("slave_read_repl_offset", &offset);
    add("slave_repl_offset", &offset);
    if is_syncing {
        let (read, total) = (link.read_bytes, link.total_bytes);
        let percent = if total > 0 { (100.0 * read as f64 / total as f64).min(100.0) } else { 0.0 };
        add("master_sync_total_bytes", &total);
        add("master_sync_read_bytes", &read);
        add("master_sync_left_bytes", &total.saturating_sub(read));
        add("master_sync_perc", &format!("{percent:.2}"));
        add("master_sync_last_io_seconds_ago", &silence);
    }
    if !is_up {
        add("master_link_down_since_seconds", &if link.heard_at > 0 { silence } else { -1 });
    }
    add("master_link_stopped", &u8::from(link.phase == Phase::Stopped));
    if !link.error.is_empty() {
        add("master_link_error", &link.error);
    }
    add("slave_priority", &0);
    add("slave_read_only", &1);
    add("connected_slaves", &0);
    add("master_replid", &format!("{:0>40}", link.position.history));
    add("master_repl_offset", &offset);
    Ok(Some(InfoSection { title: "Replication", fields }))
}
