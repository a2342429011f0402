//! What front ends send each other: a kind (1 byte), a length (4 bytes) and that many bytes. Numbers
//! are big-endian. A frame of an unknown kind is skipped, so that releases can share a cluster.
//!
//! | kind | from | body |
//! |---|---|---|
//! | 1 wake | dialler | key ids, 4 bytes each |
//! | 2 hello | dialler | its id in the slot map, if it has `cluster-enabled` |
//! | 3 interest | dialler | topic (1), subscribers (4), name |
//! | 4 sync | dialler | number (8) |
//! | 5 synced | listener | number (8), whether it has ever published (1) |
//! | 6 message | listener | whether sharded (1), channel's length (4), channel, payload |
//! | 7 request | dialler | number (8), then for each word its length (4) and its bytes |
//! | 8 answer | listener | the request's number (8), the answer |
//! | 9 tracking | dialler | whether it wants to hear of changed keys (1) |
//! | 10 invalidate | listener | for each key its length (4) and its name; nothing for all keys |

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use rutile_commands::Topic;
use rutile_data::{KeyAccess, Message, NameHash};
use rutile_resp::MAX_BULK_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;

/// The longest channel and payload, and room for the prefix of a keyspace event.
const MAX_BODY_BYTES: usize = 2 * MAX_BULK_BYTES + 1024;

#[derive(Debug, PartialEq)]
pub enum Frame {
    /// These keys may have data for blocked clients.
    Wake(Vec<NameHash>),
    /// The dialler has just connected, and so may be new to the membership. It gives its id if it is
    /// in the slot map.
    Hello(Option<Bytes>),
    /// How many of the dialler's clients are now subscribed to a name.
    Interest {
        topic: Topic,
        count: u32,
        name: Bytes,
    },
    /// Asks for an answer once all earlier frames have taken effect.
    Sync(u64),
    Synced {
        number: u64,
        has_published: bool,
    },
    Message(Message),
    /// See [`super::requests`].
    Request {
        number: u64,
        words: Vec<Bytes>,
    },
    Answer {
        number: u64,
        body: Bytes,
    },
    Tracking(bool),
    /// These keys have changed, or any may have.
    Invalidate(Option<Vec<Bytes>>),
    Unknown,
}

/// Encodes each word after its length.
fn sized(words: &[Bytes]) -> Vec<u8> {
    words.iter().flat_map(|word| [&(word.len() as u32).to_be_bytes(), &word[..]].concat()).collect()
}

/// Decodes a list of words, which must not be empty.
fn split_sized(mut body: Bytes) -> Option<Vec<Bytes>> {
    let mut words = Vec::new();
    while words.is_empty() || !body.is_empty() {
        let len = body.try_get_u32().ok()? as usize;
        words.push((len <= body.len()).then(|| body.split_to(len))?);
    }
    Some(words)
}

impl Frame {
    /// What other front ends are to be told of a batch's accesses, if anything.
    pub fn invalidation(accesses: &[KeyAccess]) -> Option<Self> {
        let mut keys = Vec::new();
        for access in accesses {
            match access {
                KeyAccess::Read { .. } => {}
                KeyAccess::Changed { key, .. } => keys.push(key.clone()),
                KeyAccess::Flushed => return Some(Self::Invalidate(None)),
            }
        }
        (!keys.is_empty()).then_some(Self::Invalidate(Some(keys)))
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |kind: u8, parts: &[&[u8]]| {
            out.put_u8(kind);
            out.put_u32(parts.iter().map(|part| part.len() as u32).sum());
            parts.iter().for_each(|part| out.put_slice(part));
        };
        match self {
            Self::Wake(keys) => {
                put(1, &[&keys.iter().flat_map(|key| key.to_be_bytes()).collect::<Vec<_>>()])
            }
            Self::Hello(id) => put(2, &[id.as_deref().unwrap_or_default()]),
            Self::Interest { topic, count, name } => {
                put(3, &[&[*topic as u8], &count.to_be_bytes(), name])
            }
            Self::Sync(number) => put(4, &[&number.to_be_bytes()]),
            Self::Synced { number, has_published } => {
                put(5, &[&number.to_be_bytes(), &[u8::from(*has_published)]])
            }
            Self::Message(Message { is_sharded, channel, payload, .. }) => {
                put(
                    6,
                    &[
                        &[u8::from(*is_sharded)],
                        &(channel.len() as u32).to_be_bytes(),
                        channel,
                        payload,
                    ],
                );
            }
            Self::Request { number, words } => put(7, &[&number.to_be_bytes(), &sized(words)]),
            Self::Answer { number, body } => put(8, &[&number.to_be_bytes(), body]),
            Self::Tracking(is_on) => put(9, &[&[u8::from(*is_on)]]),
            Self::Invalidate(keys) => put(10, &[&sized(keys.as_deref().unwrap_or_default())]),
            Self::Unknown => put(0, &[]),
        }
    }

