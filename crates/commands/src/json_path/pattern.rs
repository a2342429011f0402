//! The regular expressions of `=~`. Redis uses the `regex` crate too, so their syntax is the same.

use bytes::Bytes;
use regex::Regex;
use regex_syntax::hir::{Class, Hir, HirKind};
use rutile_data::json::Node;

use super::Search;
use crate::{Error, Result};

/// Nothing is known of an expression's cost until it has been parsed, so its length bounds that.
pub const MAX_PATTERN_BYTES: usize = 4096;
/// How many compiled expressions a search keeps.
const MAX_KEPT: usize = 16;
/// Compiling takes about this many steps, and more for each byte and each unit of size.
const COMPILING_STEPS: u64 = 512;
const STEPS_PER_BYTE: u64 = 64;
const STEPS_PER_SIZE: u64 = 8;
/// At worst a search tries each byte of the text against each atom. This many tries are a step.
const TRIES_PER_STEP: u64 = 16;

#[derive(Default)]
pub struct Patterns(Vec<(Bytes, Option<Compiled>)>);

struct Compiled {
    regex: Regex,
    atoms: u64,
}

impl Search<'_, '_> {
    /// False unless both are strings. As in Redis, an expression that is malformed matches nothing.
    pub(super) fn is_match(&mut self, text: &Node, pattern: &Node) -> Result<bool> {
        let Some((text, pattern)) = self.text(text)?.zip(self.text(pattern)?) else {
            return Ok(false);
        };
        let index = match self.patterns.0.iter().position(|(kept, _)| *kept == pattern) {
            Some(index) => index,
            None => {
                let compiled = self.compile(&pattern)?;
                self.patterns.0.truncate(MAX_KEPT - 1);
                self.patterns.0.push((pattern, compiled));
                self.patterns.0.len() - 1
            }
        };
        let atoms = self.patterns.0[index].1.as_ref().map_or(0, |compiled| compiled.atoms);
        self.spend(atoms.saturating_mul(text.len() as u64) / TRIES_PER_STEP)?;
        let both = self.patterns.0[index].1.as_ref().zip(str::from_utf8(&text).ok());
        Ok(both.is_some_and(|(compiled, text)| compiled.regex.is_match(text)))
    }

    fn compile(&mut self, pattern: &[u8]) -> Result<Option<Compiled>> {
        if pattern.len() > MAX_PATTERN_BYTES && !self.txn.is_verbatim() {
            let text = format_args!("a regular expression may have {MAX_PATTERN_BYTES} bytes");
            return Err(Error::other(text));
        }
        self.spend(COMPILING_STEPS + STEPS_PER_BYTE * pattern.len() as u64)?;
        let Ok(pattern) = str::from_utf8(pattern) else { return Ok(None) };
        let Ok(parsed) = regex_syntax::parse(pattern) else { return Ok(None) };
        self.spend(size(&parsed, true).saturating_mul(STEPS_PER_SIZE))?;
        Ok(Regex::new(pattern).ok().map(|regex| Compiled { regex, atoms: size(&parsed, false) }))
    }
}

/// The number of atoms once all repetitions are written out. With `counts_ranges`, a class counts for
/// each of its ranges, of which a Unicode class has hundreds. The parser has bounded the depth.
fn size(expression: &Hir, counts_ranges: bool) -> u64 {
    let inner = |inner| size(inner, counts_ranges);
    match expression.kind() {
        HirKind::Literal(literal) => literal.0.len() as u64,
        HirKind::Class(Class::Unicode(class)) if counts_ranges => 1 + class.ranges().len() as u64,
        HirKind::Empty | HirKind::Look(_) | HirKind::Class(_) => 1,
        HirKind::Capture(group) => inner(&group.sub),
        HirKind::Repetition(repetition) => {
            let times = repetition.max.unwrap_or(repetition.min).max(1);
            inner(&repetition.sub).saturating_mul(times.into())
        }
        HirKind::Concat(parts) | HirKind::Alternation(parts) => {
            parts.iter().map(inner).fold(0, u64::saturating_add)
        }
    }
}
