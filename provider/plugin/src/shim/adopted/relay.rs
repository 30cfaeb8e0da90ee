//! The thread that passes the kernel's events on, but for those that the daemon replaces.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use uhca_control::event::EventRecord;
use uhca_control::restart::ReportedState;
use uhca_ipc::client::Error;
use uhca_pages::device::{Carrier, PortState};
use uhca_verbs::{IBV_EVENT_DEVICE_FATAL, IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR};
use zerocopy::{FromZeros, IntoBytes};

use super::monitor::{PortMonitor, Subscription};
use super::objects::EventCounter;
use crate::client::events::{Event, EventQueue, ReadEnd};
use crate::process::boundary;
use crate::process::fork::{Origin, lock};
use crate::process::thread::Thread;

/// How long the kernel's events wait for a daemon that has died to be back, and each pause.
const RESTART_WAIT: Duration = Duration::from_secs(1);
const PAUSE_MS: u8 = 20;
/// How often a later daemon is looked for after that.
const LOOK_MS: u8 = 250;

/// Where the port events come from. Only the relay's thread uses this.
struct EventSource {
    subscription: Option<Subscription>,
    /// While there is no subscription, what the program has been told of each port.
    reported: Vec<ReportedState>,
    /// Whether a daemon may yet take the context back.
    is_expected: bool,
}

pub struct Relay {
    /// The kernel's event file, which the program no longer sees.
    kernel: OwnedFd,
    monitor: PortMonitor,
    /// Whether the daemon supplies events.
    is_monitored: AtomicBool,
    queue: Arc<EventQueue>,
    /// This lock is held while an event is neither in the kernel nor in the queue.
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
        } else if self.0.stop.write(1).is_ok()
            && let Some(thread) = thread
        {
            thread.join();
        }
    }
}

