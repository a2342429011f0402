//! Sockets: listening on TCP, TLS and Unix ones, and one type for the streams of all three.

pub mod certificates;
pub mod ciphers;
pub mod listener;
mod stream;
pub mod tls;

pub use self::stream::Wire;
