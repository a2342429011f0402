//! Folders in format 1. The server's tests open one that the release itself has written.

use fjall::{Database, KeyspaceCreateOptions, PersistMode};

use super::*;
use crate::format1::UpgradeError;

const BATCHES: u64 = 30;

/// Tables and a journal, written as the release did.
fn format_1() -> (Image, Model) {
    let (dir, mut model) = (temp_dir(), Model::new());
    let database = Database::builder(dir.path().join("store")).open().unwrap();
    let records = database.keyspace("records", KeyspaceCreateOptions::default).unwrap();
    let count_key = |count: u64| [&b"\0tally"[..], &(count as u32).to_be_bytes()].concat();
    for count in 1..=BATCHES {
        let mut batch = database.batch().durability(Some(PersistMode::Buffer));
        batch.remove(&records, count_key(count - 1));
        batch.insert(&records, count_key(count), (u128::from(count) << 64).to_be_bytes());
        for n in count as usize * 50..count as usize * 50 + 80 {
            let value = Bytes::from(format!("batch {count} of key {n}"));
            batch.insert(&records, &numbered_key(n)[..], &value[..]);
            model.insert(numbered_key(n), value);
        }
        batch.commit().unwrap();
        if count == 20 {
            records.rotate_memtable_and_wait().unwrap();
        }
    }
    drop((records, database));
    let mut image = capture(dir.path());
    let journal = image.get_mut(Path::new("store/0.jnl")).unwrap();
    journal.truncate(journal.iter().rposition(|byte| *byte != 0).unwrap() + 1);
    let mark = (u128::from(BATCHES) << 64 | u128::from(!BATCHES)).to_be_bytes();
    image.insert(MARK_FILE.into(), mark.into());
    (image, model)
}

fn small(dir: &Path) -> Options {
    Options { memtable_bytes: 64 << 10, ..Options::new(dir) }
}

/// The real disk, but for its room. It also keeps a picture of the folder before each change.
struct Watched {
    dir: PathBuf,
    room: u64,
    pictures: Mutex<Vec<Image>>,
}

impl Watched {
    fn open_store(dir: &Path, room: u64) -> (std::result::Result<Model, OpenError>, Vec<Image>) {
        let watched = Arc::new(Self { dir: dir.into(), room, pictures: Mutex::default() });
        let files: Arc<dyn Files> = watched.clone();
        let store = Embedded::open_on(&small(dir), Clock::system(), &files);
        let found = store.map(|store| contents(&store).unwrap());
        (found, std::mem::take(&mut watched.pictures.lock()))
    }

    fn real(&self) -> RealFiles {
        self.pictures.lock().push(capture(&self.dir));
        RealFiles
    }
}

