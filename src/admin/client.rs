//! The CLIENT subcommands that describe and control connections.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::prelude::*;
use super::relay;
use super::standalone::milliseconds;
use crate::client::{ClientView, Traffic};
use rutile_commands::args::int;
use rutile_commands::command::SessionFn;
use rutile_commands::session::Muting;
use rutile_commands::tracking::Mode;

pub const FAMILY: Family =
    Family { group: "connection", categories: Categories::CONNECTION, commands: COMMANDS };

pub const CLIENT: Flags = ANYTIME.union(Flags::NOSCRIPT);

const fn admin(name: &'static str, arity: i32, run: SessionFn) -> Command {
    Command::new(name, arity, Handler::Effect(run)).flags(CLIENT.union(Flags::ADMIN))
}

const COMMANDS: &[Command] = &[
    Command::local("client|capa", -3, |_, _, _| Ok(Reply::OK)).flags(CLIENT.union(Flags::ALLOW_BUSY))
        .about("capability [capability ...]", "Says what the client can handle, as in Valkey.")
        .differs("No capability has an effect: a follower answers READONLY, and never REDIRECT."),
    Command::new("client|info", 2, Handler::Effect(|session, context, _| Ok(listing(context.state().clients(Some(session.id))))))
        .flags(CLIENT)
        .tips(&[tip::VARIES])
        .about("", "Describes this connection."),
    admin("client|kill", -3, kill).about(
        "<address | ID client-id | ADDR address | LADDR address | TYPE <NORMAL | MASTER | REPLICA | SLAVE | PUBSUB> | USER username | MAXAGE seconds> [SKIPME <YES | NO>]",
        "Closes the connections that pass all of the filters.",
    ).differs("It reaches all front ends, unless it names an id or an address from this one's CLIENT LIST."),
    admin("client|list", -2, list).tips(&[tip::VARIES])
        .about("[TYPE <NORMAL | MASTER | REPLICA | PUBSUB> | ID client-id [client-id ...]]", "Describes connections, one on each line.")
        .differs("It lists only the clients of the same front end. Fields about Redis's own buffers and threads are 0, and `tot-cmds` leaves out the commands of scripts."),
    Command::local("client|no-evict", 3, no_evict).flags(CLIENT.union(Flags::ADMIN))
        .about("<ON | OFF>", "Exempts the connection from `maxmemory-clients`."),
    Command::local("client|no-touch", 3, no_touch).flags(CLIENT)
        .about("<ON | OFF>", "Stops the connection's commands from counting as uses of their keys, for eviction."),
    admin("client|pause", -3, everywhere)
        .about("timeout [WRITE | ALL]", "Holds back all commands, or those that write, for some milliseconds.")
        .differs("It reaches all front ends. Keys go on expiring. Reads wait with a write in their pipeline, and scripts unless they are sent with an `_RO` command."),
    Command::local("client|reply", 3, reply).flags(CLIENT)
        .about("<ON | OFF | SKIP>", "Turns replies on or off, or leaves out the next one."),
    admin("client|unpause", 2, everywhere).about("", "Ends a pause, on all front ends."),
];

