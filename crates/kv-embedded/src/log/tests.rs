use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::changes::{self, Body, Change};

#[test]
fn a_patch_rebuilds_the_value_whatever_has_changed() {
    let (mut rng, mut patches) = (SmallRng::seed_from_u64(1), 0);
    for _ in 0..5000 {
        let old = Vec::from_iter((0..rng.random_range(1..3000)).map(|_| rng.random_range(0..4u8)));
        let mut new = old.clone();
        for _ in 0..rng.random_range(0..4) {
            let at = rng.random_range(0..new.len());
            let end = (at + rng.random_range(0..70)).min(new.len());
            let len = if rng.random() { (end - at).max(1) } else { rng.random_range(1..70) };
            new.splice(at..end, vec![9; len]);
        }
        let mut body = Body::with_capacity(0);
        body.add(b"key", Some(&new), Some((5, &old)));
        let body = body.finish(3);
        assert!(body.len() <= 8 + changes::CHANGE_OVERHEAD_BYTES + 3 + new.len());
        let mut rebuilt = Vec::new();
        match changes::decode(&body).map(|(freed, mut all)| (freed, all.pop(), all.len())) {
            Some((3, Some((b"key", Change::Put(value))), 0)) => rebuilt.extend(value),
            Some((3, Some((b"key", Change::Patch { base: 5, steps })), 0)) => {
                changes::apply_patch(&old, steps, &mut rebuilt).unwrap();
                patches += 1;
            }
            _ => panic!("it reads as something else"),
        }
        assert_eq!(rebuilt, new);
    }
    assert!(patches > 3000);
}
