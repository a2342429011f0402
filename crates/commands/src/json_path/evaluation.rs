//! Finds the values that a path matches, in Redis's order.

use std::ops::Range;

use foldhash::HashSet;
use rutile_data::Txn;
use rutile_data::json::{Container, Document, Found, Member, Node, Packing, Step, Wanted};

use super::pattern::Patterns;
use super::{Condition, Filter, Query, Selector};
use crate::{Error, Result};

/// A *step* is about the work of visiting one value. A path may take this many on any document, which is
/// some tenths of a second.
pub const BASE_STEPS: u64 = 4 << 20;
/// And this many more for each byte of the document, so that one of any size can be searched through.
pub const STEPS_PER_BYTE: u64 = 4;
const STEPS_PER_WORK: u64 = 16;
/// About the least that a value takes.
const BYTES_PER_STEP: u64 = 4;
/// A match takes more than a visit, since it is kept.
const STEPS_PER_MATCH: u64 = 4;
/// How many selectors may be under way inside each other. It bounds the stack, and is reached only by
/// filters that go deep into a deep document again and again.
const MAX_RECURSION: usize = 512;

/// A path can match one value many times, and a command then changes it as often. It may have this many
/// matches, and `MATCHES_PER_VALUE` more for each value among them.
const FREE_MATCHES: usize = 1024;
const MATCHES_PER_VALUE: usize = 8;
/// What a command of several keys may spend on each, beyond the steps for its bytes.
const STEPS_PER_KEY: u64 = 16 << 10;

const TOO_COSTLY: Error = Error::fixed("ERR the path is too costly for this document");

pub struct Match {
    pub found: Found,
    /// Empty unless it was asked for.
    pub location: Vec<Step>,
}

/// Evaluates paths on one document. All of them share one limit.
pub struct Search<'a, 't> {
    pub(super) txn: &'a mut Txn<'t>,
    pub document: &'a Document,
    pub(super) patterns: Patterns,
    steps: u64,
    max_steps: u64,
    recursion: usize,
}

/// The limit on a command that searches several documents, which gets [`BASE_STEPS`] only once.
pub struct Allowance {
    max_work: u64,
    patterns: Patterns,
}

impl Allowance {
    pub fn new(txn: &Txn) -> Self {
        Self { max_work: txn.work() + BASE_STEPS / STEPS_PER_WORK, patterns: Patterns::default() }
    }

    /// Runs `work` on one of the documents. Each regular expression is compiled only once for all of them.
    pub fn search<T>(
        &mut self,
        txn: &mut Txn,
        document: &Document,
        work: impl FnOnce(&mut Search) -> T,
    ) -> T {
        let patterns = std::mem::take(&mut self.patterns);
        let mut search = Search { patterns, ..Search::new(txn, document) };
        let result = work(&mut search);
        self.patterns = search.patterns;
        result
    }

    /// Call it after each search, with the bytes of the document and of the arguments for it.
    pub fn check(&mut self, txn: &Txn, bytes: u64) -> Result<()> {
        self.max_work += (STEPS_PER_KEY + bytes * STEPS_PER_BYTE) / STEPS_PER_WORK;
        if txn.work() > self.max_work && !txn.is_verbatim() { Err(TOO_COSTLY) } else { Ok(()) }
    }
}

/// The evaluation of one path, or of one term of a filter.
struct Descent<'r> {
    /// What `$` means in a filter.
    root: &'r Node,
    /// The way to the value at hand, if it is wanted.
    location: Option<Vec<Step>>,
    matches: Vec<Match>,
}

impl<'a, 't> Search<'a, 't> {
    pub fn new(txn: &'a mut Txn<'t>, document: &'a Document) -> Self {
        // What a master has done is not questioned.
        let max_steps = match txn.is_verbatim() {
            true => u64::MAX,
            false => document.bytes().saturating_mul(STEPS_PER_BYTE).saturating_add(BASE_STEPS),
        };
        Self { txn, document, patterns: Patterns::default(), steps: 0, max_steps, recursion: 0 }
    }

    /// The matches, without their locations.
    pub fn values(&mut self, query: &Query) -> Result<Vec<Match>> {
        self.at_root(query, None)
    }

    pub fn located(&mut self, query: &Query) -> Result<Vec<Match>> {
        let matches = self.at_root(query, Some(Vec::new()))?;
        if matches.len() > FREE_MATCHES && !self.txn.is_verbatim() {
            let values = HashSet::from_iter(matches.iter().map(|it| &it.location)).len();
            if matches.len() > FREE_MATCHES + MATCHES_PER_VALUE * values {
                return Err(TOO_COSTLY);
            }
        }
        Ok(matches)
    }

    /// About the bytes that a value takes in the store.
    pub fn stored_bytes(&mut self, value: &Node) -> Result<u64> {
        let bytes = self.document.stored_bytes(self.txn, value)?;
        self.spend(bytes / BYTES_PER_STEP).map(|()| bytes)
    }

    fn at_root(&mut self, query: &Query, location: Option<Vec<Step>>) -> Result<Vec<Match>> {
        let Some(root) = self.document.root() else { return Ok(Vec::new()) };
        let mut descent = Descent { root, location, matches: Vec::new() };
        self.apply(
            &query.0,
            &Found { value: root.clone(), packing: Packing::Mixed },
            &mut descent,
        )?;
        Ok(descent.matches)
    }

    /// The values of a term. As in Redis, `$` in a filter inside it means `start`.
    pub(super) fn from(&mut self, start: &Found, selectors: &[Selector]) -> Result<Vec<Match>> {
        let mut descent = Descent { root: &start.value, location: None, matches: Vec::new() };
        self.apply(selectors, start, &mut descent).map(|()| descent.matches)
    }

