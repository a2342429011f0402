//! The front ends that share a store, each under a lease that it keeps renewing.
//!
//! Correctness does not depend on the membership. It gives each front end a node id, and so
//! counters records of its own, chooses one to run the background jobs, and tells each how to reach
//! the others.

use bytes::Bytes;
use rutile_kv::{Key, Snapshot, Store, WriteBatch};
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

/// What Cluster and Sentinel clients are told of a front end. A port that it lacks is 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Endpoint {
    pub id: String,
    pub ip: String,
    pub hostname: String,
    pub port: u16,
    pub tls_port: u16,
    pub bus_port: u16,
    pub is_cluster: bool,
    /// Empty unless it serves Sentinel clients.
    pub sentinel_name: String,
}

#[derive(Clone, Debug)]
pub struct FrontEndLease {
    pub node_id: u32,
    pub identity: Identity,
    pub endpoint: Option<Endpoint>,
    pub joined_at: u64,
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
    pub fn renew(
        store: &dyn Store,
        identity: &Identity,
        endpoint: Option<&Endpoint>,
    ) -> Result<Self> {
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
                endpoint: endpoint.cloned(),
                joined_at,
                expires_at: now + LEASE_MS,
            };
            Ok((Some((layout::front_end(node_id), Some(own.encode()))), Self { own, others }))
        })
    }

    /// Removes another member's endpoint, and leaves its lease alone. If it is alive after all, its
    /// next renewal puts the endpoint back.
    pub fn withdraw_endpoint(store: &dyn Store, identity: &Identity) -> Result<()> {
        update(store, |members, _| {
            let listed =
                members.into_iter().find(|it| it.identity == *identity && it.endpoint.is_some());
            let unlisted = listed.map(|member| FrontEndLease { endpoint: None, ..member });
            Ok((unlisted.map(|it| (layout::front_end(it.node_id), Some(it.encode()))), ()))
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
    /// Whether the front end that joined at this time still has this node id.
    pub(crate) fn is_live(snapshot: &dyn Snapshot, node_id: u32, joined_at: u64) -> Result<bool> {
        let key = layout::front_end(node_id);
        let Some(value) = snapshot.get(&key)? else { return Ok(false) };
        let lease = Self::decode(&(key, value))?;
        Ok(lease.is_some_and(|it| it.joined_at == joined_at && it.expires_at >= snapshot.now_ms()))
    }

    fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        out.number(self.joined_at);
        out.number(self.expires_at);
        out.raw(&self.identity.secret);
        out.sized(self.identity.address.as_bytes());
        out.number(FORMAT_VERSION);
        self.endpoint.iter().for_each(|endpoint| endpoint.encode(&mut out));
        out.into()
    }

    /// `None` for a front end of another format. It can serve nothing, and must be given no job.
    fn decode((key, value): &rutile_kv::Record) -> Result<Option<Self>> {
        let (node_id, mut reader) =
            (Reader(&key[layout::FRONT_ENDS.len()..]).small_number()?, Reader(value));
        let (joined_at, expires_at, secret) = (reader.number()?, reader.number()?, reader.array()?);
        let address = reader.text()?;
        if reader.number().ok() != Some(FORMAT_VERSION) {
            return Ok(None);
        }
        let endpoint = (!reader.is_empty()).then(|| Endpoint::decode(&mut reader)).transpose()?;
        let identity = Identity { secret, address };
        Ok(Some(Self { node_id, identity, endpoint, joined_at, expires_at }))
    }
}

impl Endpoint {
    fn encode(&self, out: &mut Vec<u8>) {
        for text in [&self.id, &self.ip, &self.hostname, &self.sentinel_name] {
            out.sized(text.as_bytes());
        }
        for port in [self.port, self.tls_port, self.bus_port] {
            out.raw(&port.to_be_bytes());
        }
        out.byte(self.is_cluster.into());
    }

    fn decode(reader: &mut Reader) -> Result<Self> {
        let mut text = || reader.text();
        let (id, ip, hostname, sentinel_name) = (text()?, text()?, text()?, text()?);
        let mut port = || reader.array().map(u16::from_be_bytes);
        let (port, tls_port, bus_port) = (port()?, port()?, port()?);
        let is_cluster = reader.byte()? != 0;
        Ok(Self { id, ip, hostname, port, tls_port, bus_port, is_cluster, sentinel_name })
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
        assert_eq!(member.endpoint, None);

        let listed = decode(b"\x02\x01i\x02::\x01h\x01s\x01\x00\x00\x02\x00\x03\x01").unwrap();
        let [id, ip, hostname, sentinel_name] = ["i", "::", "h", "s"].map(String::from);
        let (port, tls_port, bus_port, is_cluster) = (256, 2, 3, true);
        let endpoint =
            Endpoint { id, ip, hostname, port, tls_port, bus_port, is_cluster, sentinel_name };
        assert_eq!(listed.endpoint, Some(endpoint));
    }
}
