//! The arguments and reply that SCAN and the collections' scans share.

use super::prelude::*;
use crate::glob;

const DEFAULT_COUNT: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Keys,
    Set,
    Hash,
    SortedSet,
}

pub struct Options<'a> {
    pub count: usize,
    pub pattern: Option<&'a Bytes>,
    pub kind: Option<Word>,
    pub with_values: bool,
}

/// Cursors are read as C's `strtoull` reads them, except that a plain negative number is refused.
pub fn cursor(args: &mut Args) -> Result<u64> {
    let text = args.bytes()?;
    let parsed = str::from_utf8(text.trim_ascii_start()).ok().and_then(|text| text.parse().ok());
    parsed.ok_or(Error::fixed("ERR invalid cursor"))
}

impl<'a> Options<'a> {
    pub fn parse(args: &mut Args<'a>, target: Target) -> Result<Self> {
        let mut options =
            Self { count: DEFAULT_COUNT, pattern: None, kind: None, with_values: true };
        while let Some(word) = args.word() {
            match &*word {
                b"count" => match args.int()? {
                    count @ 1.. => options.count = count as usize,
                    _ => return Err(Error::SYNTAX),
                },
                b"match" => options.pattern = Some(crate::args::pattern(args.bytes()?)?),
                b"type" if target == Target::Keys => options.kind = Some(Word::new(args.bytes()?)),
                b"novalues" if target == Target::Hash => options.with_values = false,
                b"novalues" => {
                    return Err(Error::other("NOVALUES option can only be used in HSCAN"));
                }
                b"noscores" if target == Target::SortedSet => options.with_values = false,
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }

    pub fn selects(&self, call: &mut Call, name: &[u8]) -> Result<bool> {
        self.pattern.map_or(Ok(true), |pattern| matches(call, pattern, name))
    }
}

/// Matches a glob pattern, and accounts for its worst case.
pub fn matches(call: &mut Call, pattern: &[u8], name: &[u8]) -> Result<bool> {
    call.txn.charge((pattern.len() as u64 * name.len() as u64) >> 10)?;
    Ok(glob::matches(pattern, name))
}

pub fn reply(next: u64, items: Vec<Reply>) -> Reply {
    Reply::Array(vec![next.to_string().into(), Reply::Array(items)])
}
