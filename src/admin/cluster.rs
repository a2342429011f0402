//! What Cluster clients ask. The front ends are shown as masters without replicas.

use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;

use rutile_data::keyspace::{self, Share};
use rutile_data::{SLOTS, Slot, slot_of};

use super::help;
use super::prelude::*;
use crate::config::topology::EndpointType;
use crate::topology::{Node, SlotMap, Viewpoint};

pub const FAMILY: Family =
    Family { group: "cluster", categories: Categories::empty(), commands: COMMANDS };

const NO_CLUSTER: Error = Error::fixed("ERR This instance has cluster support disabled");

/// A subcommand that describes the slot map.
const fn describing(
    name: &'static str,
    arity: i32,
    run: rutile_commands::command::SessionFn,
) -> Command {
    Command::local(name, arity, run).flags(ANYTIME).tips(&[tip::VARIES])
}

/// A command that tells a Redis which keys the connection may use. Here it may always use all.
const fn permission(name: &'static str) -> Command {
    Command::local(name, 1, |_, context, _| slot_map(context).map(|_| Reply::OK))
        .flags(FAST)
        .categories(Categories::CONNECTION)
        .about("", "Has no effect, as every front end serves every key.")
}

const COMMANDS: &[Command] = &[
    permission("asking"),
    Command::new("cluster", -2, Handler::Container)
        .about("", "Describes the front ends to Cluster clients."),
    describing("cluster|count-failure-reports", 3, |_, context, args| about_node(context, args, Reply::Integer(0))).flags(Flags::ADMIN)
        .about("node-id", "Answers 0, as a front end that has failed is not listed."),
    Command::new("cluster|countkeysinslot", 3, Handler::Read(count_keys_in_slot)).flags(Flags::STALE)
        .about("slot", "Counts the keys in a slot.")
        .differs("Any front end answers for any slot, by reading its keys."),
    Command::new("cluster|getkeysinslot", 4, Handler::Read(get_keys_in_slot)).flags(Flags::STALE).tips(&[tip::VARIES])
        .about("slot count", "Lists keys of a slot.")
        .differs("Any front end answers for any slot."),
    Command::local("cluster|help", 2, |session, context, args| slot_map(context).and_then(|_| help(session, context, args))).flags(ANYTIME)
        .about("", "Lists the subcommands.")
        .differs("There are none that change the cluster: front ends join by starting, and share the slots equally. See [cluster-clients.md](cluster-clients.md)."),
    describing("cluster|info", 2, info).about("", "Tells the cluster's state and size."),
    Command::local("cluster|keyslot", 3, keyslot).flags(ANYTIME).about("name", "Tells the slot of a key's name."),
    describing("cluster|links", 2, |_, context, _| slot_map(context).map(|_| Reply::Array(Vec::new())))
        .about("", "Lists the connections of the cluster bus, of which there are none."),
    Command::local("cluster|myid", 2, my_id).flags(ANYTIME).about("", "Tells this front end's id."),
    describing("cluster|myshardid", 2, my_id).about("", "Tells the id of this front end's shard, which is its own."),
    describing("cluster|nodes", 2, nodes).about("", "Describes the front ends and their slots, one on each line."),
    describing("cluster|replicas", 3, no_replicas).flags(Flags::ADMIN)
        .about("node-id", "Lists a front end's replicas, of which there are none."),
    describing("cluster|shards", 2, shards).about("", "Lists the front ends, each with its slots."),
    describing("cluster|slaves", 3, no_replicas).flags(Flags::ADMIN).about("node-id", "The same as CLUSTER REPLICAS."),
    Command::new("cluster|slot-stats", -4, Handler::Read(slot_stats)).flags(ANYTIME).tips(&[tip::VARIES, tip::ALL_SHARDS])
        .about("<SLOTSRANGE start-slot end-slot | ORDERBY metric [LIMIT limit] [ASC | DESC]>", "Counts the keys in each of this front end's slots.")
        .differs("The only metric is `key-count`, for which it reads the keys of those slots."),
    describing("cluster|slots", 2, slots).about("", "Lists the ranges of slots, each with its front end."),
    permission("readonly").flags(ANYTIME),
    permission("readwrite").flags(ANYTIME),
];

fn slot_map(context: Context) -> Result<Arc<SlotMap>> {
    let state = context.state();
    state.is_cluster().then(|| state.topology.slot_map()).ok_or(NO_CLUSTER)
}

fn keyslot(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    slot_map(context)?;
    Ok(i64::from(slot_of(args.bytes()?)).into())
}

