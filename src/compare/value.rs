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

/// How many members one command reads at first, and at most. In between, a key's pages grow or shrink
/// towards `PAGE_BYTES`.
const FIRST_PAGE_LEN: usize = 8;
const MAX_PAGE_LEN: usize = 256;
const PAGE_BYTES: usize = 1 << 20;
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
    /// The hash of a value that each server cuts into pieces in its own way.
    pieces: Sha256,
    page_len: usize,
}

impl Summary {
    fn hash(&self) -> impl Eq {
        (self.content, self.pieces.clone().finalize())
    }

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
            _ if first.hash() != second.hash() => "the values differ".into(),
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
    Json,
    Bloom {
        cursor: i64,
    },
    /// For another module's type, nothing else is known to work.
    Dump,
}

/// Reads all the keys side by side, with one command for each in each round trip.
pub fn summarize(side: &mut Side, keys: &[Bytes]) -> Result<Vec<Summary>> {
    let blank = |_| Summary { page_len: FIRST_PAGE_LEN, ..Summary::default() };
    let mut summaries = Vec::from_iter(keys.iter().map(blank));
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
        let commands = round.iter().map(|(at, read)| {
            (keys[*at].clone(), read.command(&keys[*at], summaries[*at].page_len))
        });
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
    fn command(&self, key: &Bytes, page_len: usize) -> Command {
        let on_key = |name: &str, rest: &[Bytes]| {
            name.split(' ').map(word).chain([key.clone()]).chain(rest.iter().cloned()).collect()
        };
        let span = |from: &usize, len: usize| [word(from), word(from + len - 1)];
        let count = || [word("COUNT"), word(page_len)];
        match self {
            Self::Kind => on_key("TYPE", &[]),
            Self::Expiry => on_key("PEXPIRETIME", &[]),
            Self::TimeLeft => on_key("PTTL", &[]),
            Self::String { from } => on_key("GETRANGE", &span(from, STRING_PAGE_BYTES)),
            Self::List { from } => on_key("LRANGE", &span(from, page_len)),
            Self::SortedSet { from } => {
                on_key("ZRANGE", &[&span(from, page_len)[..], &[word("WITHSCORES")]].concat())
            }
            Self::Set { cursor } => on_key("SSCAN", &[slice::from_ref(cursor), &count()].concat()),
            Self::Hash { cursor } => on_key("HSCAN", &[slice::from_ref(cursor), &count()].concat()),
            Self::FieldExpiry { fields } => on_key(
                "HPEXPIRETIME",
                &[&[word("FIELDS"), word(fields.len())][..], fields].concat(),
            ),
            Self::Array { from } => on_key(
                "ARSCAN",
                &[word(from), word(LAST_ARRAY_INDEX), word("LIMIT"), word(page_len)],
            ),
            Self::NextIndex => on_key("ARNEXT", &[]),
            Self::Stream { from } => {
                on_key("XRANGE", &[[from.clone(), word("+")], count()].concat())
            }
            Self::StreamInfo => on_key("XINFO STREAM", &[]),
            Self::Groups => on_key("XINFO GROUPS", &[]),
            Self::Pending { group, from } => {
                on_key("XPENDING", &[group.clone(), from.clone(), word("+"), word(page_len)])
            }
            Self::Json => on_key("JSON.GET", &[]),
            Self::Bloom { cursor } => on_key("BF.SCANDUMP", &[word(cursor)]),
            Self::Dump => on_key("DUMP", &[]),
        }
    }

    /// Adds a reply to the summary, and the reads that it calls for to `due`. `None` for a reply that
    /// makes no sense.
    fn take(&self, reply: &Reply, summary: &mut Summary, due: &mut Vec<Self>) -> Option<()> {
        let page_len = summary.page_len;
        // The times of a hash's fields say nothing of their size.
        if matches!(reply, Reply::Array(_)) && !matches!(self, Self::FieldExpiry { .. }) {
            let fitting = PAGE_BYTES * page_len / size(reply).max(1);
            summary.page_len = fitting.clamp(1, (4 * page_len).min(MAX_PAGE_LEN));
        }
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
                for (index, element) in (*from..).zip(page) {
                    add(content, &[&index.to_be_bytes(), &encoded(element)]);
                }
                due.extend((page.len() == page_len).then(|| Self::List { from: from + page_len }));
            }
            (Self::SortedSet { from }, _) => {
                let page = strings(reply)?;
                for [member, score] in page.as_chunks().0 {
                    // Versions print scores differently, and Redis drops the sign of zero in a small set.
                    let score = str::from_utf8(score).ok()?.parse::<f64>().ok()? + 0.0;
                    add(content, &[member, &score.to_be_bytes()]);
                }
                let is_full = page.len() == 2 * page_len;
                due.extend(is_full.then(|| Self::SortedSet { from: from + page_len }));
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
            (Self::Array { .. }, Reply::Array(page)) => {
                page.iter().for_each(|element| add(content, &[&encoded(element)]));
                if let Some(last) = page.get(page_len - 1) {
                    let last = index_of(items(last)?.first()?)?;
                    due.extend((last < LAST_ARRAY_INDEX).then(|| Self::Array { from: last + 1 }));
                }
            }
            (Self::Stream { .. }, Reply::Array(page)) => {
                page.iter().for_each(|entry| add(content, &[&encoded(entry)]));
                due.extend(next_id(page, page_len).map(|from| Self::Stream { from }));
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
                due.extend(
                    next_id(page, page_len)
                        .map(|from| Self::Pending { group: group.clone(), from }),
                );
            }
            (Self::Bloom { .. }, Reply::Array(page)) => match page[..] {
                [Reply::Integer(0), _] => {}
                [Reply::Integer(cursor), Reply::Bulk(ref piece)] => {
                    summary.pieces.update(piece);
                    due.push(Self::Bloom { cursor });
                }
                _ => return None,
            },
            (Self::NextIndex | Self::Json | Self::Dump, _) => add(content, &[b"", &encoded(reply)]),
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
            "array" => vec![Self::Array { from: 0 }, Self::NextIndex],
            "stream" => vec![Self::Stream { from: word("-") }, Self::StreamInfo, Self::Groups],
            "ReJSON-RL" => vec![Self::Json],
            "MBbloom--" => vec![Self::Bloom { cursor: 0 }],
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

/// The bytes of a reply's strings.
fn size(reply: &Reply) -> usize {
    match reply {
        Reply::Bulk(bytes) => bytes.len(),
        Reply::Array(items) => items.iter().map(size).sum(),
        _ => 0,
    }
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
fn next_id(page: &[Reply], page_len: usize) -> Option<Bytes> {
    let Reply::Bulk(id) = items(page.get(page_len - 1)?)?.first()? else { return None };
    let (ms, seq) = str::from_utf8(id).ok()?.split_once('-')?;
    let id = u128::from(ms.parse::<u64>().ok()?) << 64 | u128::from(seq.parse::<u64>().ok()?);
    id.checked_add(1).map(|next| word(format_args!("{}-{}", next >> 64, next as u64)))
}
