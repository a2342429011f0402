//! The CLIENT subcommands for client-side caching. They change only the session, which the
//! connection then passes on to [`crate::tracking`].

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rutile_commands::tracking::{Mode, Tracking};

use super::client::{CLIENT, on_or_off};
use super::prelude::*;

pub const FAMILY: Family =
    Family { group: "connection", categories: Categories::CONNECTION, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::local("client|caching", 3, caching).flags(CLIENT)
        .about("<YES | NO>", "Says whether the keys that the next command reads are tracked."),
    Command::local("client|getredir", 2, |session, _, _| Ok(redirect(session).into())).flags(CLIENT)
        .about("", "Tells which client gets this one's invalidations."),
    Command::local("client|tracking", -3, tracking).flags(CLIENT).pipeline_barrier()
        .about(
            "<ON | OFF> [REDIRECT client-id] [PREFIX prefix [PREFIX prefix ...]] [BCAST] [OPTIN] [OPTOUT] [NOLOOP]",
            "Has the server tell when keys that the client may have cached change.",
        )
        .differs("REDIRECT names a client of the same front end. See [client-side-caching.md](client-side-caching.md)."),
    Command::local("client|trackinginfo", 2, trackinginfo).flags(CLIENT)
        .about("", "Describes the connection's tracking."),
];

/// Each changed key is compared with the prefixes, and each new prefix with all others.
const MAX_PREFIXES: usize = 1024;
const MAX_PREFIX_BYTES: usize = 4096;

fn redirect(session: &Session) -> i64 {
    session
        .attributes
        .tracking
        .as_ref()
        .map_or(-1, |tracking| tracking.redirect.unwrap_or(0) as i64)
}

fn tracking(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let turns_on = on_or_off(args);
    let (mut redirect, mut prefixes) = (None, Vec::new());
    let (mut broadcasts, mut opts_in, mut opts_out, mut skips_own_writes) = Default::default();
    while let Some(word) = args.word() {
        match &*word {
            b"redirect" if redirect.is_some() && !args.is_empty() => {
                return Err(Error::other("A client can only redirect to a single other client"));
            }
            b"redirect" => {
                let target = context.state().clients.get(args.int()? as u64);
                let missing = "The client ID you want redirect to does not exist";
                redirect = Some(target.ok_or_else(|| Error::other(missing))?.id);
            }
            b"prefix" => prefixes.push(Bytes::copy_from_slice(args.bytes()?)),
            b"bcast" => broadcasts = true,
            b"optin" => opts_in = true,
            b"optout" => opts_out = true,
            b"noloop" => skips_own_writes = true,
            _ => return Err(Error::SYNTAX),
        }
    }
    if !turns_on? {
        Arc::make_mut(&mut session.attributes).tracking = None;
        session.has_caching_exception = false;
        return Ok(Reply::OK);
    }
    let before = session.attributes.tracking.as_deref();
    if !broadcasts && !prefixes.is_empty() {
        return Err(Error::other("PREFIX option requires BCAST mode to be enabled"));
    }
    let mode = choose_mode(before.map(|before| before.mode), (broadcasts, opts_in, opts_out))?;
    let mut all = before.map(|before| before.prefixes.clone()).unwrap_or_default();
    check_prefixes(&all, &prefixes)?;
    all.extend(if broadcasts && prefixes.is_empty() { vec![Bytes::new()] } else { prefixes });
    all.sort_unstable();
    all.dedup();
    let is_redirect_broken = false.into();
    let tracking = Tracking { mode, prefixes: all, redirect, is_redirect_broken, skips_own_writes };
    Arc::make_mut(&mut session.attributes).tracking = Some(Arc::new(tracking));
    Ok(Reply::OK)
}

