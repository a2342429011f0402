//! Chooses how many of a batch's requests run next, and where.

use super::attempt::Budget;
use super::batch::ClientBatch;
use crate::scripting::history::{Forecast, History};
use crate::{Handler, Invocation, Request};

/// The guess at an ordinary command's work, in microseconds.
const COMMAND_COST: u64 = 4;
/// Storing this much of a request takes another microsecond.
const BYTES_PER_COST: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// On the connection's task, with no transaction.
    NoData,
    /// On the connection's task, reading from memory.
    InPlace,
    /// On a worker, in a group with the requests of other connections.
    Shared,
    /// On a worker of its own, since it is slow.
    Alone,
}

pub struct Plan {
    pub route: Route,
    pub writes: bool,
    /// A guess at the work, in microseconds.
    pub cost: u64,
}

impl Request {
    /// A script counts as a read until it has been seen to write.
    pub(super) fn forecast(&self, history: &History) -> Forecast {
        let of = |call: &Invocation| match call.runs_script() {
            true => history.forecast(call),
            false => {
                Forecast { writes: matches!(call.command.handler, Handler::Write(_)), work: 0 }
            }
        };
        self.invocations().iter().map(of).fold(Forecast::default(), |sum, own| Forecast {
            writes: sum.writes || own.writes,
            work: sum.work + own.work + COMMAND_COST,
        })
    }

    /// Reading a whole keyspace would make a writing group conflict with every other.
    fn walks_keyspace(&self) -> bool {
        matches!(self, Self::Call(call)
            if matches!(call.command.handler, Handler::Read(_)) && call.command.keys.is_empty())
    }
}

impl ClientBatch {
    /// With `reads_in_place`, the reads before the first write and after the last are left out of a
    /// writing group. Those between two writes stay, since a commit for each write would cost more.
    pub(super) fn start_plan(&mut self, history: &History, reads_in_place: bool) -> Plan {
        // If one read had to write, as for an expired key, the following ones probably will too.
        let is_forced = self.escalation.write;
        let splits_reads = !is_forced && (reads_in_place || self.escalation.leaves_writers);
        let (mut needs_data, mut writes, mut walks) = (false, is_forced, false);
        let (mut cost, mut most_work) = (0, 0);
        let mut first_trailing_read = None;
        self.span = 0;
        for request in &self.requests {
            let forecast = request.forecast(history);
            let is_slow = forecast.work > Budget::SLOW_WORK;
            let is_barrier = is_slow || request.is_pipeline_barrier();
            walks |= request.walks_keyspace();
            let ends_reads = splits_reads && needs_data && !writes && forecast.writes;
            if self.span > 0 && (is_barrier || ends_reads || walks && (writes || forecast.writes)) {
                break;
            }
            if forecast.writes {
                first_trailing_read = None;
            } else if writes && splits_reads && request.needs_data() {
                first_trailing_read.get_or_insert(self.span);
            }
            needs_data |= request.needs_data();
            writes |= forecast.writes;
            cost += forecast.work + (request.bytes() / BYTES_PER_COST) as u64;
            most_work = most_work.max(forecast.work);
            self.span += 1;
            self.escalation.alone |= is_slow;
            if self.escalation.alone || is_barrier {
                break;
            }
        }
        self.span = first_trailing_read.unwrap_or(self.span);
        self.begin_attempts();
        let route = if self.escalation.alone {
            Route::Alone
        } else if !writes && !needs_data {
            Route::NoData
        } else if !writes && !self.escalation.leaves_writers && most_work <= Budget::IN_PLACE_WORK {
            Route::InPlace
        } else {
            Route::Shared
        };
        Plan { route, writes, cost }
    }
}
