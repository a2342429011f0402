//! When passes run, and how they stop and go on. The clock is moved, and nothing sleeps.

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::{Info, Test, fill_sets, filling, size};
use crate::support::backend::Deployment;
use crate::support::client::{Client, words};

pub const TESTS: &[Test] = &[
    ("a_window_alone_gives_one_pass_a_day", |database| {
        runs_at(
            database,
            "zset-auto-del-cron 02-04",
            &[(1, NO), (2, YES), (3, NO), (4, NO), (27, YES)],
        )
    }),
    ("a_window_wraps_midnight", |database| {
        let hours = [(21, NO), (23, YES), (25, NO), (46, YES), (74, NO), (97, YES)];
        runs_at(database, "zset-auto-del-cron 22-02", &hours)
    }),
    ("an_interval_alone_runs_at_any_hour", |database| {
        runs_at(
            database,
            "zset-auto-del-interval 5",
            &[(0, YES), (4, NO), (5, YES), (9, NO), (13, YES)],
        )
    }),
    ("a_window_and_an_interval_must_both_hold", |database| {
        let hours = [(0, NO), (2, YES), (26, NO), (40, NO), (50, YES)];
        runs_at(database, "zset-auto-del-cron 02-04 zset-auto-del-interval 30", &hours)
    }),
    ("without_a_schedule_no_pass_runs", |database| {
        runs_at(database, "zset-auto-del-interval 0", &[(0, NO), (100, NO)])
    }),
    ("a_pass_waits_for_its_window_and_for_a_manual_one", a_scheduled_pass_waits),
    ("a_stopped_pass_goes_on_from_its_cursor", a_stopped_pass_goes_on),
];

const YES: bool = true;
const NO: bool = false;
const HOUR: Duration = Duration::from_secs(3600);
/// In the last database, which is empty.
const IDLE_CURSOR: u64 = 15 << 32;
const SETS: i64 = 300;

fn go_to_midnight(database: &dyn Deployment) -> Result<()> {
    let now = Timestamp::from_millisecond(database.now_ms() as i64)?;
    database.advance_clock(HOUR * (24 - TimeZone::system().to_datetime(now).hour() as u32));
    Ok(())
}

/// Checks whether a pass takes 597 members to 99 at each of these hours after a midnight.
fn runs_at(database: &dyn Deployment, schedule: &str, hours: &[(u32, bool)]) -> Result<()> {
    let (mut client, mut other) = (database.connect(0)?, database.connect(1)?);
    go_to_midnight(database)?;
    let mut now = 0;
    for &(hour, runs) in hours {
        client.call(filling("feed", 597))?;
        database.advance_clock(HOUR * (hour - now));
        now = hour;
        other.run(&format!("CONFIG SET zset-auto-del-threshold 100 {schedule}"))?;
        if runs {
            let second = database.now_ms() as i64 / 1000;
            Info::when(&mut client, "a pass", |info| info.number("last_finish_time") == second)?
                .expect_totals([1, 1, 498])?;
        } else {
            // The job looks at the schedule before it runs a manual pass.
            client.run(&format!("ZSETAUTODEL {IDLE_CURSOR} 0"))?;
            Info::when_idle(&mut client)?;
        }
        let size = size(&mut client, "feed")?;
        ensure!(size == if runs { 99 } else { 597 }, "{size} members at hour {hour}");
        // Or the next hour's pass could come before its set is filled.
        other.run("CONFIG UNSET zset-auto-del-threshold")?;
    }
    Ok(())
}

fn sets_trimmed(client: &mut Client) -> Result<i64> {
    let sizes: Vec<_> = (0..SETS).map(|n| words(&format!("ZCARD set:{n}"))).collect();
    let sizes = client.transaction(&sizes)?;
    Ok(sizes.items()?.iter().filter(|size| size.integer().ok() == Some(4)).count() as i64)
}

fn a_scheduled_pass_waits(database: &dyn Deployment) -> Result<()> {
    let (mut client, mut other) = (database.connect(0)?, database.connect(1)?);
    go_to_midnight(database)?;
    fill_sets(&mut client, SETS, 10)?;
    client.run("CONFIG SET zset-auto-del-cron-speed-factor 1000 zset-auto-del-scan-round-num 7")?;
    client.run("CONFIG SET zset-auto-del-threshold 5 zset-auto-del-cron 00-01")?;
    Info::when(&mut other, "a first trim", |info| info.number("current_del_keys_num") > 0)?;
    other.run("ZSETAUTODELOFF")?;
    ensure!(Info::read(&mut client)?.task() == "CRON_TASK");

    // It gives way in the middle of a rest, and comes back.
    other.run(&format!("ZSETAUTODEL {IDLE_CURSOR} 0"))?;
    let info =
        Info::when(&mut client, "the manual pass", |info| info.number("last_finish_time") > 0)?;
    ensure!(info.task() == "CRON_TASK" && info.number("current_del_keys_num") > 0, "{info:?}");

    database.advance_clock(HOUR);
    other.run("CONFIG SET zset-auto-del-cron-speed-factor 0")?;
    other.run(&format!("ZSETAUTODEL {IDLE_CURSOR} 0"))?;
    ensure!(Info::when_idle(&mut client)?.number("current_cursor") > 0);
    ensure!(sets_trimmed(&mut client)? < SETS, "the pass went on outside its window");

    database.advance_clock(23 * HOUR);
    let info = Info::when_idle(&mut client)?;
    info.expect_totals([SETS, SETS, 6 * SETS])?;
    ensure!(info.number("last_spend_time") == 24 * 3600 && sets_trimmed(&mut client)? == SETS);
    Ok(())
}

fn a_stopped_pass_goes_on(database: &dyn Deployment) -> Result<()> {
    let (mut client, mut other) = (database.connect(0)?, database.connect(1)?);
    fill_sets(&mut client, SETS, 10)?;
    client.run("CONFIG SET zset-auto-del-threshold 5")?;
    other.run("ZSETAUTODEL 0 1000")?;
    let info =
        Info::when(&mut client, "a first trim", |info| info.number("current_del_keys_num") > 0)?;
    ensure!(info.task() == "MANUAL_TASK" && client.call(words("ZSETAUTODEL 0 0"))?.is_error());

    client.run("ZSETAUTODELOFF")?;
    let (info, before) = (Info::read(&mut other)?, sets_trimmed(&mut other)?);
    ensure!(info.task() == "NO_TASK" && info.number("last_finish_time") == 0, "{info:?}");
    ensure!((1..SETS).contains(&before), "{before} sets were trimmed");

    other.run(&format!("ZSETAUTODEL {} 0", info.number("current_cursor")))?;
    let rest = SETS - before;
    Info::when_idle(&mut client)?.expect_totals([rest, rest, 6 * rest])?;
    ensure!(sets_trimmed(&mut client)? == SETS);
    Ok(())
}
