//! Idempotent producers: XADD's IDMP and IDMPAUTO, and the commands that go with them.

use std::ops::RangeInclusive;

use rutile_data::stream::{Idempotence, IdempotenceLimits, Producer, Stream, StreamId};
use xxhash_rust::xxh3::Xxh3Default;

use super::{id, open, syntax};
use crate::families::prelude::*;

pub const FAMILY: Family = super::family(COMMANDS);

const COMMANDS: &[Command] = &[
    Command::write("xcfgset", -2, xcfgset).keys(&[Keys::At(1, UPDATE)]).flags(FAST)
        .about("key [IDMP-DURATION seconds] [IDMP-MAXSIZE messages]", "Sets how much a stream remembers of idempotent producers. A change makes it forget them."),
    Command::write("xidmprecord", 5, xidmprecord).keys(&[Keys::At(1, UPDATE)]).flags(GROWS_FAST)
        .about("key pid iid stream-id", "Records that a producer's message became an entry, as an append-only file does.")
        .differs("Messages are forgotten in the order of their entries' ids, not in the order in which they were recorded."),
];

/// What IDMP or IDMPAUTO says of an entry.
pub(super) struct Origin<'a> {
    producer: &'a Bytes,
    /// `None` if the entry's contents name the message.
    message: Option<&'a Bytes>,
}

impl<'a> Origin<'a> {
    /// Reads the arguments of `option` into `origin`, and returns whether it is one of these two.
    pub fn take(origin: &mut Option<Self>, option: &[u8], args: &mut Args<'a>) -> Result<bool> {
        let (name, is_named) = match (option, args.len()) {
            (b"idmp", 2..) => ("IDMP", true),
            (b"idmpauto", 1..) => ("IDMPAUTO", false),
            _ => return Ok(false),
        };
        if origin.is_some() {
            return Err(syntax("IDMP/IDMPAUTO specified multiple times"));
        }
        let mut non_empty = |what| match args.bytes()? {
            word if word.is_empty() => {
                Err(syntax(&format!("{name} requires a non-empty {what} ID")))
            }
            word => Ok(word),
        };
        let producer = non_empty("producer")?;
        let message = is_named.then(|| non_empty("idempotent")).transpose()?;
        *origin = Some(Self { producer, message });
        Ok(true)
    }

    pub fn message(
        self,
        call: &mut Call,
        stream: &mut Stream,
        fields: &[Bytes],
    ) -> Result<Message> {
        let name = self.message.cloned().unwrap_or_else(|| name_of_contents(fields));
        Message::new(call, stream, self.producer, name)
    }
}

/// A hash that ignores the order of the fields. It is in Redis's files, so it must equal Redis's.
fn name_of_contents(fields: &[Bytes]) -> Bytes {
    let (mut sums, mut parities) = ([0u64; 2], [0u64; 2]);
    for [name, value] in fields.as_chunks().0 {
        let mut hasher = Xxh3Default::new();
        hasher.update(name);
        hasher.update(&(name.len() as u64).to_le_bytes());
        hasher.update(value);
        let hash = hasher.digest128();
        for (index, half) in [hash as u64, (hash >> 64) as u64].into_iter().enumerate() {
            sums[index] = sums[index].wrapping_add(half);
            parities[1 - index] ^= half;
        }
    }
    (0..2).flat_map(|index| (sums[index] ^ parities[index].rotate_left(1)).to_le_bytes()).collect()
}

/// A producer's message to one stream.
pub(super) struct Message {
    producer: Producer,
    name: Bytes,
    state: Idempotence,
}

impl Message {
    fn new(call: &mut Call, stream: &mut Stream, producer: &Bytes, name: Bytes) -> Result<Self> {
        Ok(Self {
            producer: Producer(producer.clone()),
            name,
            state: stream.idempotence(call.txn)?,
        })
    }

    /// The entry that it has become already, if the stream remembers one.
    pub fn find(&self, call: &mut Call, stream: &mut Stream) -> Result<Option<StreamId>> {
        Ok(stream.find_message(call.txn, self.state.limits, &self.producer, &self.name)?)
    }

