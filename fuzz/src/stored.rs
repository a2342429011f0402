//! The parsers that commands reach: payloads, HyperLogLogs, Lua's codecs, records and arguments.

use bytes::Bytes;
use rutile_data::sweep::Sweeper;
use rutile_rdb::{FileReader, Item};
use rutile_resp::Reply;

use crate::database::{Database, KEYS, Memory, Patch, on_empty};
use crate::owned;

/// Commands for a key `@` of any type. Those of the other types are refused.
const USES: &[&str] = &[
    "DUMP @",
    "MEMORY USAGE @",
    "COPY @ copy",
    "SORT @ ALPHA",
    "GET @",
    "GETRANGE @ 5 -2",
    "APPEND @ x",
    "BITCOUNT @",
    "INCR @",
    "BF.MEXISTS @ a z",
    "BF.MADD @ x y z",
    "BF.DEBUG @",
    "BF.SCANDUMP @ 1",
    "BF.LOADCHUNK @ 9 12345678",
    "JSON.GET @ $..a $.7",
    "JSON.RESP @",
    "JSON.DEBUG MEMORY @ $.*",
    "JSON.ARRINDEX @ a [1]",
    "JSON.SET @ $.new [1]",
    "JSON.NUMINCRBY @ $..d 1",
    "JSON.STRAPPEND @ c \"x\"",
    "JSON.ARRINSERT @ a 2 null",
    "JSON.ARRPOP @ a 3",
    "JSON.MERGE @ $ {\"3\":null,\"b\":{\"c\":1}}",
    "JSON.ARRTRIM @ a 1 2",
    "JSON.DEL @ $['a','c','5']",
    "LRANGE @ 0 -1",
    "LINDEX @ 33",
    "LPOS @ 7 RANK -1",
    "LSET @ 2 x",
    "LINSERT @ BEFORE 7 x",
    "LREM @ 0 9",
    "RPUSH @ x",
    "LPOP @ 30",
    "LTRIM @ 3 -20",
    "ARGETRANGE @ 50 0",
    "ARSCAN @ 3 200 LIMIT 30",
    "ARGREP @ - + RE ^(0|[1-3]{2,})+\\d GLOB *7 NOCASE",
    "AROP @ 0 99 SUM",
    "ARINFO @ FULL",
    "ARMSET @ 50 x 5000 y",
    "ARDELRANGE @ 4 9 90 9000",
    "ARINSERT @ x",
    "ARLASTITEMS @ 9",
    "ARRING @ 20 x",
    "SMEMBERS @",
    "SSCAN @ 0",
    "SRANDMEMBER @ -3",
    "SADD @ x",
    "SREM @ 1 2",
    "SPOP @ 2",
    "SINTERSTORE copy @ set",
    "HGETALL @",
    "HSCAN @ 0",
    "HRANDFIELD @ 2",
    "HSET @ 1 x y z",
    "HINCRBY @ 2 1",
    "HPEXPIRE @ 0 FIELDS 1 0",
    "HPERSIST @ FIELDS 1 99",
    "HDEL @ 2 99",
    "ZRANGE @ 0 -1 WITHSCORES",
    "ZRANGE @ 30 2 BYSCORE REV LIMIT 1 5",
    "ZCOUNT @ 1 20",
    "ZLEXCOUNT @ [0 +",
    "ZRANK @ last",
    "ZSCAN @ 0",
    "ZRANDMEMBER @ 3",
    "ZADD @ 5 x",
    "ZPOPMAX @ 3",
    "ZREMRANGEBYRANK @ 1 25",
    "ZUNIONSTORE copy 2 @ set",
    "GEOSEARCH @ FROMLONLAT 0 0 BYRADIUS 9999 km",
    "XINFO STREAM @ FULL",
    "XINFO GROUPS @",
    "XINFO CONSUMERS @ group",
    "XREVRANGE @ + - COUNT 5",
    "XPENDING @ group",
    "XPENDING @ group - + 5 ann",
    "XADD @ * f v",
    "XREADGROUP GROUP group bob COUNT 2 STREAMS @ >",
    "XAUTOCLAIM @ group bob 0 0 COUNT 3",
    "XACK @ group 5-1",
    "XDEL @ 105-1",
    "XTRIM @ MAXLEN ~ 50",
    "XTRIM @ MINID 150",
    "XGROUP DELCONSUMER @ group ann",
    "XGROUP DESTROY @ group",
    "WATCH @",
    "PEXPIRE @ 5",
    "RENAME @ other",
    "DBSIZE",
    "SCAN 0",
    "DEL other",
    "FLUSHALL",
];

fn use_key(database: &mut Database, key: &str) {
    USES.iter().for_each(|line| drop(database.line(&line.replace('@', key))));
}

fn with_last(database: &mut Database, line: &str, last: &[u8]) -> Option<Reply> {
    let words = line.split(' ').map(str::as_bytes).chain([last]);
    database.run(words.map(Bytes::copy_from_slice).collect())
}

