//! A table entry in the shapes of COMMAND INFO and COMMAND DOCS.
//!
//! Clients route requests by the first, so it equals Redis's, less the prose notes on keys. The
//! second is for people, and `redis-cli` draws its hints and help from it.

use bytes::Bytes;
use rutile_resp::Reply;

use crate::command::{Command, Flags, KeyUse};
use crate::keys::Keys;
use crate::syntax::{self, Argument, Kind};
use crate::table;

pub fn info(command: &Command) -> Reply {
    let ranges: Vec<_> = command.keys.iter().filter_map(|keys| Range::of(*keys)).collect();
    let (overall, covered) = Range::join(&ranges);
    let mut flags = command.flags;
    flags.set(Flags::MOVABLEKEYS, covered < command.keys.len());
    let categories = command.all_categories();
    Reply::Array(vec![
        command.name.into(),
        i64::from(command.arity).into(),
        statuses(flags.iter_names().map(|(name, _)| name.to_lowercase())),
        overall.first.into(),
        overall.last.into(),
        overall.step.into(),
        statuses(categories.iter_names().map(|(name, _)| format!("@{}", name.to_lowercase()))),
        Reply::Set(command.tips.iter().copied().map(Reply::from).collect()),
        Reply::Set(command.keys.iter().copied().map(key_specification).collect()),
        match subcommands(command) {
            [] => Reply::Set(Vec::new()),
            subcommands => Reply::array(subcommands.iter().map(info)),
        },
    ])
}

pub fn key_use(usage: KeyUse) -> Reply {
    let modes = KeyUse::RO | KeyUse::RW | KeyUse::OW | KeyUse::RM;
    statuses(usage.iter_names().map(|(name, flag)| {
        if modes.contains(flag) { name.to_owned() } else { name.to_lowercase() }
    }))
}

fn statuses(names: impl Iterator<Item: Into<Bytes>>) -> Reply {
    Reply::Set(names.map(|name| Reply::Status(name.into())).collect())
}

fn subcommands(command: &Command) -> &'static [Command] {
    table::find(command.name.as_bytes()).map_or(&[], |node| &node.subcommands)
}

/// Keys whose places do not depend on the request. A negative `last` counts from the end.
#[derive(Clone, Copy, Default)]
struct Range {
    first: i64,
    last: i64,
    step: i64,
}

impl Range {
    fn of(keys: Keys) -> Option<Self> {
        let (first, last, step) = match keys {
            Keys::At(index, _) | Keys::Varying(index, ..) => (index, index as i64, 1),
            Keys::Pair(index, _) => (index, index as i64 + 1, 1),
            Keys::Every { first, step, .. } => (first, -1, step),
            Keys::Streams { .. } => return None,
            Keys::AllButLast(_) => (1, -2, 1),
            Keys::GeoStore { .. } => return None,
            Keys::MigrateOne(_) => (3, 3, 1),
            Keys::MigrateMany(_) => return None,
            Keys::CountedPairs(..) => return None,
            Keys::Counted(..) | Keys::SortStore(_) | Keys::Unknown(_) => return None,
        };
        Some(Self { first: first as i64, last, step: step as i64 })
    }

    /// The one range that older clients go by, and how many of `ranges` it covers.
    fn join(ranges: &[Self]) -> (Self, usize) {
        let adjoin = |a: &Self, b: &Self| a.step == 1 && b.step == 1 && a.last + 1 == b.first;
        match ranges.chunk_by(adjoin).next() {
            Some([only]) => (*only, 1),
            Some(run @ [first, .., last]) => (Self { last: last.last, ..*first }, run.len()),
            _ => (Self::default(), 0),
        }
    }
}

