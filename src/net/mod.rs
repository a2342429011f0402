//! Sockets: listening on TCP, TLS and Unix ones, and one type for the streams of all three.

pub mod listener;
mod stream;
mod tls;

pub use self::stream::Wire;
