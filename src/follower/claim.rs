//! One connection's right to change the stored link, and so the data.

use std::cell::Cell;

use rutile_types::Txn;
use rutile_types::following::{Link, Phase};
use tokio::runtime::Handle;

use super::{Halt, Result};
use crate::transfer::Reach;

pub struct Claim<'a> {
    pub reach: &'a Reach,
    pub owner: u64,
    is_lost: Cell<bool>,
    /// The master has begun to make a snapshot for this connection, which has not paid off yet.
    pub has_cost_snapshot: Cell<bool>,
}

/// The link, if `owner` still has it.
pub fn held(txn: &mut Txn, owner: u64) -> rutile_types::Result<Option<Link>> {
    Ok(Link::current(txn)?.filter(|link| link.owner == owner))
}

impl<'a> Claim<'a> {
    /// Takes the link from whoever has it, unless there is nothing to follow.
    pub fn take(reach: &'a Reach) -> Result<Option<(Self, Link)>> {
        let owner = rand::random_range(1..u64::MAX);
        let taking = reach.executor.write(Vec::new(), move |txn| {
            let link = Link::current(txn)?.filter(|link| link.phase != Phase::Stopped);
            let link = link.map(|link| Link { owner, phase: Phase::Connecting, ..link });
            link.as_ref().map(|link| link.save(txn)).transpose().map(|_| link)
        });
        let link = Handle::current().block_on(taking).map_err(Halt::Lost)?;
        Ok(link.map(|link| {
            (
                Self {
                    reach,
                    owner,
                    is_lost: Cell::new(false),
                    has_cost_snapshot: Cell::new(false),
                },
                link,
            )
        }))
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.get()
    }

    pub fn check(&self) -> Result<()> {
        let owner = self.owner;
        self.wait(self.reach.executor.read(move |txn| Ok(held(txn, owner)?.map(drop))))
    }

    /// Commits `work` together with what it does to the link, and returns once that is durable.
    pub fn write<T: Send + 'static>(
        &self,
        mut work: impl FnMut(&mut Txn, &mut Link) -> rutile_types::Result<T> + Send + 'static,
    ) -> Result<T> {
        let owner = self.owner;
        self.wait(self.reach.executor.write(Vec::new(), move |txn| {
            let Some(mut link) = held(txn, owner)? else { return Ok(None) };
            let value = work(txn, &mut link)?;
            link.save(txn).map(|()| Some(value))
        }))
    }

    /// `change` is also given the time.
    pub fn change(&self, change: impl Fn(&mut Link, u64) + Send + 'static) -> Result<()> {
        self.write(move |txn, link| {
            change(link, txn.now_ms());
            Ok(())
        })
    }

    fn wait<T>(
        &self,
        job: impl Future<Output = std::result::Result<Option<T>, String>>,
    ) -> Result<T> {
        let value = Handle::current().block_on(job).map_err(Halt::Lost)?;
        self.is_lost.set(value.is_none());
        value.ok_or_else(|| Halt::Lost("the link has changed hands".into()))
    }
}