fn bulk(reply: Option<Reply>) -> Vec<u8> {
    let Some(Reply::Bulk(bytes)) = reply else { panic!("no string: {reply:?}") };
    bytes.into()
}

/// The input is a file, or else a payload without its checksum. What RESTORE takes must be sound.
pub fn rdb(input: &[u8]) {
    if let Ok(mut file) = FileReader::open(input) {
        while let Ok(Some(item)) = file.item() {
            if matches!(item, Item::Key(_))
                && file.value(|_| Ok::<_, rutile_rdb::Error>(())).is_err()
            {
                break;
            }
        }
        return;
    }
    let checksum = crc::Crc::<u64>::new(&crc::CRC_64_REDIS).checksum(input);
    let payload = [input, &checksum.to_le_bytes()].concat();
    for uses_it in [false, true] {
        on_empty(|database| {
            with_last(database, "FUNCTION RESTORE", &payload);
            if with_last(database, "RESTORE key 0", &payload) == Some(Reply::OK) && uses_it {
                use_key(database, "key");
            }
        });
    }
}

pub fn rdb_seeds() -> Vec<Vec<u8>> {
    let files = ["redis-6.2.6", "redis-8.8.0", "redis-8.8.0-json", "valkey-9.1.0"].map(|name| {
        std::fs::read(format!("{}/../tests/rdb/{name}.rdb", env!("CARGO_MANIFEST_DIR")))
            .expect("the test files")
    });
    let (snapshot, mut seeds) = (Memory::filled(Vec::new()), files.to_vec());
    let mut database = Database::over(&snapshot).expect("a catalog");
    for key in KEYS.iter().filter(|key| **key != "chunks") {
        let payload = bulk(database.line(&format!("DUMP {key}")));
        seeds.push(payload[..payload.len() - 8].into());
    }
    // The files' values are in the packed encodings, which Rutile does not write.
    for file in files {
        let mut reader = FileReader::open(&file[..]).expect("a good file");
        while let (start, Ok(Some(item))) = (reader.offset() as usize, reader.item()) {
            let (Item::Key(key), value) = (item, reader.offset() as usize) else { continue };
            reader.value(|_| Ok::<_, rutile_rdb::Error>(())).expect("a good value");
            let tag = file[value.saturating_sub(key.name.len() + 2).max(start)];
            seeds.push([&[tag], &file[value..reader.offset() as usize], &[12, 0]].concat());
        }
    }
    seeds
}

pub fn hyperloglog(input: &[u8]) {
    on_empty(|database| {
        with_last(database, "SET key", input);
        for line in [
            "PFCOUNT key",
            "PFADD other a b",
            "PFCOUNT key other",
            "PFMERGE other key",
            "PFADD key a b c d e f g h",
            "PFCOUNT key",
            "PFMERGE key other",
        ] {
            database.line(line);
        }
    });
}

pub fn hyperloglog_seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    on_empty(|database| {
        for count in [0, 5, 200, 3000] {
            database.line(&format!(
                "PFADD key{}",
                String::from_iter((0..count).map(|n| format!(" {n}")))
            ));
            seeds.push(bulk(database.line("GET key")));
        }
    });
    seeds
}

/// The input is a path. Commands must agree on how many values it matches, and leave the data sound.
pub fn json_path(input: &[u8]) {
    let snapshot = Memory::filled(Vec::new());
    let mut database = Database::over(&snapshot).expect("a catalog");
    for key in ["json", "long-json"] {
        let counts = ["TYPE", "ARRLEN", "RESP"].map(|command| {
            match with_last(&mut database, &format!("JSON.{command} {key}"), input) {
                Some(Reply::Array(matches)) if input.starts_with(b"$.") => Some(matches.len()),
                _ => None,
            }
        });
        let mut counts = counts.into_iter().flatten().filter(|_| str::from_utf8(input).is_ok());
        let first = counts.next();
        assert!(counts.all(|count| Some(count) == first));
        for (command, value) in
            [("ARRINSERT", "0 1"), ("MERGE", "{\"a\":[]}"), ("SET", "[0]"), ("DEL", "")]
        {
            let head =
                [format!("JSON.{command}").into(), key.into(), Bytes::copy_from_slice(input)];
            database
                .run(head.into_iter().chain(value.split_whitespace().map(Bytes::from)).collect());
        }
    }
    database.assert_sound(&snapshot);
}

pub fn json_path_seeds() -> Vec<Vec<u8>> {
    owned(&[
        b"a[3].b[-1]",
        b"$..a[0,2,-1]..*",
        b"$.a[1:30:2]['a',\"b\\\\\"].*",
        b"$.a[?(@.d >= 6.5 && (@.b == true || $.c != 'x') && @.a[?@ == null])].c",
        b"$..[?@.c =~ \"(?i)^t[a-z]{2,}$\" || @.a == $.a[0].a]",
    ])
}

