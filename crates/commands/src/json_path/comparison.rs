//! How filters and JSON.ARRINDEX compare values.

use std::cmp::Ordering;
use std::ops::Range;

use bytes::Bytes;
use rutile_data::json::{Found, MAX_DEPTH, Node, Number, Packing, Type};
use smallvec::{SmallVec, smallvec};

use super::{Operator, Search, Term};
use crate::Result;

/// Comparing this many bytes of strings counts as one step.
const BYTES_PER_STEP: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Equality {
    /// That of JSON.ARRINDEX: an integer never equals a float.
    ByType,
    /// That of two values of the document in a filter: 1 equals 1.0, but not inside packed arrays.
    ByValue,
}

type Operands = SmallVec<[Found; 1]>;

impl Search<'_, '_> {
    /// The first element of an array that equals a parsed value. `among` is given the array's length.
    pub fn position(
        &mut self,
        array: &Node,
        among: impl FnOnce(u64) -> Range<u64>,
        wanted: &Node,
    ) -> Result<Option<u64>> {
        let Some(array) = self.document.container(self.txn, array)? else { return Ok(None) };
        let positions = among(array.len());
        let mut elements = array.members(positions.clone())?;
        for position in positions {
            let Some(element) = elements.next(self.txn)? else { break };
            if self.are_equal(&element.value, wanted, Equality::ByType, 0)? {
                return Ok(Some(position));
            }
        }
        Ok(None)
    }

    pub(super) fn operands(
        &mut self,
        term: &Term,
        current: &Found,
        root: &Node,
    ) -> Result<Operands> {
        let unpacked = |value: &Node| Found { value: value.clone(), packing: Packing::Mixed };
        let matches = match term {
            Term::Literal { value, .. } => return Ok(smallvec![unpacked(value)]),
            Term::Current(selectors) if selectors.is_empty() => {
                return Ok(smallvec![current.clone()]);
            }
            Term::Current(selectors) => self.from(current, selectors)?,
            Term::Root(selectors) => self.from(&unpacked(root), selectors)?,
        };
        Ok(matches.into_iter().map(|it| it.found).collect())
    }

    /// A comparison holds if it does for any value on the left with any on the right. `!=` is the
    /// opposite of `==`, and so holds where a side has no value.
    pub(super) fn compare(
        &mut self,
        (left, operator, right): (&Term, Operator, &Term),
        current: &Found,
        root: &Node,
    ) -> Result<bool> {
        let is_literal = |term: &Term| matches!(term, Term::Literal { .. });
        let is_unusable =
            is_literal(left) || matches!(right, Term::Literal { has_escapes: true, .. });
        if operator == Operator::Matches && is_unusable {
            return Ok(false);
        }
        let are_stored = !is_literal(left) && !is_literal(right);
        let (lefts, rights) =
            (self.operands(left, current, root)?, self.operands(right, current, root)?);
        for (left, right) in
            lefts.iter().flat_map(|left| rights.iter().map(move |right| (left, right)))
        {
            self.spend(1)?;
            let holds = match operator {
                Operator::Matches => self.is_match(&left.value, &right.value)?,
                // To Redis a number in a packed array is never equal to a value outside one.
                Operator::Equal | Operator::Unequal if are_stored => {
                    (left.packing == Packing::Mixed) == (right.packing == Packing::Mixed)
                        && self.are_equal(&left.value, &right.value, Equality::ByValue, 0)?
                }
                _ => self.order(&left.value, &right.value)?.is_some_and(|order| match operator {
                    Operator::Less => order.is_lt(),
                    Operator::AtMost => order.is_le(),
                    Operator::AtLeast => order.is_ge(),
                    Operator::Greater => order.is_gt(),
                    _ => order.is_eq(),
                }),
            };
            if holds {
                return Ok(operator != Operator::Unequal);
            }
        }
        Ok(operator == Operator::Unequal)
    }

    /// Only scalars of one type have an order.
    fn order(&mut self, left: &Node, right: &Node) -> Result<Option<Ordering>> {
        Ok(match (left.kind(), right.kind()) {
            (Type::Null, Type::Null) => Some(Ordering::Equal),
            (Type::Bool(left), Type::Bool(right)) => Some(left.cmp(&right)),
            (Type::Number(Number::Integer(left)), Type::Number(Number::Integer(right))) => {
                Some(left.cmp(&right))
            }
            (Type::Number(left), Type::Number(right)) => {
                left.as_float().partial_cmp(&right.as_float())
            }
            (Type::String { .. }, Type::String { .. }) => {
                Some(self.text(left)?.cmp(&self.text(right)?))
            }
            _ => None,
        })
    }

    /// `None` unless it is a string.
    pub(super) fn text(&mut self, node: &Node) -> Result<Option<Bytes>> {
        if let Type::String { bytes } = node.kind() {
            self.spend(bytes / BYTES_PER_STEP)?;
        }
        Ok(self.document.string(self.txn, node)?)
    }

    fn are_equal(
        &mut self,
        stored: &Node,
        other: &Node,
        rule: Equality,
        depth: usize,
    ) -> Result<bool> {
        self.spend(1)?;
        match (stored.kind(), other.kind()) {
            (Type::Number(one), Type::Number(other)) => Ok(are_equal_numbers(one, other, rule)),
            (one, other) if one != other => Ok(false),
            (Type::String { .. }, _) => Ok(self.text(stored)? == self.text(other)?),
            (Type::Array | Type::Object, _) => self.have_equal_members(stored, other, rule, depth),
            _ => Ok(true),
        }
    }

    fn have_equal_members(
        &mut self,
        stored: &Node,
        other: &Node,
        rule: Equality,
        depth: usize,
    ) -> Result<bool> {
        if depth > MAX_DEPTH {
            return Err(rutile_data::Error::Corrupt("a JSON document is too deep").into());
        }
        let (stored, other) =
            (self.document.container(self.txn, stored)?, self.document.container(self.txn, other)?);
        let Some((stored, other)) = stored.zip(other) else { return Ok(false) };
        let class = |packing: Packing| (packing == Packing::Mixed, packing.is_float());
        let are_alike =
            rule == Equality::ByType || class(stored.packing()) == class(other.packing());
        if stored.len() != other.len() || !are_alike {
            return Ok(false);
        }
        let (mut elements, mut members) =
            (stored.members(0..u64::MAX)?, other.members(0..u64::MAX)?);
        while let Some(member) = members.next(self.txn)? {
            let own = if stored.is_object() {
                self.spend(stored.lookup_cost())?;
                stored.find(self.txn, &member.name)?.map(|(_, value)| value)
            } else {
                elements.next(self.txn)?.map(|element| element.value)
            };
            if !own.map_or(Ok(false), |own| self.are_equal(&own, &member.value, rule, depth + 1))? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn are_equal_numbers(one: Number, other: Number, rule: Equality) -> bool {
    let are_near = one.as_float() == other.as_float();
    let exact = |number: Number| number.as_integer().unwrap_or(number.as_float() as i128);
    match (one, other, rule) {
        (_, _, Equality::ByValue) => are_near && exact(one) == exact(other),
        (Number::Integer(_), _, _) | (_, Number::Integer(_), _) => one == other,
        // Redis takes an integer above `i64::MAX` for a float.
        _ => are_near,
    }
}
