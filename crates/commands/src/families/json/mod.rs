//! JSON documents, with the commands of Redis's JSON module.
//!
//! Most commands answer a JSONPath with a list that has an item for each match, which is nil where the
//! match has the wrong type. They answer a legacy path with one item, or with an error.

mod array;
mod read;
mod reply;
mod scalar;
mod write;

use std::cmp::Ordering;

use rutile_data::json::{BYTES_PER_WORK, Document, Found, Node, Packing, Step, Type};

use super::prelude::*;
use crate::command::DataFn;
use crate::json_path::{Match, Path, Search};

pub const FAMILY: Family =
    Family { group: "json", categories: Categories::JSON, commands: COMMANDS };

const fn reader(name: &'static str, arity: i32, run: DataFn) -> Command {
    Command::read(name, arity, run).flags(Flags::MODULE).keys(&[Keys::At(1, READ)])
}

const fn writer(name: &'static str, arity: i32, run: DataFn) -> Command {
    Command::write(name, arity, run).flags(Flags::MODULE).keys(&[Keys::At(1, READ_UPDATE)])
}

const COMMANDS: &[Command] = &[
    writer("json.arrappend", -3, array::append)
        .flags(GROWS)
        .about("key path value [value ...]", "Appends values to arrays, and gives their lengths."),
    reader("json.arrindex", -4, array::index).about(
        "key path value [start [stop]]",
        "Finds the first element of arrays that equals a value.",
    ),
    writer("json.arrinsert", -5, array::insert).flags(GROWS).about(
        "key path index value [value ...]",
        "Inserts values into arrays, and gives their lengths.",
    ),
    reader("json.arrlen", -2, read::array_len)
        .about("key [path]", "Counts the elements of arrays."),
    writer("json.arrpop", -2, array::pop).about(
        "key [FORMAT <STRINGS | EXPAND1 | EXPAND>] [path [index]]",
        "Removes and returns an element of arrays, by default the last.",
    ),
    writer("json.arrtrim", 5, array::trim)
        .about("key path start stop", "Keeps only a range of the elements of arrays."),
    writer("json.clear", -2, write::clear)
        .about("key [path]", "Empties arrays and objects, and sets numbers to 0."),
    reader("json.debug", -2, read::debug)
        .keys(&[Keys::At(2, READ)])
        .about("<MEMORY key [path] | HELP>", "Gives the size of values.")
        .differs("The size is that in the store."),
    writer("json.del", -2, write::delete)
        .about("key [path]", "Removes values, and the key once its array or object is empty."),
    writer("json.forget", -2, write::delete).about("key [path]", "Is the same as JSON.DEL."),
    reader("json.get", -2, read::get).about(
        "key [INDENT indent] [NEWLINE newline] [SPACE space] [FORMAT <STRING | EXPAND1 | EXPAND>] \
         [path [path ...]]",
        "Reads values.",
    ),
    writer("json.merge", -4, write::merge)
        .flags(GROWS)
        .about(
            "key path value [FORMAT <STRING | JSON>]",
            "Applies a merge patch, in which null removes a member.",
        )
        .differs("`FORMAT BSON` is refused."),
    reader("json.mget", -3, read::get_many)
        .keys(&[Keys::AllButLast(READ)])
        .about("key [key ...] path", "Reads one path of several documents."),
    writer("json.mset", -4, write::set_many)
        .keys(&[Keys::Every { first: 1, step: 3, usage: READ_UPDATE }])
        .flags(GROWS)
        .about("key path value [key path value ...]", "Sets values in several documents."),
    writer("json.numincrby", 4, scalar::add).about("key path value", "Adds to numbers."),
    writer("json.nummultby", 4, scalar::multiply).about("key path value", "Multiplies numbers."),
    writer("json.numpowby", 4, scalar::raise).about("key path value", "Raises numbers to a power."),
    reader("json.objkeys", -2, read::object_keys)
        .about("key [path]", "Lists the names in objects."),
    reader("json.objlen", -2, read::object_len)
        .about("key [path]", "Counts the members of objects."),
    reader("json.resp", -2, read::resp).about("key [path]", "Reads values as nested arrays."),
    writer("json.set", -4, write::set)
        .flags(GROWS)
        .about(
            "key path value [NX | XX] [FPHA <BF16 | FP16 | FP32 | FP64>] [FORMAT <STRING | JSON>]",
            "Creates a document, replaces values, or adds a member to an object.",
        )
        .differs("`FORMAT BSON` is refused."),
    writer("json.strappend", -3, scalar::append_text)
        .flags(GROWS)
        .about("key [path] value", "Appends to strings, and gives their lengths."),
    reader("json.strlen", -2, read::string_len)
        .about("key [path]", "Gives the lengths of strings in bytes."),
    writer("json.toggle", 3, scalar::toggle).about("key path", "Negates booleans."),
    reader("json.type", -2, read::kind).about("key [path]", "Names the types of values."),
];

