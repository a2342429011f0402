//! Starting and stopping. A simulator runs on one thread of its own, so it neither needs nor
//! disturbs the runtime of the test that starts it.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Deref;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use tokio::sync::oneshot;

use crate::config::{Config, MAX_STORES};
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
        if !(1..=MAX_STORES).contains(&config.stores) {
            let message = format!("the number of stores must be from 1 to {MAX_STORES}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let pd = listen(config.port)?;
        let stores = (0..config.stores).map(|_| listen(0)).collect::<io::Result<Vec<_>>>()?;
        let addresses = stores.iter().map(TcpListener::local_addr).collect::<io::Result<_>>()?;
        let pd_address = pd.local_addr()?;

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let world = World::new(&config, pd_address, addresses, runtime.handle().clone());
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
