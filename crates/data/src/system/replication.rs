//! What the database knows of the Redis that it follows.
//!
//! The position in the master's stream is committed with the commands that lead up to it, so no
//! command is applied twice, whichever front end goes on. Whether the database follows at all is
//! also in the catalog, where every transaction sees it and no writer can miss its change.

use rutile_txn::{Error, Result};

use crate::encoding::catalog::{Db, Origin};
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout;
use crate::keyspace;
use crate::keyspace::txn::Txn;
use crate::system::shards::{Cluster, Shard};
use crate::system::table::SystemTable;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Connecting = 0,
    /// Loading the master's snapshot.
    Syncing = 1,
    Streaming = 2,
    /// Something could not be applied. The data is not served until someone decides.
    Stopped = 3,
    /// Replication has been ended. The record stays, so that an old config file cannot start
    /// replication again.
    Ended = 4,
}

impl Phase {
    pub(super) fn decode(byte: u8) -> Result<Self> {
        let all = [Self::Connecting, Self::Syncing, Self::Streaming, Self::Stopped, Self::Ended];
        let phase = all.get(usize::from(byte)).copied();
        phase.ok_or(Error::Corrupt("the replication state has an unknown phase"))
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Master {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: Password,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub enum Password {
    #[default]
    None,
    /// Encrypted under a key that is kept outside the store.
    Sealed(Vec<u8>),
    /// As Rutile 0.1 stored it. The next start seals it.
    Clear(String),
}

/// What [`ReplicationState::start`] has done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Started,
    /// That master was already being followed.
    Already,
    /// Nothing has changed, since a full sync would discard what was written here.
    Refused,
}

/// Whether there are keys or functions that did not come from a master.
fn holds_own_data(txn: &mut Txn) -> Result<bool> {
    Ok(txn.origin() == Origin::Own
        && (keyspace::total_keys(txn)? > 0 || !SystemTable::LIBRARIES.open(txn)?.is_empty()))
}

/// A place in a master's stream of commands, between two requests.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Position {
    /// The master's replication id. It is empty until a snapshot has been loaded.
    pub replication_id: String,
    pub offset: u64,
    /// The database that the stream has selected.
    pub db: Db,
}

#[derive(Clone, Default)]
pub struct ReplicationState {
    pub master: Master,
    pub phase: Phase,
    /// REPLICAOF has come with REPLACE, so the next snapshot may discard anything.
    pub may_replace: bool,
    /// A fencing token, chosen by the connection that may apply commands. Any other finds it
    /// changed, and gives up.
    pub fencing_token: u64,
    pub position: Position,
    /// The stream has failed at the position, so it is not to be resumed there.
    pub needs_full_sync: bool,
    pub heard_at: u64,
    /// How much of the master's snapshot has been read. The total is zero if the master has not said.
    pub read_bytes: u64,
    pub total_bytes: u64,
    /// Why it is not streaming, if something went wrong.
    pub error: String,
    /// If the master is a node of a Redis Cluster, its shards. The fields above then sum theirs up,
    /// under a replication id that no master knows.
    pub cluster: Option<Cluster>,
}

impl ReplicationState {
    /// The state, unless the database does not follow. That costs no read.
    pub fn current(txn: &mut Txn) -> Result<Option<Self>> {
        if txn.catalog().is_following { Self::last(txn) } else { Ok(None) }
    }

    /// Whether replication has stopped at an error. That costs no read.
    pub fn is_stopped(txn: &Txn) -> bool {
        txn.catalog().is_stopped
    }

