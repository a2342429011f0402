//! HOTKEYS with front ends that come and go. `transcripts/server/hot_keys.txt` has the rest.

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use rutiledb::Clock;

use crate::support::client::{Client, words};
use crate::support::reply::Reply;
use crate::support::tikv::Cluster;
use crate::support::{trial, wait_for};

pub fn trials() -> Vec<Trial> {
    vec![trial("hot_keys::a_front_end_that_joins_is_counted", a_front_end_that_joins_is_counted)]
}

fn a_front_end_that_joins_is_counted() -> Result<()> {
    let cluster = Cluster::any()?;
    let first = cluster.front_end(&Clock::system(), &[])?;
    let mut early = Client::connect(first.address())?;
    early.run("HOTKEYS START METRICS 1 NET COUNT 1")?;
    let second = cluster.front_end(&Clock::system(), &[])?;
    let mut late = Client::connect(second.address())?;
    wait_for("the session", || {
        Ok((late.info_in("hotkeys", "hotkeys-tracking-active")? == 1).then_some(()))
    })?;

    // On each front end another key is the hottest, and far more are used than are remembered.
    for (client, own) in [(&mut early, "hot:1"), (&mut late, "hot:2")] {
        client.pipeline(&Vec::from_iter((0..3000).map(|n| words(&format!("GET cold:{n}")))))?;
        client.pipeline(&vec![words(&format!("GET {own}")); 30])?;
        client.transaction(&vec![words("GET share"); 20])?;
    }
    let report = late.run("HOTKEYS GET")?.items()?[0].pairs()?;
    let (_, hottest) = report.last().context("the report is empty")?;
    // A request has 24 bytes, and an empty reply counts as 8.
    ensure!(hottest.items()? == [Reply::bulk("share"), Reply::Integer(40 * 32)], "{hottest}");
    Ok(())
}
