//! What clients cannot see of documents: their records, and the work that operations take.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rutile_rdb::payload::Payload;
use rutile_rdb::{Head, ModulePart, Part, Writer};
use rutile_txn::Error;

use super::*;
use crate::tests::Bench;
use crate::{audit, transfer};

const KEY: Bytes = Bytes::from_static(b"document");

fn change<T>(
    txn: &mut Txn,
    action: impl FnOnce(&mut Txn, &mut Document) -> Result<T>,
) -> Result<T> {
    let mut document = Document::open(txn, 0, &KEY)?;
    let result = action(txn, &mut document)?;
    document.save(txn).map(|()| result)
}

fn parsed(text: &str) -> Node {
    Node::parse(text, None).unwrap()
}

fn store(bench: &Bench, root: &Node) {
    bench.run(|txn| change(txn, |txn, document| document.set(txn, &[], root)));
}

fn text(bench: &Bench) -> String {
    bench.run(|txn| {
        let (document, mut writer) = (Document::open(txn, 0, &KEY)?, TextWriter::default());
        document.walk(txn, document.root().unwrap(), &mut |event| {
            writer.write(event);
            Result::Ok(())
        })?;
        Ok(String::from_utf8(writer.out).unwrap())
    })
}

fn problems(bench: &Bench) -> Vec<String> {
    bench.run(|txn| audit::check(txn, &mut |_| true)).problems
}

fn assert_sound(bench: &Bench) {
    assert_eq!(problems(bench), [""; 0]);
}

fn name(text: impl ToString) -> Step {
    Step::Name(text.to_string().into())
}

#[derive(Clone)]
enum Model {
    Integer(i64),
    Text(String),
    Array(Vec<Model>),
    Object(Vec<(String, Model)>),
}

impl Model {
    /// A value of up to about `size` members in all.
    fn random(rng: &mut SmallRng, size: usize) -> Self {
        let len = rng.random_range(0..=size).min([3, 40, usize::MAX][rng.random_range(0..3)]);
        let member = |rng: &mut SmallRng| Self::random(rng, size / (len + 1));
        match rng.random_range(0..if size > 0 { 8 } else { 2 }) {
            0 => Self::Integer(rng.random_range(-300..70_000)),
            1 => Self::Text(Self::word(rng)),
            2..5 => Self::Array((0..len).map(|_| member(rng)).collect()),
            _ => Self::Object(
                (0..len).map(|n| (format!("{n}{}", Self::word(rng)), member(rng))).collect(),
            ),
        }
    }

    /// Now and then it is too long for the index, for a page or for a chunk.
    fn word(rng: &mut SmallRng) -> String {
        let long = [40, 440, 460, 1500, 10_000][rng.random_range(0..5)];
        "é".repeat(if rng.random_ratio(1, 30) { long } else { rng.random_range(0..8) })
    }

    fn text(&self) -> String {
        match self {
            Self::Integer(number) => number.to_string(),
            Self::Text(text) => format!("\"{text}\""),
            Self::Array(all) => {
                format!("[{}]", Vec::from_iter(all.iter().map(Self::text)).join(","))
            }
            Self::Object(all) => {
                let members =
                    all.iter().map(|(name, value)| format!("\"{name}\":{}", value.text()));
                format!("{{{}}}", Vec::from_iter(members).join(","))
            }
        }
    }

    fn pick(&mut self, rng: &mut SmallRng, location: &mut Vec<Step>) -> &mut Self {
        let len = match self {
            Self::Array(all) => all.len(),
            Self::Object(all) => all.len(),
            _ => 0,
        };
        if len == 0 || rng.random_ratio(1, 3) {
            return self;
        }
        let at = rng.random_range(0..len);
        let (step, member) = match self {
            Self::Array(all) => (Step::Index(at as u64), &mut all[at]),
            Self::Object(all) => (name(&all[at].0), &mut all[at].1),
            _ => unreachable!(),
        };
        location.push(step);
        member.pick(rng, location)
    }

