//! Slices waiting for lanes, and which of them make up the next group.
//!
//! A slice waits while a running group holds one of its keys, or an earlier slice that is itself
//! waiting wants one, so that nothing starves. But one that waits for a slow unit lets quick ones
//! pass, or that unit would hold up keys that it does not use. A connection has one slice in flight, so the limit
//! on connections bounds the queue.

use std::collections::VecDeque;
use std::time::Instant;

use foldhash::HashSet;
use parking_lot::{Condvar, Mutex};
use rutile_types::KeyId;
use tokio::sync::oneshot;

use crate::serving::Dealings;
use crate::slice::Slice;

/// A group takes no further slice once it has this many units.
const MAX_GROUP_UNITS: usize = 4096;

struct Waiting {
    slice: Box<Slice>,
    keys: Vec<KeyId>,
    sender: oneshot::Sender<Box<Slice>>,
}

struct Running {
    keys: HashSet<KeyId>,
    /// It may take long, so it does not count as one of the shared groups.
    apart: bool,
    is_slow: bool,
}

#[derive(Default)]
pub struct Group {
    /// The lowest that was free, which keeps the number of slots in use small.
    pub lane: usize,
    pub alone: bool,
    /// It runs on a socket's thread, which must not wait for another transaction.
    pub is_shortcut: bool,
    #[allow(clippy::vec_box, reason = "slices are boxed to cross channels cheaply")]
    pub slices: Vec<Box<Slice>>,
    pub dealings: Dealings,
    /// When the commit that succeeded began.
    pub committed_from: Option<Instant>,
    senders: Vec<oneshot::Sender<Box<Slice>>>,
    units: usize,
}

impl Group {
    /// Returns the slice's keys.
    fn admit(&mut self, waiting: Waiting) -> Vec<KeyId> {
        self.units += waiting.slice.span;
        self.alone = waiting.slice.escalation.alone;
        self.slices.push(waiting.slice);
        self.senders.push(waiting.sender);
        waiting.keys
    }

    fn has_room_for(&self, slice: &Slice) -> bool {
        self.slices.is_empty()
            || (!slice.escalation.alone && !self.alone && self.units < MAX_GROUP_UNITS)
    }

    /// Hands the slices back to their connections.
    pub fn release(self) {
        self.dealings.deliver();
        for (slice, sender) in self.slices.into_iter().zip(self.senders) {
            // The receiver is gone only if the server is stopping.
            let _ = sender.send(slice);
        }
    }
}

struct State {
    waiting: VecDeque<Waiting>,
    lanes: Vec<Option<Running>>,
    max_shared: usize,
    /// A connection is gathering the next shared group, which lanes therefore leave alone.
    is_gathering: bool,
    closed: bool,
}

pub struct Queue {
    state: Mutex<State>,
    wake: Condvar,
}

impl Queue {
    /// Of `lanes`, `max_shared` run shared groups and the others run slow units.
    pub fn new(lanes: usize, max_shared: usize) -> Self {
        let lanes = std::iter::repeat_with(|| None).take(lanes).collect();
        let state = State {
            waiting: VecDeque::new(),
            lanes,
            max_shared,
            is_gathering: false,
            closed: false,
        };
        Self { state: Mutex::new(state), wake: Condvar::new() }
    }

    pub async fn submit(&self, slice: Box<Slice>, keys: Vec<KeyId>) -> Box<Slice> {
        self.join(slice, keys, false).0.await
    }

