//! HyperLogLogs, which are strings to every other command.

use rutile_data::{RedisEncoding, Str};

use super::prelude::*;
use crate::command::KeyUse;
use crate::hyperloglog::{Damaged, HEADER_BYTES, Sketch, Union};

pub const FAMILY: Family =
    Family { group: "hyperloglog", categories: Categories::HYPERLOGLOG, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::write("pfadd", -2, pfadd)
        .keys(&[Keys::At(1, INSERT)])
        .flags(GROWS_FAST)
        .about("key [element [element ...]]", "Shows elements to a HyperLogLog.")
        .differs("On meeting damage it changes nothing. Redis keeps the elements before that."),
    Command::read("pfcount", -2, pfcount)
        .keys(&[Keys::all_from(1, KeyUse::RW.union(KeyUse::ACCESS))])
        .about("key [key ...]", "Estimates how many distinct elements HyperLogLogs have seen."),
    Command::write("pfdebug", 3, pfdebug)
        .keys(&[Keys::At(2, KeyUse::RW.union(KeyUse::ACCESS))])
        .flags(GROWS.union(Flags::ADMIN))
        .about(
            "<DECODE | ENCODING | GETREG | TODENSE> key",
            "Shows a HyperLogLog's encoding or registers, or makes it dense.",
        )
        .differs("There is no SIMD subcommand."),
    Command::write("pfmerge", -2, pfmerge)
        .keys(&[Keys::At(1, INSERT.union(KeyUse::ACCESS)), Keys::all_from(2, READ)])
        .flags(GROWS)
        .about("destination [source [source ...]]", "Adds what HyperLogLogs have seen to one."),
    Command::new("pfselftest", 1, Handler::Read(pfselftest))
        .flags(Flags::ADMIN)
        .about("", "Checks that both encodings give one estimate, and a good one."),
];

const NOT_A_SKETCH: Error = Error::fixed("WRONGTYPE Key is not a valid HyperLogLog string value.");

/// Dense strings fetched in one round trip.
const KEYS_PER_FETCH: usize = 256;
/// What it costs to go through all registers once.
const PASS_WORK: u64 = 20;
/// A search among the runs of a sparse string gets this far in a unit of work.
const SEARCHED_BYTES_PER_WORK: usize = 512;
const HASHED_BYTES_PER_WORK: usize = 4096;

impl From<Damaged> for Error {
    fn from(_: Damaged) -> Self {
        Self::fixed("INVALIDOBJ Corrupted HLL object detected")
    }
}

fn load(call: &mut Call, string: &Str) -> Result<Option<Sketch>> {
    if !string.entry.exists() {
        return Ok(None);
    }
    // Some other string may be huge, and need not be read to be refused.
    if !Sketch::has_header(&string.read(call.txn, 0..HEADER_BYTES)?, string.len()) {
        return Err(NOT_A_SKETCH);
    }
    let bytes = string.read(call.txn, 0..string.len())?;
    Sketch::decode(bytes.into()).map(Some).ok_or(NOT_A_SKETCH)
}

/// Opens a key that may be changed. Redis reports it as `raw` from then on, even if it is not.
fn open(call: &mut Call, key: &Bytes) -> Result<(Str, Option<Sketch>)> {
    let mut string = call.string(key)?;
    let sketch = load(call, &string)?;
    string.make_raw(call.txn)?;
    Ok((string, sketch))
}

fn store(call: &mut Call, string: &mut Str, sketch: Sketch) -> Result<()> {
    // Writing in place keeps a dense string's object, and so rewrites one chunk and deletes none.
    Ok(match sketch.as_bytes().len() == string.len() {
        true => string.write(call.txn, 0, sketch.as_bytes()),
        false => string.set(call.txn, sketch.into_bytes().into(), RedisEncoding::Raw),
    }?)
}

fn pfadd(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let (mut string, sketch) = open(call, key)?;
    let (mut changed, mut sketch) = (sketch.is_none(), sketch.unwrap_or_default());
    let max_sparse_bytes = call.context.settings.hll_sparse_max_bytes;
    for element in args.rest() {
        let searched = if sketch.is_dense() { 0 } else { sketch.as_bytes().len() };
        let work = 1 + searched / SEARCHED_BYTES_PER_WORK + element.len() / HASHED_BYTES_PER_WORK;
        call.txn.charge(work as u64)?;
        changed |= sketch.add(element, max_sparse_bytes)?;
    }
    if changed {
        store(call, &mut string, sketch)?;
        call.notify(EventClass::STRING, "pfadd", key);
    }
    Ok(changed.into())
}

