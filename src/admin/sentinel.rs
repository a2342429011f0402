//! What Sentinel clients ask. Each front end is a Sentinel, and one of them is also the master.

use std::sync::Arc;

use rutile_commands::command::SessionFn;
use rutile_data::membership::LEASE_MS;

use super::help;
use super::prelude::*;
use crate::topology::{Node, Sentinels, Viewpoint};

pub const FAMILY: Family =
    Family { group: "sentinel", categories: Categories::empty(), commands: COMMANDS };

const NO_SENTINEL: Error =
    Error::fixed("ERR This instance is no Sentinel, as `sentinel-master-name` is not set");

const fn query(name: &'static str, arity: i32, run: SessionFn) -> Command {
    Command::local(name, arity, run).flags(ANYTIME.union(Flags::ADMIN))
}

const COMMANDS: &[Command] = &[
    Command::new("sentinel", -2, Handler::Container).about("", "Names a live front end to Sentinel clients."),
    query("sentinel|ckquorum", 3, check_quorum).about("master-name", "Counts the live front ends, any one of which can take over."),
    query("sentinel|get-master-addr-by-name", 3, address).about("master-name", "Tells the master's address and port."),
    query("sentinel|get-primary-addr-by-name", 3, address).about("master-name", "Valkey's name for SENTINEL GET-MASTER-ADDR-BY-NAME."),
    Command::local("sentinel|help", 2, help).flags(ANYTIME)
        .about("", "Lists the subcommands.")
        .differs("There are none that change what is watched, or force a failover. See [cluster-clients.md](cluster-clients.md#sentinel-clients)."),
    query("sentinel|master", 3, master).about("master-name", "Describes the master."),
    query("sentinel|masters", 2, masters).about("", "Describes the one master, in a list."),
    query("sentinel|myid", 2, my_id).about("", "Tells this front end's id."),
    query("sentinel|primaries", 2, masters).about("", "Valkey's name for SENTINEL MASTERS."),
    query("sentinel|primary", 3, master).about("master-name", "Valkey's name for SENTINEL MASTER."),
    query("sentinel|replicas", 3, no_replicas).about("master-name", "Lists the master's replicas, of which there are none."),
    query("sentinel|sentinels", 3, other_sentinels).about("master-name", "Describes the other front ends."),
    query("sentinel|slaves", 3, no_replicas).about("master-name", "The same as SENTINEL REPLICAS."),
];

/// The Sentinels and their master, as one client is to see them.
struct Group {
    sentinels: Arc<Sentinels>,
    master: Node,
    viewpoint: Viewpoint,
}

impl Group {
    fn of(session: &Session, context: Context) -> Result<Self> {
        let sentinels = context.state().topology.sentinels();
        let master = sentinels.master().cloned().ok_or(NO_SENTINEL)?;
        Ok(Self { sentinels, master, viewpoint: Viewpoint::of(context.state(), session.id) })
    }

    /// Fails unless the argument is the master's name.
    fn named(session: &Session, context: Context, args: &mut Args) -> Result<Self> {
        let (group, name) = (Self::of(session, context)?, args.bytes()?);
        let is_known = group.master.endpoint.sentinel_name == *name;
        is_known.then_some(group).ok_or(Error::fixed("ERR No such master with that name"))
    }

    fn address(&self, node: &Node) -> [String; 2] {
        [self.viewpoint.ip(node), node.port(self.viewpoint.uses_tls).to_string()]
    }

    /// The fields that a Sentinel gives for any server. Nothing is pinged, so those about pings are 0.
    fn describe(&self, node: &Node, name: &str, role: &str) -> Vec<(&'static str, String)> {
        let [ip, port] = self.address(node);
        vec![
            ("name", name.into()),
            ("ip", ip),
            ("port", port),
            ("runid", node.endpoint.id.clone()),
            ("flags", role.into()),
            ("link-pending-commands", "0".into()),
            ("link-refcount", "1".into()),
            ("last-ping-sent", "0".into()),
            ("last-ok-ping-reply", "0".into()),
            ("last-ping-reply", "0".into()),
            ("down-after-milliseconds", LEASE_MS.to_string()),
        ]
    }

    fn describe_master(&self) -> Reply {
        let mut fields = self.describe(&self.master, &self.master.endpoint.sentinel_name, "master");
        fields.extend([
            ("info-refresh", "0".into()),
            ("role-reported", "master".into()),
            ("role-reported-time", "0".into()),
            // Each master has joined later than the one before it.
            ("config-epoch", self.master.joined_at.to_string()),
            ("num-slaves", "0".into()),
            ("num-other-sentinels", self.sentinels.others().count().to_string()),
            ("quorum", "1".into()),
            ("failover-timeout", LEASE_MS.to_string()),
            ("parallel-syncs", "1".into()),
        ]);
        Reply::map(fields)
    }
}

fn address(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let group = Group::of(session, context)?;
    Ok(match group.master.endpoint.sentinel_name == *args.bytes()? {
        true => Reply::array(group.address(&group.master)),
        false => Reply::NullArray,
    })
}

fn master(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    Ok(Group::named(session, context, args)?.describe_master())
}

fn masters(session: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    Ok(Reply::array([Group::of(session, context)?.describe_master()]))
}

fn no_replicas(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    Group::named(session, context, args).map(|_| Reply::Array(Vec::new()))
}

fn other_sentinels(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let group = Group::named(session, context, args)?;
    let describe = |node: &Node| Reply::map(group.describe(node, &node.endpoint.id, "sentinel"));
    Ok(Reply::array(group.sentinels.others().map(describe)))
}

fn my_id(session: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    Ok(Group::of(session, context)?.sentinels.own().map(|own| own.endpoint.id.clone()).into())
}

fn check_quorum(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let count = Group::named(session, context, args)?.sentinels.others().count() + 1;
    let text =
        format!("OK {count} usable Sentinels. Quorum and failover authorization can be reached");
    Ok(Reply::Status(text.into()))
}
