//! What reads and writes cost in bytes and in memory, and that space comes back.

use std::os::unix::fs::MetadataExt;

use rand::{RngCore, SeedableRng};

use super::*;

fn used_bytes(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| used_bytes(&entry.path())).sum(),
        Err(_) => fs::metadata(path).map_or(0, |metadata| metadata.blocks() * 512),
    }
}

fn noise(len: usize) -> Bytes {
    let mut value = vec![0; len];
    rand::rngs::SmallRng::from_os_rng().fill_bytes(&mut value);
    value.into()
}

fn with_memtable(dir: &Path, memtable_bytes: u64) -> Embedded {
    let options = Options { memtable_bytes, fsync: Fsync::No, ..Options::new(dir) };
    Embedded::open(&options, Clock::system()).unwrap()
}

fn fill(store: &Embedded, numbers: std::ops::Range<usize>, value: Option<Bytes>) {
    commit(store, numbers.map(|n| (numbered_key(n), value.clone())).collect());
}

fn stored_deletions(store: &Embedded) -> u64 {
    let manifest = store.shared.manifest.lock();
    manifest.parts().map(|part| part.share_of(part.table.info.deletions)).sum()
}

#[test]
#[cfg(target_os = "linux")]
fn a_lookup_reads_a_few_blocks_when_the_filters_exceed_the_cache() {
    let dir = temp_dir();
    let options = Options { cache_bytes: 64 << 10, ..Options::new(dir.path()) };
    let key = |n: u32| Key::from_slice(format!("k{:08x}", n.reverse_bits()).as_bytes());
    let store = Embedded::open(&options, Clock::system()).unwrap();
    commit(&store, (0..200_000).map(|n| (key(n), Some("v".into()))).collect());
    merge_all(&store);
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

#[test]
fn replaced_tables_go_with_their_last_reader() {
    let dir = temp_dir();
    let store = with_memtable(dir.path(), 4 << 20);
    let value = noise(100_000);
    fill(&store, 0..100, Some(value.clone()));
    merge_all(&store);
    let reader = store.pinned_snapshot().unwrap();
    fill(&store, 0..100, Some("small".into()));
    merge_all(&store);
    assert!(used_bytes(dir.path()) > 10_000_000);
    assert_eq!(reader.get(&numbered_key(7)).unwrap(), Some(value));
    drop(reader);
    wait_until("the old tables have gone", || used_bytes(dir.path()) < 1_000_000);
}

#[test]
fn deleted_space_comes_back_whether_or_not_writes_go_on() {
    for is_busy in [false, true] {
        let dir = temp_dir();
        let store = with_memtable(dir.path(), 4 << 20);
        (0..200).for_each(|n| fill(&store, n..n + 1, Some(noise(200_000))));
        assert!(used_bytes(dir.path()) > 39_000_000);
        for n in 1..200 {
            let writes = Writes::from([(numbered_key(n), None)]);
            let deletion = WriteBatch { freed_bytes: 200_000, ..batch(writes) };
            store.begin(&[]).unwrap().commit(deletion).unwrap();
        }
        wait_until("the space has come back", || match is_busy {
            true => {
                put(&store, "busy", noise(20_000));
                store.disk_stats().table_bytes < 6_000_000
            }
            false => used_bytes(dir.path()) < 6_000_000,
        });
    }
}

#[test]
fn overwrites_take_no_memory_and_a_slow_reader_holds_only_its_own_memtable() {
    let dir = temp_dir();
    let store = with_memtable(dir.path(), 256 << 10);
    let active = || Arc::clone(&store.shared.state.lock().layers.active);
    let overwrite = |times| (0..times).for_each(|_| fill(&store, 0..10, Some(noise(100))));
    fill(&store, 0..10, Some("first".into()));
    let (reader, own) = (store.snapshot().unwrap(), active());
    overwrite(500);
    let later = Arc::downgrade(&active());
    assert!(later.as_ptr() != Arc::as_ptr(&own), "the reader's versions never filled a memtable");
    overwrite(5000);
    assert!(active().totals.memory_bytes.load(Relaxed) < 10_000);
    wait_until("a later memtable has been freed", || later.strong_count() == 0);
    assert_eq!(reader.get(&numbered_key(3)).unwrap().unwrap(), "first");
}

#[test]
fn scans_that_meet_deletions_have_them_removed() {
    let dir = temp_dir();
    let store = with_memtable(dir.path(), 64 << 20);
    fill(&store, 0..40_000, Some("v".into()));
    merge_all(&store);
    // Too few for a full merge.
    fill(&store, 100..2100, None);
    let first_left = || store.snapshot().unwrap().scan(&numbered_key(100), b"l", 1).unwrap();
    let in_memory = || store.shared.state.lock().layers.active.totals.records.load(Relaxed);
    wait_until("the deletions have left the memtable", || {
        (0..10).for_each(|_| assert_eq!(first_left()[0].0, numbered_key(2100)));
        in_memory() == 0 && store.shared.state.lock().layers.frozen.is_none()
    });
    wait_until("the deletions have left the tables", || {
        (0..10).for_each(|_| assert_eq!(first_left()[0].0, numbered_key(2100)));
        stored_deletions(&store) == 0
    });
    assert_eq!(contents(&store).unwrap().len(), 38_000);
}

#[test]
fn a_record_that_comes_and_goes_between_checkpoints_reaches_no_table() {
    let dir = temp_dir();
    let store = open(dir.path());
    fill(&store, 0..1, Some("stays".into()));
    make_checkpoint(&store);
    let before = store.disk_stats().table_bytes;
    fill(&store, 1..1000, Some("passes".into()));
    fill(&store, 1..1000, None);
    make_checkpoint(&store);
    assert_eq!(store.disk_stats().table_bytes, before);
}

#[test]
fn a_merge_leaves_the_tables_alone_that_nobody_has_changed() {
    let dir = temp_dir();
    let store = with_memtable(dir.path(), 1 << 20);
    let ids = || Vec::from_iter(store.shared.manifest.lock().tables().into_keys());
    (0..20).for_each(|n| fill(&store, n * 250..(n + 1) * 250, Some(noise(1000))));
    merge_all(&store);
    let before = ids();
    [0, 2500, 4999].into_iter().for_each(|n| fill(&store, n..n + 1, Some("changed".into())));
    merge_all(&store);
    let kept = ids().into_iter().filter(|id| before.contains(id)).count();
    assert!(before.len() >= 18 && kept >= before.len() - 6, "{kept} of {}", before.len());
    assert_eq!(contents(&store).unwrap().len(), 5000);
}

#[test]
fn a_small_change_to_a_large_record_takes_little_of_the_log() {
    let dir = temp_dir();
    let store = open(dir.path());
    let mut page = noise(4000).to_vec();
    put(&store, "page", page.clone());
    let logged = || store.shared.state.lock().logged_bytes;
    let before = logged();
    page[0] ^= 1;
    page.splice(2000..2000, *b"a new entry");
    put(&store, "page", page.clone());
    assert!(logged() - before < 300, "{} bytes", logged() - before);
    drop(store);
    assert_eq!(contents(&open(dir.path())).unwrap()[&key("page")], page);
}
