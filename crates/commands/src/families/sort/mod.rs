//! SORT and SORT_RO.
//!
//! Sorting holds all the elements and their weights in memory. Without it, a list or a sorted set
//! is read only as far as LIMIT asks.

mod pattern;

use std::cmp::Ordering;
use std::ops::Range;

use rutile_data::{Direction, End, Kind, List, Set, SortedSet};

use self::pattern::Pattern;
use super::prelude::*;
use crate::score;

pub const FAMILY: Family = Family {
    group: "generic",
    categories: Categories::SET
        .union(Categories::SORTEDSET)
        .union(Categories::LIST)
        .union(Categories::DANGEROUS),
    commands: COMMANDS,
};

const DIFFERENCE: &str =
    "ALPHA compares bytes, whatever the locale. A sorted set keeps its encoding.";

const COMMANDS: &[Command] = &[
    Command::write("sort", -2, |call, args| sort(call, args, true))
        .keys(&[Keys::At(1, READ), Keys::Unknown(READ), Keys::SortStore(OVERWRITE)])
        .flags(GROWS)
        .about(
            "key [BY pattern] [LIMIT offset count] [GET pattern [GET pattern ...]] [ASC | DESC] \
             [ALPHA] [STORE destination]",
            "Sorts a list, set or sorted set, by its elements or by other keys that they name.",
        )
        .differs(DIFFERENCE),
    Command::read("sort_ro", -2, |call, args| sort(call, args, false))
        .keys(&[Keys::At(1, READ), Keys::Unknown(READ)])
        .about(
            "key [BY pattern] [LIMIT offset count] [GET pattern [GET pattern ...]] [ASC | DESC] \
             [ALPHA]",
            "SORT without STORE.",
        )
        .differs(DIFFERENCE),
];

/// This many comparisons count as a unit of work.
const COMPARISONS_PER_WORK: u64 = 32;

#[derive(Default)]
struct Options<'a> {
    by: Option<Pattern<'a>>,
    /// Some BY had a pattern without `*`.
    unsorted: bool,
    limit: Option<(i64, i64)>,
    gets: Vec<Pattern<'a>>,
    descending: bool,
    alpha: bool,
    store: Option<&'a Bytes>,
}

