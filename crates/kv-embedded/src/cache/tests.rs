use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use rutile_kv::Key;

/// Whatever it is asked and however small it is, the cache says the truth or nothing.
#[test]
fn answers_agree_with_a_full_history() {
    for (seed, capacity_bytes) in [(1, 0), (2, 40 << 10), (3, 400 << 10), (4, 8 << 20)] {
        let (cache, mut rng) = (Cache::new(capacity_bytes), SmallRng::seed_from_u64(seed));
        let key = |n: usize| Key::from_slice(format!("key {n}").as_bytes());
        let mut history: Vec<Vec<(Sequence, Option<Bytes>)>> =
            (0..2000).map(|n| vec![(0, (n % 9 == 0).then(|| "old".into()))]).collect();
        cache.load(
            history.iter().enumerate().filter_map(|(n, all)| Some(Ok((key(n), all[0].1.clone()?)))),
        );
        let mut answers = 0;
        for sequence in 1..60_000 {
            let len = [0, 0, 0, 9, 30, 33, 700, MAX_CACHED_VALUE_BYTES + 1][rng.random_range(0..8)];
            let (n, value): (_, Option<Bytes>) = (
                rng.random_range(0..history.len()),
                (len > 0).then(|| vec![sequence as u8; len].into()),
            );
            if cache.knows_absent(&key(n)) {
                assert_eq!(history[n].last().unwrap().1, None, "seed {seed}, step {sequence}");
            }
            cache.write(&key(n), value.as_deref(), sequence);
            history[n].push((sequence, value));

            let (n, view) = (
                rng.random_range(0..history.len()),
                sequence.saturating_sub(rng.random_range(0..3) * 300),
            );
            let truth = &history[n].iter().rfind(|(since, _)| *since <= view).unwrap().1;
            match cache.get(&key(n), view) {
                Some(answer) => {
                    assert_eq!(&answer, truth, "seed {seed}, step {sequence}");
                    answers += 1;
                }
                None => cache.fill(&key(n), truth, view),
            }
        }
        let shards = || cache.shards.iter().map(Mutex::lock);
        assert!(shards().all(|shard| shard.log.segments() == 1 || shard.log.bytes() <= shard.capacity_bytes));
        assert_eq!(shards().all(|shard| shard.is_complete), seed == 4);
        assert!(answers > 0 && (seed < 4 || answers > 40_000), "{answers} answers");
    }
}

#[test]
fn a_store_that_cannot_be_read_in_full_is_not_taken_to_be_complete() {
    let cache = Cache::new(8 << 20);
    cache.load(
        [Ok((Key::from_slice(b"a"), "1".into())), Err(rutile_kv::Error::NotCached)].into_iter(),
    );
    assert_eq!((cache.get(b"a", 0), cache.get(b"b", 0)), (Some(Some("1".into())), None));
}
