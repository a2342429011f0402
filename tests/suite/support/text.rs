//! Commands and replies as text, close to what `redis-cli` prints.
//!
//! Different replies give different text, so comparing text is comparing replies. Long strings
//! stay short: a run of one byte is written `"x"*4096`, and what is still too long becomes its
//! length and a digest.

use std::fmt;

use anyhow::{Context, Result};

use super::reply::Reply;

const SHORTEST_RUN_BYTES: usize = 24;
const LONGEST_SHOWN_CHARS: usize = 240;

impl fmt::Display for Reply {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&lines(self).join("\n"))
    }
}

pub fn lines(reply: &Reply) -> Vec<String> {
    vec![match reply {
        Reply::Status(text) => unquoted(text),
        Reply::Error(text) => format!("(error) {}", unquoted(text)),
        Reply::Integer(value) => format!("(integer) {value}"),
        Reply::Bulk(bytes) => abridged(bytes),
        Reply::Nil => "(nil)".into(),
        Reply::NilArray => "(nil array)".into(),
        Reply::Null => "(null)".into(),
        Reply::Boolean(value) => format!("({value})"),
        Reply::Double(text) => format!("(double) {text}"),
        Reply::BigNumber(text) => format!("(big number) {text}"),
        Reply::Verbatim(bytes) => format!("(verbatim) {}", abridged(bytes)),
        Reply::Array(items) => return numbered("array", ')', items.iter().map(lines)),
        Reply::Set(items) => return numbered("set", '~', items.iter().map(lines)),
        Reply::Push(items) => return numbered("push", '>', items.iter().map(lines)),
        Reply::Map(pairs) => {
            let entry = |(name, value): &(_, _)| labelled(&format!("{name} => "), lines(value));
            return numbered("map", '#', pairs.iter().map(entry));
        }
    }]
}

fn numbered(
    kind: &str,
    mark: char,
    items: impl ExactSizeIterator<Item = Vec<String>>,
) -> Vec<String> {
    if items.len() == 0 {
        return vec![format!("(empty {kind})")];
    }
    items.zip(1..).flat_map(|(item, n)| labelled(&format!("{n}{mark} "), item)).collect()
}

/// Puts `label` before the first line and indents the others to match.
pub fn labelled(label: &str, mut lines: Vec<String>) -> Vec<String> {
    let indent = " ".repeat(label.len());
    for (n, line) in lines.iter_mut().enumerate() {
        line.insert_str(0, if n == 0 { label } else { &indent });
    }
    lines
}

/// A command as a transcript would spell it, with nothing left out.
pub fn command(words: &[Vec<u8>]) -> String {
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-+.:_*".contains(byte);
    let spell = |word: &Vec<u8>| match word.len() {
        1..=40 if word.iter().all(plain) => unquoted(word),
        _ => quoted(word),
    };
    words.iter().map(spell).collect::<Vec<_>>().join(" ")
}

/// The members of a JSON object, sorted, each exactly as it is written there.
pub fn json_members(object: &[u8]) -> Result<Vec<&[u8]>> {
    let inside = object.strip_prefix(b"{").and_then(|rest| rest.strip_suffix(b"}"));
    let inside = inside.context("expected a JSON object")?;
    let (mut members, mut start) = (Vec::new(), 0);
    let (mut depth, mut is_in_string, mut is_escaped) = (0, false, false);
    for (at, byte) in inside.iter().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => is_in_string = !is_in_string,
            _ if is_in_string => {}
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            b',' if depth == 0 => {
                members.push(inside[start..at].trim_ascii());
                start = at + 1;
            }
            _ => {}
        }
    }
    members.push(inside[start..].trim_ascii());
    members.sort();
    Ok(members)
}

/// FNV-1a. Transcripts store it, so it must not change with the compiler as std's hasher may.
pub fn digest(bytes: &[u8]) -> String {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", bytes.iter().fold(0xcbf2_9ce4_8422_2325, step))
}

fn abridged(bytes: &[u8]) -> String {
    let text = quoted(bytes);
    if text.len() <= LONGEST_SHOWN_CHARS {
        return text;
    }
    format!("({} bytes, digest {})", bytes.len(), digest(bytes))
}

fn quoted(bytes: &[u8]) -> String {
    let quote = |bytes: &[u8]| format!("\"{}\"", escaped(bytes).replace('"', "\\\""));
    let mut pieces = Vec::new();
    let (mut written, mut at) = (0, 0);
    for run in bytes.chunk_by(|a, b| a == b) {
        if run.len() >= SHORTEST_RUN_BYTES {
            if written < at {
                pieces.push(quote(&bytes[written..at]));
            }
            pieces.push(format!("{}*{}", quote(&run[..1]), run.len()));
            written = at + run.len();
        }
        at += run.len();
    }
    if written < at || pieces.is_empty() {
        pieces.push(quote(&bytes[written..]));
    }
    pieces.join("+")
}

/// Some of Redis's errors end in a space, which editors would strip from a transcript.
fn unquoted(bytes: &[u8]) -> String {
    let text = escaped(bytes);
    text.strip_suffix(' ').map_or_else(|| text.clone(), |start| format!("{start}\\x20"))
}

fn escaped(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for &byte in bytes {
        match byte {
            b'"' | b'\'' => text.push(char::from(byte)),
            _ => text.extend(byte.escape_ascii().map(char::from)),
        }
    }
    text
}
