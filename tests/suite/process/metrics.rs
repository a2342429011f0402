//! The metrics port, and the dashboard, alert rules and pages of the manual that name its metrics.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use serde_json::Value;

use super::Rutile;
use super::operations::{connect, exchange};
use crate::safety::site::Site;
use crate::support::backend::Backend;
use crate::support::child::Child;
use crate::support::client::words;
use crate::support::free_port;
use crate::support::{trial, wait_for};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("process::metrics::commands_and_keys_are_counted", commands_and_keys_are_counted),
        trial("process::metrics::a_long_start_is_alive_and_not_ready", alive_while_starting),
        trial("process::metrics::idle_connections_delay_no_check", idle_connections),
        trial("process::metrics::every_metric_that_is_named_exists", every_named_metric_exists),
        trial("process::metrics::all_reports_agree_on_a_latency", all_reports_agree_on_a_latency),
    ]
}

fn get(port: u16, path: &str) -> Result<String> {
    exchange(connect(port)?, &format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"))
}

/// The value of the sample whose name and labels are `series`.
pub fn sample(port: u16, series: &str) -> Result<Option<f64>> {
    let page = get(port, "/metrics")?;
    let value = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    Ok(value.map(str::parse).transpose()?)
}

fn wait_for_sample(port: u16, series: &str, value: f64) -> Result<()> {
    wait_for(series, || Ok((sample(port, series)? == Some(value)).then_some(())))
}

/// A server, and its metrics port.
fn start(site: &Site, options: &str) -> Result<(Rutile, u16)> {
    let port = free_port()?;
    Ok((site.start(&format!("--metrics-port {port} {options}"))?, port))
}

fn commands_and_keys_are_counted() -> Result<()> {
    let site = Site::new(Backend::Embedded)?;
    let (server, port) = start(&site, "")?;
    server.connect()?.pipeline(&["SET a 1", "SET b 2", "LPUSH a x"].map(words))?;
    wait_for_sample(port, "rutile_keys{db=\"0\"}", 2.0)?;
    let page = get(port, "/metrics")?;
    for line in [
        "\nrutile_commands_total{command=\"set\"} 2\n",
        "\nrutile_command_errors_total{command=\"lpush\"} 1\n",
        "\nrutile_command_duration_seconds_bucket{command=\"set\",le=\"+Inf\"} 2\n",
        "\nrutile_commit_conflicts_total 0\n",
        "\nrutile_commit_duration_seconds_count ",
        "\nrutile_commit_duration_seconds_bucket{le=\"0.001024\"} ",
        "\nrutile_group_units_sum 3\n",
        "\nrutile_sweeper_backlog_seconds 0\n",
        "\nrutile_disk_free_bytes ",
        "\nrutile_trim_last_pass_trimmed_sets 0\n",
    ] {
        ensure!(page.contains(line), "no {line:?} in {page}");
    }
    for (path, status) in [("/healthz", 200), ("/readyz", 200), ("/other", 404)] {
        ensure!(get(port, path)?.starts_with(&format!("HTTP/1.1 {status}")), "{path}");
    }
    Ok(())
}

/// The start waits for a PD that never answers.
fn alive_while_starting() -> Result<()> {
    let (site, port) = (Site::new(Backend::Embedded)?, free_port()?);
    let silent = std::net::TcpListener::bind("127.0.0.1:0")?;
    let line = format!("--metrics-port {port} --pd {}", silent.local_addr()?);
    let mut child = Child::spawn(&mut site.command(&line))?;
    child.wait_for_log("serving metrics")?;
    ensure!(get(port, "/healthz")?.ends_with("alive\n"));
    for path in ["/readyz", "/metrics"] {
        let answer = get(port, path)?;
        ensure!(answer.starts_with("HTTP/1.1 503") && answer.ends_with("starting\n"), "{answer}");
    }
    Ok(())
}

/// If the check had to wait until these connections had timed out, 32 at a time, it would count as hung.
fn idle_connections() -> Result<()> {
    const IDLE: usize = 256;
    const MOST_OPEN: usize = 32;
    let site = Site::new(Backend::Embedded)?;
    let (server, port) = start(&site, "")?;
    let sockets = || -> Result<usize> {
        let files = fs::read_dir(format!("/proc/{}/fd", server.child.id()))?;
        let targets = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        Ok(targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count())
    };
    let before = sockets()?;
    let mut idle = Vec::new();
    for beginning in ["", "GET /metrics HTTP/1.1\r\nHo"].repeat(IDLE / 2) {
        let mut stream = connect(port)?;
        stream.write_all(beginning.as_bytes())?;
        idle.push(stream);
    }
    for path in ["/healthz", "/metrics"] {
        ensure!(get(port, path)?.starts_with("HTTP/1.1 200"), "{path}");
    }
    let open = sockets()?.saturating_sub(before);
    ensure!(open <= MOST_OPEN, "{open} connections are open");
    Ok(())
}

/// The words in `text` that start as a metric's name does, and go on.
fn metrics_named_in(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.strip_prefix("rutile_").is_some_and(|rest| !rest.is_empty()))
}

