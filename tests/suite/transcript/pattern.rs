//! Matching a reply's text against what a transcript expects.
//!
//! Text matches itself, but for holes: `{{*}}` is any text, `{{1..9}}` an integer in that range
//! (either end may be left out), and `{{name}}` a saved variable. A line `...` stands for any
//! number of lines.

use super::words::Variables;

pub fn matches(expected: &[String], actual: &[String], variables: &Variables) -> bool {
    match (expected, actual) {
        ([], _) => actual.is_empty(),
        ([skip, rest @ ..], _) if skip == "..." => {
            (0..=actual.len()).any(|n| matches(rest, &actual[n..], variables))
        }
        ([pattern, patterns @ ..], [line, lines @ ..]) => {
            line_matches(pattern, line, variables) && matches(patterns, lines, variables)
        }
        (_, []) => false,
    }
}

/// The lines to record: the actual ones, but keeping each pattern that still fits its line.
pub fn merge(expected: &[String], actual: &[String], variables: &Variables) -> Vec<String> {
    let choose = |(n, line): (usize, &String)| {
        expected.get(n).filter(|old| line_matches(old, line, variables)).unwrap_or(line).clone()
    };
    actual.iter().enumerate().map(choose).collect()
}

fn line_matches(pattern: &str, line: &str, variables: &Variables) -> bool {
    let hole =
        pattern.split_once("{{").and_then(|(start, rest)| Some((start, rest.split_once("}}")?)));
    let Some((start, (hole, after))) = hole else { return pattern == line };
    let Some(line) = line.strip_prefix(start) else { return false };
    (0..=line.len()).filter_map(|n| line.split_at_checked(n)).any(|(filling, rest)| {
        fills(hole, filling, variables) && line_matches(after, rest, variables)
    })
}

fn fills(hole: &str, text: &str, variables: &Variables) -> bool {
    if let Some((low, high)) = hole.split_once("..") {
        let end = |end: &str, open| if end.is_empty() { Ok(open) } else { end.parse::<i64>() };
        return match (end(low, i64::MIN), text.parse(), end(high, i64::MAX)) {
            (Ok(low), Ok(value), Ok(high)) => (low..=high).contains(&value),
            _ => false,
        };
    }
    hole == "*" || variables.get(hole).is_some_and(|value| value == text.as_bytes())
}
