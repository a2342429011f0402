//! A database in memory with a value of every type and form, on which commands run in a transaction
//! that is never committed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use rutile_commands::{
    AnyServer, Call, Context, Error, Handler, Intake, Request, Session, SharedCommandState,
};
use rutile_data::{Layout, Txn};
use rutile_kv::{Key, Record, Snapshot};
use rutile_resp::{Protocol, Reply};
use rutiledb::Config;

/// Ends what would take more than about 20 ms, as a shared worker does.
const BUDGET: u64 = 20_000;

pub const KEYS: &[&str] = &[
    "text",
    "chunks",
    "bloom",
    "long-bloom",
    "list",
    "long-list",
    "set",
    "long-set",
    "hash",
    "long-hash",
    "zset",
    "long-zset",
    "stream",
    "array",
    "long-array",
    "json",
    "long-json",
];

static SERVER: LazyLock<(Arc<SharedCommandState>, Box<AnyServer>)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let folder = folder.path().to_string_lossy();
    let options =
        ["--dir", &folder, "--script-memory-limit", "64mb", "--script-time-limit", "1000"];
    let config = Config::from_args(options).expect("good options");
    rutiledb::detached(config).expect("a new store")
});

/// A new store has only its format record, to which a type such as the array adds its feature.
fn empty_store() -> BTreeMap<Key, Bytes> {
    let format = [&b"rutile\x02\x0bsiphash-1-3"[..], &[0; 16]].concat();
    BTreeMap::from([(Key::from_slice(b"F"), format.into())])
}

static FILLED: LazyLock<BTreeMap<Key, Bytes>> = LazyLock::new(|| {
    let each = |count: usize, word: &dyn Fn(usize) -> String| {
        Vec::from_iter((0..count).map(word)).join(" ")
    };
    let long = "x".repeat(600);
    let mut lines = vec!["SET text 12 EX 100".to_owned(), "SETRANGE chunks 20000 end".into()];
    for (prefix, count, last) in [("", 3, "last"), ("long-", 40, &long[..])] {
        let members = each(count, &|n| format!("{n} {n:050}"));
        lines.extend(
            ["RPUSH @list", "SADD @set", "HSET @hash", "ZADD @zset"]
                .map(|head| format!("{} {members} 99 {last}", head.replace('@', prefix))),
        );
        lines.push(format!("HEXPIRE {prefix}hash 100 FIELDS 2 1 99"));
    }
    lines.push("BF.INSERT bloom CAPACITY 2 ITEMS a b c".into());
    lines.push("BF.INSERT long-bloom CAPACITY 2000 ITEMS a b c".into());
    lines.extend((1..=210).map(|n| format!("XADD stream {n}-1 f v")));
    lines.extend(
        ["XGROUP CREATE stream group 0", "XREADGROUP GROUP group ann COUNT 70 STREAMS stream >"]
            .map(String::from),
    );
    lines.push("ARMSET array 0 a 2 1.5 99 last".into());
    lines.push(format!("ARSET long-array 0 {} {long}", each(60, &|n| format!("{n:050}"))));
    let document = r#"{"a":[1,2.5,"x",{"a":null,"b":[0.5,1.5]}],"b":true,"c":"text","d":7}"#;
    let fields = each(60, &|n| format!(r#""{n}":"{n:050}","#)).replace(' ', "");
    lines.push(format!("JSON.SET json $ {document}"));
    lines.push(format!(
        r#"JSON.SET long-json $ {{{fields}"a":[{}1],"c":"{long}{long}"}}"#,
        format!("{document},").repeat(40)
    ));
    let empty = empty_store();
    let snapshot = Memory { records: &empty, damage: RefCell::default() };
    let mut database = Database::over(&snapshot).expect("an empty database");
    lines.iter().for_each(|line| {
        assert!(database.line(line).is_some_and(|it| !matches!(it, Reply::Error(_))), "{line}")
    });
    let batch = database.txn.finish().ok().flatten().expect("a batch");
    batch.writes.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
});

/// One change to a record: where, and how.
#[derive(Clone, Copy)]
pub struct Patch {
    /// Records are counted in the order in which they are first read.
    pub record: u8,
    pub offset: u16,
    pub kind: u8,
    pub byte: u8,
}

#[derive(Default)]
struct Damage {
    patches: Vec<Patch>,
    read: BTreeMap<Key, Option<Bytes>>,
}

pub struct Memory<'a> {
    records: &'a BTreeMap<Key, Bytes>,
    damage: RefCell<Damage>,
}

impl Memory<'static> {
    pub fn filled(patches: Vec<Patch>) -> Self {
        Memory { records: &FILLED, damage: Damage { patches, ..Damage::default() }.into() }
    }
}