    pub(super) fn spend(&mut self, steps: u64) -> Result<()> {
        let before = self.steps;
        self.steps = before.saturating_add(steps);
        if self.steps > self.max_steps {
            return Err(TOO_COSTLY);
        }
        Ok(self.txn.charge(self.steps / STEPS_PER_WORK - before / STEPS_PER_WORK)?)
    }

    fn apply(&mut self, selectors: &[Selector], at: &Found, descent: &mut Descent) -> Result<()> {
        let Some((selector, rest)) = selectors.split_first() else {
            let location = descent.location.clone().unwrap_or_default();
            self.spend(STEPS_PER_MATCH + location.len() as u64 / 2)?;
            descent.matches.push(Match { found: at.clone(), location });
            return Ok(());
        };
        self.spend(1)?;
        let Some(container) = self.document.container(self.txn, &at.value)? else { return Ok(()) };
        if self.recursion == MAX_RECURSION {
            return Err(TOO_COSTLY);
        }
        self.recursion += 1;
        let result = match selector {
            Selector::Descendants => self.descend(selectors, &container, descent),
            _ => self.select(selector, rest, &container, descent),
        };
        self.recursion -= 1;
        result
    }

    /// `selectors` start with `..`.
    fn descend(
        &mut self,
        selectors: &[Selector],
        container: &Container,
        descent: &mut Descent,
    ) -> Result<()> {
        if let [_, selector, rest @ ..] = selectors {
            self.select(selector, rest, container, descent)?;
        }
        self.scan(container, (0..u64::MAX, 1), None, selectors, descent)
    }

    fn select(
        &mut self,
        selector: &Selector,
        rest: &[Selector],
        container: &Container,
        descent: &mut Descent,
    ) -> Result<()> {
        let len = container.len();
        // An index before the start means the first element.
        let position = |index: i64| match index {
            0.. => len.min(index as u64),
            _ => len.saturating_sub(index.unsigned_abs()),
        };
        match selector {
            Selector::Names(names) => names.iter().try_for_each(|name| {
                self.spend(container.lookup_cost() + name.len() as u64 / 64)?;
                let Some((at, value)) = container.find(self.txn, name)? else { return Ok(()) };
                self.enter(container, at, Member { name: name.clone(), value }, rest, descent)
            }),
            Selector::All => self.scan(container, (0..len, 1), None, rest, descent),
            Selector::Filter(filter) => {
                self.scan(container, (0..len, 1), Some(filter), rest, descent)
            }
            _ if container.is_object() => Ok(()),
            Selector::Indexes(indexes) => {
                self.pick(container, &mut indexes.iter().copied().map(position), rest, descent)
            }
            &Selector::Slice { start, end, step } => {
                let positions = position(start)..position(end);
                if step > container.lookup_cost() {
                    return self.pick(
                        container,
                        &mut positions.step_by(step as usize),
                        rest,
                        descent,
                    );
                }
                self.spend(container.lookup_cost())?;
                self.scan(container, (positions, step), None, rest, descent)
            }
            Selector::Descendants => Ok(()),
        }
    }

    fn pick(
        &mut self,
        array: &Container,
        positions: &mut dyn Iterator<Item = u64>,
        rest: &[Selector],
        descent: &mut Descent,
    ) -> Result<()> {
        for position in positions {
            self.spend(array.lookup_cost())?;
            if let Some(member) = array.get(self.txn, position)? {
                self.enter(array, position, member, rest, descent)?;
            }
        }
        Ok(())
    }

    /// Goes on with every `step`th member that passes the filter.
    fn scan(
        &mut self,
        container: &Container,
        (positions, step): (Range<u64>, u64),
        filter: Option<&Filter>,
        rest: &[Selector],
        descent: &mut Descent,
    ) -> Result<()> {
        let mut members = container.members(positions.clone())?;
        for position in positions.clone() {
            let member = self.document.next_member(self.txn, &mut members, Wanted::Containers)?;
            let Some(member) = member else { break };
            self.spend(1)?;
            if !(position - positions.start).is_multiple_of(step) {
                continue;
            }
            if let Some(filter) = filter {
                let current = Found { value: member.value.clone(), packing: container.packing() };
                if !self.passes(filter, &current, descent.root)? {
                    continue;
                }
            }
            self.enter(container, position, member, rest, descent)?;
        }
        Ok(())
    }

    fn enter(
        &mut self,
        container: &Container,
        position: u64,
        Member { name, value }: Member,
        rest: &[Selector],
        descent: &mut Descent,
    ) -> Result<()> {
        if let Some(location) = &mut descent.location {
            location.push(if container.is_object() {
                Step::Name(name)
            } else {
                Step::Index(position)
            });
        }
        self.apply(rest, &Found { value, packing: container.packing() }, descent)?;
        descent.location.as_mut().map(Vec::pop);
        Ok(())
    }

    fn passes(&mut self, filter: &Filter, current: &Found, root: &Node) -> Result<bool> {
        'alternatives: for conditions in &filter.0 {
            for condition in conditions {
                self.spend(1)?;
                let holds = match condition {
                    Condition::Group(group) => self.passes(group, current, root)?,
                    Condition::Exists(term) => !self.operands(term, current, root)?.is_empty(),
                    Condition::Compares(left, operator, right) => {
                        self.compare((left, *operator, right), current, root)?
                    }
                };
                if !holds {
                    continue 'alternatives;
                }
            }
            return Ok(true);
        }
        Ok(false)
    }
}
