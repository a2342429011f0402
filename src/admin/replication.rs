//! Replication from a Redis master. These commands only read and change the stored replication
//! state, so they act on every front end at once. The one that runs the background jobs replicates.

use rutile_commands::args::int;
use rutile_data::replication::{Master, Phase, Position, ReplicationState, Start};
use rutile_data::shards::Shard;
use rutile_data::{Origin, Txn};

use super::prelude::*;
use super::snapshot::ADMIN;
use crate::observe::InfoSection;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

const fn replicaof_named(name: &'static str, summary: &'static str) -> Command {
    Command::new(name, -3, Handler::Write(replicaof))
        .flags(ADMIN.union(Flags::STALE))
        .about("<host port [REPLACE] | NO ONE [FORCE]>", summary)
}

const COMMANDS: &[Command] = &[
    replicaof_named("replicaof", "Follows a Redis or a Redis Cluster, or with `NO ONE` cuts over.").differs(
        "It holds for all front ends, and after a restart. Without REPLACE, a database with writes of its own refuses it, and so does the MULTI that it is in. See [migration.md](migration.md).",
    ),
    Command::new("role", 1, Handler::Read(role))
        .flags(ANYTIME.union(Flags::NOSCRIPT).union(FAST))
        .categories(Categories::ADMIN.union(Categories::DANGEROUS))
        .about("", "Tells whether the database follows a master and how far it has got, or else lists its replicas.")
        .differs("The state is `none` once a command could not be applied."),
    replicaof_named("slaveof", "The same as REPLICAOF."),
];

/// The longest name in DNS.
pub const MAX_HOST_BYTES: usize = 253;

/// This refusal undoes a whole MULTI/EXEC, since the one that a Sentinel sends goes on to close all
/// clients.
const WOULD_DISCARD: rutile_data::Error = rutile_data::Error::Stopped(
    "this database has writes of its own, which following a master would discard. \
     REPLICAOF host port REPLACE does so",
);

fn is_up(replication: &ReplicationState, txn: &Txn, context: Context) -> bool {
    replication.is_up(txn.now_ms(), context.settings.replica.timeout.as_millis() as u64)
}

fn replicaof(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (host, port, replaces) = (args.bytes()?, args.bytes()?, args.accept("replace"));
    let is_cut_over = host.eq_ignore_ascii_case(b"no") && port.eq_ignore_ascii_case(b"one");
    let is_forced = is_cut_over && args.accept("force");
    args.end().map_err(|_| Error::arity(args.command))?;
    if is_cut_over {
        return cut_over(call.txn, is_forced);
    }
    let port = int(port).ok().and_then(|port| u16::try_from(port).ok());
    let port = port.ok_or(Error::fixed("ERR Invalid master port"))?;
    if !(1..=MAX_HOST_BYTES).contains(&host.len()) || !host.iter().all(u8::is_ascii_graphic) {
        return Err(Error::other("Invalid master host"));
    }
    let (user, password) = call.context.state().master_login()?;
    let host = String::from_utf8_lossy(host);
    let master = Master { host: host.to_string(), port, user, password };
    match ReplicationState::start(call.txn, master, replaces)? {
        Start::Started => Ok(Reply::OK),
        Start::Already => Ok(Reply::status("OK Already connected to specified master")),
        Start::Refused => {
            // A Sentinel shows the error to nobody.
            tracing::warn!(
                "refusing to follow {host}:{port}, as this database has writes of its own. \
                 If a Sentinel has failed over to it, there are now two masters"
            );
            Err(Error::Txn(WOULD_DISCARD))
        }
    }
}

fn cut_over(txn: &mut Txn, is_forced: bool) -> Result<Reply> {
    let cluster = ReplicationState::current(txn)?.and_then(|replication| replication.cluster);
    if let Some(cluster) = cluster.filter(|_| !is_forced)
        && let Some(obstacle) = cluster.obstacle(txn)?
    {
        return Err(Error::other(format_args!(
            "cannot cut over yet, as {obstacle}. REPLICAOF NO ONE FORCE does so, and loses the keys \
             that clients cannot see now"
        )));
    }
    ReplicationState::end(txn)?;
    Ok(Reply::OK)
}

