//! What the database knows of the Redis that it follows.
//!
//! The position in the master's stream is committed with the commands that lead up to it, so no
//! command is applied twice, whichever front end goes on. Whether the database follows at all is
//! also in the catalog, where every transaction sees it and no writer can miss its change.

use crate::codec::{Put, Reader};
use crate::{Db, Error, Result, Txn, layout};

/// Redis's default for `repl-timeout`. A master sends a ping every 10 seconds.
pub const SILENCE_MS: u64 = 60_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Connecting = 0,
    /// Loading the master's snapshot.
    Syncing = 1,
    Streaming = 2,
    /// Something could not be applied. The data stays read-only until someone decides.
    Stopped = 3,
    /// Cut over. The record stays, so that an old config file cannot start the following again.
    Ended = 4,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Master {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
}

/// A place in a master's stream of commands, between two units.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Position {
    /// The master's replication id. It is empty until a snapshot has been loaded.
    pub history: String,
    pub offset: u64,
    /// The one that the stream has selected.
    pub db: Db,
}

#[derive(Clone, Default)]
pub struct Link {
    pub master: Master,
    pub phase: Phase,
    /// Chosen by the connection that may apply commands. Any other finds it changed, and gives up.
    pub owner: u64,
    pub position: Position,
    pub heard_at: u64,
    /// Of the snapshot. The total is zero if the master has not said.
    pub read_bytes: u64,
    pub total_bytes: u64,
    /// Why it is not streaming, if something went wrong.
    pub error: String,
}

impl Link {
    /// The link, unless the database does not follow. That costs no read.
    pub fn current(txn: &mut Txn) -> Result<Option<Self>> {
        if txn.catalog().is_following { Self::last(txn) } else { Ok(None) }
    }

    /// Starts to follow `master`, and returns false if that was so already.
    pub fn start(txn: &mut Txn, master: Master) -> Result<bool> {
        let old = Self::current(txn)?.filter(|old| old.phase != Phase::Stopped);
        let is_same = old.as_ref().is_some_and(|old| old.leads_to(&master));
        // A replica that has taken the old master's place can go on from the same position.
        let link = match old {
            Some(old) if is_same => Self { master, ..old },
            old => Self { master, position: old.unwrap_or_default().position, ..Self::default() },
        };
        link.save(txn).map(|()| !is_same)
    }

    /// Cuts over, and forgets the password.
    pub fn end(txn: &mut Txn) -> Result<()> {
        let Some(Self { master: Master { host, port, .. }, .. }) = Self::current(txn)? else {
            return Ok(());
        };
        let master = Master { host, port, ..Master::default() };
        Self { master, phase: Phase::Ended, ..Self::default() }.save(txn)
    }

    pub fn leads_to(&self, master: &Master) -> bool {
        self.master.host.eq_ignore_ascii_case(&master.host) && self.master.port == master.port
    }

    /// A front end that has died leaves its phase behind, but not a recent time.
    pub fn is_up(&self, now_ms: u64) -> bool {
        self.phase == Phase::Streaming && now_ms <= self.heard_at + SILENCE_MS
    }

    /// The latest link, even if it has ended.
    pub fn last(txn: &mut Txn) -> Result<Option<Self>> {
        let Some(record) = txn.records.get(layout::LINK)? else { return Ok(None) };
        let reader = &mut Reader(&record);
        let text =
            |reader: &mut Reader| Result::Ok(String::from_utf8_lossy(reader.sized()?).into_owned());
        let phases =
            [Phase::Connecting, Phase::Syncing, Phase::Streaming, Phase::Stopped, Phase::Ended];
        let phase = phases.get(usize::from(reader.byte()?));
        Ok(Some(Self {
            phase: *phase.ok_or(Error::Corrupt("the link to the master has an unknown phase"))?,
            master: Master {
                host: text(reader)?,
                port: u16::from_be_bytes(reader.array()?),
                user: text(reader)?,
                password: text(reader)?,
            },
            owner: reader.number()?,
            position: Position {
                history: text(reader)?,
                offset: reader.number()?,
                db: reader.small_number()?,
            },
            heard_at: reader.number()?,
            read_bytes: reader.number()?,
            total_bytes: reader.number()?,
            error: text(reader)?,
        }))
    }

    pub fn save(&self, txn: &mut Txn) -> Result<()> {
        let Self { master, position, .. } = self;
        let mut out = vec![self.phase as u8];
        out.sized(master.host.as_bytes());
        out.raw(&master.port.to_be_bytes());
        out.sized(master.user.as_bytes());
        out.sized(master.password.as_bytes());
        out.number(self.owner);
        out.sized(position.history.as_bytes());
        [position.offset, position.db.into(), self.heard_at, self.read_bytes, self.total_bytes]
            .into_iter()
            .for_each(|number| out.number(number));
        out.sized(self.error.as_bytes());
        let is_following = self.phase != Phase::Ended;
        if txn.catalog().is_following != is_following {
            txn.edit_catalog()?.is_following = is_following;
        }
        txn.records.put(layout::LINK.into(), out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::Bench;

    /// The databases in `tests/formats` have never followed a master.
    #[test]
    fn a_link_in_format_1_is_read() {
        let record = b"\x02\x04host\x18\xeb\x03ann\x02pw\x07\x02id\xac\x02\x03\x09\x05\x06\x04oops";
        let link = Bench::new().run(|txn| {
            txn.records.put(b"L"[..].into(), record.to_vec())?;
            Ok(Link::last(txn)?.unwrap())
        });
        let Link { master: Master { host, port, user, password }, position, .. } = &link;
        assert_eq!((&**host, *port, &**user, &**password), ("host", 6379, "ann", "pw"));
        assert_eq!((&*position.history, position.offset, position.db), ("id", 300, 3));
        assert_eq!((link.phase, link.owner, link.heard_at), (Phase::Streaming, 7, 9));
        assert_eq!((link.read_bytes, link.total_bytes, &*link.error), (5, 6, "oops"));
    }
}