/// The input is a byte that picks the script, its first argument, a line feed and its second.
pub fn codecs(input: &[u8]) {
    const SCRIPTS: &[&str] = &[
        "local value = cjson.decode(ARGV[1]) return {cjson.encode(value), cmsgpack.pack(value), value}",
        "local values = {cmsgpack.unpack(ARGV[1] .. ARGV[2])} return {cmsgpack.pack(unpack(values)), cjson.encode(values)}",
        "return {cmsgpack.unpack_limit(ARGV[2], tonumber(ARGV[1]), #ARGV[1] - 1)}",
        "pcall(struct.size, ARGV[1]) return struct.pack(ARGV[1], struct.unpack(ARGV[1], ARGV[2]))",
        "for _ in ARGV[2]:gmatch(ARGV[1]) do end return {{ARGV[2]:find(ARGV[1])}, ARGV[2]:gsub(ARGV[1], '%1' .. ARGV[2])}",
    ];
    let Some((choice, rest)) = input.split_first() else { return };
    let head = ["EVAL", SCRIPTS[usize::from(*choice) % SCRIPTS.len()], "0"].map(str::as_bytes);
    let words = head.into_iter().chain(rest.splitn(2, |byte| *byte == b'\n')).chain([&b""[..]]);
    on_empty(|database| drop(database.run(words.map(Bytes::copy_from_slice).collect())));
}

pub fn codecs_seeds() -> Vec<Vec<u8>> {
    owned(&[
        b"\0{\"a\":[1,-2.5e3,true,null,\"\\u00e9\\ud83d\\ude00\\n\"],\"b\":{}}",
        b"\x01\x93\x01\xa1a\x81\xc3\xcb\x3f\xf0\0\0\0\0\0\0\xd1\xff\x00\xdc\0\x01\xc0",
        b"\x022\n\x01\x02\x03",
        b"\x03>!4bBhHi3I8fdc2sBc0x\n0123456789012345678901234567890123456789\0\x02abc",
        b"\x04^(%a+)[%d-]-%b()%f[%w]().?%1$\nab1(x)cab",
    ])
}

/// The input picks a key and the first command, and then damages the records that are read.
pub fn records(input: &[u8]) {
    let [key, first, patches @ ..] = input else { return };
    let patch = |&[record, high, low, kind, byte]: &[u8; 5]| Patch {
        record,
        offset: u16::from_be_bytes([high, low]),
        kind,
        byte,
    };
    let snapshot = Memory::filled(patches.as_chunks().0.iter().take(8).map(patch).collect());
    let Some(mut database) = Database::over(&snapshot) else { return };
    let key = KEYS[usize::from(*key) % KEYS.len()];
    match USES.get(usize::from(*first) % (USES.len() + 1)) {
        Some(line) => drop(database.line(&line.replace('@', key))),
        None => drop(rutile_data::audit::check(&mut database.txn, &mut |_| true)),
    }
    use_key(&mut database, key);
    if let Ok((chores, _)) = Sweeper::default().look(&mut database.txn) {
        let _damage_is_an_error = chores.run(&mut database.txn);
    }
    let _damage_is_an_error = database.txn.finish();
}

pub fn records_seeds() -> Vec<Vec<u8>> {
    (0..KEYS.len() as u8)
        .flat_map(|key| [2, 3].map(|record| vec![key, 0, record, 0, 9, 0, 1]))
        .collect()
}

/// The input is inline commands. Whatever they do, the data must stay sound.
pub fn commands(input: &[u8]) {
    let snapshot = Memory::filled(Vec::new());
    let mut database = Database::over(&snapshot).expect("a catalog");
    for words in input.split(|byte| *byte == b'\n').take(8).filter_map(rutile_resp::split_line) {
        database.run(words);
    }
    database.assert_sound(&snapshot);
}

/// A use of each key, and each command with its syntax for arguments.
pub fn commands_seeds() -> Vec<Vec<u8>> {
    let fitting = |line: &str| match &line[..1] {
        "A" if line.starts_with("AR") => "long-array",
        "J" => "long-json",
        "L" | "R" => "long-list",
        "S" => "long-set",
        "H" => "long-hash",
        "Z" => "long-zset",
        "X" => "stream",
        _ => "chunks",
    };
    let spelled = rutile_commands::numbered_commands().iter().map(|command| {
        let name = command.name.replace('|', " ").to_uppercase();
        let words = command
            .syntax
            .split([' ', '[', ']', '<', '>', '(', ')', '|', '.'])
            .filter(|word| !word.is_empty());
        let value = |word| match word {
            "key" | "source" | "destination" => "@",
            word if word == str::to_uppercase(word) => word,
            _ => "1",
        };
        format!("{name} {}", Vec::from_iter(words.map(value)).join(" "))
    });
    let lines = USES.iter().map(|line| line.to_string()).chain(spelled);
    lines.map(|line| line.replace('@', fitting(&line)).into()).collect()
}
