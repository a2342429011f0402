//! The `rutile` program.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::bail;
use rutiledb::{Clock, Config, ImportRequest, Server, Signal, start_log};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

/// Set by SIGTERM and SIGINT, for long work to notice.
static STOP: AtomicBool = AtomicBool::new(false);
/// A signal that finds this many waiting is dropped.
const QUEUED_SIGNALS: usize = 16;

fn main() -> ExitCode {
    rutiledb::restrict_umask();
    let mut outcome = Ok(());
    match std::env::args_os().nth(1).as_ref().and_then(|first| first.to_str()) {
        Some("--help" | "-h") => print!("{}", Config::help()),
        Some("--version" | "-v") => println!("rutile {}", env!("CARGO_PKG_VERSION")),
        Some("import") => outcome = import(),
        Some("compare") => return compare(),
        Some(tool @ ("export" | "check")) => outcome = run_tool(tool),
        Some("restore") => outcome = restore(),
        _ => outcome = serve(),
    }
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("rutile: {error:#}");
    ExitCode::FAILURE
}

/// Catches signals from now on. SIGHUP is among them only for a server.
fn catch_signals(is_server: bool) -> anyhow::Result<mpsc::Receiver<Signal>> {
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

fn serve() -> anyhow::Result<()> {
    let config = Config::from_args(std::env::args_os().skip(1))?;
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

fn restore() -> anyhow::Result<()> {
    let mut args: Vec<_> = std::env::args_os().skip(2).collect();
    let mut flag = |name: &str| args.extract_if(.., |arg| arg == name).count() > 0;
    let (lists, verifies, replaces) = (flag("--list"), flag("--verify"), flag("--replace"));
    let moment = take_value(&mut args, "--to").map(|text| rutiledb::parse_moment(&text));
    let moment = moment.transpose()?;
    let source = args.first().and_then(|first| first.to_str()).map(String::from);
    let Some(source) = source.filter(|first| !first.is_empty() && !first.starts_with('-')) else {
        bail!("`rutile restore` needs a backup's folder or s3:// URL first")
    };
    if (lists || verifies) && (lists == verifies || replaces || moment.is_some()) {
        bail!("`--list` and `--verify` go with neither each other, `--to` nor `--replace`");
    }
    let config = Config::from_args(args.split_off(1))?;
    start_log(&config)?;
    catch_signals(false)?;
    let print = |line: &str| println!("{line}");
    if lists {
        rutiledb::list_backups(&config, &source, &STOP, &print)
    } else if verifies {
        rutiledb::verify_backups(&config, &source, &STOP, &print)
    } else {
        rutiledb::restore(&config, &source, moment, replaces, &STOP).map(|line| print(&line))
    }
}

/// Removes `name value` or `name=value`. A value that is missing is empty.
fn take_value(args: &mut Vec<OsString>, name: &str) -> Option<String> {
    let is_named = |arg: &OsString| arg.to_string_lossy().split('=').next() == Some(name);
    let index = args.iter().position(is_named)?;
    let option = args.remove(index).to_string_lossy().into_owned();
    Some(match option.split_once('=') {
        Some((_, value)) => value.into(),
        None if index < args.len() => args.remove(index).to_string_lossy().into_owned(),
        None => String::new(),
    })
}

fn import() -> anyhow::Result<()> {
    let mut args: Vec<_> = std::env::args_os().skip(2).collect();
    let request = ImportRequest::take_from(&mut args)?;
    let config = Config::from_args(args)?;
    start_log(&config)?;
    catch_signals(false)?;
    println!("{}", rutiledb::import_all(&config, &request, &STOP, &|line| println!("{line}"))?);
    Ok(())
}

/// Exits as `diff` does: with 1 if the servers differ, and with 2 if they could not be compared.
fn compare() -> ExitCode {
    let run = || {
        let mut args = std::env::args_os().skip(2);
        let mut url = || args.next().and_then(|url| url.into_string().ok());
        let (Some(first), Some(second)) = (url(), url()) else {
            bail!("`rutile compare` needs two URLs, such as redis://127.0.0.1:6379")
        };
        let (config, mut out) = (Config::from_args(args)?, std::io::stdout());
        let comparison =
            rutiledb::compare(&config, [&first, &second], &mut |line| writeln!(out, "{line}"))?;
        writeln!(out, "{comparison}")?;
        Ok(comparison)
    };
    match run() {
        Ok(comparison) => ExitCode::from(u8::from(comparison.differing > 0)),
        Err(error) => {
            eprintln!("rutile: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run_tool(tool: &str) -> anyhow::Result<()> {
    let mut args: Vec<_> = std::env::args_os().skip(2).collect();
    let salvages = tool == "export" && args.extract_if(.., |arg| arg == "--salvage").count() > 0;
    let has_file = args.first().is_some_and(|file| !file.as_encoded_bytes().starts_with(b"-"));
    let file = match tool {
        "check" => OsString::new(),
        _ if has_file => args.remove(0),
        _ => bail!("`rutile {tool}` needs a file's name first"),
    };
    let config = Config::from_args(args)?;
    start_log(&config)?;
    catch_signals(false)?;
    let summary = match tool {
        "export" if salvages => {
            rutiledb::salvage(&config, file.as_ref(), &STOP, &|line| println!("{line}"))?
        }
        "export" => rutiledb::export(&config, file.as_ref(), &STOP)?,
        _ => rutiledb::check(&config, &STOP)?,
    };
    println!("{summary}");
    Ok(())
}
