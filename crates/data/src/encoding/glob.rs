//! Redis's glob patterns: `*`, `?`, `[a-z]`, `[^a]` and `\`.
//!
//! Only the latest `*` is ever retried. So a match costs at most the pattern's length, plus the
//! text's length times the longest *run*, which is what stands between a `*` and the next.

pub const MAX_PATTERN_BYTES: usize = 128 << 10;
pub const MAX_RUN_BYTES: usize = 4 << 10;

/// Whether a pattern is within the limits on its cost.
pub fn is_affordable(mut pattern: &[u8]) -> bool {
    if !(MAX_RUN_BYTES..=MAX_PATTERN_BYTES).contains(&pattern.len()) {
        return pattern.len() < MAX_RUN_BYTES;
    }
    let mut after_star = None;
    while let Some((_, rest)) = match_one(pattern, 0) {
        if pattern[0] == b'*' {
            after_star = Some(rest.len());
        }
        if after_star.is_some_and(|start| start - rest.len() > MAX_RUN_BYTES) {
            return false;
        }
        pattern = rest;
    }
    true
}

pub fn matches(pattern: &[u8], text: &[u8]) -> bool {
    if text.is_empty() {
        // In Redis not even `**` matches the empty string, but a lone `*` selects everything.
        return pattern.is_empty() || pattern == b"*";
    }
    let (mut pattern, mut text) = (pattern, text);
    // What follows the latest star, and the text that it has not swallowed yet.
    let mut retry: Option<(&[u8], &[u8])> = None;
    while let Some((&byte, text_after)) = text.split_first() {
        if let [b'*', rest @ ..] = pattern {
            (pattern, retry) = (rest, Some((rest, text)));
        } else if let Some((true, rest)) = match_one(pattern, byte) {
            (pattern, text) = (rest, text_after);
        } else if let Some((after_star, [_, later @ ..])) = retry {
            (pattern, text, retry) = (after_star, later, Some((after_star, later)));
        } else {
            return false;
        }
    }
    pattern.iter().all(|byte| *byte == b'*')
}

/// The bytes that every match starts with, and the rest of the pattern. If the rest is empty, they
/// are the only match.
pub fn split_literal(mut pattern: &[u8]) -> (Vec<u8>, &[u8]) {
    let mut literal = Vec::new();
    loop {
        match pattern {
            [] | [b'*' | b'?' | b'[', ..] => return (literal, pattern),
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
                literal.push(*byte);
                pattern = rest;
            }
        }
    }
}

/// Whether `outer` is sure to match all that `inner` does. It errs towards false.
pub fn covers(outer: &[u8], inner: &[u8]) -> bool {
    let ((outer_start, outer_rest), (inner_start, inner_rest)) =
        (split_literal(outer), split_literal(inner));
    outer == inner
        || (inner_rest.is_empty() && matches(outer, &inner_start))
        || (outer_rest == b"*" && inner_start.starts_with(&outer_start))
}

/// Whether the pattern's first element matches `byte`, and what follows that element.
fn match_one(pattern: &[u8], byte: u8) -> Option<(bool, &[u8])> {
    Some(match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (found, rest) = in_class(class, byte);
            (!found, rest)
        }
        [b'[', class @ ..] => in_class(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    })
}

/// A class that is never closed runs to the end of the pattern.
fn in_class(mut class: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut found = false;
    loop {
        let (one, other, rest) = match class {
            [b'\\', literal, rest @ ..] => (*literal, *literal, rest),
            [] => return (found, class),
            [b']', rest @ ..] => return (found, rest),
            [one, b'-', other, rest @ ..] => (*one, *other, rest),
            [literal, rest @ ..] => (*literal, *literal, rest),
        };
        // Redis on x86-64 orders the bytes of a range as signed.
        let (one, other) = (one as i8, other as i8);
        found |= (one.min(other)..=one.max(other)).contains(&(byte as i8));
        class = rest;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn limits_hold_at_their_edges() {
        use super::{MAX_PATTERN_BYTES, MAX_RUN_BYTES};
        let is_affordable = |pattern: String| super::is_affordable(pattern.as_bytes());
        let run = "?".repeat(MAX_RUN_BYTES);
        assert!(is_affordable(format!("{run}{run}*{run}*{run}")));
        assert!(is_affordable("a".repeat(MAX_PATTERN_BYTES)));
        assert!(!is_affordable("a".repeat(MAX_PATTERN_BYTES + 1)));
        for more in ["a", r"\*", "[*]"] {
            assert!(!is_affordable(format!("*{more}{run}*")), "{more}");
        }
    }

    #[test]
    fn patterns() {
        let matches =
            |pattern: &str, text: &str| super::matches(pattern.as_bytes(), text.as_bytes());
        for (pattern, text) in
            [("a*b*c", "abxbc"), ("[^a]?", "bz"), ("[c-a", "b"), (r"\*\", r"*\"), ("*", "")]
        {
            assert!(matches(pattern, text), "{pattern}");
        }
        for (pattern, text) in [("a*b", "abc"), ("[]", "]"), (r"\?", "a"), ("?", ""), ("", "a")] {
            assert!(!matches(pattern, text), "{pattern}");
        }
        assert!(!matches(&("a*".repeat(1000) + "b"), &"a".repeat(5000)));
    }
}
