//! Tells Cluster clients that a front end has joined.
//!
//! Most clients read the slot map again only after a broken connection or a MOVED. A join breaks no
//! connection, and every front end serves every key. So such a client would keep its old map for
//! ever, and its SCAN would miss the newcomer's share.
//!
//! A client that knows nothing of clusters must never get MOVED. So it goes only to a connection
//! whose keys prove that it routes by an old map, and only for the newcomer's slots.

use std::sync::Arc;

use rutile_commands::Request;
use rutile_data::{Slot, slot_of};
use rutile_resp::Reply;

use super::{Node, SlotMap, Viewpoint};
use crate::config::topology::EndpointType;
use crate::state::State;

/// The most that the chance may be, at one join, of taking a connection that has no map for one that
/// has an old one.
const MAX_CHANCE: f64 = 1e-9;

/// What one connection's keys have shown so far.
#[derive(Default)]
pub struct Redirector {
    /// The map by which the client may be routing. It is `None` where no front end can join the map.
    known: Option<Arc<SlotMap>>,
    /// The slots that it has sent here since it last did what that map rules out, modulo 128.
    slots: u128,
}

impl Redirector {
    /// For a connection that has just opened.
    pub fn new(state: &State) -> Self {
        let is_on = state.on_tikv && state.is_cluster();
        Self { known: is_on.then(|| state.topology.slot_map()), slots: 0 }
    }

    /// The request, or MOVED in its place.
    pub fn check(&mut self, request: Request, state: &State, client: u64) -> Request {
        if self.known.is_none() {
            return request;
        }
        let Some(key) = request.invocations().iter().find_map(|call| call.keys().next()) else {
            return request;
        };
        let (slot, current) = (slot_of(key), state.topology.slot_map());
        let Some(master) = self.observe(slot, &current) else { return request };
        let options = state.config.read().topology.clone();
        if !options.redirects {
            return request;
        }
        let host = match options.endpoint_type {
            EndpointType::Ip => &master.endpoint.ip,
            EndpointType::Hostname if master.endpoint.hostname.is_empty() => "?",
            EndpointType::Hostname => &master.endpoint.hostname,
            EndpointType::Unknown => "",
        };
        let port = master.port(Viewpoint::of(state, client).uses_tls);
        let moved = Reply::Error(format!("MOVED {slot} {host}:{port}").into());
        match request {
            Request::Exec(_) => Request::Abandon(moved),
            _ => Request::Reply(moved),
        }
    }

    /// Takes note of a request for this slot, and returns the node to send the client to, if any.
    fn observe<'a>(&mut self, slot: Slot, current: &'a Arc<SlotMap>) -> Option<&'a Node> {
        let known = self.known.as_ref()?;
        // A client may send the keys of a front end that has gone anywhere. But it does not send us
        // those of another that is still there.
        let is_survivor = |node: &&Node| known.own() != Some(node) && current.has(node);
        if known.master(slot).filter(is_survivor).is_some() {
            *self = Self { known: Some(current.clone()), slots: 0 };
            return None;
        }
        self.slots |= 1 << (slot % 128);
        let master = current.master(slot).filter(|_| !current.is_own_slot(slot))?;
        if known.has(master) {
            return None;
        }
        let survivors = known.nodes().iter().filter(is_survivor).count();
        // Without any, as after this front end has been alone, no key can prove anything.
        if survivors == 0 {
            *self = Self { known: Some(current.clone()), slots: 0 };
            return None;
        }
        let chance_for_each = 1.0 - survivors as f64 / known.nodes().len() as f64;
        (chance_for_each.powi(self.slots.count_ones() as i32) <= MAX_CHANCE).then_some(master)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::node;
    use super::*;

    /// The map of the front end on port 2.
    fn map(ports: &[u16]) -> Arc<SlotMap> {
        let nodes: Vec<_> = ports.iter().map(|port| node(*port, 0)).collect();
        Arc::new(SlotMap::new(&nodes, Some(&node(2, 0))))
    }

    fn opened_under(ports: &[u16]) -> Redirector {
        Redirector { known: Some(map(ports)), slots: 0 }
    }

    fn redirects(own: &mut Redirector, ports: &[u16], slots: impl Iterator<Item = Slot>) -> usize {
        let current = map(ports);
        slots.filter(|slot| own.observe(*slot, &current).is_some()).count()
    }

    #[test]
    fn only_a_proven_old_map_is_corrected() {
        let mut stale = opened_under(&[1, 2]);
        assert_eq!(redirects(&mut stale, &[1, 2, 3], [16_000; 100].into_iter()), 0);
        assert_eq!(redirects(&mut stale, &[1, 2, 3], 16_000..16_029), 0);
        assert_eq!(redirects(&mut stale, &[1, 2, 3], 16_029..16_039), 10);
        assert_eq!(redirects(&mut stale, &[1, 2, 3], 9000..9100), 0);

        let mut plain = opened_under(&[1, 2]);
        assert_eq!(redirects(&mut plain, &[1, 2, 3], (0..1).chain(16_000..16_300)), 0);
        assert_eq!(redirects(&mut opened_under(&[2]), &[2, 3], 16_000..16_300), 0);
        assert_eq!(redirects(&mut opened_under(&[1, 2]), &[2, 3], 16_000..16_300), 0);
    }

    #[test]
    fn a_death_redirects_nobody_but_a_replacement_does() {
        let mut client = opened_under(&[1, 2, 3]);
        assert_eq!(redirects(&mut client, &[1, 2], (5500..5600).chain(16_000..16_100)), 0);
        assert_eq!(redirects(&mut client, &[1, 2, 4], 16_000..16_100), 100);
    }
}
