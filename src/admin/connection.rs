//! Commands about the connection itself.

use std::sync::Arc;

use rutile_data::Stats;
use rutile_resp::Protocol;

use super::help;
use super::prelude::*;
use rutile_commands::command::Control;
use rutile_commands::families::database::checked_db;
use rutile_commands::{REDIS_VERSION, count_late_failure};

pub const FAMILY: Family =
    Family { group: "connection", categories: Categories::CONNECTION, commands: COMMANDS };

const CLIENT: Flags = ANYTIME.union(Flags::NOSCRIPT);
const HANDSHAKE: Flags = CLIENT.union(FAST).union(Flags::NO_AUTH).union(Flags::ALLOW_BUSY);

const COMMANDS: &[Command] = &[
    Command::local("auth", -2, super::acl::auth)
        .flags(HANDSHAKE)
        .pipeline_barrier()
        .about("[username] password", "Logs in."),
    Command::new("client", -2, Handler::Container).about("", "Describes and controls connections."),
    Command::local("client|getname", 2, getname)
        .flags(CLIENT)
        .about("", "Tells the connection's name."),
    Command::local("client|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::local("client|id", 2, |session, _, _| Ok(session.id.into()))
        .flags(CLIENT)
        .about("", "Tells the connection's number."),
    Command::local("client|setinfo", 4, setinfo)
        .flags(CLIENT)
        .tips(&[tip::ALL_NODES, tip::ALL_SUCCEEDED])
        .about("<LIB-NAME libname | LIB-VER libver>", "Records which client library is connected."),
    Command::local("client|setname", 3, |session, _, args| set_name(session, args.bytes()?))
        .flags(CLIENT)
        .tips(&[tip::ALL_NODES, tip::ALL_SUCCEEDED])
        .about("connection-name", "Names the connection."),
    Command::new("client|unblock", -3, Handler::Effect(unblock))
        .flags(CLIENT.union(Flags::ADMIN))
        .about("client-id [TIMEOUT | ERROR]", "Ends a blocked client's wait.")
        .differs("It reaches only the clients of the same front end."),
    Command::local("echo", 2, |_, _, args| Ok(args.bytes()?.clone().into()))
        .flags(ANYTIME.union(FAST))
        .about("message", "Answers with the message."),
    Command::local("hello", -1, hello).flags(HANDSHAKE).pipeline_barrier().about(
        "[protover [AUTH username password] [SETNAME clientname]]",
        "Chooses the protocol, and describes the server.",
    ),
    Command::local("ping", -1, ping)
        .with_variant(|_, context| context.state().was_replica().then_some(&PING_ON_DATA))
        .flags(FAST)
        .tips(&[tip::ALL_SHARDS, tip::ALL_SUCCEEDED])
        .about("[message]", "Answers PONG, or with the message."),
    Command::new("quit", -1, Handler::Control(Control::Quit))
        .flags(HANDSHAKE)
        .about("", "Closes the connection."),
    Command::local("reset", 1, reset)
        .pipeline_barrier()
        .flags(HANDSHAKE)
        .about("", "Puts the connection back as it was when it opened."),
    Command::local("select", 2, select)
        .flags(ANYTIME.union(FAST))
        .about("index", "Switches the connection to another database."),
];

/// Like any read, it gets MASTERDOWN from a stale replica, which health checks look for.
static PING_ON_DATA: Command =
    Command::new("ping", -1, Handler::Read(|call, args| ping(call.session, call.context, args)))
        .flags(FAST);

fn ping(session: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    match args.rest() {
        message @ ([] | [_]) if session.is_in_subscriber_mode() => {
            Ok(Reply::array(["pong".into(), message.first().cloned().unwrap_or_default()]))
        }
        [] => Ok(Reply::status("PONG")),
        [message] => Ok(message.clone().into()),
        _ => Err(Error::arity(args.command)),
    }
}

fn select(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    session.db = checked_db(args.int32()?, context)?;
    Ok(Reply::OK)
}

fn reset(session: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    // The connection ends the subscriptions and the tracking.
    session.reset();
    session.reset_to_default_user(&context.shared.access);
    Ok(Reply::status("RESET"))
}

fn hello(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let protocol = match (!args.is_empty()).then(|| args.int()) {
        None => session.protocol,
        Some(Ok(2)) => Protocol::Resp2,
        Some(Ok(3)) => Protocol::Resp3,
        Some(Ok(_)) => return Err(Error::fixed("NOPROTO unsupported protocol version")),
        Some(Err(_)) => {
            return Err(Error::other("Protocol version is not an integer or out of range"));
        }
    };
    let (mut login, mut name) = (None, None);
    while let Some(option) = args.optional() {
        match &*Word::new(option) {
            b"auth" if args.len() >= 2 => login = Some((args.bytes()?, args.bytes()?)),
            b"setname" if !args.is_empty() => name = Some(label(args.bytes()?).ok_or(BAD_NAME)?),
            _ => return Err(Error::quoting("Syntax error in HELLO option '", option, "'")),
        }
    }
    login
        .map(|(user, password)| session.log_in(&context.shared.access, user, password))
        .transpose()?;
    if session.needs_auth(&context.shared.access) {
        return Err(Error::fixed(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO \
             <proto> AUTH <user> <pass> option can be used to authenticate the client and select \
             the RESP protocol version at the same time",
        ));
    }
    name.map(|name| set_name(session, &name)).transpose()?;
    session.protocol = protocol;
    Ok(Reply::map([
        ("server", Reply::from("redis")),
        ("version", REDIS_VERSION.into()),
        ("proto", (protocol as i64).into()),
        ("id", session.id.into()),
        ("mode", context.state().mode().into()),
        ("role", "master".into()),
        ("modules", rutile_commands::modules::list()),
    ]))
}

const BAD_NAME: Error =
    Error::fixed("ERR Client names cannot contain spaces, newlines or special characters.");

/// A copy of `text`, if it can stand in a line of words.
fn label(text: &[u8]) -> Option<Bytes> {
    text.iter().all(u8::is_ascii_graphic).then(|| Bytes::copy_from_slice(text))
}

fn set_name(session: &mut Session, name: &[u8]) -> Result<Reply> {
    Arc::make_mut(&mut session.attributes).name = label(name).ok_or(BAD_NAME)?;
    Ok(Reply::OK)
}

fn unblock(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let client = args.bytes()?;
    if args.len() > 1 {
        return Err(Error::subcommand_arity(args.command));
    }
    let reply = match args.word().as_deref() {
        None | Some(b"timeout") => Reply::NullArray,
        Some(b"error") => Reply::Error("UNBLOCKED client unblocked via CLIENT UNBLOCK".into()),
        Some(_) => return Err(Error::other("CLIENT UNBLOCK reason should be TIMEOUT or ERROR")),
    };
    let Ok(client) = u64::try_from(rutile_commands::args::int(client)?) else {
        return Ok(false.into());
    };
    let state = context.state();
    let was_blocked = state.waiters.unblock(client, |blocked| {
        if let Reply::Error(text) = &reply {
            let mut stats = Stats::default();
            count_late_failure(&mut stats, blocked.command(), text);
            state.statistics.add(&stats);
        }
        blocked.encode_ending(&reply)
    });
    Ok(was_blocked.into())
}

fn getname(session: &mut Session, _: Context, _: &mut Args) -> Result<Reply> {
    Ok(Some(session.attributes.name.clone()).filter(|name| !name.is_empty()).into())
}

fn setinfo(session: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    let (attribute, attributes) = (args.bytes()?, Arc::make_mut(&mut session.attributes));
    let target = match &*Word::new(attribute) {
        b"lib-name" => &mut attributes.library_name,
        b"lib-ver" => &mut attributes.library_version,
        _ => return Err(Error::quoting("Unrecognized option '", attribute, "'")),
    };
    let refusal =
        || Error::quoting("", attribute, " cannot contain spaces, newlines or special characters.");
    *target = label(args.bytes()?).ok_or_else(refusal)?;
    Ok(Reply::OK)
}