pub fn valid_slot(number: i64) -> Option<Slot> {
    Slot::try_from(number).ok().filter(|slot| *slot < SLOTS)
}

fn count_keys_in_slot(call: &mut Call, args: &mut Args) -> Result<Reply> {
    slot_map(call.context)?;
    let slot = valid_slot(args.int()?).ok_or(Error::fixed("ERR Invalid slot"))?;
    Ok(keyspace::count_in_slots(call.txn, call.session.db, slot..slot + 1)?.into())
}

fn get_keys_in_slot(call: &mut Call, args: &mut Args) -> Result<Reply> {
    slot_map(call.context)?;
    let (Some(slot), Ok(limit)) = (valid_slot(args.int()?), usize::try_from(args.int()?)) else {
        return Err(Error::other("Invalid slot or number of keys"));
    };
    Ok(Reply::array(keyspace::keys_in_slot(call.txn, call.session.db, slot, limit)?))
}

fn slot_stats(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let own = slot_map(call.context)?.own_share().map_or(0..0, Share::slots);
    let (slots, order) = match (args.word().as_deref(), args.len()) {
        (Some(b"slotsrange"), 2) => {
            let asked = slot_range(args)?;
            (asked.start.max(own.start)..asked.end.min(own.end), None)
        }
        (Some(b"orderby"), _) => (own, Some(SlotOrder::parse(args)?)),
        _ => return Err(Error::subcommand_arity(args.command)),
    };
    let counts = match slots.is_empty() {
        true => Vec::new(),
        false => keyspace::count_by_slot(call.txn, call.session.db, slots.clone())?,
    };
    let mut rows: Vec<_> = slots.zip(counts).collect();
    if let Some(SlotOrder { is_ascending, limit }) = order {
        // The sort is stable, so equal counts stay in order of slot.
        rows.sort_by_key(|(_, count)| if is_ascending { *count } else { -count });
        rows.truncate(limit);
    }
    Ok(Reply::array(rows.into_iter().map(|(slot, count)| {
        Reply::Array(vec![i64::from(slot).into(), Reply::map([("key-count", count)])])
    })))
}

/// Parses the first and the last slot.
fn slot_range(args: &mut Args) -> Result<Range<Slot>> {
    let mut slot = || {
        args.int().ok().and_then(valid_slot).ok_or(Error::fixed("ERR Invalid or out of range slot"))
    };
    let (first, last) = (slot()?, slot()?);
    (first <= last).then_some(first..last + 1).ok_or_else(|| {
        Error::other(format_args!(
            "Start slot number {first} is greater than end slot number {last}"
        ))
    })
}

/// What follows ORDERBY.
struct SlotOrder {
    is_ascending: bool,
    limit: usize,
}

impl SlotOrder {
    fn parse(args: &mut Args) -> Result<Self> {
        const BAD_LIMIT: Error =
            Error::fixed("ERR Limit has to lie in between 1 and 16384 (maximum number of slots).");
        if !args.accept("key-count") {
            return Err(Error::other("Unrecognized sort metric for ORDERBY."));
        }
        let (mut is_ascending, mut limit) = (None, None);
        while let Some(word) = args.word() {
            let is_repeated = match &*word {
                b"limit" if !args.is_empty() => {
                    let count = args.int().ok().filter(|count| (1..=SLOTS.into()).contains(count));
                    limit.replace(count.ok_or(BAD_LIMIT)? as usize).is_some()
                }
                b"asc" => is_ascending.replace(true).is_some(),
                b"desc" => is_ascending.replace(false).is_some(),
                _ => return Err(Error::SYNTAX),
            };
            if is_repeated {
                return Err(Error::other("Multiple filters of the same type are disallowed."));
            }
        }
        Ok(Self { is_ascending: is_ascending == Some(true), limit: limit.unwrap_or(usize::MAX) })
    }
}

fn my_id(_: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    Ok(slot_map(context)?.own().map(|own| own.endpoint.id.clone()).into())
}

fn no_replicas(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    about_node(context, args, Reply::Array(Vec::new()))
}

/// Gives the reply if the argument is the id of a node.
fn about_node(context: Context, args: &mut Args, reply: Reply) -> Result<Reply> {
    let id = args.bytes()?;
    let is_known = slot_map(context)?.nodes().iter().any(|node| node.endpoint.id == *id);
    is_known.then_some(reply).ok_or_else(|| Error::quoting("Unknown node ", id, ""))
}

