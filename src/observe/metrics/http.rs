//! The HTTP port for Prometheus, and for checks of health and readiness.
//!
//! A new connection is always accepted. If there are too many, an older one is closed for it, so
//! that idle connections cannot keep a health check waiting.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use super::{Stored, gather};
use crate::net::listener::ACCEPT_RETRY_TIME;
use crate::state::State;

/// For each address. They take their file descriptors from the store's reserve.
const MAX_CONNECTIONS: usize = 32;
/// The time in which a connection must send its one request and take the answer.
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 64 << 10;

/// What the answers come from. It is empty during a start, which may load or migrate data for long, and
/// must not be taken for a hang meanwhile.
pub type Source = Arc<OnceLock<(Arc<State>, Stored)>>;

struct Connection {
    task: JoinHandle<()>,
    has_asked: Arc<AtomicBool>,
}

impl Connection {
    fn start(stream: TcpStream, source: Source) -> Self {
        let has_asked = Arc::new(AtomicBool::new(false));
        let flag = has_asked.clone();
        let service = service_fn(move |request| {
            flag.store(true, Relaxed);
            std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &source)))
        });
        let exchange = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        let task =
            tokio::spawn(async { _ = tokio::time::timeout(CONNECTION_TIME, exchange).await });
        Self { task, has_asked }
    }

    /// Returns once its socket is closed.
    async fn close(self) {
        self.task.abort();
        _ = self.task.await;
    }
}

pub async fn serve(listener: TcpListener, source: Source) {
    // Oldest first.
    let mut connections: Vec<Connection> = Vec::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_TIME).await;
            continue;
        };
        connections.retain(|connection| !connection.task.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            let index = least_deserving(connections.iter().map(|it| it.has_asked.load(Relaxed)));
            connections.remove(index).close().await;
        }
        connections.push(Connection::start(stream, source.clone()));
        // A request that has already arrived is read before a burst of connections can displace it.
        tokio::task::yield_now().await;
    }
}

/// Which connection to close, given from the oldest on whether each has sent its request. One that is
/// being answered is spared if an idle one is in the older half. An idle one in the newer half may just
/// be about to ask.
fn least_deserving(have_asked: impl Iterator<Item = bool>) -> usize {
    have_asked.take(MAX_CONNECTIONS / 2).position(|has_asked| !has_asked).unwrap_or(0)
}

fn answer(path: &str, source: &Source) -> Response<String> {
    let (status, body) = match (path, source.get()) {
        ("/metrics" | "/readyz", None) => (StatusCode::SERVICE_UNAVAILABLE, "starting\n".into()),
        ("/metrics", Some((state, stored))) => match gather(state, stored).encode() {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        },
        ("/healthz", _) => (StatusCode::OK, "alive\n".into()),
        ("/readyz", Some((_, stored))) if stored.is_ready() => (StatusCode::OK, "ready\n".into()),
        ("/readyz", _) => (
            StatusCode::SERVICE_UNAVAILABLE,
            "stopping, the store does not answer, or the master is down\n".into(),
        ),
        _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(prometheus::TEXT_FORMAT));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_idle_connection_goes_before_a_scrape_and_a_stuck_scrape_before_a_newcomer() {
        let with_oldest_asking = |count| least_deserving((0..MAX_CONNECTIONS).map(|n| n < count));
        assert_eq!([0, 3, MAX_CONNECTIONS - 1].map(with_oldest_asking), [0, 3, 0]);
    }
}
