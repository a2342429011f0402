//! What the fuzzer runs. Each target panics if an input makes Rutile panic or break a rule.
//!
//! `fuzz/run` drives them with libFuzzer. The test suite runs their seeds, mutations of those, and
//! the inputs in `fuzz/findings`.

mod database;
mod plain;
mod stored;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Good inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: &[Target] = &[
    Target { name: "resp", run: plain::resp, seeds: plain::resp_seeds },
    Target { name: "rdb", run: stored::rdb, seeds: stored::rdb_seeds },
    Target { name: "config", run: plain::config, seeds: plain::config_seeds },
    Target { name: "glob", run: plain::glob, seeds: plain::glob_seeds },
    Target { name: "json_path", run: stored::json_path, seeds: stored::json_path_seeds },
    Target { name: "log", run: plain::log, seeds: plain::log_seeds },
    Target { name: "hyperloglog", run: stored::hyperloglog, seeds: stored::hyperloglog_seeds },
    Target { name: "codecs", run: stored::codecs, seeds: stored::codecs_seeds },
    Target { name: "records", run: stored::records, seeds: stored::records_seeds },
    Target { name: "commands", run: stored::commands, seeds: stored::commands_seeds },
];

fn owned(seeds: &[&[u8]]) -> Vec<Vec<u8>> {
    seeds.iter().map(|seed| seed.to_vec()).collect()
}
