use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use bytes::Bytes;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::keyspace::{self, txn::Txn};
use crate::tests::Bench;
use crate::{Db, Entry, RedisEncoding, Str, slot_of};

fn node(id: &str, epoch: u64, slots: &[RangeInclusive<Slot>]) -> Node {
    let slots = slots.iter().cloned().collect();
    Node { id: id.into(), host: id.into(), port: 1, epoch, slots, is_down: false }
}

fn streaming(masters: &[Node]) -> Cluster {
    let mut cluster = Cluster::default().under(masters).unwrap();
    for shard in &mut cluster.shards {
        (shard.phase, shard.position.replication_id) = (Phase::Streaming, "history".into());
    }
    cluster
}

fn two_masters() -> [Node; 2] {
    [node("a", 1, &[0..=7999]), node("b", 2, &[8000..=16383])]
}

fn members(cluster: &Cluster) -> Vec<(ShardId, &str)> {
    cluster.members().map(|shard| (shard.id, &*shard.node_id)).collect()
}

#[test]
fn a_failover_keeps_the_shard_and_is_not_undone_by_an_old_view() {
    let [a, b] = two_masters();
    let after = streaming(&two_masters()).under(&[node("c", 3, &[0..=7999]), b.clone()]).unwrap();
    assert_eq!(members(&after), [(0, "c"), (1, "b")]);
    assert!(after.shards[0].has_snapshot() && !after.has_steps());
    assert!(after.under(&[a, b]).is_none());
}

#[test]
fn a_shard_is_dropped_only_once_its_slots_are_streamed_from_elsewhere() {
    let mut cluster = streaming(&two_masters());
    assert!(cluster.leaver(&two_masters()[1..]).is_none());
    let alone = [node("b", 3, &[0..=16383])];
    assert_eq!(members(&cluster.under(&alone).unwrap()).len(), 2);
    let (leaver, heirs) = cluster.leaver(&alone).unwrap();
    assert_eq!((leaver.id, Vec::from_iter(heirs.iter().map(|heir| heir.id))), (0, vec![1]));
    cluster.shards[1].phase = Phase::Connecting;
    assert!(cluster.leaver(&alone).is_none());
}

#[test]
fn a_lost_master_without_slots_is_kept_only_for_its_keys() {
    let with = |is_down| [&two_masters()[..], &[Node { is_down, ..node("c", 0, &[]) }]].concat();
    assert_eq!(members(&streaming(&with(true))).len(), 2);
    let mut cluster = streaming(&with(false));
    assert_eq!(members(&cluster.under(&with(true)).unwrap()).len(), 2);
    cluster.shards[2].aside.insert(7);
    assert!(cluster.leaver(&[]).is_none());
    assert_eq!(members(&cluster.under(&with(true)).unwrap()).len(), 3);
}

fn set(txn: &mut Txn, db: Db, name: &Bytes, value: &Bytes) -> Result<()> {
    let mut entry = Entry::open(txn, db, name)?;
    Str::replace(txn, &mut entry, value.clone(), RedisEncoding::Raw, None)
}

fn settle(bench: &Bench, cluster: &mut Cluster) {
    loop {
        while cluster.has_steps() {
            bench.run(|txn| cluster.step(txn));
        }
        let mut slots = cluster.contested_slots().into_iter();
        if !slots.any(|slot| bench.run(|txn| cluster.hand_over(txn, slot))) {
            return;
        }
    }
}

fn shown(bench: &Bench) -> BTreeMap<Bytes, Bytes> {
    bench.run(|txn| {
        let keys = keyspace::scan(txn, 0, 0, 10_000)?.0.into_iter();
        keys.map(|(name, _)| Ok((name.clone(), Str::open(txn, 0, &name)?.get(txn)?.unwrap())))
            .collect()
    })
}

