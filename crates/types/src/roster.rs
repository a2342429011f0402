//! The front ends that share a store, each under a lease that it keeps renewing.
//!
//! Nothing that is correct depends on the roster. It gives each front end a seat, and so slots of
//! its own, chooses one to run the background jobs, and tells each how to reach the others.

use bytes::Bytes;
use rutile_store::{Batch, CommitError, Key, Store};

use crate::codec::{Put, Reader};
use crate::{Error, Result, layout};

/// How long a front end counts as alive after it last renewed its lease, by the store's clock.
pub const LEASE_MS: u64 = 8_000;
/// Every seat that has been used adds slots, which DBSIZE reads and FLUSHDB writes.
pub const MAX_SEATS: u32 = 1024;
/// Front ends that start together go for the same seat, and one of them gets it each time.
const MAX_ATTEMPTS: usize = 100;

/// One run of a front end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Random. Whoever knows it has read the store, which is what the others must prove to connect.
    pub secret: [u8; 32],
    /// Where the others reach it, as `host:port`.
    pub address: String,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub seat: u32,
    pub identity: Identity,
    joined_at: u64,
    expires_at: u64,
}

/// The live front ends, as one of them saw it.
#[derive(Clone, Debug)]
pub struct Roster {
    pub own: Member,
    pub others: Vec<Member>,
}

impl Roster {
    /// The longest-standing member runs the background jobs.
    pub fn runs_jobs(&self) -> bool {
        let rank = |member: &Member| (member.joined_at, member.seat);
        self.others.iter().all(|other| rank(&self.own) < rank(other))
    }

    /// Renews the lease, or takes the lowest free seat if there is no live lease to renew.
    pub fn renew(store: &dyn Store, identity: &Identity) -> Result<Self> {
        retry(store, |mut others, now| {
            let own = others.extract_if(.., |member| member.identity == *identity).next();
            let free =
                || (0..MAX_SEATS).find(|seat| others.iter().all(|other| other.seat != *seat));
            let (seat, joined_at) = match own {
                Some(own) => (own.seat, own.joined_at),
                None => (free().ok_or_else(|| failure("there are too many front ends"))?, now),
            };
            let own =
                Member { seat, identity: identity.clone(), joined_at, expires_at: now + LEASE_MS };
            Ok((Some((layout::seat(seat), Some(own.encode()))), Self { own, others }))
        })
    }

    /// Gives the seat up at once.
    pub fn leave(store: &dyn Store, identity: &Identity) -> Result<()> {
        retry(store, |members, _| {
            let own = members.iter().find(|member| member.identity == *identity);
            Ok((own.map(|own| (layout::seat(own.seat), None)), ()))
        })
    }
}

type Write = (Key, Option<Bytes>);

/// Commits the write that `decide` chooses, given the live members and the time.
fn retry<T>(
    store: &dyn Store,
    decide: impl Fn(Vec<Member>, u64) -> Result<(Option<Write>, T)>,
) -> Result<T> {
    for _ in 0..MAX_ATTEMPTS {
        let transaction = store.begin(&[])?;
        let records =
            transaction.scan(layout::SEATS, &layout::end_of(layout::SEATS), MAX_SEATS as usize)?;
        let mut members = records.iter().map(Member::decode).collect::<Result<Vec<_>>>()?;
        members.retain(|member| member.expires_at >= transaction.now_ms());
        let (write, value) = decide(members, transaction.now_ms())?;
        match transaction.commit(Batch { writes: Vec::from_iter(write), ..Batch::default() }) {
            Ok(()) => return Ok(value),
            Err(CommitError::Conflict) => {}
            Err(error) => return Err(failure(&error.to_string())),
        }
    }
    Err(failure("the roster of front ends keeps changing"))
}

fn failure(cause: &str) -> Error {
    rutile_store::Error::Failed(cause.into()).into()
}

impl Member {
    fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        out.number(self.joined_at);
        out.number(self.expires_at);
        out.raw(&self.identity.secret);
        out.sized(self.identity.address.as_bytes());
        out.into()
    }

    fn decode((key, value): &rutile_store::Record) -> Result<Self> {
        let (seat, mut reader) =
            (Reader(&key[layout::SEATS.len()..]).small_number()?, Reader(value));
        let (joined_at, expires_at, secret) = (reader.number()?, reader.number()?, reader.array()?);
        let address = String::from_utf8_lossy(reader.sized()?).into_owned();
        Ok(Self { seat, identity: Identity { secret, address }, joined_at, expires_at })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The databases in `tests/formats` have no front end that is running.
    #[test]
    fn a_seat_in_format_1_is_read() {
        let value = [&b"\x05\xac\x02"[..], &[9; 32], b"\x03a:1"].concat();
        let member = Member::decode(&(Key::from_slice(b"R\x07"), value.into())).unwrap();
        assert_eq!((member.seat, member.joined_at, member.expires_at), (7, 5, 300));
        assert_eq!(member.identity, Identity { secret: [9; 32], address: "a:1".into() });
    }
}
