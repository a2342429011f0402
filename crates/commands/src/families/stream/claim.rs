//! Handing pending entries to another consumer.

use rutile_data::Direction::Forward;
use rutile_data::stream::{Consumer, Group, Pending, Stream, StreamId};
use rutile_resp::parse_int;

use super::pending::{is_idle, page_len};
use super::{attend, entry_reply, error_of, id, id_reply, one_more, open_group};
use crate::families::prelude::*;

pub const FAMILY: Family = super::family(COMMANDS);

const COMMANDS: &[Command] = &[
    Command::write("xautoclaim", -6, xautoclaim).keys(&[Keys::At(1, DELETE)]).flags(FAST).tips(&[tip::VARIES])
        .about("key group consumer min-idle-time start [COUNT count] [JUSTID]", "Claims the idle pending entries from an id on, and tells where to go on."),
    Command::write("xclaim", -6, xclaim).keys(&[Keys::At(1, UPDATE)]).flags(FAST).tips(&[tip::VARIES])
        .about("key group consumer min-idle-time id [id ...] [IDLE ms] [TIME unix-time-milliseconds] [RETRYCOUNT count] [FORCE] [JUSTID] [LASTID lastid]", "Gives pending entries that have been idle long enough to a consumer."),
];

const DEFAULT_COUNT: u64 = 100;
/// Redis's bound on COUNT.
const MAX_COUNT: u64 = i64::MAX as u64 / 16;
/// XAUTOCLAIM looks at no more than this many pending entries for each that it may claim.
const ATTEMPTS_PER_CLAIM: u64 = 10;

/// What becomes of the entries that are claimed.
struct ClaimOptions {
    delivered_at: u64,
    deliveries: Option<u64>,
    only_ids: bool,
}

struct Claimant {
    stream: Stream,
    group: Group,
    consumer: Consumer,
    options: ClaimOptions,
    claimed: Vec<Reply>,
}

impl Claimant {
    fn new(
        call: &mut Call,
        key: &Bytes,
        (mut stream, group): (Stream, Group),
        name: &Bytes,
        options: ClaimOptions,
    ) -> Result<Self> {
        let consumer = attend(call, (key, &mut stream), &group, name)?;
        Ok(Self { stream, group, consumer, options, claimed: Vec::new() })
    }

    /// Returns whether the entry has been deleted, in which case it is pending no more.
    fn drop_if_deleted(&mut self, call: &mut Call, id: StreamId) -> Result<bool> {
        call.txn.charge(1)?;
        let is_deleted = !self.stream.contains(call.txn, id)?;
        if is_deleted {
            self.stream.remove_pending(call.txn, &self.group, id)?;
        }
        Ok(is_deleted)
    }

    fn claim(&mut self, call: &mut Call, id: StreamId, deliveries: u64) -> Result<()> {
        let ClaimOptions { delivered_at, deliveries: fixed, only_ids } = self.options;
        let deliveries = fixed.unwrap_or(if only_ids { deliveries } else { one_more(deliveries) });
        let pending = Pending { id, owner: self.consumer.id(), delivered_at, deliveries };
        self.stream.put_pending(call.txn, &self.group, pending)?;
        self.consumer.active_at = Some(call.txn.now_ms());
        self.claimed.push(match only_ids {
            true => id_reply(id),
            false => self.stream.get(call.txn, id)?.map(entry_reply).into(),
        });
        Ok(())
    }

    fn finish(mut self, call: &mut Call) -> Result<Reply> {
        self.stream.put_consumer(call.txn, &self.group, &self.consumer)?;
        self.stream.save(call.txn)?;
        Ok(Reply::Array(self.claimed))
    }
}

fn number(args: &mut Args, what: &str) -> Result<i64> {
    parse_int(args.bytes()?).ok_or_else(|| {
        Error::other(format_args!("Invalid {what} argument for {}", args.command.to_uppercase()))
    })
}

