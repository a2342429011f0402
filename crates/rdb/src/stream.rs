//! Streams: listpacks of entries, then the consumer groups, and then the idempotent producers.
//!
//! A node starts with its counts and with field names that its entries may share. Each entry is
//! flags, its id less the node's, its fields or only their values, and how many atoms all that was.

use std::io::BufRead;

use bytes::Bytes;

use crate::input::Input;
use crate::listpack::Builder;
use crate::packed::{Packed, Packing};
use crate::value::Sink;
use crate::{
    Consumer, Error, Group, IdempotenceCounts, IdempotenceLimits, Part, Pending, Produced,
    StreamId, StreamInfo,
};

const MALFORMED_NODE: &str = "a node of a stream is malformed";
const DELETED: i64 = 1;
const SAME_FIELDS: i64 = 2;
/// Redis's defaults for `stream-node-max-entries` and `stream-node-max-bytes`.
const MAX_NODE_ENTRIES: usize = 100;
const MAX_NODE_BYTES: usize = 4096;

pub fn read<E: From<Error>>(
    input: &mut Input<impl BufRead>,
    version: u8,
    sink: Sink<E>,
) -> Result<(), E> {
    let (mut len, mut first, mut last) = (0, None, None);
    for _ in 0..input.length()? {
        let (base, node) = (input.string()?, input.node()?);
        let Some(mut node) = Node::open(&base, node) else {
            input.flaw(MALFORMED_NODE)?;
            continue;
        };
        sink(Part::Node)?;
        while let more @ (Some(true) | None) = node.packed.has_more() {
            let Some((flags, id, words)) = more.and_then(|_| node.entry()) else {
                input.flaw(MALFORMED_NODE)?;
                break;
            };
            if flags & DELETED != 0 {
                sink(Part::DeletedEntry(id, words))?;
                continue;
            }
            if last.replace(id) >= Some(id) {
                input.flaw("a stream's entries are out of order")?;
            }
            (len, first) = (len + 1, first.or(last));
            sink(Part::Entry(id, words))?;
        }
    }
    let mut info = StreamInfo { len: input.length()?, last_id: id(input)?, ..Default::default() };
    (info.first_id, info.max_deleted_id, info.entries_added) = match version {
        1 => (first.unwrap_or_default(), StreamId::default(), len),
        _ => (id(input)?, id(input)?, input.length()?),
    };
    if info.len != len || last > Some(info.last_id) || info.entries_added > i64::MAX as u64 {
        input.flaw("a stream's totals disagree with its entries")?;
    }
    sink(Part::Info(info))?;
    for _ in 0..input.length()? {
        read_group(input, version, &info, sink)?;
    }
    if version >= 4 { read_producers(input, sink) } else { Ok(()) }
}

fn read_producers<E: From<Error>>(input: &mut Input<impl BufRead>, sink: Sink<E>) -> Result<(), E> {
    let limits = IdempotenceLimits { seconds: input.length()?, messages: input.length()? };
    if !IdempotenceLimits::SECONDS.contains(&limits.seconds)
        || !IdempotenceLimits::MESSAGES.contains(&limits.messages)
    {
        input.flaw("a stream's limits on idempotence are out of range")?;
    }
    sink(Part::IdempotenceLimits(limits))?;
    for _ in 0..input.length()? {
        sink(Part::Producer(input.string()?))?;
        for _ in 0..input.length()? {
            sink(Part::Produced(Produced { name: input.string()?, id: id(input)? }))?;
        }
    }
    let (added, duplicates) = (input.length()?, input.length()?);
    sink(Part::IdempotenceCounts(IdempotenceCounts { added, duplicates }))
}

fn read_group<E: From<Error>>(
    input: &mut Input<impl BufRead>,
    version: u8,
    info: &StreamInfo,
    sink: Sink<E>,
) -> Result<(), E> {
    let (name, last_id) = (input.string()?, id(input)?);
    let entries_read = match version {
        1 => entries_up_to(last_id, info),
        _ => Some(input.length()?).filter(|count| *count <= i64::MAX as u64),
    };
    sink(Part::Group(Group { name, last_id, entries_read }))?;

    let (pending, mut last) = (input.length()?, None);
    for _ in 0..pending {
        let id = StreamId::from_bytes(input.array()?);
        if last.replace(id) >= Some(id) {
            input.flaw("a group's pending entries are out of order")?;
        }
        let (delivered_at, deliveries) = (input.time()?.unwrap_or(0), input.length()?);
        sink(Part::Pending(Pending { id, delivered_at, deliveries }))?;
    }
    let mut claimed = 0;
    for _ in 0..input.length()? {
        let (name, seen_at) = (input.string()?, input.time()?.unwrap_or(0));
        let active_at = if version >= 3 { input.time()? } else { Some(seen_at) };
        sink(Part::Consumer(Consumer { name, seen_at, active_at }))?;
        for _ in 0..input.length()? {
            sink(Part::Claimed(StreamId::from_bytes(input.array()?)))?;
            claimed += 1;
        }
    }
    for _ in 0..if version >= 5 { input.length()? } else { 0 } {
        sink(Part::Released(StreamId::from_bytes(input.array()?)))?;
        claimed += 1;
    }
    if claimed != pending {
        input.flaw("a group and its consumers disagree on what is pending")?;
    }
    Ok(())
}

