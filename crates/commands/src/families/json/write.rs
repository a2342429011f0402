//! The commands that put values in, or take them out, whatever their type.

use rutile_data::Txn;
use rutile_data::json::{Document, Node, Number, Packing, Step, Type};

use super::{
    IS_PACKED, NO_KEY, TOO_DEEP, changing, current, existing, innermost_first, lenient_path,
    locate, open, optional_path, parse, text, utf8,
};
use crate::families::prelude::*;
use crate::json_path::{Allowance, Ending, Match, Path, Query, Search};

const NOT_AT_ROOT: Error = Error::fixed("ERR new objects must be created at the root");

#[derive(Clone, Copy, PartialEq, Eq)]
enum Condition {
    Always,
    IfMissing,
    IfPresent,
}

/// Where a value is to go.
enum Target {
    Existing(Vec<Step>),
    NewMember { object: Vec<Step>, name: Bytes },
}

/// The matches in the order in which to change them, without those that lie inside another.
fn outermost(matches: Vec<Match>) -> Vec<Vec<Step>> {
    let mut locations: Vec<_> = matches.into_iter().map(|it| it.location).collect();
    // In the reverse order, all that lies inside a value directly follows it.
    locations.sort_by(|one, other| innermost_first(other, one));
    locations.dedup_by(|inner, outer| inner.len() > outer.len() && inner.starts_with(outer));
    locations.reverse();
    locations
}

fn targets(search: &mut Search, path: Path, condition: Condition) -> Result<Vec<Target>> {
    let document = search.document;
    if path.is_root() {
        let is_wanted = match document.root() {
            Some(_) => condition != Condition::IfMissing,
            None => condition != Condition::IfPresent,
        };
        return Ok(Vec::from_iter(is_wanted.then(|| Target::Existing(Vec::new()))));
    }
    if document.root().is_none() {
        return if condition == Condition::IfPresent { Ok(Vec::new()) } else { Err(NOT_AT_ROOT) };
    }
    let query = path.parse()?;
    if condition != Condition::IfMissing {
        let locations = outermost(search.located(&query)?);
        if !locations.is_empty() || condition == Condition::IfPresent {
            return Ok(locations.into_iter().map(Target::Existing).collect());
        }
    }
    Ok(Vec::from_iter(new_member(search, query)?))
}

/// The member that a path would add. Only an object can gain one.
fn new_member(search: &mut Search, query: Query) -> Result<Option<Target>> {
    match query.ending().ok_or(Error::fixed("Err wrong static path"))? {
        Ending::Name(name) => {
            let parent = search.located(&query.into_parent())?.pop();
            Ok(parent.map(|parent| Target::NewMember { object: parent.location, name }))
        }
        Ending::Index if search.values(&query)?.is_empty() => {
            Err(Error::other("array index out of range"))
        }
        Ending::Index => Ok(None),
    }
}

/// Returns whether the last target has got the value. As in Redis, one where it would lie too deep is
/// passed over.
fn store(txn: &mut Txn, document: &mut Document, targets: &[Target], value: &Node) -> Result<bool> {
    let mut is_stored = false;
    for target in targets {
        txn.charge(value.work())?;
        is_stored = match target {
            Target::Existing(location) => {
                (location.is_empty() || value.fits_at(location.len()))
                    && document.set(txn, location, value)?
            }
            Target::NewMember { object, name } => {
                value.fits_at(object.len() + 1) && document.add(txn, object, name, value)?
            }
        };
    }
    Ok(is_stored)
}

/// Checks the name after FORMAT.
fn input_format(args: &mut Args) -> Result<()> {
    match text(args)? {
        "STRING" | "JSON" => Ok(()),
        "BSON" => Err(Error::other("FORMAT BSON is not supported")),
        _ => Err(Error::other("wrong format")),
    }
}

fn done(call: &mut Call, is_done: bool, event: &'static str, key: &Bytes) -> Reply {
    if is_done {
        call.notify(EventClass::MODULE, event, key);
    }
    is_done.then_some(Reply::OK).into()
}