impl<'a> Options<'a> {
    fn parse(args: &mut Args<'a>, may_store: bool) -> Result<Self> {
        let mut options = Self::default();
        while let Some(word) = args.word() {
            match &*word {
                b"asc" => options.descending = false,
                b"desc" => options.descending = true,
                b"alpha" => options.alpha = true,
                b"limit" if args.len() >= 2 => options.limit = Some((args.int()?, args.int()?)),
                b"store" if may_store => options.store = Some(args.bytes()?),
                b"get" => options.gets.push(Pattern::parse(args.bytes()?)),
                b"by" => match Pattern::parse(args.bytes()?) {
                    pattern @ Pattern::Key { .. } => options.by = Some(pattern),
                    _ => options.unsorted = true,
                },
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }

    /// The places in a result of `len` elements that LIMIT keeps.
    fn window(&self, len: u64) -> Range<u64> {
        let (offset, count) = self.limit.unwrap_or((0, -1));
        let start = u64::try_from(offset).unwrap_or(0).min(len);
        start..start + u64::try_from(count).unwrap_or(len).min(len - start)
    }

    /// The indexes to read from a collection that has an order of its own, and whether backwards.
    fn source_range(&self, len: u64) -> (Range<u64>, bool) {
        let window = self.window(len);
        match (self.unsorted, self.descending) {
            (false, _) => (0..len, false),
            (true, false) => (window, false),
            (true, true) => (len - window.end..len - window.start, true),
        }
    }
}

fn sort(call: &mut Call, args: &mut Args, may_store: bool) -> Result<Reply> {
    let words = [&[args.command.into()], args.clone().rest()].concat();
    let (key, mut options) = (args.bytes()?, Options::parse(args, may_store)?);
    let option = options.by.as_ref().map(|_| "BY").or(options.gets.first().map(|_| "GET"));
    if let Some(option) = option
        && !call.session.reads_all_keys(crate::table::resolve(&words)?, &words)
    {
        return Err(Error::other(format_args!(
            "{option} option of SORT denied due to insufficient ACL permissions."
        )));
    }
    let mut elements = call.reading(true, |call| read(call, key, &mut options))?;
    if !options.unsorted {
        elements = sorted(call, &elements, &options)?;
    }
    if options.gets.is_empty() {
        options.gets.push(Pattern::Itself);
    }
    let columns = options.gets.iter().map(|pattern| pattern.look_up(call, &elements));
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let values = (0..elements.len()).flat_map(|row| columns.iter().map(move |c| c[row].clone()));
    let Some(destination) = options.store else { return Ok(Reply::array(values)) };
    let values: Vec<Bytes> = values.map(Option::unwrap_or_default).collect();
    let entry = call.entry(destination)?;
    let kinds = (entry.kind(), Kind::LIST);
    List::replace(call.txn, entry, &values)?;
    call.notify_stored(EventClass::LIST, "sortstore", destination, kinds, values.len() as u64);
    Ok(values.len().into())
}

/// All the elements if they are to be sorted, and otherwise those of the result.
fn read(call: &mut Call, key: &Bytes, options: &mut Options) -> Result<Vec<Bytes>> {
    let entry = call.entry(key)?;
    match entry.kind() {
        Some(Kind::SET) => {
            // A set has no order to keep, so Redis gives one to a stored result and to a script's.
            if options.unsorted && (options.store.is_some() || call.session.in_script) {
                (options.unsorted, options.alpha, options.by) = (false, true, None);
            }
            let members = Set::of(entry)?.all(call.txn)?;
            let Range { start, end } = options.window(members.len() as u64);
            Ok(if options.unsorted {
                members[start as usize..end as usize].to_vec()
            } else {
                members
            })
        }
        Some(Kind::SORTED_SET) => {
            let set = SortedSet::of(entry)?;
            let (ranks, backwards) = options.source_range(set.len());
            let direction = if backwards { Direction::Backward } else { Direction::Forward };
            Ok(set.range(call.txn, ranks, direction)?.into_iter().map(|one| one.member).collect())
        }
        _ => {
            let list = List::of(entry)?;
            let (range, backwards) = options.source_range(list.len());
            Ok(list.range(call.txn, range, if backwards { End::Right } else { End::Left })?)
        }
    }
}

fn sorted(call: &mut Call, elements: &[Bytes], options: &Options) -> Result<Vec<Bytes>> {
    let weights = options.by.as_ref().unwrap_or(&Pattern::Itself).look_up(call, elements)?;
    let len = elements.len() as u64;
    call.txn.charge(len * u64::from(len.max(1).ilog2()) / COMPARISONS_PER_WORK)?;
    let order = if options.alpha {
        select(&weights, options, Ord::cmp)
    } else {
        // A master may be a Redis 7 or a Valkey, which read a weight as laxly as the end of a range.
        let parse = if call.txn.is_verbatim() { score::parse_limit } else { score::parse };
        let numbers = weights.iter().map(|weight| weight.as_deref().map_or(Some(0.0), parse));
        let numbers: Option<Vec<_>> = numbers.zip(elements).map(|(n, e)| Some((n?, e))).collect();
        let numbers =
            numbers.ok_or(Error::fixed("ERR One or more scores can't be converted into double"))?;
        select(&numbers, options, |a, b| a.partial_cmp(b).unwrap_or(Ordering::Equal))
    };
    Ok(order.into_iter().map(|index| elements[index].clone()).collect())
}

/// The indexes of the weights that LIMIT keeps, in order. Equal weights stay as they came.
fn select<W>(weights: &[W], options: &Options, compare: impl Fn(&W, &W) -> Ordering) -> Vec<usize> {
    let compare = |a: &usize, b: &usize| {
        let ordering = compare(&weights[*a], &weights[*b]);
        if options.descending { ordering.reverse() } else { ordering }.then(a.cmp(b))
    };
    let Range { start, end } = options.window(weights.len() as u64);
    let mut order: Vec<usize> = (0..weights.len()).collect();
    if end < order.len() as u64 {
        order.select_nth_unstable_by(end as usize, compare);
        order.truncate(end as usize);
    }
    order.sort_unstable_by(compare);
    order.split_off(start as usize)
}
