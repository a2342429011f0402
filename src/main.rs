//! The `rutile` program.

use std::process::ExitCode;

use rutiledb::{Clock, Config, Server};
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    match std::env::args_os().nth(1).as_ref().and_then(|first| first.to_str()) {
        Some("--help" | "-h") => print!("{}", Config::help()),
        Some("--version" | "-v") => println!("rutile {}", env!("CARGO_PKG_VERSION")),
        _ => {
            if let Err(error) = serve() {
                eprintln!("rutile: {error:#}");
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}

fn serve() -> anyhow::Result<()> {
    let config = Config::from_args(std::env::args_os().skip(1))?;
    let level = config.log_level();
    let filter =
        Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("rutile", level);
    let format = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    tracing_subscriber::registry().with(format).with(filter).init();

    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    // Signals are caught from before the first connection is accepted.
    let [terminate, interrupt] =
        runtime.block_on(async { [SignalKind::terminate(), SignalKind::interrupt()].map(signal) });
    let (mut terminate, mut interrupt) = (terminate?, interrupt?);
    let server = Server::start(config, Clock::system())?;
    runtime.block_on(async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            () = server.shutdown_requested() => {}
        }
    });
    Ok(())
}
