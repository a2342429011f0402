//! What the database knows of the shards of a Redis Cluster that it follows.
//!
//! Each shard has a stream of its own, and nothing orders one stream against another. A key that
//! moves is restored in one and deleted in another, in either order, and for a while both shards may
//! have it. Applied to one database, a late deletion would destroy the moved key.
//!
//! So no two shards ever write the same key. Each slot has one *holder*, whose keys in that slot are
//! in database 0. What any other shard has in the slot is kept *aside*, in a hidden database of that
//! shard. Once the holder has no key left in the slot, the other shard becomes the holder and its keys
//! are moved to database 0. Every shard's data thus stays exact whatever the timing, and a shard's
//! flush or full sync touches only its own keys.

mod keys;
#[cfg(test)]
mod tests;
mod topology;

use range_set_blaze::RangeSetBlaze;
use rutile_txn::{Error, Result};

pub use self::keys::KeyCount;
pub use self::topology::Node;
use crate::encoding::codec::{Put, Reader};
use crate::encoding::slot::{SLOTS, Slot};
use crate::system::replication::{Phase, Position};

pub type SlotSet = RangeSetBlaze<Slot>;

/// A shard's number here. It outlasts a failover, and is used again once the shard is gone.
pub type ShardId = u32;

/// A Redis Cluster has no more masters than slots.
const MAX_SHARDS: usize = SLOTS as usize;

#[derive(Clone, Default, PartialEq)]
pub struct Cluster {
    pub shards: Vec<Shard>,
    /// REPLICAOF has named a server since these shards were found, and it may not be one of theirs.
    pub is_in_doubt: bool,
    /// Why no node tells which masters there are, if that is so.
    pub error: String,
}

#[derive(Clone, Default, PartialEq)]
pub struct Shard {
    pub id: ShardId,
    /// Its master, as the cluster last described it.
    pub node_id: String,
    pub host: String,
    pub port: u16,
    /// The master's configuration epoch. A master that takes its place has a higher one.
    epoch: u64,
    /// [`Phase::Ended`] once it has left the cluster, while its keys are being deleted.
    pub phase: Phase,
    pub position: Position,
    pub needs_full_sync: bool,
    pub heard_at: u64,
    pub read_bytes: u64,
    pub error: String,
    /// The slots of which it is the holder.
    held: SlotSet,
    /// The slots in which it may have keys aside. Those that it also holds are being moved.
    aside: SlotSet,
    /// Slots that it holds, and whose keys in database 0 are yet to be deleted.
    flushed: SlotSet,
    /// Slots whose keys aside are yet to be deleted.
    trimmed: SlotSet,
    /// How far that deleting or moving has got within a slot, as a cursor of SCAN.
    cursor: u64,
}

impl Shard {
    pub fn has_snapshot(&self) -> bool {
        !self.position.replication_id.is_empty()
    }

    pub fn held_slots(&self) -> &SlotSet {
        &self.held
    }
}

impl Cluster {
    /// The shards that are still in the cluster.
    pub fn members(&self) -> impl Iterator<Item = &Shard> + Clone {
        self.shards.iter().filter(|shard| shard.phase != Phase::Ended)
    }

    /// The slots in which database 0 may not yet show what the streams have said.
    pub fn moving_slots(&self) -> SlotSet {
        let all = self.shards.iter().flat_map(|shard| [&shard.aside, &shard.flushed]);
        all.flat_map(SlotSet::ranges).collect()
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.byte(self.is_in_doubt.into());
        out.sized(self.error.as_bytes());
        out.number(self.shards.len() as u64);
        for shard in &self.shards {
            out.number(shard.id.into());
            out.sized(shard.node_id.as_bytes());
            out.sized(shard.host.as_bytes());
            out.raw(&shard.port.to_be_bytes());
            out.number(shard.epoch);
            out.byte(shard.phase as u8);
            out.sized(shard.position.replication_id.as_bytes());
            out.number(shard.position.offset);
            out.byte(shard.needs_full_sync.into());
            out.number(shard.heard_at);
            out.number(shard.read_bytes);
            out.sized(shard.error.as_bytes());
            for slots in [&shard.held, &shard.aside, &shard.flushed, &shard.trimmed] {
                out.number(slots.ranges_len() as u64);
                for range in slots.ranges() {
                    out.raw(&range.start().to_be_bytes());
                    out.raw(&range.end().to_be_bytes());
                }
            }
            out.number(shard.cursor);
        }
    }

    pub(super) fn decode(reader: &mut Reader) -> Result<Self> {
        let is_in_doubt = reader.byte()? != 0;
        let error = reader.text()?;
        let shards = (0..reader.number()?).map(|_| decode_shard(reader)).collect::<Result<_>>()?;
        Ok(Self { shards, is_in_doubt, error })
    }
}

fn decode_shard(reader: &mut Reader) -> Result<Shard> {
    let id = Some(reader.small_number()?).filter(|id| (*id as usize) < MAX_SHARDS);
    Ok(Shard {
        id: id.ok_or(Error::Corrupt("a shard's number is out of range"))?,
        node_id: reader.text()?,
        host: reader.text()?,
        port: u16::from_be_bytes(reader.array()?),
        epoch: reader.number()?,
        phase: Phase::decode(reader.byte()?)?,
        position: Position { replication_id: reader.text()?, offset: reader.number()?, db: 0 },
        needs_full_sync: reader.byte()? != 0,
        heard_at: reader.number()?,
        read_bytes: reader.number()?,
        error: reader.text()?,
        held: decode_slots(reader)?,
        aside: decode_slots(reader)?,
        flushed: decode_slots(reader)?,
        trimmed: decode_slots(reader)?,
        cursor: reader.number()?,
    })
}

fn decode_slots(reader: &mut Reader) -> Result<SlotSet> {
    let range = |reader: &mut Reader| {
        let first = Slot::from_be_bytes(reader.array()?);
        let last = Slot::from_be_bytes(reader.array()?);
        let is_sound = first <= last && last < SLOTS;
        is_sound.then_some(first..=last).ok_or(Error::Corrupt("a shard's slots are out of range"))
    };
    (0..reader.number()?).map(|_| range(reader)).collect()
}