const NO_KEY: Error =
    Error::fixed("ERR could not perform this operation on a key that doesn't exist");
const NO_PATH: Error = Error::fixed("ERR Path does not exist");
const TOO_DEEP: Error = Error::fixed("ERR recursion limit exceeded");
/// For a change that Redis cannot make to a number in a packed array.
const IS_PACKED: Error = Error::fixed("ERR bad object type");

fn no_path_or(problem: &str) -> Error {
    Error::other(format_args!("Path does not exist or {problem}"))
}

fn wrong_type(expected: &str) -> Error {
    Error::Reply(format!("WRONGTYPE wrong type of path value - expected {expected}").into())
}

fn utf8(word: &Bytes) -> Result<&str> {
    str::from_utf8(word).map_err(|_| Error::fixed("Couldn't parse as UTF-8 string"))
}

fn integer(word: &Bytes) -> Result<i64> {
    rutile_resp::parse_int(word).ok_or(Error::fixed("Couldn't parse as integer"))
}

/// The next argument. To these commands a missing one is an error of arity.
fn required<'a>(args: &mut Args<'a>) -> Result<&'a Bytes> {
    args.optional().ok_or_else(|| Error::arity(args.command))
}

fn text<'a>(args: &mut Args<'a>) -> Result<&'a str> {
    utf8(required(args)?)
}

fn optional_path<'a>(args: &mut Args<'a>) -> Result<Path<'a>> {
    args.optional().map_or(Ok(Path::DEFAULT), |word| utf8(word).map(Path))
}

/// For the commands that take a path that is not UTF-8 for the root.
fn lenient_path<'a>(args: &mut Args<'a>) -> Path<'a> {
    optional_path(args).unwrap_or(Path::DEFAULT)
}

/// Parses a value that is to be stored. Redis's errors for those have no code.
fn parse(call: &mut Call, text: &str, floats: Option<Packing>) -> Result<Node> {
    call.txn.charge((text.len() / BYTES_PER_WORK) as u64)?;
    Node::parse(text, floats).map_err(|error| Error::Reply(error.to_string().into()))
}

/// Parses any other value.
fn parse_operand(call: &mut Call, text: &str) -> Result<Node> {
    call.txn.charge((text.len() / BYTES_PER_WORK) as u64)?;
    Node::parse(text, None).map_err(Error::other)
}

const OTHER_TYPE: Error = Error::fixed("Existing key has wrong Redis type");

fn open(call: &mut Call, key: &Bytes) -> Result<Document> {
    match Document::open(call.txn, call.session.db, key) {
        Err(rutile_data::Error::WrongType) => Err(OTHER_TYPE),
        opened => Ok(opened?),
    }
}

/// `None` for a missing key.
fn existing(call: &mut Call, key: &Bytes) -> Result<Option<Document>> {
    Ok(Some(open(call, key)?).filter(|document| document.root().is_some()))
}

