//! Who moves the cluster's safe point: Rutile, or another program.
//!
//! PD does not say. So before any namespace proposes a point, it notes that point in a record that
//! all namespaces share. A safe point beyond the record is another program's work.

use std::time::Duration;

use bytes::Bytes;
use rutile_tikv::Timestamp;

use super::{ROUND_INTERVAL, between};

/// No namespace has an empty name, so this is outside them all.
pub const KEY: Bytes = Bytes::from_static(b"Rutile//gc/claim");

/// Another collector counts as gone when it has missed this much. TiDB's runs every ten minutes.
const SILENCE: Duration = Duration::from_secs(30 * 60);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Claim {
    /// How far the safe point is known to have gone, or may go by a round of ours.
    pub point: Timestamp,
    /// When another program was seen to have moved it there.
    pub foreign_at: Option<Timestamp>,
}

impl Claim {
    pub fn ours(point: Timestamp) -> Self {
        Self { point, foreign_at: None }
    }

    /// The claim, after seeing at `now` that the safe point has reached `point`.
    pub fn after_seeing(self, point: Timestamp, now: Timestamp) -> Self {
        if point > self.point { Self { point, foreign_at: Some(now) } } else { self }
    }

    /// Whether collecting could drop versions that another collector would keep.
    ///
    /// One that kept no more than `life_time` is replaced once it falls silent, as happens when
    /// the last namespace of an older release is upgraded. One that kept more may be meant to run
    /// only now and then, so it is never replaced.
    pub fn is_foreign(self, life_time: Duration, now: Timestamp) -> bool {
        self.foreign_at.is_some_and(|seen| {
            // Its round took some time, and so did noticing it.
            let kept_more = between(self.point, seen) > life_time + ROUND_INTERVAL;
            kept_more || between(seen, now) < SILENCE
        })
    }

    pub fn encode(self) -> Bytes {
        [self.point, self.foreign_at.unwrap_or(0)].map(u64::to_be_bytes).concat().into()
    }

    /// A damaged record claims nothing, so whatever has been collected counts as another's work.
    pub fn decode(record: &[u8]) -> Self {
        let ([point, seen, ..], _) = record.as_chunks() else { return Self::default() };
        let foreign_at = Some(u64::from_be_bytes(*seen)).filter(|seen| *seen != 0);
        Self { point: u64::from_be_bytes(*point), foreign_at }
    }
}

#[cfg(test)]
mod tests {
    use rutile_tikv::timestamp::compose;

    use super::*;

    #[test]
    fn a_silent_collector_is_replaced_only_if_it_kept_no_more_than_we_do() {
        let minute = |count: u64| compose(count * 60_000, 0);
        let life_time = Duration::from_secs(600);
        let ours = Claim::ours(minute(100));
        assert_eq!(ours.after_seeing(minute(100), minute(200)), ours);
        for (point, now, is_foreign) in
            [(190, 229, true), (190, 230, false), (185, 230, false), (184, 100_000, true)]
        {
            let claim = ours.after_seeing(minute(point), minute(200));
            assert_eq!(claim.is_foreign(life_time, minute(now)), is_foreign, "{point}, {now}");
        }
    }

    #[test]
    fn a_claim_in_format_1_is_read_and_written() {
        let record = b"\0\0\0\0\0\0\x01\x02\0\0\0\0\0\0\0\x03";
        let claim = Claim { point: 258, foreign_at: Some(3) };
        assert_eq!((Claim::decode(record), &claim.encode()[..]), (claim, &record[..]));
        assert_eq!(Claim::decode(&Claim::ours(7).encode()), Claim::ours(7));
        assert_eq!(Claim::decode(b"short"), Claim::ours(0));
    }
}
