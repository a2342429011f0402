use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rand::{RngCore, SeedableRng};

use super::*;
use rutile_kv::WriteBatch;

fn open(dir: &Path) -> std::result::Result<Embedded, OpenError> {
    Embedded::open(&Options::new(dir), Clock::system())
}

fn commit(store: &Embedded, n: u32, value: Option<Bytes>, freed_bytes: u64) {
    let writes = vec![(Key::from_slice(format!("k{n}").as_bytes()), value)];
    store
        .begin(&[])
        .unwrap()
        .commit(WriteBatch { writes, freed_bytes, ..WriteBatch::default() })
        .unwrap();
}

#[test]
fn keeps_the_contract() {
    for (name, check) in rutile_kv::conformance::CHECKS {
        // Tiny sizes put flushes, compactions and evictions in the middle of commits.
        let sizes = [(16 << 20, 64 << 20), (32 << 10, 64 << 10)];
        let writers =
            [(Some(false), Fsync::Always), (None, Fsync::Always), (Some(true), Fsync::No)];
        for ((memtable_bytes, cache_bytes), (commit_thread, fsync)) in
            sizes.into_iter().flat_map(|size| writers.map(|writer| (size, writer)))
        {
            println!(
                "{name}, with a memtable of {memtable_bytes} bytes, {commit_thread:?}, {fsync:?}"
            );
            let dir = tempfile::tempdir().unwrap();
            let options = Options {
                memtable_bytes,
                cache_bytes,
                commit_thread,
                fsync,
                ..Options::new(dir.path())
            };
            check(&Embedded::open(&options, Clock::system()).unwrap());
        }
    }
}

#[test]
fn a_folder_serves_one_store_at_a_time() {
    let dir = tempfile::tempdir().unwrap();
    let first = open(dir.path()).unwrap();
    assert!(matches!(open(dir.path()), Err(OpenError::InUse)));
    commit(&first, 1, Some("v".into()), 0);
    drop(first);
    assert_eq!(open(dir.path()).unwrap().snapshot().unwrap().get(b"k1").unwrap().unwrap(), "v");
}

#[test]
fn a_journal_that_lost_its_tail_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path()).unwrap();
    (0..20).for_each(|n| commit(&store, n, Some(vec![7; 1000].into()), 0));
    let journal = store.shared.disk.journals().unwrap().remove(0);
    drop(store);
    fs::File::options().write(true).open(journal).unwrap().set_len(10_000).unwrap();
    // Refusing must not make the loss look accepted the next time.
    for _ in 0..2 {
        assert!(matches!(open(dir.path()), Err(OpenError::LostCommits { expected: 20, .. })));
    }
    fs::write(dir.path().join("commits"), "nonsense").unwrap();
    assert!(matches!(open(dir.path()), Err(OpenError::DamagedCount)));
    fs::remove_file(dir.path().join("commits")).unwrap();
    assert!(open(dir.path()).unwrap().snapshot().unwrap().get(b"k0").unwrap().is_some());
}

#[test]
fn a_cached_snapshot_answers_only_what_it_knows() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path()).unwrap();
    assert_eq!(store.cached_snapshot().unwrap().get(b"k1").unwrap(), None);
    (2..2000).for_each(|n| commit(&store, n, Some(vec![7; 1000].into()), 0));
    drop(store);
    // The data no longer fits.
    let store = Embedded::open(
        &Options { cache_bytes: 1 << 20, ..Options::new(dir.path()) },
        Clock::system(),
    )
    .unwrap();
    let old = store.cached_snapshot().unwrap();
    assert!(matches!(old.get(b"k1"), Err(rutile_kv::Error::NotCached)));
    assert_eq!(store.snapshot().unwrap().get(b"k1").unwrap(), None);
    assert_eq!(old.get(b"k1").unwrap(), None);
    commit(&store, 1, Some("v".into()), 0);
    assert!(matches!(old.get(b"k1"), Err(rutile_kv::Error::NotCached)));
}

#[test]
#[cfg(target_os = "linux")]
fn a_lookup_reads_a_few_blocks_when_the_filters_exceed_the_cache() {
    let dir = tempfile::tempdir().unwrap();
    let options =
        Options { memtable_bytes: 256 << 10, cache_bytes: 64 << 10, ..Options::new(dir.path()) };
    let key = |n: u32| Key::from_slice(format!("k{:08x}", n.reverse_bits()).as_bytes());
    let store = Embedded::open(&options, Clock::system()).unwrap();
    for first in (0..200_000).step_by(2000) {
        let mut writes = Vec::from_iter((first..first + 2000).map(|n| (key(n), Some("v".into()))));
        writes.sort();
        store.begin(&[]).unwrap().commit(WriteBatch { writes, ..WriteBatch::default() }).unwrap();
    }
    drop(store);

    let bytes_read = || {
        let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse::<u64>().ok()).unwrap()
    };
    let store = Embedded::open(&options, Clock::system()).unwrap();
    let (snapshot, before) = (store.snapshot().unwrap(), bytes_read());
    for n in (0..400_000).step_by(1000) {
        assert_eq!(snapshot.get(&key(n)).unwrap().is_some(), n < 200_000);
    }
    let each = (bytes_read() - before) / 400;
    assert!((1..16 << 10).contains(&each), "a lookup read {each} bytes");
}

fn used_bytes(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| used_bytes(&entry.path())).sum(),
        Err(_) => fs::metadata(path).map_or(0, |metadata| metadata.blocks() * 512),
    }
}

fn wait_until_within(path: &Path, bytes: u64) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while used_bytes(path) > bytes {
        assert!(Instant::now() < deadline, "{} bytes are still used", used_bytes(path));
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn noise() -> Bytes {
    let mut value = vec![0; 200_000];
    rand::rngs::SmallRng::seed_from_u64(1).fill_bytes(&mut value);
    value.into()
}

#[test]
fn an_idle_store_deletes_the_tables_that_compactions_replaced() {
    let dir = tempfile::tempdir().unwrap();
    let options = Options { memtable_bytes: 256 << 10, ..Options::new(dir.path()) };
    let store = Embedded::open(&options, Clock::system()).unwrap();
    let (tables, pin) = (store.shared.disk.tables_folder(), store.snapshot().unwrap());
    let spare_bytes = || used_bytes(&tables).saturating_sub(store.space().0);
    let is_untidy = (0..2000).any(|n| {
        commit(&store, n, Some(noise()), 0);
        spare_bytes() > 20_000_000
    });
    assert!(is_untidy);
    drop(pin);
    wait_until_within(&tables, store.space().0 + 5_000_000);
}

#[test]
fn an_idle_store_gives_deleted_space_back() {
    let dir = tempfile::tempdir().unwrap();
    let options = Options { memtable_bytes: 4 << 20, ..Options::new(dir.path()) };
    let store = Embedded::open(&options, Clock::system()).unwrap();
    let value = noise();
    (0..100).for_each(|n| commit(&store, n, Some(value.clone()), 0));
    assert!(used_bytes(dir.path()) > 19_000_000);
    (1..100).for_each(|n| commit(&store, n, None, 200_000));
    wait_until_within(dir.path(), 2_000_000);
    drop(store);
    assert_eq!(open(dir.path()).unwrap().snapshot().unwrap().get(b"k0").unwrap().unwrap(), value);
}
