//! The thread that waits for the wire, the timers and the daemon while the program does not poll.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::sys::epoll::{EpollEvent, EpollTimeout};
use nix::unistd::Pid;
use uhca_control::message::Notice;
use uhca_hal::Poller;
use uhca_hal::shm::Link;

use super::rounds::Rounds;
use super::{Adapter, Endpoint};
use crate::boundary;
use crate::thread::Thread;

/// The poller's owner number for the daemon's notices. A shard's is its index.
pub const NOTICES: u32 = u32::MAX;
/// How soon a peer's link is looked at again if there was no file descriptor or memory for it.
const PAUSE: Duration = Duration::from_millis(10);

/// A thread while it waits for its adapter. It ends if this is dropped unused.
// Not a channel: to wait on one registers a thread-local destructor, which aborts without memory.
pub struct Waiting {
    given: Arc<OnceLock<Option<&'static Adapter>>>,
    thread: Option<Thread>,
}

impl Waiting {
    pub fn thread_id(&self) -> Option<Pid> {
        self.thread.as_ref()?.id()
    }

    pub fn serve(mut self, adapter: &'static Adapter) -> Option<Thread> {
        self.given.get_or_init(|| Some(adapter));
        self.thread.take()
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.given.get_or_init(|| None);
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}

pub fn spawn(name: &str, body: fn(&'static Adapter)) -> io::Result<Waiting> {
    let given = Arc::<OnceLock<Option<&'static Adapter>>>::default();
    let taken = given.clone();
    let thread = Thread::spawn(name, move || {
        let Some(adapter) = *taken.wait() else { return };
        super::scheduling::ask_for_short_slices();
        body(adapter);
    })?;
    Ok(Waiting { given, thread: Some(thread) })
}

pub fn run(adapter: &'static Adapter) {
    let mut progress = Progress { adapter, rounds: Rounds::default(), is_short: false };
    while boundary::guard(|| progress.turn()) != Err(nix::errno::Errno::EBADF) {}
}

struct Progress {
    adapter: &'static Adapter,
    rounds: Rounds,
    /// Whether a link waits for a file descriptor or memory. The notices are not watched meanwhile.
    is_short: bool,
}

impl Progress {
    /// EBADF ends the thread.
    fn turn(&mut self) -> nix::Result<()> {
        let adapter = self.adapter;
        // The last turn may have taken the hang-up that was meant to wake this one.
        if adapter.is_ending.load(Ordering::Acquire) {
            return Err(nix::errno::Errno::EBADF);
        }
        let patience = self.rounds.patience().or(self.is_short.then_some(PAUSE));
        let timeout = patience.map_or(EpollTimeout::NONE, |it| (it.as_millis() as u8).into());
        let mut events = [EpollEvent::empty(); 32];
        let count = match adapter.epoll.wait(&mut events, timeout) {
            Err(nix::errno::Errno::EINTR) => 0,
            // The program has closed file descriptors that are not its own.
            result => result.map_err(|_| nix::errno::Errno::EBADF)?,
        };
        if adapter.is_ending.load(Ordering::Acquire) || adapter.is_inherited() {
            return Err(nix::errno::Errno::EBADF);
        }
        if std::mem::take(&mut self.is_short) {
            self.is_short = self.notices().watch(&adapter.notices, 0).is_err();
        }
        let mut due = 0;
        for (owner, token) in events[..count].iter().map(Poller::split) {
            if owner == NOTICES {
                due |= self.take_notices();
            } else if let Some(shard) = adapter.shards_in(1 << owner).next() {
                self.rounds.serve(shard, Some(token));
            }
        }
        self.rounds.finish(adapter, due);
        Ok(())
    }

    fn notices(&self) -> Poller {
        Poller::new(self.adapter.epoll.clone(), NOTICES)
    }

    /// The next notice with its files, or its link. It stays in the socket if that cannot be opened
    /// for now.
    fn next_notice(&self) -> io::Result<(Notice, Vec<OwnedFd>, Option<Link>)> {
        let peek = || {
            let (notice, fds) = self.adapter.notices.try_peek()?;
            let (&Notice::Link { from, .. }, [memory, doorbell]) = (&notice, &fds[..]) else {
                return Ok((notice, fds, None));
            };
            let link = match Link::accept(from, memory.as_fd(), doorbell.as_fd()) {
                Err(error) if is_shortage(&error) => return Err(error),
                link => link.inspect_err(|error| log::warn!("cannot take a peer's link: {error}")),
            };
            Ok((notice, Vec::new(), link.ok()))
        };
        let next = match peek() {
            Err(error) if is_shortage(&error) => self.adapter.reserve.lend(peek),
            next => next,
        };
        next.inspect(|_| self.adapter.notices.skip())
    }

    /// Returns the shards that the notices gave work to.
    fn take_notices(&mut self) -> u32 {
        let mut due = 0;
        loop {
            match self.next_notice() {
                Ok((Notice::Link { from, to }, _, link)) => {
                    if !from.same_user {
                        self.adapter.doorbells.expect_other_user();
                    }
                    let shard = self.adapter.shards().find(|shard| shard.id == to);
                    let Some((shard, link)) = shard.zip(link) else { continue };
                    if let Ok(Err(error)) = shard.with(|it| it.backend.shm.accept(link)) {
                        log::warn!("cannot take a peer's link: {error}");
                    }
                    due |= shard.bit();
                }
                Ok((Notice::DeviceRemoved, ..)) => {
                    for shard in self.adapter.shards() {
                        let _ = shard.with(Endpoint::part_with_removed);
                    }
                    crate::verbs::context::end_channels_of_removed();
                }
                Ok((Notice::Inventory, fds, _)) => {
                    crate::verbs::inventory::answer(self.adapter, fds)
                }
                Ok((Notice::Restarted, ..)) => {
                    for shard in self.adapter.shards() {
                        let _ = shard.with(Endpoint::listen_after_restart);
                    }
                }
                Ok((Notice::ListenAgain, ..)) => {
                    self.adapter.shards().for_each(|shard| _ = shard.with(Endpoint::listen_again));
                }
                Ok((Notice::Cm(serial, event), ..)) => {
                    crate::cm::deliver(self.adapter, serial, event)
                }
                Ok((Notice::CmLost, ..)) => crate::cm::bury_lost(self.adapter),
                Ok((Notice::NoDaemon, ..)) => crate::cm::bury_all(self.adapter),
                Ok((Notice::Event(_) | Notice::Mad { .. }, ..)) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return due,
                Err(error) if is_shortage(&error) => {
                    log::debug!("a peer's link has to wait: {error}");
                    self.notices().unwatch(&self.adapter.notices);
                    self.is_short = true;
                    return due;
                }
                Err(error) => {
                    log::info!("no more notices ({error}); established connections go on");
                    self.notices().unwatch(&self.adapter.notices);
                    return due;
                }
            }
        }
    }
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}
