//! The `rutile` program.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, bail};
use rutiledb::{Clock, Config, Server};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let mut outcome = Ok(());
    match std::env::args_os().nth(1).as_ref().and_then(|first| first.to_str()) {
        Some("--help" | "-h") => print!("{}", Config::help()),
        Some("--version" | "-v") => println!("rutile {}", env!("CARGO_PKG_VERSION")),
        Some(tool @ ("import" | "export" | "check")) => outcome = run_tool(tool),
        _ => outcome = serve(),
    }
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("rutile: {error:#}");
    ExitCode::FAILURE
}

fn start_log(config: &Config) -> anyhow::Result<()> {
    let (level, path) = (config.log_level(), config.log_file().map(Path::to_owned));
    let open = |path: &Path| File::options().append(true).create(true).open(path);
    if let Some(path) = &path {
        open(path).with_context(|| format!("cannot open `logfile` {path:?}"))?;
    }
    // The file is opened for each line, as Redis does, so that it can be rotated by renaming.
    let writer = move || -> Box<dyn Write> {
        match path.as_deref().map(open) {
            Some(Ok(file)) => Box::new(file),
            _ => Box::new(std::io::stderr()),
        }
    };
    let filter =
        Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("rutile", level);
    let format = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer);
    tracing_subscriber::registry().with(format).with(filter).init();
    Ok(())
}

/// Catches SIGTERM and SIGINT from now on. The future completes at the first, within `runtime`.
fn catch_signals(runtime: &Runtime) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let [terminate, interrupt] =
        runtime.block_on(async { [SignalKind::terminate(), SignalKind::interrupt()].map(signal) });
    let (mut terminate, mut interrupt) = (terminate?, interrupt?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

fn serve() -> anyhow::Result<()> {
    let config = Config::from_args(std::env::args_os().skip(1))?;
    start_log(&config)?;
    let runtime = Builder::new_current_thread().enable_io().build()?;
    // Signals are caught from before the first connection is accepted.
    let signalled = catch_signals(&runtime)?;
    let server = Server::start(config, Clock::system())?;
    runtime.block_on(async {
        tokio::select! {
            () = signalled => {}
            () = server.shutdown_requested() => {}
        }
    });
    Ok(())
}

fn run_tool(tool: &str) -> anyhow::Result<()> {
    static STOP: AtomicBool = AtomicBool::new(false);
    let mut args: Vec<_> = std::env::args_os().skip(2).collect();
    let replaces = tool == "import" && args.extract_if(.., |arg| arg == "--replace").count() > 0;
    let has_file = args.first().is_some_and(|file| !file.as_encoded_bytes().starts_with(b"-"));
    let file = match tool {
        "check" => OsString::new(),
        _ if has_file => args.remove(0),
        _ => bail!("`rutile {tool}` needs a file's name first"),
    };
    let config = Config::from_args(args)?;
    start_log(&config)?;
    let runtime = Builder::new_current_thread().enable_io().build()?;
    let signalled = catch_signals(&runtime)?;
    std::thread::spawn(move || {
        runtime.block_on(signalled);
        STOP.store(true, Ordering::Relaxed);
    });
    let summary = match tool {
        "import" => rutiledb::import(&config, file.as_ref(), replaces, &STOP)?,
        "export" => rutiledb::export(&config, file.as_ref(), &STOP)?,
        _ => rutiledb::check(&config, &STOP)?,
    };
    println!("{summary}");
    Ok(())
}
