//! Bloom filters. The commands and their texts are RedisBloom's, some errors without a code included.

mod chunks;
mod creation;
mod info;

use rutile_data::Entry;
use rutile_data::bloom::{Addition, Bloom, Parameters, Refusal, Shape};

pub use self::creation::BloomDefaults;
use super::prelude::*;
use crate::command::KeyUse;

pub const FAMILY: Family =
    Family { group: "bloom-filter", categories: Categories::BLOOM, commands: COMMANDS };

const READS: &[Keys] = &[Keys::At(1, KeyUse::RO)];
const WRITES: &[Keys] = &[Keys::At(1, KeyUse::RW)];
const READER: Flags = Flags::MODULE.union(FAST);
const WRITER: Flags = Flags::MODULE.union(GROWS);
const BLOOM_FAST: Categories = Categories::BLOOM.union(Categories::FAST);

const COMMANDS: &[Command] = &[
    Command::write("bf.add", 3, add).keys(WRITES).flags(WRITER)
        .about("key item", "Adds an item to a filter, which is created if need be.")
        .differs("If it changes nothing, neither WATCH nor a client-side cache hears of it. That holds for all BF commands."),
    Command::read("bf.card", 2, info::card).keys(READS).flags(READER).categories(BLOOM_FAST)
        .about("key", "Counts the items that were new to a filter."),
    Command::read("bf.debug", -1, info::debug).keys(&[Keys::At(1, READ_UPDATE)]).flags(READER)
        .about("key", "Describes each layer of a filter."),
    Command::read("bf.exists", 3, exists).keys(READS).flags(READER)
        .about("key item", "Tells whether an item may have been added."),
    Command::read("bf.info", -2, info::info).keys(READS).flags(READER).categories(BLOOM_FAST)
        .about("key [CAPACITY | SIZE | FILTERS | ITEMS | EXPANSION]", "Describes a filter.")
        .differs("The size is the memory that Redis would need. MEMORY USAGE gives the stored size."),
    Command::write("bf.insert", -4, insert).keys(WRITES).flags(WRITER)
        .about("key [CAPACITY capacity] [ERROR error] [EXPANSION expansion] [NOCREATE] [NONSCALING] ITEMS item [item ...]", "Adds items to a filter, and says how to create it."),
    Command::write("bf.loadchunk", 4, chunks::load).keys(WRITES).flags(WRITER)
        .about("key iterator data", "Restores a chunk that BF.SCANDUMP has given."),
    Command::write("bf.madd", -3, madd).keys(WRITES).flags(WRITER)
        .about("key item [item ...]", "Adds items to a filter, which is created if need be."),
    Command::read("bf.mexists", -3, mexists).keys(READS).flags(READER)
        .about("key item [item ...]", "Tells of each item whether it may have been added."),
    Command::write("bf.reserve", -4, reserve).keys(WRITES).flags(WRITER).categories(BLOOM_FAST)
        .about("key error_rate capacity [EXPANSION expansion] [NONSCALING]", "Creates an empty filter.")
        .differs("A filter has at most 16 GiB of bits, which take room only as they are set."),
    Command::read("bf.scandump", 3, chunks::scan).keys(WRITES).flags(READER)
        .about("key iterator", "Serializes a filter, a chunk at a time."),
];

const NOT_FOUND: Error = Error::fixed("ERR not found");

/// The key's filter, or else its entry if it is missing.
fn open(call: &mut Call, key: &Bytes) -> Result<std::result::Result<Bloom, Entry>> {
    let entry = call.entry(key)?;
    Ok(Bloom::of(call.txn, entry)?)
}

fn existing(call: &mut Call, key: &Bytes) -> Result<Bloom> {
    open(call, key)?.map_err(|_| NOT_FOUND)
}

fn create(call: &mut Call, entry: Entry, parameters: Parameters) -> Result<Bloom> {
    let shape = Shape::new(parameters).map_err(|refusal| match refusal {
        Refusal::TooLarge => Error::fixed("ERR Insufficient memory to create filter"),
        _ => Error::fixed("ERR could not create filter"),
    })?;
    Ok(Bloom::create(call.txn, entry, shape)?)
}

fn reserve(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let parameters = creation::parse_reserve(args.clone(), call.context.settings.bloom)?;
    let Err(entry) = open(call, args.bytes()?)? else {
        return Err(Error::fixed("ERR item exists"));
    };
    create(call, entry, parameters)?.save(call.txn)?;
    Ok(Reply::OK)
}

fn add(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let parameters = call.context.settings.bloom.parameters();
    match add_items(call, args.bytes()?, Some(parameters), args.rest())?[..] {
        // Redis passes such a command on to its replicas, although it has failed.
        [Err(Refusal::Full)] if call.txn.is_verbatim() => Ok(Reply::Boolean(false)),
        [Err(refusal)] => Err(Error::fixed(refusal_text(refusal))),
        ref additions => Ok(Reply::Boolean(additions == [Ok(true)])),
    }
}

fn madd(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let parameters = call.context.settings.bloom.parameters();
    add_items(call, args.bytes()?, Some(parameters), args.rest()).map(additions_reply)
}

fn insert(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let parameters = creation::parse_insert(args, call.context.settings.bloom)?;
    add_items(call, key, parameters, args.rest()).map(additions_reply)
}

/// A missing filter is created if there are `parameters` for it.
fn add_items(
    call: &mut Call,
    key: &Bytes,
    parameters: Option<Parameters>,
    items: &[Bytes],
) -> Result<Vec<Addition>> {
    let mut filter = match open(call, key)? {
        Ok(filter) => filter,
        Err(entry) => create(call, entry, parameters.ok_or(NOT_FOUND)?)?,
    };
    let additions = filter.add(call.txn, items)?;
    filter.save(call.txn)?;
    // A master may have had room, and following it further would lose items unnoticed.
    if call.txn.is_verbatim() && additions.contains(&Err(Refusal::TooLarge)) {
        return Err(Error::other("the filter would outgrow Rutile's limit"));
    }
    Ok(additions)
}

fn additions_reply(additions: Vec<Addition>) -> Reply {
    let refused = |refusal| Reply::Error(refusal_text(refusal).into());
    Reply::array(additions.into_iter().map(|added| added.map_or_else(refused, Reply::Boolean)))
}

fn refusal_text(refusal: Refusal) -> &'static str {
    match refusal {
        Refusal::Full => "ERR non scaling filter is full",
        Refusal::TooLarge | Refusal::Impossible => "ERR problem inserting into filter",
    }
}

fn exists(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(Reply::Boolean(look_up(call, args)? == [true]))
}

fn mexists(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(Reply::array(look_up(call, args)?.into_iter().map(Reply::Boolean)))
}

/// A key of another type is no error here: it has none of the items.
fn look_up(call: &mut Call, args: &mut Args) -> Result<Vec<bool>> {
    let (entry, items) = (call.entry(args.bytes()?)?, args.rest());
    match Bloom::of(call.txn, entry) {
        Ok(Ok(filter)) => Ok(filter.contains(call.txn, items)?),
        Ok(Err(_)) | Err(rutile_data::Error::WrongType) => Ok(vec![false; items.len()]),
        Err(error) => Err(error.into()),
    }
}
