//! What a session of HOTKEYS is to count and what it has found, as front ends exchange them.

use std::collections::HashMap;
use std::ops::AddAssign;

use bytes::{Buf, BufMut, Bytes};
use rutile_data::Slot;

use super::heaviest::top;

/// The arguments of HOTKEYS START.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// Random. It tells this session from others.
    pub id: u64,
    pub start_ms: u64,
    pub end_ms: Option<u64>,
    pub by_time: bool,
    pub by_bytes: bool,
    /// How many keys are listed.
    pub count: u64,
    /// One command in this many is counted for its keys.
    pub sample_ratio: u64,
    /// In order. With none, all are selected.
    pub slots: Vec<Slot>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub nanos: u64,
    pub bytes: u64,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.nanos += other.nanos;
        self.bytes += other.bytes;
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub plan: Plan,
    pub is_active: bool,
    pub duration_ms: u64,
    /// CPU time in user mode and in the kernel.
    pub process_ms: [u64; 2],
    /// Of all commands, of those with a key in the selected slots, and of the sample of those.
    pub all: Cost,
    pub selected: Cost,
    pub sampled: Cost,
    /// The bytes that have been put down to keys.
    pub key_bytes: u64,
    /// In nanoseconds.
    pub by_time: Vec<(Bytes, u64)>,
    pub by_bytes: Vec<(Bytes, u64)>,
}

impl Plan {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let Self { id, start_ms, end_ms, by_time, by_bytes, count, sample_ratio, slots } = self;
        let [by_time, by_bytes] = [*by_time, *by_bytes].map(u64::from);
        let (end_ms, slot_count) = (end_ms.unwrap_or(0), slots.len() as u64);
        for number in [*id, *start_ms, end_ms, by_time, by_bytes, *count, *sample_ratio, slot_count]
        {
            out.put_u64(number);
        }
        slots.iter().for_each(|slot| out.put_u16(*slot));
    }

    pub(super) fn decode(input: &mut Bytes) -> Option<Self> {
        let [id, start_ms, end_ms, by_time, by_bytes, count, sample_ratio, slot_count] =
            numbers(input)?;
        Some(Self {
            id,
            start_ms,
            end_ms: Some(end_ms).filter(|end_ms| *end_ms != 0),
            by_time: by_time != 0,
            by_bytes: by_bytes != 0,
            count,
            sample_ratio: sample_ratio.max(1),
            slots: (0..slot_count).map(|_| input.try_get_u16().ok()).collect::<Option<_>>()?,
        })
    }
}

impl Report {
    /// The sum of the reports on the latest session.
    pub fn merge(reports: &[Self]) -> Option<Self> {
        let plan = reports.iter().max_by_key(|it| (it.is_active, it.plan.start_ms))?.plan.clone();
        let parts = || reports.iter().filter(|report| report.plan.id == plan.id);
        let hottest = |list: fn(&Self) -> &[(Bytes, u64)]| {
            let mut sums = HashMap::<Bytes, u64>::new();
            for (name, weight) in parts().flat_map(list) {
                *sums.entry(name.clone()).or_default() += weight;
            }
            top(sums, plan.count as usize)
        };
        let mut sum = Self {
            plan: plan.clone(),
            by_time: hottest(|report| &report.by_time),
            by_bytes: hottest(|report| &report.by_bytes),
            ..Self::default()
        };
        for part in parts() {
            sum.is_active |= part.is_active;
            sum.duration_ms = sum.duration_ms.max(part.duration_ms);
            sum.process_ms = [0, 1].map(|kind| sum.process_ms[kind] + part.process_ms[kind]);
            sum.all += part.all;
            sum.selected += part.selected;
            sum.sampled += part.sampled;
            sum.key_bytes += part.key_bytes;
        }
        Some(sum)
    }

    /// The answer of a front end that has this report, or none.
    pub(super) fn encode(report: Option<&Self>) -> Vec<u8> {
        let mut out = vec![u8::from(report.is_some())];
        let Some(report) = report else { return out };
        report.plan.encode(&mut out);
        let [user_ms, system_ms] = report.process_ms;
        for number in
            [report.is_active.into(), report.duration_ms, user_ms, system_ms, report.key_bytes]
        {
            out.put_u64(number);
        }
        for cost in [report.all, report.selected, report.sampled] {
            out.put_u64(cost.nanos);
            out.put_u64(cost.bytes);
        }
        for list in [&report.by_time, &report.by_bytes] {
            out.put_u64(list.len() as u64);
            for (name, weight) in list {
                out.put_u64(*weight);
                out.put_u64(name.len() as u64);
                out.put_slice(name);
            }
        }
        out
    }

    /// `None` if the answer is malformed, and `Some(None)` if its front end has no session.
    pub fn decode(mut answer: Bytes) -> Option<Option<Self>> {
        let input = &mut answer;
        if input.try_get_u8().ok()? == 0 {
            return Some(None);
        }
        let plan = Plan::decode(input)?;
        let [is_active, duration_ms, user_ms, system_ms, key_bytes] = numbers(input)?;
        let mut cost = || numbers(input).map(|[nanos, bytes]| Cost { nanos, bytes });
        let (all, selected, sampled) = (cost()?, cost()?, cost()?);
        Some(Some(Self {
            plan,
            is_active: is_active != 0,
            duration_ms,
            process_ms: [user_ms, system_ms],
            all,
            selected,
            sampled,
            key_bytes,
            by_time: weighted_names(input)?,
            by_bytes: weighted_names(input)?,
        }))
    }
}

fn numbers<const N: usize>(input: &mut Bytes) -> Option<[u64; N]> {
    (input.len() >= N * size_of::<u64>()).then(|| [(); N].map(|()| input.get_u64()))
}

fn weighted_names(input: &mut Bytes) -> Option<Vec<(Bytes, u64)>> {
    let [count] = numbers(input)?;
    let entry = |_| {
        let [weight, len] = numbers(input)?;
        (len <= input.len() as u64).then(|| (input.split_to(len as usize), weight))
    };
    (0..count).map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_comes_back_whole_and_a_short_one_is_refused() {
        let cost = |nanos| Cost { nanos, bytes: nanos + 1 };
        let plan = Plan {
            id: 1,
            start_ms: 2,
            end_ms: Some(3),
            by_time: true,
            by_bytes: false,
            count: 4,
            sample_ratio: 5,
            slots: vec![6, 7],
        };
        let report = Report {
            plan,
            is_active: true,
            duration_ms: 8,
            process_ms: [9, 10],
            all: cost(11),
            selected: cost(13),
            sampled: cost(15),
            key_bytes: 17,
            by_time: vec![("a".into(), 18)],
            by_bytes: vec![("bc".into(), 19), ("d".into(), 20)],
        };
        let answer = Bytes::from(Report::encode(Some(&report)));
        assert!((0..answer.len()).all(|end| Report::decode(answer.slice(..end)).is_none()));
        assert_eq!(Report::decode(answer), Some(Some(report)));
    }
}
