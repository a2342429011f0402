//! Each call into lsm-tree's table layer, and cutting runs.

use std::fs;

use rutile_kv::Key;

use super::*;
use crate::files::{RealFiles, Wait, read_at};

const RECORDS: u32 = 20_000;

fn key(n: u32) -> Slice {
    format!("k{n:06}").into()
}

/// Even keys only, of which every fifth is a deletion.
fn entry(n: u32) -> Entry {
    (key(2 * n), (!n.is_multiple_of(5)).then(|| format!("value {n} ").repeat(3).into()))
}

fn write(dir: &tempfile::TempDir, is_fresh: bool) -> (Arc<TableFolder>, Part) {
    let folder = Arc::new(TableFolder::new(dir.path().into(), Arc::new(RealFiles), 0, 10));
    let mut writer = TableWriter::new(&folder, is_fresh);
    (0..RECORDS).for_each(|n| writer.write(entry(n)).unwrap());
    (folder, Part::whole(writer.finish().unwrap().unwrap()))
}

fn all(part: &Part, caching: Caching) -> Entries<'static> {
    part.range(&[], b"l", caching)
}

#[test]
fn a_table_gives_back_what_was_written() {
    for is_fresh in [true, false] {
        let dir = tempfile::tempdir().unwrap();
        let (folder, part) = write(&dir, is_fresh);
        let info = part.table.info;
        assert_eq!((info.records, info.deletions), (RECORDS.into(), (RECORDS / 5).into()));
        assert_eq!(info.file_bytes < info.data_bytes / 2, !is_fresh);
        assert!(part.table.matches_checksum().unwrap());
        let at_once = |key: &[u8]| part.table.get_at_once(key, KeyHash::of(key));
        assert!(at_once(&key(2)).is_err(), "opening the table may wait for the disk");
        for outside in [&b"a"[..], b"z"] {
            assert_eq!(part.table.get(outside, KeyHash::of(outside)).unwrap(), None);
        }
        let file = fs::File::open(folder.path_of(info.id)).unwrap();
        for n in 0..RECORDS {
            let get = |key: &[u8]| part.table.get(key, KeyHash::of(key)).unwrap();
            assert_eq!((get(&key(2 * n)), get(&key(2 * n + 1))), (Some(entry(n).1), None));
            // Not every file system can read without waiting.
            match at_once(&key(2 * n)) {
                Ok(found) => assert_eq!(found, Some(entry(n).1)),
                Err(_) => assert!(read_at(&file, &mut [0], 0, Wait::No).is_err()),
            }
        }
        for caching in [Caching::Cached, Caching::Uncached] {
            assert!(all(&part, caching).map(Result::unwrap).eq((0..RECORDS).map(entry)));
            let some = part.range(&key(1001), &key(3000), caching);
            assert!(some.map(Result::unwrap).eq((501..1500).map(entry)));
        }
        drop((part, file));
        assert!(!folder.path_of(info.id).exists());
        // Its descriptor would keep the space in use.
        let open_files = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let mut targets = open_files.filter_map(|link| fs::read_link(link.path()).ok());
        assert!(!targets.any(|target| target.starts_with(dir.path())));
    }
}

#[test]
fn only_data_that_shrinks_is_compressed() {
    let noise = |n| (key(n), Some(Vec::from_iter((0..200).map(|_| rand::random::<u8>())).into()));
    assert!(!compression::is_worthwhile(&Vec::from_iter((0..1000).map(noise))));
    assert!(compression::is_worthwhile(&Vec::from_iter((0..1000).map(entry))));
}

#[test]
fn damage_is_reported_with_its_range_and_all_else_can_be_read() {
    for is_fresh in [true, false] {
        let dir = tempfile::tempdir().unwrap();
        let (folder, part) = write(&dir, is_fresh);
        let path = folder.path_of(part.table.info.id);
        let mut bytes = fs::read(&path).unwrap();
        bytes[50_000] ^= 1;
        fs::write(&path, bytes).unwrap();
        assert!(!part.table.matches_checksum().unwrap());

        let damage = all(&part, Caching::Uncached).find_map(Result::err).unwrap();
        let is_lost = |(key, _): &Entry| damage.start[..] <= key[..] && key[..] < damage.end[..];
        assert!(damage.is_lasting);
        assert!((1..150).contains(&(0..RECORDS).map(entry).filter(is_lost).count()));
        let before = part.range(&[], &damage.start, Caching::Cached);
        let rest = before.chain(part.range(&damage.end, b"l", Caching::Cached));
        assert!(rest.map(Result::unwrap).eq((0..RECORDS).map(entry).filter(|it| !is_lost(it))));
    }
}

#[test]
fn a_run_forgets_what_is_cut_out_and_a_manifest_keeps_the_rest() {
    let dir = tempfile::tempdir().unwrap();
    let (folder, part) = write(&dir, true);
    let mut run = Run { id: 1, parts: vec![part] };
    run.replace((&key(100), &key(200)), None, |_| 50);
    run.replace((&key(150), &key(300)), None, |_| 50);
    assert!(run.parts.len() == 2 && !run.parts.iter().any(Part::is_whole));

    let written = Manifest { runs: vec![run.into()], ..Manifest::new(7) };
    let bytes = written.encode();
    let manifest = Manifest::decode(&bytes, &folder).unwrap();
    assert_eq!((manifest.sequence, manifest.encode()), (7, bytes));
    let read = |part: &Part| all(part, Caching::Cached);
    let left = range(&manifest.runs, (&[], b"l"), read).map(Result::unwrap);
    assert!(left.eq((0..50).chain(150..RECORDS).map(entry)));
    let get = |n| get(&manifest.runs, &Key::from_slice(&key(n))).unwrap();
    assert_eq!([98, 102, 298, 302].map(|n| get(n).is_some()), [true, false, false, true]);
}
