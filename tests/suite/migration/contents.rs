//! Filling a database with every kind of value, and reading all of it back for comparison.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use crate::support::client::{Client, Command, words};
use crate::support::reply::Reply;
use crate::support::text;

pub type Contents = BTreeMap<(usize, Vec<u8>), Vec<Reply>>;

/// The fields of XINFO that follow from how Redis has laid a stream out.
pub const LAYOUT: &[&str] = &["radix-tree-keys", "radix-tree-nodes"];
/// Those too that each server takes from its own clock as it runs a command.
pub const LOCAL: &[&str] = &["radix-tree-keys", "radix-tree-nodes", "seen-time", "active-time"];

pub fn run_all(client: &mut Client, commands: &[Command]) -> Result<()> {
    for (command, reply) in commands.iter().zip(client.pipeline(commands)?) {
        ensure!(!reply.is_error(), "{}: {reply}", text::command(command));
    }
    Ok(())
}

/// Collections on both sides of every limit of Redis's encodings and of Rutile's, with long names
/// and members, expiry times and consumer groups.
pub fn populate(client: &mut Client) -> Result<()> {
    let (mut lines, long) = (vec!["SELECT 2".to_owned()], "long".repeat(5000));
    let each =
        |count: i64, word: &dyn Fn(i64) -> String| Vec::from_iter((0..count).map(word)).join(" ");
    for size in [1, 100, 3000] {
        lines.extend([
            format!("RPUSH list{size} {}", each(size, &|n| format!("e{n} {}", (n - 50).pow(5)))),
            format!("SADD numbers{size} {}", each(size, &|n| (n - 50).pow(5).to_string())),
            format!("SADD set{size} {}", each(size, &|n| format!("m{n}"))),
            format!("ZADD zset{size} {}", each(size, &|n| format!("{}.25 m{n}", n * 7 % 90 - 40))),
            format!("HSET hash{size} {}", each(size, &|n| format!("f{n} {n}"))),
            format!("COPY hash{size} expiring{size}"),
            format!("HPEXPIREAT expiring{size} 8000000000123 FIELDS 2 f0 f77"),
            format!("HPEXPIREAT expiring{size} 7000000000000 FIELDS 1 f5"),
            format!("PEXPIREAT zset{size} 8000000000456"),
        ]);
        lines.extend(
            (1..=size).map(|n| format!("XADD stream{size} {}-{n} f{} v{n} g 7", n / 3, n % 9 / 8)),
        );
        lines.extend([
            format!("XGROUP CREATE stream{size} busy 0"),
            format!("XGROUP CREATE stream{size} idle $"),
            format!("XGROUP CREATECONSUMER stream{size} idle nobody"),
            format!("XREADGROUP GROUP busy ann COUNT {} STREAMS stream{size} >", size / 2),
            format!("XREADGROUP GROUP busy bob COUNT 7 STREAMS stream{size} >"),
            format!("XCLAIM stream{size} busy bob 0 1-3 1-5"),
            format!("XACK stream{size} busy 1-4"),
            format!("XDEL stream{size} 2-6"),
        ]);
    }
    lines.extend([
        format!("SET {long} {long} PXAT 8000000000789"),
        format!("RPUSH list3000 {long}"),
        format!("SADD set3000 {long}"),
        format!("ZADD zset3000 -0 {long} inf top -inf bottom"),
        format!("HSET hash3000 {long} {long}"),
        format!("XADD stream3000 * {long} {long}"),
        "XGROUP CREATE empty group $ MKSTREAM".into(),
        "SETRANGE sparse 5000000 end".into(),
        "MSET number -70000 padded 007 nothing ".into(),
        "SELECT 0".into(),
    ]);
    run_all(client, &Vec::from_iter(lines.iter().map(|line| words(line))))
}

