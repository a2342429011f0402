//! The tree against a vector, with its invariants, its records and its costs.

use std::collections::BTreeSet;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::tests::Bench;

const TINY: Shape = Shape {
    number: 3,
    leaf_bytes: 64,
    root_bytes: 64,
    max_children: 8,
    max_short_bytes: 12,
    head_bytes: 4,
};
const TINY_SEQUENCE: Shape = Shape { head_bytes: 0, ..TINY };

fn all(txn: &mut Txn, tree: &Tree) -> Result<Vec<Bytes>> {
    tree.cursor(0..u64::MAX, Direction::Forward).collect(txn)
}

fn reopened(tree: &mut Tree) -> Result<Tree> {
    let (owner, mut body) = (tree.object().map(|object| object.id), Vec::new());
    tree.encode(&mut body);
    let body = Bytes::from(body);
    Tree::decode(tree.shape, owner, &body, &mut Reader(&body))
}

/// The records that a walk of the tree reaches.
#[derive(Default)]
struct Reached {
    pages: BTreeSet<Key>,
    blobs: BTreeSet<Key>,
}

/// `edges` says whether the page is the first and the last of its level.
fn walk(txn: &mut Txn, tree: &Tree, page: &Page, edges: [bool; 2], reached: &mut Reached) {
    assert!(!tree.shape.is_overfull(page));
    assert!(edges.contains(&true) || !tree.shape.is_underfull(page));
    for cell_index in 0..page.cells {
        if page.is_leaf() {
            let blob = tree.element(page, cell_index).unwrap().blob;
            assert!(blob.is_none_or(|blob| reached.blobs.insert(blob.first_key())));
            continue;
        }
        let (child, below) =
            (page.child(cell_index).unwrap(), tree.load(txn, page, cell_index).unwrap());
        assert_eq!(child.count, below.count().unwrap());
        assert!(reached.pages.insert(tree.key(child.page).unwrap()));
        let edges = [edges[0] && cell_index == 0, edges[1] && cell_index + 1 == page.cells];
        walk(txn, tree, &below, edges, reached);
    }
}

/// Checks the invariants, and that the store holds the tree's records and no others. Returns the
/// number of pages.
fn check(txn: &mut Txn, tree: &Tree) -> Result<usize> {
    let mut reached = Reached::default();
    walk(txn, tree, &tree.root, [true; 2], &mut reached);
    assert_eq!((tree.len, tree.blobs), (tree.root.count()?, reached.blobs.len() as u64));
    let first_chunk = |key: Key| layout::joined(&key[..key.len() - 4], &[0; 4]);
    let stored = txn.records.scan(b"O", b"P", usize::MAX)?.into_iter().map(|(key, _)| key);
    let (pages, chunks): (BTreeSet<_>, _) = stored.partition(|key| reached.pages.contains(key));
    assert_eq!(chunks.into_iter().map(first_chunk).collect::<BTreeSet<_>>(), reached.blobs);
    Ok(pages.len())
}

/// Elements of two letters, which often share more than a head.
fn random_element(rng: &mut SmallRng, shape: Shape) -> Bytes {
    let shared = match rng.random_range(0..200) {
        0 => 40_000,
        1..20 => shape.max_short_bytes - 3,
        20..50 => shape.head_bytes.saturating_sub(2),
        _ => 0,
    };
    let mut element = vec![rng.random_range(0..3); shared];
    element.extend((0..rng.random_range(0..9)).map(|_| rng.random_range(0..3u8)));
    element.into()
}

fn random_range(rng: &mut SmallRng, len: usize, longest: usize) -> Range<usize> {
    let size = rng.random_range(0..=len.min(longest));
    let start = [0, len - size, rng.random_range(0..=len - size)][rng.random_range(0..3)];
    start..start + size
}

fn wide(range: &Range<usize>) -> Range<u64> {
    range.start as u64..range.end as u64
}

