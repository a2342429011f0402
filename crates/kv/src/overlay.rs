//! Reads a range through writes that have not reached it yet.

use bytes::Bytes;

use crate::{Key, Record};

/// Merges `newer` writes and deletions into `stored` records. Both are in key order.
pub fn overlay<'a, E>(
    stored: impl Iterator<Item = Result<Record, E>>,
    newer: impl Iterator<Item = (&'a Key, &'a Option<Bytes>)>,
) -> impl Iterator<Item = Result<Record, E>> {
    let (mut stored, mut newer) = (stored.peekable(), newer.peekable());
    std::iter::from_fn(move || {
        loop {
            let write = newer.next_if(|(key, _)| match stored.peek() {
                Some(Ok((next, _))) => *key <= next,
                Some(Err(_)) => false,
                None => true,
            });
            let Some((key, value)) = write else { return stored.next() };
            stored.next_if(|record| record.as_ref().is_ok_and(|(replaced, _)| replaced == key));
            if let Some(value) = value {
                return Some(Ok((key.clone(), value.clone())));
            }
        }
    })
}
