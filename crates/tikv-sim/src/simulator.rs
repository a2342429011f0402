//! Starting and stopping. A simulator runs on one thread of its own, so it neither needs nor
//! disturbs the runtime of the test that starts it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Deref;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use tokio::sync::oneshot;

use crate::config::{Config, MAX_PD_MEMBERS, MAX_STORES};
use crate::controls::Controls;
use crate::service;
use crate::world::World;

/// A running PD and its stores, steered through the [`Controls`] that it dereferences to. Dropping
/// it closes every port and connection.
pub struct Simulator {
    controls: Controls,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Simulator {
    /// Starts a cluster, which takes connections as soon as this returns.
    pub fn start(config: Config) -> io::Result<Self> {
        for (what, count, max) in [
            ("stores", config.stores, MAX_STORES),
            ("PD members", config.pd_members, MAX_PD_MEMBERS),
        ] {
            if !(1..=max).contains(&count) {
                let message = format!("the number of {what} must be from 1 to {max}");
                return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
            }
        }
        let pd = listen_all(config.port, config.pd_members)?;
        let stores = listen_all(0, config.stores)?;

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let world =
            World::new(&config, addresses(&pd)?, addresses(&stores)?, runtime.handle().clone());
        let controls = Controls { world: Arc::new(world) };
        if let Err(error) = service::spawn(&controls, pd, stores) {
            // A plain drop would panic inside an async test.
            runtime.shutdown_background();
            return Err(error);
        }
        let (stop, stopped) = oneshot::channel();
        let run = move || drop(runtime.block_on(stopped));
        let thread = thread::Builder::new().name("tikv-sim".into()).spawn(run)?;
        Ok(Self { controls, running: Some((stop, thread)) })
    }

    /// A handle to move into a hook or another thread.
    pub fn controls(&self) -> Controls {
        self.controls.clone()
    }
}

/// All but the first take free ports.
fn listen_all(first_port: u16, count: u64) -> io::Result<Vec<TcpListener>> {
    (0..count).map(|index| listen(if index == 0 { first_port } else { 0 })).collect()
}

fn addresses(listeners: &[TcpListener]) -> io::Result<Vec<SocketAddr>> {
    listeners.iter().map(TcpListener::local_addr).collect()
}

fn listen(port: u16) -> io::Result<TcpListener> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

impl Deref for Simulator {
    type Target = Controls;

    fn deref(&self) -> &Controls {
        &self.controls
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            // A panic there has been printed already, and a second one here could abort the tests.
            let _ = thread.join();
        }
        // A hook that holds the controls would keep all the data alive.
        self.clear_hook();
        // A client may swallow the error that such a request gets, so its test could pass.
        let crashes = self.take_crashes();
        assert!(crashes.is_empty() || thread::panicking(), "TiKV would crash on {crashes:?}");
    }
}
