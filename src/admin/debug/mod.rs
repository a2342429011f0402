//! DEBUG's harmless subcommands. None crashes the server, or shows anything that other commands hide.
//!
//! To ACL and COMMAND it is one command, as in Redis, so its variants choose the kind of handler.

mod digest;

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rutile_commands::table;
use rutile_data::{Entry, Origin, RedisEncoding, Str, transfer};
use rutile_resp::Protocol;

use super::prelude::*;
use super::relay;
use super::server::ADMIN;
use crate::client::MAX_WAIT_TIME;
use crate::config::Permission;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

const COMMANDS: &[Command] = &[Command::new("debug", -2, Handler::Effect(on_server))
    .flags(ADMIN)
    .with_variant(variant)
    .about("subcommand [arg [arg ...]]", "Helps with testing, if `enable-debug-command` allows it.")
    .differs("It has only [harmless subcommands](operations.md#debug), which DEBUG HELP lists.")];

static READING: Command = Command::new("debug", -2, Handler::Read(on_data)).flags(ADMIN);
static WRITING: Command = Command::write("debug", -2, on_data).flags(ADMIN).pipeline_barrier();

const HELP: &[(&str, &str)] = &[
    ("DIGEST", "Gives a checksum of all keys and values."),
    ("DIGEST-VALUE [key ...]", "Gives a checksum of each key's value."),
    ("ERROR text", "Answers with the text as an error."),
    ("LOG text", "Writes the text to the log."),
    ("OBJECT key", "Tells a key's encoding, and the length of its serialization."),
    (
        "POPULATE count [prefix] [size]",
        "Creates the string keys prefix:0 and so on, where missing.",
    ),
    ("PROTOCOL type", "Answers with a sample of that type of reply."),
    ("RELOAD", "Saves a snapshot. The data is served from disk, so nothing has to be loaded."),
    ("SET-ACTIVE-EXPIRE <0 | 1>", "Stops or resumes the sweeper, on all front ends."),
    ("SLEEP seconds", "Holds up all clients of this front end."),
    (
        "DICT-RESIZING, QUICKLIST-PACKED-THRESHOLD, REPLYBUFFER",
        "Have no effect, as they tune Redis's own structures.",
    ),
    ("HELP", "Lists the subcommands."),
];

const NOT_ALLOWED: Error = Error::fixed(
    "ERR DEBUG command not allowed. If the enable-debug-command option is set to \"local\", you can \
     run it from a local connection, otherwise you need to set this option in the configuration \
     file, and then restart the server.",
);
/// How soon a sleep notices that the server is stopping.
const SLEEP_STEP: Duration = Duration::from_millis(50);
/// POPULATE looks this many keys up at a time.
const POPULATE_STEP: u64 = 1000;
/// It bounds the memory that the names of one step take.
const MAX_PREFIX_BYTES: usize = 4096;
/// A DUMP payload has a type before the value, and a version and a checksum after it.
const PAYLOAD_OVERHEAD_BYTES: usize = 11;

fn variant(words: &[Bytes], _: Context) -> Option<&'static Command> {
    match &*Word::new(words.get(1)?) {
        b"digest" | b"digest-value" | b"object" => Some(&READING),
        b"populate" => Some(&WRITING),
        _ => None,
    }
}

fn check_permission(session: &Session, context: Context) -> Result<()> {
    let state = context.state();
    let permission = state.config.read().debug_command;
    let is_allowed = match permission {
        Permission::Nobody => false,
        Permission::Local => state.clients.get(session.id).is_some_and(|client| client.is_local()),
        Permission::Everybody => true,
    };
    is_allowed.then_some(()).ok_or(NOT_ALLOWED)
}

fn unknown(subcommand: &[u8]) -> Error {
    Error::subcommand_syntax("DEBUG", subcommand)
}

fn on_server(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    check_permission(session, context)?;
    let mut whole = args.clone();
    let subcommand = args.bytes()?;
    match (&*Word::new(subcommand), args.rest()) {
        (b"help", []) => return Ok(help()),
        (b"error", [text]) => return Err(Error::Reply(text.clone())),
        (b"protocol", [kind]) => return sample(kind, session.protocol),
        (b"log", [text]) => tracing::warn!("DEBUG LOG: {}", text.escape_ascii()),
        (b"reload", []) => context.services()?.save(false)?,
        (b"reload", _) => {
            return Err(Error::other(
                "DEBUG RELOAD takes no option here: `rutile import` loads a file",
            ));
        }
        (b"set-active-expire", [_]) => {
            _ = relay::everywhere(session, context, &mut whole)?.whole()?
        }
        (b"sleep", [seconds]) => sleep(context, seconds),
        (b"dict-resizing" | b"quicklist-packed-threshold", [_]) | (b"replybuffer", [_, _]) => {}
        _ => return Err(unknown(subcommand)),
    }
    Ok(Reply::OK)
}

fn on_data(call: &mut Call, args: &mut Args) -> Result<Reply> {
    check_permission(call.session, call.context)?;
    let subcommand = args.bytes()?;
    match (&*Word::new(subcommand), args.len()) {
        (b"digest", 0) => digest::of_all(call.txn),
        (b"digest-value", _) => {
            let digest = |key| digest::of_value(call.txn, call.session.db, key);
            args.rest().iter().map(digest).collect::<Result<_>>().map(Reply::Array)
        }
        (b"object", 1) => object(call, args),
        (b"populate", 1..=3) => populate(call, args),
        _ => Err(unknown(subcommand)),
    }
}

fn help() -> Reply {
    let lines =
        HELP.iter().flat_map(|(usage, effect)| [usage.to_string(), format!("    {effect}")]);
    let head = "DEBUG <subcommand> [<arg> ...]. Subcommands are:".to_owned();
    Reply::array([head].into_iter().chain(lines).map(|line| Reply::Status(line.into())))
}

