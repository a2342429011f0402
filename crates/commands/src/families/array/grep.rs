//! ARGREP.

use std::borrow::Cow;

use memchr::memmem::Finder;
use rutile_data::array::MAX_INDEX;

use super::regex::{self, Regex};
use super::{index, index_and_value, limit, span, unsigned};
use crate::args::pattern;
use crate::families::prelude::*;
use crate::families::scanning;

const MAX_PREDICATES: usize = 250;
/// Searching this much of an element counts as one unit of work.
const SEARCHED_BYTES_PER_WORK: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Keyword {
    Exact,
    Match,
    Glob,
    Re,
}

struct Options<'a> {
    predicates: Vec<(Keyword, &'a Bytes)>,
    /// Whether an element must satisfy all predicates, or only one.
    needs_all: bool,
    ignores_case: bool,
    with_values: bool,
    limit: u64,
}

impl<'a> Options<'a> {
    /// Predicates and options come in any order, and the last of AND and OR counts.
    fn parse(args: &mut Args<'a>) -> Result<Self> {
        let mut options = Self {
            predicates: Vec::new(),
            needs_all: false,
            ignores_case: false,
            with_values: false,
            limit: u64::MAX,
        };
        while let Some(word) = args.word() {
            match &*word {
                b"exact" => options.add(Keyword::Exact, args.bytes()?)?,
                b"match" => options.add(Keyword::Match, args.bytes()?)?,
                b"glob" => options.add(Keyword::Glob, pattern(args.bytes()?)?)?,
                b"re" => options.add(Keyword::Re, args.bytes()?)?,
                b"and" => options.needs_all = true,
                b"or" => options.needs_all = false,
                b"nocase" => options.ignores_case = true,
                b"withvalues" => options.with_values = true,
                b"limit" => options.limit = limit(args)?,
                _ => return Err(Error::SYNTAX),
            }
        }
        if options.predicates.is_empty() { Err(Error::SYNTAX) } else { Ok(options) }
    }

    fn add(&mut self, keyword: Keyword, text: &'a Bytes) -> Result<()> {
        if self.predicates.len() == MAX_PREDICATES {
            return Err(Error::other(format_args!(
                "too many predicates, maximum is {MAX_PREDICATES}"
            )));
        }
        if keyword == Keyword::Re && text.len() > regex::MAX_BYTES {
            return Err(Error::other(format_args!(
                "regular expression is too long, maximum is {} bytes",
                regex::MAX_BYTES
            )));
        }
        self.predicates.push((keyword, text));
        Ok(())
    }

    /// Text as all predicates but regular expressions compare it.
    fn folded<'t>(&self, text: &'t [u8]) -> Cow<'t, [u8]> {
        if self.ignores_case { text.to_ascii_lowercase().into() } else { text.into() }
    }

    fn compile(&self, call: &mut Call) -> Result<Vec<Predicate<'a>>> {
        let mut compiler = regex::Compiler::new(self.ignores_case);
        let compiled = self.predicates.iter().map(|&(keyword, text)| {
            Ok(match keyword {
                Keyword::Exact => Predicate::Exact(self.folded(text)),
                Keyword::Match => {
                    Predicate::Substring(Finder::new(&self.folded(text)).into_owned().into())
                }
                Keyword::Glob => Predicate::Glob(self.folded(text)),
                Keyword::Re => Predicate::Regex(compiler.compile(call, text)?),
            })
        });
        compiled.collect()
    }

    fn selects(&self, call: &mut Call, predicates: &[Predicate], value: &[u8]) -> Result<bool> {
        let folded = self.folded(value);
        for predicate in predicates {
            call.txn.charge(1 + (value.len() / SEARCHED_BYTES_PER_WORK) as u64)?;
            let holds = match predicate {
                Predicate::Exact(text) => *text == folded,
                Predicate::Substring(finder) => finder.find(&folded).is_some(),
                // Unlike in KEYS, not even `*` matches the empty string.
                Predicate::Glob(pattern) if value.is_empty() => pattern.is_empty(),
                Predicate::Glob(pattern) => scanning::matches(call, pattern, &folded)?,
                Predicate::Regex(regex) => regex.is_found_in(call, value)?,
            };
            if holds != self.needs_all {
                return Ok(holds);
            }
        }
        Ok(self.needs_all)
    }
}

enum Predicate<'a> {
    Exact(Cow<'a, [u8]>),
    Substring(Box<Finder<'static>>),
    Glob(Cow<'a, [u8]>),
    Regex(Regex),
}

/// An index, or `None` for that of the last element.
fn bound(text: &[u8]) -> Result<Option<u64>> {
    match text {
        b"-" => Ok(Some(0)),
        b"+" => Ok(None),
        _ => index(text).map(Some),
    }
}

pub fn argrep(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, start, end) = (args.bytes()?, bound(args.bytes()?)?, bound(args.bytes()?)?);
    let options = Options::parse(args)?;
    let predicates = options.compile(call)?;
    let array = call.array(key)?;
    let last = array.len().checked_sub(1).unwrap_or(MAX_INDEX);
    let (indexes, direction) = span(start.unwrap_or(last), end.unwrap_or(last));
    let mut elements = array.elements(call.txn, indexes, direction, u64::MAX)?;
    let mut found = Vec::new();
    while (found.len() as u64) < options.limit
        && let Some((index, value)) = elements.next(call.txn)?
    {
        if options.selects(call, &predicates, &value)? {
            found.push(if options.with_values {
                index_and_value(index, value)
            } else {
                unsigned(index)
            });
        }
    }
    Ok(Reply::Array(found))
}
