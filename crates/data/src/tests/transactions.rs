//! What a transaction asks of the store as it begins, and what it hands over as it ends.

use std::cell::RefCell;
use std::sync::Arc;

use bytes::Bytes;
use rutile_kv::memory::Fault;
use rutile_kv::{Key, Record, Snapshot, Store};

use super::{Bench, set};
use crate::encoding::layout;
use crate::transfer::{Import, ImportOptions, Scope};
use crate::*;

/// Logs the tags of the records that each call asks for.
struct Spy<'s> {
    inner: Box<dyn Snapshot + 's>,
    is_remote: bool,
    calls: RefCell<Vec<String>>,
}

impl Snapshot for Spy<'_> {
    fn now_ms(&self) -> u64 {
        self.inner.now_ms()
    }

    fn version(&self) -> Option<u64> {
        self.inner.version().filter(|_| !self.is_remote)
    }

    fn round_trip_micros(&self) -> u64 {
        self.is_remote.into()
    }

    fn get(&self, key: &[u8]) -> rutile_kv::Result<Option<Bytes>> {
        Ok(self.get_many(&[key.into()])?.remove(0))
    }

    fn get_many(&self, keys: &[Key]) -> rutile_kv::Result<Vec<Option<Bytes>>> {
        let tags = keys.iter().map(|key| char::from(layout::tag_of(key).unwrap()));
        self.calls.borrow_mut().push(tags.collect());
        self.inner.get_many(keys)
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> rutile_kv::Result<Vec<Record>> {
        self.inner.scan(start, end, limit)
    }
}

/// Whether the key `k` exists, and the calls that it took a writer to find out.
fn look_up(bench: &Bench, caches: &Arc<Caches>, is_remote: bool) -> (bool, String) {
    let spy = Spy { inner: bench.store.snapshot().unwrap(), is_remote, calls: RefCell::default() };
    let name = Bytes::from("k");
    let expected = [(0, &name)].into_iter().inspect(|_| assert!(is_remote));
    let mut txn = Txn::with_caches(&spy, bench.layout, Some(0), caches, expected).unwrap();
    let exists = Entry::open(&mut txn, 0, &name).unwrap().exists();
    assert_eq!(caches.meta_key(&bench.layout, 0, &name), txn.meta_key(0, &name).unwrap());
    (exists, spy.calls.take().join(" "))
}

#[test]
fn the_catalog_is_read_once_for_each_version() {
    let (bench, caches) = (Bench::new(), Arc::default());
    bench.run(|txn| set(txn, "k", None));
    assert_eq!(look_up(&bench, &caches, false), (true, "C S M".into()));
    assert_eq!(look_up(&bench, &caches, false), (true, "S M".into()));
    bench.run(|txn| set(txn, "other", None));
    assert_eq!(look_up(&bench, &caches, false), (true, "C S M".into()));
    assert_eq!(look_up(&bench, &caches, false), (true, "S M".into()));
    bench.run(|txn| keyspace::flush(txn, None));
    assert_eq!(look_up(&bench, &caches, false), (false, "C S M".into()));
}

#[test]
fn a_commit_adds_one_record_to_those_of_its_keys() {
    type Work = fn(&mut Txn) -> Result<()>;
    let cases: [(Work, &str, &str); 4] = [
        (|txn| set(txn, "a", None), "CSM", "MS"),
        (|txn| set(txn, "a", None), "CSM", "MS"),
        (|txn| set(txn, "b", Some(u64::MAX >> 1)), "CSM", "EMS"),
        (|txn| ["c", "d", "e"].iter().try_for_each(|it| set(txn, it, None)), "CSMMM", "MMMS"),
    ];
    let bench = Bench::new();
    bench.run(|txn| set(txn, "first", None));
    for (work, reads, writes) in cases {
        let inner = bench.store.snapshot().unwrap();
        let spy = Spy { inner, is_remote: false, calls: RefCell::default() };
        let mut txn = Txn::new(&spy, bench.layout, Some(0)).unwrap();
        work(&mut txn).unwrap();
        let batch = txn.finish().unwrap().unwrap();
        let written = batch.writes.iter().map(|(key, _)| char::from(layout::tag_of(key).unwrap()));
        assert_eq!((&*spy.calls.take().concat(), &*written.collect::<String>()), (reads, writes));
        bench.store.begin(&[]).unwrap().commit(batch).unwrap();
    }
}

#[test]
fn expected_keys_come_with_the_catalog_unless_their_database_has_moved() {
    let (bench, caches) = (Bench::new(), Arc::default());
    bench.run(|txn| set(txn, "k", None));
    assert_eq!(look_up(&bench, &caches, true), (true, "CMS".into()));
    bench.run(|txn| keyspace::flush(txn, None));
    assert_eq!(look_up(&bench, &caches, true), (false, "CMS M".into()));
    assert_eq!(look_up(&bench, &caches, true), (false, "CMS".into()));
}

