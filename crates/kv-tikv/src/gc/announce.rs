//! How a front end's settings reach the collectors of other front ends and namespaces.
//!
//! The safe point is the whole cluster's, so whoever moves it must know what the others want:
//!
//! - A life time above the least is a service safe point in PD, which every collector respects.
//! - Turning collection off leaves a *veto*, a record that stops those who are set to decide for
//!   themselves.
//!
//! Both are renewed while the front end runs, and outlast a restart.

use std::time::Duration;

use bytes::Bytes;
use rutile_kv::{Error, Result};
use rutile_tikv::{CommitError, CommitOptions, Mutation, Snapshot, Timestamp};

use super::{Collector, MIN_LIFE_TIME, Mode, Settings, before, between};
use crate::store_error;

/// A veto's key is this, and then the name of its namespace.
const VETOES: &str = "Rutile//gc/veto/";
const VETOES_END: &str = "Rutile//gc/veto0";
/// Vetoes read in one step. Those that have lapsed are deleted, so the next step reads further.
const MAX_VETOES: usize = 1024;
/// A veto outlives the last front end of its namespace by this long.
const VETO_LIFE: Duration = Duration::from_secs(24 * 3600);
/// A setting that no running front end has renewed for this long counts as withdrawn.
const RENEWAL_LIMIT: Duration = Duration::from_secs(300);
/// Setting a service safe point fails if a round is granted at the same moment, and rounds are
/// minutes apart.
const SAFE_POINT_ATTEMPTS: usize = 3;

impl Collector {
    /// Makes `settings` known to the cluster. With the defaults it sends nothing.
    ///
    /// `is_alone` says that the namespace has no other front end, which might have other settings.
    pub async fn announce(&mut self, settings: Settings, is_alone: bool) -> Result<()> {
        if settings.life_time > MIN_LIFE_TIME {
            // If the namespace stops, the service safe point lasts until its last write is that old.
            self.keep_versions(settings.life_time, settings.life_time).await?;
        }
        if self.announced_life_time > MIN_LIFE_TIME
            && self.announced_life_time != settings.life_time
        {
            let rest = if is_alone { Duration::ZERO } else { RENEWAL_LIMIT };
            self.keep_versions(self.announced_life_time, rest).await?;
        }
        self.announced_life_time = settings.life_time;
        if settings.mode != Mode::No {
            return Ok(());
        }
        let now = self.client.timestamp(self.deadline()).await.map_err(store_error)?;
        let key = format!("{VETOES}{}", self.namespace).into();
        let veto = Mutation::Put(key, Bytes::copy_from_slice(&now.to_be_bytes()));
        // A conflict means that another front end has just renewed it, or else the next call will.
        self.commit(now, vec![veto]).await.map(drop)
    }

    /// Keeps the versions of the last `life_time`, or those that are left of them, for `duration`.
    async fn keep_versions(&self, life_time: Duration, duration: Duration) -> Result<()> {
        let service = format!("rutile-{}-{}s", self.namespace, life_time.as_secs());
        for _ in 0..SAFE_POINT_ATTEMPTS {
            let granted =
                self.client.safe_points(self.deadline()).await.map_err(store_error)?.granted;
            let oldest = before(
                self.client.timestamp(self.deadline()).await.map_err(store_error)?,
                life_time,
            );
            if self
                .client
                .hold(&service, oldest.max(granted), duration, self.deadline())
                .await
                .map_err(store_error)?
            {
                return Ok(());
            }
        }
        Err(Error::Unavailable("the safe point keeps moving".into()))
    }

    /// A namespace whose veto stands, and the deletions of those that do not. It is for a front
    /// end that has no veto of its own.
    pub(super) async fn vetoes(
        &self,
        snapshot: &Snapshot,
        is_alone: bool,
    ) -> Result<(Option<String>, Vec<Mutation>)> {
        let range = VETOES.into()..VETOES_END.into();
        let (mut standing, mut deletions) = (None, Vec::new());
        for (key, value) in
            snapshot.scan(range, MAX_VETOES, self.deadline()).await.map_err(store_error)?
        {
            let namespace = key[VETOES.len()..].escape_ascii().to_string();
            let life = match (namespace == self.namespace, is_alone) {
                (true, true) => Duration::ZERO,
                (true, false) => RENEWAL_LIMIT,
                (false, _) => VETO_LIFE,
            };
            let renewed = value.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes));
            match between(renewed, snapshot.timestamp()) < life {
                true => standing = Some(namespace),
                false => deletions.push(Mutation::Delete(key)),
            }
        }
        Ok((standing, deletions))
    }

    /// Returns false if another front end wrote one of the records first.
    pub(super) async fn commit(&self, start: Timestamp, writes: Vec<Mutation>) -> Result<bool> {
        // Only collection gives a full cluster its space back.
        let options = CommitOptions { may_use_reserve: true, ..CommitOptions::default() };
        match self.client.commit_with(start, writes, options, self.deadline()).await {
            Ok(_) => Ok(true),
            Err(CommitError::Conflict { .. }) => Ok(false),
            Err(CommitError::NotApplied(error) | CommitError::Unknown(error)) => {
                Err(store_error(error))
            }
        }
    }
}
