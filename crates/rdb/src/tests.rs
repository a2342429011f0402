use bytes::Bytes;

use crate::input::{CHUNK_BYTES, Input};
use crate::packed::{Packed, Packing};
use crate::payload::{self, Payload};
use crate::*;

fn read_all(file: &[u8]) -> Result<Vec<(Item, Vec<Part>)>, Error> {
    // A tiny buffer makes every primitive arrive in pieces.
    let mut reader = FileReader::open(std::io::BufReader::with_capacity(3, file))?;
    let mut items = Vec::new();
    while let Some(item) = reader.item()? {
        let mut parts = Vec::new();
        reader.value(|part| {
            parts.push(part);
            Ok::<_, Error>(())
        })?;
        items.push((item, parts));
    }
    Ok(items)
}

/// A file with no checksum around one item.
fn file_of(item: &[u8]) -> Vec<u8> {
    [b"REDIS0012", item, &[0xff], &[0; 8]].concat()
}

#[test]
fn a_damaged_array_is_refused() {
    let array = |body: &[u8]| read_all(&file_of(&[b"\x1c\x01a", body].concat()));
    let parts = array(b"\x01\x01\x04\x07\x03\x01x").unwrap().remove(0).1;
    assert_eq!(parts, [Part::Indexed(7, "x".into()), Part::NextIndex(5)]);
    let beyond_the_end = [&b"\x01\x00\x81"[..], &[0xff; 8], b"\x03\x01x"].concat();
    for body in [&b"\x01\x02\x07\x03\x01x"[..], b"\x01\x00\x07\x04\x01x", &beyond_the_end] {
        assert!(matches!(array(body).unwrap_err().cause, Cause::Damaged(_)), "{body:?}");
    }
}

#[test]
fn listpack_entries_come_back_at_every_edge() {
    let edges = [7, 12, 15, 23, 31]
        .into_iter()
        .flat_map(|bits| [(1i64 << bits) - 1, 1 << bits, -(1 << bits), -(1 << bits) - 1]);
    let numbers = edges.chain([0, i64::MIN, i64::MAX]).map(|n| n.to_string());
    let texts =
        [0, 63, 64, 125, 126, 4095, 4096, 16_377, 16_378, 16_379].map(|len| "x".repeat(len));
    let atoms: Vec<String> = numbers.chain(texts).collect();
    let mut builder = listpack::Builder::new();
    atoms.iter().for_each(|atom| builder.text(atom.as_bytes()));
    let mut packed = Packed::open(Packing::Listpack, builder.finish().into()).unwrap();
    for atom in atoms {
        assert_eq!(packed.bytes().unwrap(), atom);
    }
    assert_eq!(packed.has_more(), Some(false));
}

#[test]
fn a_compressed_string_is_expanded_in_bounded_chunks() {
    // "abc", and then matches of 264 bytes at a distance of 3.
    let matches = 20_000;
    let packed = [&b"\x02abc"[..], &b"\xe0\xff\x02".repeat(matches)].concat();
    let len = 3 + 264 * matches;
    let lengths = [packed.len(), len].map(|n| [&[0x80][..], &(n as u32).to_be_bytes()].concat());
    let string = [&[0xc3][..], &lengths.concat(), &packed].concat();
    let mut chunks = Vec::new();
    let keep = |chunk| {
        chunks.push(chunk);
        Ok::<_, Error>(())
    };
    Input::new(&string[..]).chunks(keep).unwrap();
    assert!(chunks.iter().all(|chunk| chunk.len() < 2 * CHUNK_BYTES));
    assert!(chunks.concat() == b"abc".repeat(len / 3));
}

#[test]
fn encodings_that_no_current_release_writes_are_read() {
    let field = |expires_at| Part::Field { name: "f".into(), value: "v".into(), expires_at };
    let scored = |member: &'static str, score| Part::Scored(member.into(), score);
    let cases: [(&[u8], Vec<Part>); 5] = [
        (
            b"\x03\x01k\x02\x01a\x031.5\x01b\xff",
            vec![scored("a", 1.5), scored("b", -f64::INFINITY)],
        ),
        (b"\x09\x01k\x09\x01\x01f\x01\x02v??\xff", vec![field(None)]),
        (b"\x0a\x01k\x0e\x0e\0\0\0\x0a\0\0\0\x01\0\0\xfe\xfb\xff", vec![Part::Member("-5".into())]),
        (b"\x16\x01k\x01\x09\x01f\x01v", vec![field(Some(9))]),
        (b"\x17\x01k\x0f\x0f\0\0\0\x03\0\x81f\x02\x81v\x02\x09\x01\xff", vec![field(Some(9))]),
    ];
    for (item, parts) in cases {
        assert_eq!(read_all(&file_of(item)).unwrap()[0].1, parts);
    }
}

