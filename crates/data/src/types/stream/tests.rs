//! What clients cannot see of streams: that no record is leaked, what commands cost, and that a
//! stream can be rebuilt from its pieces.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::tests::Bench;
use crate::types::tree::Direction::Forward;

const KEY: Bytes = Bytes::from_static(b"s");
const EVERY: (Direction, u64) = (Forward, u64::MAX);

fn id(ms: u64) -> StreamId {
    StreamId { ms, sequence: 0 }
}

/// Changes a stream in a transaction of its own, and returns the work that took.
fn edit(
    bench: &Bench,
    key: &Bytes,
    change: impl FnOnce(&mut Txn, &mut Stream) -> Result<()>,
) -> u64 {
    bench.run(|txn| {
        let mut stream = match Entry::open(txn, 0, key)? {
            entry if entry.exists() => Stream::of(entry)?.unwrap(),
            entry => Stream::create(txn, entry)?,
        };
        change(txn, &mut stream)?;
        stream.save(txn)?;
        Ok(txn.work())
    })
}

fn add(txn: &mut Txn, stream: &mut Stream, count: u64, value_bytes: usize) -> Result<()> {
    let fields = ["field".into(), vec![b'v'; value_bytes].into()];
    for _ in 0..count {
        let next = id(stream.counters().last_id.ms + 1);
        assert!(stream.append(txn, next, &fields, NodeLimits::default())?);
    }
    Ok(())
}

/// Names that agree for longer than a separator or a leaf holds.
fn name(n: u64) -> Bytes {
    [vec![0; [0, 0, 70, 300, 20_000][n as usize % 5]], n.to_string().into()].concat().into()
}

#[test]
fn groups_match_a_model_and_leak_nothing() {
    type Model = BTreeMap<Bytes, BTreeMap<StreamId, Bytes>>;
    let (bench, mut rng, mut model) = (Bench::new(), SmallRng::seed_from_u64(1), Model::new());
    for _ in 0..400 {
        edit(&bench, &KEY, |txn, stream| {
            let (group_name, who) = (name(rng.random_range(0..8)), name(rng.random_range(0..60)));
            let is_new = stream.add_group(txn, &group_name, StreamId::ZERO, None)?.is_some();
            assert_eq!(is_new, !model.contains_key(&group_name));
            let group = stream.group(txn, &group_name)?.unwrap();
            let (consumer, _) = stream.add_consumer(txn, &group, &who)?;
            stream.put_consumer(txn, &group, &consumer)?;
            let (owners, from) =
                (model.entry(group_name.clone()).or_default(), rng.random_range(0..600));
            match rng.random_range(0..40) {
                0 => {
                    model.remove(&group_name);
                    return stream.remove_group(txn, &group);
                }
                1..5 => {
                    let own = owners.extract_if(.., |_, owner| *owner == who).count() as u64;
                    assert_eq!(stream.remove_consumer(txn, &group, &consumer)?, own);
                }
                5..15 => {
                    for id in (from..from + 80).map(id) {
                        assert_eq!(
                            stream.remove_pending(txn, &group, id)?,
                            owners.remove(&id).is_some()
                        );
                    }
                }
                _ => {
                    for id in (from..from + 50).map(id) {
                        let pending =
                            Pending { id, owner: consumer.id(), delivered_at: 1, deliveries: 1 };
                        stream.put_pending(txn, &group, pending)?;
                        owners.insert(id, who.clone());
                    }
                }
            }
            let mut stored = BTreeMap::new();
            let consumers = stream.consumers(txn, &group, 0..u64::MAX)?;
            assert!(consumers.is_sorted_by(|one, next| one.name() < next.name()));
            for consumer in consumers {
                let own = stream.pending(txn, &group, Some(consumer.id()), StreamId::ALL, EVERY)?;
                assert!(own.iter().all(|pending| pending.owner == consumer.id()));
                stored.extend(own.iter().map(|pending| (pending.id, consumer.name().clone())));
            }
            assert!(stored == *owners);
            assert_eq!(stream.pending_count(txn, &group, None)?, stored.len() as u64);
            add(txn, stream, 30, [10, 10, 700][from as usize % 3])?;
            stream.delete(txn, id(rng.random_range(0..stream.top_id().ms))).map(drop)
        });
    }
    edit(&bench, &KEY, |txn, stream| {
        let groups = stream.groups(txn, 0..u64::MAX)?;
        assert!(groups.iter().map(Group::name).eq(model.keys()));
        groups.iter().try_for_each(|group| stream.remove_group(txn, group))?;
        stream.trim(txn, Threshold::MaxLen(0), Trim::Exact).map(drop)
    });
    bench.clock.advance(Duration::from_millis(1));
    bench.sweep();
    assert_eq!(bench.record_tags(), "M");
}

