//! Reads a key's type, expiry and content with ordinary commands, since servers serialize and encode
//! the same value in different ways.

use std::slice;
use std::time::SystemTime;

use anyhow::Result;
use bytes::Bytes;
use rutile_resp::{Protocol, Reply};
use sha2::{Digest, Sha256};

use super::connection::{Command, unexpected, word};
use super::side::{Side, scan_page, strings};

/// How many members, or bytes of a string, one command reads.
const PAGE_LEN: usize = 256;
const STRING_PAGE_BYTES: usize = 64 << 10;
/// A server before Redis 7 tells only the time that is left, which gives the expiry this closely.
const ESTIMATE_ERROR_MS: u64 = 2000;
const LAST_ARRAY_INDEX: u64 = u64::MAX - 1;

/// What is kept of a key.
#[derive(Default)]
pub struct Summary {
    /// As TYPE gives it, or empty for a missing key.
    kind: String,
    expires_at: Option<i64>,
    is_expiry_estimated: bool,
    /// The sum of the hashes of its items, and so the same in any order. An item of a list, for one,
    /// includes its index.
    content: u128,
    /// The same for its fields' expiry, or for a stream's consumer groups.
    extras: u128,
    /// It has changed its type or gone while it was being read.
    is_unsteady: bool,
}

impl Summary {
    pub fn difference(first: &Self, second: &Self) -> Option<String> {
        let is_estimated = first.is_expiry_estimated || second.is_expiry_estimated;
        let is_expiry_equal = match (first.expires_at, second.expires_at) {
            (Some(one), Some(other)) if is_estimated => one.abs_diff(other) <= ESTIMATE_ERROR_MS,
            (one, other) => one == other,
        };
        let expiry = |it: &Self| it.expires_at.map_or("none".into(), |at| at.to_string());
        Some(match (&*first.kind, &*second.kind) {
            ("", "") => return None,
            (_, "") => "only in the first".into(),
            ("", _) => "only in the second".into(),
            (one, other) if one != other => format!("the types differ: {one} and {other}"),
            _ if first.is_unsteady || second.is_unsteady => "it keeps changing".into(),
            _ if first.content != second.content => "the values differ".into(),
            ("hash", _) if first.extras != second.extras => "the fields' expiry differs".into(),
            _ if first.extras != second.extras => "the consumer groups differ".into(),
            _ if is_expiry_equal => return None,
            _ => format!("the expiry differs: {} and {}", expiry(first), expiry(second)),
        })
    }
}

/// A read that is still to be done for a key.
enum Read {
    Kind,
    Expiry,
    TimeLeft,
    String {
        from: usize,
    },
    List {
        from: usize,
    },
    SortedSet {
        from: usize,
    },
    Set {
        cursor: Bytes,
    },
    Hash {
        cursor: Bytes,
    },
    FieldExpiry {
        fields: Vec<Bytes>,
    },
    Document,
    Bloom {
        iterator: i64,
    },
    Array {
        from: u64,
    },
    NextIndex,
    Stream {
        from: Bytes,
    },
    StreamInfo,
    Groups,
    Pending {
        group: Bytes,
        from: Bytes,
    },
    /// For a module's type, nothing else is known to work.
    Dump,
}

/// Reads all the keys side by side, with one command for each in each round trip.
pub fn summarize(side: &mut Side, keys: &[Bytes]) -> Result<Vec<Summary>> {
    let mut summaries = Vec::from_iter(keys.iter().map(|_| Summary::default()));
    if !side.has_database() {
        return Ok(summaries);
    }
    let mut due = Vec::from_iter(keys.iter().map(|_| vec![Read::Kind]));
    loop {
        let next = due.iter_mut().enumerate().filter_map(|(at, reads)| Some((at, reads.pop()?)));
        let round: Vec<(usize, Read)> = next.collect();
        if round.is_empty() {
            return Ok(summaries);
        }
        let commands = round.iter().map(|(at, read)| (keys[*at].clone(), read.command(&keys[*at])));
        let commands = Vec::from_iter(commands);
        side.run(&commands, |index, reply| {
            let (at, read) = &round[index];
            let name = || String::from_utf8_lossy(&commands[index].1[0]);
            let taken = read.take(&reply, &mut summaries[*at], &mut due[*at]);
            taken.ok_or_else(|| unexpected(&name(), &reply))
        })?;
    }
}