fn info(_: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    let map = slot_map(context)?;
    let size = map.nodes().len() as u64;
    let fields = [
        ("slots_assigned", SLOTS.into()),
        ("slots_ok", SLOTS.into()),
        ("slots_pfail", 0),
        ("slots_fail", 0),
        ("known_nodes", size),
        ("size", size),
        ("current_epoch", map.nodes().iter().map(|node| node.epoch).max().unwrap_or(0)),
        ("my_epoch", map.own().map_or(0, |own| own.epoch)),
        // There is no cluster bus.
        ("stats_messages_sent", 0),
        ("stats_messages_received", 0),
    ];
    let lines = fields.map(|(name, value)| format!("cluster_{name}:{value}\r\n"));
    Ok(Reply::Verbatim(format!("cluster_state:ok\r\n{}", lines.concat()).into()))
}

fn nodes(session: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    let (map, viewpoint) = (slot_map(context)?, Viewpoint::of(context.state(), session.id));
    let (now_ms, mut text) = (context.state().clock.now_ms(), String::new());
    for (node, share) in map.shards() {
        let (id, hostname, bus_port) =
            (&node.endpoint.id, &node.endpoint.hostname, node.endpoint.bus_port);
        let (ip, port) = (viewpoint.ip(node), node.port(viewpoint.uses_tls));
        let comma = if hostname.is_empty() { "" } else { "," };
        let (flags, heard_at) =
            if map.own() == Some(node) { ("myself,master", 0) } else { ("master", now_ms) };
        let ([first, last], epoch) = (bounds(share), node.epoch);
        // Writing to a string cannot fail.
        let _ = writeln!(
            text,
            "{id} {ip}:{port}@{bus_port}{comma}{hostname} {flags} - 0 {heard_at} {epoch} connected {first}-{last}"
        );
    }
    Ok(Reply::Verbatim(text.into()))
}

/// The first and the last slot.
fn bounds(share: Share) -> [i64; 2] {
    [share.slots().start, share.slots().end - 1].map(i64::from)
}

/// The host to connect to, or `None` for the one that the client has asked.
fn preferred_host(node: &Node, viewpoint: &Viewpoint, kind: EndpointType) -> Option<String> {
    match kind {
        EndpointType::Ip => Some(viewpoint.ip(node)),
        EndpointType::Hostname if node.endpoint.hostname.is_empty() => Some("?".into()),
        EndpointType::Hostname => Some(node.endpoint.hostname.clone()),
        EndpointType::Unknown => None,
    }
}

fn slots(session: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    let (map, viewpoint) = (slot_map(context)?, Viewpoint::of(context.state(), session.id));
    let kind = context.state().config.read().topology.endpoint_type;
    Ok(Reply::array(map.shards().map(|(node, share)| {
        let hostname = &node.endpoint.hostname;
        let other_names = [
            (kind != EndpointType::Ip).then(|| ("ip", viewpoint.ip(node))),
            (kind != EndpointType::Hostname && !hostname.is_empty())
                .then(|| ("hostname", hostname.clone())),
        ];
        let master = Reply::Array(vec![
            preferred_host(node, &viewpoint, kind).into(),
            i64::from(node.port(viewpoint.uses_tls)).into(),
            node.endpoint.id.clone().into(),
            Reply::map(other_names.into_iter().flatten()),
        ]);
        let [first, last] = bounds(share);
        Reply::Array(vec![first.into(), last.into(), master])
    })))
}

fn shards(session: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    let (map, viewpoint) = (slot_map(context)?, Viewpoint::of(context.state(), session.id));
    let kind = context.state().config.read().topology.endpoint_type;
    Ok(Reply::array(map.shards().map(|(node, share)| {
        let port = |port: u16| (port != 0).then(|| Reply::Integer(port.into()));
        let hostname = Some(node.endpoint.hostname.clone()).filter(|name| !name.is_empty());
        let fields = [
            ("id", Some(node.endpoint.id.clone().into())),
            ("port", port(node.endpoint.port)),
            ("tls-port", port(node.endpoint.tls_port)),
            ("ip", Some(viewpoint.ip(node).into())),
            ("endpoint", Some(preferred_host(node, &viewpoint, kind).unwrap_or_default().into())),
            ("hostname", hostname.map(Reply::from)),
            ("role", Some("master".into())),
            ("replication-offset", Some(Reply::Integer(0))),
            ("health", Some("online".into())),
        ];
        let master = Reply::map(fields.into_iter().filter_map(|(name, it)| Some((name, it?))));
        Reply::map([("slots", Reply::array(bounds(share))), ("nodes", Reply::array([master]))])
    })))
}
