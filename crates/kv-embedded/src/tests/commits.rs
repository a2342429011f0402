//! Locks, versions and large commits.

use super::*;
use crate::large_commit::{LargeCommit, MARKER_PREFIX, PIECE_RECORDS};

const MEMBERS: usize = 5 * PIECE_RECORDS;

fn try_put(store: &Embedded, name: &str) -> std::result::Result<(), CommitError> {
    let writes = vec![(key(name), Some("other".into()))];
    store.begin(&[]).unwrap().commit(WriteBatch { writes, ..WriteBatch::default() })
}

/// Creates an object under `o1`, with a record on either side of it, having read `source`.
fn copy() -> WriteBatch {
    let members = (0..MEMBERS).map(|n| key(&format!("o1{n:05}")));
    let keys = [key("meta")].into_iter().chain(members).chain([key("z")]);
    WriteBatch {
        writes: keys.map(|key| (key, Some("copy".into()))).collect(),
        read_set: vec![key("source")],
        conflict_exempt_tag: Some(b'o'),
        unreachable: vec![key("o1")],
        ..WriteBatch::default()
    }
}

fn start_copy(store: &Embedded) -> LargeCommit<'_> {
    let writer = EmbeddedTransaction::begin(&store.shared, &[], Duration::MAX).unwrap();
    LargeCommit::start(writer.into_registration(), copy()).unwrap()
}

fn count(store: &Embedded, prefix: &[u8]) -> usize {
    let end = [prefix, &[0xff]].concat();
    store.snapshot().unwrap().scan(prefix, &end, usize::MAX).unwrap().len()
}

#[test]
fn others_commit_between_the_pieces_of_a_large_batch() {
    let dir = temp_dir();
    let store = open(dir.path());
    let mut commit = start_copy(&store);
    for pieces in 1..=3 {
        assert!(commit.write_piece().unwrap());
        try_put(&store, &format!("unrelated{pieces}")).unwrap();
        assert_eq!(count(&store, b"unrelated"), pieces);
        assert_eq!(count(&store, b"o1"), pieces * PIECE_RECORDS);
        assert_eq!(count(&store, b"meta") + count(&store, b"z"), 0);
        for locked in ["meta", "source"] {
            assert!(matches!(try_put(&store, locked), Err(CommitError::Conflict)));
        }
    }
    commit.finish().unwrap();
    try_put(&store, "source").unwrap();
    drop(store);
    let store = open(dir.path());
    assert_eq!([&b"meta"[..], b"o1", b"z"].map(|prefix| count(&store, prefix)), [1, MEMBERS, 1]);
}

#[test]
fn a_large_batch_goes_in_pieces_unless_it_conflicts() {
    let dir = temp_dir();
    let store = open(dir.path());
    let version = || store.snapshot().unwrap().version().unwrap();
    let stale = store.begin(&[]).unwrap();
    assert_eq!(stale.version(), None);
    try_put(&store, "source").unwrap();
    assert!(matches!(stale.commit(copy()), Err(CommitError::Conflict)));
    let owner = store.begin(&[key("source")]).unwrap();
    assert!(matches!(store.begin(&[]).unwrap().commit(copy()), Err(CommitError::Conflict)));
    assert_eq!((version(), count(&store, b"o1")), (1, 0));

    owner.commit(copy()).unwrap();
    assert_eq!((version(), count(&store, b"o1")), (1 + 5 + 1, MEMBERS));
    assert_eq!(count(&store, MARKER_PREFIX), 0);
}

#[test]
fn a_crash_between_pieces_leaves_nothing() {
    let dir = temp_dir();
    let store = open(dir.path());
    ["o0", "o2"].iter().for_each(|neighbour| try_put(&store, neighbour).unwrap());
    let mut commit = start_copy(&store);
    assert!(commit.write_piece().unwrap() && commit.write_piece().unwrap());
    // Dropping them deletes nothing, so the folder is as a crash would leave it.
    drop(commit);
    assert_eq!((count(&store, MARKER_PREFIX), count(&store, b"o1")), (1, 2 * PIECE_RECORDS));
    drop(store);

    let store = open(dir.path());
    let left = [MARKER_PREFIX, b"meta", b"o1", b"o"].map(|prefix| count(&store, prefix));
    assert_eq!(left, [0, 0, 0, 2]);
    assert_eq!(store.snapshot().unwrap().get(b"o100000").unwrap(), None);
}

