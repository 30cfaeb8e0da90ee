//! File descriptors that a client has sent, or can send others into, which are closed off the loop.
//!
//! A close may wait for as long as the client likes: for a lingering TCP socket, also one that lies
//! unread in a Unix socket, or for the server of a FUSE file. A signal ends the first kind of wait,
//! so one thread with a timer closes all sockets. Nothing ends the second, so each user has a thread
//! for other files.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::socket::AddressFamily;
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use uhca_ipc::descriptor::socket_family;
use uhca_pages::shared::is_sealed_memory;

use crate::os::process;
use crate::refusal::{Refusal, Result};

/// With so many files yet to be closed, a user's requests wait.
const USERS_BACKLOG: usize = 256;
/// With so many sockets yet to be closed, new connections wait.
const SOCKETS_BACKLOG: usize = 1024;
/// The longest that a socket may linger.
const LINGER: Duration = Duration::from_micros(200);

/// A file that is to be closed. The references count it in the backlogs until then.
type PendingClose = (OwnedFd, [Arc<()>; 2]);

static SOCKETS: LazyLock<(Sender<PendingClose>, Arc<()>)> = LazyLock::new(|| {
    let (sender, pending) = mpsc::channel::<PendingClose>();
    let close_all = move || {
        let thread_id = nix::unistd::gettid().as_raw();
        let target = SigevNotify::SigevThreadId { signal: Signal::SIGURG, thread_id, si_value: 0 };
        let timer = process::let_interrupt(Signal::SIGURG)
            .and_then(|()| Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(target)));
        let mut timer =
            timer.inspect_err(|errno| tracing::warn!("sockets may linger: {errno}")).ok();
        let mut interrupt_every = |time: Duration| {
            let every = Expiration::Interval(time.into());
            if let Some(timer) = &mut timer {
                let _ = timer.set(every, TimerSetTimeFlags::empty());
            }
        };
        for socket in pending {
            interrupt_every(LINGER);
            drop(socket);
            interrupt_every(Duration::ZERO);
        }
    };
    // Failing that, a socket is closed by whoever tries to send it here.
    let _ = std::thread::Builder::new().name("sockets".into()).spawn(close_all);
    (sender, Arc::new(()))
});

/// Starts the thread for sockets. It inherits the caller's blocked signals.
pub fn start() {
    LazyLock::force(&SOCKETS);
}

pub fn are_sockets_backed_up() -> bool {
    Arc::strong_count(&SOCKETS.1) > SOCKETS_BACKLOG
}

/// Closes one user's files.
#[derive(Default)]
pub struct Closer {
    /// This has a reference for each file that is yet to be closed.
    backlog: Arc<()>,
    /// The files that wait for the user's thread, if that is at work.
    waiting: Arc<Mutex<Option<Vec<PendingClose>>>>,
}

impl Closer {
    pub fn is_backed_up(&self) -> bool {
        Arc::strong_count(&self.backlog) > USERS_BACKLOG
    }

    pub fn is_idle(&self) -> bool {
        Arc::strong_count(&self.backlog) == 1
    }

    fn close(&self, fd: OwnedFd) {
        if socket_family(fd.as_fd()).is_some() {
            let _ = SOCKETS.0.send((fd, [self.backlog.clone(), SOCKETS.1.clone()]));
            return;
        }
        if is_sealed_memory(fd.as_fd()) {
            return;
        }
        let pending = (fd, [self.backlog.clone(), Arc::default()]);
        let mut waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        let is_at_work = waiting.is_some();
        waiting.get_or_insert_default().push(pending);
        let shared = self.waiting.clone();
        let next = move || {
            let mut waiting = shared.lock().unwrap_or_else(PoisonError::into_inner);
            let pending = waiting.as_mut()?.pop();
            waiting.take_if(|_| pending.is_none());
            pending
        };
        let close_all = move || std::iter::from_fn(next).for_each(drop);
        if !is_at_work && std::thread::Builder::new().name("files".into()).spawn(close_all).is_err()
        {
            // They stay on the user's backlog for good.
            std::mem::forget(waiting.take());
        }
    }
}

pub struct ClientFd {
    /// This is `None` only once the file has been handed on.
    fd: Option<OwnedFd>,
    closer: Arc<Closer>,
}

impl ClientFd {
    pub fn new(fd: OwnedFd, closer: &Arc<Closer>) -> Self {
        Self { fd: Some(fd), closer: closer.clone() }
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self::new(self.as_fd().try_clone_to_owned()?, &self.closer))
    }

    pub fn socket(self, family: AddressFamily) -> Result<Self> {
        let refusal = || Refusal::new(Errno::EINVAL, format!("that needs a {family:?} socket"));
        (socket_family(self.as_fd()) == Some(family)).then_some(self).ok_or_else(refusal)
    }

    /// Returns the file if it is a sealed memfd, whose close never waits.
    pub fn sealed_memory(mut self) -> Result<OwnedFd> {
        let memory = self.fd.take_if(|fd| is_sealed_memory(fd.as_fd()));
        memory.ok_or_else(|| Refusal::new(Errno::EINVAL, "that needs a sealed memfd"))
    }

    /// Returns a socket that the loop itself will close, so it must be an administrator's.
    pub fn trusted_socket(self, family: AddressFamily) -> Result<OwnedFd> {
        Ok(self.socket(family)?.fd.take().expect("a file until it is dropped"))
    }
}

impl AsFd for ClientFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("a file until it is dropped").as_fd()
    }
}

impl Drop for ClientFd {
    fn drop(&mut self) {
        if let Some(fd) = self.fd.take() {
            self.closer.close(fd);
        }
    }
}

pub fn exactly<const N: usize>(fds: Vec<ClientFd>) -> Result<[ClientFd; N]> {
    fds.try_into().map_err(|fds: Vec<_>| {
        let reason = format!("the request carries {} file descriptors, not {N}", fds.len());
        Refusal::new(Errno::EINVAL, reason)
    })
}
