//! The commands that only read.

use foldhash::HashSet;
use rutile_data::Txn;
use rutile_data::json::{Document, Event, Node, Number, Style, Type};
use rutile_resp::Protocol;

use super::reply::{self, Format, Nesting, Text};
use super::{
    NO_KEY, NO_PATH, existing, lenient_path, no_path_or, optional_path, required, text, utf8,
    wrong_type,
};
use crate::families::prelude::*;
use crate::json_path::{Allowance, Match, Path, Search};

fn matches(call: &mut Call, document: &Document, path: Path) -> Result<Vec<Match>> {
    Search::new(call.txn, document).values(&path.parse()?)
}

/// What a legacy path means.
fn first(call: &mut Call, document: &Document, path: Path) -> Result<Node> {
    Ok(matches(call, document, path)?.into_iter().next().ok_or(NO_PATH)?.found.value)
}

/// `None` for a path that is malformed. One that passes a limit is still an error.
fn matches_if_sound(search: &mut Search, path: Path) -> Result<Option<Vec<Match>>> {
    path.parse_if_sound()?.map(|query| search.values(&query)).transpose()
}

/// For the commands that answer nil to a legacy path that is malformed or matches nothing.
fn first_if_any(call: &mut Call, document: &Document, path: Path) -> Result<Option<Node>> {
    let matches = matches_if_sound(&mut Search::new(call.txn, document), path)?;
    Ok(matches.into_iter().flatten().next().map(|it| it.found.value))
}

/// Answers a JSONPath.
fn each<T: Into<Reply>>(
    call: &mut Call,
    document: &Document,
    path: Path,
    mut describe: impl FnMut(&mut Txn, &Node) -> Result<T>,
) -> Result<Reply> {
    let matches = matches(call, document, path)?;
    let replies = matches.iter().map(|it| describe(call.txn, &it.found.value).map(Into::into));
    replies.collect::<Result<_>>().map(Reply::Array)
}

pub fn get(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, is_resp3) = (args.bytes()?, call.session.protocol == Protocol::Resp3);
    let (mut paths, mut style, mut format) = (Vec::new(), Style::default(), Format::String);
    // As in Redis, an argument that is not UTF-8 ends the list.
    while let Some(word) = args.optional().and_then(|word| utf8(word).ok()) {
        match &*Word::new(word.as_bytes()) {
            b"format" if !is_resp3 && paths.is_empty() => return Err(Format::NEEDS_RESP3),
            b"format" => {
                let named = Format::parse(text(args)?).ok();
                format =
                    named.filter(|format| *format != Format::Strings).ok_or(Format::UNKNOWN)?;
            }
            b"indent" => style.indent = text(args)?.as_bytes(),
            b"newline" => style.newline = text(args)?.as_bytes(),
            b"space" => style.space = text(args)?.as_bytes(),
            b"noescape" => {}
            _ => paths.push(Path(word)),
        }
    }
    let Some(document) = existing(call, key)? else { return Ok(Reply::Null) };
    match if paths.is_empty() { &[Path::DEFAULT] } else { &paths[..] } {
        paths if is_resp3 && format != Format::String => {
            expanded(call, &document, paths, format, style)
        }
        [path] => {
            let matches = matches(call, &document, *path)?;
            as_text(call, &document, &matches, *path, style)?.ok_or(NO_PATH)
        }
        paths => by_path(call, &document, paths, style),
    }
}

/// `None` if a legacy path has no match.
fn as_text(
    call: &mut Call,
    document: &Document,
    matches: &[Match],
    path: Path,
    style: Style,
) -> Result<Option<Reply>> {
    let mut text = Text::new(style);
    match matches.first() {
        _ if !path.is_legacy() => text.list(call.txn, document, matches)?,
        Some(first) => text.value(call.txn, document, &first.found.value)?,
        None => return Ok(None),
    }
    Ok(Some(text.into()))
}

