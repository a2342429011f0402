//! The stored state of trimming: the passes under way, and the last that finished.
//!
//! It is one field of a system table, and is rewritten with every step. So a step conflicts with a
//! command that stops its pass, and with the same step on another front end.

use std::ops::RangeInclusive;

use rutile_txn::{Error, Result};

use crate::encoding::codec::{Put, Reader, flag};
use crate::keyspace::txn::Txn;
use crate::system::table::SystemTable;

const FIELD: &str = "status";

/// How many times as long as a step took a pass may rest after it.
pub const SPEED_FACTORS: RangeInclusive<f64> = 0.0..=1000.0;

const MANUAL: u8 = 1;
const SCHEDULED: u8 = 2;
const LAST: u8 = 4;
const SCHEDULED_END: u8 = 8;
const STOPPED: u8 = 16;

/// How far a walk has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScanPosition {
    pub cursor: u64,
    /// The sorted sets that it has passed.
    pub examined: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pass {
    pub started_ms: u64,
    pub first_cursor: u64,
    pub mark: ScanPosition,
    /// The sets that it has trimmed.
    pub trimmed: u64,
    /// The members that it has removed.
    pub removed: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Finished {
    pub pass: Pass,
    pub at_ms: u64,
    /// The store was asked to reclaim space.
    pub reclaimed: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    /// The pass that a command has started, with its speed factor.
    pub manual: Option<(Pass, f64)>,
    pub scheduled: Option<Pass>,
    pub last: Option<Finished>,
    /// When a scheduled pass last finished.
    pub scheduled_end_ms: Option<u64>,
    /// Where a manual pass was stopped, until a pass finishes.
    pub stopped_cursor: Option<u64>,
}

impl Status {
    /// Returns whether a manual pass was under way.
    pub fn stop_manual(&mut self) -> bool {
        let Some((pass, _)) = self.manual.take() else { return false };
        self.stopped_cursor = Some(pass.mark.cursor);
        true
    }

    pub fn read(txn: &mut Txn) -> Result<Self> {
        let Some(record) = SystemTable::TRIMMING.open(txn)?.get(txn, FIELD.as_bytes())? else {
            return Ok(Self::default());
        };
        let mut reader = Reader(&record);
        let flags = reader.byte()?;
        let manual = reader.when(flags & MANUAL != 0, |reader| {
            match (Pass::decode(reader)?, f64::from_be_bytes(reader.array()?)) {
                (pass, factor) if SPEED_FACTORS.contains(&factor) => Ok((pass, factor)),
                _ => Err(Error::Corrupt("a speed factor is out of range")),
            }
        })?;
        let scheduled = reader.when(flags & SCHEDULED != 0, Pass::decode)?;
        let last = reader.when(flags & LAST != 0, |reader| {
            let (pass, at_ms) = (Pass::decode(reader)?, reader.number()?);
            Ok(Finished { pass, at_ms, reclaimed: reader.byte()? == 1 })
        })?;
        let scheduled_end_ms = reader.when(flags & SCHEDULED_END != 0, Reader::number)?;
        let stopped_cursor = reader.when(flags & STOPPED != 0, Reader::number)?;
        Ok(Self { manual, scheduled, last, scheduled_end_ms, stopped_cursor })
    }

    pub fn write(&self, txn: &mut Txn) -> Result<()> {
        let mut out = vec![
            flag(self.manual.is_some(), MANUAL)
                | flag(self.scheduled.is_some(), SCHEDULED)
                | flag(self.last.is_some(), LAST)
                | flag(self.scheduled_end_ms.is_some(), SCHEDULED_END)
                | flag(self.stopped_cursor.is_some(), STOPPED),
        ];
        if let Some((pass, factor)) = self.manual {
            pass.encode(&mut out);
            out.raw(&factor.to_be_bytes());
        }
        if let Some(pass) = self.scheduled {
            pass.encode(&mut out);
        }
        if let Some(last) = self.last {
            last.pass.encode(&mut out);
            out.number(last.at_ms);
            out.byte(last.reclaimed.into());
        }
        out.optional(self.scheduled_end_ms);
        out.optional(self.stopped_cursor);
        let mut table = SystemTable::TRIMMING.open(txn)?;
        table.set(txn, FIELD.into(), out.into(), None)?;
        table.save(txn)
    }
}

impl Pass {
    pub fn starting(now_ms: u64, cursor: u64) -> Self {
        let mark = ScanPosition { cursor, examined: 0 };
        Self { started_ms: now_ms, first_cursor: cursor, mark, ..Self::default() }
    }

    fn encode(self, out: &mut Vec<u8>) {
        let Self { started_ms, first_cursor, mark, trimmed, removed } = self;
        for number in [started_ms, first_cursor, mark.cursor, mark.examined, trimmed, removed] {
            out.number(number);
        }
    }

    fn decode(reader: &mut Reader) -> Result<Self> {
        Ok(Self {
            started_ms: reader.number()?,
            first_cursor: reader.number()?,
            mark: ScanPosition { cursor: reader.number()?, examined: reader.number()? },
            trimmed: reader.number()?,
            removed: reader.number()?,
        })
    }
}
