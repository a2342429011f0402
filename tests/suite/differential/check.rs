//! How a reply is judged when it is not equal to Redis's.
//!
//! Equal replies always pass. A check forgives only what Redis leaves open: an order, a random
//! pick, the milliseconds between two servers' clocks. Where that depends on the data, a
//! *witness* command goes just ahead, so its reply shows the data as the command saw it, in a
//! pipeline or a MULTI too.

use std::collections::BTreeSet;

use super::dice::FAR_FUTURE_SECONDS;
use crate::support::PATIENCE;
use crate::support::client::{Command, words};
use crate::support::reply::Reply;

pub struct Case<'a> {
    pub command: &'a Command,
    pub expected: &'a Reply,
    pub actual: &'a Reply,
    /// Redis's reply to the command before this one.
    pub witness: &'a Reply,
}

#[derive(Clone, Copy)]
pub struct Check {
    pub forgives: fn(&Case) -> bool,
    pub witness: Option<fn(&[u8]) -> Command>,
    /// Goes just after the command. Like the witness, it is given the command's first argument.
    pub follow_up: Option<fn(&[u8]) -> Command>,
}

pub fn on_key(command: &str, key: &[u8]) -> Command {
    [words(command), vec![key.to_vec()]].concat()
}

impl Check {
    pub const EXACT: Check = Check::forgiving(|_| false);
    pub const UNORDERED: Check = Check::forgiving(same_elements);
    /// For a witness, whose own command is compared elsewhere.
    pub const WITNESS: Check = Check::forgiving(|_| true);

    /// Redis's order is an accident of its hash table unless the key is a listpack.
    pub const LISTPACK_ORDER: Check = Check {
        witness: Some(|key| on_key("OBJECT ENCODING", key)),
        ..Check::forgiving(|case| !is_listpack(case) && same_elements(case))
    };
    pub const LISTPACK_ORDER_OF_PAIRS: Check =
        Check { forgives: |case| !is_listpack(case) && same_pairs(case), ..Check::LISTPACK_ORDER };

    /// Whether a short list is still a quicklist in Redis depends on how its nodes were split.
    pub const ENCODING: Check = Check::forgiving(|case| {
        *case.expected == Reply::bulk("quicklist") && *case.actual == Reply::bulk("listpack")
    });

    pub const SECONDS: Check = Check::forgiving(|case| close(case.expected, case.actual, 1));
    pub const MILLISECONDS: Check =
        Check::forgiving(|case| close(case.expected, case.actual, 1000));

    pub const fn forgiving(forgives: fn(&Case) -> bool) -> Check {
        Check { forgives, witness: None, follow_up: None }
    }

    pub fn passes(&self, case: &Case) -> bool {
        case.expected == case.actual || (self.forgives)(case)
    }
}

fn is_listpack(case: &Case) -> bool {
    *case.witness == Reply::bulk("listpack")
}

fn same_elements(case: &Case) -> bool {
    case.expected.clone().sorted() == case.actual.clone().sorted()
}

fn same_pairs(case: &Case) -> bool {
    let sorted = |reply: &Reply| reply.pairs().ok().map(BTreeSet::from_iter);
    same_shape(case.expected, case.actual) && sorted(case.expected) == sorted(case.actual)
}

/// A time that came from a relative expiry is each server's own. An absolute one is exact.
fn close(expected: &Reply, actual: &Reply, per_second: i64) -> bool {
    match (expected, actual) {
        (Reply::Integer(a), Reply::Integer(b)) => {
            let is_relative = (1..FAR_FUTURE_SECONDS * per_second).contains(a);
            a == b || (is_relative && a.abs_diff(*b) <= PATIENCE.as_secs() * per_second as u64)
        }
        (Reply::Array(a), Reply::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| close(a, b, per_second))
        }
        _ => false,
    }
}

/// Equal but for what the strings hold.
fn same_shape(a: &Reply, b: &Reply) -> bool {
    match (a, b) {
        (Reply::Bulk(_), Reply::Bulk(_)) | (Reply::Double(_), Reply::Double(_)) => true,
        (Reply::Array(a), Reply::Array(b)) | (Reply::Set(a), Reply::Set(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same_shape(a, b))
        }
        (Reply::Map(a), Reply::Map(b)) => a.len() == b.len(),
        _ => false,
    }
}

fn strings(reply: &Reply) -> Vec<&Reply> {
    match reply {
        Reply::Array(items) | Reply::Set(items) => items.iter().flat_map(strings).collect(),
        Reply::Map(pairs) => pairs.iter().flat_map(|(name, value)| [name, value]).collect(),
        other => vec![other],
    }
}

/// Whether the reply is a random pick like Redis's, from the entries that the witness lists.
/// An entry is `entry_width` strings there, and its first `pick_width` strings in the reply.
pub fn is_valid_pick(case: &Case, entry_width: usize, pick_width: usize, may_repeat: bool) -> bool {
    let (entries, picks) = (strings(case.witness), strings(case.actual));
    let entries: BTreeSet<_> =
        entries.chunks_exact(entry_width).map(|e| &e[..pick_width]).collect();
    let distinct: BTreeSet<_> = picks.chunks(pick_width).collect();
    same_shape(case.expected, case.actual)
        && distinct.is_subset(&entries)
        && (may_repeat || distinct.len() * pick_width == picks.len())
}
