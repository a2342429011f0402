//! A client's stream, whatever its kind.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::server::TlsStream;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {
    fn socket(&self) -> SockRef<'_>;

    /// Whether a write has left bytes behind that only a flush sends.
    fn is_unflushed(&self) -> bool {
        false
    }
}

impl Stream for TcpStream {
    fn socket(&self) -> SockRef<'_> {
        self.into()
    }
}

impl Stream for UnixStream {
    fn socket(&self) -> SockRef<'_> {
        self.into()
    }
}

impl Stream for TlsStream<TcpStream> {
    fn socket(&self) -> SockRef<'_> {
        self.get_ref().0.into()
    }

    fn is_unflushed(&self) -> bool {
        self.get_ref().1.wants_write()
    }
}

/// Clones share the stream, so that one can read while another writes.
#[derive(Clone)]
pub struct Wire {
    stream: Arc<Mutex<dyn Stream>>,
    pub address: Arc<str>,
    pub local_address: Arc<str>,
}

impl Wire {
    pub fn new(stream: impl Stream, [address, local_address]: [String; 2]) -> Self {
        Self {
            stream: Arc::new(Mutex::new(stream)),
            address: address.into(),
            local_address: local_address.into(),
        }
    }

    pub fn descriptor(&self) -> i32 {
        self.stream.lock().socket().as_raw_fd()
    }

    pub fn is_unflushed(&self) -> bool {
        self.stream.lock().is_unflushed()
    }

    /// Sends what fits without waiting. It is not for TLS.
    pub fn send_at_once(&self, bytes: &[u8]) {
        // The connection is about to close in any case.
        let _ = self.stream.lock().socket().send(bytes);
    }

    pub fn has_input(&self) -> bool {
        peek(&*self.stream.lock()).is_ok()
    }

    /// Tells from any thread, without waiting, whether the client has left.
    pub fn watcher(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let stream = Arc::downgrade(&self.stream);
        move || match stream.upgrade().map(|stream| peek(&*stream.lock())) {
            None | Some(Ok(0)) => true,
            Some(Ok(_)) => false,
            Some(Err(error)) => {
                !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
            }
        }
    }
}

fn peek(stream: &dyn Stream) -> io::Result<usize> {
    stream.socket().peek(&mut [MaybeUninit::uninit()])
}

impl AsyncRead for Wire {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream.lock()).poll_read(context, buffer)
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.stream.lock()).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream.lock()).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream.lock()).poll_shutdown(context)
    }
}