/// The metrics of a server that has data, a backup and a replica.
fn served_metrics(backend: Backend) -> Result<BTreeSet<String>> {
    let (site, replica_site) = (Site::new(backend)?, Site::new(Backend::Embedded)?);
    let (server, port) = start(&site, "--backup-dir backups")?;
    server.connect()?.run("SET key value")?;
    let (replica, replica_port) = start(&replica_site, "")?;
    replica.connect()?.run(&format!("REPLICAOF 127.0.0.1 {}", server.address.port()))?;
    wait_for_sample(replica_port, "rutile_master_link_up", 1.0)?;
    wait_for_sample(port, "rutile_replicas", 1.0)?;
    wait_for_sample(port, "rutile_keys{db=\"0\"}", 1.0)?;
    wait_for_sample(port, "rutile_backup_failing", 0.0)?;
    let page = get(port, "/metrics")?;
    // A histogram's own name is only in its header.
    let lines = page.lines().filter(|line| !line.starts_with("# HELP"));
    Ok(lines.flat_map(metrics_named_in).map(String::from).collect())
}

fn every_named_metric_exists() -> Result<()> {
    let mut served = served_metrics(Backend::Embedded)?;
    served.extend(served_metrics(Backend::Tikv)?);
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (dashboard, alerts) = (root.join("dist/dashboard.json"), root.join("dist/alerts.yml"));
    let parsed: Value = serde_json::from_slice(&fs::read(&dashboard)?)?;
    ensure!(parsed["panels"].is_array(), "the dashboard has no panels");

    let mut files = vec![dashboard, alerts];
    for page in fs::read_dir(root.join("docs"))? {
        files.push(page?.path());
    }
    for file in files {
        let text = fs::read_to_string(&file)?;
        // `rutile_version` is a field of INFO.
        let named =
            BTreeSet::from_iter(metrics_named_in(&text).filter(|it| *it != "rutile_version"));
        ensure!(!named.is_empty() || file.starts_with(root.join("docs")), "{file:?} names none");
        let missing = Vec::from_iter(named.into_iter().filter(|name| !served.contains(*name)));
        ensure!(missing.is_empty(), "{file:?} names {missing:?}, which no server has");
    }
    Ok(())
}

/// The time of a command that has run once is known exactly, from `INFO commandstats`.
fn all_reports_agree_on_a_latency() -> Result<()> {
    let site = Site::new(Backend::Embedded)?;
    let (server, port) = start(&site, "")?;
    let mut client = server.connect()?;
    client.call(vec!["EVAL".into(), "for i = 1, 100000 do end".into(), "0".into()])?;
    let info = client.run("INFO commandstats latencystats")?;
    let number = |field: &str, name: &str| -> Result<f64> {
        let line = str::from_utf8(info.bytes()?)?.lines().find_map(|it| it.strip_prefix(field));
        let value = line.and_then(|line| line.split(',').find_map(|it| it.strip_prefix(name)));
        Ok(value.with_context(|| format!("INFO has no {name} in {field}"))?.parse()?)
    };
    let micros = number("cmdstat_eval:", "usec_per_call=")?;
    let median = number("latency_percentiles_usec_eval:", "p50=")?;
    ensure!((median - micros).abs() <= micros / 100.0, "p50 is {median} for {micros}");

    let seconds = sample(port, "rutile_command_duration_seconds_sum{command=\"eval\"}")?;
    ensure!((seconds.context("no sum")? * 1e6 - micros).abs() <= 0.01, "{seconds:?} for {micros}");

    let histograms = client.run("LATENCY HISTOGRAM eval")?;
    let bucket = histograms.items()?[1].items()?[3].items()?;
    let bound = bucket[0].integer()? as f64;
    let holds = (bound / 2.0 - 1.0..bound + 1.0).contains(&micros);
    ensure!(holds && bucket.len() == 2 && bucket[1].integer()? == 1, "{histograms} for {micros}");
    Ok(())
}