#[test]
fn a_capped_append_costs_the_same_after_traffic_and_with_many_groups() {
    let bench = Bench::new();
    let churn = |txn: &mut Txn, stream: &mut Stream| {
        add(txn, stream, 1, 10)?;
        stream.trim(txn, Threshold::MaxLen(500), Trim::Exact).map(drop)
    };
    let cost = || (0..300).map(|_| edit(&bench, &KEY, churn)).sum::<u64>();
    edit(&bench, &KEY, |txn, stream| add(txn, stream, 500, 10));
    let young = cost();
    edit(&bench, &KEY, |txn, stream| {
        (0..20_000).try_for_each(|_| churn(txn, stream))?;
        (0..2000)
            .try_for_each(|n| stream.add_group(txn, &n.to_string().into(), id(0), None).map(drop))
    });
    let old = cost();
    assert!(old <= young + young / 10, "{young} before, {old} after");
}

#[test]
fn a_stream_is_rebuilt_from_its_pieces() {
    let (bench, copy) = (Bench::new(), Bytes::from_static(b"copy"));
    edit(&bench, &KEY, |txn, stream| {
        add(txn, stream, 300, 20)?;
        stream.delete(txn, id(300))?;
        let group = stream.add_group(txn, &name(3), id(7), Some(7))?.unwrap();
        let (mut consumer, _) = stream.add_consumer(txn, &group, &name(4))?;
        (consumer.seen_at, consumer.active_at) = (9, Some(8));
        stream.put_consumer(txn, &group, &consumer)?;
        let pending = Pending { id: id(7), owner: consumer.id(), delivered_at: 8, deliveries: 2 };
        stream.put_pending(txn, &group, pending)
    });
    let source = |txn: &mut Txn| Ok::<_, Error>(Stream::open(txn, 0, &KEY)?.unwrap());
    for start in [1, 101, 201] {
        edit(&bench, &copy, |txn, stream| {
            for entry in source(txn)?.range(txn, id(start)..=StreamId::MAX, Forward, 100)? {
                assert!(stream.append(txn, entry.id, &entry.fields, NodeLimits::default())?);
            }
            Ok(())
        });
    }
    edit(&bench, &copy, |txn, stream| {
        let mut source = source(txn)?;
        assert!(!stream.set_counters(Counters::default()));
        assert!(stream.set_counters(source.counters()));
        let old = source.groups(txn, 0..1)?.remove(0);
        let group =
            stream.add_group(txn, old.name(), old.last_delivered, old.entries_read)?.unwrap();
        let pending = source.pending(txn, &old, None, StreamId::ALL, EVERY)?[0];
        let old = source.consumers(txn, &old, 0..1)?.remove(0);
        let (mut consumer, _) = stream.add_consumer(txn, &group, old.name())?;
        (consumer.seen_at, consumer.active_at) = (old.seen_at, old.active_at);
        stream.put_consumer(txn, &group, &consumer)?;
        stream.put_pending(txn, &group, Pending { owner: consumer.id(), ..pending })
    });
    let [original, rebuilt] = [KEY, copy].map(|key| {
        bench.run(|txn| {
            let mut stream = Stream::open(txn, 0, &key)?.unwrap();
            let group = stream.group(txn, &name(3))?.unwrap();
            let entries = stream.range(txn, StreamId::ALL, Forward, u64::MAX)?;
            let consumers = stream.consumers(txn, &group, 0..9)?;
            let pending =
                stream.pending(txn, &group, Some(consumers[0].id()), StreamId::ALL, EVERY)?;
            let state = (stream.counters(), stream.groups.len());
            Ok(format!("{state:?} {entries:?} {group:?} {consumers:?} {pending:?}"))
        })
    });
    assert!(original == rebuilt);
}