    pub fn count_as_duplicate(&mut self, call: &mut Call, stream: &mut Stream) -> Result<()> {
        self.state.counts.duplicates = self.state.counts.duplicates.saturating_add(1);
        Ok(stream.put_idempotence(call.txn, self.state)?)
    }

    pub fn remember(mut self, call: &mut Call, stream: &mut Stream, id: StreamId) -> Result<()> {
        self.state.counts.added = self.state.counts.added.saturating_add(1);
        stream.put_message(call.txn, self.state.limits, &self.producer, (&self.name, id))?;
        Ok(stream.put_idempotence(call.txn, self.state)?)
    }
}

/// The fields of XINFO STREAM.
pub(super) fn describe(call: &mut Call, stream: &mut Stream) -> Result<[(&'static str, Reply); 6]> {
    let (Idempotence { limits, counts }, mut messages) = (stream.idempotence(call.txn)?, 0);
    stream.each_producer(call.txn, limits, |stream, txn, producer| {
        stream.message_count(txn, limits, &producer).map(|count| messages += count)
    })?;
    let fields = [
        ("idmp-duration", limits.seconds),
        ("idmp-maxsize", limits.messages),
        ("pids-tracked", stream.producer_count(call.txn, limits)?),
        ("iids-tracked", messages),
        ("iids-added", counts.added),
        ("iids-duplicates", counts.duplicates),
    ];
    Ok(fields.map(|(name, number)| (name, number.into())))
}

/// Parses the value of one of XCFGSET's options into `limit`.
fn take_limit(
    limit: &mut Option<u64>,
    args: &mut Args,
    (name, range, unit): (&str, RangeInclusive<u64>, &str),
) -> Result<()> {
    if limit.is_some() {
        return Err(Error::other(format_args!("{name} specified multiple times")));
    }
    *limit = u64::try_from(args.int()?).ok().filter(|value| range.contains(value));
    let (least, most) = range.into_inner();
    let out_of_range =
        || Error::other(format_args!("{name} must be between {least} and {most} {unit}"));
    limit.map(drop).ok_or_else(out_of_range)
}

fn xcfgset(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let mut stream = open(call, args.bytes()?)?.ok_or(Error::NO_SUCH_KEY)?;
    let (mut seconds, mut messages) = (None, None);
    if args.is_empty() {
        return Err(Error::other("At least one parameter must be specified"));
    }
    while let Some(word) = args.word() {
        match (&*word, args.len()) {
            (b"idmp-duration", 1..) => {
                let option = ("IDMP-DURATION", IdempotenceLimits::SECONDS, "seconds");
                take_limit(&mut seconds, args, option)?;
            }
            (b"idmp-maxsize", 1..) => {
                let option = ("IDMP-MAXSIZE", IdempotenceLimits::MESSAGES, "entries");
                take_limit(&mut messages, args, option)?;
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    let old = stream.idempotence(call.txn)?;
    let limits = IdempotenceLimits {
        seconds: seconds.unwrap_or(old.limits.seconds),
        messages: messages.unwrap_or(old.limits.messages),
    };
    if limits != old.limits {
        stream.forget_producers(call.txn)?;
        stream.put_idempotence(call.txn, Idempotence { limits, ..old })?;
        stream.save(call.txn)?;
    }
    Ok(Reply::OK)
}

fn xidmprecord(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, producer, name) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let id = id::exact(args.bytes()?)?;
    for (word, what) in [(producer, "producer"), (name, "idempotent")] {
        if word.is_empty() {
            return Err(Error::other(format_args!("{what} ID must be non-empty")));
        }
    }
    let mut stream = open(call, key)?.ok_or(Error::NO_SUCH_KEY)?;
    if !stream.contains(call.txn, id)? {
        return Err(Error::other("No such message in stream"));
    }
    let message = Message::new(call, &mut stream, producer, name.clone())?;
    match message.find(call, &mut stream)? {
        // A master sends this only if it has recorded the message, whatever is remembered here.
        Some(_) if call.txn.is_verbatim() => {}
        Some(known) if known == id => return Ok(Reply::OK),
        Some(_) => {
            return Err(Error::other(
                "IID already exists for this producer with a different stream ID",
            ));
        }
        None => {}
    }
    message.remember(call, &mut stream, id)?;
    stream.save(call.txn)?;
    Ok(Reply::OK)
}
