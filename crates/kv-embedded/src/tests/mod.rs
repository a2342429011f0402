//! The store as a whole. Its parts have tests of their own beside them.

mod commits;
mod costs;
mod crashes;
mod damage;
mod simulated_disk;
mod upgrade;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Instant;

use bytes::{Buf, Bytes};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rutile_kv::{CommitError, Error, WriteBatch};

use super::*;

type Model = BTreeMap<Key, Bytes>;
type Writes = BTreeMap<Key, Option<Bytes>>;
/// The files of a folder, by their paths within it.
type Image = BTreeMap<PathBuf, Vec<u8>>;

fn is_full_run() -> bool {
    std::env::var_os("FULL").is_some()
}

fn temp_dir() -> TempDir {
    tempfile::tempdir().unwrap()
}

fn open(dir: &Path) -> Embedded {
    let options = Options { commit_thread: Some(false), ..Options::new(dir) };
    Embedded::open(&options, Clock::system()).unwrap()
}

fn key(name: &str) -> Key {
    Key::from_slice(name.as_bytes())
}

fn numbered_key(n: usize) -> Key {
    key(&format!("k{n:06}"))
}

fn batch(writes: Writes) -> WriteBatch {
    WriteBatch { writes: writes.into_iter().collect(), ..WriteBatch::default() }
}

fn commit(store: &Embedded, writes: Writes) {
    store.begin(&[]).unwrap().commit(batch(writes)).unwrap();
    store.wait_until_durable();
}

fn put(store: &Embedded, name: &str, value: impl Into<Bytes>) {
    commit(store, Writes::from([(key(name), Some(value.into()))]));
}

fn contents(store: &Embedded) -> Result<Model> {
    Ok(store.snapshot()?.scan(&[1], &LAST_KEY, usize::MAX)?.into_iter().collect())
}

/// Deletions, new values, and small changes to old ones, which are logged as patches.
fn random_writes(model: &Model, keys: usize, rng: &mut SmallRng) -> Writes {
    let write = |_| {
        let key = numbered_key(rng.random_range(0..keys));
        let value = match (rng.random_range(0..4), model.get(&key)) {
            (0, _) => None,
            (1, Some(old)) => Some([&[rng.random()], &old[..]].concat()),
            _ => Some((0..[3, 40, 700][rng.random_range(0..3)]).map(|_| rng.random()).collect()),
        };
        (key, value.map(Bytes::from))
    };
    (0..6).map(write).collect()
}

fn apply(model: &mut Model, writes: &Writes) {
    for (key, value) in writes.clone() {
        match value {
            Some(value) => model.insert(key, value),
            None => model.remove(&key),
        };
    }
}

fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !is_so() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn make_checkpoint(store: &Embedded) {
    let last = store.shared.state.lock().last_accepted;
    store.shared.state.lock().checkpoint_is_wanted = true;
    store.shared.checkpoint_wanted.notify_one();
    wait_until("a checkpoint has ended", || store.shared.manifest.lock().sequence > last);
}

fn merge_all(store: &Embedded) {
    make_checkpoint(store);
    store.shared.state.lock().full_merge_wanted = true;
    store.shared.compaction_wanted.notify_one();
    wait_until("the merge has ended", || {
        let state = store.shared.state.lock();
        !(state.full_merge_wanted || state.is_compacting)
    });
}

fn capture(root: &Path) -> Image {
    let (mut image, mut folders) = (Image::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
            match fs::read(&path) {
                Ok(bytes) => drop(image.insert(path.strip_prefix(root).unwrap().into(), bytes)),
                Err(_) => folders.push(path),
            }
        }
    }
    image
}

fn restore(image: &Image) -> TempDir {
    let dir = temp_dir();
    for (path, bytes) in image {
        fs::create_dir_all(dir.path().join(path).parent().unwrap()).unwrap();
        fs::write(dir.path().join(path), bytes).unwrap();
    }
    dir
}