fn role(call: &mut Call, _: &mut Args) -> Result<Reply> {
    let Some(replication) = ReplicationState::current(call.txn)? else {
        return Ok(crate::master::report::role(call.txn)?);
    };
    let (state, offset) = match replication.phase {
        _ if is_up(&replication, call.txn, call.context) => {
            ("connected", replication.position.offset as i64)
        }
        Phase::Syncing => ("sync", -1),
        Phase::Stopped => ("none", -1),
        _ => ("connect", -1),
    };
    let (host, port) = (replication.master.host.into(), i64::from(replication.master.port).into());
    Ok(Reply::Array(vec!["slave".into(), host, port, state.into(), offset.into()]))
}

/// INFO's section, if the database follows a master.
pub fn info(call: &mut Call) -> Result<Option<InfoSection>> {
    let Some(replication) = ReplicationState::current(call.txn)? else { return Ok(None) };
    let (now, offset) = (call.txn.now_ms(), replication.position.offset);
    let (is_up, is_syncing) =
        (is_up(&replication, call.txn, call.context), replication.phase == Phase::Syncing);
    let silence = (now.saturating_sub(replication.heard_at) / 1000) as i64;
    let mut fields = Vec::new();
    let mut add = |name: &str, value: &dyn ToString| fields.push((name.into(), value.to_string()));
    add("role", &"slave");
    add("master_host", &replication.master.host);
    add("master_port", &replication.master.port);
    add("master_link_status", &if is_up { "up" } else { "down" });
    add("master_last_io_seconds_ago", &if is_up { silence } else { -1 });
    add("master_sync_in_progress", &u8::from(is_syncing));
    add("slave_read_repl_offset", &offset);
    add("slave_repl_offset", &offset);
    if is_syncing {
        let (read, total) = (replication.read_bytes, replication.total_bytes);
        let percent = if total > 0 { (100.0 * read as f64 / total as f64).min(100.0) } else { 0.0 };
        add("master_sync_total_bytes", &total);
        add("master_sync_read_bytes", &read);
        add("master_sync_left_bytes", &total.saturating_sub(read));
        add("master_sync_perc", &format!("{percent:.2}"));
        add("master_sync_last_io_seconds_ago", &silence);
    }
    if !is_up {
        add("master_link_down_since_seconds", &if replication.heard_at > 0 { silence } else { -1 });
    }
    add("master_link_stopped", &u8::from(replication.phase == Phase::Stopped));
    if !replication.error.is_empty() {
        add("master_link_error", &replication.error);
    }
    if let Some(cluster) = &replication.cluster {
        add("master_shards", &cluster.members().count());
        add("master_slots_moving", &cluster.moving_slots().len());
        for (index, shard) in cluster.members().enumerate() {
            let state = match shard.phase {
                Phase::Streaming if replication.phase != Phase::Stopped => "connected",
                Phase::Syncing if replication.phase != Phase::Stopped => "sync",
                _ => "connect",
            };
            let Shard { host, port, position: Position { offset, .. }, .. } = shard;
            let slots = shard.held_slots().len();
            let line =
                format!("host={host},port={port},state={state},offset={offset},slots={slots}");
            add(&format!("master_shard{index}"), &line);
        }
    }
    // A Sentinel must not promote a replica that lacks the master's data.
    let has_data = replication.phase != Phase::Stopped && call.txn.origin() == Origin::Copy;
    let options = call.context.settings.replica;
    add("slave_priority", &if has_data { options.priority } else { 0 });
    add("slave_read_only", &1);
    add("replica_announced", &u8::from(options.is_announced));
    add("master_replid", &format!("{:0>40}", replication.position.replication_id));
    add("master_repl_offset", &offset);
    Ok(Some(InfoSection { title: "Replication", fields }))
}