fn random_step(
    txn: &mut Txn,
    rng: &mut SmallRng,
    tree: &mut Tree,
    model: &mut Vec<Bytes>,
    grows: bool,
) -> Result<()> {
    let (is_sorted, mut element) = (tree.shape.head_bytes > 0, random_element(rng, tree.shape));
    let index = random_range(rng, model.len(), 0).start;
    match rng.random_range(0..if grows { 40 } else { 10 }) {
        0 => {
            let longest = if grows { 10 } else { model.len() };
            let range = random_range(rng, model.len(), longest);
            tree.remove_range(txn, wide(&range))?;
            model.drain(range);
        }
        1 => {
            let range = random_range(rng, model.len(), 150);
            let mut read = tree.cursor(wide(&range), Direction::Backward).collect(txn)?;
            read.reverse();
            assert_eq!(read, model[range.clone()]);
            assert_eq!(tree.cursor(wide(&range), Direction::Forward).collect(txn)?, model[range]);
            assert_eq!(tree.get(txn, index as u64)?.as_ref(), model.get(index));
        }
        2..9 if is_sorted => {
            element = model.get(index).filter(|_| rng.random_bool(0.8)).cloned().unwrap_or(element);
            let place = model.binary_search(&element);
            let (Ok(rank) | Err(rank)) = place;
            assert_eq!(tree.rank(txn, &element)?, (rank as u64, place.is_ok()));
            assert_eq!(tree.remove(txn, &element)?, place.map(|at| model.remove(at)).is_ok());
        }
        _ if is_sorted => {
            let place = model.binary_search(&element);
            assert_eq!(tree.insert(txn, &element)?, place.is_err());
            place.unwrap_or_else(|at| {
                model.insert(at, element);
                at
            });
        }
        2..5 => {
            assert_eq!(tree.set(txn, index as u64, &element)?, index < model.len());
            model.get_mut(index).into_iter().for_each(|old| *old = element.clone());
        }
        5..9 => {
            tree.remove_range(txn, index as u64..index as u64 + 1)?;
            model.drain(index..model.len().min(index + 1));
        }
        _ => {
            let count = if rng.random_bool(0.01) { 300 } else { 1 };
            let new: Vec<_> = (0..count).map(|_| random_element(rng, tree.shape)).collect();
            tree.insert_at(txn, index as u64, &new)?;
            model.splice(index..index, new);
        }
    }
    Ok(())
}

#[test]
fn random_changes_match_a_vector_and_leak_nothing() {
    let shapes = [TINY, TINY_SEQUENCE, TINY, TINY_SEQUENCE, Shape::SORTED, Shape::SEQUENCE];
    for (seed, shape) in shapes.into_iter().enumerate() {
        println!("seed {seed}");
        let (bench, mut rng) = (Bench::new(), SmallRng::seed_from_u64(seed as u64));
        let (mut tree, mut model, mut tallest) = (Tree::new(shape, None), Vec::new(), 0);
        for round in 0..90 {
            bench.run(|txn| {
                let grows = round % 30 < 20;
                for _ in 0..if grows { 100 } else { 8 } {
                    random_step(txn, &mut rng, &mut tree, &mut model, grows)?;
                    tree = reopened(&mut tree)?;
                }
                tallest = tallest.max(tree.root.height);
                assert!(all(txn, &tree)? == model);
                check(txn, &tree)
            });
        }
        assert!(tallest >= if shape.number == TINY.number { 3 } else { 1 });
        bench.run(|txn| tree.remove_range(txn, 0..u64::MAX));
        assert!(tree.object().is_none());
        assert_eq!(bench.record_tags(), "");
    }
}

fn numbered(number: u64) -> Vec<u8> {
    [&number.to_be_bytes()[..], b"padding"].concat()
}

fn filled(txn: &mut Txn, shape: Shape, len: u64) -> Result<Tree> {
    let mut tree = Tree::new(shape, None);
    tree.insert_at(txn, 0, (0..len).map(numbered))?;
    Ok(tree)
}

fn work<T>(txn: &mut Txn, action: impl FnOnce(&mut Txn) -> Result<T>) -> u64 {
    let before = txn.work();
    action(txn).unwrap();
    txn.work() - before
}

#[test]
fn any_range_can_go() {
    const LEN: u64 = 700;
    let bench = Bench::new();
    let full = bench.run(|txn| filled(txn, Shape { max_short_bytes: 15, ..TINY_SEQUENCE }, LEN));
    bench.run(|txn| {
        let ends = [0, 1, 4, 23, 25, 191, 192, 193, 385, 575, 577, 698, 699, LEN];
        for (start, end) in ends.into_iter().flat_map(|start| ends.map(|end| (start, end))) {
            let mut tree = full.clone();
            tree.remove_range(txn, start..end)?;
            check(txn, &tree)?;
            let kept = (0..LEN).filter(|index| !(start..end).contains(index));
            assert!(all(txn, &tree)?.into_iter().eq(kept.map(numbered)), "{start}..{end}");
            txn.roll_back();
        }
        Ok(())
    });
}