fn xclaim(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let (mut stream, mut group) =
        call.reading(true, |call| open_group(call, key, args.bytes()?, ""))?;
    let (name, least_idle_ms) = (args.bytes()?, number(args, "min-idle-time")?);
    let ids: Vec<_> = args.clone().rest().iter().map_while(|text| id::exact(text).ok()).collect();
    args.several(ids.len() as u64);
    let (now, mut forces, mut last_id) = (call.now_ms(), false, StreamId::ZERO);
    let (mut time, mut deliveries, mut only_ids) = (now, None, false);
    while let Some(option) = args.optional() {
        match (&*Word::new(option), args.is_empty()) {
            (b"force", _) => forces = true,
            (b"justid", _) => only_ids = true,
            (b"idle", false) => time = now.saturating_sub(number(args, "IDLE option")?),
            (b"time", false) => time = number(args, "TIME option")?,
            (b"retrycount", false) => {
                deliveries = number(args, "RETRYCOUNT option")?.try_into().ok()
            }
            (b"lastid", false) => last_id = id::exact(args.bytes()?)?,
            _ => return Err(error_of("ERR ", &[b"Unrecognized XCLAIM option '", option, b"'"])),
        }
    }
    if last_id > group.last_delivered {
        group.last_delivered = last_id;
        stream.put_group(call.txn, &group)?;
    }
    stream.prefetch(call.txn, ids.iter().copied())?;
    stream.prefetch_pending(call.txn, &group, ids.iter().copied())?;
    // A master's clock may be ahead of this one.
    let latest = if call.txn.is_verbatim() { i64::MAX } else { now };
    let delivered_at = if (0..=latest).contains(&time) { time } else { now } as u64;
    let options = ClaimOptions { delivered_at, deliveries, only_ids };
    let mut claimant = Claimant::new(call, key, (stream, group), name, options)?;
    for id in ids {
        if claimant.drop_if_deleted(call, id)? {
            continue;
        }
        match claimant.stream.find_pending(call.txn, &claimant.group, id)? {
            Some(old) if is_idle(&old, least_idle_ms, now as u64) => {
                claimant.claim(call, id, old.deliveries)?;
            }
            None if forces => claimant.claim(call, id, 1)?,
            _ => {}
        }
    }
    claimant.finish(call)
}

fn xautoclaim(call: &mut Call, args: &mut Args) -> Result<Reply> {
    const BAD_COUNT: Error = Error::fixed("ERR COUNT must be > 0");
    let (key, group_name, name) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let (least_idle_ms, start) = (number(args, "min-idle-time")?, id::start(args.bytes()?)?);
    let (now, mut count, mut only_ids) = (call.txn.now_ms(), DEFAULT_COUNT, false);
    while let Some(word) = args.word() {
        match &*word {
            b"count" => count = args.at_least(1, BAD_COUNT)?,
            b"justid" => only_ids = true,
            _ => return Err(Error::SYNTAX),
        }
        if count > MAX_COUNT {
            return Err(BAD_COUNT);
        }
    }
    let found = call.reading(true, |call| open_group(call, key, group_name, ""))?;
    let options = ClaimOptions { delivered_at: now, deliveries: None, only_ids };
    let mut claimant = Claimant::new(call, key, found, name, options)?;
    let (mut attempts, mut deleted) = (count * ATTEMPTS_PER_CLAIM, Vec::new());
    let (mut from, mut cursor) = (Some(start), StreamId::ZERO);
    'pages: while let Some(start) = from {
        let (Claimant { stream, group, .. }, walk) = (&mut claimant, (Forward, page_len(count)));
        let page = stream.pending(call.txn, group, None, start..=StreamId::MAX, walk)?;
        stream.prefetch(call.txn, page.iter().map(|pending| pending.id))?;
        for pending in &page {
            if attempts == 0 || count == 0 {
                cursor = pending.id;
                break 'pages;
            }
            attempts -= 1;
            if claimant.drop_if_deleted(call, pending.id)? {
                deleted.push(id_reply(pending.id));
                count -= 1;
            } else if is_idle(pending, least_idle_ms, now) {
                claimant.claim(call, pending.id, pending.deliveries)?;
                count -= 1;
            }
        }
        from = page.last().and_then(|last| last.id.next());
    }
    Ok(Reply::Array(vec![id_reply(cursor), claimant.finish(call)?, Reply::Array(deleted)]))
}
