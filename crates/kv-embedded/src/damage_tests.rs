//! Whatever is damaged in the folder, the store either says so or has all its data.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use rutile_kv::{Record, WriteBatch};

/// The files of a folder, by their paths within it.
type Image = BTreeMap<PathBuf, Vec<u8>>;
type Contents = (Vec<Record>, Vec<Option<bytes::Bytes>>);

const OLDER_JOURNAL: &str = "store/0.jnl";

fn open(dir: &Path) -> std::result::Result<Embedded, OpenError> {
    // Without a cache, every read goes to the files.
    Embedded::open(&Options { cache_bytes: 0, ..Options::new(dir) }, Clock::system())
}

/// Overwrites and deletes, so that a lost or misplaced commit shows.
fn write(store: &Embedded, commits: std::ops::Range<u32>) {
    for n in commits {
        let key = |n: u32| Key::from_slice(format!("k{:03}", n % 50).as_bytes());
        let value = Some(format!("value {n} ").repeat(5).into());
        let writes =
            BTreeMap::from([(key(n), value.clone()), (key(n + 1), value), (key(n + 7), None)]);
        let batch = WriteBatch { writes: writes.into_iter().collect(), ..WriteBatch::default() };
        store.begin(&[]).unwrap().commit(batch).unwrap();
        let (durable, wait) = std::sync::mpsc::channel::<()>();
        store.when_durable(Box::new(|| drop(durable)));
        wait.recv().unwrap_err();
    }
}

/// By a scan, and by a lookup of each key, which goes through the filters.
fn read(store: &Embedded) -> Result<Contents> {
    let snapshot = store.snapshot()?;
    let keys: Vec<_> = (0..50).map(|n| Key::from_slice(format!("k{n:03}").as_bytes())).collect();
    Ok((snapshot.scan(b"k", b"l", usize::MAX)?, snapshot.get_many(&keys)?))
}

fn capture(root: &Path, folder: &Path, image: &mut Image) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        match fs::read(&path) {
            Ok(bytes) => drop(image.insert(path.strip_prefix(root).unwrap().into(), bytes)),
            Err(_) => capture(root, &path, image),
        }
    }
}

fn restore(image: &Image) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (path, bytes) in image {
        fs::create_dir_all(dir.path().join(path).parent().unwrap()).unwrap();
        fs::write(dir.path().join(path), bytes).unwrap();
    }
    dir
}

/// Tables, then commits that are only in an older journal, then some in the newest.
fn folder() -> (Image, Contents) {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path()).unwrap();
    for commits in [0..30, 30..45] {
        write(&store, commits);
        store.shared.disk.start_flush().unwrap();
        while store.shared.disk.is_flushing() {
            std::thread::yield_now();
        }
    }
    write(&store, 45..60);
    drop(store);
    // Opening cuts the journal back to its last batch.
    let store = open(dir.path()).unwrap();
    let older_bytes = fs::metadata(dir.path().join(OLDER_JOURNAL)).unwrap().len();
    write(&store, 60..70);
    let expected = read(&store).unwrap();
    drop(store);
    let mut image = Image::new();
    capture(dir.path(), dir.path(), &mut image);
    let newer = image.get_mut(Path::new(OLDER_JOURNAL)).unwrap().split_off(older_bytes as usize);
    image.insert("store/1.jnl".into(), newer);
    (image, expected)
}

#[test]
fn damage_is_reported_and_never_served() {
    let (image, expected) = folder();
    let flips = if std::env::var_os("FULL").is_some() { 400 } else { 12 };
    let (mut rng, mut reported) = (SmallRng::seed_from_u64(1), 0);
    let whole = restore(&image);
    assert_eq!(read(&open(whole.path()).unwrap()).unwrap(), expected);
    for (path, bytes) in image.iter().filter(|(_, bytes)| !bytes.is_empty()) {
        for attempt in 0..flips + 2 {
            let (mut damaged, at) = (image.clone(), rng.random_range(0..bytes.len()));
            match attempt {
                0 => drop(damaged.remove(path)),
                1 => damaged.get_mut(path).unwrap().truncate(at),
                _ => damaged.get_mut(path).unwrap()[at] ^= 1 << rng.random_range(0..8),
            }
            let dir = restore(&damaged);
            // A refusal must hold at the next start too.
            for _ in 0..2 {
                match open(dir.path()).ok().and_then(|store| read(&store).ok()) {
                    Some(found) => {
                        assert_eq!(found, expected, "{path:?}, attempt {attempt}, byte {at}");
                        break;
                    }
                    None => reported += 1,
                }
            }
        }
    }
    assert!(reported > flips);
}

#[test]
fn a_hole_in_an_older_journal_is_refused_until_it_is_accepted() {
    let mut image = folder().0;
    let older = image.get_mut(Path::new(OLDER_JOURNAL)).unwrap();
    older.truncate(older.len() - 500);
    let dir = restore(&image);
    assert!(matches!(open(dir.path()), Err(OpenError::BrokenChain(45..60))));
    fs::remove_file(dir.path().join("commits")).unwrap();
    (0..2).for_each(|_| drop(open(dir.path()).unwrap()));
}

#[test]
fn a_last_batch_without_its_middle_is_dropped_unless_it_was_synced() {
    let dir = tempfile::tempdir().unwrap();
    let (commits, journal) = (dir.path().join("commits"), dir.path().join(OLDER_JOURNAL));
    let store = open(dir.path()).unwrap();
    write(&store, 0..5);
    let (expected, count_before) = (read(&store).unwrap(), fs::read(&commits).unwrap());
    let writes = vec![(Key::from_slice(b"k001"), Some(vec![7; 20_000].into()))];
    store.begin(&[]).unwrap().commit(WriteBatch { writes, ..WriteBatch::default() }).unwrap();
    drop(store);
    let mut bytes = fs::read(&journal).unwrap();
    bytes[8192..12288].fill(0);

    fs::write(&journal, &bytes).unwrap();
    assert!(matches!(open(dir.path()), Err(OpenError::LostCommits { found: 5, expected: 6 })));
    fs::write(&journal, &bytes).unwrap();
    fs::write(&commits, count_before).unwrap();
    assert_eq!(read(&open(dir.path()).unwrap()).unwrap(), expected);
}
