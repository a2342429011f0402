//! The manifest: which parts of which tables make up the data, and up to which commit.
//!
//! It is one file that is replaced whole. `docs/storage.md` has its layout.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use rutile_kv::Key;
use xxhash_rust::xxh3::xxh3_64;

use super::file::{Table, TableFolder, TableInfo};
use super::run::{Part, Run};
use crate::Sequence;

pub const FILE: &str = "manifest";

#[derive(Clone)]
pub struct Manifest {
    /// The tables hold every commit up to this one, and the log has those after it.
    pub sequence: Sequence,
    /// A random number that goes into the log's checksums, so that no stored value can pass for a
    /// frame.
    pub salt: u64,
    /// An estimate of the deleted data that the tables still hold.
    pub freed_bytes: u64,
    /// Newest first.
    pub runs: Vec<Arc<Run>>,
}

impl Manifest {
    pub fn new(sequence: Sequence) -> Self {
        Self { sequence, salt: rand::random(), freed_bytes: 0, runs: Vec::new() }
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.runs.iter().flat_map(|run| &run.parts)
    }

    /// By id.
    pub fn tables(&self) -> BTreeMap<u64, &Arc<Table>> {
        self.parts().map(|part| (part.table.info.id, &part.table)).collect()
    }

    pub fn encode(&self) -> Vec<u8> {
        let (mut out, tables) = (Vec::new(), self.tables());
        put_numbers(&mut out, &[self.sequence, self.salt, self.freed_bytes, tables.len() as u64]);
        for TableInfo { id, file_bytes, checksum, data_bytes, records, deletions, is_fresh } in
            tables.values().map(|table| table.info)
        {
            put_numbers(&mut out, &[id, file_bytes, data_bytes, records, deletions]);
            out.put_u128(checksum);
            out.put_u8(is_fresh.into());
        }
        for run in &self.runs {
            put_numbers(&mut out, &[run.id, run.parts.len() as u64]);
            for part in &run.parts {
                put_numbers(&mut out, &[part.table.info.id, part.records]);
                for key in [&part.start, &part.end] {
                    out.put_u16(key.len() as u16);
                    out.put_slice(key);
                }
            }
        }
        out.put_u64(xxh3_64(&out));
        out
    }

    pub fn decode(bytes: &[u8], folder: &Arc<TableFolder>) -> Option<Self> {
        let (mut bytes, checksum) = bytes.split_last_chunk()?;
        if xxh3_64(bytes) != u64::from_be_bytes(*checksum) {
            return None;
        }
        let bytes = &mut bytes;
        let [sequence, salt, freed_bytes, table_count] = numbers(bytes)?;
        let mut tables = BTreeMap::new();
        for _ in 0..table_count {
            let [id, file_bytes, data_bytes, records, deletions] = numbers(bytes)?;
            let checksum = bytes.try_get_u128().ok()?;
            let is_fresh = bytes.try_get_u8().ok()? != 0;
            let info =
                TableInfo { id, file_bytes, checksum, data_bytes, records, deletions, is_fresh };
            tables.insert(id, Table::new(folder, info));
        }
        let mut runs = Vec::new();
        while !bytes.is_empty() {
            let [id, part_count] = numbers(bytes)?;
            let part = |_| {
                let [table, records] = numbers(bytes)?;
                let (start, end) = (key(bytes)?, key(bytes)?);
                Some(Part { table: Arc::clone(tables.get(&table)?), start, end, records })
            };
            runs.push(Arc::new(Run {
                id,
                parts: (0..part_count).map(part).collect::<Option<_>>()?,
            }));
        }
        Some(Self { sequence, salt, freed_bytes, runs })
    }
}

fn put_numbers(out: &mut Vec<u8>, numbers: &[u64]) {
    numbers.iter().for_each(|number| out.put_u64(*number));
}

fn numbers<const N: usize>(bytes: &mut &[u8]) -> Option<[u64; N]> {
    (bytes.len() >= N * 8).then(|| std::array::from_fn(|_| bytes.get_u64()))
}

fn key(bytes: &mut &[u8]) -> Option<Key> {
    let len = bytes.try_get_u16().ok()?;
    bytes.split_off(..len.into()).map(Key::from_slice)
}