fn locate(call: &mut Call, document: &Document, path: Path) -> Result<Vec<Match>> {
    Search::new(call.txn, document).located(&path.parse()?)
}

/// Runs `work` and saves the document. After an error reply it is saved too: as in Redis, what was
/// done to earlier matches stands.
fn changing<T>(
    call: &mut Call,
    mut document: Document,
    work: impl FnOnce(&mut Call, &mut Document) -> Result<T>,
) -> Result<T> {
    let result = work(call, &mut document);
    if !matches!(result, Err(Error::Txn(_))) {
        document.save(call.txn)?;
    }
    result
}

/// What is at a match's location now, after the command has changed earlier matches.
fn current(call: &mut Call, document: &Document, location: &[Step]) -> Result<Found> {
    document.get(call.txn, location)?.ok_or(NO_PATH)
}

/// Puts the members of a container before it, and later elements before earlier ones. A change in that
/// order moves no location that is still to come.
///
/// Names are ordered as in Redis, since the order of removals decides that of an object's other members.
fn innermost_first(one: &[Step], other: &[Step]) -> Ordering {
    let order = |(one, other): (&Step, &Step)| match (one.as_index(), other.as_index()) {
        _ if one == other => Ordering::Equal,
        (Some(first), Some(second)) if first != second => second.cmp(&first),
        (Some(_), None) => Ordering::Greater,
        (None, Some(_)) => Ordering::Less,
        _ => one.as_name().cmp(&other.as_name()),
    };
    let first_difference = one.iter().zip(other).map(order).find(|order| order.is_ne());
    first_difference.unwrap_or(other.len().cmp(&one.len()))
}

/// A command that changes each match of one type.
struct Update<'a> {
    key: &'a Bytes,
    path: Path<'a>,
    /// Also the name of its event.
    command: &'static str,
    applies_to: fn(Type) -> bool,
    /// How the error ends if a legacy path has no such match.
    problem: &'static str,
    /// Whether changing one match can move another.
    moves_values: bool,
}

impl Update<'_> {
    /// Gives a result for each match, in the path's order. With `is_legacy` it gives only that of the
    /// last change. `change` returns `None` if it has nothing to do.
    fn run<T>(
        &self,
        call: &mut Call,
        is_legacy: bool,
        mut change: impl FnMut(&mut Call, &mut Document, &[Step]) -> Result<Option<T>>,
    ) -> Result<Vec<Option<T>>> {
        let document = existing(call, self.key)?.ok_or(NO_KEY)?;
        let matches = locate(call, &document, self.path)?;
        let applies = |index: &usize| (self.applies_to)(matches[*index].found.value.kind());
        let mut order: Vec<usize> = (0..matches.len()).filter(applies).collect();
        if self.moves_values {
            order.sort_by(|one, other| {
                innermost_first(&matches[*one].location, &matches[*other].location)
            });
        }
        if is_legacy && order.is_empty() {
            return Err(no_path_or(self.problem));
        }
        let mut results = Vec::new();
        results.resize_with(if is_legacy { 1 } else { matches.len() }, || None);
        changing(call, document, |call, document| {
            order.into_iter().try_for_each(|index| {
                let result = change(call, document, &matches[index].location)?;
                results[if is_legacy { 0 } else { index }] = result;
                Ok(())
            })
        })?;
        if is_legacy || results.iter().any(Option::is_some) {
            call.notify(EventClass::MODULE, self.command, self.key);
        }
        Ok(results)
    }

    fn reply(
        &self,
        call: &mut Call,
        change: impl FnMut(&mut Call, &mut Document, &[Step]) -> Result<Option<Reply>>,
    ) -> Result<Reply> {
        let mut results = self.run(call, self.path.is_legacy(), change)?;
        Ok(if self.path.is_legacy() {
            results.pop().flatten().into()
        } else {
            Reply::array(results)
        })
    }
}
