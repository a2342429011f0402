//! Paths into JSON documents, in Redis's dialect of JSONPath.
//!
//! That dialect is older than RFC 9535, and differs from it in its syntax, its comparisons and the order
//! of its results. No library has it, and none reads a document a record at a time.

mod comparison;
mod evaluation;
mod parser;
mod pattern;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use bytes::Bytes;
use rutile_data::json::Node;
use smallvec::SmallVec;

pub use self::evaluation::{Match, Search};
use self::parser::Refusal;
use crate::{Error, Result};

/// A path as a client has sent it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Path<'a>(pub &'a str);

impl Path<'_> {
    /// What a command without a path means.
    pub const DEFAULT: Self = Self(".");

    /// A legacy path is from before JSONPath. Commands give one result for it, and not a list.
    pub fn is_legacy(self) -> bool {
        !matches!(self.0.as_bytes(), [b'$'] | [b'$', b'.' | b'[', ..])
    }

    pub fn is_root(self) -> bool {
        matches!(self.0, "$" | ".")
    }

    pub fn parse(self) -> Result<Query> {
        self.read().map_err(|refusal| match refusal {
            Refusal::Malformed(text) => Error::Reply(text.into()),
            Refusal::OverLimit(error) => error,
        })
    }

    /// `None` for a path that is malformed. One that passes a limit is still an error.
    pub fn parse_if_sound(self) -> Result<Option<Query>> {
        match self.read() {
            Err(Refusal::OverLimit(error)) => Err(error),
            read => Ok(read.ok()),
        }
    }

    fn read(self) -> std::result::Result<Query, Refusal> {
        let text = match self.0 {
            _ if self.is_root() => return Ok(Query(Vec::new())),
            text if !self.is_legacy() => Cow::Borrowed(text),
            text if text.starts_with('.') => ["$", text].concat().into(),
            text => ["$.", text].concat().into(),
        };
        parser::parse(&text).map(Query)
    }
}

/// A path that has been parsed.
pub struct Query(Vec<Selector>);

/// How a path that has only single names and single indexes ends.
pub enum Ending {
    Name(Bytes),
    Index,
}

impl Query {
    /// `None` if the path can match several values.
    pub fn ending(&self) -> Option<Ending> {
        let ending = |selector: &Selector| match selector {
            Selector::Names(names) if names.len() == 1 => Some(Ending::Name(names[0].clone())),
            Selector::Indexes(indexes) if indexes.len() == 1 => Some(Ending::Index),
            _ => None,
        };
        self.0.iter().try_fold(None, |_, selector| ending(selector).map(Some))?
    }

    /// The path without its last selector.
    pub fn into_parent(mut self) -> Self {
        self.0.pop();
        self
    }
}

enum Selector {
    Names(SmallVec<[Bytes; 1]>),
    Indexes(SmallVec<[i64; 2]>),
    Slice {
        start: i64,
        end: i64,
        step: u64,
    },
    All,
    Filter(Filter),
    /// `..`: the value itself and all below it. Another selector always follows.
    Descendants,
}

/// Alternatives, each of which is a list of conditions that must all hold.
struct Filter(Vec<Vec<Condition>>);

enum Condition {
    Exists(Term),
    Compares(Term, Operator, Term),
    Group(Filter),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operator {
    Less,
    AtMost,
    Equal,
    Unequal,
    AtLeast,
    Greater,
    Matches,
}

enum Term {
    /// `@` and what follows.
    Current(Vec<Selector>),
    /// `$` and what follows.
    Root(Vec<Selector>),
    Literal {
        value: Node,
        /// A string with a quote or a backslash in it. Redis never takes one for a regular expression.
        has_escapes: bool,
    },
}
