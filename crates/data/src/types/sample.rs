//! Random choices among a collection's members, as HRANDFIELD and its kin make them.

use rutile_txn::Result;

use crate::keyspace::txn::Txn;
use crate::types::table::{Row, Table};

#[derive(Clone, Copy)]
pub enum Picks {
    /// Up to this many different members.
    Distinct(usize),
    /// Exactly this many, each chosen afresh.
    Repeating(usize),
}

impl Picks {
    /// Chooses rows by seeking in a table, or gives `None` if reading all of it is cheaper.
    pub(crate) fn among_rows(self, txn: &mut Txn, table: &Table) -> Result<Option<Vec<Row>>> {
        match self {
            Self::Distinct(count) | Self::Repeating(count) if table.is_cheaper_whole(count) => {
                Ok(None)
            }
            Self::Distinct(count) => table.pick_distinct(txn, count).map(Some),
            Self::Repeating(count) => (0..count).map(|_| table.pick(txn).map(Some)).collect(),
        }
    }

    /// Chooses uniformly among all the members.
    pub(crate) fn among<T: Clone>(self, txn: &mut Txn, mut members: Vec<T>) -> Result<Vec<T>> {
        use rand::seq::{IndexedRandom, SliceRandom};
        match self {
            Self::Distinct(count) if count >= members.len() => Ok(members),
            Self::Distinct(count) => Ok(members.partial_shuffle(txn.rng(), count).0.to_vec()),
            Self::Repeating(count) => {
                txn.charge(count as u64 / 8)?;
                Ok((0..count).map_while(|_| members.choose(txn.rng()).cloned()).collect())
            }
        }
    }
}