fn id(input: &mut Input<impl BufRead>) -> Result<StreamId, Error> {
    Ok(StreamId { ms: input.length()?, seq: input.length()? })
}

/// For streams from before Redis counted what a group has read.
fn entries_up_to(id: StreamId, info: &StreamInfo) -> Option<u64> {
    match id {
        _ if info.len == 0 || id < info.first_id => Some(0),
        _ if id == info.last_id => Some(info.len),
        _ => (id == info.first_id).then_some(1),
    }
}

struct Node {
    base: StreamId,
    names: Vec<Bytes>,
    packed: Packed,
}

impl Node {
    fn open(base: &[u8], node: Bytes) -> Option<Self> {
        let base = StreamId::from_bytes(base.try_into().ok()?);
        let mut packed = Packed::open(Packing::Listpack, node)?;
        let (_live, _deleted) = (packed.int()?, packed.int()?);
        let names = (0..packed.int()?).map(|_| packed.bytes()).collect::<Option<_>>()?;
        (packed.int()? == 0).then_some(Self { base, names, packed })
    }

    fn entry(&mut self) -> Option<(i64, StreamId, Vec<Bytes>)> {
        let Self { base, names, packed } = self;
        let flags = packed.int()?;
        let ms = base.ms.wrapping_add_signed(packed.int()?);
        let seq = base.seq.wrapping_add_signed(packed.int()?);
        let mut words = Vec::new();
        if flags & SAME_FIELDS != 0 {
            for name in names {
                words.extend([name.clone(), packed.bytes()?]);
            }
        } else {
            for _ in 0..packed.int()? {
                words.extend([packed.bytes()?, packed.bytes()?]);
            }
        }
        let _atoms = packed.int()?;
        (!words.is_empty()).then_some((flags, StreamId { ms, seq }, words))
    }
}

/// Divides entries into nodes. The format wants their number first, which takes a pass of its own.
#[derive(Default)]
pub struct NodeCounter {
    pub nodes: u64,
    entries: usize,
    bytes: usize,
}

impl NodeCounter {
    /// Takes an entry's names and values, and returns whether it starts a node.
    pub fn add(&mut self, words: &[Bytes]) -> bool {
        let bytes = words.iter().map(|word| 1 + word.len()).sum::<usize>();
        let starts = self.nodes == 0
            || self.entries == MAX_NODE_ENTRIES
            || self.bytes + bytes > MAX_NODE_BYTES;
        if starts {
            *self = Self { nodes: self.nodes + 1, entries: 0, bytes: 0 };
        }
        (self.entries, self.bytes) = (self.entries + 1, self.bytes + bytes);
        starts
    }
}

/// The listpack of a node whose id is that of its first entry.
pub fn pack(entries: &[(StreamId, Vec<Bytes>)]) -> Vec<u8> {
    let mut node = Builder::new();
    let Some((base, first)) = entries.first() else { return node.finish() };
    let names = || first.iter().step_by(2);
    [entries.len(), 0, first.len() / 2].into_iter().for_each(|count| node.int(count as i64));
    names().for_each(|name| node.text(name));
    node.int(0);
    for (id, words) in entries {
        let is_same = words.iter().step_by(2).eq(names());
        node.int(if is_same { SAME_FIELDS } else { 0 });
        node.int(id.ms.wrapping_sub(base.ms) as i64);
        node.int(id.seq.wrapping_sub(base.seq) as i64);
        let fields = words.len() as i64 / 2;
        if is_same {
            words.iter().skip(1).step_by(2).for_each(|value| node.text(value));
            node.int(3 + fields);
        } else {
            node.int(fields);
            words.iter().for_each(|word| node.text(word));
            node.int(4 + 2 * fields);
        }
    }
    node.finish()
}
