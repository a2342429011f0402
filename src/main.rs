//! The `rutile` program.

mod cli;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use rutiledb::{Clock, Config, Server, Signal, start_log};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use self::cli::{Command, Invocation, Restore, manual, secrets};

/// Set by SIGTERM and SIGINT, for long work to notice.
static STOP: AtomicBool = AtomicBool::new(false);
/// A signal that finds this many waiting is dropped.
const QUEUED_SIGNALS: usize = 16;

fn main() -> ExitCode {
    rutiledb::restrict_umask();
    let args: Vec<OsString> = std::env::args_os().skip(1).collect();
    let error = match Invocation::parse(&args).and_then(|invocation| run(&invocation)) {
        Ok(status) => return status,
        Err(error) => error,
    };
    let message = match error.downcast_ref::<clap::Error>() {
        Some(help) if !help.use_stderr() => help.exit(),
        Some(usage) => usage.to_string().trim_start_matches("error: ").trim_end().into(),
        None => format!("{error:#}"),
    };
    // If this fails, there is nowhere left to say so.
    let _ = writeln!(io::stderr(), "rutile: {}", secrets::hide(message, &args));
    // As with `diff`, 1 from `compare` means that the two differ.
    ExitCode::from(if args.first().is_some_and(|first| first == "compare") { 2 } else { 1 })
}

fn run(invocation: &Invocation) -> Result<ExitCode> {
    let config = invocation.config()?;
    // Work that has begun is finished even if its report cannot be printed.
    let failure = OnceLock::new();
    let print = |line: &str| {
        if let Err(error) = print_document(format!("{line}\n").as_bytes()) {
            failure.get_or_init(|| error);
        }
    };
    match &invocation.command {
        None => serve(config)?,
        Some(Command::Import(import)) => {
            let request = import.request()?;
            prepare_tool(&config)?;
            print(&rutiledb::import(&config, &request, &STOP, &print)?);
        }
        Some(Command::Export { path, salvage, .. }) => {
            prepare_tool(&config)?;
            print(&match salvage {
                true => rutiledb::salvage(&config, path, &STOP, &print)?,
                false => rutiledb::export(&config, path, &STOP)?,
            });
        }
        Some(Command::Restore(Restore { source, to, replace, list, verify, .. })) => {
            prepare_tool(&config)?;
            if *list {
                rutiledb::list_backups(&config, source, &STOP, &print)?;
            } else if *verify {
                rutiledb::verify_backups(&config, source, &STOP, &print)?;
            } else {
                print(&rutiledb::restore(&config, source, *to, *replace, &STOP)?);
            }
        }
        Some(Command::Compare { first, second, .. }) => return compare(&config, [first, second]),
        Some(Command::Check(_)) => {
            prepare_tool(&config)?;
            print(&rutiledb::check(&config, &STOP)?);
        }
        Some(Command::CheckConfig(_)) => {
            // The usual log would create `logfile`.
            let log = tracing_subscriber::fmt().with_writer(io::stderr);
            log.without_time().with_target(false).init();
            print(&rutiledb::check_config(&config)?);
        }
        Some(Command::Completions { shell }) => print_document(&manual::completions(*shell))?,
        Some(Command::Man) => print_document(&manual::man_page()?)?,
    }
    failure.into_inner().map_or(Ok(ExitCode::SUCCESS), Err).context("cannot print the report")
}

/// Catches signals from now on. SIGHUP is among them only for a server.
fn catch_signals(is_server: bool) -> Result<mpsc::Receiver<Signal>> {
    let runtime = Builder::new_current_thread().enable_io().build()?;
    let (sender, receiver) = mpsc::channel(QUEUED_SIGNALS);
    let stopping = [
        (SignalKind::terminate(), Signal::Terminate),
        (SignalKind::interrupt(), Signal::Interrupt),
    ];
    let reloading = is_server.then_some((SignalKind::hangup(), Signal::HangUp));
    for (kind, name) in stopping.into_iter().chain(reloading) {
        let (mut signals, sender) = (runtime.block_on(async { signal(kind) })?, sender.clone());
        runtime.spawn(async move {
            while signals.recv().await.is_some() {
                STOP.fetch_or(name != Signal::HangUp, Ordering::Relaxed);
                let _ = sender.try_send(name);
            }
        });
    }
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    Ok(receiver)
}

fn serve(config: Config) -> Result<()> {
    start_log(&config)?;
    // Signals are caught from before the first connection is accepted.
    let mut signals = catch_signals(true)?;
    let server = Server::start_unless(config, Clock::system(), &STOP)?;
    Builder::new_current_thread().build()?.block_on(async {
        loop {
            tokio::select! {
                Some(signal) = signals.recv() => server.obey(signal),
                () = server.shutdown_requested() => break,
            }
        }
    });
    Ok(())
}

/// For a subcommand that opens the store or a backup.
fn prepare_tool(config: &Config) -> Result<()> {
    start_log(config)?;
    catch_signals(false).map(drop)
}

fn compare(config: &Config, urls: [&str; 2]) -> Result<ExitCode> {
    let mut out = io::stdout();
    let comparison = rutiledb::compare(config, urls, &mut |line| writeln!(out, "{line}"))?;
    writeln!(out, "{comparison}")?;
    Ok(ExitCode::from(u8::from(comparison.differing > 0)))
}

/// A reader such as `head` may stop early.
fn print_document(text: &[u8]) -> io::Result<()> {
    match io::stdout().write_all(text) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}