    /// Makes one random change to both.
    fn change(
        &mut self,
        rng: &mut SmallRng,
        txn: &mut Txn,
        document: &mut Document,
    ) -> Result<bool> {
        let size = [0, 0, 5, 100, 1500][rng.random_range(0..5)];
        let (new, mut location) = (Self::random(rng, size), Vec::new());
        let (node, choice) = (parsed(&new.text()), rng.random_range(0..20));
        match (self.pick(rng, &mut location), choice) {
            (Self::Text(text), ..12) => {
                let suffix = Self::word(rng);
                text.push_str(&suffix);
                document.append_text(txn, &location, suffix.as_bytes())
            }
            (Self::Array(all), ..10) => {
                let (at, count) = (rng.random_range(0..=all.len()), if size == 0 { 30 } else { 1 });
                all.splice(at..at, vec![new; count]);
                document.insert(txn, &location, at as u64, &vec![node; count])
            }
            (Self::Array(all), 10..12) => {
                let end = rng.random_range(0..=all.len());
                let start = rng.random_range(0..=end);
                *all = all[start..end].to_vec();
                document.trim(txn, &location, start as u64..end as u64)
            }
            (Self::Array(all), 12..19) if !all.is_empty() => {
                let at = rng.random_range(0..all.len());
                all.remove(at);
                document.remove(txn, &[location, vec![Step::Index(at as u64)]].concat())
            }
            (Self::Object(all), ..10) => {
                let name = format!("{}+{}", Self::word(rng), rng.random::<u64>());
                all.push((name.clone(), new));
                document.add(txn, &location, &name.into(), &node)
            }
            (Self::Object(all), 10..19) if !all.is_empty() => {
                let count = [1, 1, all.len() - 1][rng.random_range(0..3)];
                (0..count).try_fold(true, |are_removed, _| {
                    let (removed, _) = all.swap_remove(rng.random_range(0..all.len()));
                    Ok(document.remove(txn, &[&location[..], &[name(removed)]].concat())?
                        && are_removed)
                })
            }
            (old, _) => {
                *old = new;
                document.set(txn, &location, &node)
            }
        }
    }
}

#[test]
fn random_changes_match_a_model_and_leave_no_record_behind() {
    for seed in 0..6 {
        let bench = if seed % 2 == 0 { Bench::new() } else { Bench::with_regions() };
        let (mut rng, mut model) = (SmallRng::seed_from_u64(seed), Model::Object(Vec::new()));
        store(&bench, &Node::EMPTY_OBJECT);
        for round in 0..120 {
            bench.run(|txn| {
                change(txn, |txn, document| {
                    for _ in 0..rng.random_range(1..4) {
                        assert!(
                            model.change(&mut rng, txn, document)?,
                            "seed {seed}, round {round}"
                        );
                    }
                    Ok(())
                })
            });
            assert!(text(&bench) == model.text(), "seed {seed}, round {round}");
            assert_sound(&bench);
        }
        let records = bench.run(|txn| txn.records.scan(b"A", b"Z", usize::MAX));
        assert!(records.iter().all(|(_, value)| value.len() <= 16 << 10), "seed {seed}");
        bench.run(|txn| Document::open(txn, 0, &KEY)?.delete(txn));
        bench.sweep();
        assert_eq!(bench.record_tags(), "");
    }
}

