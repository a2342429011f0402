//! Decides whether a history is strictly serializable, in the manner of Jepsen's list-append test.
//!
//! The final lists give each key's order of appends. From it follow the transactions that must come
//! before each other. The history is good if those dependencies, with real time, have no cycle.

use std::collections::{HashMap, HashSet};

use super::history::{Key, Op, Outcome, Transaction, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A value is in a list twice.
    Duplicate,
    /// A value that nobody appended to that key, or whose transaction was aborted.
    Aborted,
    /// An acknowledged append is not in the end result.
    Lost,
    /// Some of a transaction's appends are there, or not in their order.
    Torn,
    /// A read is not a start of the final list, or is wrong about its own transaction's appends.
    BadRead,
    /// No serial order explains what was read.
    Cycle,
    /// One does, but it contradicts the order in which clients got their replies.
    RealTimeCycle,
}

#[derive(Debug)]
pub struct Anomaly {
    pub kind: Kind,
    pub evidence: String,
}

fn ensure(holds: bool, kind: Kind, evidence: impl FnOnce() -> String) -> Result<(), Anomaly> {
    if holds { Ok(()) } else { Err(Anomaly { kind, evidence: evidence() }) }
}

/// `finals` holds every list as it was after all transactions had ended.
pub fn check(history: &[Transaction], finals: &HashMap<Key, Vec<Value>>) -> Result<(), Anomaly> {
    let writers = writers(history, finals)?;
    let mut graph = Graph(vec![Vec::new(); history.len()]);
    for pair in writers.values().flat_map(|writers| writers.windows(2)) {
        graph.add(pair[0], pair[1], "appended before");
    }
    for (index, transaction) in history.iter().enumerate() {
        check_appends(transaction, finals)?;
        let ops = transaction.ops.iter().enumerate();
        for (place, op) in ops.filter(|_| transaction.outcome == Outcome::Committed) {
            let Op::Read(key, read) = op else { continue };
            check_read(transaction, place, read, &finals[key])?;
            if let Some(last) = read.len().checked_sub(1) {
                graph.add(writers[key][last], index, "was read by");
            }
            if let Some(next) = writers[key].get(read.len()) {
                graph.add(index, *next, "did not see");
            }
        }
    }
    graph.check(history, Kind::Cycle)?;
    graph.add_real_time(history);
    graph.check(history, Kind::RealTimeCycle)
}

/// The transaction behind each value of each list.
fn writers(
    history: &[Transaction],
    finals: &HashMap<Key, Vec<Value>>,
) -> Result<HashMap<Key, Vec<usize>>, Anomaly> {
    let possible = history.iter().enumerate().filter(|(_, it)| it.outcome != Outcome::Aborted);
    let origins: HashMap<_, _> =
        possible.flat_map(|(index, it)| it.appends().map(move |append| (append, index))).collect();
    let mut all = HashMap::new();
    for (key, list) in finals {
        let (writers, mut seen): (&mut Vec<_>, _) = (all.entry(*key).or_default(), HashSet::new());
        for value in list {
            let (origin, evidence) =
                (origins.get(&(*key, *value)), || format!("{value} in {key}: {list:?}"));
            ensure(seen.insert(value), Kind::Duplicate, evidence)?;
            ensure(origin.is_some(), Kind::Aborted, evidence)?;
            writers.extend(origin);
        }
    }
    Ok(all)
}

fn check_appends(
    transaction: &Transaction,
    finals: &HashMap<Key, Vec<Value>>,
) -> Result<(), Anomaly> {
    let place = |(key, value)| Some((key, finals[&key].iter().position(|other| *other == value)?));
    let places: Vec<_> = transaction.appends().filter_map(place).collect();
    let (is_whole, evidence) =
        (places.len() == transaction.appends().count(), || format!("{transaction:?}"));
    ensure(is_whole || transaction.outcome != Outcome::Committed, Kind::Lost, evidence)?;
    let mut last = HashMap::new();
    let is_in_order = places.iter().all(|(key, place)| last.insert(key, place) < Some(place));
    ensure(places.is_empty() || is_whole && is_in_order, Kind::Torn, evidence)
}

fn check_read(
    transaction: &Transaction,
    place: usize,
    read: &[Value],
    last: &[Value],
) -> Result<(), Anomaly> {
    let own = |ops: &[Op]| -> Vec<Value> {
        let appended = |op: &Op| match op {
            Op::Append(key, value) if *key == transaction.ops[place].key() => Some(*value),
            _ => None,
        };
        ops.iter().filter_map(appended).collect()
    };
    let (before, after) = transaction.ops.split_at(place);
    let is_sound = last.starts_with(read)
        && read.ends_with(&own(before))
        && !own(after).iter().any(|value| read.contains(value));
    ensure(is_sound, Kind::BadRead, || format!("{transaction:?}, and the list ended as {last:?}"))
}

/// For each node, those that must come before it, and why. Transactions are the first nodes.
struct Graph(Vec<Vec<(usize, &'static str)>>);

impl Graph {
    fn add(&mut self, first: usize, then: usize, reason: &'static str) {
        if first != then {
            self.0[then].push((first, reason));
        }
    }

    /// One further node for the moment of each reply keeps the edges linear in number.
    fn add_real_time(&mut self, history: &[Transaction]) {
        let committed =
            history.iter().enumerate().filter(|(_, it)| it.outcome == Outcome::Committed);
        let mut replies: Vec<_> = committed.map(|(index, it)| (it.ended, index)).collect();
        replies.sort_unstable();
        for (n, (_, index)) in replies.iter().enumerate() {
            let earlier = (n > 0).then(|| (self.0.len() - 1, ""));
            self.0
                .push([(*index, "ended before the start of")].into_iter().chain(earlier).collect());
        }
        for (index, transaction) in history.iter().enumerate() {
            let known = replies.partition_point(|(ended, _)| *ended < transaction.began);
            if known > 0 {
                self.add(history.len() + known - 1, index, "");
            }
        }
    }

    fn check(&self, history: &[Transaction], kind: Kind) -> Result<(), Anomaly> {
        let Some(cycle) = self.cycle() else { return Ok(()) };
        let steps = cycle
            .into_iter()
            .filter_map(|(node, reason)| Some(format!("{:?} {reason}\n", history.get(node)?.ops)));
        Err(Anomaly { kind, evidence: steps.collect::<String>() + "the first" })
    }

    /// Each node of a cycle, and why it comes before the next.
    fn cycle(&self) -> Option<Vec<(usize, &'static str)>> {
        let (mut followed, mut is_on_path) = (vec![0; self.0.len()], vec![false; self.0.len()]);
        for start in 0..self.0.len() {
            let mut path = vec![(start, "")];
            while let Some(&(node, _)) = path.last() {
                let edge = self.0[node].get(followed[node]).copied();
                (followed[node], is_on_path[node]) = (followed[node] + 1, edge.is_some());
                match edge {
                    None => drop(path.pop()),
                    Some(edge) if is_on_path[edge.0] => {
                        let rest = path.into_iter().rev().take_while(|(node, _)| *node != edge.0);
                        return Some([edge].into_iter().chain(rest).collect());
                    }
                    Some(edge) => path.push(edge),
                }
            }
        }
        None
    }
}
