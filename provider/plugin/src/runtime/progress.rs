//! The thread that waits for the queues and their timers while the program does not poll.

use std::io;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use uhca_hal::{Poller, Worker};

use super::rounds::Rounds;
use super::shards::Shards;
use crate::process::fork::Origin;
use crate::process::thread::Thread;
use crate::process::{boundary, scheduling};

/// The poller's owner number for the request to stop. A shard's is its index.
const STOP: u32 = u32::MAX;

pub struct Progress {
    epoll: Arc<Epoll>,
    stop: EventFd,
}

impl Progress {
    pub fn new() -> io::Result<Self> {
        let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        let stop = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
        Poller::new(epoll.clone(), STOP).watch(&stop, 0)?;
        Ok(Self { epoll, stop })
    }

    pub fn poller(&self, shard: usize) -> Poller {
        Poller::new(self.epoll.clone(), shard as u32)
    }

    pub fn spawn(&self, shards: &'static Shards) -> io::Result<Thread> {
        let epoll = self.epoll.clone();
        let origin = Origin::here();
        Thread::spawn("uhca-progress", move || {
            scheduling::ask_for_short_slices();
            let mut rounds = Rounds::new(shards);
            let mut next = || turn(&epoll, origin, shards, &mut rounds);
            while boundary::guard(&mut next) != Err(Errno::EBADF) {}
        })
    }

    pub fn stop(&self, thread: Thread) {
        let _ = self.stop.write(1);
        thread.join();
    }
}

/// EBADF ends the thread.
fn turn(epoll: &Epoll, origin: Origin, shards: &Shards, rounds: &mut Rounds) -> nix::Result<()> {
    let timeout = rounds.timeout().map_or(EpollTimeout::NONE, |it| (it.as_millis() as u8).into());
    let mut events = [EpollEvent::empty(); 32];
    let count = match epoll.wait(&mut events, timeout) {
        Err(Errno::EINTR) => 0,
        // The program has closed file descriptors that are not its own.
        result => result.map_err(|_| Errno::EBADF)?,
    };
    if origin.is_inherited() {
        return Err(Errno::EBADF);
    }
    for (owner, token) in events[..count].iter().map(Poller::split) {
        if owner == STOP {
            return Err(Errno::EBADF);
        }
        if let Some(shard) = shards.get(owner as usize) {
            rounds.serve_one(shard, Some(token));
        }
    }
    rounds.serve(0);
    Ok(())
}