#[test]
fn pushing_at_an_end_fills_pages() {
    let per_leaf = Shape::SEQUENCE.leaf_bytes / (numbered(0).len() + 1 + END_BYTES);
    for (index, batch) in [(0, 1), (u64::MAX, 1), (0, 2000), (u64::MAX, 2000)] {
        Bench::new().run(|txn| {
            let mut tree = filled(txn, Shape::SEQUENCE, 1)?;
            for _ in 0..6000 / batch {
                tree.insert_at(txn, index, (0..batch).map(numbered))?;
            }
            assert_eq!(check(txn, &tree)?, 6001usize.div_ceil(per_leaf) + 2);
            Ok(())
        });
    }
}

#[test]
fn costs_follow_the_height_and_what_is_removed() {
    const LEN: u64 = 300_000;
    let bench = Bench::new();
    let mut tree = bench.run(|txn| {
        let mut tree = filled(txn, Shape::SORTED, LEN)?;
        assert_eq!(tree.root.height, 3);
        assert_eq!(work(txn, |txn| tree.rank(txn, &numbered(LEN / 3))), 3);
        assert_eq!(work(txn, |txn| tree.get(txn, LEN / 3)), 3);
        assert!(work(txn, |txn| tree.remove_range(txn, 1000..1100)) < 30);
        // A thousand leaves are deleted unread.
        assert!(work(txn, |txn| tree.remove_range(txn, 5000..61_000)) < 1100);
        assert!(work(txn, |txn| tree.keep_range(txn, 10..210)) < 100);
        assert!(all(txn, &tree)?.into_iter().eq((10..210).map(numbered)));
        Ok(tree)
    });
    bench.sweep();
    bench.run(|txn| {
        let pages = check(txn, &tree)?;
        let mut churn = |txn: &mut Txn, numbers: Range<u64>| {
            work(txn, |txn| {
                numbers.into_iter().try_for_each(|number| {
                    tree.insert(txn, &numbered(number))?;
                    tree.remove_range(txn, 0..1)
                })
            })
        };
        let (early, _) = (churn(txn, 1000..2000), churn(txn, 2000..10_000));
        assert!(early < 5000 && churn(txn, 10_000..11_000) < early + 50);
        assert!(check(txn, &tree)? <= pages + 1);
        Ok(())
    });
}

#[test]
fn damage_is_reported_or_harmless() {
    let (bench, mut rng) = (Bench::new(), SmallRng::seed_from_u64(0));
    let (mut sound, mut model, mut reports) = (Tree::new(TINY, None), Vec::new(), 0);
    bench.run(|txn| {
        (0..400).try_for_each(|_| random_step(txn, &mut rng, &mut sound, &mut model, true))
    });
    bench.run(|txn| {
        let mut records = txn.records.scan(b"O", b"P", usize::MAX)?;
        records.retain(|(key, _)| key.starts_with(&sound.key(0).unwrap()[..5]));
        for _ in 0..1500 {
            let (key, record) = &records[rng.random_range(0..records.len())];
            let mut record = record.to_vec();
            let at = rng.random_range(0..record.len());
            record[at] = [rng.random(), record[at] ^ 1, 0, 255][rng.random_range(0..4)];
            txn.records.put(key.clone(), record)?;
            let (mut tree, range) = (sound.clone(), random_range(&mut rng, model.len(), 200));
            let element = &model[range.start.min(model.len() - 1)];
            for result in [
                tree.cursor(wide(&range), Direction::Backward).collect(txn).map(drop),
                tree.rank(txn, element).map(drop),
                tree.remove(txn, element).map(drop),
                tree.insert(txn, element).map(drop),
                tree.remove_range(txn, wide(&range)),
            ] {
                assert!(matches!(result, Ok(()) | Err(Error::Corrupt(_))));
                reports += usize::from(result.is_err());
            }
            txn.roll_back();
        }
        Ok(())
    });
    assert!(reports > 100);
}
