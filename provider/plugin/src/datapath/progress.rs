//! The thread that moves packets while the program does not.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::sys::epoll::{EpollEvent, EpollTimeout};
use uhca_control::message::Notice;
use uhca_hal::Poller;
use uhca_ipc::channel::Channel;

use super::{Adapter, Endpoint};
use crate::boundary;

/// The poller's owner number for the daemon's notices. A shard's is its index.
pub const NOTICES: u32 = u32::MAX;
/// How often the thread looks whether a program still polls.
const GLANCE_MS: u8 = 1;

/// The thread while it waits for its adapter. It ends if this is dropped unused.
// Not a channel: to wait on one registers a thread-local destructor, which aborts without memory.
pub struct Waiting(Arc<OnceLock<Option<&'static Adapter>>>);

impl Waiting {
    pub fn serve(self, adapter: &'static Adapter) {
        self.0.get_or_init(|| Some(adapter));
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.get_or_init(|| None);
    }
}

pub fn spawn(notices: Channel) -> io::Result<Waiting> {
    let waiting = Waiting(Arc::default());
    let given = waiting.0.clone();
    boundary::spawn("uhca-progress", move || {
        let Some(adapter) = *given.wait() else { return };
        super::scheduling::ask_for_short_slices();
        let mut progress =
            Progress { adapter, notices, unfinished: 0, next_glance: Duration::ZERO };
        while boundary::guard(|| progress.turn()) != Err(nix::errno::Errno::EBADF) {}
    })?;
    Ok(waiting)
}

struct Progress {
    adapter: &'static Adapter,
    notices: Channel,
    /// The shards with work left over.
    unfinished: u32,
    next_glance: Duration,
}

impl Progress {
    fn turn(&mut self) -> nix::Result<()> {
        let adapter = self.adapter;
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
            match self.notices.try_receive() {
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
                    Poller::new(self.adapter.epoll.clone(), NOTICES).unwatch(&self.notices);
                    return due;
                }
            }
        }
    }
}
