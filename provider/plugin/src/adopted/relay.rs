//! The thread that passes the kernel's events on, but for those that the daemon replaces.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use uhca_control::device::PortState;
use uhca_control::event::EventRecord;
use uhca_ipc::client::Error;
use uhca_verbs::{IBV_EVENT_DEVICE_FATAL, IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR};
use zerocopy::{FromZeros, IntoBytes};

use super::feed::Feed;
use super::objects::Object;
use crate::boundary;
use crate::events::{Ends, Event, EventQueue};
use crate::fork::{Origin, lock};
use crate::thread::Thread;

pub struct Relay {
    /// The kernel's event file, which the program no longer sees.
    kernel: OwnedFd,
    feed: Feed,
    /// Cleared once the daemon no longer supplies events.
    fed: AtomicBool,
    queue: Arc<EventQueue>,
    /// Held while an event is neither in the kernel nor in the queue.
    in_transit: Mutex<()>,
    stop: EventFd,
    origin: Origin,
}

/// A relay and its thread, which ends with this value.
pub struct Running(Arc<Relay>, Option<Thread>);

impl Running {
    pub fn relay(&self) -> Arc<Relay> {
        self.0.clone()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let thread = self.1.take();
        if self.0.origin.is_inherited() {
            std::mem::forget(thread);
        } else if let (Some(thread), Ok(_)) = (thread, self.0.stop.write(1)) {
            thread.join();
        }
    }
}

impl Relay {
    /// Puts `queue` behind `async_fd`. On an error that file is as it was.
    pub fn start(
        async_fd: BorrowedFd,
        feed: Feed,
        queue: Arc<EventQueue>,
        ends: Ends,
    ) -> Result<Running, Error> {
        let relay = Arc::new(Self {
            kernel: async_fd.try_clone_to_owned()?,
            feed,
            fed: AtomicBool::new(true),
            queue,
            in_transit: Mutex::new(()),
            stop: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
            origin: Origin::here(),
        });
        let starting = lock(&relay.in_transit);
        let own = relay.clone();
        let run = move || {
            drop(lock(&own.in_transit));
            while boundary::guard(|| own.turn()) == Ok(true) {}
        };
        let running = Running(relay.clone(), Some(Thread::spawn("uhca-relay", run)?));
        let swapped = (relay.queue.publish_as(ends, async_fd.as_raw_fd()))
            .and_then(|()| fcntl(&relay.kernel, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)));
        if swapped.is_err() {
            relay.stop.write(1)?;
        }
        drop(starting);
        swapped?;
        Ok(running)
    }

    pub fn kernel_fd(&self) -> RawFd {
        self.kernel.as_raw_fd()
    }

    /// The port's state, if the daemon knows it to be down.
    pub fn down_state(&self, port: u8) -> Option<PortState> {
        // A forked child has no thread that would notice the daemon's end.
        let is_followed = !self.origin.is_inherited()
            && self.fed.load(Ordering::Relaxed)
            && self.feed.followed.contains(&port)
            && self.feed.refresh();
        is_followed.then(|| self.feed.port(port)).filter(|it| it.state != PortState::ACTIVE)
    }

    /// Takes the unread events that `unwanted` picks out of the queue.
    pub fn discard(&self, unwanted: impl Fn(&Event) -> bool) -> Vec<Event> {
        if self.origin.is_inherited() {
            return Vec::new();
        }
        let _settled = lock(&self.in_transit);
        self.queue.discard(unwanted)
    }

    /// Waits for something to do, and does it. False when nothing more can come.
    fn turn(&self) -> nix::Result<bool> {
        let fed = self.fed.load(Ordering::Relaxed);
        let mut fds = [
            PollFd::new(self.stop.as_fd(), PollFlags::POLLIN),
            PollFd::new(self.kernel.as_fd(), PollFlags::POLLIN),
            PollFd::new(self.feed.socket.as_fd(), PollFlags::empty()),
        ];
        match poll(&mut fds[..2 + usize::from(fed)], PollTimeout::NONE) {
            Err(Errno::EINTR) => return Ok(true),
            result => result?,
        };
        let [stopped, _, hung_up] = fds.map(|fd| fd.any() != Some(false));
        if stopped {
            return Ok(false);
        }
        // A PORT_ERR goes ahead of the errors that the same link change causes.
        let starved = fed && (hung_up || !self.feed.refresh());
        let outcome = if starved { self.hand_back() } else { self.pass_one(fed) };
        if matches!(outcome, Ok(()) | Err(Errno::EAGAIN | Errno::EINTR)) {
            return Ok(true);
        }
        // The device has been removed, and the kernel has destroyed its objects.
        self.discard(|event| Object::of(event).is_some());
        // After DEVICE_FATAL the kernel's file stays open and silent, and so does this one.
        if outcome != Err(Errno::ENODEV) {
            self.queue.end();
        }
        Ok(false)
    }

    /// Gives ENODEV for the last event of a removed device.
    fn pass_one(&self, replacing: bool) -> nix::Result<()> {
        let _in_transit = lock(&self.in_transit);
        let mut record = EventRecord::new_zeroed();
        if nix::unistd::read(&self.kernel, record.as_mut_bytes())? != size_of::<EventRecord>() {
            return Err(Errno::EIO);
        }
        let is_replaced = replacing
            && matches!(record.kind, IBV_EVENT_PORT_ERR | IBV_EVENT_PORT_ACTIVE)
            && self.feed.followed.iter().any(|&port| u64::from(port) == record.element);
        // Asked first, since the node's number may soon be another device's.
        let is_last = record.kind == IBV_EVENT_DEVICE_FATAL && self.feed.device.is_gone();
        if !is_replaced {
            self.queue.push(record.element, record.kind);
        }
        if is_last { Err(Errno::ENODEV) } else { Ok(()) }
    }

    /// Goes over to the kernel's port events, with one event where its state is not the last told.
    fn hand_back(&self) -> nix::Result<()> {
        self.fed.store(false, Ordering::Relaxed);
        let drained = std::iter::repeat_with(|| self.pass_one(true)).find(Result::is_err);
        if drained == Some(Err(Errno::ENODEV)) {
            return Err(Errno::ENODEV);
        }
        for &port in &self.feed.followed {
            let told = self.feed.port(port).state == PortState::ACTIVE;
            if self.feed.device.is_active(port).is_ok_and(|active| active != told) {
                let event = if told { IBV_EVENT_PORT_ERR } else { IBV_EVENT_PORT_ACTIVE };
                self.queue.push(port.into(), event);
            }
        }
        drained.unwrap_or(Ok(()))
    }
}
