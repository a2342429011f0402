//! The hook that runs after a commit: events, invalidations, monitors and statistics.
//!
//! What a commit has to announce goes to one thread, in commit order, so that fanning it out never
//! holds up a sync. The group's replies follow on the same thread: by the time a writer has its
//! reply, this front end's subscribers have been sent the news.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rutile_data::{EventClass, Events, Txn};

use super::commit::Group;

pub trait Listener: Send + Sync {
    /// Hears what one batch's commands have done, reads included, once that is final: for writes,
    /// after their commit. It must not block.
    fn on_events(&self, events: &Events);

    /// The keyspace events that transactions are to raise for it.
    fn event_classes(&self, _txn: &mut Txn) -> rutile_data::Result<EventClass> {
        Ok(EventClass::empty())
    }

    /// Whether transactions are to list the keys that they change.
    fn wants_changed_keys(&self) -> bool {
        false
    }

    /// Hears of a commit that may have been applied, or may yet be.
    fn outcome_is_unknown(&self) {}

    /// Hears how long a commit took to become durable.
    fn commit_took(&self, _time: Duration) {}
}

/// What a transaction gathers for the listeners. What nobody wants costs nothing.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub classes: EventClass,
    pub changed_keys: bool,
}

/// Each delivery has a connection or a job waiting for it, which bounds the queue of deliveries.
pub enum Delivery {
    Events(Vec<Events>),
    Replies(Group),
}

pub struct Listeners(pub Vec<Box<dyn Listener>>);

impl Listeners {
    /// The thread ends when the last sender is gone.
    pub fn start_thread(self: &Arc<Self>) -> std::io::Result<mpsc::Sender<Delivery>> {
        let (listeners, (sender, deliveries)) = (Arc::clone(self), mpsc::channel());
        std::thread::Builder::new().name("listeners".into()).spawn(move || {
            for delivery in deliveries {
                // A panic has been logged where it happened, and closes the group's connections.
                let _ = catch_unwind(AssertUnwindSafe(|| listeners.deliver(delivery)));
            }
        })?;
        Ok(sender)
    }

    fn deliver(&self, delivery: Delivery) {
        match delivery {
            Delivery::Events(mut all) => all.iter_mut().for_each(|events| self.report(events)),
            Delivery::Replies(mut group) => {
                group.batches.iter_mut().for_each(|batch| self.report(&mut batch.events));
                group.release();
            }
        }
    }

    pub fn wanted(&self, txn: &mut Txn) -> rutile_data::Result<Wanted> {
        let mut classes = EventClass::empty();
        for listener in &self.0 {
            classes |= listener.event_classes(txn)?;
        }
        Ok(Wanted { classes, changed_keys: self.want_changed_keys() })
    }

    pub fn want_changed_keys(&self) -> bool {
        self.0.iter().any(|listener| listener.wants_changed_keys())
    }

    pub fn report(&self, events: &mut Events) {
        self.0.iter().for_each(|listener| listener.on_events(events));
        events.clear();
    }
}
