//! A loopback proxy that can end TLS, and rewrites the addresses that the simulator announces so
//! that clients keep coming through proxies.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

/// From a server's address to its proxy's. Both are equally long, so no length field changes.
pub type Renames = Arc<Mutex<HashMap<String, String>>>;

pub struct Proxy {
    pub address: String,
    connections: Arc<AtomicUsize>,
    failed: watch::Sender<bool>,
}

impl Proxy {
    pub async fn start(server: &str, tls: Option<TlsAcceptor>, renames: Renames) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap().to_string(),
            connections: Arc::default(),
            failed: watch::Sender::new(false),
        };
        let (server, count, failed) =
            (server.to_owned(), proxy.connections.clone(), proxy.failed.subscribe());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                count.fetch_add(1, SeqCst);
                let work = serve(client, server.clone(), tls.clone(), renames.clone());
                let mut failed = failed.clone();
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = failed.wait_for(|&failed| failed) => {}
                        _ = work => {}
                    }
                });
            }
        });
        proxy
    }

    pub fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }

    /// Closes every connection, now and from now on.
    pub fn fail(&self) {
        self.failed.send_replace(true);
    }
}

async fn serve(
    client: TcpStream,
    server: String,
    tls: Option<TlsAcceptor>,
    renames: Renames,
) -> io::Result<()> {
    client.set_nodelay(true)?;
    match tls {
        Some(tls) => relay(tls.accept(client).await?, &server, renames).await,
        None => relay(client, &server, renames).await,
    }
}

async fn relay(
    client: impl AsyncRead + AsyncWrite,
    server: &str,
    renames: Renames,
) -> io::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_server, mut to_server) = TcpStream::connect(server).await?.into_split();
    let replies = async {
        // Whole HTTP/2 frames, so that no address is cut in two.
        let mut frame = vec![0; 9];
        loop {
            from_server.read_exact(&mut frame[..9]).await?;
            frame.resize(9 + u32::from_be_bytes([0, frame[0], frame[1], frame[2]]) as usize, 0);
            from_server.read_exact(&mut frame[9..]).await?;
            rename(&mut frame, &renames);
            to_client.write_all(&frame).await?;
            to_client.flush().await?;
        }
    };
    tokio::select! {
        result = tokio::io::copy(&mut from_client, &mut to_server) => result.map(drop),
        result = replies => result,
    }
}

fn rename(frame: &mut [u8], renames: &Renames) {
    for (old, new) in renames.lock().iter() {
        while let Some(at) = frame.windows(old.len()).position(|bytes| bytes == old.as_bytes()) {
            frame[at..at + old.len()].copy_from_slice(new.as_bytes());
        }
    }
}
