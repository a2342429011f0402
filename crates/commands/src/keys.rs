//! Finding the keys among a request's words.

use bytes::Bytes;

use crate::args::Word;
use crate::command::KeyUse;

/// Where a run of keys is among a command's arguments. The command's name is argument 0.
#[derive(Clone, Copy)]
pub enum Keys {
    At(usize, KeyUse),
    /// At this index and the next.
    Pair(usize, KeyUse),
    /// From `first` to the end, in steps.
    Every {
        first: usize,
        step: usize,
        usage: KeyUse,
    },
    /// After the argument at this index, which says how many there are.
    Counted(usize, KeyUse),
    /// The same, with a value after each key.
    CountedPairs(usize, KeyUse),
    /// One key with at most this use. The function tells its use in a given request.
    Varying(usize, KeyUse, fn(&[Bytes]) -> KeyUse),
    /// The first half of what follows STREAMS, which clients look for from this index on.
    Streams {
        from: usize,
        usage: KeyUse,
    },
    /// Every argument but the last.
    AllButLast(KeyUse),
    /// After the last STORE among SORT's options.
    SortStore(KeyUse),
    /// After the last use of this keyword among GEORADIUS's options, which start at `from`.
    GeoStore {
        keyword: &'static str,
        from: usize,
        usage: KeyUse,
    },
    /// MIGRATE's own key, unless it has KEYS.
    MigrateOne(KeyUse),
    /// All after MIGRATE's KEYS.
    MigrateMany(KeyUse),
    /// Keys that only running the command reveals, such as those that SORT's patterns name.
    Unknown(KeyUse),
}

impl Keys {
    pub const fn all_from(first: usize, usage: KeyUse) -> Self {
        Self::Every { first, step: 1, usage }
    }

    /// The keys in `words`. Those of a malformed command are whichever can be found.
    pub fn find(self, words: &[Bytes]) -> impl Iterator<Item = &Bytes> {
        let (first, step, count) = match self {
            Self::At(index, _) | Self::Varying(index, ..) => (index, 1, 1),
            Self::Pair(index, _) => (index, 1, 2),
            Self::Every { first, step, .. } => (first, step, usize::MAX),
            Self::Counted(index, _) => (index + 1, 1, count_at(index, words)),
            Self::CountedPairs(index, _) => (index + 1, 2, count_at(index, words)),
            Self::Streams { .. } => {
                let first = first_stream_index(words);
                (first, 1, (words.len() - first) / 2)
            }
            Self::AllButLast(_) => (1, 1, words.len().saturating_sub(2)),
            Self::SortStore(_) => (sort_store_index(words).unwrap_or(words.len()), 1, 1),
            Self::GeoStore { keyword, from, .. } => {
                (geo_store_index(words, keyword, from).unwrap_or(words.len()), 1, 1)
            }
            Self::MigrateOne(_) => (3, 1, migrate_keys_index(words).is_none().into()),
            Self::MigrateMany(_) => {
                (migrate_keys_index(words).unwrap_or(words.len()), 1, usize::MAX)
            }
            Self::Unknown(_) => (0, 1, 0),
        };
        words.iter().skip(first).step_by(step).take(count)
    }

    /// Whether `words` hold as many keys as they announce, and announce at least one.
    pub fn are_complete(self, words: &[Bytes]) -> bool {
        if let Self::Streams { .. } = self {
            return self.find(words).next().is_some();
        }
        let (index, width) = match self {
            Self::Counted(index, _) => (index, 1),
            Self::CountedPairs(index, _) => (index, 2),
            _ => return true,
        };
        (1..=words.len().saturating_sub(index + 1).div_ceil(width))
            .contains(&count_at(index, words))
    }

    /// The most that any request does to these keys.
    pub fn usage(self) -> KeyUse {
        match self {
            Self::At(_, usage)
            | Self::Pair(_, usage)
            | Self::Every { usage, .. }
            | Self::Streams { usage, .. }
            | Self::Counted(_, usage)
            | Self::CountedPairs(_, usage)
            | Self::AllButLast(usage)
            | Self::SortStore(usage)
            | Self::GeoStore { usage, .. }
            | Self::MigrateOne(usage)
            | Self::MigrateMany(usage)
            | Self::Unknown(usage) => usage,
            Self::Varying(_, usage, _) => usage | KeyUse::VARIABLE_FLAGS,
        }
    }

    pub fn usage_in(self, words: &[Bytes]) -> KeyUse {
        match self {
            Self::Varying(_, _, usage) => usage(words),
            _ => self.usage(),
        }
    }
}

/// Steps over the options' arguments, since a group or a consumer may be called STREAMS.
fn first_stream_index(words: &[Bytes]) -> usize {
    let mut index = 1;
    while let Some(word) = words.get(index) {
        index += match &*Word::new(word) {
            b"streams" => return index + 1,
            b"group" => 3,
            b"block" | b"claim" | b"count" => 2,
            _ => 1,
        };
    }
    words.len()
}

fn count_at(index: usize, words: &[Bytes]) -> usize {
    let count = words.get(index).and_then(|count| rutile_resp::parse_int(count));
    count.and_then(|count| count.try_into().ok()).unwrap_or(0)
}

/// Steps over the options' arguments, since a pattern or a key may be spelled like an option.
fn sort_store_index(words: &[Bytes]) -> Option<usize> {
    let (mut index, mut found) = (2, None);
    while index + 1 < words.len() {
        index += match &*Word::new(&words[index]) {
            b"limit" => 3,
            b"by" | b"get" => 2,
            b"store" => {
                found = Some(index + 1);
                2
            }
            _ => 1,
        };
    }
    found
}

/// Redis names the first, although it writes to the last.
fn geo_store_index(words: &[Bytes], keyword: &str, from: usize) -> Option<usize> {
    let (mut index, mut found) = (from, None);
    while index + 1 < words.len() {
        if words[index].eq_ignore_ascii_case(keyword.as_bytes()) {
            found = Some(index + 1);
        }
        index += if matches!(&*Word::new(&words[index]), b"store" | b"storedist") { 2 } else { 1 };
    }
    found
}

/// Where the keys after KEYS start. A password may be spelled like it.
fn migrate_keys_index(words: &[Bytes]) -> Option<usize> {
    let mut index = 6;
    loop {
        index += match &*Word::new(words.get(index)?) {
            b"keys" => return Some(index + 1),
            b"auth" => 2,
            b"auth2" => 3,
            _ => 1,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::uses;

    #[test]
    fn the_key_that_sort_stores_to_is_found() {
        for (line, expected) in [
            ("SORT store ALPHA", None),
            ("SORT k STORE", None),
            ("SORT k BY store GET store DESC", None),
            ("SORT k LIMIT 0 1 store a ALPHA", Some("a")),
            ("SORT k STORE get STORE b", Some("b")),
        ] {
            let words: Vec<Bytes> = line.split(' ').map(Bytes::from).collect();
            let found = Keys::SortStore(uses::OVERWRITE).find(&words).next();
            assert_eq!(found.cloned(), expected.map(Bytes::from), "{line}");
        }
    }
}