    fn decode(kind: u8, mut body: Bytes) -> Option<Self> {
        Some(match kind {
            1 => Self::Wake(
                body.as_chunks().0.iter().copied().map(NameHash::from_be_bytes).collect(),
            ),
            2 => Self::Hello(Some(body).filter(|id| !id.is_empty())),
            3 => {
                let topic = *Topic::ALL.get(usize::from(body.try_get_u8().ok()?))?;
                Self::Interest { topic, count: body.try_get_u32().ok()?, name: body }
            }
            4 => Self::Sync(body.try_get_u64().ok()?),
            5 => Self::Synced {
                number: body.try_get_u64().ok()?,
                has_published: body.try_get_u8().ok()? != 0,
            },
            6 => {
                let (is_sharded, len) =
                    (body.try_get_u8().ok()? != 0, body.try_get_u32().ok()? as usize);
                let channel = (len <= body.len()).then(|| body.split_to(len))?;
                Self::Message(Message { is_sharded, slot: None, channel, payload: body })
            }
            7 => Self::Request { number: body.try_get_u64().ok()?, words: split_sized(body)? },
            9 => Self::Tracking(body.try_get_u8().ok()? != 0),
            10 if body.is_empty() => Self::Invalidate(None),
            10 => Self::Invalidate(Some(split_sized(body)?)),
            8 => Self::Answer { number: body.try_get_u64().ok()?, body },
            _ => Self::Unknown,
        })
    }

    /// Fails if nothing at all arrives for `silence`, however long the whole frame takes.
    pub async fn read(
        stream: &mut (impl AsyncRead + Unpin),
        silence: Duration,
    ) -> io::Result<Self> {
        let head =
            async { io::Result::Ok((stream.read_u8().await?, stream.read_u32().await? as usize)) };
        let (kind, len) = timeout(silence, head).await??;
        if len > MAX_BODY_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let (mut body, mut rest) = (Vec::new(), stream.take(len as u64));
        while body.len() < len {
            if timeout(silence, rest.read_buf(&mut body)).await?? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(Self::decode(kind, body.into()).ok_or(io::ErrorKind::InvalidData)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_come_back_whole_and_short_ones_are_refused() {
        let message =
            Message { is_sharded: true, slot: None, channel: "news".into(), payload: Bytes::new() };
        for frame in [
            Frame::Interest { topic: Topic::Pattern, count: 7, name: Bytes::new() },
            Frame::Sync(9),
            Frame::Tracking(true),
            Frame::Synced { number: 9, has_published: true },
            Frame::Message(message),
            Frame::Request { number: 3, words: vec!["users".into()] },
            Frame::Answer { number: 3, body: Bytes::new() },
        ] {
            let mut wire = Vec::new();
            frame.encode(&mut wire);
            let decode = |end| Frame::decode(wire[0], Bytes::copy_from_slice(&wire[5..end]));
            assert!((5..wire.len()).all(|end| decode(end).is_none()), "{frame:?}");
            assert_eq!(decode(wire.len()), Some(frame));
        }
    }
}