impl Memory<'_> {
    fn patched(&self, key: &Key, value: &Bytes) -> Option<Bytes> {
        let Damage { patches, read } = &mut *self.damage.borrow_mut();
        if patches.is_empty() {
            return Some(value.clone());
        }
        let number = read.len();
        let patch = || {
            let mut value = value.to_vec();
            for patch in patches.iter().filter(|patch| usize::from(patch.record) == number) {
                let at = usize::from(patch.offset).checked_rem(value.len())?;
                match patch.kind % 4 {
                    0 => value[at] = patch.byte,
                    1 => value.truncate(at),
                    2 => value.insert(at, patch.byte),
                    // A number near the largest.
                    _ => drop(value.splice(
                        at..=at,
                        [patch.byte | 0x80].into_iter().chain([0xff; 8]).chain([1]),
                    )),
                }
            }
            (!value.is_empty()).then(|| value.into())
        };
        read.entry(key.clone()).or_insert_with(patch).clone()
    }
}

impl Snapshot for Memory<'_> {
    fn now_ms(&self) -> u64 {
        1_000_000
    }

    fn get(&self, key: &[u8]) -> rutile_kv::Result<Option<Bytes>> {
        Ok(self.records.get_key_value(key).and_then(|(key, value)| self.patched(key, value)))
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> rutile_kv::Result<Vec<Record>> {
        let records =
            self.records.range(Key::from_slice(start)..).take_while(|(key, _)| key[..] < *end);
        Ok(records
            .filter_map(|(key, value)| Some((key.clone(), self.patched(key, value)?)))
            .take(limit)
            .collect())
    }
}

pub struct Database<'a> {
    pub txn: Txn<'a>,
    session: Session,
    is_patched: bool,
}

impl<'a> Database<'a> {
    pub fn over(snapshot: &'a Memory) -> Option<Self> {
        let txn = Txn::new(snapshot, Layout::new(&[0; 16]), Some(0)).ok()?;
        Some(Self {
            txn,
            session: Session::new(1),
            is_patched: !snapshot.damage.borrow().patches.is_empty(),
        })
    }

    pub fn line(&mut self, line: &str) -> Option<Reply> {
        self.run(line.split(' ').map(|word| Bytes::copy_from_slice(word.as_bytes())).collect())
    }

    /// Runs a command, if it is one that only works on the data. `None` if it had no reply.
    pub fn run(&mut self, words: Vec<Bytes>) -> Option<Reply> {
        let Self { txn, session, is_patched } = self;
        let (shared, server) = &*SERVER;
        let context = Context { settings: &shared.settings.load(), shared, server: &**server };
        let Request::Call(call) = Intake::default().take_in(words, session, context) else {
            return None;
        };
        let is_data = matches!(call.command.handler, Handler::Read(_) | Handler::Write(_));
        if !is_data
            || call.command.flags.contains(rutile_commands::Flags::ADMIN)
            || call.command.name == "migrate"
        {
            return None;
        }
        txn.savepoint();
        txn.set_budget(Some(BUDGET));
        let result = call.run(&mut Call { txn, session, context });
        txn.set_budget(None);
        let reply = match result {
            Ok(reply) => reply,
            Err(Error::Reply(text)) => Reply::Error(text),
            Err(error) => {
                let is_damage = matches!(error, Error::Txn(rutile_data::Error::Corrupt(_)));
                assert!(!is_damage || *is_patched, "{error:?}");
                txn.roll_back();
                return None;
            }
        };
        if reply.weight() < 1 << 20 {
            reply.encode(Protocol::Resp3, &mut Vec::new());
        }
        Some(reply)
    }

    /// Commits to a copy of the records, in which `rutile check` must find nothing wrong.
    pub fn assert_sound(self, before: &Memory) {
        let Some(batch) = self.txn.finish().expect("a batch") else { return };
        let mut records = before.records.clone();
        for (key, value) in batch.writes {
            match value {
                Some(value) => records.insert(key, value),
                None => records.remove(&key),
            };
        }
        let after = Memory { records: &records, damage: RefCell::default() };
        let mut txn = Database::over(&after).expect("a catalog").txn;
        let report = rutile_data::audit::check(&mut txn, &mut |_| true).expect("a report");
        assert_eq!(report.problems, [""; 0]);
    }
}

/// Runs `work` on an empty database, which must be sound afterwards.
pub fn on_empty(work: impl FnOnce(&mut Database)) {
    let empty = empty_store();
    let snapshot = Memory { records: &empty, damage: RefCell::default() };
    let mut database = Database::over(&snapshot).expect("an empty database");
    work(&mut database);
    database.assert_sound(&snapshot);
}