#[test]
fn a_refusal_gives_its_offset_and_cause() {
    let cases: [(Vec<u8>, &str); 7] = [
        (b"*1\r\n$4\r\nPING\r\n".into(), "at offset 0: the data is damaged: it does not start as"),
        (b"REDIS0099".into(), "at offset 0: RDB version 99 is not supported"),
        (
            file_of(b"\x07\x03doc\x81\x45\xe2\x52\x38\xdf\x91\x2c\x05"),
            "at offset 9: the module type ReJSON-RL (version 5), in key \"doc\", is not supported",
        ),
        (
            file_of(b"\x07\x03doc\x81\x30\x16\xe5\xa2\x89\x82\x14\x04"),
            "at offset 9: the module type MBbloomCF, in key \"doc\", is not supported",
        ),
        (file_of(b"\x00\x01k\x80\x1f\xff\xff\xff"), "at offset 26: the data ends early"),
        (
            file_of(b"\x00\x01k\x80\xff\xff\xff\xff"),
            "at offset 17: the data is damaged: a string is",
        ),
        (
            file_of(b"\x05\x01k\x01\x01m\0\0\0\0\0\0\xf8\x7f"),
            "at offset 23: the data is damaged: a score",
        ),
    ];
    for (file, start) in cases {
        let message = read_all(&file).unwrap_err().to_string();
        assert!(message.starts_with(start), "{message}");
    }
}

#[test]
fn a_written_stream_is_read_back() {
    let entry = |n: u64| {
        let words = [format!("f{}", n % 7 / 6), "v".repeat(n as usize)].map(Bytes::from);
        (StreamId { ms: 5 + n / 3, seq: n % 3 }, words.to_vec())
    };
    let (entries, mut counter) = (Vec::from_iter((0..300).map(entry)), NodeCounter::default());
    assert!(entries.iter().filter(|(_, words)| counter.add(words)).count() > 3);
    let (first_id, last_id) = (entries[0].0, entries[299].0);
    let info = StreamInfo { len: 300, first_id, last_id, entries_added: 301, ..Default::default() };
    let group = Group { name: "g".into(), last_id, entries_read: None };
    let pending = Pending { id: first_id, delivered_at: 7, deliveries: 2 };
    let consumer = Consumer { name: "c".into(), seen_at: 8, active_at: None };

    let mut writer = Writer::file(Vec::new()).unwrap();
    writer
        .begin(b"s", Head::Stream { nodes: counter.nodes, version: crate::Version::Redis72 })
        .unwrap();
    entries.iter().for_each(|(id, words)| writer.entry(*id, words.clone()).unwrap());
    writer.info(&info, 1).and(writer.group(&group, 1)).and(writer.pending(&pending)).unwrap();
    writer.count(1).and(writer.consumer(&consumer, 1)).and(writer.claimed(first_id)).unwrap();

    let mut parts = Vec::from_iter(entries.into_iter().map(|(id, words)| Part::Entry(id, words)));
    parts.extend([Part::Info(info), Part::Group(group), Part::Pending(pending)]);
    parts.extend([Part::Consumer(consumer), Part::Claimed(first_id)]);
    let mut read = read_all(&writer.finish().unwrap()).unwrap().remove(0).1;
    assert_eq!(read.extract_if(.., |part| *part == Part::Node).count() as u64, counter.nodes);
    assert_eq!(read, parts);
}

#[test]
fn a_written_module_value_is_read_back() -> std::io::Result<()> {
    let piece = vec![7; CHUNK_BYTES];
    let mut writer = Writer::file(Vec::new())?;
    writer.begin(b"doc", Head::Module { kind: Kind::Json, version: 3 })?;
    writer.module_unsigned(u64::MAX)?;
    writer.module_float(0.5)?;
    writer.module_double(-2.0)?;
    writer.module_string(b"12")?;
    writer.begin_module_string(
        3 * CHUNK_BYTES as u64,
        Some(3 * Writer::<Vec<u8>>::packed_len(&piece)),
    )?;
    (0..3).try_for_each(|_| writer.packed_chunk(&piece))?;
    writer.end_module()?;
    let file = writer.finish()?;
    assert!(file[9..].starts_with(b"\x07\x03doc\x81\x45\xe2\x52\x38\xdf\x91\x2c\x03"));

    use ModulePart::*;
    let mut parts = vec![Version(3), Unsigned(u64::MAX), Float(0.5), Double(-2.0)];
    parts.extend([Chunk("12".into()), EndOfString]);
    parts.extend(std::iter::repeat_n(Chunk(piece.into()), 3).chain([EndOfString, End]));
    let (item, read) = read_all(&file).unwrap().remove(0);
    assert!(matches!(item, Item::Key(Key { kind: Kind::Json, .. })));
    assert!(read.into_iter().eq(parts.into_iter().map(Part::Module)));
    Ok(())
}

#[test]
fn libraries_travel_in_a_checked_payload() {
    let (mut bytes, mut sources) = (payload::of_libraries(["one", "two"]), Vec::new());
    let keep = |source| {
        sources.push(source);
        Ok::<_, Error>(())
    };
    Payload::open(&bytes).unwrap().libraries(keep).unwrap();
    assert_eq!(sources, ["one", "two"]);
    bytes[2] ^= 1;
    assert!(Payload::open(&bytes).is_none() && Payload::open(b"short").is_none());
}
