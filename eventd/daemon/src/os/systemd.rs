//! What the service manager is told, if NOTIFY_SOCKET names one.

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use sd_notify::NotifyState;

pub fn ready() {
    notify(&[NotifyState::Ready]);
}

/// [`ready`] must follow.
pub fn reloading() {
    // By the time, systemd tells that this is the reload that it asked for.
    let time = NotifyState::monotonic_usec_now().ok();
    notify(&[NotifyState::Reloading].into_iter().chain(time).collect::<Vec<_>>());
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Has the service manager keep a socket for the next daemon, until its peer is closed.
pub(crate) fn store(socket: BorrowedFd) {
    if let Err(error) = sd_notify::notify_with_fds(&[NotifyState::FdStore], &[socket]) {
        tracing::warn!("cannot store a socket with the service manager: {error}");
    }
}

/// What earlier daemons have stored. Only the first call gives any.
#[allow(unsafe_code)]
pub(crate) fn take_stored() -> Vec<OwnedFd> {
    let mut stored = Vec::new();
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        let fds = sd_notify::listen_fds().into_iter().flatten();
        // SAFETY: the service manager has opened them for this process, and they are taken once.
        stored.extend(fds.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
    });
    stored
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify the service manager at NOTIFY_SOCKET: {error}");
    }
}