fn key_specification(keys: Keys) -> Reply {
    let method = |kind: &'static str, fields: &[(&'static str, i64)]| {
        Reply::map([("type", kind.into()), ("spec", Reply::map(fields.iter().copied()))])
    };
    let from = |index| method("index", &[("index", index)]);
    let (begin, find) = match (keys, Range::of(keys)) {
        (_, Some(Range { first, last, step })) => {
            let last = if last < 0 { last } else { last - first };
            (from(first), method("range", &[("lastkey", last), ("keystep", step), ("limit", 0)]))
        }
        (Keys::Streams { from, .. }, None) => {
            let place =
                Reply::map([("keyword", Reply::from("STREAMS")), ("startfrom", from.into())]);
            let begin = Reply::map([("type", "keyword".into()), ("spec", place)]);
            (begin, method("range", &[("lastkey", -1), ("keystep", 1), ("limit", 2)]))
        }
        (Keys::Counted(index, _) | Keys::CountedPairs(index, _), None) => {
            let step = if matches!(keys, Keys::Counted(..)) { 1 } else { 2 };
            let fields = [("keynumidx", 0), ("firstkey", 1), ("keystep", step)];
            (from(index as i64), method("keynum", &fields))
        }
        (Keys::GeoStore { keyword, from, .. }, None) => {
            let search =
                Reply::map([("keyword", Reply::from(keyword)), ("startfrom", from.into())]);
            let begin = Reply::map([("type", "keyword".into()), ("spec", search)]);
            (begin, method("range", &[("lastkey", 0), ("keystep", 1), ("limit", 0)]))
        }
        (Keys::MigrateMany(_), None) => {
            let spec =
                Reply::map([("keyword", Reply::from("KEYS")), ("startfrom", Reply::Integer(-2))]);
            let rest = [("lastkey", -1), ("keystep", 1), ("limit", 0)];
            (Reply::map([("type", "keyword".into()), ("spec", spec)]), method("range", &rest))
        }
        (_, None) => (method("unknown", &[]), method("unknown", &[])),
    };
    Reply::map([("flags", key_use(keys.usage())), ("begin_search", begin), ("find_keys", find)])
}

/// The command's name and its documentation.
pub fn docs(command: &Command) -> (&'static str, Reply) {
    let mut fields = vec![("summary", command.summary.into()), ("group", command.group.into())];
    // A test sees to it that every entry parses.
    let arguments = syntax::parse(command.syntax).unwrap_or_default();
    if !arguments.is_empty() {
        // The syntax names keys in the order of their specifications, and the last has the rest.
        let last = command.keys.len().saturating_sub(1);
        let named = (0..last).filter(|index| !matches!(command.keys[*index], Keys::Unknown(_)));
        let mut specifications = named.chain(std::iter::repeat(last));
        fields.push(("arguments", argument_docs(&arguments, &mut specifications)));
    }
    if let subcommands @ [_, ..] = subcommands(command) {
        fields.push(("subcommands", Reply::map(subcommands.iter().map(docs))));
    }
    (command.name, Reply::map(fields))
}

/// `specifications` gives, for each key in turn, the index of its key specification.
fn argument_docs(arguments: &[Argument], specifications: &mut dyn Iterator<Item = usize>) -> Reply {
    Reply::array(arguments.iter().map(|argument| {
        let kind = match argument.kind {
            Kind::Keyword => "pure-token",
            Kind::Key => "key",
            Kind::Value => "string",
            Kind::OneOf(_) => "oneof",
            Kind::Block(_) => "block",
        };
        let (name, children) = (Reply::from(argument.name.clone()), argument.children());
        let mut fields = vec![("name", name.clone()), ("type", kind.into())];
        if children.is_empty() {
            fields.push(("display_text", name));
        }
        if argument.kind == Kind::Key {
            fields.extend(specifications.next().map(|index| ("key_spec_index", index.into())));
        }
        fields.extend(argument.token.map(|token| ("token", token.into())));
        let flags = [
            argument.optional.then_some("optional"),
            argument.multiple.then_some("multiple"),
            argument.multiple_token.then_some("multiple_token"),
        ];
        if flags.iter().any(Option::is_some) {
            fields.push(("flags", statuses(flags.into_iter().flatten())));
        }
        if !children.is_empty() {
            fields.push(("arguments", argument_docs(children, specifications)));
        }
        Reply::map(fields)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::Handler;
    use crate::command::uses::{OVERWRITE, READ};

    #[test]
    fn counted_keys_are_movable_and_outside_the_range() {
        const KEYS: &[Keys] = &[Keys::At(1, OVERWRITE), Keys::Counted(2, READ)];
        let command = Command::new("store", -4, Handler::Container).keys(KEYS);
        let Reply::Array(fields) = info(&command) else { panic!("not an array") };
        let (flags, one) = (statuses(["movablekeys"].into_iter()), Reply::Integer(1));
        assert_eq!(fields[2..6], [flags, one.clone(), one.clone(), one]);
    }

    #[test]
    fn a_count_must_be_positive_and_no_more_than_what_follows() {
        for (count, complete) in
            [("0", false), ("1", true), ("2", true), ("3", false), ("-1", false)]
        {
            let words = ["union", count, "a", "b"].map(Bytes::from);
            assert_eq!(Keys::Counted(1, READ).are_complete(&words), complete, "{count}");
        }
    }
}