/// The next object may get the same prefix, and a marker that came back would have it deleted.
#[test]
fn a_marker_in_a_table_stays_deleted() {
    let dir = temp_dir();
    let store = open(dir.path());
    assert!(start_copy(&store).write_piece().unwrap());
    make_checkpoint(&store);
    drop(store);
    let store = open(dir.path());
    put(&store, "o1 again", "kept");
    make_checkpoint(&store);
    drop(store);
    assert_eq!(count(&open(dir.path()), b"o1"), 1);
}

#[test]
fn a_waiter_for_locks_is_not_overtaken() {
    let dir = temp_dir();
    let store = open(dir.path());
    let owner = store.begin(&[key("a")]).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| drop(store.begin(&[key("a"), key("b")]).unwrap()));
        // Nobody has locked `b`, so this fails only once the other thread is queued for it.
        let deadline = std::time::Instant::now() + Duration::from_secs(60);
        while store.begin_within(&[key("b")], Duration::ZERO, Duration::MAX).is_ok() {
            if std::time::Instant::now() > deadline {
                drop(owner);
                panic!("the waiter is still being overtaken");
            }
            std::thread::yield_now();
        }
        drop(owner);
    });
}

#[test]
fn readers_do_not_need_the_commit_state() {
    let dir = temp_dir();
    let store = open(dir.path());
    try_put(&store, "a").unwrap();
    let (done, wait) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        let _state = store.shared.state.lock();
        scope.spawn(|| {
            let views = [store.snapshot().unwrap(), store.cached_snapshot().unwrap()];
            done.send(views.map(|view| view.get(b"a").unwrap().unwrap())).unwrap();
        });
        assert_eq!(wait.recv_timeout(Duration::from_secs(60)).unwrap(), ["other", "other"]);
    });
}

/// Some transfers overlap and others do not, so commits are numbered and accepted side by side.
#[test]
fn parallel_transfers_keep_their_total() {
    const ACCOUNTS: usize = 12;
    let dir = temp_dir();
    let options = Options { fsync: Fsync::No, ..Options::new(dir.path()) };
    let store = Embedded::open(&options, Clock::system()).unwrap();
    let account = |n: usize| key(&format!("a{:02}", n % ACCOUNTS));
    let balance = |view: &dyn Snapshot, key: &Key| {
        view.get(key).unwrap().map_or(0, |bytes| i64::from_be_bytes(bytes[..].try_into().unwrap()))
    };
    let total =
        |view: &dyn Snapshot| (0..ACCOUNTS).map(|n| balance(view, &account(n))).sum::<i64>();
    let transfer = |worker: usize, n: usize| {
        let mut keys = [account(n), account(n + worker)];
        keys.sort();
        let locks = if worker.is_multiple_of(2) { &keys[..] } else { &[] };
        let transaction = store.begin(locks).unwrap();
        assert_eq!(total(&*transaction), 0);
        let writes = Vec::from_iter(keys.iter().zip([-1, 1]).map(|(key, change)| {
            let new = balance(&*transaction, key) + change;
            (key.clone(), Some(new.to_be_bytes().to_vec().into()))
        }));
        let outcome = transaction.commit(WriteBatch { writes, ..WriteBatch::default() });
        assert!(outcome.is_ok() || locks.is_empty());
        assert_eq!(total(&*store.snapshot().unwrap()), 0);
    };
    std::thread::scope(|scope| {
        for worker in 1..=6 {
            scope.spawn(move || (0..2000).for_each(|n| transfer(worker, n)));
        }
    });
    assert_eq!(total(&*store.pinned_snapshot().unwrap()), 0);
}
