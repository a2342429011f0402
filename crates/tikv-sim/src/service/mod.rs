//! The gRPC servers: one port for each member of PD, and one for each store.
//!
//! Connections are served with hyper directly, so that a node's death can close them. A dead node
//! keeps its port, or another test might take it before the node is revived.

mod batch;
mod gc;
mod pd;
mod store;

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use rutile_tikv_proto::CLIENT_NAME_HEADER;
use rutile_tikv_proto::pdpb::pd_server::PdServer;
use rutile_tikv_proto::tikvpb::tikv_server::TikvServer;
use tokio::net::{TcpListener, TcpStream};
use tonic::body::Body;
use tonic::codegen::Service;

use crate::controls::Controls;
use crate::world::{Health, NodeId};

const CLUSTER_ID: u64 = 0x7275_7469_6c65;

/// TiKV's flow-control window for a stream.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;

/// Room for several full streams on a connection.
const CONNECTION_WINDOW_BYTES: u32 = 8 * STREAM_WINDOW_BYTES;

/// TiKV's limit on concurrent calls over one connection.
const MAX_CONCURRENT_CALLS: u32 = 1024;

/// The pause after a failed accept, which mostly means that descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Starts all servers on the simulator's runtime.
pub fn spawn(
    controls: &Controls,
    pd: Vec<std::net::TcpListener>,
    stores: Vec<std::net::TcpListener>,
) -> io::Result<()> {
    let _runtime = controls.world.runtime.enter();
    for (id, listener) in (1..).zip(pd) {
        let service = PdServer::new(pd::PdService { controls: controls.clone(), id });
        tokio::spawn(accept(
            controls.clone(),
            NodeId::Pd(id),
            TcpListener::from_std(listener)?,
            service,
        ));
    }
    for (id, listener) in (1..).zip(stores) {
        let service = TikvServer::new(store::StoreService { controls: controls.clone(), id });
        // TiKV limits Raft entries, not messages.
        let service = service.max_decoding_message_size(usize::MAX);
        tokio::spawn(accept(
            controls.clone(),
            NodeId::Store(id),
            TcpListener::from_std(listener)?,
            service,
        ));
    }
    Ok(())
}

trait Grpc:
    Service<
        hyper::Request<Incoming>,
        Response = hyper::Response<Body>,
        Error = Infallible,
        Future: Send,
    > + Clone
    + Send
    + 'static
{
}

impl Grpc for PdServer<pd::PdService> {}
impl Grpc for TikvServer<store::StoreService> {}

async fn accept(controls: Controls, id: NodeId, listener: TcpListener, service: impl Grpc) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                tokio::spawn(converse(controls.clone(), id, stream, service.clone()));
            }
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    }
}

async fn converse(controls: Controls, id: NodeId, stream: TcpStream, service: impl Grpc) {
    let node = controls.world.node(id);
    // Taken before the check, so that a crash between the two is not missed.
    let crashed = node.crashed.notified();
    if node.health() == Health::Down || stream.set_nodelay(true).is_err() {
        return;
    }
    let connection = http2::Builder::new(TokioExecutor::new())
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(MAX_CONCURRENT_CALLS)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
    tokio::select! {
        biased;
        () = crashed => {}
        _ = connection => {}
    }
}

fn client_name<T>(request: &tonic::Request<T>) -> String {
    let name = request.metadata().get(CLIENT_NAME_HEADER);
    name.and_then(|name| name.to_str().ok()).unwrap_or_default().into()
}