impl Read {
    fn command(&self, key: &Bytes) -> Command {
        let on_key = |name: &str, rest: &[Bytes]| {
            name.split(' ').map(word).chain([key.clone()]).chain(rest.iter().cloned()).collect()
        };
        let span = |from: &usize, len: usize| [word(from), word(from + len - 1)];
        let count = || [word("COUNT"), word(PAGE_LEN)];
        match self {
            Self::Kind => on_key("TYPE", &[]),
            Self::Expiry => on_key("PEXPIRETIME", &[]),
            Self::TimeLeft => on_key("PTTL", &[]),
            Self::String { from } => on_key("GETRANGE", &span(from, STRING_PAGE_BYTES)),
            Self::List { from } => on_key("LRANGE", &span(from, PAGE_LEN)),
            Self::SortedSet { from } => {
                on_key("ZRANGE", &[&span(from, PAGE_LEN)[..], &[word("WITHSCORES")]].concat())
            }
            Self::Set { cursor } => on_key("SSCAN", &[slice::from_ref(cursor), &count()].concat()),
            Self::Hash { cursor } => on_key("HSCAN", &[slice::from_ref(cursor), &count()].concat()),
            Self::FieldExpiry { fields } => on_key(
                "HPEXPIRETIME",
                &[&[word("FIELDS"), word(fields.len())][..], fields].concat(),
            ),
            Self::Document => on_key("JSON.GET", &[]),
            Self::Bloom { iterator } => on_key("BF.SCANDUMP", &[word(iterator)]),
            Self::Array { from } => on_key(
                "ARSCAN",
                &[word(from), word(LAST_ARRAY_INDEX), word("LIMIT"), word(PAGE_LEN)],
            ),
            Self::NextIndex => on_key("ARNEXT", &[]),
            Self::Stream { from } => {
                on_key("XRANGE", &[[from.clone(), word("+")], count()].concat())
            }
            Self::StreamInfo => on_key("XINFO STREAM", &[]),
            Self::Groups => on_key("XINFO GROUPS", &[]),
            Self::Pending { group, from } => {
                on_key("XPENDING", &[group.clone(), from.clone(), word("+"), word(PAGE_LEN)])
            }
            Self::Dump => on_key("DUMP", &[]),
        }
    }

    /// Adds a reply to the summary, and the reads that it calls for to `due`. `None` for a reply that
    /// makes no sense.
    fn take(&self, reply: &Reply, summary: &mut Summary, due: &mut Vec<Self>) -> Option<()> {
        let Summary { content, extras, .. } = summary;
        match (self, reply) {
            (Self::Expiry, Reply::Error(text)) if is_unknown(text) => due.push(Self::TimeLeft),
            // Such a server has no fields that expire.
            (Self::FieldExpiry { .. }, Reply::Error(text)) if is_unknown(text) => {}
            (_, Reply::Error(text)) => {
                let changes = [
                    &b"WRONGTYPE"[..],
                    b"NOGROUP",
                    b"ERR no such key",
                    b"ERR not found",
                    b"Existing key has wrong",
                ];
                changes.iter().find(|start| text.starts_with(start))?;
                summary.is_unsteady = true;
                due.clear();
            }
            (Self::Kind, Reply::Status(kind)) if kind == "none" => {}
            (Self::Kind, Reply::Status(kind)) => {
                summary.kind = String::from_utf8_lossy(kind).into_owned();
                due.push(Self::Expiry);
                due.extend(Self::first_of(&summary.kind));
            }
            (Self::Expiry | Self::TimeLeft, Reply::Integer(-2)) => summary.kind.clear(),
            (Self::Expiry | Self::TimeLeft, Reply::Integer(-1)) => {}
            (Self::Expiry, Reply::Integer(at)) => summary.expires_at = Some(*at),
            (Self::TimeLeft, Reply::Integer(left)) => {
                let now = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_millis() as i64;
                summary.expires_at = Some(now.saturating_add(*left));
                summary.is_expiry_estimated = true;
            }
            (Self::String { from }, Reply::Bulk(bytes)) => {
                add(content, &[&from.to_be_bytes(), bytes]);
                let is_full = bytes.len() == STRING_PAGE_BYTES;
                due.extend(is_full.then(|| Self::String { from: from + bytes.len() }));
            }
            (Self::List { from }, Reply::Array(page)) => {
                add(content, &[&from.to_be_bytes(), &encoded(reply)]);
                due.extend((page.len() == PAGE_LEN).then(|| Self::List { from: from + PAGE_LEN }));
            }
            (Self::SortedSet { from }, _) => {
                let page = strings(reply)?;
                for [member, score] in page.as_chunks().0 {
                    // Versions print scores differently, and Redis drops the sign of zero in a small set.
                    let score = str::from_utf8(score).ok()?.parse::<f64>().ok()? + 0.0;
                    add(content, &[member, &score.to_be_bytes()]);
                }
                let is_full = page.len() == 2 * PAGE_LEN;
                due.extend(is_full.then(|| Self::SortedSet { from: from + PAGE_LEN }));
            }
            (Self::Set { .. }, _) => {
                let (cursor, members) = scan_page(reply)?;
                members.iter().for_each(|member| add(content, &[member]));
                due.extend((cursor != "0").then_some(Self::Set { cursor }));
            }
            (Self::Hash { .. }, _) => {
                let (cursor, page) = scan_page(reply)?;
                let pairs = page.as_chunks().0;
                pairs.iter().for_each(|[field, value]| add(content, &[field, value]));
                due.extend((cursor != "0").then_some(Self::Hash { cursor }));
                let fields = Vec::from_iter(pairs.iter().map(|[field, _]| field.clone()));
                due.extend((!fields.is_empty()).then_some(Self::FieldExpiry { fields }));
            }
            (Self::FieldExpiry { fields }, Reply::Array(times)) => {
                for (field, time) in fields.iter().zip(times) {
                    if let Reply::Integer(at @ 0..) = time {
                        add(extras, &[field, &at.to_be_bytes()]);
                    }
                }
            }
            (Self::Bloom { .. }, Reply::Array(page)) => {
                let [Reply::Integer(next), Reply::Bulk(chunk)] = &page[..] else { return None };
                add(content, &[&next.to_be_bytes(), chunk]);
                due.extend((*next != 0).then_some(Self::Bloom { iterator: *next }));
            }
            (Self::Array { .. }, Reply::Array(page)) => {
                page.iter().for_each(|element| add(content, &[&encoded(element)]));
                if let Some(last) = page.get(PAGE_LEN - 1) {
                    let last = index_of(items(last)?.first()?)?;
                    due.extend((last < LAST_ARRAY_INDEX).then(|| Self::Array { from: last + 1 }));
                }
            }
            (Self::Stream { .. }, Reply::Array(page)) => {
                page.iter().for_each(|entry| add(content, &[&encoded(entry)]));
                due.extend(next_id(page).map(|from| Self::Stream { from }));
            }
            (Self::StreamInfo, _) => add(content, &[field(reply, "last-generated-id")?]),
            (Self::Groups, Reply::Array(groups)) => {
                for group in groups {
                    let name = field(group, "name")?;
                    add(extras, &[name, field(group, "last-delivered-id")?]);
                    due.push(Self::Pending { group: name.clone(), from: word("-") });
                }
            }
            (Self::Pending { group, .. }, Reply::Array(page)) => {
                for entry in page {
                    // Each server has idle times of its own, and a replica may miss a delivery.
                    let [id, consumer, ..] = items(entry)? else { return None };
                    add(extras, &[group, &encoded(id), &encoded(consumer)]);
                }
                due.extend(next_id(page).map(|from| Self::Pending { group: group.clone(), from }));
            }
            (Self::NextIndex | Self::Document | Self::Dump, _) => {
                add(content, &[b"", &encoded(reply)])
            }
            _ => return None,
        }
        Some(())
    }