/// An object with a member for each path that is well formed. One JSONPath makes all count as such.
fn by_path(call: &mut Call, document: &Document, paths: &[Path], style: Style) -> Result<Reply> {
    let (mut search, mut seen, mut results) =
        (Search::new(call.txn, document), HashSet::default(), Vec::new());
    for path in paths.iter().filter(|path| seen.insert(**path)) {
        results.extend(matches_if_sound(&mut search, *path)?.map(|matches| (path, matches)));
    }
    let (mut text, are_legacy) = (Text::new(style), paths.iter().all(|path| path.is_legacy()));
    text.write(Event::Object { len: results.len() as u64 })?;
    for (path, matches) in results {
        text.write(Event::Name(path.0.as_bytes()))?;
        match are_legacy {
            true => text.value(call.txn, document, &matches.first().ok_or(NO_PATH)?.found.value)?,
            false => text.list(call.txn, document, &matches)?,
        }
    }
    text.write(Event::EndObject).map(|()| text.into())
}

fn expanded(
    call: &mut Call,
    document: &Document,
    paths: &[Path],
    format: Format,
    style: Style,
) -> Result<Reply> {
    let mut search = Search::new(call.txn, document);
    let results = paths.iter().map(|path| matches_if_sound(&mut search, *path));
    let lists = results.collect::<Result<Vec<_>>>()?.into_iter().map(|matches| {
        let reply = |it: &Match| format.reply(call.txn, document, &it.found.value, style);
        matches.iter().flatten().map(reply).collect::<Result<_>>().map(Reply::Array)
    });
    lists.collect::<Result<_>>().map(Reply::Array)
}

pub fn get_many(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (path, keys) = args.rest().split_last().ok_or(Error::SYNTAX)?;
    let path = Path(utf8(path)?);
    let query = path.parse_if_sound()?;
    call.txn.prefetch(call.session.db, keys.iter().map(|key| &key[..]))?;
    let mut allowance = Allowance::new(call.txn);
    let replies = keys.iter().map(|key| {
        let entry = call.entry(key)?;
        let Some(query) = query.as_ref().filter(|_| entry.kind() == Some(Kind::JSON)) else {
            return Ok(Reply::Null);
        };
        let document = Document::of(entry)?;
        let matches = allowance.search(call.txn, &document, |search| search.values(query))?;
        allowance.check(call.txn, document.bytes() + path.0.len() as u64)?;
        as_text(call, &document, &matches, path, Style::default()).map(Reply::from)
    });
    replies.collect::<Result<_>>().map(Reply::Array)
}

pub fn kind(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let name = |value: &Node| match value.kind() {
        Type::Null => "null",
        Type::Bool(_) => "boolean",
        Type::Number(Number::Float(_)) => "number",
        Type::Number(_) => "integer",
        Type::String { .. } => "string",
        Type::Array => "array",
        Type::Object => "object",
    };
    let reply = match (existing(call, args.bytes()?)?, lenient_path(args)) {
        (None, _) => Reply::Null,
        (Some(document), path) if path.is_legacy() => {
            first_if_any(call, &document, path)?.as_ref().map(name).into()
        }
        (Some(document), path) => each(call, &document, path, |_, value| Ok(name(value)))?,
    };
    Ok(if call.session.protocol == Protocol::Resp3 { Reply::array([reply]) } else { reply })
}

pub fn string_len(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let len =
        |value: &Node| if let Type::String { bytes } = value.kind() { Some(bytes) } else { None };
    let (document, path) = (existing(call, args.bytes()?)?, lenient_path(args));
    if !path.is_legacy() {
        return each(call, &document.ok_or(NO_KEY)?, path, |_, value| Ok(len(value)));
    }
    let Some(document) = document else { return Ok(Reply::Null) };
    Ok(len(&first(call, &document, path)?).ok_or_else(|| wrong_type("string"))?.into())
}

