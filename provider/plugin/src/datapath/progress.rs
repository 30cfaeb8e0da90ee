//! The thread that moves packets while the program does not.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::sys::epoll::{EpollEvent, EpollTimeout};
use nix::unistd::Pid;
use uhca_control::message::Notice;
use uhca_hal::Poller;

use super::{Adapter, Endpoint};
use crate::boundary;
use crate::thread::Thread;

/// The poller's owner number for the daemon's notices. A shard's is its index.
pub const NOTICES: u32 = u32::MAX;
/// How often the thread looks whether a program still polls.
const GLANCE_MS: u8 = 1;

/// The thread while it waits for its adapter. It ends if this is dropped unused.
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

pub fn spawn() -> io::Result<Waiting> {
    let given = Arc::<OnceLock<Option<&'static Adapter>>>::default();
    let taken = given.clone();
    let thread = Thread::spawn("uhca-progress", move || {
        let Some(adapter) = *taken.wait() else { return };
        super::scheduling::ask_for_short_slices();
        let mut progress = Progress { adapter, unfinished: 0, next_glance: Duration::ZERO };
        while boundary::guard(|| progress.turn()) != Err(nix::errno::Errno::EBADF) {}
    })?;
    Ok(Waiting { given, thread: Some(thread) })
}

struct Progress {
    adapter: &'static Adapter,
    /// The shards with work left over.
    unfinished: u32,
    next_glance: Duration,
}

impl Progress {
    /// EBADF ends the thread.
    fn turn(&mut self) -> nix::Result<()> {
        let adapter = self.adapter;
        // The last turn may have taken the hang-up that was meant to wake this one.
        if adapter.is_ending.load(Ordering::Acquire) {
            return Err(nix::errno::Errno::EBADF);
        }
        let timeout = if self.unfinished != 0 {
            EpollTimeout::ZERO
        } else if adapter.shards().all(|shard| shard.is_armed()) {
            EpollTimeout::NONE
        } else {
            GLANCE_MS.into()
        };
        let mut events = [EpollEvent::empty(); 32];
        let count = match adapter.epoll.wait(&mut events, timeout) {
            Err(nix::errno::Errno::EINTR) => 0,
            // The program has closed file descriptors that are not its own.
            result => result.map_err(|_| nix::errno::Errno::EBADF)?,
        };
        if adapter.is_ending.load(Ordering::Acquire) || adapter.is_inherited() {
            return Err(nix::errno::Errno::EBADF);
        }
        let mut due = std::mem::take(&mut self.unfinished);
        let mut served = 0;
        for (owner, token) in events[..count].iter().map(Poller::split) {
            if owner == NOTICES {
                due |= self.take_notices();
            } else if let Some(shard) = adapter.shards_in(1 << owner).next() {
                served |= shard.bit();
                self.unfinished |= if shard.serve(Some(token)) { shard.bit() } else { 0 };
            }
        }
        let now = super::now();
        if now >= self.next_glance {
            self.next_glance = now + Duration::from_millis(GLANCE_MS.into());
            for shard in
                adapter.shards_in(!served).filter(|shard| !shard.is_armed() && !shard.is_polled())
            {
                due |= shard.bit();
            }
        }
        for shard in adapter.shards_in(due) {
            self.unfinished |= if shard.serve(None) { shard.bit() } else { 0 };
        }
        Ok(())
    }

    /// Returns the shards that the notices gave work to.
    fn take_notices(&self) -> u32 {
        let mut due = 0;
        loop {
            match self.adapter.notices.try_receive() {
                Ok((Notice::Link { from, to }, fds)) => {
                    let shard = self.adapter.shards().find(|shard| shard.id == to);
                    let (Some(shard), Ok(fds)) = (shard, fds.try_into()) else { continue };
                    if let Ok(Err(error)) =
                        shard.with(|endpoint| endpoint.backend.shm.accept(from, fds))
                    {
                        log::warn!("cannot take a peer's link: {error}");
                    }
                    due |= shard.bit();
                }
                Ok((Notice::DeviceRemoved, _)) => {
                    for shard in self.adapter.shards() {
                        let _ = shard.with(|endpoint| {
                            endpoint.catch_up();
                            endpoint.engine.fail_removed();
                        });
                    }
                    crate::verbs::context::end_channels_of_removed();
                }
                Ok((Notice::Inventory, fds)) => crate::verbs::inventory::answer(self.adapter, fds),
                Ok((Notice::Restarted, _)) => {
                    crate::cm::resume(self.adapter);
                    for shard in self.adapter.shards() {
                        let _ = shard.with(Endpoint::listen_after_restart);
                    }
                }
                Ok((Notice::ListenAgain, _)) => {
                    self.adapter.shards().for_each(|shard| _ = shard.with(Endpoint::listen_again));
                }
                Ok((Notice::Cm(serial, event), _)) => {
                    crate::cm::deliver(self.adapter, serial, event)
                }
                Ok((Notice::CmLost, _)) => crate::cm::bury_lost(self.adapter),
                Ok((Notice::NoDaemon, _)) => crate::cm::time_out(self.adapter),
                Ok((Notice::Event(_) | Notice::Mad { .. }, _)) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return due,
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    log::warn!("cannot take a peer's link: {error}");
                }
                Err(error) => {
                    log::info!("no more notices ({error}); established connections go on");
                    Poller::new(self.adapter.epoll.clone(), NOTICES).unwatch(&self.adapter.notices);
                    return due;
                }
            }
        }
    }
}
