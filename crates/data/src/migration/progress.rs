//! The record of how far a migration has come. It exists only while one is under way.

use rutile_kv::Key;
use rutile_txn::{Buffer, Error, Result};

use crate::encoding::codec::{Put, Reader};
use crate::types::tree::Sizes;

const RECORD: &[u8] = b"U";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Spreading = 0,
    Garbage = 1,
    Keys = 2,
    Finishing = 3,
}

#[derive(Default)]
pub struct Progress {
    pub stage: Stage,
    /// The stage has dealt with all of its records before this one.
    pub cursor: Key,
    /// If the key at the cursor has an object that is partly converted, the first record that is not.
    pub object_cursor: Key,
    /// Of that object's pages before the cursor, if it is a list or a stream.
    pub object_sizes: Sizes,
    pub keys: u64,
    pub total_keys: u64,
}

impl Progress {
    pub fn enter(&mut self, stage: Stage, first_record: &[u8]) {
        (self.stage, self.cursor) = (stage, first_record.into());
    }

    pub fn read(records: &mut Buffer) -> Result<Self> {
        const DAMAGED: Error =
            Error::Corrupt("the record of the migration's progress is unreadable");
        let record = records.get(RECORD)?.ok_or(DAMAGED)?;
        let mut reader = Reader(&record);
        let stages = [Stage::Spreading, Stage::Garbage, Stage::Keys, Stage::Finishing];
        Ok(Self {
            stage: *stages.get(usize::from(reader.byte()?)).ok_or(DAMAGED)?,
            cursor: reader.sized()?.into(),
            object_cursor: reader.sized()?.into(),
            keys: reader.count()?,
            total_keys: reader.number()?,
            object_sizes: Sizes { cell_bytes: reader.number()?, blob_bytes: reader.number()? },
        })
    }

    pub fn write(&self, records: &mut Buffer) -> Result<()> {
        let mut out = vec![self.stage as u8];
        out.sized(&self.cursor);
        out.sized(&self.object_cursor);
        out.number(self.keys);
        out.number(self.total_keys);
        out.number(self.object_sizes.cell_bytes);
        out.number(self.object_sizes.blob_bytes);
        records.put(RECORD.into(), out)
    }

    pub fn delete(records: &mut Buffer) -> Result<()> {
        records.delete(RECORD.into(), 0)
    }
}
