//! One thread that serves all the connections which mostly write, and runs their groups.
//!
//! Their commands meet in one group anyway. Spread over several threads, they and a lane would wake
//! each other for every group, which on few cores costs more than it gains. Connections that mostly
//! read stay on the other threads, where they use every core and never wait for a sync.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::task::Poll;

use tokio::runtime::Handle;

use crate::net::Wire;

/// A request takes two turns, so a connection moves if more than a third of its requests write.
const TURNS_PER_WRITE: u8 = 6;
const MOVING_CREDIT: u8 = 48;
const MAX_CREDIT: u8 = 96;

/// Where a connection is served, and where it should be.
#[derive(Default)]
pub struct Habit {
    /// Its writes earn this, and its turns use it up.
    credit: AtomicU8,
    is_at_desk: AtomicBool,
}

impl Habit {
    pub fn note_turn(&self, writes: bool) {
        let earned = self.credit.load(Relaxed) + if writes { TURNS_PER_WRITE } else { 0 };
        self.credit.store(earned.saturating_sub(1).min(MAX_CREDIT), Relaxed);
    }

    /// Until its next turn.
    pub fn stays_at_desk(&self) -> bool {
        self.is_at_desk() && !self.should_move()
    }

    fn is_at_desk(&self) -> bool {
        self.is_at_desk.load(Relaxed)
    }

    fn should_move(&self) -> bool {
        let credit = self.credit.load(Relaxed);
        if self.is_at_desk() { credit == 0 } else { credit >= MOVING_CREDIT }
    }
}

struct Mover {
    connection: Pin<Box<dyn Future<Output = io::Result<()>> + Send>>,
    wire: Wire,
    habit: Arc<Habit>,
}

impl Mover {
    /// Serves the connection until it should move. `None` once it has ended.
    async fn stay(mut self) -> io::Result<Option<Self>> {
        let moves = poll_fn(|context| match self.connection.as_mut().poll(context) {
            Poll::Pending if self.habit.should_move() => Poll::Ready(Ok(true)),
            poll => poll.map_ok(|()| false),
        });
        Ok(moves.await?.then_some(self))
    }

    async fn arrive(self, is_at_desk: bool) -> io::Result<Option<Self>> {
        self.habit.is_at_desk.store(is_at_desk, Relaxed);
        self.wire.move_here();
        self.stay().await
    }
}

/// Runs a connection to its end, in the caller's task or on `desk` as its habit changes.
pub async fn serve_at<F>(
    desk: Handle,
    wire: Wire,
    serve: impl FnOnce(Arc<Habit>) -> F,
) -> io::Result<()>
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let habit = Arc::<Habit>::default();
    let mut next = Mover { connection: Box::pin(serve(habit.clone())), wire, habit }.stay().await?;
    while let Some(writer) = next {
        let Some(reader) = desk.spawn(writer.arrive(true)).await?? else { break };
        next = reader.arrive(false).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::os::unix::net::UnixStream;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::runtime::Builder;

    use super::*;

    #[test]
    fn a_connection_follows_its_habit_and_keeps_its_descriptor() {
        let [sockets, desk] = ["sockets", "desk"].map(|name| {
            Builder::new_multi_thread()
                .worker_threads(1)
                .thread_name(name)
                .enable_io()
                .build()
                .unwrap()
        });
        let (near, mut client) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let near = sockets.block_on(async { tokio::net::UnixStream::from_std(near) }).unwrap();
        let mut wire = Wire::new(near, Default::default());
        let descriptor = wire.descriptor();
        let served =
            sockets.spawn(serve_at(desk.handle().clone(), wire.clone(), |habit| async move {
                while let Ok(request) = wire.read_u8().await {
                    habit.note_turn(request == b'w');
                    tokio::task::yield_now().await;
                    habit.note_turn(false);
                    let place = format!(
                        "{} {}\n",
                        std::thread::current().name().unwrap(),
                        wire.descriptor()
                    );
                    wire.write_all(place.as_bytes()).await?;
                }
                Ok(())
            }));
        let mut replies = BufReader::new(client.try_clone().unwrap()).lines();
        for (requests, place) in
            [("rrrw", "sockets"), ("rw", "desk"), ("r", "sockets"), ("w", "desk")]
        {
            client.write_all(requests.repeat(100).as_bytes()).unwrap();
            let last = replies.nth(requests.len() * 100 - 1).unwrap().unwrap();
            assert_eq!(last, format!("{place} {descriptor}"), "after {requests}");
        }
        drop((client, replies));
        sockets.block_on(served).unwrap().unwrap();
    }
}