/// Adds to what `populate` has made the state of streams that Redis 7.4 lacks.
pub fn populate_newer(client: &mut Client) -> Result<()> {
    let long = "long".repeat(5000);
    let many = Vec::from_iter((300..1400).rev().map(|n| format!("{}-{n}", n / 3))).join(" ");
    let lines = [
        "SELECT 2",
        "XNACK stream100 busy FATAL IDS 3 3-9 2-6 0-1",
        &format!("XNACK stream3000 busy SILENT IDS 1100 {many}"),
        "XADD orders 9000000000000-0 a 1",
        "XCFGSET orders IDMP-DURATION 900 IDMP-MAXSIZE 7",
        "XADD orders IDMP ann 1 * a 1",
        "XADD orders IDMPAUTO ann * a 1 b 2",
        "XADD orders IDMP ann 1 * a 1",
        &format!("XADD orders IDMP {long} {long} * a 1"),
        "SELECT 0",
    ];
    run_all(client, &lines.map(words))
}

/// Arrays, which only Redis 8.8 and later have: dense, sparse and wrapped around, with each kind of
/// element that Redis serializes in a way of its own.
pub fn populate_arrays(client: &mut Client) -> Result<()> {
    let numbers = Vec::from_iter((0..40_000).map(|n| n.to_string())).join(" ");
    let spread = Vec::from_iter((0..3000u64).map(|n| format!("{} {n}.5", n << 52))).join(" ");
    let lines = [
        "SELECT 2".to_owned(),
        format!("ARINSERT dense {numbers}"),
        format!("ARMSET spread {spread} 18446744073709551614 {}", "long".repeat(5000)),
        "ARSEEK spread 18446744073709551615".into(),
        "ARRING ring 3 a b c d".into(),
        "PEXPIREAT ring 8000000000321".into(),
        "ARSET kinds 5 -7 9223372036854775807 007 3.0 -0.0 0.1 0.30000000000000004 1e10  short longer-text".into(),
        "SELECT 0".into(),
    ];
    run_all(client, &lines.map(|line| words(&line)))
}