    fn first_of(kind: &str) -> Vec<Self> {
        match kind {
            "string" => vec![Self::String { from: 0 }],
            "list" => vec![Self::List { from: 0 }],
            "zset" => vec![Self::SortedSet { from: 0 }],
            "set" => vec![Self::Set { cursor: word(0) }],
            "hash" => vec![Self::Hash { cursor: word(0) }],
            "ReJSON-RL" => vec![Self::Document],
            "MBbloom--" => vec![Self::Bloom { iterator: 0 }],
            "array" => vec![Self::Array { from: 0 }, Self::NextIndex],
            "stream" => vec![Self::Stream { from: word("-") }, Self::StreamInfo, Self::Groups],
            _ => vec![Self::Dump],
        }
    }
}

fn add(sum: &mut u128, parts: &[&[u8]]) {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(part.len().to_be_bytes());
        hash.update(part);
    }
    let half = hash.finalize().first_chunk().copied().unwrap_or_default();
    *sum = sum.wrapping_add(u128::from_be_bytes(half));
}

fn encoded(reply: &Reply) -> Vec<u8> {
    let mut bytes = Vec::new();
    reply.encode(Protocol::Resp2, &mut bytes);
    bytes
}

fn is_unknown(error: &[u8]) -> bool {
    error.starts_with(b"ERR unknown command")
}

fn items(reply: &Reply) -> Option<&[Reply]> {
    if let Reply::Array(items) = reply { Some(items) } else { None }
}

/// A value that is text, among names and values in turn.
fn field<'a>(reply: &'a Reply, wanted: &str) -> Option<&'a Bytes> {
    items(reply)?.as_chunks().0.iter().find_map(|pair| match pair {
        [Reply::Bulk(name), Reply::Bulk(value)] if name == wanted => Some(value),
        _ => None,
    })
}

fn index_of(reply: &Reply) -> Option<u64> {
    match reply {
        Reply::Integer(index) => u64::try_from(*index).ok(),
        Reply::Bulk(digits) => str::from_utf8(digits).ok()?.parse().ok(),
        _ => None,
    }
}

/// The id after that of a full page's last entry, if there is such an id.
fn next_id(page: &[Reply]) -> Option<Bytes> {
    let Reply::Bulk(id) = items(page.get(PAGE_LEN - 1)?)?.first()? else { return None };
    let (ms, seq) = str::from_utf8(id).ok()?.split_once('-')?;
    let id = u128::from(ms.parse::<u64>().ok()?) << 64 | u128::from(seq.parse::<u64>().ok()?);
    id.checked_add(1).map(|next| word(format_args!("{}-{}", next >> 64, next as u64)))
}
