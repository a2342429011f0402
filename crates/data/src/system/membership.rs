//! The front ends that share a store, each under a lease that it keeps renewing.
//!
//! Correctness does not depend on the membership. It gives each front end a node id, and so
//! counters records of its own, chooses one to run the background jobs, and tells each how to reach
//! the others.

use bytes::Bytes;
use rutile_kv::{Key, Store, WriteBatch};
use rutile_txn::retry::{self, Failure};
use rutile_txn::{Error, Result};

use crate::encoding::codec::{Put, Reader};
use crate::encoding::format::FORMAT_VERSION;
use crate::encoding::layout;

/// How long a front end counts as alive after it last renewed its lease, by the store's clock.
pub const LEASE_MS: u64 = 8_000;
/// Every node id that has been used adds counters records, which DBSIZE reads and FLUSHDB writes.
pub const MAX_NODES: u32 = 1024;

/// One run of a front end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Random. Whoever knows it has read the store, which is what the others must prove to connect.
    pub secret: [u8; 32],
    /// Where the others reach it, as `host:port`.
    pub address: String,
}

#[derive(Clone, Debug)]
pub struct FrontEndLease {
    pub node_id: u32,
    pub identity: Identity,
    joined_at: u64,
    expires_at: u64,
}

/// The live front ends, as one of them saw it.
#[derive(Clone, Debug)]
pub struct Membership {
    pub own: FrontEndLease,
    pub others: Vec<FrontEndLease>,
}

impl Membership {
    /// The longest-standing member runs the background jobs.
    pub fn runs_jobs(&self) -> bool {
        let rank = |member: &FrontEndLease| (member.joined_at, member.node_id);
        self.others.iter().all(|other| rank(&self.own) < rank(other))
    }

    /// Renews the lease, or takes the lowest free node id if there is no live lease to renew.
    pub fn renew(store: &dyn Store, identity: &Identity) -> Result<Self> {
        update(store, |mut others, now| {
            let own = others.extract_if(.., |member| member.identity == *identity).next();
            let free = || {
                (0..MAX_NODES).find(|node_id| others.iter().all(|other| other.node_id != *node_id))
            };
            let (node_id, joined_at) = match own {
                Some(own) => (own.node_id, own.joined_at),
                None => (free().ok_or_else(|| failure("there are too many front ends"))?, now),
            };
            let own = FrontEndLease {
                node_id,
                identity: identity.clone(),
                joined_at,
                expires_at: now + LEASE_MS,
            };
            Ok((Some((layout::front_end(node_id), Some(own.encode()))), Self { own, others }))
        })
    }

    /// Gives the node id up at once.
    pub fn leave(store: &dyn Store, identity: &Identity) -> Result<()> {
        update(store, |members, _| {
            let own = members.iter().find(|member| member.identity == *identity);
            Ok((own.map(|own| (layout::front_end(own.node_id), None)), ()))
        })
    }
}

type Write = (Key, Option<Bytes>);

/// Commits the write that `decide` chooses, given the live members and the time. Front ends that
/// start together go for the same node id, and the losers decide again.
fn update<T>(
    store: &dyn Store,
    decide: impl Fn(Vec<FrontEndLease>, u64) -> Result<(Option<Write>, T)>,
) -> Result<T> {
    let outcome = retry::transact(store, |snapshot| {
        let end = layout::end_of(layout::FRONT_ENDS);
        let records = snapshot.scan(layout::FRONT_ENDS, &end, MAX_NODES as usize)?;
        let members = records.iter().filter_map(|record| FrontEndLease::decode(record).transpose());
        let mut members = members.collect::<Result<Vec<_>>>()?;
        members.retain(|member| member.expires_at >= snapshot.now_ms());
        let (write, value) = decide(members, snapshot.now_ms())?;
        Ok((write.map(|write| WriteBatch { writes: vec![write], ..WriteBatch::default() }), value))
    });
    outcome.map_err(Failure::into_error)
}

fn failure(cause: &str) -> Error {
    rutile_kv::Error::Failed(cause.into()).into()
}

impl FrontEndLease {
    fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        out.number(self.joined_at);
        out.number(self.expires_at);
        out.raw(&self.identity.secret);
        out.sized(self.identity.address.as_bytes());
        out.number(FORMAT_VERSION);
        out.into()
    }

    /// `None` for a front end of another format. It can serve nothing, and must be given no job.
    fn decode((key, value): &rutile_kv::Record) -> Result<Option<Self>> {
        let (node_id, mut reader) =
            (Reader(&key[layout::FRONT_ENDS.len()..]).small_number()?, Reader(value));
        let (joined_at, expires_at, secret) = (reader.number()?, reader.number()?, reader.array()?);
        let address = String::from_utf8_lossy(reader.sized()?).into_owned();
        let member =
            Self { node_id, identity: Identity { secret, address }, joined_at, expires_at };
        Ok((reader.number().ok() == Some(FORMAT_VERSION)).then_some(member))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The databases in `tests/formats` have no front end that is running.
    #[test]
    fn a_stored_member_is_read_unless_it_is_of_another_format() {
        let decode = |format: &[u8]| {
            let value = [&b"\x05\xac\x02"[..], &[9; 32], b"\x03a:1", format].concat();
            FrontEndLease::decode(&(Key::from_slice(b"R\x07"), value.into())).unwrap()
        };
        assert!(decode(b"").is_none() && decode(b"\x03").is_none());
        let member = decode(b"\x02").unwrap();
        assert_eq!((member.node_id, member.joined_at, member.expires_at), (7, 5, 300));
        assert_eq!(member.identity, Identity { secret: [9; 32], address: "a:1".into() });
    }
}