#[test]
fn a_document_is_one_record_while_it_is_small_and_again_once_it_has_shrunk() {
    let bench = Bench::new();
    store(&bench, &parsed(&format!(r#"{{"text":"{}","list":[1]}}"#, "x".repeat(3000))));
    let grow = |count| {
        let values = vec![parsed("1000"); count];
        bench.run(|txn| change(txn, |txn, it| it.insert(txn, &[name("list")], 0, &values)));
    };
    grow(300);
    assert_eq!(bench.record_tags(), "M");
    grow(3000);
    assert!(bench.record_tags().contains('O'));
    bench.run(|txn| change(txn, |txn, it| it.remove(txn, &[name("text")])));
    bench.run(|txn| change(txn, |txn, it| it.trim(txn, &[name("list")], 0..2)));
    bench.sweep();
    assert_eq!((bench.record_tags(), text(&bench)), ("M".into(), r#"{"list":[1000,1000]}"#.into()));
}

/// Reading one value, and replacing it, must each take only a few records.
fn assert_cheap(bench: &Bench, location: &[Step], shape: &str) {
    /// A unit is a record or 1 KiB of it. Reading the whole document takes thousands.
    const MOST_WORK: u64 = 16;
    let reading = bench.run(|txn| {
        let (document, before) = (Document::open(txn, 0, &KEY)?, txn.work());
        assert!(document.bytes() > 1 << 20 && document.get(txn, location)?.is_some(), "{shape}");
        Ok(txn.work() - before)
    });
    let written = bench.run(|txn| {
        let before = txn.work();
        assert!(change(txn, |txn, document| document.set(txn, location, &parsed("7")))?);
        Ok(txn.work() - before - location.len() as u64)
    });
    assert!(reading <= MOST_WORK && written <= 2 * MOST_WORK, "{shape}: {reading}, {written}");
    assert_sound(bench);
}

#[test]
fn the_work_for_one_value_does_not_depend_on_the_size_or_the_shape() {
    const COUNT: u64 = 100_000;
    let (bench, value) = (Bench::new(), format!("\"{}\"", "v".repeat(30)));
    let fields = Vec::from_iter((0..COUNT).map(|n| format!("\"field{n}\":{value}")));
    store(&bench, &parsed(&format!("{{{}}}", fields.join(","))));
    assert_cheap(&bench, &[name("field54321")], "a flat object");
    store(
        &bench,
        &parsed(&format!("{{\"all\":[{}]}}", vec![&value[..]; COUNT as usize].join(","))),
    );
    assert_cheap(&bench, &[name("all"), Step::Index(COUNT / 2)], "a long array");
    store(&bench, &parsed(&(0..16).fold(value, |half, _| format!("[{half},{half}]"))));
    assert_cheap(&bench, &vec![Step::Index(1); 16], "a binary tree");
}

#[test]
fn a_tree_that_has_grown_level_by_level_is_as_cheap() {
    const DEPTH: u32 = 14;
    let (bench, leaf) = (Bench::new(), format!("\"{}\"", "v".repeat(70)));
    let fork = parsed(&format!("[{leaf},{leaf}]"));
    for depth in 0..DEPTH {
        bench.run(|txn| {
            change(txn, |txn, document| {
                (0..1u64 << depth).try_for_each(|bits| {
                    let location =
                        Vec::from_iter((0..depth).map(|bit| Step::Index(bits >> bit & 1)));
                    document.set(txn, &location, &fork).map(drop)
                })
            })
        });
    }
    assert_cheap(&bench, &vec![Step::Index(1); DEPTH as usize], "a grown tree");
}

#[test]
fn appending_to_a_long_string_does_not_read_it() {
    let bench = Bench::new();
    store(&bench, &parsed(&format!("[\"{}\"]", "x".repeat(4 << 20))));
    let work = bench.run(|txn| {
        change(txn, |txn, document| document.append_text(txn, &[Step::Index(0)], b"end"))?;
        Ok(txn.work())
    });
    assert!(work < 100, "{work}");
    assert!(text(&bench).ends_with("xxend\"]"));
}

#[test]
fn the_check_notices_a_missing_record_of_any_kind() {
    let fields = Vec::from_iter((0..400).map(|n| format!("\"field{n}\":{n}"))).join(",");
    let root = parsed(&format!("[{{{fields}}},\"{}\"]", "x".repeat(20_000)));
    let objects = |txn: &mut Txn| txn.records.scan(b"O", b"P", usize::MAX);
    for lost in 0.. {
        let bench = Bench::new();
        store(&bench, &root);
        let Some((key, _)) = bench.run(objects).into_iter().nth(lost) else {
            return assert!(lost > 6, "only {lost} records");
        };
        bench.run(|txn| txn.records.delete(key, 0));
        assert_eq!(problems(&bench).len(), 1, "record {lost}");
    }
}

fn dump(bench: &Bench) -> Vec<u8> {
    bench.run(|txn| {
        let entry = Entry::open(txn, 0, &KEY)?;
        Ok(transfer::dump(txn, entry).unwrap())
    })
}

/// `None` if the payload is refused as malformed.
fn restored(payload: &[u8]) -> Option<Bench> {
    let bench = Bench::new();
    let is_taken =
        bench.run(|txn| match transfer::restore(txn, 0, &KEY, Payload::open(payload).unwrap()) {
            Err(transfer::TransferError::Txn(Error::Malformed(_))) => Ok(false),
            result => Ok(result.map(|()| true).unwrap()),
        });
    is_taken.then_some(bench).inspect(assert_sound)
}

#[test]
fn a_document_is_dumped_as_text_unless_that_would_change_a_float() {
    let many = |element: &str| format!("[{}]", vec![element; 200_000].join(","));
    for (source, floats, version) in [
        (
            r#"{"a":[1,2.5,"\n\u0001é"],"b":[0.1,1e300],"c":[1.5],"d":[-5,18446744073709551615]}"#
                .into(),
            None,
            3,
        ),
        (many(r#"{"name":"value"}"#), None, 3),
        (
            r#"[[0.1],-70000,[-1,300],[200],[4e9,1e-9],18446744073709551615,{"a":null},true]"#
                .into(),
            Some(Packing::F32),
            4,
        ),
        (
            r#"[[0.0999755859375],[-1,300],[200],[18446744073709551615],[-9007199254740993]]"#
                .into(),
            None,
            4,
        ),
        ("[1.5]".into(), Some(Packing::F64), 4),
        (many("[0.1,7]"), Some(Packing::Bf16), 4),
    ] {
        let bench = Bench::new();
        store(&bench, &Node::parse(&source, floats).unwrap());
        let (payload, mut parts) = (dump(&bench), Vec::new());
        let read = Payload::open(&payload).unwrap().value(|_, part| {
            parts.push(part);
            Ok::<_, rutile_rdb::Error>(())
        });
        assert!(
            read.is_ok() && parts[0] == Part::Module(ModulePart::Version(version)),
            "{source:.80}"
        );
        let copy = restored(&payload).unwrap();
        assert!(text(&copy) == text(&bench) && dump(&copy) == payload, "{source:.80}");
    }
}

#[test]
fn a_copy_does_not_pack_an_array_that_was_left_with_only_numbers() {
    let bench = Bench::new();
    store(&bench, &parsed(r#"[1.5,"other"]"#));
    bench.run(|txn| change(txn, |txn, document| document.remove(txn, &[Step::Index(1)])));
    let copy = restored(&dump(&bench)).unwrap();
    let found = copy.run(|txn| Document::open(txn, 0, &KEY)?.get(txn, &[Step::Index(0)]));
    assert_eq!(found.unwrap().packing, Packing::Mixed);
}

enum Item<'a> {
    Count(u64),
    Float(f64),
    Text(&'a [u8]),
}

fn payload(version: u16, items: &[Item]) -> Vec<u8> {
    let mut writer = Writer::payload(Vec::new());
    writer.begin(b"", Head::Module { kind: rutile_rdb::Kind::Json, version }).unwrap();
    for item in items {
        let written = match item {
            Item::Count(number) => writer.module_unsigned(*number),
            Item::Float(number) => writer.module_double(*number),
            Item::Text(text) => writer.module_string(text),
        };
        written.unwrap();
    }
    writer.end_module().and_then(|()| writer.finish()).unwrap()
}

#[test]
fn the_earlier_serializations_are_read() {
    use Item::{Count, Float, Text};
    const DOCUMENT: &str = r#"{"a":[-2,0.5,"x",true,null]}"#;
    let object = [Count(32), Count(1), Count(128), Text(b"a"), Count(64), Count(5)];
    let numbers = [Count(8), Count(-2i64 as u64), Count(4), Float(0.5)];
    let others = [Count(2), Text(b"x"), Count(16), Text(b"1"), Count(1)];
    for payload in [
        payload(0, &Vec::from_iter(object.into_iter().chain(numbers).chain(others))),
        payload(2, &[Text(DOCUMENT.as_bytes()), Count(0)]),
        payload(2, &[Text(DOCUMENT.as_bytes()), Count(1), Text(b"index"), Text(b"field")]),
        payload(3, &[Text(DOCUMENT.as_bytes())]),
    ] {
        assert_eq!(text(&restored(&payload).unwrap()), DOCUMENT);
    }
}

#[test]
fn a_serialization_that_is_malformed_or_too_deep_is_refused() {
    use Item::{Count, Text};
    let tagged =
        |depth| Vec::from_iter((0..depth).flat_map(|_| [Count(64), Count(1)]).chain([Count(1)]));
    let cbor = |depth| [vec![0x81; depth], vec![0xf6]].concat();
    for (depth, is_taken) in [(MAX_DEPTH, true), (MAX_DEPTH + 1, false), (100_000, false)] {
        let text = ["[".repeat(depth), "]".repeat(depth)].concat();
        for payload in [
            payload(0, &tagged(depth)),
            payload(3, &[Text(text.as_bytes())]),
            payload(4, &[Text(&cbor(depth))]),
        ] {
            assert_eq!(restored(&payload).is_some(), is_taken, "depth {depth}");
        }
    }
    for payload in [
        payload(0, &[Count(64), Count(u64::MAX)]),
        payload(1, &[Text(b"1")]),
        payload(3, &[]),
        payload(3, &[Text(b"{")]),
        payload(3, &[Text(b"1"), Count(0)]),
        payload(4, &[Text(b"\x9b\xff\xff\xff\xff\xff\xff\xff\xff")]),
        payload(4, &[Text(b"\x61\xff")]),
        payload(4, &[Text(b"\xd8\x55\x43abc")]),
        payload(4, &[Text(b"\xf9\x7c\x00")]),
    ] {
        assert!(restored(&payload).is_none());
    }
}