    /// Starts to follow `master`. Unless it `replaces` them, writes of our own stand in the way.
    pub fn start(txn: &mut Txn, master: Master, replaces: bool) -> Result<Start> {
        let old = Self::last(txn)?;
        let is_same = old.as_ref().is_some_and(|old| old.leads_to(&master));
        let may_replace = replaces || old.as_ref().is_some_and(|old| is_same && old.may_replace);
        // After a cut-over, even an empty database is the result of writes: a queue that was drained.
        let was_cut_over = old.as_ref().is_some_and(|old| old.phase == Phase::Ended);
        if !may_replace && (holds_own_data(txn)? || was_cut_over && txn.origin() == Origin::Own) {
            return Ok(Start::Refused);
        }
        let state = match old.filter(|old| old.phase != Phase::Ended) {
            None => Self { master, may_replace, ..Self::default() },
            Some(old) if is_same && old.phase != Phase::Stopped => {
                // A running stream needs no snapshot, and REPLACE must not lie in wait for one.
                let may_replace = may_replace && old.phase != Phase::Streaming;
                let is_in_doubt = old.phase == Phase::Connecting;
                let cluster = old.cluster.map(|cluster| Cluster { is_in_doubt, ..cluster });
                let state = Self { master, may_replace, cluster, ..old };
                return state.save(txn).map(|()| Start::Already);
            }
            // A replica that has taken the old master's place can go on from the same position.
            Some(old) => {
                let needs_full_sync = old.needs_full_sync || old.phase == Phase::Stopped;
                let position = old.position;
                let cluster = old.cluster.map(|cluster| Cluster { is_in_doubt: true, ..cluster });
                Self { master, may_replace, position, needs_full_sync, cluster, ..Self::default() }
            }
        };
        state.save(txn).map(|()| Start::Started)
    }

    /// Why a snapshot of `replication_id` with this many keys and libraries must not replace the data, if
    /// so.
    ///
    /// A master that restarts without its data has a new history, and only the few keys that
    /// clients have written since. So have its other replicas, one of which a Sentinel may promote.
    /// The copy here is then the only one.
    pub fn objection(
        &self,
        txn: &mut Txn,
        replication_id: &str,
        (keys, libraries): (u64, u64),
    ) -> Result<Option<String>> {
        if self.may_replace || self.position.replication_id == replication_id {
            return Ok(None);
        }
        let held = keyspace::total_keys(txn)?;
        Ok(if holds_own_data(txn)? {
            Some("its snapshot would discard what was written here".into())
        } else if keys.saturating_mul(2) < held {
            Some(format!("it has a new history and {keys} keys, where this copy has {held}"))
        } else if held == 0 && libraries == 0 && !SystemTable::LIBRARIES.open(txn)?.is_empty() {
            Some("it has a new history and none of this copy's functions".into())
        } else {
            None
        })
    }

    /// Ends replication, and forgets the password.
    pub fn end(txn: &mut Txn) -> Result<()> {
        let Some(Self { master: Master { host, port, .. }, cluster, .. }) = Self::current(txn)?
        else {
            return Ok(());
        };
        cluster.map(|cluster| cluster.discard(txn)).transpose()?;
        let master = Master { host, port, ..Master::default() };
        Self { master, phase: Phase::Ended, ..Self::default() }.save(txn)
    }

    /// Sets the phase, the offset and the like from those of a cluster's shards.
    pub fn sum_up_shards(&mut self) {
        let Some(cluster) = &self.cluster else { return };
        let shards = cluster.members();
        let is_streaming = |shard: &Shard| shard.phase == Phase::Streaming;
        self.phase = if shards.clone().any(|shard| shard.phase == Phase::Syncing) {
            Phase::Syncing
        } else if shards.clone().all(is_streaming) && cluster.error.is_empty() {
            Phase::Streaming
        } else {
            Phase::Connecting
        };
        self.may_replace &= self.phase != Phase::Streaming;
        self.position.offset =
            shards.clone().map(|shard| shard.position.offset).fold(0, u64::saturating_add);
        self.heard_at = shards.clone().map(|shard| shard.heard_at).min().unwrap_or(0);
        self.read_bytes = shards.clone().map(|shard| shard.read_bytes).sum();
        self.error = match shards.clone().find(|shard| !shard.error.is_empty()) {
            Some(Shard { host, port, error, .. }) => format!("{host}:{port}: {error}"),
            None => cluster.error.clone(),
        };
    }

    pub fn leads_to(&self, master: &Master) -> bool {
        self.master.host.eq_ignore_ascii_case(&master.host) && self.master.port == master.port
    }