/// This front end's part of SET-ACTIVE-EXPIRE.
pub fn set_active_expire(context: Context, args: &mut Args) -> Result<()> {
    let (_subcommand, value) = (args.bytes()?, args.bytes()?);
    let is_on = rutile_resp::parse_int(value).is_some_and(|value| value != 0);
    context.state().is_sweeper_paused.store(!is_on, SeqCst);
    Ok(())
}

/// As in Redis, what is no number of seconds counts as 0.
fn sleep(context: Context, seconds: &[u8]) {
    let seconds = str::from_utf8(seconds).ok().and_then(|text| text.parse().ok());
    let time = Duration::try_from_secs_f64(seconds.unwrap_or(0.0)).unwrap_or_default();
    let (state, started, time) = (context.state(), Instant::now(), time.min(MAX_WAIT_TIME));
    state.own_pause.start(time, true);
    tokio::task::block_in_place(|| {
        while let Some(rest) = time.checked_sub(started.elapsed()).filter(|_| !state.is_stopping())
        {
            std::thread::sleep(rest.min(SLEEP_STEP));
        }
    });
}

/// The values are those that client libraries' tests expect.
fn sample(kind: &[u8], protocol: Protocol) -> Result<Reply> {
    let numbers = || (0..3).map(Reply::Integer);
    Ok(match &*Word::new(kind) {
        b"string" => "Hello World".into(),
        b"integer" => Reply::Integer(12_345),
        b"double" => Reply::Decimal("3.141".into()),
        b"bignum" => Reply::BigNumber("1234567999999999999999999999999999999".into()),
        b"null" => Reply::Null,
        b"array" => Reply::Array(numbers().collect()),
        b"set" => Reply::Set(numbers().collect()),
        b"map" => Reply::map(numbers().zip([false, true, false].map(Reply::Boolean))),
        b"verbatim" => Reply::Verbatim("This is a verbatim\nstring".into()),
        b"true" => Reply::Boolean(true),
        b"false" => Reply::Boolean(false),
        // RESP2 leaves attributes out.
        b"attrib" if protocol == Protocol::Resp2 => {
            "Some real reply following the attribute".into()
        }
        b"attrib" | b"push" => return Err(Error::other("Rutile has no sample of that type")),
        _ => {
            return Err(Error::other(
                "Wrong protocol type name. Please use one of the following: \
                 string|integer|double|bignum|null|array|set|map|attrib|push|verbatim|true|false",
            ));
        }
    })
}

fn object(call: &mut Call, args: &mut Args) -> Result<Reply> {
    // Redis's clock for idle times has 24 bits.
    const CLOCK_PERIOD: i64 = 1 << 24;
    let idle_seconds = idle_seconds(call, args.clone())?;
    let entry = Entry::open(call.txn, call.session.db, args.bytes()?)?;
    let encoding = entry.encoding_name().ok_or(Error::NO_SUCH_KEY)?;
    let len = transfer::dump(call.txn, entry)?.len().saturating_sub(PAYLOAD_OVERHEAD_BYTES);
    let used_at = ((call.txn.now_ms() / 1000) as i64 - idle_seconds).rem_euclid(CLOCK_PERIOD);
    let line = format!(
        "Value at:0x0 refcount:1 encoding:{encoding} serializedlength:{len} lru:{used_at} \
         lru_seconds_idle:{idle_seconds}"
    );
    Ok(Reply::Status(line.into()))
}

/// What OBJECT IDLETIME says, or 0 where it says nothing.
fn idle_seconds(call: &mut Call, mut key: Args) -> Result<i64> {
    let command = table::resolve(&["object".into(), "idletime".into()])?;
    let Handler::Read(run) = command.handler else { return Ok(0) };
    match run(call, &mut key) {
        Ok(Reply::Integer(seconds)) => Ok(seconds),
        Ok(_) | Err(Error::Reply(_)) => Ok(0),
        Err(error) => Err(error),
    }
}

fn populate(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let count = args.at_least(0, Error::NOT_POSITIVE)?;
    let prefix = args.optional().map_or(&b"key"[..], |prefix| prefix);
    let size = if args.is_empty() { 0 } else { args.at_least(0, Error::NOT_POSITIVE)? };
    if size > call.context.settings.max_bulk_bytes as u64 {
        return Err(Error::STRING_TOO_LONG);
    } else if prefix.len() > MAX_PREFIX_BYTES {
        return Err(Error::other(format_args!("the prefix may have {MAX_PREFIX_BYTES} bytes")));
    } else if call.txn.follows_master() {
        return Err(Error::READ_ONLY);
    } else if call.context.shared.is_full() {
        return Err(Error::FULL);
    }
    let name = |number| Bytes::from([prefix, format!(":{number}").as_bytes()].concat());
    for first in (0..count).step_by(POPULATE_STEP as usize) {
        let numbers = first..count.min(first + POPULATE_STEP);
        let keys: Vec<_> = numbers.map(|number| (number, name(number))).collect();
        call.txn.prefetch(call.session.db, keys.iter().map(|(_, key)| &key[..]))?;
        for (number, key) in keys {
            let mut entry = Entry::open(call.txn, call.session.db, &key)?;
            if !entry.exists() {
                let mut value = format!("value:{number}").into_bytes();
                value.resize(if size == 0 { value.len() } else { size as usize }, 0);
                let encoding = RedisEncoding::of_string(&value);
                Str::replace(call.txn, &mut entry, value.into(), encoding, None)?;
            }
        }
    }
    // The keys are this database's own, which following a master must not discard unasked.
    call.txn.set_origin(Origin::Own)?;
    Ok(Reply::OK)
}