    /// Puts a slice in the queue, and gives what brings it back. A caller that `may_gather` is
    /// handed the next shared group, unless another has it or a unit is running apart.
    pub fn join(
        &self,
        mut slice: Box<Slice>,
        keys: Vec<KeyId>,
        may_gather: bool,
    ) -> (impl Future<Output = Box<Slice>> + use<>, Option<Gathering<'_>>) {
        slice.waiting_since.get_or_insert_with(Instant::now);
        let ((sender, receiver), alone) = (oneshot::channel(), slice.escalation.alone);
        let mut state = self.state.lock();
        let gathers = may_gather && !alone && !state.is_gathering && !state.is_any_apart();
        state.is_gathering |= gathers;
        state.waiting.push_back(Waiting { slice, keys, sender });
        let has_room = state.has_room(alone);
        drop(state);
        if has_room {
            self.wake.notify_one();
        }
        let returned = async {
            receiver.await.unwrap_or_else(|_lane_panicked| {
                let mut lost = Box::<Slice>::default();
                lost.hang_up();
                lost
            })
        };
        (returned, gathers.then(|| Gathering { queue: self, lane: None }))
    }

    /// Frees the lane of the caller's last group, and waits for its next. `None` once closed.
    pub fn next(&self, finished: Option<usize>) -> Option<Group> {
        let mut state = self.state.lock();
        if let Some(lane) = finished {
            state.lanes[lane] = None;
        }
        loop {
            if let Some(group) = state.form_group() {
                if state.has_work_for_a_lane() {
                    self.wake.notify_one();
                }
                return Some(group);
            }
            if state.closed {
                return None;
            }
            self.wake.wait(&mut state);
        }
    }

    /// A group that has to run again takes in the slices that wait only for its keys. Front ends
    /// that take turns at a hot key thus make the most of each turn.
    pub fn top_up(&self, group: &mut Group) {
        let State { waiting, lanes, .. } = &mut *self.state.lock();
        let Some(own) = &lanes[group.lane] else { return };
        let mut wanted_earlier = HashSet::default();
        for next in std::mem::take(waiting) {
            let is_ours = |key| own.keys.contains(key) && !wanted_earlier.contains(key);
            let fits = group.has_room_for(&next.slice) && !next.keys.is_empty();
            if fits && next.keys.iter().all(is_ours) {
                group.admit(next);
            } else {
                wanted_earlier.extend(next.keys.iter().copied());
                waiting.push_back(next);
            }
        }
    }

    /// A running group is about to wait for `keys`, so another shared group may start meanwhile.
    pub fn step_aside(&self, lane: usize, keys: impl Iterator<Item = KeyId>) {
        if let Some(running) = &mut self.state.lock().lanes[lane] {
            running.keys.extend(keys);
            running.apart = true;
        }
        self.wake.notify_one();
    }

    /// The keys of the slow units that are running.
    pub fn slowly_held(&self) -> HashSet<KeyId> {
        let state = self.state.lock();
        let slow = state.lanes.iter().flatten().filter(|running| running.is_slow);
        slow.flat_map(|running| &running.keys).copied().collect()
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.wake.notify_all();
    }
}

/// The right to run the next shared group. Dropping it leaves what is waiting to the lanes.
pub struct Gathering<'a> {
    queue: &'a Queue,
    lane: Option<usize>,
}

impl Gathering<'_> {
    /// The slices that have gathered.
    pub fn len(&self) -> usize {
        self.queue.state.lock().waiting.len()
    }

    /// The group, unless running it could mean waiting for a lane. It keeps its keys until `self` goes.
    pub fn take(&mut self) -> Option<Group> {
        let mut state = self.queue.state.lock();
        if state.lanes.iter().any(Option::is_some)
            || state.waiting.iter().any(|waiting| waiting.slice.escalation.alone)
        {
            return None;
        }
        state.is_gathering = false;
        let group = state.form_group();
        self.lane = group.as_ref().map(|group| group.lane);
        group
    }
}

impl Drop for Gathering<'_> {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        match self.lane {
            Some(lane) => state.lanes[lane] = None,
            None => state.is_gathering = false,
        }
        if state.has_work_for_a_lane() {
            self.queue.wake.notify_one();
        }
    }
}

impl Slice {
    /// A job has a lane to itself too, but is brief.
    fn is_slow(&self) -> bool {
        self.escalation.alone && self.job.is_none()
    }
}

