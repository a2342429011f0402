//! The AUX fields at the start of an RDB file that say where it comes from.

use std::io::BufRead;

use rutile_rdb::{FileReader, Item};

use super::{Out, Result};
use crate::encoding::catalog::Origin;
use crate::encoding::layout::Layout;
use crate::keyspace::ChangeReading;
use crate::keyspace::txn::Txn;

const RELEASE: &[u8] = b"rutile-ver";
const DATABASE: &[u8] = b"rutile-id";
const COPY: &[u8] = b"rutile-copy";
const ACTIVITY: &[u8] = b"rutile-activity";

#[derive(Default)]
pub struct Header {
    pub is_rutiles: bool,
    /// The database that wrote the file held only a copy of a master's data.
    is_copy: bool,
    database: Option<u64>,
    /// The database's activity when the snapshot was taken.
    pub activity: Option<ChangeReading>,
    /// The file is the first of Redis 7's append-only files, and others hold the later writes.
    pub is_aof_base: bool,
    /// The file is the start of an older append-only file, and the later writes follow it.
    pub is_aof_preamble: bool,
}

impl Header {
    pub fn read(source: impl BufRead) -> Result<Self> {
        let (mut file, mut header) = (FileReader::open(source)?, Self::default());
        // Whatever is wrong further on, loading the file will report.
        while let Ok(Some(Item::Aux(name, value))) = file.item() {
            let text = String::from_utf8_lossy(&value);
            match &name[..] {
                RELEASE => header.is_rutiles = true,
                COPY => header.is_copy = true,
                DATABASE => header.database = u64::from_str_radix(&text, 16).ok(),
                ACTIVITY => {
                    header.activity = text.split_once(' ').and_then(|(changes, keys)| {
                        Some(ChangeReading {
                            changes: changes.parse().ok()?,
                            keys: keys.parse().ok()?,
                        })
                    });
                }
                b"aof-base" => header.is_aof_base = text == "1",
                b"aof-preamble" => header.is_aof_preamble = text == "1",
                _ => {}
            }
        }
        Ok(header)
    }

    /// Whether Rutile has written it from data that no master has.
    pub fn has_own_writes(&self) -> bool {
        self.is_rutiles && !self.is_copy
    }

    /// Whether the file names this database as its source. `None` for a file of Rutile 0.1, which
    /// names none.
    pub fn is_of(&self, layout: &Layout) -> Option<bool> {
        match self.database {
            None if self.is_rutiles => None,
            database => Some(database == Some(layout.store_identity())),
        }
    }
}

pub fn write(txn: &mut Txn, out: &mut Out) -> Result<()> {
    let ChangeReading { changes, keys } = ChangeReading::read(txn)?;
    out.aux(RELEASE, env!("CARGO_PKG_VERSION").as_bytes())?;
    out.aux(b"ctime", (txn.now_ms() / 1000).to_string().as_bytes())?;
    out.aux(DATABASE, format!("{:016x}", txn.layout.store_identity()).as_bytes())?;
    if txn.origin() == Origin::Copy {
        out.aux(COPY, b"1")?;
    }
    Ok(out.aux(ACTIVITY, format!("{changes} {keys}").as_bytes())?)
}