impl ClientView {
    /// Its line in CLIENT LIST.
    pub(crate) fn line(&self) -> String {
        let ClientView { id, address, local_address, descriptor, db, attributes, watches, .. } =
            self;
        let tracking = attributes.tracking.as_ref();
        let flags = [
            (attributes.is_monitor, 'O'),
            (attributes.is_replica, 'S'),
            (self.is_subscribed(), 'P'),
            (self.queued.is_some(), 'x'),
            (self.is_blocked, 'b'),
            (tracking.is_some(), 't'),
            (tracking.is_some_and(|it| it.is_redirect_broken.load(Relaxed)), 'R'),
            (tracking.is_some_and(|it| it.mode == Mode::Broadcast), 'B'),
            (attributes.no_evict, 'e'),
            (attributes.no_touch, 'T'),
        ];
        let flags: String =
            flags.into_iter().filter_map(|(is_on, flag)| is_on.then_some(flag)).collect();
        let ([sub, psub, ssub], input, output) =
            (self.subscriptions, self.input_bytes, self.output_bytes);
        let Traffic { reads, bytes_read, bytes_written, parsed, pipelines, finished } =
            self.traffic;
        format!(
            "id={id} addr={address} laddr={local_address} fd={descriptor} name={name} age={age} \
         idle={idle} flags={flags} db={db} sub={sub} psub={psub} ssub={ssub} multi={multi} \
         watch={watches} qbuf={input} qbuf-free=0 argv-mem=0 multi-mem=0 rbs=0 rbp=0 obl=0 oll=0 \
         omem={output} omem-shared=0 omem-unshared={output} tot-mem={total} events={events} \
         cmd={command} user={user} redir={redirect} resp={resp} lib-name={library} \
         lib-ver={version} io-thread=0 tot-net-in={bytes_read} tot-net-out={bytes_written} \
         tot-cmds={finished} read-events={reads} avg-pipeline-len-sum={parsed} \
         avg-pipeline-len-cnt={pipelines}\n",
            user = String::from_utf8_lossy(&attributes.user_name()),
            name = String::from_utf8_lossy(&attributes.name),
            redirect = tracking.map_or(-1, |it| it.redirect.unwrap_or(0) as i64),
            age = self.age.as_secs(),
            idle = self.idle.as_secs(),
            flags = if flags.is_empty() { "N" } else { &flags },
            multi = self.queued.map_or(-1, |queued| queued as i64),
            total = input + output,
            events = if output > 0 { "rw" } else { "r" },
            command = self.command.map_or("NULL", |command| command.name),
            resp = 2 + u8::from(self.is_resp3),
            library = String::from_utf8_lossy(&attributes.library_name),
            version = String::from_utf8_lossy(&attributes.library_version),
        )
    }
}

fn listing(clients: Vec<ClientView>) -> Reply {
    Reply::Verbatim(clients.iter().map(ClientView::line).collect::<String>().into())
}

fn of_type(name: &Bytes) -> Result<fn(&ClientView) -> bool> {
    Ok(match &*Word::new(name) {
        b"normal" => |client| !client.is_subscribed() && !client.attributes.is_replica,
        b"pubsub" => ClientView::is_subscribed,
        b"replica" | b"slave" => |client| client.attributes.is_replica,
        b"master" => |_| false,
        _ => return Err(Error::quoting("Unknown client type '", name, "'")),
    })
}

fn list(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    Ok(listing(match (args.word().as_deref(), args.rest()) {
        (None, _) => context.state().clients(None),
        (Some(b"type"), [name]) => {
            context.state().clients(None).into_iter().filter(of_type(name)?).collect()
        }
        (Some(b"id"), ids @ [_, ..]) => {
            let ids = ids.iter().map(|id| int(id).map_err(|_| Error::other("Invalid client ID")));
            let ids = ids.collect::<Result<Vec<_>>>()?;
            ids.into_iter().flat_map(|id| context.state().clients(Some(id as u64))).collect()
        }
        _ => return Err(Error::SYNTAX),
    }))
}

/// Which connections CLIENT KILL closes.
#[derive(Default)]
struct Filter<'a> {
    id: Option<u64>,
    address: Option<&'a Bytes>,
    local_address: Option<&'a Bytes>,
    is_of_type: Option<fn(&ClientView) -> bool>,
    user: Option<&'a Bytes>,
    least_age: Duration,
    includes_caller: bool,
}

