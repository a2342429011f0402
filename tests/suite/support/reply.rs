//! RESP2 and RESP3 replies, and a strict reader for them.
//!
//! This shares nothing with the server's codec, so a mistake there cannot cancel itself out.
//! Every distinction on the wire is kept, the three kinds of null included.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reply {
    Status(Vec<u8>),
    Error(Vec<u8>),
    Integer(i64),
    Bulk(Vec<u8>),
    Array(Vec<Reply>),
    /// RESP2's `$-1`.
    Nil,
    /// RESP2's `*-1`.
    NilArray,
    /// RESP3's `_`.
    Null,
    Boolean(bool),
    /// Kept as text, because how a double is printed is part of the behaviour.
    Double(String),
    BigNumber(String),
    /// With its `txt:` prefix.
    Verbatim(Vec<u8>),
    Map(Vec<(Reply, Reply)>),
    Set(Vec<Reply>),
    Push(Vec<Reply>),
}

impl Reply {
    pub fn read(input: &mut impl BufRead) -> Result<Reply> {
        let mut line = Vec::new();
        input.read_until(b'\n', &mut line)?;
        let Some([kind, rest @ ..]) = line.strip_suffix(b"\r\n") else {
            bail!("malformed reply line \"{}\"", line.escape_ascii());
        };
        Ok(match (kind, rest) {
            (b'+', _) => Reply::Status(rest.to_vec()),
            (b'-', _) => Reply::Error(rest.to_vec()),
            (b':', _) => Reply::Integer(number(rest)?),
            (b'$', b"-1") => Reply::Nil,
            (b'*', b"-1") => Reply::NilArray,
            (b'_', b"") => Reply::Null,
            (b'#', b"t" | b"f") => Reply::Boolean(rest == b"t"),
            (b',', _) => Reply::Double(String::from_utf8(rest.to_vec())?),
            (b'(', _) => Reply::BigNumber(String::from_utf8(rest.to_vec())?),
            (b'$', _) => Reply::Bulk(read_blob(input, rest)?),
            (b'=', _) => Reply::Verbatim(read_blob(input, rest)?),
            (b'*', _) => Reply::Array(read_items(input, rest)?),
            (b'~', _) => Reply::Set(read_items(input, rest)?),
            (b'>', _) => Reply::Push(read_items(input, rest)?),
            (b'%', _) => Reply::Map(
                (0..length(rest)?)
                    .map(|_| Ok((Reply::read(input)?, Reply::read(input)?)))
                    .collect::<Result<_>>()?,
            ),
            _ => bail!("malformed reply line \"{}\"", line.escape_ascii()),
        })
    }

    pub fn bulk(bytes: impl AsRef<[u8]>) -> Reply {
        Reply::Bulk(bytes.as_ref().to_vec())
    }

    pub fn is_status(&self, text: &str) -> bool {
        matches!(self, Reply::Status(status) if status == text.as_bytes())
    }

    pub fn is_error(&self) -> bool {
        matches!(self, Reply::Error(_))
    }

    pub fn bytes(&self) -> Result<&[u8]> {
        match self {
            Reply::Bulk(bytes) | Reply::Status(bytes) | Reply::Verbatim(bytes) => Ok(bytes),
            other => bail!("expected a string, got {other}"),
        }
    }

    /// An integer, or a string that holds one.
    pub fn integer(&self) -> Result<i64> {
        match self {
            Reply::Integer(value) => Ok(*value),
            Reply::Bulk(digits) => number(digits),
            other => bail!("expected an integer, got {other}"),
        }
    }

    pub fn items(&self) -> Result<&[Reply]> {
        match self {
            Reply::Array(items) | Reply::Set(items) | Reply::Push(items) => Ok(items),
            other => bail!("expected an array, got {other}"),
        }
    }

    /// The entries of a map, or of the flat array that stands for one in RESP2.
    pub fn pairs(&self) -> Result<Vec<(Reply, Reply)>> {
        if let Reply::Map(pairs) = self {
            return Ok(pairs.clone());
        }
        let (pairs, odd) = self.items()?.as_chunks();
        ensure!(odd.is_empty(), "expected pairs, got {self}");
        Ok(pairs.iter().map(|[name, value]| (name.clone(), value.clone())).collect())
    }

    /// The same reply with its outermost elements in order.
    pub fn sorted(mut self) -> Reply {
        match &mut self {
            Reply::Array(items) | Reply::Set(items) => items.sort(),
            Reply::Map(pairs) => pairs.sort(),
            _ => {}
        }
        self
    }
}

/// Accepts only the one way to write a number: no `+`, no leading zero.
fn number(digits: &[u8]) -> Result<i64> {
    let value = str::from_utf8(digits).ok().and_then(|text| text.parse::<i64>().ok());
    value
        .filter(|value| value.to_string().as_bytes() == digits)
        .with_context(|| format!("malformed number \"{}\"", digits.escape_ascii()))
}

fn length(digits: &[u8]) -> Result<u64> {
    u64::try_from(number(digits)?).context("negative length")
}

fn read_blob(input: &mut impl BufRead, digits: &[u8]) -> Result<Vec<u8>> {
    let with_end = length(digits)? + 2;
    let mut blob = Vec::new();
    input.take(with_end).read_to_end(&mut blob)?;
    ensure!(blob.len() as u64 == with_end && blob.ends_with(b"\r\n"), "a string was cut short");
    blob.truncate(blob.len() - 2);
    Ok(blob)
}

fn read_items(input: &mut impl BufRead, digits: &[u8]) -> Result<Vec<Reply>> {
    (0..length(digits)?).map(|_| Reply::read(input)).collect()
}