fn unite(call: &mut Call, keys: &[Bytes]) -> Result<Union> {
    let mut union = Union::default();
    for batch in keys.chunks(KEYS_PER_FETCH) {
        // A key of another type is an error only in its turn, after any damage before it.
        let mut strings = Vec::with_capacity(batch.len());
        for key in batch {
            strings.push(Str::of(call.entry(key)?));
        }
        Str::prefetch(call.txn, strings.iter().flatten().map(|string| (string, 0..HEADER_BYTES)))?;
        for string in strings {
            if let Some(sketch) = load(call, &string?)? {
                call.txn.charge(PASS_WORK)?;
                union.include(&sketch)?;
            }
        }
    }
    Ok(union)
}

/// Storing a fresh estimate makes this read run again as a write, as an expired key would.
fn pfcount(call: &mut Call, args: &mut Args) -> Result<Reply> {
    if args.len() > 1 {
        call.txn.charge(PASS_WORK)?;
        return Ok(unite(call, args.rest())?.estimate().into());
    }
    let (mut string, Some(mut sketch)) = open(call, args.bytes()?)? else {
        return Ok(Reply::Integer(0));
    };
    if let Some(count) = sketch.cached_estimate() {
        return Ok(count.into());
    }
    call.txn.charge(2 * PASS_WORK)?;
    let count = sketch.refresh_estimate()?;
    store(call, &mut string, sketch)?;
    Ok(count.into())
}

fn pfmerge(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let union = call.reading(true, |call| unite(call, args.clone().rest()))?;
    let key = args.bytes()?;
    let (mut string, sketch) = open(call, key)?;
    let (mut sketch, max_sparse_bytes) =
        (sketch.unwrap_or_default(), call.context.settings.hll_sparse_max_bytes);
    // Each register is searched for, in a string that grows by about a byte with each.
    let searched = if sketch.is_dense() { 0 } else { union.occupied().min(max_sparse_bytes) };
    call.txn.charge(2 * PASS_WORK + (searched * searched / SEARCHED_BYTES_PER_WORK) as u64)?;
    sketch.absorb(&union, max_sparse_bytes)?;
    store(call, &mut string, sketch)?;
    call.notify(EventClass::STRING, "pfadd", key);
    Ok(Reply::OK)
}

fn pfdebug(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let subcommand = args.bytes()?;
    let (mut string, sketch) = open(call, args.bytes()?)?;
    let mut sketch = sketch.ok_or(Error::fixed("ERR The specified key does not exist"))?;
    let was_sparse = !sketch.is_dense();
    let reply = match &*Word::new(subcommand) {
        b"encoding" => return Ok(Reply::status(if was_sparse { "sparse" } else { "dense" })),
        b"decode" if was_sparse => return Ok(sketch.describe_runs()?.into()),
        b"decode" => return Err(Error::other("HLL encoding is not sparse")),
        b"getreg" => Reply::array(sketch.registers()?.into_iter().map(i64::from)),
        b"todense" => was_sparse.into(),
        _ => return Err(Error::quoting("Unknown PFDEBUG subcommand '", subcommand, "'")),
    };
    call.txn.charge(2 * PASS_WORK)?;
    // As in Redis, GETREG leaves it dense too.
    if was_sparse {
        sketch.make_dense()?;
        store(call, &mut string, sketch)?;
    }
    Ok(reply)
}

fn pfselftest(call: &mut Call, _: &mut Args) -> Result<Reply> {
    /// Six times the standard error of 0.81%.
    const TOLERANCE: f64 = 0.0486;
    let (mut growing, mut dense) = (Sketch::default(), Sketch::default());
    dense.make_dense()?;
    let mut added = 0;
    for count in [1, 10, 100, 1_000, 10_000, 100_000_i64] {
        call.txn.charge(4 * PASS_WORK + (count - added) as u64)?;
        for element in (added..count).map(i64::to_le_bytes) {
            for sketch in [&mut growing, &mut dense] {
                sketch.add(&element, call.context.settings.hll_sparse_max_bytes)?;
            }
        }
        added = count;
        let estimate = dense.refresh_estimate()?;
        let is_close = (estimate - count).abs() <= (count as f64 * TOLERANCE).ceil() as i64;
        if !is_close || growing.refresh_estimate()? != estimate {
            return Err(Error::other(format_args!("the estimate of {count} elements is wrong")));
        }
    }
    Ok(Reply::OK)
}