impl State {
    fn has_room(&self, apart: bool) -> bool {
        let limit = if apart { self.lanes.len() - self.max_shared } else { self.max_shared };
        (apart || !self.is_gathering)
            && self.lanes.iter().flatten().filter(|running| running.apart == apart).count() < limit
    }

    fn has_work_for_a_lane(&self) -> bool {
        let room = [self.has_room(false), self.has_room(true)];
        self.waiting.iter().any(|waiting| room[usize::from(waiting.slice.escalation.alone)])
    }

    fn is_any_apart(&self) -> bool {
        self.lanes.iter().flatten().any(|running| running.apart)
    }

    fn form_group(&mut self) -> Option<Group> {
        let lane = self.lanes.iter().position(Option::is_none)?;
        let room = [self.has_room(false), self.has_room(true)];
        // One lane is kept for jobs, which wake blocked clients and expire keys.
        let slow = self.lanes.iter().flatten().filter(|running| running.is_slow).count();
        let has_room_for_slow = room[1] && slow + 1 < self.lanes.len() - self.max_shared;
        let mut group = Group { lane, ..Group::default() };
        let (mut keys, mut wanted_earlier) = (Vec::new(), HashSet::default());
        let mut wanted_by_stalled = HashSet::default();
        for _ in 0..self.waiting.len() {
            let Some(waiting) = self.waiting.pop_front() else { break };
            let alone = waiting.slice.escalation.alone;
            let running = || self.lanes.iter().flatten();
            let is_stalled = running()
                .filter(|running| running.is_slow)
                .any(|slow| waiting.keys.iter().any(|key| slow.keys.contains(key)))
                || (waiting.slice.is_slow()
                    && (!has_room_for_slow
                        || waiting.keys.iter().any(|key| wanted_by_stalled.contains(key))));
            let is_taken = |key| {
                wanted_earlier.contains(key) || running().any(|running| running.keys.contains(key))
            };
            let fits = group.has_room_for(&waiting.slice);
            if is_stalled {
                wanted_by_stalled.extend(waiting.keys.iter().copied());
                self.waiting.push_back(waiting);
            } else if fits && room[usize::from(alone)] && !waiting.keys.iter().any(is_taken) {
                keys.extend(group.admit(waiting));
            } else {
                wanted_earlier.extend(waiting.keys.iter().copied());
                self.waiting.push_back(waiting);
            }
        }
        let (is_slow, keys) = (group.slices.first()?.is_slow(), keys.into_iter().collect());
        self.lanes[lane] = Some(Running { keys, apart: group.alone, is_slow });
        Some(group)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_unit_holds_up_only_its_own_keys() {
        let queue = Queue::new(4, 1);
        let state = &mut *queue.state.lock();
        let mut submit = |keys: &[KeyId], alone| {
            let mut slice = Box::<Slice>::default();
            slice.escalation.alone = alone;
            state.waiting.push_back(Waiting {
                slice,
                keys: keys.into(),
                sender: oneshot::channel().0,
            });
            state.form_group().map(|group| state.lanes[group.lane].as_ref().unwrap().keys.len())
        };
        assert_eq!(submit(&[1], true), Some(1));
        assert_eq!(submit(&[1, 2], false), None);
        // Slow units that passed could take its keys in turn for ever.
        assert_eq!(submit(&[2], true), None);
        assert_eq!(submit(&[2, 3, 4], false), Some(3));
    }

    #[test]
    fn a_group_is_topped_up_without_passing_anyone() {
        let queue = Queue::new(4, 1);
        let join = |keys: &[KeyId]| drop(queue.join(Box::default(), keys.into(), false));
        join(&[1, 2]);
        let mut group = queue.next(None).unwrap();
        for keys in [&[1][..], &[], &[2, 3], &[2], &[1]] {
            join(keys);
        }
        queue.top_up(&mut group);
        let left = Vec::from_iter(queue.state.lock().waiting.iter().map(|left| left.keys.clone()));
        assert_eq!((group.slices.len(), left), (3, vec![vec![], vec![2, 3], vec![2]]));
    }
}