impl<'a> Filter<'a> {
    fn parse(args: &mut Args<'a>, context: Context) -> Result<Self> {
        if args.len() == 1 {
            return Ok(Self { address: args.optional(), includes_caller: true, ..Self::default() });
        }
        let mut filter = Self::default();
        while let Some(word) = args.word() {
            match &*word {
                b"id" => {
                    let refusal = Error::fixed("ERR client-id should be greater than 0");
                    filter.id = Some(args.at_least(1, refusal)?);
                }
                b"addr" => filter.address = Some(args.bytes()?),
                b"laddr" => filter.local_address = Some(args.bytes()?),
                b"type" => filter.is_of_type = Some(of_type(args.bytes()?)?),
                b"maxage" => match int(args.bytes()?) {
                    Ok(seconds @ 1..) => filter.least_age = Duration::from_secs(seconds as u64),
                    Ok(_) => return Err(Error::other("maxage should be greater than 0")),
                    Err(_) => return Err(Error::other("maxage is not an integer or out of range")),
                },
                b"user" => match args.bytes()? {
                    user if context.shared.access.account(user).is_some() => {
                        filter.user = Some(user)
                    }
                    user => return Err(Error::quoting("No such user '", user, "'")),
                },
                b"skipme" if args.accept("yes") => filter.includes_caller = false,
                b"skipme" if args.accept("no") => filter.includes_caller = true,
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(filter)
    }

    fn passes(&self, client: &ClientView, caller: u64) -> bool {
        self.address.is_none_or(|address| *address == client.address.as_bytes())
            && self.local_address.is_none_or(|local| *local == client.local_address.as_bytes())
            && self.is_of_type.is_none_or(|is_of_type| is_of_type(client))
            && self.user.is_none_or(|user| *user == client.attributes.user_name())
            && client.age >= self.least_age
            && (self.includes_caller || client.id != caller)
    }
}

fn kill(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let is_old_form = args.len() == 1;
    let filter = Filter::parse(&mut args.clone(), context)?;
    // The same id, and behind a load balancer the same address, is another client elsewhere.
    let count = match filter.id.is_some() || filter.address.is_some() {
        true => kill_here(session, context, args)?,
        false => relay::everywhere(session, context, args)?.whole()?,
    };
    match (is_old_form, count) {
        (true, 0) => Err(Error::other("No such client")),
        (true, _) => Ok(Reply::OK),
        (false, count) => Ok(count.into()),
    }
}

pub fn kill_here(session: &mut Session, context: Context, args: &mut Args) -> Result<u64> {
    let filter = Filter::parse(args, context)?;
    let mut clients = context.state().clients(filter.id);
    clients.retain(|client| filter.passes(client, session.id));
    for client in &clients {
        if client.id == session.id {
            session.is_leaving = true;
        } else {
            context.state().kill_client(client.id);
        }
    }
    Ok(clients.len() as u64)
}

fn everywhere(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    relay::everywhere(session, context, args)?.whole().map(|_| Reply::OK)
}

pub fn pause_here(context: Context, args: &mut Args) -> Result<()> {
    let time = args.bytes()?;
    if args.len() > 1 {
        return Err(Error::subcommand_arity(args.command));
    }
    let all = match args.word().as_deref() {
        None | Some(b"all") => true,
        Some(b"write") => false,
        Some(_) => return Err(Error::other("CLIENT PAUSE mode must be WRITE or ALL")),
    };
    context.state().pause_clients(milliseconds(context, time)?, all);
    Ok(())
}

fn reply(session: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    session.muting = match args.word().as_deref() {
        Some(b"on") => Muting::None,
        Some(b"skip") if session.muting != Muting::All => Muting::ThisAndNext,
        Some(b"off" | b"skip") => Muting::All,
        _ => return Err(Error::SYNTAX),
    };
    Ok(Reply::OK)
}

pub fn on_or_off(args: &mut Args) -> Result<bool> {
    match args.word().as_deref() {
        Some(b"on") => Ok(true),
        Some(b"off") => Ok(false),
        _ => Err(Error::SYNTAX),
    }
}

fn no_evict(session: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    Arc::make_mut(&mut session.attributes).no_evict = on_or_off(args)?;
    Ok(Reply::OK)
}

fn no_touch(session: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    Arc::make_mut(&mut session.attributes).no_touch = on_or_off(args)?;
    Ok(Reply::OK)
}