/// JSON documents and Bloom filters, small and large, which Redis has only with its modules.
pub fn populate_modules(client: &mut Client) -> Result<()> {
    let (mut lines, long) = (vec!["SELECT 2".to_owned()], "long".repeat(5000));
    for size in [1, 100, 3000] {
        let each = |word: fn(i64) -> String| Vec::from_iter((0..size).map(word));
        let list = each(|n| format!(r#"{{"id":{n},"tags":["é\n",null,true,{n}.1]}}"#)).join(",");
        let map = each(|n| format!(r#""f{n}":{}"#, (n - 50).pow(5))).join(",");
        let integers = each(|n| (n - 50).pow(3).to_string()).join(",");
        let halves = each(|n| format!("{}.5", n % 500)).join(",");
        let members =
            format!(r#""list":[{list}],"map":{{{map}}},"packed":[[{integers}],[{halves}]]"#);
        lines.extend([
            format!("JSON.SET json{size} $ {{{members}}}"),
            format!("JSON.DEL json{size} $.map.f0"),
            format!("BF.RESERVE bloom{size} 0.001 50 EXPANSION 4"),
            format!("BF.MADD bloom{size} {}", each(|n| format!("item{n}")).join(" ")),
        ]);
    }
    lines.extend([
        format!(r#"JSON.SET json3000 $.{long} "{long}""#),
        format!("JSON.SET deep $ {}{}", "[".repeat(127), "]".repeat(127)),
        "JSON.SET scalar $ 18446744073709551615".into(),
        "PEXPIREAT json100 8000000000654".into(),
        "BF.INSERT fixed CAPACITY 200000 ERROR 0.01 NONSCALING ITEMS a b c".into(),
        "SELECT 0".into(),
    ]);
    run_all(client, &Vec::from_iter(lines.iter().map(|line| words(line))))
}

/// Every key's type, expiry and value. `ignored` names fields of XINFO.
pub fn read(client: &mut Client, ignored: &[&str]) -> Result<Contents> {
    let mut contents = Contents::new();
    for db in (0..16).rev() {
        client.run(&format!("SELECT {db}"))?;
        for key in client.run("KEYS *")?.items()? {
            let key = key.bytes()?;
            contents.insert((db, key.to_vec()), read_key(client, key, ignored)?);
        }
    }
    Ok(contents)
}

fn read_key(client: &mut Client, key: &[u8], ignored: &[&str]) -> Result<Vec<Reply>> {
    let mut ask = |line: &str, more: Command| {
        let fill = |word: Vec<u8>| if word == b"@" { key.to_vec() } else { word };
        client.call(words(line).into_iter().map(fill).chain(more).collect())
    };
    let (kind, expiry) = (ask("TYPE @", vec![])?, ask("PEXPIRETIME @", vec![])?);
    let value = match kind.bytes()? {
        b"string" => vec![ask("GET @", vec![])?],
        b"list" => vec![ask("LRANGE @ 0 -1", vec![])?],
        b"array" => vec![ask("ARSCAN @ 0 18446744073709551614", vec![])?, ask("ARNEXT @", vec![])?],
        b"set" => vec![ask("SMEMBERS @", vec![])?.sorted(), ask("SCARD @", vec![])?],
        b"zset" => {
            let members = ask("ZRANGE @ 0 -1", vec![])?;
            let names = members.items()?.iter().map(|name| name.bytes().map(Vec::from));
            // Redis's own loading drops the sign of a zero in a small set.
            let unsigned = |score: &Reply| {
                if *score == Reply::bulk("-0") { Reply::bulk("0") } else { score.clone() }
            };
            let scores = ask("ZMSCORE @", names.collect::<Result<_>>()?)?;
            vec![Reply::Array(scores.items()?.iter().map(unsigned).collect()), members]
        }
        b"hash" => {
            let names = ask("HKEYS @", vec![])?.sorted();
            let words = names.items()?.iter().map(|name| name.bytes().map(Vec::from));
            let words: Command = words.collect::<Result<_>>()?;
            let expiries = ask(&format!("HPEXPIRETIME @ FIELDS {}", words.len()), words.clone())?;
            vec![names, ask("HMGET @", words)?, expiries, ask("HLEN @", vec![])?]
        }
        b"stream" => vec![without(ask("XINFO STREAM @ FULL COUNT 0", vec![])?, ignored)],
        b"ReJSON-RL" => vec![ask("JSON.GET @", vec![])?],
        b"MBbloom--" => {
            // Servers may cut the chunks differently.
            let (mut cursor, mut dump) = (0, Vec::new());
            while let [Reply::Integer(next @ 1..), chunk] =
                ask(&format!("BF.SCANDUMP @ {cursor}"), vec![])?.items()?
            {
                dump.extend_from_slice(chunk.bytes()?);
                cursor = *next;
            }
            vec![ask("BF.CARD @", vec![])?, Reply::Bulk(dump)]
        }
        _ => bail!("a key of type {kind}"),
    };
    ensure!(!value.iter().any(Reply::is_error), "{value:?}");
    Ok([vec![kind, expiry], value].concat())
}

fn without(reply: Reply, ignored: &[&str]) -> Reply {
    let Reply::Array(items) = reply else { return reply };
    let (mut items, mut kept) = (items.into_iter(), Vec::new());
    while let Some(item) = items.next() {
        match ignored.iter().any(|name| item == Reply::bulk(name)) {
            true => drop(items.next()),
            false => kept.push(without(item, ignored)),
        }
    }
    Reply::Array(kept)
}

pub fn compare(expected: &Contents, actual: &Contents) -> Result<()> {
    ensure!(!expected.is_empty(), "there is nothing to compare");
    for place in expected.keys().chain(actual.keys()) {
        if expected.get(place) == actual.get(place) {
            continue;
        }
        let [expected, actual] = [expected, actual]
            .map(|side| text::lines(&Reply::Array(side.get(place).cloned().unwrap_or_default())));
        let line = expected.iter().zip(&actual).take_while(|(a, b)| a == b).count();
        let [expected, actual] = [expected, actual].map(|lines| {
            Vec::from_iter(lines.into_iter().skip(line.saturating_sub(2)).take(5)).join("\n")
        });
        let key = text::command(std::slice::from_ref(&place.1));
        bail!("key {key} of database {} should be\n{expected}\nand is\n{actual}", place.0);
    }
    Ok(())
}