#[test]
fn keeps_the_contract() {
    for (name, check) in rutile_kv::conformance::CHECKS {
        // Tiny sizes put checkpoints, compactions and evictions in the middle of commits.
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

/// Views of all ages are read while checkpoints, merges and restarts go on.
#[test]
fn every_view_agrees_with_a_model() {
    const KEYS: usize = 2000;
    for seed in 0..if is_full_run() { 30 } else { 3 } {
        let (dir, mut rng, mut model) = (temp_dir(), SmallRng::seed_from_u64(seed), Model::new());
        let options = Options {
            memtable_bytes: 32 << 10,
            cache_bytes: [0, 256 << 10, 64 << 20][seed as usize % 3],
            fsync: Fsync::No,
            ..Options::new(dir.path())
        };
        for _restart in 0..3 {
            let store = Embedded::open(&options, Clock::system()).unwrap();
            let mut views = vec![(store.snapshot().unwrap(), model.clone())];
            for step in 0..1500 {
                let mut writes = random_writes(&model, KEYS, &mut rng);
                let first = rng.random_range(0..KEYS);
                if step % 200 == 0 {
                    writes.extend((first..first + 300).map(|n| (numbered_key(n), None)));
                }
                apply(&mut model, &writes);
                commit(&store, writes);
                if step % 25 == 0 {
                    let view =
                        if rng.random() { store.snapshot() } else { store.pinned_snapshot() };
                    views.push((view.unwrap(), model.clone()));
                    let range = (numbered_key(first), numbered_key(first + 100));
                    store.shared.dead_ranges.lock().note(&range.0, &range.1, 1 << 20);
                }
                if views.len() > 4 {
                    drop(views.swap_remove(rng.random_range(0..views.len())));
                }
                let (view, model) = &views[rng.random_range(0..views.len())];
                let (start, end) = (numbered_key(first), numbered_key(first + step % 400));
                assert_eq!(view.get(&start).unwrap().as_ref(), model.get(&start), "seed {seed}");
                let expected = model.range(start.clone()..end.clone()).take(step % 90);
                let found = view.scan(&start, &end, step % 90).unwrap();
                assert!(found.iter().map(|(key, value)| (key, value)).eq(expected), "seed {seed}");
            }
            assert!(contents(&store).unwrap() == model, "seed {seed}");
        }
    }
}

#[test]
fn a_folder_serves_one_store_at_a_time() {
    let dir = temp_dir();
    let first = open(dir.path());
    let second =
        |mode| Embedded::open(&Options { mode, ..Options::new(dir.path()) }, Clock::system()).err();
    put(&first, "k", "v");
    drop(first);
    let first = open(dir.path());
    for _ in 0..2 {
        assert!(matches!(second(OpenMode::ReadWrite), Some(OpenError::InUse)));
        assert!(matches!(second(OpenMode::ReadOnly), Some(OpenError::InUse)));
        // Deleting the mark does not let a second one in.
        fs::remove_file(dir.path().join(MARK_FILE)).ok();
    }
    assert_eq!(first.snapshot().unwrap().get(b"k").unwrap().unwrap(), "v");
}

#[test]
fn a_cached_snapshot_answers_only_what_it_knows() {
    let dir = temp_dir();
    let store = open(dir.path());
    assert_eq!(store.cached_snapshot().unwrap().get(b"k1").unwrap(), None);
    commit(&store, (2..2000).map(|n| (numbered_key(n), Some(vec![7; 1000].into()))).collect());
    make_checkpoint(&store);
    drop(store);
    // The data no longer fits.
    let options = Options { cache_bytes: 1 << 20, ..Options::new(dir.path()) };
    let store = Embedded::open(&options, Clock::system()).unwrap();
    let old = store.cached_snapshot().unwrap();
    assert!(matches!(old.get(b"k1"), Ok(None) | Err(Error::NotCached)));
    assert!(matches!(old.scan(b"k", b"l", 1), Err(Error::NotCached)));
    assert_eq!(store.snapshot().unwrap().get(b"k1").unwrap(), None);
    assert_eq!(old.get(b"k1").unwrap(), None);
    put(&store, "k1", "v");
    assert_eq!(old.get(b"k1").unwrap(), None);
    // The cache then has the new value, which this snapshot must not see.
    make_checkpoint(&store);
    assert!(matches!(old.get(b"k1"), Ok(None) | Err(Error::NotCached)));
    assert_eq!(store.snapshot().unwrap().get(b"k1").unwrap().unwrap(), "v");

    // It gives up before it has held its thread for long.
    let quick = store.cached_snapshot().unwrap();
    let answers = Vec::from_iter((2..2000).filter_map(|n| quick.get(&numbered_key(n)).ok()));
    assert!(answers.len() <= 256 && answers.iter().all(|it| it.as_ref().unwrap()[..] == [7; 1000]));
}
