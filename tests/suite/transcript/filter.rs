//! Filters, written after `|`, which reduce a reply to the part that Redis promises.

use anyhow::{Context, Result, bail};

use super::words::{Variables, Word};
use crate::support::reply::Reply;
use crate::support::text;

pub enum Filter {
    Sort,
    Pairs,
    Unique,
    Without(Vec<Vec<u8>>),
    Members,
    Count,
    Digest,
    At(usize),
    Get(Vec<u8>),
    Grep(String),
    Has(Vec<u8>),
    Fields(Vec<Vec<u8>>),
    Save(String),
}

impl Filter {
    pub fn parse(words: &[Word]) -> Result<Filter> {
        let (name, arguments) = words.split_first().context("a filter is missing after |")?;
        let bytes = |word: &Word| word.expand(&Variables::new());
        Ok(match (name.bare().unwrap_or_default(), arguments) {
            ("sort", []) => Filter::Sort,
            ("pairs", []) => Filter::Pairs,
            ("unique", []) => Filter::Unique,
            ("without", names) => Filter::Without(names.iter().map(bytes).collect::<Result<_>>()?),
            ("members", []) => Filter::Members,
            ("count", []) => Filter::Count,
            ("digest", []) => Filter::Digest,
            ("at", [position]) => Filter::At(position.number()?),
            ("get", [name]) => Filter::Get(bytes(name)?),
            ("grep", [start]) => Filter::Grep(String::from_utf8(bytes(start)?)?),
            ("has", [word]) => Filter::Has(bytes(word)?),
            ("fields", names) => Filter::Fields(names.iter().map(bytes).collect::<Result<_>>()?),
            ("save", [name]) => Filter::Save(String::from_utf8(bytes(name)?)?),
            (name, _) => bail!("unknown filter {name}, or wrong arguments for it"),
        })
    }

    pub fn apply(&self, reply: Reply, variables: &mut Variables) -> Result<Reply> {
        Ok(match self {
            Filter::Sort => reply.sorted(),
            Filter::Pairs => {
                let pair = |(name, value)| Reply::Array(vec![name, value]);
                Reply::Array(reply.pairs()?.into_iter().map(pair).collect())
            }
            Filter::Unique => {
                let mut items = reply.items()?.to_vec();
                items.sort();
                items.dedup();
                Reply::Array(items)
            }
            Filter::Without(names) => {
                let is_kept = |item: &&Reply| names.iter().all(|name| **item != Reply::bulk(name));
                Reply::Array(reply.items()?.iter().filter(is_kept).cloned().collect())
            }
            Filter::Members => Reply::Array(
                text::json_members(reply.bytes()?)?.into_iter().map(Reply::bulk).collect(),
            ),
            Filter::Count => Reply::Status(format!("({} items)", reply.items()?.len()).into()),
            Filter::Digest => {
                let (count, digest) =
                    (reply.items()?.len(), text::digest(reply.to_string().as_bytes()));
                Reply::Status(format!("({count} items, digest {digest})").into())
            }
            Filter::At(position) => {
                let item = reply.items()?.get(position.wrapping_sub(1));
                item.with_context(|| format!("no item {position} in {reply}"))?.clone()
            }
            Filter::Get(wanted) => {
                let is_wanted = |name: &Reply| name.bytes().is_ok_and(|name| name == wanted);
                let entry = reply.pairs()?.into_iter().find(|(name, _)| is_wanted(name));
                entry.with_context(|| format!("no {} in {reply}", wanted.escape_ascii()))?.1
            }
            Filter::Grep(start) => {
                let text = String::from_utf8_lossy(reply.bytes()?);
                let lines = text.split("\r\n").filter(|line| line.starts_with(start));
                Reply::Array(lines.map(Reply::bulk).collect())
            }
            Filter::Has(word) => {
                let mut words = reply.bytes()?.split(u8::is_ascii_whitespace);
                Reply::bulk(if words.any(|own| own == word) { "yes" } else { "no" })
            }
            Filter::Fields(names) => {
                let is_wanted = |field: &&str| {
                    field.split_once('=').is_some_and(|(name, _)| names.contains(&name.into()))
                };
                let cut =
                    |line: &str| line.split(' ').filter(is_wanted).collect::<Vec<_>>().join(" ");
                Reply::Array(
                    str::from_utf8(reply.bytes()?)?.lines().map(cut).map(Reply::bulk).collect(),
                )
            }
            Filter::Save(name) => {
                let value = match &reply {
                    Reply::Integer(value) => value.to_string().into(),
                    other => other.bytes()?.to_vec(),
                };
                variables.insert(name.clone(), value);
                reply
            }
        })
    }
}