#[test]
fn the_writer_locks_cover_every_writer_that_has_been_seen() {
    let (bench, caches) = (Bench::new(), Arc::default());
    for number in [counters_number(257, 3), counters_number(0, 5)] {
        bench.prepare(number, |txn| set(txn, "k", None)).1().unwrap();
    }
    look_up(&bench, &caches, false);
    let expected = [
        layout::writer_lock(5),
        layout::writer_lock(67),
        layout::CATALOG.into(),
        layout::counters(5),
        layout::counters(67),
    ];
    assert_eq!(caches.locks_against_all_writers(), expected);
}

#[test]
fn only_large_objects_that_the_transaction_has_made_are_unreachable() {
    let bench = Bench::new();
    let add = |txn: &mut Txn, name: &'static str, members: std::ops::Range<u32>| {
        let mut set = Set::open(txn, 0, &name.into())?;
        set.add(txn, &Vec::from_iter(members.map(|n| Bytes::from(n.to_string()))))?;
        set.save(txn)
    };
    bench.run(|txn| add(txn, "old", 0..1000));
    let snapshot = bench.store.snapshot().unwrap();
    let mut txn = Txn::new(&*snapshot, bench.layout, Some(0)).unwrap();
    for (name, members) in [("old", 1000..3000), ("few", 0..1023), ("many", 0..1024)] {
        add(&mut txn, name, members).unwrap();
    }
    for (name, bytes) in [("short", 1000 << 10), ("long", 1 << 20)] {
        Str::open(&mut txn, 0, &name.into()).unwrap().write(&mut txn, 0, &vec![1; bytes]).unwrap();
    }
    let expected = ["many", "long"].map(|name| {
        let entry = Entry::open(&mut txn, 0, &name.into()).unwrap();
        layout::object(entry.value().unwrap().object.unwrap().id)
    });
    let batch = txn.finish().unwrap().unwrap();
    assert_eq!((batch.conflict_exempt_tag, &batch.unreachable[..]), (Some(b'O'), &expected[..]));
}

#[test]
fn stored_bytes_scale_with_the_members() {
    Bench::new().run(|txn| {
        let mut list = List::open(txn, 0, &"list".into())?;
        list.push(txn, End::Right, &vec![Bytes::from(vec![b'x'; 100]); 500])?;
        list.save(txn)?;
        Str::open(txn, 0, &"string".into())?.write(txn, 0, &[1; 10_000])?;
        for (name, object_bytes) in [("list", 500 * (100 + 16)), ("string", 10_000)] {
            let entry = Entry::open(txn, 0, &name.into())?;
            let (own_bytes, _) = entry.meta_bytes_and_object_len().unwrap();
            assert_eq!(entry.stored_bytes(txn, 5)?, Some(own_bytes + object_bytes));
        }
        assert_eq!(Entry::open(txn, 0, &"missing".into())?.stored_bytes(txn, 5)?, None);
        Ok(())
    });
}

#[test]
fn an_import_brings_every_type_back_in_spite_of_conflicts() {
    let dumps = |bench: &Bench| {
        bench.run(|txn| {
            let keys = [(0, "hash"), (1, "list"), (1, "set"), (0, "zset"), (0, "stream")];
            let long_name = [(0, "k".repeat(600))];
            let mut dumps = Vec::new();
            for (db, name) in keys.map(|(db, name)| (db, name.into())).into_iter().chain(long_name)
            {
                let entry = Entry::open(txn, db, &name.into())?;
                let (kind, expires_at) = (entry.kind().unwrap(), entry.expires_at());
                dumps.push((kind, expires_at, transfer::dump(txn, entry).unwrap()));
            }
            Ok(dumps)
        })
    };
    let (bench, mut file) = (Bench::new(), Vec::new());
    bench.run(audit::tests::fill);
    let before = dumps(&bench);
    bench.run(|txn| {
        transfer::export(
            txn,
            Scope::All,
            transfer::FileFormat::default(),
            &[],
            &mut file,
            &mut |_| (),
            None,
        )
        .unwrap();
        keyspace::flush(txn, None)
    });
    let terms = ImportOptions { databases: 2, replaces: false, is_from_master: false };
    let import = Import::load(&bench.store, bench.layout, terms, &file[..]).unwrap();
    (0..6).for_each(|_| bench.store.inject(Fault::Conflict));
    import.finish(|_, _| Ok(())).unwrap();
    assert!(dumps(&bench) == before);
    assert_eq!(bench.run(|txn| audit::check(txn, &mut |_| true)).problems, [""; 0]);
}

#[test]
fn deleting_garbage_is_the_one_change_that_clients_cannot_see() {
    let bench = Bench::new();
    let changes_keys_or_catalog = |work: fn(&mut Txn) -> Result<()>| {
        bench.run(|txn| work(txn).map(|()| txn.take_footprint().changes_keys_or_catalog))
    };
    assert!(changes_keys_or_catalog(|txn| set(txn, "k", None)));
    assert!(changes_keys_or_catalog(|txn| keyspace::flush(txn, None)));
    assert!(!changes_keys_or_catalog(|txn| sweep::Sweeper::default().look(txn)?.0.run(txn)));
    assert_eq!(bench.record_tags(), "");
}