fn choose_mode(before: Option<Mode>, asked: (bool, bool, bool)) -> Result<Mode> {
    let cannot_switch = |what| {
        Error::other(format_args!(
            "You can't switch {what} before disabling tracking for this client, and then \
             re-enabling it with a different mode."
        ))
    };
    if before.is_some_and(|before| (before == Mode::Broadcast) != asked.0) {
        return Err(cannot_switch("BCAST mode on/off"));
    }
    match (asked, before) {
        ((true, false, false), _) => Ok(Mode::Broadcast),
        ((true, ..), _) => Err(Error::other("OPTIN and OPTOUT are not compatible with BCAST")),
        ((_, true, true), _) => {
            Err(Error::other("You can't specify both OPTIN mode and OPTOUT mode"))
        }
        ((_, true, _), Some(Mode::OptOut)) | ((.., true), Some(Mode::OptIn)) => {
            Err(cannot_switch("OPTIN/OPTOUT mode"))
        }
        ((_, true, _), _) => Ok(Mode::OptIn),
        ((.., true), _) => Ok(Mode::OptOut),
        _ => Ok(Mode::Reads),
    }
}

fn check_prefixes(existing: &[Bytes], new: &[Bytes]) -> Result<()> {
    if existing.len() + new.len() > MAX_PREFIXES || new.iter().any(|it| it.len() > MAX_PREFIX_BYTES)
    {
        return Err(Error::other(format_args!(
            "a client may have {MAX_PREFIXES} prefixes, of {MAX_PREFIX_BYTES} bytes each"
        )));
    }
    for (index, prefix) in new.iter().enumerate() {
        let overlaps = |other: &&Bytes| other.starts_with(prefix) || prefix.starts_with(other);
        for (others, which) in [(existing, "an existing"), (&new[index + 1..], "another provided")]
        {
            let Some(other) = others.iter().find(overlaps) else { continue };
            let (prefix, other) = (String::from_utf8_lossy(prefix), String::from_utf8_lossy(other));
            return Err(Error::other(format_args!(
                "Prefix '{prefix}' overlaps with {which} prefix '{other}'. Prefixes for a single \
                 client must not overlap."
            )));
        }
    }
    Ok(())
}

fn caching(session: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    let Some(tracking) = &session.attributes.tracking else {
        return Err(Error::other(
            "CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or \
             OPTOUT mode enabled",
        ));
    };
    let (answer, mode, needed) = match args.word().as_deref() {
        Some(b"yes") => ("YES", "OPTIN", Mode::OptIn),
        Some(b"no") => ("NO", "OPTOUT", Mode::OptOut),
        _ => return Err(Error::SYNTAX),
    };
    if tracking.mode != needed {
        return Err(Error::other(format_args!(
            "CLIENT CACHING {answer} is only valid when tracking is enabled in {mode} mode."
        )));
    }
    session.has_caching_exception = true;
    Ok(Reply::OK)
}

fn trackinginfo(session: &mut Session, _: Context, _: &mut Args) -> Result<Reply> {
    let (tracking, is_exception) = (&session.attributes.tracking, session.has_caching_exception);
    let flags = tracking.as_ref().map_or(vec![("off", true)], |tracking| {
        let is = |mode| tracking.mode == mode;
        vec![
            ("on", true),
            ("bcast", is(Mode::Broadcast)),
            ("optin", is(Mode::OptIn)),
            ("caching-yes", is(Mode::OptIn) && is_exception),
            ("optout", is(Mode::OptOut)),
            ("caching-no", is(Mode::OptOut) && is_exception),
            ("noloop", tracking.skips_own_writes),
            ("broken_redirect", tracking.is_redirect_broken.load(Relaxed)),
        ]
    });
    let flags = flags.into_iter().filter(|(_, is_on)| *is_on).map(|(flag, _)| flag.into());
    Ok(Reply::map([
        ("flags", Reply::Set(flags.collect())),
        ("redirect", redirect(session).into()),
        ("prefixes", Reply::array(tracking.iter().flat_map(|it| it.prefixes.clone()))),
    ]))
}