pub fn set(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, path, value) = (args.bytes()?, Path(text(args)?), text(args)?);
    let (mut condition, mut floats) = (Condition::Always, None);
    while let Some(word) = args.optional() {
        match &*Word::new(utf8(word)?.as_bytes()) {
            b"nx" if condition == Condition::Always => condition = Condition::IfMissing,
            b"xx" if condition == Condition::Always => condition = Condition::IfPresent,
            b"format" => input_format(args)?,
            b"fpha" => {
                floats = Some(match &*Word::new(text(args)?.as_bytes()) {
                    b"bf16" => Packing::Bf16,
                    b"fp16" => Packing::F16,
                    b"fp32" => Packing::F32,
                    b"fp64" => Packing::F64,
                    _ => return Err(Error::other("invalid FPHA type")),
                });
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    let mut document = open(call, key)?;
    let value = parse(call, value, floats)?;
    let targets = targets(&mut Search::new(call.txn, &document), path, condition)?;
    let is_stored = store(call.txn, &mut document, &targets, &value)?;
    document.save(call.txn)?;
    Ok(done(call, is_stored, "json.set", key))
}

/// Every path is evaluated before any value is stored.
pub fn set_many(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let keys = args.clone().rest().iter().step_by(3);
    call.txn.prefetch(call.session.db, keys.map(|key| &key[..]))?;
    let (mut changes, mut allowance) = (Vec::new(), Allowance::new(call.txn));
    while let Some(key) = args.optional() {
        let (document, path) = (open(call, key)?, Path(text(args)?));
        let targets = allowance
            .search(call.txn, &document, |search| targets(search, path, Condition::Always))?;
        let value = text(args)?;
        changes.push((key, targets, parse(call, value, None)?));
        allowance.check(call.txn, document.bytes() + (path.0.len() + value.len()) as u64)?;
    }
    for (key, targets, value) in changes {
        let mut document = open(call, key)?;
        let is_stored = store(call.txn, &mut document, &targets, &value)?;
        document.save(call.txn)?;
        done(call, is_stored, "json.mset", key);
    }
    Ok(Reply::OK)
}

pub fn merge(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, path, patch) = (args.bytes()?, Path(text(args)?), text(args)?);
    while let Some(word) = args.optional() {
        match utf8(word)?.eq_ignore_ascii_case("format") {
            true => input_format(args)?,
            false => return Err(Error::SYNTAX),
        }
    }
    let document = open(call, key)?;
    let patch = parse(call, patch, None)?;
    let is_merged = changing(call, document, |call, document| {
        // Where there is nothing to merge with, the patch is stored as it is, with its nulls.
        if document.root().is_none() {
            return if path.is_root() {
                Ok(document.set(call.txn, &[], &patch)?)
            } else {
                Err(NOT_AT_ROOT)
            };
        }
        let query = path.parse()?;
        let matches = Search::new(call.txn, document).located(&query)?;
        if matches.is_empty() {
            return add_patch(call, document, query, &patch);
        }
        let mut is_merged = false;
        for Match { mut location, .. } in matches {
            let Some(found) = document.get(call.txn, &location)? else { continue };
            if found.packing != Packing::Mixed {
                return Err(IS_PACKED);
            }
            call.txn.charge(patch.work())?;
            if patch.fits_at(location.len()) {
                apply_patch(call.txn, document, &mut location, &patch)?;
                is_merged = true;
            }
        }
        Ok(is_merged)
    })?;
    Ok(done(call, is_merged, "json.merge", key))
}

fn add_patch(call: &mut Call, document: &mut Document, query: Query, patch: &Node) -> Result<bool> {
    let member = new_member(&mut Search::new(call.txn, document), query)?;
    let Some(Target::NewMember { object, name }) = member else {
        return Ok(false);
    };
    if current(call, document, &object)?.packing != Packing::Mixed {
        return Err(IS_PACKED);
    }
    match patch.fits_at(object.len() + 1) {
        true => Ok(document.add(call.txn, &object, &name, patch)?),
        false => Err(TOO_DEEP),
    }
}

/// Applies a merge patch, as RFC 7396 defines it, to a value that exists.
fn apply_patch(
    txn: &mut Txn,
    document: &mut Document,
    location: &mut Vec<Step>,
    patch: &Node,
) -> Result<()> {
    let Some(patch) = document.container(txn, patch)?.filter(|patch| patch.is_object()) else {
        return Ok(document.set(txn, location, patch).map(drop)?);
    };
    if document.get(txn, location)?.is_some_and(|found| found.value.kind() != Type::Object) {
        document.set(txn, location, &Node::EMPTY_OBJECT)?;
    }
    let mut members = patch.members(0..u64::MAX)?;
    while let Some(member) = members.next(txn)? {
        let kind = member.value.kind();
        let start = if kind == Type::Object { &Node::EMPTY_OBJECT } else { &member.value };
        let is_added = kind != Type::Null && document.add(txn, location, &member.name, start)?;
        location.push(Step::Name(member.name));
        if kind == Type::Null {
            document.remove(txn, location)?;
        } else if kind == Type::Object || !is_added {
            apply_patch(txn, document, location, &member.value)?;
        }
        location.pop();
    }
    Ok(())
}

pub fn delete(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, path) = (args.bytes()?, optional_path(args)?);
    let Some(mut document) = existing(call, key)? else { return Ok(Reply::Integer(0)) };
    let mut removed = u64::from(path.is_root());
    if !path.is_root() {
        for location in outermost(locate(call, &document, path)?) {
            removed += u64::from(document.remove(call.txn, &location)?);
        }
    }
    match path.is_root() || removed > 0 && document.root().is_some_and(Node::is_empty_container) {
        true => document.delete(call.txn)?,
        false => document.save(call.txn)?,
    }
    done(call, removed > 0, "json.del", key);
    Ok(removed.into())
}

pub fn clear(call: &mut Call, args: &mut Args) -> Result<Reply> {
    if args.len() > 2 {
        return Err(Error::arity(args.command));
    }
    let key = args.bytes()?;
    // Redis clears the whole document if the path is not UTF-8. Only a master is followed in that.
    let path = if call.txn.is_verbatim() { lenient_path(args) } else { optional_path(args)? };
    let document = existing(call, key)?.ok_or(NO_KEY)?;
    let mut matches = locate(call, &document, path)?;
    matches.retain(|it| match it.found.value.kind() {
        Type::Number(number) => number.as_float() != 0.0,
        Type::Array | Type::Object => !it.found.value.is_empty_container(),
        _ => false,
    });
    changing(call, document, |call, document| {
        matches.iter().try_for_each(|Match { location, .. }| {
            let found = current(call, document, location)?;
            let cleared = match found.value.kind() {
                _ if found.packing != Packing::Mixed => return Err(IS_PACKED),
                Type::Array => Node::EMPTY_ARRAY,
                Type::Object => Node::EMPTY_OBJECT,
                _ => Node::of_number(Number::Integer(0)),
            };
            Ok(document.set(call.txn, location, &cleared).map(drop)?)
        })
    })?;
    done(call, !matches.is_empty(), "json.clear", key);
    Ok(matches.len().into())
}
