//! Whatever is damaged in the folder, the store either says so or has all its data. It fails only the
//! records that it cannot read, and a refusal changes no byte.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;

const KEYS: usize = 3000;

/// Without a cache, every read goes to the files.
fn uncached(dir: &Path) -> Options {
    Options { cache_bytes: 0, ..Options::new(dir) }
}

fn try_open(options: &Options) -> std::result::Result<Embedded, OpenError> {
    Embedded::open(options, Clock::system())
}

/// By a scan, and by a lookup of each key, which goes through the filters.
fn read(store: &Embedded) -> Result<(Model, Vec<Option<Bytes>>)> {
    let keys = Vec::from_iter((0..50).map(numbered_key));
    Ok((contents(store)?, store.snapshot()?.get_many(&keys)?))
}

/// A merged table, a fresh one, and commits in two segments of the log.
fn folder() -> Image {
    let (dir, mut model, mut rng) = (temp_dir(), Model::new(), SmallRng::seed_from_u64(1));
    for round in 0..4 {
        let store = try_open(&uncached(dir.path())).unwrap();
        for _ in 0..15 {
            let writes = random_writes(&model, 50, &mut rng);
            apply(&mut model, &writes);
            commit(&store, writes);
        }
        match round {
            0 => merge_all(&store),
            1 => make_checkpoint(&store),
            _ => {}
        }
    }
    capture(dir.path())
}

fn segments(image: &Image) -> Vec<PathBuf> {
    let is_segment = |path: &&PathBuf| path.extension().is_some_and(|extension| extension == "log");
    let mut paths = Vec::from_iter(image.keys().filter(is_segment).cloned());
    paths.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    paths
}

/// A segment ends in zeros that were written ahead.
fn used_len(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)
}

#[test]
fn damage_is_reported_and_never_served() {
    let image = folder();
    let flips = if is_full_run() { 400 } else { 30 };
    let (mut rng, mut reported) = (SmallRng::seed_from_u64(1), 0);
    let whole = restore(&image);
    let expected = read(&try_open(&uncached(whole.path())).unwrap()).unwrap();
    for (path, bytes) in image.iter().filter(|(_, bytes)| used_len(bytes) > 0) {
        for attempt in 0..flips + 2 {
            let (mut damaged, at) = (image.clone(), rng.random_range(0..used_len(bytes)));
            match attempt {
                0 => drop(damaged.remove(path)),
                1 => damaged.get_mut(path).unwrap().truncate(at),
                _ => damaged.get_mut(path).unwrap()[at] ^= 1 << rng.random_range(0..8),
            }
            let (dir, case) =
                (restore(&damaged), format!("{path:?}, attempt {attempt}, byte {at}"));
            let reading = Options { mode: OpenMode::ReadOnly, ..uncached(dir.path()) };
            if let Ok(store) = try_open(&reading) {
                let is_table = path.extension().is_some_and(|extension| extension == "table");
                assert_eq!(!store.verify_tables(&mut || true).is_empty(), is_table, "{case}");
            }
            assert!(capture(dir.path()) == damaged, "reading changed the folder: {case}");
            match try_open(&uncached(dir.path())).map(|store| read(&store)) {
                Ok(Ok(found)) => assert!(found == expected, "{case}"),
                Ok(Err(_)) => reported += 1,
                Err(_) => assert!(capture(dir.path()) == damaged, "a refusal wrote: {case}"),
            }
        }
    }
    assert!(reported > flips / 2);
}

#[test]
fn a_hole_in_the_log_is_refused_until_it_is_accepted() {
    let mut image = folder();
    let older = segments(&image).into_iter().rev().nth(1).unwrap();
    image.get_mut(&older).unwrap()[3000] ^= 1;
    // The later frames show it, also if the mark has not reached the disk.
    image.insert(MARK_FILE.into(), Vec::new());
    let dir = restore(&image);
    let refusal = try_open(&uncached(dir.path())).err().unwrap();
    assert!(matches!(&refusal, OpenError::DamagedLog { file, .. } if file.ends_with(&older)));

    fs::remove_file(dir.path().join(MARK_FILE)).unwrap();
    let left = contents(&try_open(&uncached(dir.path())).unwrap()).unwrap();
    assert_eq!(contents(&try_open(&uncached(dir.path())).unwrap()).unwrap(), left);
    assert_eq!(fs::read(dir.path().join(older.with_extension("damaged"))).unwrap(), image[&older]);
}