impl Relay {
    /// Puts `queue` behind `async_fd`. On an error that file is as it was.
    pub fn start(
        async_fd: BorrowedFd,
        (monitor, subscription): (PortMonitor, Subscription),
        queue: Arc<EventQueue>,
        end: ReadEnd,
    ) -> Result<Running, Error> {
        let relay = Arc::new(Self {
            kernel: async_fd.try_clone_to_owned()?,
            monitor,
            is_monitored: AtomicBool::new(true),
            queue,
            in_transit: Mutex::new(()),
            stop: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
            origin: Origin::here(),
        });
        let starting = lock(&relay.in_transit);
        let own = relay.clone();
        let mut source = EventSource {
            subscription: Some(subscription),
            reported: relay.monitor.shown(),
            is_expected: true,
        };
        let run = move || {
            drop(lock(&own.in_transit));
            while boundary::guard(|| own.turn(&mut source)) == Ok(true) {}
        };
        let running = Running(relay.clone(), Some(Thread::spawn("uhca-relay", run)?));
        let swapped = (relay.queue.publish_as(end, async_fd.as_raw_fd()))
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
            && self.is_monitored.load(Ordering::Relaxed)
            && self.monitor.followed.contains(&port);
        is_followed.then(|| self.monitor.port(port)).filter(|it| it.state != PortState::ACTIVE)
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
    fn turn(&self, source: &mut EventSource) -> nix::Result<bool> {
        let mut fds = vec![
            PollFd::new(self.stop.as_fd(), PollFlags::POLLIN),
            PollFd::new(self.kernel.as_fd(), PollFlags::POLLIN),
        ];
        fds.extend(
            source.subscription.iter().map(|it| PollFd::new(it.client.as_fd(), PollFlags::empty())),
        );
        let is_looking = source.subscription.is_none() && source.is_expected;
        match poll(&mut fds, if is_looking { LOOK_MS.into() } else { PollTimeout::NONE }) {
            Err(Errno::EINTR) => return Ok(true),
            result => result?,
        };
        let [stopped, has_event, hung_up] =
            [0, 1, 2].map(|at| fds.get(at).is_some_and(|it| it.any() != Some(false)));
        if stopped {
            return Ok(false);
        }
        // A PORT_ERR goes ahead of the errors that the same link change causes.
        let outcome = match source
            .subscription
            .as_mut()
            .map(|subscription| !hung_up && subscription.refresh())
        {
            Some(true) => self.pass_one(None),
            Some(false) => self.await_next_daemon(source),
            None if has_event => self.pass_one(Some(&mut source.reported)),
            None => self.rejoin(source),
        };
        if matches!(outcome, Ok(()) | Err(Errno::EAGAIN | Errno::EINTR)) {
            return Ok(true);
        }
        // The device has been removed, and the kernel has destroyed its objects.
        self.discard(|event| EventCounter::of(event).is_some());
        // After DEVICE_FATAL the kernel's file stays open and silent, and so does this one.
        if outcome != Err(Errno::ENODEV) {
            self.queue.end();
        }
        Ok(false)
    }

    /// Gives ENODEV for the last event of a removed device. A port event is the daemon's to send,
    /// unless the caller gives `reported` to note it in.
    fn pass_one(&self, reported: Option<&mut [ReportedState]>) -> nix::Result<()> {
        let _in_transit = lock(&self.in_transit);
        let mut record = EventRecord::new_zeroed();
        if nix::unistd::read(&self.kernel, record.as_mut_bytes())? != size_of::<EventRecord>() {
            return Err(Errno::EIO);
        }
        let is_followed = matches!(record.kind, IBV_EVENT_PORT_ERR | IBV_EVENT_PORT_ACTIVE)
            && self.monitor.followed.iter().any(|&port| u64::from(port) == record.element);
        // This is checked first, since the node's number may soon be another device's.
        let is_last = record.kind == IBV_EVENT_DEVICE_FATAL && self.monitor.device.is_gone();
        match reported {
            None if is_followed => {}
            Some(reported) if is_followed => self.tell(
                &mut reported[record.element as usize - 1],
                record.element,
                record.kind == IBV_EVENT_PORT_ACTIVE,
            ),
            _ => self.queue.push(record.element, record.kind),
        }
        if is_last { Err(Errno::ENODEV) } else { Ok(()) }
    }

    /// Gives a port event in the daemon's place. The next daemon must not count that flap again.
    fn tell(&self, reported: &mut ReportedState, port: u64, is_active: bool) {
        reported.is_active = is_active;
        reported.carrier = Carrier::default();
        self.queue.push(port, if is_active { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR });
    }

    /// Passes on all that the kernel has, but for the port events.
    fn drain(&self) -> nix::Result<()> {
        match std::iter::repeat_with(|| self.pass_one(None)).find(Result::is_err) {
            Some(Err(Errno::EAGAIN | Errno::EINTR)) | None => Ok(()),
            Some(failure) => failure,
        }
    }

    /// Waits for the next daemon. Failing that it goes over to the kernel's port events, with one
    /// event where the kernel's state differs from the one last reported.
    fn await_next_daemon(&self, source: &mut EventSource) -> nix::Result<()> {
        source.subscription = None;
        // The daemon may have died between a change of the page and its event.
        let last_events = self.queue.close_series();
        let at_first = std::mem::replace(&mut source.reported, self.monitor.shown());
        for ((port, reported), at_first) in (1..).zip(&mut source.reported).zip(at_first) {
            reported.is_active = last_events.get(&port).copied().unwrap_or(at_first.is_active);
        }
        self.drain()?;
        // What the kernel says from here on stays in its file, in case no daemon comes.
        let state = |&port: &u8| Some((port, self.monitor.device.is_active(port).ok()?));
        let states: Vec<_> = self.monitor.followed.iter().filter_map(state).collect();
        let give_up_at = Instant::now() + RESTART_WAIT;
        loop {
            self.rejoin(source)?;
            if source.subscription.is_some() {
                return Ok(());
            }
            let mut stop = [PollFd::new(self.stop.as_fd(), PollFlags::POLLIN)];
            if !source.is_expected
                || Instant::now() > give_up_at
                || poll(&mut stop, PAUSE_MS) == Ok(1)
            {
                break;
            }
        }
        self.is_monitored.store(false, Ordering::Relaxed);
        for (port, is_active) in states {
            let reported = &mut source.reported[usize::from(port - 1)];
            if reported.is_active != is_active {
                self.tell(reported, port.into(), is_active);
            }
        }
        Ok(())
    }

    fn rejoin(&self, source: &mut EventSource) -> nix::Result<()> {
        let Ok(socket) = self.queue.writer() else { return Ok(()) };
        match self.monitor.reopen(&source.reported, socket.as_fd()) {
            Ok(None) => {}
            Ok(subscription) => {
                log::info!("a new daemon supplies this kernel device's port events");
                source.subscription = subscription;
                self.is_monitored.store(true, Ordering::Relaxed);
                return self.drain();
            }
            Err(error) => {
                log::info!("this kernel device has its own port events again: {error}");
                source.is_expected = false;
            }
        }
        Ok(())
    }
}
