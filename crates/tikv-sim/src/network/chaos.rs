//! Random faults, drawn from the seed as calls arrive.
//!
//! Faults strike where the traffic is: a split falls on a key of the call that drew it, just before
//! that call is served. An idle cluster is left alone, and every outage ends by itself.

use std::time::Duration;

use bytes::Bytes;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::call::{Call, Verdict};
use super::gate::Gate;
use crate::config::Faults;
use crate::controls::Controls;
use crate::world::Health;

/// With this many regions, a random split becomes a merge, so that a long run stays the same size.
const MAX_RANDOM_REGIONS: usize = 256;

pub struct Chaos {
    pub faults: Faults,
    rng: SmallRng,
    struck: u64,
}

impl Chaos {
    pub fn new(seed: u64, faults: Faults) -> Self {
        Self { faults, rng: SmallRng::seed_from_u64(seed), struck: 0 }
    }

    /// Disturbs the cluster and decides the call's fate. Also returns the number of faults.
    pub fn strike(&mut self, controls: &Controls, call: &Call) -> (Verdict, u64) {
        self.struck = 0;
        match call.store {
            Some(store) => self.disturb_store(controls, store, &call.keys),
            None => self.disturb_pd(controls),
        }
        (self.verdict(controls, call), self.struck)
    }

    fn draw(&mut self, rate: f64) -> bool {
        let hit = rate > 0.0 && self.rng.random::<f64>() < rate;
        self.struck += u64::from(hit);
        hit
    }

    fn draw_key<'a>(&mut self, rate: f64, keys: &'a [Bytes]) -> Option<&'a Bytes> {
        if !keys.is_empty() && self.draw(rate) { keys.choose(&mut self.rng) } else { None }
    }

    fn delay(&mut self) -> Duration {
        self.faults.max_delay.mul_f64(self.rng.random())
    }

    fn disturb_store(&mut self, controls: &Controls, store: u64, keys: &[Bytes]) {
        if let Some(key) = self.draw_key(self.faults.split, keys) {
            if controls.region_count() < MAX_RANDOM_REGIONS {
                controls.split_at(key);
            } else {
                controls.merge_at(key);
            }
        }
        if let Some(key) = self.draw_key(self.faults.leader_move, keys) {
            controls.move_leader(key);
        }
        if controls.world.stores.iter().all(|store| store.health() == Health::Up)
            && self.draw(self.faults.store_death)
        {
            controls.kill_store(store);
            controls.after(self.faults.outage, move |controls| controls.revive_store(store));
        }
    }

    fn disturb_pd(&mut self, controls: &Controls) {
        if controls.world.pd.iter().all(|member| member.health() == Health::Up)
            && self.draw(self.faults.pd_outage)
        {
            controls.set_pd(if self.rng.random() { Health::Down } else { Health::Frozen });
            controls.after(self.faults.outage, |controls| controls.set_pd(Health::Up));
        }
    }

    fn verdict(&mut self, controls: &Controls, call: &Call) -> Verdict {
        if self.draw(self.faults.lost_request) {
            Verdict::DropRequest
        } else if self.draw(self.faults.lost_reply) {
            Verdict::DropReply
        } else if call.store.is_some() && self.draw(self.faults.busy) {
            if self.rng.random() { Verdict::busy() } else { Verdict::TimeOut }
        } else if self.draw(self.faults.duplicate) {
            let gate = Gate::new();
            let verdict = Verdict::Duplicate(gate.clone());
            controls.after(self.delay(), move |_| gate.open());
            verdict
        } else if self.draw(self.faults.delay) {
            let delay = self.delay();
            if self.rng.random() { Verdict::Delay(delay) } else { Verdict::DelayReply(delay) }
        } else {
            Verdict::Pass
        }
    }
}
