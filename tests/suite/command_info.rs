//! COMMAND INFO must describe each of Rutile's commands as Redis does.
//!
//! The names come from Rutile's COMMAND LIST, so a new command is checked with no change here.

use anyhow::{Result, bail, ensure};
use libtest_mimic::Trial;

use crate::support::backend::{Backend, Time};
use crate::support::client::Client;
use crate::support::reply::Reply;
use crate::support::{redis, trial};

const FIELDS: [&str; 10] = [
    "name",
    "arity",
    "flags",
    "first key",
    "last key",
    "step",
    "categories",
    "tips",
    "key specifications",
    "subcommands",
];

/// The commands that Redis lacks, and with them their subcommands.
const OWN: [&str; 8] = [
    "client|capa",
    "config|unset",
    "delifeq",
    "script|show",
    "sentinel",
    "zcap",
    "zsetautodel",
    "zsetautodeloff",
];

/// The commands that Rutile may lack, besides those of modules: they run the cluster bus, move slots,
/// hand over to a replica, or load modules.
const LACKING: &str = "cluster|addslots cluster|addslotsrange cluster|bumpepoch cluster|delslots \
    cluster|delslotsrange cluster|failover cluster|flushslots cluster|forget cluster|meet \
    cluster|migration cluster|replicate cluster|reset cluster|saveconfig cluster|set-config-epoch \
    cluster|setslot cluster|syncslots trimslots failover module|load module|loadex module|unload";

/// How the commands start that Redis has only with its modules.
const MODULE_PREFIXES: [&[u8]; 2] = [b"bf.", b"json."];

fn is_of_a_module(name: &Reply) -> bool {
    name.bytes().is_ok_and(|name| MODULE_PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
}

/// RedisJSON says neither that its commands read or change their keys, nor which all the keys of two
/// of them are. That lets them past ACL rules, so Rutile says more.
fn is_stricter(name: &str, field: &str) -> bool {
    match field {
        "key specifications" => name.starts_with("json."),
        "first key" | "last key" | "step" => matches!(name, "json.mget" | "json.debug"),
        _ => false,
    }
}

fn is_own(name: &Reply) -> bool {
    let name = String::from_utf8_lossy(name.bytes().unwrap_or_default());
    OWN.iter().any(|own| name == *own || name.starts_with(&format!("{own}|")))
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for protocol in [2, 3] {
        let name = |what| format!("command_info::equals_{what}_under_resp{protocol}");
        trials.extend([
            redis::required_by(trial(name("redis"), move || compare(protocol, false))),
            redis::modules_required_by(trial(name("redis_modules"), move || {
                compare(protocol, true)
            })),
        ]);
    }
    trials
}

/// Compares either the commands of the modules, or all the others.
fn compare(protocol: u8, of_modules: bool) -> Result<()> {
    let rutile = Backend::Embedded.start(Time::System, &[])?;
    let options = if of_modules { redis::module_options() } else { Vec::new() };
    let redis = Backend::Redis.start(Time::System, &options)?;
    let (mut rutile, mut redis) = (rutile.connect(0)?, redis.connect(0)?);
    for client in [&mut rutile, &mut redis] {
        client.run(&format!("HELLO {protocol}"))?;
    }
    let names = rutile.run("COMMAND LIST")?;
    let names = names.items()?;
    ensure!(names.contains(&Reply::bulk("command|list")), "COMMAND LIST omits itself");

    let mut differences = Vec::new();
    for own in OWN {
        ensure!(names.contains(&Reply::bulk(own)), "COMMAND LIST omits {own}");
        ensure!(describe(&mut redis, own).is_err(), "Redis has {own}");
    }
    let vector_sets = redis.run("COMMAND LIST FILTERBY MODULE vectorset")?;
    for name in redis.run("COMMAND LIST")?.items()? {
        let may_lack = is_of_a_module(name) != of_modules
            || vector_sets.items()?.contains(name)
            || LACKING.split(' ').any(|it| *name == Reply::bulk(it));
        ensure!(may_lack || names.contains(name), "Rutile lacks {name}");
    }
    for name in names.iter().filter(|name| !is_own(name) && is_of_a_module(name) == of_modules) {
        let name = str::from_utf8(name.bytes()?)?;
        let (ours, mut theirs) = (describe(&mut rutile, name)?, describe(&mut redis, name)?);
        // These also take REPLACE.
        if matches!(name, "replicaof" | "slaveof") {
            ensure!(theirs[1] == Reply::Integer(3));
            theirs[1] = Reply::Integer(-3);
        }
        if let [.., specifications, subcommands] = &mut theirs[..] {
            drop_notes(specifications);
            if let Reply::Array(subcommands) = subcommands {
                subcommands.retain(|subcommand| names.contains(subcommand));
            }
        }
        for ((field, ours), theirs) in FIELDS.iter().zip(ours).zip(theirs) {
            if ours != theirs && !is_stricter(name, field) {
                differences.push(format!("{name}, {field}:\nRutile:\n{ours}\nRedis:\n{theirs}"));
            }
        }
    }
    ensure!(differences.is_empty(), "{}", differences.join("\n\n"));
    Ok(())
}

/// The fields of one command. Subcommands, which get their own turn, are cut to sorted names.
fn describe(client: &mut Client, name: &str) -> Result<Vec<Reply>> {
    let reply = client.run(&format!("COMMAND INFO {name}"))?;
    let mut fields = match reply.items()? {
        [Reply::Array(fields)] if fields.len() == FIELDS.len() => fields.clone(),
        _ => bail!("COMMAND INFO {name} gave {reply}"),
    };
    // Where a command comes from is not a matter of its behaviour.
    if let Reply::Array(flags) | Reply::Set(flags) = &mut fields[2] {
        flags.retain(|flag| !flag.is_status("module"));
    }
    if let Some(Reply::Array(subcommands)) = fields.last_mut() {
        for subcommand in subcommands.iter_mut() {
            *subcommand = subcommand.items()?.first().cloned().unwrap_or(Reply::Nil);
        }
        subcommands.retain(|name| !is_own(name));
        subcommands.sort();
    }
    Ok(fields)
}

/// Removes Redis's prose, which Rutile does not repeat. It comes first in a specification.
fn drop_notes(specifications: &mut Reply) {
    let (Reply::Array(specifications) | Reply::Set(specifications)) = specifications else {
        return;
    };
    let notes = Reply::bulk("notes");
    for specification in specifications {
        match specification {
            Reply::Map(pairs) => pairs.retain(|(name, _)| *name != notes),
            Reply::Array(items) if items.first() == Some(&notes) => drop(items.drain(..2)),
            _ => {}
        }
    }
}