impl Files for Watched {
    fn open(&self, path: &Path) -> std::io::Result<Arc<dyn crate::files::WritableFile>> {
        self.real().open(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> std::io::Result<()> {
        self.real().rename(from, to)
    }

    fn remove(&self, path: &Path) -> std::io::Result<()> {
        self.real().remove(path)
    }

    fn sync_folder(&self, path: &Path) -> std::io::Result<()> {
        self.real().sync_folder(path)
    }

    fn table_was_written(&self, path: &Path) -> std::io::Result<()> {
        self.real().table_was_written(path)
    }

    fn free_disk_bytes(&self, _: &Path) -> std::io::Result<u64> {
        Ok(self.room)
    }

    fn halt(&self, cause: &str) {
        panic!("{cause}");
    }
}

#[test]
fn it_opens_whole_after_a_kill_at_any_step() {
    let (image, model) = format_1();
    let dir = restore(&image);
    let (found, pictures) = Watched::open_store(dir.path(), u64::MAX);
    assert_eq!(found.unwrap(), model);
    assert!(!format1::is_in(&dir.path().join("store")) && pictures.len() > 10);
    for picture in pictures {
        let version = Path::new("store/version");
        if picture[version] == image[version] {
            assert!(image.iter().all(|(path, bytes)| picture.get(path) == Some(bytes)));
        }
        let dir = restore(&picture);
        assert_eq!(contents(&open(dir.path())).unwrap(), model);
    }
}

#[test]
fn the_old_release_refuses_the_new_folder_and_leaves_it_alone() {
    let dir = restore(&format_1().0);
    drop(open(dir.path()));
    let before = capture(dir.path());
    assert!(Database::builder(dir.path().join("store")).open().is_err());
    assert!(capture(dir.path()) == before);
}

#[test]
fn reading_it_changes_no_byte() {
    let (image, model) = format_1();
    let dir = restore(&image);
    let options = Options { mode: OpenMode::ReadOnly, ..small(dir.path()) };
    assert_eq!(contents(&Embedded::open(&options, Clock::system()).unwrap()).unwrap(), model);
    assert!(capture(dir.path()) == image);
}

#[test]
fn a_refusal_changes_no_byte() {
    let image = format_1().0;
    let refusal = |image: &Image, room| {
        let dir = restore(image);
        let Err(OpenError::Upgrade(error)) = Watched::open_store(dir.path(), room).0 else {
            panic!("it was not refused");
        };
        assert!(capture(dir.path()) == *image, "{error}");
        error
    };
    assert!(matches!(
        refusal(&image, 1000),
        UpgradeError::NoRoom { needed: 100_000.., free: 1000 }
    ));

    let mut cut = image.clone();
    let journal = cut.get_mut(Path::new("store/0.jnl")).unwrap();
    journal.truncate(journal.len() - 5000);
    assert!(matches!(refusal(&cut, u64::MAX), UpgradeError::LostCommits { expected: BATCHES, .. }));

    let mut without_own_tree = image.clone();
    without_own_tree.retain(|path, _| !path.starts_with("store/keyspaces/0"));
    assert!(matches!(refusal(&without_own_tree, u64::MAX), UpgradeError::Damaged(_)));
}

#[test]
fn a_last_batch_without_its_middle_is_left_out_if_it_was_not_synced() {
    let (mut image, model) = format_1();
    let journal = image.get_mut(Path::new("store/0.jnl")).unwrap();
    let at = journal.len() - 20;
    journal[at] ^= 1;
    image.insert(MARK_FILE.into(), Vec::new());
    let dir = restore(&image);
    assert_eq!(contents(&open(dir.path())).unwrap().len(), model.len() - 50);
}

#[test]
fn a_salvage_gives_what_is_sound_and_lists_the_rest() {
    let (image, model) = format_1();
    let tables = image.iter().filter(|(path, _)| path.parent().unwrap().ends_with("tables"));
    let table = tables.max_by_key(|(_, bytes)| bytes.len()).unwrap().0;
    for (file, most_lost) in [(table.as_path(), 400), (Path::new("store/0.jnl"), 500)] {
        let mut damaged = image.clone();
        let bytes = damaged.get_mut(file).unwrap();
        let value = if file == table { &b"batch 10 of key"[..] } else { b"batch 25 of key" };
        let at = memchr::memmem::find(bytes, value).unwrap();
        bytes[at] ^= 1;
        let dir = restore(&damaged);
        let open = |mode| Embedded::open(&Options { mode, ..small(dir.path()) }, Clock::system());
        assert!(open(OpenMode::ReadOnly).is_err());

        let store = open(OpenMode::Salvage).unwrap();
        let found = contents(&store).unwrap();
        let lost = Vec::from_iter(model.keys().filter(|key| !found.contains_key(*key)));
        assert!((1..most_lost).contains(&lost.len()), "{} of {file:?}", lost.len());
        assert_eq!(store.losses().len(), 1);
        if file == table {
            assert!(found.iter().all(|(key, value)| model[key] == value));
            assert!(lost.iter().all(|key| store.pinned_snapshot().unwrap().get(key).is_err()));
        }
        drop(store);
        assert!(capture(dir.path()) == damaged);
    }
}