/// `None` unless the value is of this type.
fn count(txn: &mut Txn, document: &Document, value: &Node, kind: Type) -> Result<Option<u64>> {
    if value.kind() != kind {
        return Ok(None);
    }
    Ok(document.container(txn, value)?.map(|container| container.len()))
}

pub fn array_len(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (document, path) = (existing(call, args.bytes()?)?, lenient_path(args));
    if !path.is_legacy() {
        let document = document.ok_or(NO_KEY)?;
        return each(call, &document, path, |txn, value| count(txn, &document, value, Type::Array));
    }
    let Some(document) = document else { return Ok(Reply::Null) };
    let value = first(call, &document, path)?;
    let len = count(call.txn, &document, &value, Type::Array)?;
    Ok(len.ok_or_else(|| no_path_or("not an array"))?.into())
}

pub fn object_len(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (document, path) = (existing(call, args.bytes()?)?, lenient_path(args));
    if !path.is_legacy() {
        let document = document.ok_or_else(|| no_path_or("not an object"))?;
        return each(call, &document, path, |txn, value| {
            count(txn, &document, value, Type::Object)
        });
    }
    let Some(document) = document else { return Ok(Reply::Null) };
    let Some(value) = first_if_any(call, &document, path)? else { return Ok(Reply::Null) };
    let len = count(call.txn, &document, &value, Type::Object)?;
    Ok(len.ok_or_else(|| wrong_type("object"))?.into())
}

/// `None` unless the value is an object.
fn names(txn: &mut Txn, document: &Document, value: &Node) -> Result<Option<Reply>> {
    const NAMES_PER_WORK: u64 = 16;
    let Some(object) = document.container(txn, value)?.filter(|it| it.is_object()) else {
        return Ok(None);
    };
    txn.charge(1 + object.len() / NAMES_PER_WORK)?;
    let (mut members, mut names) = (object.members(0..u64::MAX)?, Vec::new());
    while let Some(member) = members.next(txn)? {
        names.push(member.name.into());
    }
    Ok(Some(Reply::Array(names)))
}

pub fn object_keys(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (document, path) = (existing(call, args.bytes()?)?, lenient_path(args));
    if !path.is_legacy() {
        let document = document.ok_or(NO_KEY)?;
        return each(call, &document, path, |txn, value| names(txn, &document, value));
    }
    let Some(document) = document else { return Ok(Reply::Null) };
    let Some(value) = first_if_any(call, &document, path)? else { return Ok(Reply::Null) };
    names(call.txn, &document, &value)?.ok_or_else(|| no_path_or("not an object"))
}

pub fn resp(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, path) = (args.bytes()?, optional_path(args)?);
    let Some(document) = existing(call, key)? else { return Ok(Reply::Null) };
    let nested = |txn: &mut Txn, value: &Node| reply::nested(txn, &document, value, Nesting::Resp2);
    match path.is_legacy() {
        true => first(call, &document, path).and_then(|value| nested(call.txn, &value)),
        false => each(call, &document, path, nested),
    }
}

pub fn debug(call: &mut Call, args: &mut Args) -> Result<Reply> {
    match &*Word::new(text(args)?.as_bytes()) {
        b"memory" => memory(call, args),
        b"help" => Ok(Reply::array([
            "MEMORY <key> [path] - reports memory usage",
            "HELP                - this message",
        ])),
        _ => Err(Error::other("unknown subcommand - try `JSON.DEBUG HELP`")),
    }
}

fn memory(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (document, path) = (existing(call, required(args)?)?, lenient_path(args));
    let Some(document) = document else {
        return Ok(if path.is_legacy() { Reply::Integer(0) } else { Reply::Array(Vec::new()) });
    };
    let mut search = Search::new(call.txn, &document);
    let matches = search.values(&path.parse()?)?;
    let mut sizes = matches.iter().map(|it| search.stored_bytes(&it.found.value).map(Reply::from));
    match path.is_legacy() {
        true => sizes.next().ok_or(NO_PATH)?,
        false => sizes.collect::<Result<_>>().map(Reply::Array),
    }
}
