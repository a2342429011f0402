//! The checker must find each anomaly in a history made for it, and each bug planted in a server.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use rutiledb::Server;
use tempfile::TempDir;

use super::checker::{Kind, check};
use super::history::Op::{self, Append, Read};
use super::history::Outcome::{self, Aborted, Committed, Unknown};
use super::history::Transaction;
use super::lists;
use super::workload::{self, Workload};
use crate::support::planted::{self, Bug};
use crate::support::tikv::Cluster;
use crate::support::{trial, wait_for};

pub fn trials() -> Vec<Trial> {
    let planted =
        |(name, bug, kinds)| trial(format!("isolation::finds::{name}"), move || finds(bug, kinds));
    let bugs: [(_, _, &[Kind]); 5] = [
        ("no_read_locks", Bug::NoReadLocks, &[Kind::Cycle]),
        ("phantoms", Bug::Phantoms, &[Kind::Duplicate]),
        ("a_reply_before_the_commit", Bug::ReplyBeforeCommit, &[Kind::RealTimeCycle]),
        ("a_blind_retry", Bug::BlindRetry, &[Kind::Duplicate]),
        ("a_stale_catalog", Bug::StaleCatalog, &[Kind::BadRead, Kind::Cycle, Kind::RealTimeCycle]),
    ];
    bugs.map(planted)
        .into_iter()
        .chain([trial("isolation::finds::each_anomaly", each_anomaly)])
        .collect()
}

fn finds(bug: Bug, kinds: &[Kind]) -> Result<()> {
    let mut seeds = 1..;
    wait_for(&format!("a history that shows one of {kinds:?}"), || {
        let (folder, mut workload) = (TempDir::new()?, Workload::new(seeds.next().unwrap_or(0)));
        if bug == Bug::NoReadLocks {
            // What reads or swaps a whole database conflicts with everything, which hides this bug.
            (workload.database_chance, workload.swap_interval) = (0.0, u64::MAX);
        }
        let latency = Duration::from_millis(1);
        let cluster = Cluster::simulated(tikv_sim::Config { latency, ..Default::default() })?;
        let start = |options: &[&str]| planted::start(bug, &[options, &lists::OPTIONS].concat());
        // One server keeps conflicting groups apart, so only two can show a missing lock.
        let servers = match bug {
            Bug::NoReadLocks | Bug::Phantoms => {
                vec![start(&cluster.options())?, start(&cluster.options())?]
            }
            _ => {
                // A commit that is put off skips the check for conflicts, so writers must not overlap.
                let dir = folder.path().to_str().context("not UTF-8")?;
                vec![start(&["--dir", dir, "--workers", "1"])?]
            }
        };
        let addresses = || servers.iter().map(Server::address).collect();
        let history = workload.run(&addresses, || workload.advance(500))?;
        // This waits for a commit that has been put off.
        crate::support::client::Client::connect(servers[0].address())?.run("DEL nothing")?;
        let found = check(&history, &workload::finals(servers[0].address(), &history)?);
        Ok(found.err().filter(|anomaly| kinds.contains(&anomaly.kind)).map(drop))
    })
}

fn each_anomaly() -> Result<()> {
    type Case = (Option<Kind>, Vec<(Outcome, Vec<Op>)>, [Vec<u64>; 2]);
    let both = || vec![Append(0, 1), Append(1, 2)];
    let cases: [Case; 11] = [
        (
            None,
            vec![
                (Unknown, both()),
                (Aborted, vec![Append(0, 3)]),
                (Committed, vec![Read(0, vec![])]),
            ],
            [vec![1], vec![2]],
        ),
        (Some(Kind::Duplicate), vec![(Committed, both())], [vec![1, 1], vec![2]]),
        (Some(Kind::Aborted), vec![(Aborted, both())], [vec![1], vec![2]]),
        (Some(Kind::Lost), vec![(Committed, both())], [vec![], vec![]]),
        (Some(Kind::Torn), vec![(Unknown, both())], [vec![1], vec![]]),
        (
            Some(Kind::BadRead),
            vec![(Unknown, both()), (Committed, vec![Read(0, vec![1])])],
            [vec![], vec![]],
        ),
        (
            Some(Kind::BadRead),
            vec![(Committed, vec![Append(0, 1), Read(0, vec![])])],
            [vec![1], vec![]],
        ),
        // Write cycle, read skew, write skew, stale read.
        (
            Some(Kind::Cycle),
            vec![(Unknown, both()), (Unknown, vec![Append(0, 3), Append(1, 4)])],
            [vec![1, 3], vec![4, 2]],
        ),
        (
            Some(Kind::Cycle),
            vec![(Unknown, both()), (Committed, vec![Read(0, vec![1]), Read(1, vec![])])],
            [vec![1], vec![2]],
        ),
        (
            Some(Kind::Cycle),
            vec![
                (Committed, vec![Read(0, vec![]), Append(1, 2)]),
                (Committed, vec![Read(1, vec![]), Append(0, 1)]),
            ],
            [vec![1], vec![2]],
        ),
        (
            Some(Kind::RealTimeCycle),
            vec![(Committed, both()), (Committed, vec![]), (Committed, vec![Read(0, vec![])])],
            [vec![1], vec![2]],
        ),
    ];
    let start = Instant::now();
    for (number, (expected, steps, lists)) in cases.into_iter().enumerate() {
        let in_turn = steps.into_iter().zip(0..).map(|((outcome, ops), n)| {
            let [began, ended] =
                [2 * n, 2 * n + 1].map(|seconds| start + Duration::from_secs(seconds));
            Transaction { ops, outcome, began, ended }
        });
        let found = check(&Vec::from_iter(in_turn), &HashMap::from_iter((0..).zip(lists))).err();
        ensure!(found.as_ref().map(|it| it.kind) == expected, "case {number} gave {found:?}");
    }
    Ok(())
}