#[test]
fn a_last_commit_without_its_middle_is_dropped_unless_it_was_synced() {
    let dir = temp_dir();
    let store = open(dir.path());
    put(&store, "kept", "1");
    let before = capture(dir.path());
    put(&store, "torn", vec![7; 20_000]);
    drop(store);
    let mut image = capture(dir.path());
    image.get_mut(&segments(&before)[0]).unwrap()[8192..12288].fill(0);
    let refusal = try_open(&uncached(restore(&image).path())).err();
    assert!(matches!(refusal, Some(OpenError::DamagedLog { found: 1, synced: 2, .. })));

    image.insert(MARK_FILE.into(), before[Path::new(MARK_FILE)].clone());
    let dir = restore(&image);
    assert_eq!(Vec::from_iter(contents(&open(dir.path())).unwrap().into_keys()), [key("kept")]);
}

/// The bad block is in the oldest run, or in a newer one whose range covers sound records below.
#[test]
fn a_bad_block_fails_only_its_records_and_compaction_goes_round_it() {
    for damaged_round in [0, 1] {
        let (dir, mut model) = (temp_dir(), Model::new());
        let mut write = |store: &Embedded, round: usize, step: usize, skipped: &[usize]| {
            let value = |n| Some(Bytes::from(format!("round {round}, key {n}").repeat(4)));
            let numbers = (0..KEYS).step_by(step).filter(|n| !skipped.contains(n));
            let writes = Writes::from_iter(numbers.map(|n| (numbered_key(n), value(n))));
            apply(&mut model, &writes);
            commit(store, writes);
            make_checkpoint(store);
            model.clone()
        };
        let store = try_open(&uncached(dir.path())).unwrap();
        write(&store, 0, 1, &[]);
        write(&store, 1, 3, &[]);
        drop(store);
        let table = dir.path().join(format!("store/{}.table", damaged_round + 1));
        let mut bytes = fs::read(&table).unwrap();
        bytes[30_000] ^= 1;
        fs::write(&table, bytes).unwrap();

        let store = try_open(&uncached(dir.path())).unwrap();
        let unreadable = |store: &Embedded, model: &Model| {
            let view = store.snapshot().unwrap();
            let fails = |n: &usize| {
                let found = view.get(&numbered_key(*n));
                found.map(|value| assert_eq!(value.as_ref(), model.get(&numbered_key(*n)))).is_err()
            };
            Vec::from_iter((0..KEYS).filter(fails))
        };
        let lost = unreadable(&store, &write(&store, 2, KEYS, &[]));
        assert!((10..70).contains(&lost.len()), "{lost:?}");
        assert_eq!(store.disk_stats().damaged_tables, 1);
        let problems = store.verify_tables(&mut || true);
        assert!(problems.len() == 1 && problems[0].contains(".table` cannot be read from"));

        for round in 3..12 {
            let model = write(&store, round, 2, &lost);
            merge_all(&store);
            assert_eq!(unreadable(&store, &model), lost);
            assert!(store.disk_stats().runs <= 3);
        }
        // A record that is written again can be read again.
        let model = write(&store, 12, 1, &[]);
        merge_all(&store);
        assert_eq!(unreadable(&store, &model), []);
    }
}

#[test]
fn a_checkpoint_that_fails_refuses_writes_until_one_succeeds() {
    let dir = temp_dir();
    let options = Options { memtable_bytes: 16 << 10, ..Options::new(dir.path()) };
    let store = try_open(&options).unwrap();
    let obstacle = dir.path().join("store/manifest.new");
    fs::create_dir(&obstacle).unwrap();
    let write = |n| {
        let writes = Writes::from([(numbered_key(n), Some(vec![7; 1000].into()))]);
        store.begin(&[]).unwrap().commit(batch(writes))
    };
    let refused = (0..100).find(|n| write(*n).is_err()).unwrap();
    assert!(matches!(write(refused), Err(CommitError::Refused(Error::Failed(_)))));
    store.wait_until_durable();
    assert_eq!(contents(&store).unwrap().len(), refused);
    fs::remove_dir(obstacle).unwrap();
    wait_until("writes are taken again", || write(refused).is_ok());
    drop(store);
    assert_eq!(contents(&open(dir.path())).unwrap().len(), refused + 1);
}