    /// A front end that has died leaves its phase behind, but not a recent time.
    pub fn is_up(&self, now_ms: u64, timeout_ms: u64) -> bool {
        self.phase == Phase::Streaming && now_ms <= self.heard_at.saturating_add(timeout_ms)
    }

    /// The latest state, even if it has ended.
    pub fn last(txn: &mut Txn) -> Result<Option<Self>> {
        let Some(record) = txn.records.get(layout::REPLICATION)? else { return Ok(None) };
        let reader = &mut Reader(&record);
        let mut state = Self {
            phase: Phase::decode(reader.byte()?)?,
            master: Master {
                host: reader.text()?,
                port: u16::from_be_bytes(reader.array()?),
                user: reader.text()?,
                password: match reader.text()? {
                    clear if clear.is_empty() => Password::None,
                    clear => Password::Clear(clear),
                },
            },
            fencing_token: reader.number()?,
            position: Position {
                replication_id: reader.text()?,
                offset: reader.number()?,
                db: reader.small_number()?,
            },
            heard_at: reader.number()?,
            read_bytes: reader.number()?,
            total_bytes: reader.number()?,
            error: reader.text()?,
            may_replace: false,
            needs_full_sync: false,
            cluster: None,
        };
        // A record of Rutile 0.1 ends here.
        if !reader.is_empty() {
            state.may_replace = reader.byte()? != 0;
            state.needs_full_sync = reader.byte()? != 0;
            if let sealed @ [_, ..] = reader.sized()? {
                state.master.password = Password::Sealed(sealed.into());
            }
        }
        if !reader.is_empty() {
            state.cluster = Some(Cluster::decode(reader)?);
        }
        Ok(Some(state))
    }

    pub fn save(&self, txn: &mut Txn) -> Result<()> {
        let Self { master, position, .. } = self;
        let (clear, sealed): (&[u8], &[u8]) = match &master.password {
            Password::None => (&[], &[]),
            Password::Sealed(sealed) => (&[], sealed),
            Password::Clear(clear) => (clear.as_bytes(), &[]),
        };
        let mut out = vec![self.phase as u8];
        out.sized(master.host.as_bytes());
        out.raw(&master.port.to_be_bytes());
        out.sized(master.user.as_bytes());
        out.sized(clear);
        out.number(self.fencing_token);
        out.sized(position.replication_id.as_bytes());
        [position.offset, position.db.into(), self.heard_at, self.read_bytes, self.total_bytes]
            .into_iter()
            .for_each(|number| out.number(number));
        out.sized(self.error.as_bytes());
        out.byte(self.may_replace.into());
        out.byte(self.needs_full_sync.into());
        out.sized(sealed);
        if let Some(cluster) = &self.cluster {
            cluster.encode(&mut out);
        }
        let flags = (self.phase != Phase::Ended, self.phase == Phase::Stopped);
        if (txn.catalog().is_following, txn.catalog().is_stopped) != flags {
            let catalog = txn.edit_catalog()?;
            (catalog.is_following, catalog.is_stopped) = flags;
        }
        if !position.replication_id.is_empty() {
            txn.set_origin(Origin::Copy)?;
        }
        txn.records.put(layout::REPLICATION.into(), out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::Bench;

    /// The databases in `tests/formats` have never followed a master.
    #[test]
    fn a_stored_state_is_read() {
        let record = b"\x02\x04host\x18\xeb\x03ann\x02pw\x07\x02id\xac\x02\x03\x09\x05\x06\x04oops";
        let state = Bench::new().run(|txn| {
            txn.records.put(b"L"[..].into(), record.to_vec())?;
            Ok(ReplicationState::last(txn)?.unwrap())
        });
        let ReplicationState { master: Master { host, port, user, password }, position, .. } =
            &state;
        assert_eq!((&**host, *port, &**user), ("host", 6379, "ann"));
        assert!(*password == Password::Clear("pw".into()));
        assert_eq!((&*position.replication_id, position.offset, position.db), ("id", 300, 3));
        assert_eq!((state.phase, state.fencing_token, state.heard_at), (Phase::Streaming, 7, 9));
        assert_eq!((state.read_bytes, state.total_bytes, &*state.error), (5, 6, "oops"));
    }
}
