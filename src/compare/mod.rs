//! `rutile compare`: whether two running servers or clusters hold the same keys.
//!
//! It walks the keys of each side with SCAN, and reads values from both a page at a time, keeping only
//! a hash. So its memory follows neither the number of keys nor their size, and it sends only reads.

mod connection;
mod side;
mod url;
mod value;

use std::fmt;
use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;

use self::side::Side;
use self::url::Url;
use self::value::Summary;
use crate::Config;

/// A key that differs may have been written between the two reads, or be on its way to a replica. So
/// it is read again after each of these pauses, and reported only if it has never been equal.
const RECHECK_PAUSES: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_millis(200), Duration::from_millis(750)];
/// So many keys share those pauses, or fewer if their names take this many bytes.
const MAX_SUSPECTS: usize = 50_000;
const MAX_SUSPECT_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Comparison {
    /// The keys that either side has.
    pub keys: u64,
    pub differing: u64,
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.differing {
            0 => write!(f, "compared {} keys, and all are equal", self.keys),
            differing => write!(f, "compared {} keys, and {differing} differ", self.keys),
        }
    }
}

/// Gives `report` a line for each key that differs. Of `config` it uses only the options of TLS.
pub fn compare(
    config: &Config,
    [first, second]: [&str; 2],
    report: &mut dyn FnMut(&str) -> io::Result<()>,
) -> Result<Comparison> {
    let (first, second) = (Url::parse(first)?, Url::parse(second)?);
    let named = (first.db, second.db);
    ensure!(named.0.is_some() == named.1.is_some(), "name a database in both URLs, or in neither");
    let mut sides = [Side::connect(first, config)?, Side::connect(second, config)?];
    let databases = match named {
        (Some(first), Some(second)) => vec![[first, second]],
        _ => {
            let in_use = &sides[0].databases()? | &sides[1].databases()?;
            in_use.into_iter().map(|db| [db; 2]).collect()
        }
    };
    let mut comparer = Comparer {
        sides,
        report,
        db: 0,
        suspects: Vec::new(),
        suspect_bytes: 0,
        total: Comparison::default(),
    };
    databases.into_iter().try_for_each(|pair| comparer.compare_database(pair))?;
    Ok(comparer.total)
}

struct Comparer<'a> {
    sides: [Side; 2],
    report: &'a mut dyn FnMut(&str) -> io::Result<()>,
    /// The first side's database.
    db: u32,
    /// The keys that have differed once.
    suspects: Vec<Bytes>,
    suspect_bytes: usize,
    total: Comparison,
}

impl Comparer<'_> {
    fn compare_database(&mut self, databases: [u32; 2]) -> Result<()> {
        self.db = databases[0];
        self.sides.iter_mut().zip(databases).try_for_each(|(side, db)| side.select(db))?;
        ensure!(self.sides.iter().any(Side::has_database), "neither side has that database");
        let mut walk = self.sides[0].walk();
        while let Some(keys) = self.sides[0].next_keys(&mut walk)? {
            let differing = self.differences(&keys)?;
            self.total.keys += keys.len() as u64;
            self.suspect(differing.into_iter().map(|(key, _)| key).collect())?;
        }
        // All that is left to find is the keys that only the second side has.
        let mut walk = self.sides[1].walk();
        while let Some(keys) = self.sides[1].next_keys(&mut walk)? {
            let missing = self.sides[0].missing(keys)?;
            self.total.keys += missing.len() as u64;
            self.suspect(missing)?;
        }
        self.recheck()
    }

    fn suspect(&mut self, keys: Vec<Bytes>) -> Result<()> {
        self.suspect_bytes += keys.iter().map(Bytes::len).sum::<usize>();
        self.suspects.extend(keys);
        let is_full =
            self.suspects.len() >= MAX_SUSPECTS || self.suspect_bytes >= MAX_SUSPECT_BYTES;
        if is_full { self.recheck() } else { Ok(()) }
    }

    fn recheck(&mut self) -> Result<()> {
        let (mut keys, mut differences) = (std::mem::take(&mut self.suspects), Vec::new());
        self.suspect_bytes = 0;
        // SCAN may return a key twice.
        keys.sort_unstable();
        keys.dedup();
        for pause in RECHECK_PAUSES {
            if keys.is_empty() {
                break;
            }
            std::thread::sleep(pause);
            differences = self.differences(&keys)?;
            keys = differences.iter().map(|(key, _)| key.clone()).collect();
        }
        for (key, difference) in differences {
            self.total.differing += 1;
            (self.report)(&format!("db {} \"{}\": {difference}", self.db, key.escape_ascii()))?;
        }
        Ok(())
    }

    /// The keys that differ now, each with how. The two sides are read at the same time.
    fn differences(&mut self, keys: &[Bytes]) -> Result<Vec<(Bytes, String)>> {
        let mut found = Vec::new();
        for keys in keys.chunks(side::KEYS_PER_PAGE) {
            let [first, second] = &mut self.sides;
            let (first, second) = std::thread::scope(|scope| {
                let second = scope.spawn(|| value::summarize(second, keys));
                (value::summarize(first, keys), second.join())
            });
            let second = second.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            for ((key, first), second) in keys.iter().zip(first?).zip(second) {
                found.extend(Summary::difference(&first, &second).map(|how| (key.clone(), how)));
            }
        }
        Ok(found)
    }
}