/// Both shards write, delete, trim, flush and reload the same few keys, which is worse than any
/// resharding. Each must always find its own data, and in the end each slot shows its last shard's.
#[test]
fn shards_never_harm_each_others_keys() {
    let key = |tag: u32, n: u32| Bytes::from(format!("{{{tag}}}{n}"));
    for seed in 0..40 {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let bench = if seed % 2 == 0 { Bench::new() } else { Bench::with_regions() };
        let mut cluster = streaming(&two_masters());
        let mut models = [BTreeMap::<Bytes, Bytes>::new(), BTreeMap::new()];
        for round in 0..200 {
            let at = rng.random_range(0..2);
            while cluster.shards[at].has_steps() {
                bench.run(|txn| cluster.shards[at].step(txn));
            }
            // Several commands share a transaction, with no step between them.
            bench.run(|txn| {
                let (shard, model) = (&mut cluster.shards[at], &mut models[at]);
                for _ in 0..rng.random_range(1..4) {
                    let name = key(rng.random_range(0..4), rng.random_range(0..2));
                    let slot = slot_of(&name);
                    let value = Bytes::from(format!("{round:4}").repeat([1, 3000][round % 2]));
                    match rng.random_range(0..20) {
                        0 => shard.flush(txn).map(|()| model.clear())?,
                        1 => {
                            let db = shard.open_incoming(txn)?;
                            set(txn, db, &name, &value)?;
                            shard.switch_to_incoming(txn, &SlotSet::from_iter([slot]))?;
                            *model = BTreeMap::from([(name, value)]);
                        }
                        2..5 => {
                            shard.trim(&SlotSet::from_iter([slot]));
                            model.retain(|name, _| slot_of(name) != slot);
                        }
                        choice => {
                            let db = shard.place(txn, slot)?;
                            let found = Str::open(txn, db, &name)?.get(txn)?;
                            assert!(
                                found.as_ref() == model.get(&name),
                                "seed {seed}, round {round}"
                            );
                            if choice < 12 {
                                Entry::open(txn, db, &name)?.delete(txn)?;
                                model.remove(&name);
                            } else {
                                set(txn, db, &name, &value)?;
                                model.insert(name, value);
                            }
                        }
                    }
                }
                Ok(())
            });
            let slot = slot_of(&key(rng.random_range(0..4), 0));
            bench.run(|txn| cluster.hand_over(txn, slot));
            let mut record = Vec::new();
            cluster.encode(&mut record);
            assert!(Cluster::decode(&mut Reader(&record)).unwrap() == cluster);
        }
        for slot in (0..4).map(|tag| slot_of(&key(tag, 0))) {
            let loser = rng.random_range(0..2);
            cluster.shards[loser].trim(&SlotSet::from_iter([slot]));
            models[loser].retain(|name, _| slot_of(name) != slot);
        }
        settle(&bench, &mut cluster);
        assert!(shown(&bench) == models.into_iter().flatten().collect(), "seed {seed}");
        assert_eq!(bench.run(|txn| cluster.obstacle(txn)), None);
    }
}

#[test]
fn a_large_slot_changes_hands_in_several_steps() {
    let (bench, mut cluster) = (Bench::new(), streaming(&two_masters()));
    let names = Vec::from_iter((0..2500).map(|n| Bytes::from(format!("{{b}}{n}"))));
    let slot = slot_of(b"b");
    assert!(cluster.shards[0].held.contains(slot));
    for (shard, value) in cluster.shards.iter_mut().zip(["old", "new"]) {
        bench.run(|txn| {
            let db = shard.place(txn, slot)?;
            names.iter().try_for_each(|name| set(txn, db, name, &value.into()))
        });
    }
    settle(&bench, &mut cluster);
    assert!(shown(&bench).values().all(|value| value == "old"));
    assert!(bench.run(|txn| cluster.obstacle(txn)).is_some());
    cluster.shards[0].trim(&SlotSet::from_iter([slot]));
    settle(&bench, &mut cluster);
    assert!(shown(&bench).values().eq(names.iter().map(|_| "new")));
}

#[test]
fn a_second_snapshot_replaces_the_keys_a_few_slots_at_a_time() {
    let (bench, mut cluster) = (Bench::new(), streaming(&[node("a", 1, &[0..=16383])]));
    let (shard, names) = (&mut cluster.shards[0], (0..3500).map(|n| Bytes::from(format!("{n}"))));
    bench.run(|txn| {
        let incoming = shard.open_incoming(txn)?;
        for name in names.clone() {
            set(txn, 0, &name, &"old".into())?;
            set(txn, incoming, &name, &"new".into())?;
        }
        shard.switch_to_incoming(txn, &names.clone().map(|name| slot_of(&name)).collect())
    });
    while shard.has_steps() {
        bench.run(|txn| shard.step(txn));
        assert!(shown(&bench).len() > 3490, "{} keys are shown", shown(&bench).len());
    }
    assert!(shown(&bench).values().eq(names.map(|_| "new")));
}
