//! Choosing which keys of a sample to evict.

use bytes::{Buf, BufMut, Bytes};
use rand::seq::SliceRandom;
use rutile_commands::limit::{Heat, Order};
use rutile_data::KeyId;
use rutile_data::keyspace::eviction::Candidate;

use crate::cluster::requests::{self, IfDisconnected, SEND_HEAT};
use crate::state::State;

/// The keys that go first, until they add up to `goal` bytes or are one in `samples` of all.
pub async fn choose(
    state: &State,
    sample: Vec<Candidate>,
    order: Order,
    samples: u64,
    goal: u64,
) -> Vec<Candidate> {
    let ranks: Vec<u64> = match order {
        Order::Random => sample.iter().map(|_| rand::random()).collect(),
        Order::SoonestToExpire => {
            sample.iter().map(|key| key.expires_at.unwrap_or(u64::MAX)).collect()
        }
        _ => heat_of(state, &sample).await.into_iter().map(|heat| heat.rank(order)).collect(),
    };
    let most = sample.len().div_ceil(samples as usize);
    let mut ranked: Vec<_> = ranks.into_iter().zip(sample).collect();
    // Keys of equal rank, such as all that the access table lacks, must not go in the store's order. That
    // would leave stretches with only hot keys, of which a later sample has to evict some.
    ranked.shuffle(&mut rand::rng());
    ranked.sort_unstable_by_key(|(rank, _)| *rank);
    let mut freed = 0;
    let is_needed = |key: &Candidate| {
        freed += key.bytes;
        freed - key.bytes < goal
    };
    ranked.into_iter().map(|(_, key)| key).take(most).take_while(is_needed).collect()
}

/// What all front ends together know of the keys' use.
async fn heat_of(state: &State, sample: &[Candidate]) -> Vec<Heat> {
    let now_ms = state.clock.now_ms();
    let mut all: Vec<_> =
        sample.iter().map(|key| state.shared.limit.heat(key.id, now_ms)).collect();
    let ids = sample.iter().flat_map(|key| key.id.0.to_be_bytes()).collect();
    // A slow front end is waited for, since a key that only its clients use would otherwise seem cold.
    let answers = requests::ask_all(state, vec![SEND_HEAT, ids], IfDisconnected::Skip).await;
    for mut answer in answers.into_iter().flatten() {
        let theirs = std::iter::from_fn(|| {
            Some(Heat { idle_ms: answer.try_get_u64().ok()?, frequency: answer.try_get_u8().ok()? })
        });
        all.iter_mut().zip(theirs).for_each(|(own, theirs)| *own = own.merge(theirs));
    }
    all
}

/// Answers another front end: for each id of 8 bytes, 8 bytes of idle milliseconds and 1 of frequency.
pub fn describe_heat(state: &State, ids: &Bytes) -> Vec<u8> {
    let (now_ms, mut answer) = (state.clock.now_ms(), Vec::new());
    for id in ids.as_chunks().0 {
        let heat = state.shared.limit.heat(KeyId(u64::from_be_bytes(*id)), now_ms);
        answer.put_u64(heat.idle_ms);
        answer.put_u8(heat.frequency);
    }
    answer
}
