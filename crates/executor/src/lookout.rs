//! Keeps sockets served while one of their threads reads the disk in a [shortcut](crate::shortcut).
//!
//! The runtime's other threads may all be asleep, with none watching the sockets. So the lookout
//! wakes one whenever a shortcut lasts.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::runtime::Handle;

/// A shortcut that lasts is noticed after one or two of these.
const LOOK_INTERVAL: Duration = Duration::from_millis(2);
/// The lookout sleeps after this many looks in a row at which nothing had happened.
const IDLE_LOOKS: u32 = 50;

#[derive(Default)]
pub struct Lookout {
    begun: AtomicU64,
    ended: AtomicU64,
    is_watching: AtomicBool,
    post: Mutex<Post>,
    wake: Condvar,
}

#[derive(Default)]
struct Post {
    /// That of the thread which woke the lookout.
    runtime: Option<Handle>,
    closed: bool,
}

impl Lookout {
    /// Runs `work`, which may block, on a thread of the runtime.
    pub fn cover<T>(&self, work: impl FnOnce() -> T) -> T {
        struct End<'a>(&'a AtomicU64);
        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.fetch_add(1, SeqCst);
            }
        }
        self.begun.fetch_add(1, SeqCst);
        let _end = End(&self.ended);
        if !self.is_watching.load(SeqCst) {
            self.post.lock().runtime = Some(Handle::current());
            self.wake.notify_one();
        }
        work()
    }

    /// The lookout's thread.
    pub fn watch(&self) {
        let mut post = self.post.lock();
        loop {
            self.wake.wait_while(&mut post, |post| post.runtime.is_none() && !post.closed);
            let Some(runtime) = post.runtime.take().filter(|_| !post.closed) else { return };
            self.is_watching.store(true, SeqCst);
            let mut idle_looks = 0;
            while idle_looks <= IDLE_LOOKS && !post.closed {
                // A shortcut that began just before this was cleared is seen by the last look.
                self.is_watching.store(idle_looks < IDLE_LOOKS, SeqCst);
                let (ended, begun) = (self.ended.load(SeqCst), self.begun.load(SeqCst));
                self.wake.wait_for(&mut post, LOOK_INTERVAL);
                if self.ended.load(SeqCst) < begun {
                    runtime.spawn(async {});
                }
                idle_looks = if self.begun.load(SeqCst) == ended { idle_looks + 1 } else { 0 };
            }
        }
    }

    pub fn close(&self) {
        self.post.lock().closed = true;
        self.wake.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use tokio::io::AsyncReadExt;

    use super::*;

    #[test]
    fn sockets_are_served_while_a_shortcut_blocks() {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(2).enable_io().build().unwrap();
        let lookout = Arc::new(Lookout::default());
        let pair = || {
            let (near, far) = std::os::unix::net::UnixStream::pair().unwrap();
            near.set_nonblocking(true).unwrap();
            let _context = runtime.enter();
            (tokio::net::UnixStream::from_std(near).unwrap(), far)
        };
        let ((mut first, mut to_first), (mut second, mut to_second)) = (pair(), pair());
        let (served, wait) = std::sync::mpsc::channel();
        runtime.spawn(async move { served.send(second.read_u8().await.unwrap()) });
        let covered = lookout.clone();
        let blocker = runtime.spawn(async move {
            first.read_u8().await.unwrap();
            covered.cover(|| {
                to_second.write_all(&[7]).unwrap();
                wait.recv_timeout(Duration::from_secs(30))
            })
        });
        std::thread::scope(|scope| {
            scope.spawn(|| lookout.watch());
            // Once both threads are parked, only the one that is woken watches the sockets.
            std::thread::sleep(Duration::from_millis(200));
            to_first.write_all(&[1]).unwrap();
            let heard = runtime.block_on(blocker);
            lookout.close();
            assert_eq!(heard.unwrap(), Ok(7));
        });
    }
}
