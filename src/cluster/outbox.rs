//! The frames that wait to be written to one peer connection.
//!
//! No frame is ever skipped. If one cannot be queued, the connection is cut, which the other end
//! notices.

use std::io;

use parking_lot::Mutex;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, watch};

use super::frame::Frame;

/// A frame of any size is taken while less than this is waiting besides the largest frame. So the
/// heartbeat behind one huge message does not cut the connection.
const MAX_WAITING_BYTES: usize = 256 << 20;

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    largest_frame: usize,
    is_writing: bool,
    last_sync: u64,
}

#[derive(Default)]
pub struct Outbox {
    queue: Mutex<Queue>,
    filled: Notify,
    /// The latest sync that has been answered, or `CUT`.
    synced: watch::Sender<u64>,
}

const CUT: u64 = u64::MAX;

impl Outbox {
    pub fn push(&self, frame: &Frame) {
        self.push_to(&mut self.queue.lock(), frame);
    }

    fn push_to(&self, queue: &mut Queue, frame: &Frame) {
        let waiting = queue.bytes.len();
        if waiting - queue.largest_frame >= MAX_WAITING_BYTES {
            self.cut();
        } else {
            frame.encode(&mut queue.bytes);
            queue.largest_frame = queue.largest_frame.max(queue.bytes.len() - waiting);
            self.filled.notify_one();
        }
    }

    /// Asks the other end to confirm all frames so far, and returns the number to wait for.
    pub fn sync(&self) -> u64 {
        let mut queue = self.queue.lock();
        queue.last_sync += 1;
        let number = queue.last_sync;
        self.push_to(&mut queue, &Frame::Sync(number));
        number
    }

    pub fn confirm(&self, number: u64) {
        self.synced.send_modify(|synced| *synced = number.max(*synced));
    }

    /// Completes once that sync is answered, or the connection is cut.
    pub async fn synced(&self, number: u64) {
        // The sender is ours, so this cannot fail.
        let _ = self.synced.subscribe().wait_for(|synced| *synced >= number).await;
    }

    pub fn cut(&self) {
        self.confirm(CUT);
    }

    /// Completes once the connection is cut.
    pub async fn ended(&self) {
        self.synced(CUT).await;
    }

    pub fn is_flushed(&self) -> bool {
        let queue = self.queue.lock();
        queue.bytes.is_empty() && !queue.is_writing
    }

    /// Writes frames as they come, until the connection fails or is cut.
    pub async fn drain(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let write = async {
            loop {
                let bytes = {
                    let mut queue = self.queue.lock();
                    // What follows a frame that was left out must not be sent.
                    queue.is_writing = !queue.bytes.is_empty() && *self.synced.borrow() != CUT;
                    queue.is_writing.then(|| {
                        queue.largest_frame = 0;
                        std::mem::take(&mut queue.bytes)
                    })
                };
                match bytes {
                    Some(bytes) => {
                        stream.write_all(&bytes).await?;
                        stream.flush().await?;
                    }
                    None => self.filled.notified().await,
                }
            }
        };
        tokio::select! {
            failure = write => failure,
            () = self.ended() => Err(io::Error::other("the other end does not keep up")),
        }
    }
}

#[cfg(test)]
mod tests {
    use rutile_data::Message;

    use super::*;

    #[tokio::test]
    async fn a_full_outbox_cuts_its_connection_and_sends_nothing_more() {
        let (outbox, payload) = (Outbox::default(), vec![0; MAX_WAITING_BYTES].into());
        let huge =
            Frame::Message(Message { is_sharded: false, slot: None, channel: "c".into(), payload });
        [&huge, &Frame::Sync(1), &huge].into_iter().for_each(|frame| outbox.push(frame));
        assert_eq!(*outbox.synced.borrow(), 0);
        outbox.push(&Frame::Hello(None));
        let mut written = Vec::new();
        assert!(outbox.drain(&mut written).await.is_err() && written.is_empty());
    }
}