#[test]
fn a_queue_is_built_in_bounded_steps_while_its_entries_change() {
    let (bench, count) = (Bench::new(), queue::QUEUED_PER_STEP + 2);
    let delivery =
        |owner, ms| Pending { id: id(ms), owner, delivered_at: count - ms, deliveries: 1 };
    edit(&bench, &KEY, |txn, stream| {
        add(txn, stream, count, 1)?;
        let group = stream.add_group(txn, &name(0), id(count), None)?.unwrap();
        let owner = stream.add_consumer(txn, &group, &name(1))?.0.id();
        (1..=count).try_for_each(|ms| stream.put_pending(txn, &group, delivery(owner, ms)))
    });
    // Later ids have been idle for longer. The last two are beyond the first step.
    for (is_whole, expected) in [(false, [count, count - 3]), (true, [count, count - 1])] {
        edit(&bench, &KEY, |txn, stream| {
            let mut group = stream.group(txn, &name(0))?.unwrap();
            stream.extend_queue(txn, &mut group)?;
            assert_eq!(group.is_queued(), is_whole);
            stream.put_pending(txn, &group, Pending::released(id(count), 1))?;
            stream.remove_pending(txn, &group, id(count - 2))?;
            let first = stream.claimable(txn, &group, 0, 2)?;
            assert_eq!(Vec::from_iter(first.iter().map(|pending| pending.id.ms)), expected);
            Ok(())
        });
        bench.run(|txn| {
            let stream = Stream::open(txn, 0, &KEY)?.unwrap();
            stream.audit(txn, &mut Default::default())
        });
    }
}

#[test]
fn a_claim_costs_about_the_same_however_many_entries_are_pending() {
    let cost = |count: u64| {
        let bench = Bench::new();
        edit(&bench, &KEY, |txn, stream| {
            add(txn, stream, count, 1)?;
            let mut group = stream.add_group(txn, &name(0), id(count), None)?.unwrap();
            let owner = stream.add_consumer(txn, &group, &name(1))?.0.id();
            stream.extend_queue(txn, &mut group)?;
            (1..=count).try_for_each(|ms| {
                let delivered_at = if ms == count { 1 } else { txn.now_ms() };
                stream.put_pending(
                    txn,
                    &group,
                    Pending { id: id(ms), owner, delivered_at, deliveries: 1 },
                )
            })
        });
        edit(&bench, &KEY, |txn, stream| {
            let group = stream.group(txn, &name(0))?.unwrap();
            stream.claimable(txn, &group, 1, 10).map(|found| assert_eq!(found.len(), 1))
        })
    };
    let (few, many) = (cost(500), cost(10_000));
    assert!(many <= few * 3, "{few} among few, {many} among many");
}

#[test]
fn producers_that_come_and_go_leave_nothing_behind() {
    let (bench, limits) = (Bench::new(), IdempotenceLimits { seconds: 1, messages: 3 });
    for round in 0..20 {
        edit(&bench, &KEY, |txn, stream| {
            for n in 0..50 {
                let (producer, id) = (Producer(name(round * 10 + n % 10)), id(txn.now_ms()));
                stream.put_message(
                    txn,
                    limits,
                    &producer,
                    (&name(n), StreamId { sequence: n, ..id }),
                )?;
            }
            assert_eq!(stream.producer_count(txn, limits)?, 10);
            // An element for each producer, and two for each message that it may have.
            assert_eq!(stream.groups.len(), 10 * (1 + 2 * 3));
            Ok(())
        });
        bench.clock.advance(Duration::from_secs(1));
    }
}
