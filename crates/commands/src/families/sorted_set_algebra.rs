//! Sorted sets: unions, intersections and differences, which take plain sets too.

use rutile_data::{Aggregate, Operand, Scored, SortedSet};

use self::Operation::{Difference, Intersection, Union};
use super::prelude::*;
use super::sorted_set::{family, listing};
use crate::score;

pub const FAMILY: Family = family(COMMANDS);

const INPUTS: &[Keys] = &[Keys::Counted(1, READ)];
const DESTINATION_AND_INPUTS: &[Keys] = &[Keys::At(1, OVERWRITE), Keys::Counted(2, READ)];
const WEIGHTED: &str = "numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>] [WITHSCORES]";
const WEIGHTED_STORE: &str = "destination numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>]";

const COMMANDS: &[Command] = &[
    Command::read("zdiff", -3, |call, args| list(call, args, Difference)).keys(INPUTS).about(
        "numkeys key [key ...] [WITHSCORES]",
        "Lists the members of the first set that are in none of the others.",
    ),
    Command::write("zdiffstore", -4, |call, args| store(call, args, Difference))
        .keys(DESTINATION_AND_INPUTS)
        .flags(GROWS)
        .about("destination numkeys key [key ...]", "Stores what ZDIFF would list."),
    Command::read("zinter", -3, |call, args| list(call, args, Intersection))
        .keys(INPUTS)
        .about(WEIGHTED, "Lists the members that are in all the sets, with combined scores."),
    Command::read("zintercard", -3, zintercard).keys(INPUTS).about(
        "numkeys key [key ...] [LIMIT limit]",
        "Counts the members that are in all the sets, stopping at a limit.",
    ),
    Command::write("zinterstore", -4, |call, args| store(call, args, Intersection))
        .keys(DESTINATION_AND_INPUTS)
        .flags(GROWS)
        .about(WEIGHTED_STORE, "Stores what ZINTER would list."),
    Command::read("zunion", -3, |call, args| list(call, args, Union))
        .keys(INPUTS)
        .about(WEIGHTED, "Lists the members that are in any of the sets, with combined scores."),
    Command::write("zunionstore", -4, |call, args| store(call, args, Union))
        .keys(DESTINATION_AND_INPUTS)
        .flags(GROWS)
        .about(WEIGHTED_STORE, "Stores what ZUNION would list."),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Union,
    Intersection,
    Difference,
}

/// Opens the keys of `numkeys key [key ...]`. Redis reports a wrong type ahead of a bad option.
fn operands(call: &mut Call, args: &mut Args) -> Result<Vec<Operand>> {
    let count = args.int()?;
    if count < 1 {
        let command = args.command;
        return Err(Error::other(format_args!(
            "at least 1 input key is needed for '{command}' command"
        )));
    }
    let keys = args.several(count as u64).ok_or(Error::SYNTAX)?;
    call.reading(true, |call| {
        keys.iter().map(|key| Ok(Operand::open(call.txn, call.session.db, key)?)).collect()
    })
}

/// The resulting members in order, and whether WITHSCORES was given.
fn combine(
    call: &mut Call,
    args: &mut Args,
    operation: Operation,
    stores: bool,
) -> Result<(Vec<Scored>, bool)> {
    let mut inputs = operands(call, args)?;
    let (mut aggregate, mut with_scores) = (Aggregate::Sum, false);
    while let Some(word) = args.word() {
        match &*word {
            b"weights" if operation != Difference && args.len() >= inputs.len() => {
                for input in &mut inputs {
                    input.weight = score::parse(args.bytes()?)
                        .ok_or(Error::fixed("ERR weight value is not a float"))?;
                }
            }
            b"aggregate" if operation != Difference => {
                aggregate = match args.word().as_deref() {
                    Some(b"sum") => Aggregate::Sum,
                    Some(b"min") => Aggregate::Min,
                    Some(b"max") => Aggregate::Max,
                    Some(b"count") => Aggregate::Count,
                    _ => return Err(Error::SYNTAX),
                }
            }
            b"withscores" if !stores => with_scores = true,
            _ => return Err(Error::SYNTAX),
        }
    }
    let members = match operation {
        Union => Operand::union(call.txn, inputs, aggregate)?,
        Intersection => Operand::intersection(call.txn, inputs, aggregate)?,
        Difference => Operand::difference(call.txn, inputs)?,
    };
    Ok((members, with_scores))
}

fn list(call: &mut Call, args: &mut Args, operation: Operation) -> Result<Reply> {
    let (members, with_scores) = combine(call, args, operation, false)?;
    Ok(listing(members, with_scores))
}

fn store(call: &mut Call, args: &mut Args, operation: Operation) -> Result<Reply> {
    let (destination, (members, _)) = (args.bytes()?, combine(call, args, operation, true)?);
    let entry = call.entry(destination)?;
    let kinds = (entry.kind(), Kind::SORTED_SET);
    let mut target = SortedSet::replacing(entry);
    target.fill(call.txn, &members)?;
    target.save(call.txn)?;
    call.notify_stored(
        EventClass::SORTED_SET,
        args.command,
        destination,
        kinds,
        members.len() as u64,
    );
    Ok(members.len().into())
}

fn zintercard(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (inputs, mut limit) = (operands(call, args)?, u64::MAX);
    while args.accept("limit") {
        limit = match args.at_least(0, Error::fixed("ERR LIMIT can't be negative"))? {
            0 => u64::MAX,
            limit => limit,
        };
    }
    args.end()?;
    Ok(Operand::count_common(call.txn, inputs, limit)?.into())
}
