//! Sorted sets: taking the lowest or highest members.

use rutile_data::{Direction, Scored};

use super::prelude::*;
use super::sorted_set::{family, listing};

pub const FAMILY: Family = family(COMMANDS);

const COMMANDS: &[Command] = &[
    Command::write("zmpop", -4, zmpop).keys(&[Keys::Counted(1, READ_DELETE)]).about(
        "numkeys key [key ...] <MIN | MAX> [COUNT count]",
        "Takes the lowest or highest members from the first sorted set that has any.",
    ),
    Command::write("zpopmax", -2, |call, args| pop_one_key(call, args, Direction::Backward))
        .keys(&[Keys::At(1, READ_DELETE)])
        .flags(FAST)
        .about("key [count]", "Takes the members with the highest scores."),
    Command::write("zpopmin", -2, |call, args| pop_one_key(call, args, Direction::Forward))
        .keys(&[Keys::At(1, READ_DELETE)])
        .flags(FAST)
        .about("key [count]", "Takes the members with the lowest scores."),
];

/// A request to take members from the first of some keys that has any.
pub struct Pop<'a> {
    pub keys: &'a [Bytes],
    /// Forward takes the lowest.
    pub direction: Direction,
    pub count: u64,
}

pub struct Popped<'a> {
    pub key: &'a Bytes,
    pub members: Vec<Scored>,
}

impl<'a> Pop<'a> {
    /// Parses `numkeys key [key ...] <MIN | MAX> [COUNT count]`.
    pub fn parse(args: &mut Args<'a>) -> Result<Self> {
        let key_count = args.at_least(1, Error::NO_KEYS)?;
        let keys = args.several(key_count).ok_or(Error::SYNTAX)?;
        let direction = match args.word().as_deref() {
            Some(b"min") => Direction::Forward,
            Some(b"max") => Direction::Backward,
            _ => return Err(Error::SYNTAX),
        };
        let count = match args.accept("count") {
            true => args.at_least(1, Error::fixed("ERR count should be greater than 0"))?,
            false => 1,
        };
        args.end().map(|()| Self { keys, direction, count })
    }

    /// Gives `None`, and changes nothing, if all the keys are missing.
    pub fn run(&self, call: &mut Call) -> Result<Option<Popped<'a>>> {
        for key in self.keys {
            let mut set = call.sorted_set(key)?;
            if !set.is_empty() {
                let members = set.pop(call.txn, self.direction, self.count)?;
                let event = match self.direction {
                    Direction::Forward => "zpopmin",
                    Direction::Backward => "zpopmax",
                };
                if !members.is_empty() {
                    call.notify_removal(EventClass::SORTED_SET, event, key, set.is_empty());
                }
                set.save(call.txn)?;
                call.log_as(|| [event.into(), key.clone(), members.len().to_string().into()]);
                return Ok(Some(Popped { key, members }));
            }
        }
        Ok(None)
    }
}

impl Popped<'_> {
    /// The key, then an array of pairs in both protocols.
    pub fn into_nested_reply(self) -> Reply {
        let pair = |one: Scored| Reply::Array(vec![one.member.into(), one.score.into()]);
        Reply::Array(vec![
            self.key.clone().into(),
            Reply::array(self.members.into_iter().map(pair)),
        ])
    }
}

fn zmpop(call: &mut Call, args: &mut Args) -> Result<Reply> {
    Ok(Pop::parse(args)?.run(call)?.map_or(Reply::NullArray, Popped::into_nested_reply))
}

fn pop_one_key(call: &mut Call, args: &mut Args, direction: Direction) -> Result<Reply> {
    let (keys, is_counted) = (std::slice::from_ref(args.bytes()?), !args.is_empty());
    let count = match args.len() {
        0 => 1,
        1 => args.at_least(0, Error::NOT_POSITIVE)?,
        _ => return Err(Error::SYNTAX),
    };
    let popped = Pop { keys, direction, count }.run(call)?;
    let members = popped.map_or_else(Vec::new, |popped| popped.members);
    if is_counted {
        return Ok(listing(members, true));
    }
    // Without a count the reply is flat in RESP3 too.
    Ok(Reply::Array(
        members.into_iter().flat_map(|one| [one.member.into(), one.score.into()]).collect(),
    ))
}
